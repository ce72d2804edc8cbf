"""The `run`, `status`, `verify` and `ui` commands."""

import os
import runpy
import signal
import sys
import time
import warnings
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vsfg_pipeline.cli.context import JsonOption, open_lake, print_json
from vsfg_pipeline.cli.status_output import format_batch_names, print_problems, print_status, status_to_json
from vsfg_pipeline.cli.workspace import LabelsOption, SettingsOption, StationOption, add_batch
from vsfg_pipeline.utils.errors import VsfgError

if TYPE_CHECKING:
    from vsfg_pipeline.lake.lake import Lake

OutputSet = dict[tuple[str, str | None], None]
"""An ordered set of (asset, batch) pairs."""


def add_and_run(
    directories: Annotated[list[Path] | None, typer.Argument(metavar="[FOLDER]...")] = None,
    station: StationOption = None,
    labels: LabelsOption = None,
    train: Annotated[bool, typer.Option("--train", help="Train now, without waiting for the weekly run.")] = False,
    assignments: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add each FOLDER as a batch, and recompute what is stale.

    Unreadable files are listed and skipped. The exit status is 1 if an asset or a check failed.

    Example: vsfg run cards/north-0412
    """
    from vsfg_pipeline.lake.layout import WorkspaceLayout
    from vsfg_pipeline.lake.workspace import find_workspace_root
    from vsfg_pipeline.planner.journal import record_run

    if not directories and (station or labels):
        raise typer.BadParameter("--station and --labels describe a FOLDER. Name one.")
    with record_run(WorkspaceLayout(find_workspace_root())):
        with redirect_stdout(sys.stderr):
            lake = open_lake(assignments or ())
            for directory in directories or ():
                add_batch(lake, directory, None, labels, station=station)
        run_pipeline(lake, train, as_json)


def run_pipeline(lake: "Lake", train: bool = False, as_json: bool = False) -> None:
    """Recompute the stale assets and print a summary. Raise a VsfgError if an asset or a check failed."""
    from vsfg_pipeline.maintenance.frame_copies import maintain_frame_copies
    from vsfg_pipeline.planner.scheduling import request_training
    from vsfg_pipeline.planner.staleness import StalenessResolver
    from vsfg_pipeline.planner.status import get_status
    from vsfg_pipeline.reader.file_counts import count_files
    from vsfg_pipeline.stages.ingest.assets import crops

    start_time = time.monotonic()
    lake.batches.add_inbox()
    if train:
        request_training(lake)
    with redirect_stdout(sys.stderr):
        computed, problems = _run_until_fresh(lake)
        for note in maintain_frame_copies(lake):
            print(note)
    status = get_status(StalenessResolver(lake, scan_seconds=0))
    cropped_batches = [batch for asset, batch in computed if asset == crops.name and batch]
    files = count_files(lake, cropped_batches) if cropped_batches and not status.failed else None
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if computed:
            crop_count = sum(batch.get("crops", 0) for batch in status.batches)
            print(f"Done in {time.monotonic() - start_time:.0f} s. The lake holds {crop_count:,} crops.")
        elif not status.batches:
            print(f"There are no batches yet. Use `vsfg run FOLDER`, or put a directory in {lake.layout.inbox}.")
        elif not status.failed:
            print("Nothing is stale.")
        if files:
            detector = lake.settings.detector
            subject = lake.settings.words.subject if detector.classes or detector.weights == "none" else "animal"
            print(
                f"Files{format_batch_names(cropped_batches)}: {files.animal:,} {subject}, {files.empty:,} empty, "
                f"{files.person:,} person, {files.unreadable:,} unreadable; {files.undated:,} undated."
            )
        print_problems(status, note_outputs=set(computed))
    if as_json:
        outputs = [{"asset": asset, "partition": batch} for asset, batch in computed]
        print_json(
            {
                "computed": outputs,
                "failed": status_to_json(status)["failed"],
                "unreadable": status.unreadable,
                "files": files._asdict() if files else None,
            }
        )
    if failed := dict.fromkeys(message.asset for message in status.failed):
        problems.append(f"These assets failed: {', '.join(failed)}.")
    problems += [f"The check of {message.asset} has failed." for message in status.failed_checks]
    if problems:
        raise VsfgError(" ".join(problems))


def _run_until_fresh(lake: "Lake") -> tuple[OutputSet, list[str]]:
    """Launch the planner's requests until nothing is stale. Return the computed outputs and the launcher's problems."""
    from vsfg_pipeline.lake.manifests import read_manifest
    from vsfg_pipeline.planner.scheduling import iter_build_requests

    requests = iter_build_requests(lake)
    if not (first_request := next(requests, None)):
        return {}, []
    from vsfg_pipeline.defs.in_process import InProcessLauncher

    computed: OutputSet = {}
    with InProcessLauncher(lake) as launcher:
        for request in chain([first_request], requests):
            print(f"{', '.join(request.assets)}{format_batch_names(request.batches)}")
            run_ids = launcher.launch(request)
            for asset in request.assets:
                for batch in request.batches or [None]:
                    if (manifest := read_manifest(lake.layout, asset, batch)) and manifest.run_id in run_ids:
                        computed[asset, batch] = None
        return computed, launcher.problems


def show_status(as_json: JsonOption = False) -> None:
    """Show what is stale, what failed and what needs review.

    Example: vsfg status
    """
    from vsfg_pipeline.planner.staleness import StalenessResolver
    from vsfg_pipeline.planner.status import get_status

    lake = open_lake()
    lake.batches.add_inbox()
    status = get_status(StalenessResolver(lake))
    if as_json:
        print_json(status_to_json(status))
    else:
        print_status(status)


def verify_workspace() -> None:
    """Check every manifest, checksum and index id. The exit status is 0 when the lake is intact.

    Example: vsfg verify
    """
    from vsfg_pipeline.planner import checks

    problems = checks.verify_lake(open_lake())
    print("\n".join(problems) or "The lake is intact.")
    if problems:
        raise typer.Exit(1)


def start_ui(
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="A port on localhost.")] = 3000,
) -> None:
    """Start Dagster's UI and daemon.

    The inbox sensor and the schedules are active while it runs.

    Example: vsfg ui --port 3000
    """
    from vsfg_pipeline.defs.history import discard_damaged_history

    layout = open_lake().layout
    discard_damaged_history(layout)
    root = str(layout.root)
    os.chdir(root)
    os.environ.update(DAGSTER_HOME=root, VSFG_WORKSPACE=root)
    print(f"Dagster's UI will be at http://127.0.0.1:{port}. Ctrl-C stops it.", flush=True)
    # A shell starts a background job with SIGINT ignored, and Dagster would then ignore SIGTERM as well.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", "Function `dev_command` is superseded")
    sys.argv = ["dagster", "dev", "--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    runpy.run_module("dagster", run_name="__main__")  # In this process, so that Dagster receives its signals.


def register_commands(app: typer.Typer) -> None:
    app.command("run")(add_and_run)
    app.command("status")(show_status)
    app.command("verify")(verify_workspace)
    app.command("ui")(start_ui)
