"""Build requests as Dagster runs, and the metadata that those runs record."""

import subprocess
import sys

import dagster as dg
import pyarrow as pa
import pytest
from filelock import FileLock

from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.defs import runs
from vsfg_pipeline.defs.in_process import InProcessLauncher, open_instance
from vsfg_pipeline.defs.resources import get_run_lock_name
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.build_spec import Phase, request_build
from vsfg_pipeline.lake.manifests import publish_manifest, read_manifest
from vsfg_pipeline.planner.checks import find_index_mismatches, find_stale_partitions
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import BuildRequest, iter_build_requests
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.stages.ingest import detections
from vsfg_pipeline.stages.training import splits
from vsfg_pipeline.utils.errors import VsfgError


@pytest.fixture
def lake(tmp_path):
    lake = create_test_lake(tmp_path)
    for name, species in zip("abc", SPECIES, strict=False):
        draw_photo(tmp_path / name / species / "1.jpg", species, name)
        lake.batches.add(tmp_path / name, folder_labels=True)
    return lake


def test_adjacent_batches_share_a_run_up_to_the_limit():
    run_requests = runs.iter_run_requests(
        BuildRequest(Phase.BATCHES, ("crops",), tuple("abcdf")), list("abcdef"), batches_per_run=3
    )
    partition_ranges = [
        [value for tag, value in item.tags.items() if tag.startswith("dagster/")] for item in run_requests
    ]
    assert partition_ranges == [["a", "c"], ["d"], ["f"]]


@pytest.mark.slow
def test_assets_report_metadata_and_a_failed_batch_is_isolated(lake, monkeypatch):
    def fail_for_b(context, build=detections.build_detections):
        if context.batch.name == "b":
            raise VsfgError("Injected failure.")
        build(context)

    monkeypatch.setattr(detections, "build_detections", fail_for_b)
    with InProcessLauncher(lake) as launcher:
        for request in iter_build_requests(lake):
            list(launcher.launch(request))
    assert launcher.problems == []

    instance = open_instance(lake.layout.root)
    assert instance.get_materialized_partitions(dg.AssetKey("identifications")) == {"a", "c"}
    assert find_stale_partitions(StalenessResolver(lake)) == ["b: detections is stale because it has not been built."]
    for spec in BUILD_SPECS.values():
        event = instance.get_latest_materialization_event(dg.AssetKey(spec.name)).asset_materialization
        manifest = read_manifest(lake.layout, spec.name, event.partition)
        assert event.metadata["version"].value == manifest.version
        assert spec.is_partitioned or event.tags["dagster/data_version"] == manifest.version
        assert manifest.skipped or (manifest.counts and "preview" in event.metadata), spec.name
        assert set(manifest.counts) <= set(event.metadata)
    recall_check = dg.AssetCheckKey(dg.AssetKey("faiss_index"), "index_finds_the_nearest")
    evaluation = instance.get_latest_asset_check_evaluation_record(recall_check).evaluation
    assert evaluation.passed and evaluation.metadata["recall@10"].value == 1
    stale_check = dg.AssetCheckKey(dg.AssetKey("batch_ledger"), "no_stale_partitions")
    assert instance.get_latest_asset_check_evaluation_record(stale_check).status.value == "FAILED"


def test_checks_detect_split_leak_and_index_mismatch(lake, monkeypatch):
    run_pipeline(lake)
    previous_index = read_manifest(lake.layout, "faiss_index")
    lake.batches.remove("c")
    request_build(lake, ["faiss_index"])
    run_pipeline(lake)
    index = read_manifest(lake.layout, "faiss_index")
    index.files["000.faiss"] = previous_index.files["000.faiss"]
    publish_manifest(lake.layout, index)
    assert find_index_mismatches(lake) == ["The index holds 3 vectors, which its id table of 2 rows does not match."]

    leak = pa.table({"crop_id": ["1", "2"], "group_id": ["g", "g"], "split": ["train", "validation"]})
    monkeypatch.setattr(splits, "build_splits", lambda context: context.write_table("crops", leak.to_pylist()))
    request_build(lake, ["splits"])
    with InProcessLauncher(lake) as launcher:
        list(launcher.launch(BuildRequest(Phase.LAKE, ("splits", "faiss_index"), ())))
    assert [item.asset for item in get_status(StalenessResolver(lake)).failed_checks] == ["faiss_index", "splits"]
    assert launcher.problems == []


def test_run_whose_process_died_is_marked_failed_and_a_live_one_is_not(lake, monkeypatch):
    monkeypatch.setattr(runs, "STARTUP_SECONDS", -1)
    instance = dg.DagsterInstance.ephemeral()
    dead, alive = (instance.add_run(dg.DagsterRun("pipeline", status=dg.DagsterRunStatus.STARTED)) for _ in range(2))
    with FileLock(lake.layout.get_lock_path(get_run_lock_name(alive.run_id))):
        assert [item.run_id for item in runs.list_active_runs(instance, lake)] == [alive.run_id]
    assert instance.get_run_by_id(dead.run_id).is_failure


def test_failed_start_delays_the_next_launch(monkeypatch):
    instance = dg.DagsterInstance.ephemeral()
    queued = instance.add_run(dg.DagsterRun("pipeline", status=dg.DagsterRunStatus.STARTING))
    assert not runs.has_failed_to_start(instance)
    instance.report_run_failed(queued)
    assert runs.has_failed_to_start(instance)
    monkeypatch.setattr(runs, "RESTART_SECONDS", -1)
    assert not runs.has_failed_to_start(instance)


def test_loading_the_definitions_and_the_commands_imports_no_model_library(lake):
    code = """
import sys
import vsfg_pipeline.cli.app
assert not {"dagster", "numpy", "pydantic"} & set(sys.modules)
from vsfg_pipeline.definitions import defs
defs().get_repository_def().load_all_definitions()
print({"torch", "openvino", "faiss", "ultralytics", "cv2"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=lake.layout.root, text=True) == "set()\n"
