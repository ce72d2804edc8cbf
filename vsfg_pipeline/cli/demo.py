"""The `demo` command, which runs the pipeline and a search on a synthetic station."""

from pathlib import Path
from typing import Annotated

import typer

from vsfg_pipeline.cli.context import quote_argument
from vsfg_pipeline.cli.pipeline import run_pipeline
from vsfg_pipeline.cli.search import print_answer
from vsfg_pipeline.cli.workspace import SettingsOption, add_batch
from vsfg_pipeline.utils.errors import VsfgError

STATION_DIRECTORY = "synthetic-station"
# The synthetic station has imported boxes, little detail, and few visits to evaluate a model on.
DEMO_SETTINGS = ("detector.weights=none", "encoder.image_size=140", "promotion.min_groups=10")


def run_demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new workspace.")] = Path("vsfg-demo"),
    assignments: SettingsOption = None,
) -> None:
    """Run the pipeline and a search on a small synthetic station.

    Example: vsfg demo
    """
    from vsfg_pipeline.api import Workspace
    from vsfg_pipeline.demo.files import write_demo_files
    from vsfg_pipeline.demo.station import STATION_PATTERN
    from vsfg_pipeline.lake.workspace import init_workspace, open_workspace

    if (directory / STATION_DIRECTORY).is_dir():
        lake = open_workspace(directory, assignments or ())
    elif directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise VsfgError(
            f"{directory} is in use, and demo data must not mix with real data. Use `vsfg demo NEW_FOLDER`."
        )
    else:
        lake = init_workspace(directory, assignments=[*DEMO_SETTINGS, *(assignments or ())])
    print("This station is synthetic: vsfg draws its birds, boxes and labels, so it says nothing about accuracy.\n")
    demo_files = write_demo_files(directory / STATION_DIRECTORY)
    for label_file in (demo_files.boxes, demo_files.labels):
        add_batch(lake, demo_files.card, None, str(label_file), pattern=STATION_PATTERN)
    run_pipeline(lake)

    (bird,) = demo_files.query.birds
    print(f"\nSearching with a new drawing and its box. It shows the {bird.species}:\n")
    print_answer(Workspace(directory).search(demo_files.query.path, box=bird.box), lake.settings)
    command = f"vsfg -w {quote_argument(directory)}"
    print(
        f"\nTry next:\n"
        f"  {command} serve    # the observers' pages\n"
        f"  {command} ui       # lineage and runs, in Dagster\n"
        f'  {command} sql "SELECT station, species, count(*) AS visits FROM observations GROUP BY ALL ORDER BY ALL"\n'
        f"  {command} export csv birds.csv\n"
        f"With your own photos:\n"
        f"  vsfg init my-station\n"
        f"  vsfg -w my-station run FOLDER"
    )


def register_commands(app: typer.Typer) -> None:
    app.command("demo")(run_demo)
