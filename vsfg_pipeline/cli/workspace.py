"""The `init`, `config`, `add` and `remove` commands."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vsfg_pipeline.cli.context import open_lake, quote_argument
from vsfg_pipeline.utils.errors import VsfgError, format_truncated_list

if TYPE_CHECKING:
    from vsfg_pipeline.lake.batches import Batch
    from vsfg_pipeline.lake.lake import Lake

_ROLE_SUFFIXES = {
    "both": "",
    "train": ", for training only",
    "gallery": ", for search only",
    "query": ", for `vsfg evaluate` only",
}
SettingsOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting in the workspace's config.")
]
StationOption = Annotated[str | None, typer.Option("--station", metavar="NAME", help="Where the photos were taken.")]
AllFilesOption = Annotated[
    bool, typer.Option("--all-files", help="Also change the files of earlier cards in the same directory.")
]
LabelsOption = Annotated[
    str | None,
    typer.Option(
        "--labels",
        metavar="folders|FILE",
        help="`folders` if a photo's directory names its species, a file to import, or `none`.",
    ),
]


def create_workspace(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    profile: Annotated[str, typer.Option(metavar="NAME", help="A profile's name, or a YAML file.")] = "birds",
    assignments: SettingsOption = None,
) -> None:
    """Create a workspace.

    Example: vsfg init station --set detector.weights=md_v1000_larch.pt
    """
    from vsfg_pipeline.lake.workspace import init_workspace

    layout = init_workspace(directory, profile, assignments or ()).layout
    print(f"Created the workspace {layout.root}. Its settings are in {layout.config}.")
    print(f"Next: vsfg -w {quote_argument(directory)} run FOLDER")


def edit_config(assignments: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None) -> None:
    """Show the settings, or change some.

    Example: vsfg config index.kind=flat
    """
    from vsfg_pipeline.config.file import read_settings
    from vsfg_pipeline.lake.layout import WorkspaceLayout
    from vsfg_pipeline.lake.workspace import find_workspace_root

    previous = None
    with suppress(VsfgError):  # The assignments may repair an invalid file.
        previous = read_settings(WorkspaceLayout(find_workspace_root()).config)
    lake = open_lake(assignments or ())
    if not assignments:
        print(lake.layout.config.read_text(encoding="utf-8-sig"), end="")
    elif lake.settings == previous:
        print(f"{lake.layout.config} already has these values. Nothing changed.")
    else:
        print(f"Changed {lake.layout.config}. `vsfg status` shows what is now stale.")


def add_directory(
    directory: Annotated[Path, typer.Argument(metavar="FOLDER")],
    batch: Annotated[
        str | None, typer.Option(metavar="NAME", help="The batch's name. An existing batch gets FOLDER as its path.")
    ] = None,
    station: StationOption = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Read the station from each path, such as '{station}/{camera}'.")
    ] = None,
    labels: LabelsOption = None,
    role: Annotated[
        str | None,
        typer.Option("--role", metavar="ROLE", help="both (the default), or only one of train, gallery and query."),
    ] = None,
    all_files: AllFilesOption = False,
) -> None:
    """Register a directory of photos and clips as a batch. The originals stay where they are.

    In a reused directory, the options describe the card that is there now. Earlier cards keep theirs.

    Example: vsfg add cards/north-0412 --station North --labels folders
    """
    from vsfg_pipeline.stages.curation.path_patterns import validate_pattern

    if pattern:
        validate_pattern(pattern)
    add_batch(open_lake(), directory, batch, labels, all_files, station=station, pattern=pattern, role=role)
    print("Next: vsfg run")


def add_batch(
    lake: "Lake", directory: Path, name: str | None, labels: str | None, all_files: bool = False, **options: str | None
) -> None:
    """Register `directory` as one or more batches with `options`. `labels` is "folders", "none" or a file to import."""
    from vsfg_pipeline.lake.batches import list_excluded_entries

    label_file = Path(labels) if labels and labels not in ("folders", "none") else None
    if label_file and not label_file.exists():
        raise VsfgError(f"{label_file} does not exist. --labels takes `folders`, `none` or a file of labels.")
    folder_labels = labels == "folders" if labels and not label_file else None
    batches = lake.batches.add_by_role(directory, name, folder_labels=folder_labels, **options)
    stated = {key: value for key, value in (options | {"folder_labels": folder_labels}).items() if value is not None}
    for batch in batches:
        _apply_options(lake, batch, stated, all_files)
    if excluded := list_excluded_entries(directory.resolve(), [batch.directory for batch in batches]):
        print(
            f"These are in none of those batches: {format_truncated_list(excluded)}. "
            "Move them into one, or add a directory separately."
        )
    if label_file:
        from vsfg_pipeline.formats.importer import import_labels
        from vsfg_pipeline.stages.labels.import_report import ImportOptions

        import_options = ImportOptions(batch=None if batches[1:] else batches[0].name, current_files=True)
        print(report := import_labels(lake, label_file, import_options))
        if report.has_failed:
            raise VsfgError(f"No row of {label_file} could be imported. Correct it, then use `vsfg labels import`.")


def _apply_options(lake: "Lake", batch: "Batch", stated: dict[str, str | bool], all_files: bool) -> None:
    """Apply `stated` to a batch that has files, and print what changed and which options are assumed."""
    from vsfg_pipeline.stages.curation.card_options import set_options

    has_files = lake.batches.has_files(batch.name)
    change = set_options(lake, batch, stated, all_files) if stated and has_files else None
    batch = change.batch if change else batch
    print(f"{batch.directory} is the batch '{batch.name}'{_ROLE_SUFFIXES[batch.role]}.")
    if change and change.changed_files:
        print(f"The options apply to {len(change.changed_files)} file(s), and to those that arrive later.")
    if change and change.overridden_count:
        print(
            f"{change.overridden_count} file(s) keep the station from an import or from the pattern. "
            'To change it, import a table with path and station, or pass --pattern "".'
        )
    if change and change.skipped_count:
        print(f"{change.skipped_count} earlier file(s) keep their options. `vsfg add --all-files` changes them too.")
    assumed = {
        "station": f"--station {quote_argument(batch.station)}",
        "pattern": f"--pattern {quote_argument(batch.pattern)}",
        "folder_labels": "--labels folders",
    }
    if has_files and (flags := [flag for key, flag in assumed.items() if getattr(batch, key) and key not in stated]):
        print(f"Assumed for new files, as given earlier: {' '.join(flags)}. If wrong, repeat with the right value.")


def remove_batch(batch: Annotated[str, typer.Argument(metavar="BATCH")]) -> None:
    """Remove a batch from the tables and the index. Its originals and decisions are kept.

    Example: vsfg remove north-0412
    """
    open_lake().batches.remove(batch)
    print(f"Removed '{batch}'. It leaves the tables at the next run; add its directory again to restore it.")


def register_commands(app: typer.Typer) -> None:
    app.command("init")(create_workspace)
    app.command("config")(edit_config)
    app.command("add")(add_directory)
    app.command("remove")(remove_batch)
