"""Converts build requests to Dagster run requests, and tracks which runs are alive."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

import dagster as dg

from vsfg_pipeline.defs.resources import BATCH_PARTITIONS, get_run_lock_name
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.failures import is_locked
from vsfg_pipeline.planner.journal import write_run_result
from vsfg_pipeline.planner.scheduling import BuildRequest

PIPELINE_JOB = dg.define_asset_job(
    "pipeline",
    description="Every asset. The planner launches the part of it that is stale.",
    executor_def=dg.in_process_executor,
)
PHASE_TAG = "vsfg/wave"
COMMAND_TAG = "vsfg/launched_by"
STARTUP_SECONDS = 90  # A run that holds no lock after this time is considered dead.
RESTART_SECONDS = 300
_FINISHED_STATUSES = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE]
_QUEUED_STATUSES = [dg.DagsterRunStatus.QUEUED]
_RUNNING_STATUSES = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING]


def sync_partitions(instance: dg.DagsterInstance, lake: Lake) -> list[str]:
    """Set Dagster's partition keys to the registered batches, and return them in Dagster's order."""
    name = str(BATCH_PARTITIONS.name)
    batches, existing = [batch.name for batch in lake.batches.list_all()], set(instance.get_dynamic_partitions(name))
    for removed in existing.difference(batches):
        instance.delete_dynamic_partition(name, removed)
    instance.add_dynamic_partitions(name, [batch for batch in batches if batch not in existing])
    return list(instance.get_dynamic_partitions(name))


def iter_run_requests(
    request: BuildRequest, partitions: Sequence[str], batches_per_run: int
) -> Iterator[dg.RunRequest]:
    """Yield one run request for each range of adjacent requested partitions, up to `batches_per_run` long.

    Dagster can target only a contiguous range. No request has a run key, because Dagster never relaunches a used key,
    even after a failure.
    """
    selection, tags = [dg.AssetKey(asset) for asset in request.assets], {PHASE_TAG: request.phase.value}
    if not request.batches:
        yield dg.RunRequest(asset_selection=selection, tags=tags)
    for is_requested, adjacent_batches in groupby(partitions, set(request.batches).__contains__):
        batches = list(adjacent_batches) if is_requested else []
        for start in range(0, len(batches), batches_per_run):
            first, *others = batches[start : start + batches_per_run]
            partition_tags = {"dagster/partition": first}
            if others:
                partition_tags = {
                    "dagster/asset_partition_range_start": first,
                    "dagster/asset_partition_range_end": others[-1],
                }
            yield dg.RunRequest(asset_selection=selection, tags=tags | partition_tags)


def list_active_runs(instance: dg.DagsterInstance, lake: Lake) -> list[dg.DagsterRun]:
    """Return the runs that are queued or alive, and mark those whose process has died as failed."""
    active = []
    for record in instance.get_run_records(dg.RunsFilter(statuses=_QUEUED_STATUSES + _RUNNING_STATUSES)):
        run = record.dagster_run
        is_past_startup = (
            run.status in _RUNNING_STATUSES and time.time() - record.update_timestamp.timestamp() > STARTUP_SECONDS
        )
        if is_past_startup and not is_locked(lake.layout, get_run_lock_name(run.run_id)):
            instance.report_run_failed(run, "The run's process has died. The next run resumes from its saved work.")
        else:
            active.append(run)
    return active


def record_last_run(instance: dg.DagsterInstance, lake: Lake) -> None:
    """Write the result of Dagster's latest finished run to the journal, unless `vsfg run` launched and recorded it."""
    for record in instance.get_run_records(
        dg.RunsFilter(statuses=_FINISHED_STATUSES), limit=1, order_by="update_timestamp"
    ):
        run, problem = record.dagster_run, None
        if COMMAND_TAG in run.tags:
            return
        if run.is_failure:
            events = instance.get_records_for_run(run.run_id, of_type=dg.DagsterEventType.RUN_FAILURE).records
            messages = [event.event_log_entry.message for event in events[-1:]]
            problem = " ".join([*messages, f"Its log is in `vsfg ui`, under the run {run.run_id[:8]}."])
        write_run_result(lake.layout, record.update_timestamp.timestamp(), problem)


def has_failed_to_start(instance: dg.DagsterInstance) -> bool:
    """Return whether the newest run recently failed before its first step. The planner's backoff cannot see that."""
    return any(
        record.dagster_run.is_failure
        and record.start_time is None
        and time.time() - record.update_timestamp.timestamp() < RESTART_SECONDS
        for record in instance.get_run_records(limit=1)
    )
