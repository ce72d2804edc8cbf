"""One nightly run on synthetic photos: uninterrupted, with an injected fault, and the recovery from that fault.

The functions that create a `FaultInjector` must run in a child process. See `testkit.crash_recovery`.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from testkit.fault_injector import BETWEEN_ASSETS, FaultInjector
from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline import cli
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.graph import iter_outputs
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.utils.hashing import compute_digest

SPECIES_NAMES = list(SPECIES)[:3]
# With these values, each long build takes more than a simulated minute, and the trained model is promoted.
NEW_PHOTO_COUNT = 42
SETTINGS = [
    *("training.min_crops=20", "training.augment.views=1", "training.stage1.epochs=40", "training.stage2.epochs=12"),
    *("promotion.min_groups=1", "promotion.margin=0"),
]


class ScenarioPaths(NamedTuple):
    directory: Path

    @property
    def workspace(self) -> Path:
        return self.directory / "workspace"

    @property
    def initial_card(self) -> Path:
        return self.directory / "earlier"

    @property
    def new_card(self) -> Path:
        return self.directory / "tonight"

    @property
    def fault_record(self) -> Path:
        """A pickle of the interrupted operation and the simulated time, written immediately before the fault."""
        return self.directory / "fault-record"

    def get_workspace_copy(self, build_index: int) -> Path:
        return self.directory / "copies" / str(build_index)


class BuildTrace(NamedTuple):
    """The build of one output in the reference run. The workspace was copied immediately before it."""

    location: str
    writes: list[str]
    start_seconds: int
    max_unsaved_seconds: int
    catalog_version: str


class ReferenceRun(NamedTuple):
    """The results of the uninterrupted run. Seconds are simulated."""

    builds: list[BuildTrace]
    total_seconds: int
    answers: dict[str, Any]
    """The search answer for each catalog version, oldest first."""
    versions: dict[Any, Any]


class FaultPoint(NamedTuple):
    build_index: int
    """The run starts from the workspace copy of this build."""
    location: str
    write_index: int
    """The fault is injected before this write at `location`."""
    use_dagster: bool
    """Whether to use `vsfg run` instead of calling the planner and executor directly."""


class RecoveryRun(NamedTuple):
    catalog_version: str
    """The catalog that the fault left, from which `answer` comes."""
    answer: Any
    decision_count: int
    """The decisions acknowledged in the interrupted run that are still stored."""
    seconds: int
    versions: dict[Any, Any]
    problems: list[str]


def run_reference(paths: ScenarioPaths) -> ReferenceRun:
    """Build a searchable lake, add a card and a label, and trace the run that ingests, trains and promotes."""
    _draw_card(paths.initial_card, range(6))
    _draw_card(paths.new_card, range(6, 6 + NEW_PHOTO_COUNT))
    lake = create_test_lake(paths.workspace, *SETTINGS)
    lake.batches.add(paths.initial_card, folder_labels=True)
    run_pipeline(lake)
    lake.batches.add(paths.new_card, folder_labels=True)
    label = {"species": SPECIES_NAMES[0], "sex": "female"}
    lake.decisions.add([Decision("label", _get_first_picture_id(lake), label, REVIEW_SOURCE)])

    injector = FaultInjector(paths.workspace)
    answers = {_get_catalog_version(lake): run_search(paths)}
    builds: list[BuildTrace] = []
    writes: list[tuple[str, int]] = []
    injector.on_write = lambda location, operation: writes.append((operation, injector.simulated_seconds))

    def trace_build(location: str, build: Callable[[], Any]) -> Any:
        catalog_version, start_seconds = _get_catalog_version(lake), injector.simulated_seconds
        (copy := paths.get_workspace_copy(len(builds))).parent.mkdir(exist_ok=True)
        # Copy in a subprocess: closing a database file in this process would release SQLite's locks on it.
        subprocess.run(["cp", "-aT", paths.workspace, copy], check=True)
        writes.clear()
        result = build()
        if writes:
            save_times = [seconds for operation, seconds in writes if operation.startswith(("commit", "rename"))]
            max_unsaved_seconds = max(end - start for start, end in pairwise([start_seconds, *save_times]))
            operations = [operation for operation, _ in writes]
            builds.append(BuildTrace(location, operations, start_seconds, max_unsaved_seconds, catalog_version))
        if _get_catalog_version(lake) != catalog_version:
            answers[_get_catalog_version(lake)] = run_search(paths)
        return result

    injector.wrap_build = trace_build
    run_pipeline(lake)
    trace_build(BETWEEN_ASSETS, lambda: run_pipeline(lake))
    injector.wrap_build = lambda asset, build: build()
    return ReferenceRun(builds, injector.simulated_seconds, answers, read_output_versions(lake))


def run_until_fault(paths: ScenarioPaths, point: FaultPoint, inject_fault: Callable[[], None]) -> None:
    """Store one decision, start a run, and call `inject_fault` at `point`."""
    lake, injector, write_count = Lake(paths.workspace), FaultInjector(paths.workspace), 0
    lake.decisions.add([Decision("checked", _get_first_picture_id(lake), {"queue": "uncertain"}, REVIEW_SOURCE)])

    def handle_write(location: str, operation: str) -> None:
        nonlocal write_count
        write_count += location == point.location
        if location == point.location and write_count == point.write_index + 1:
            paths.fault_record.write_bytes(pickle.dumps((operation, injector.simulated_seconds)))
            inject_fault()

    injector.on_write = handle_write
    run_nightly(paths, point.use_dagster)


def run_recovery(paths: ScenarioPaths, use_dagster: bool) -> RecoveryRun:
    """Search the lake in the state that the fault left, then run the pipeline."""
    lake = Lake(paths.workspace)
    catalog_version, answer = _get_catalog_version(lake), run_search(paths)
    decision_count = len(lake.decisions.list_active("checked"))
    injector = FaultInjector(paths.workspace)
    run_nightly(paths, use_dagster)
    seconds, stale_outputs = injector.simulated_seconds, run_pipeline(lake)
    problems = verify_lake(lake) + [f"The run left {output} stale." for output in stale_outputs]
    return RecoveryRun(catalog_version, answer, decision_count, seconds, read_output_versions(lake), problems)


def run_nightly(paths: ScenarioPaths, use_dagster: bool) -> None:
    if use_dagster:
        run_command(paths, "run")
    else:
        run_pipeline(Lake(paths.workspace))


def run_command(paths: ScenarioPaths, *arguments: str) -> None:
    """Run `vsfg` in this process, to avoid its import time. A failure raises `SystemExit`."""
    sys.argv = ["vsfg", "-w", str(paths.workspace), *arguments]
    try:
        cli.main()
    except SystemExit as error:
        if error.code:
            raise


def run_search(paths: ScenarioPaths) -> Any:
    answer = Workspace(paths.workspace).search(paths.initial_card / SPECIES_NAMES[0] / "0.jpg", k=100)
    results = [(result.crop_id, round(result.similarity, 4), result.species) for result in answer.results]
    return results, answer.candidates


def read_output_versions(lake: Lake) -> dict[Any, Any]:
    """Return the content digest of each output, of the label decisions and of the split assignments."""
    open_snapshot(lake, predictions=True)  # Refreshes deferred identifications.
    manifests = {(spec.name, batch): read_manifest(lake.layout, spec.name, batch) for spec, batch in iter_outputs(lake)}
    splits = lake.store.fetch_all("SELECT picture_id, split FROM split_assignments ORDER BY 1")
    return {output: manifest and manifest.version for output, manifest in manifests.items()} | {
        "decisions": compute_digest(lake.decisions.list_active("label")),
        "split assignments": compute_digest([tuple(row) for row in splits]),
    }


def _draw_card(directory: Path, seeds: range) -> None:
    for seed in seeds:
        species, taken_at = SPECIES_NAMES[seed % len(SPECIES_NAMES)], datetime(2025, 5, 1) + timedelta(hours=seed)
        draw_photo(directory / species / f"{seed}.jpg", species, seed, taken_at=taken_at, size=(160, 120))


def _get_first_picture_id(lake: Lake) -> str:
    return str(lake.store.fetch_all("SELECT picture_id FROM files WHERE file LIKE '%/0.jpg'")[0][0])


def _get_catalog_version(lake: Lake) -> str:
    manifest = read_manifest(lake.layout, "search_catalog")
    return manifest.version if manifest else "none"
