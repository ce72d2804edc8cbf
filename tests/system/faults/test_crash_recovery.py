"""A nightly run recovers from each kind of interruption. `python -m benchmarks.faults` tests all the fault points."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from testkit import nightly_scenario
from testkit.crash_recovery import (
    MAX_REPEATED_SECONDS,
    ScenarioProcess,
    check_recovery,
    interrupt_run,
    restore_workspace,
    select_fault_points,
)
from testkit.fault_injector import BETWEEN_ASSETS, DAGSTER_STORAGE
from testkit.nightly_scenario import FaultPoint, ScenarioPaths
from testkit.workspace import query_rows, run_pipeline
from tests.system.faults.support import fill_disk, mount_tmpfs, run_with_hub_endpoint, send_sigint
from tests.web.support import serve_lake
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.journal import PROCESS_DIED_MESSAGE
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.utils.errors import DISK_FULL_MESSAGE, INTERRUPTED_MESSAGE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return ScenarioPaths(tmp_path_factory.mktemp("station"))


@pytest.fixture(scope="module")
def reference(paths):
    return ScenarioProcess(nightly_scenario.run_reference, paths).wait_for_result()


def find_build_index(reference, asset, occurrence=0):
    return [index for index, build in enumerate(reference.builds) if build.location == asset][occurrence]


def find_fault_point(reference, asset, operation, use_dagster=False, occurrence=0):
    """Return the point before the last write of that build of `asset` whose description starts with `operation`."""
    build_index = find_build_index(reference, asset, occurrence)
    writes = reference.builds[build_index].writes
    write_index = max(index for index, write in enumerate(writes) if write.startswith(operation))
    return FaultPoint(build_index, asset, write_index, use_dagster)


def read_status(paths):
    return get_status(StalenessResolver(Lake(paths.workspace)))


def test_fault_points_cover_every_asset_and_builds_checkpoint_every_minute(reference):
    points = select_fault_points(reference)
    assert len(set(points)) == 100
    assert {point.location for point in points} == {*BUILD_SPECS, BETWEEN_ASSETS, DAGSTER_STORAGE}
    assert len(reference.answers) == 3  # Before the run, with the new card, and with the new model.
    unsaved = {build.location: build.max_unsaved_seconds for build in reference.builds if build.max_unsaved_seconds}
    assert unsaved.keys() >= {"raw_media", "detections", "features", "stage1_model", "stage2_model"}
    assert max(unsaved.values()) <= MAX_REPEATED_SECONDS


@pytest.mark.parametrize(
    ("asset", "operation", "occurrence"),
    [
        ("detections", "commit", 0),
        ("stage1_model", "rename to manifest", 0),
        ("search_catalog", "rename to manifest", -1),
    ],
)
def test_run_recovers_from_sigkill(paths, reference, asset, operation, occurrence):
    point = find_fault_point(reference, asset, operation, occurrence=occurrence)
    interrupted = interrupt_run(paths, point)
    assert interrupted.exit_code == -signal.SIGKILL
    assert [(failure.asset, failure.message) for failure in read_status(paths).failed] == [(asset, INTERRUPTED_MESSAGE)]
    assert check_recovery(paths, reference, point, interrupted).violations == []


def test_run_recovers_from_sigkill_while_dagster_creates_its_databases(paths, reference):
    point = FaultPoint(find_build_index(reference, "faiss_index", -1), DAGSTER_STORAGE, 3, use_dagster=True)
    interrupted = interrupt_run(paths, point)
    assert read_status(paths).last_run.problem == PROCESS_DIED_MESSAGE
    assert check_recovery(paths, reference, point, interrupted).violations == []
    assert read_status(paths).last_run.problem is None


def test_run_recovers_from_sigint(paths, reference):
    point = find_fault_point(reference, "stage2_model", "flush", use_dagster=True)
    interrupted = interrupt_run(paths, point, send_sigint)
    assert interrupted.exit_code == 130 and "Traceback" not in interrupted.output
    assert read_status(paths).last_run.problem == INTERRUPTED_MESSAGE
    assert check_recovery(paths, reference, point._replace(use_dagster=False), interrupted).violations == []


def test_run_recovers_from_full_disk(paths, reference):
    point, filler = find_fault_point(reference, "crops", "commit", use_dagster=True), paths.workspace / "filler"
    with mount_tmpfs(paths.workspace):
        interrupted = interrupt_run(paths, point, partial(fill_disk, filler))
        assert interrupted.exit_code == 1
        assert DISK_FULL_MESSAGE in interrupted.output and "Traceback" not in interrupted.output
        fill_disk(paths.workspace / "second-filler")  # The run freed some space when it closed its files.
        status_process = ScenarioProcess(nightly_scenario.run_command, paths, "status")
        assert DISK_FULL_MESSAGE in status_process.wait_for_exit().output
        assert ScenarioProcess(nightly_scenario.run_search, paths).wait_for_result() in reference.answers.values()
        filler.unlink()
        assert check_recovery(paths, reference, point, interrupted).violations == []


def test_concurrent_runs_reproduce_the_reference_outputs(paths, reference):
    restore_workspace(paths, 0)
    with ThreadPoolExecutor() as pool:
        processes = [ScenarioProcess(nightly_scenario.run_nightly, paths, True) for _ in range(2)]
        results = list(pool.map(ScenarioProcess.wait_for_exit, processes))
    for result in results:
        assert (result.exit_code, result.orphan_pids) == (0, []), result.output
    assert run_pipeline(lake := Lake(paths.workspace)) == set()
    assert nightly_scenario.read_output_versions(lake) == reference.versions and verify_lake(lake) == []


def test_labels_submitted_during_a_run_are_kept(paths, reference):
    restore_workspace(paths, find_build_index(reference, "batch_ledger"))
    lake, expected_labels, request_count = Lake(paths.workspace), {}, 0
    crops = query_rows(lake, "SELECT crop_id, picture_id, frame_ms, [x, y, w, h] AS box FROM crops")
    with serve_lake(lake) as client, ThreadPoolExecutor() as pool:
        future = pool.submit(ScenarioProcess(nightly_scenario.run_nightly, paths, False).wait_for_result)
        while not future.done():
            crop, species = crops[request_count % len(crops)], nightly_scenario.SPECIES_NAMES[request_count % 3]
            target = {key: crop[key] for key in ("picture_id", "frame_ms", "box")} | {"species": species}
            assert client.post("/api/review/label", json={"targets": [target]}).is_success
            expected_labels[crop["crop_id"]] = species
            assert client.get("/api/review").is_success and client.get("/health").json()["crops"]
            request_count += 1
            time.sleep(0.3)
        future.result()
    run_pipeline(lake)
    labels = {tuple(row.values()) for row in query_rows(lake, "SELECT crop_id, species FROM labels")}
    assert expected_labels.items() <= labels
    assert len(lake.decisions.list_active("label")) > request_count > 1 and verify_lake(lake) == []


def test_cached_model_needs_no_connection_to_the_hub(paths, reference):
    restore_workspace(paths, find_build_index(reference, "training_set"))
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_hub:
        endpoint = f"http://127.0.0.1:{unresponsive_hub.getsockname()[1]}"
        results, _ = ScenarioProcess(run_with_hub_endpoint, paths, endpoint).wait_for_result()
        unresponsive_hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            unresponsive_hub.accept()
    assert len(results) > nightly_scenario.NEW_PHOTO_COUNT / 2
