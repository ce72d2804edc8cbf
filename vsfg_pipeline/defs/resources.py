"""The `lake` resource and the batch partitions."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.planner.journal import write_run_result
from vsfg_pipeline.utils.errors import VsfgError

BATCH_PARTITIONS = dg.DynamicPartitionsDefinition(name="batches")


class LakeResource(dg.ConfigurableResource[Lake]):
    """Opens the workspace in `root` once for each run, so that a run sees one version of the settings."""

    root: str

    def create_resource(self, context: dg.InitResourceContext) -> Iterator[Lake]:  # type: ignore[override]
        try:
            lake = Lake(Path(self.root))
        except VsfgError as error:  # Invalid settings fail a tick before any run exists to record the error.
            write_run_result(WorkspaceLayout(Path(self.root)), time.time(), str(error))
            raise
        with _hold_run_lock(lake.layout, context.run.run_id) if context.run else nullcontext():
            yield lake


def get_run_lock_name(run_id: str) -> str:
    return f"run-{run_id}"


@contextmanager
def _hold_run_lock(layout: WorkspaceLayout, run_id: str) -> Iterator[None]:
    """Hold a lock while the run is alive. Dagster leaves a killed run in the status STARTED."""
    path = layout.get_lock_path(get_run_lock_name(run_id))
    with FileLock(path):
        yield
    with suppress(OSError):
        path.unlink()
