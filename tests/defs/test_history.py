"""Pruning deletes old runs and keeps the lineage of current outputs."""

import dagster as dg

from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.defs.history import prune_history
from vsfg_pipeline.defs.in_process import InProcessLauncher, open_instance
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.build_spec import Phase, request_build
from vsfg_pipeline.planner.scheduling import BuildRequest


def test_pruning_keeps_runs_that_produced_current_outputs(tmp_path):
    lake = create_test_lake(tmp_path)
    draw_photo(tmp_path / "card" / "1.jpg", next(iter(SPECIES)), 1)
    lake.batches.add(tmp_path / "card")
    run_pipeline(lake)
    with InProcessLauncher(lake) as launcher:
        run_ids = []
        for _ in range(2):
            request_build(lake, ["raw_media"])
            run_ids += launcher.launch(BuildRequest(Phase.BATCHES, ("raw_media",), ("card",)))
    shard_directory = lake.layout.dagster / "history" / "runs"

    with open_instance(tmp_path) as instance:
        prune_history(instance, lake, keep_days=1)
        assert set(instance.get_run_ids()) == set(run_ids)
        prune_history(instance, lake, keep_days=0)
        assert instance.get_run_ids() == run_ids[1:]
        assert instance.get_materialized_partitions(dg.AssetKey("raw_media")) == {"card"}
        assert [path.name for path in shard_directory.glob("*.db")] == ["index.db"]
        assert instance.all_logs(run_ids[1]) == []
