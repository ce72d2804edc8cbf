"""Open a consistent snapshot of the published tables for queries."""

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.planner.executor import refresh_identifications
from vsfg_pipeline.planner.graph import iter_outputs
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.labels.privacy import create_privacy_view


def open_snapshot(lake: Lake, predictions: bool = False) -> Snapshot:
    """Return a snapshot of every published table. With `predictions`, first rebuild deferred identifications."""
    if predictions:
        refresh_identifications(lake)
    resolver = StalenessResolver(lake, scan_seconds=0)
    for spec, batch in iter_outputs(lake):
        if manifest := resolver.get_manifest(spec.name, batch):
            manifest.require_intact(lake.layout)
    snapshot = resolver.create_snapshot()
    create_privacy_view(lake, snapshot)
    return snapshot
