"""The inbox sensor and the nightly and weekly schedules. Each launches the planner's next requests."""

import math
import time
from enum import Enum
from typing import get_args

import dagster as dg
from tzlocal import get_localzone_name

from vsfg_pipeline.config.operations import ScheduleSettings, Weekday
from vsfg_pipeline.defs.checks import build_problem_metadata, no_stale_partitions
from vsfg_pipeline.defs.history import prune_history
from vsfg_pipeline.defs.runs import (
    PHASE_TAG,
    PIPELINE_JOB,
    has_failed_to_start,
    iter_run_requests,
    list_active_runs,
    record_last_run,
    sync_partitions,
)
from vsfg_pipeline.lake.build_spec import Phase
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.checks import find_stale_partitions
from vsfg_pipeline.planner.journal import record_run
from vsfg_pipeline.planner.scheduling import (
    collect_garbage,
    create_backoff_predicate,
    plan_next_phase,
    request_weekly_work,
)
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.utils.hashing import compute_digest

ScheduleResult = list[dg.RunRequest] | dg.SkipReason
SENSOR_SCAN_SECONDS = 2  # A tick times out after 60 s, so it scans a sample of the batches. The schedules scan all.
TICK_SECONDS = 4  # Below the daemon's loop interval of 5 s, so that every loop evaluates the sensor.


class SkipCause(Enum):
    """Why a tick launches no run. The value is the message in Dagster's UI."""

    IDLE = "Nothing is due."
    RUN_ACTIVE = "A run is in progress."
    TRAINING_ACTIVE = "Training is in progress."
    START_FAILED = "The last run failed to start. Its page has the error. The launch is retried in a few minutes."


def build_inbox_sensor(settings: ScheduleSettings) -> dg.SensorDefinition:
    interval = min(settings.sensor_seconds, TICK_SECONDS)

    @dg.sensor(job=PIPELINE_JOB, minimum_interval_seconds=interval, default_status=dg.DefaultSensorStatus.RUNNING)
    def inbox(context: dg.SensorEvaluationContext, lake: dg.ResourceParam[Lake]) -> dg.SensorResult:
        """Registers new directories in data_lake/inbox, then launches the stale assets, one phase at a time.

        The next phase starts as soon as one ends. When nothing is due, the sensor waits `schedule.sensor_seconds`.
        """
        reported_digest, _, idle_until = (context.cursor or "").partition(" ")
        if 0 < float(idle_until or 0) - time.time() <= settings.sensor_seconds:
            return dg.SensorResult(skip_reason=SkipCause.IDLE.value)
        lake.batches.add_inbox()
        resolver = StalenessResolver(lake, SENSOR_SCAN_SECONDS)
        runs = _plan_runs(context.instance, resolver)
        if runs is SkipCause.RUN_ACTIVE:
            return dg.SensorResult(skip_reason=runs.value)
        stale_partitions = find_stale_partitions(resolver)
        check = dg.AssetCheckEvaluation(
            *no_stale_partitions.check_key,
            passed=not stale_partitions,
            metadata=build_problem_metadata(stale_partitions),
            severity=dg.AssetCheckSeverity.WARN,
        )
        idle_seconds = settings.sensor_seconds if isinstance(runs, SkipCause) else 0
        return dg.SensorResult(
            run_requests=None if isinstance(runs, SkipCause) else runs,
            skip_reason=runs.value if isinstance(runs, SkipCause) else None,
            asset_events=[check] if compute_digest(stale_partitions) != reported_digest else [],
            cursor=f"{compute_digest(stale_partitions)} {time.time() + idle_seconds}",
        )

    return inbox


def build_schedules(settings: ScheduleSettings) -> list[dg.ScheduleDefinition]:
    time_zone, running = get_localzone_name(), dg.DefaultScheduleStatus.RUNNING
    nightly_cron = f"{settings.nightly_at.minute} {settings.nightly_at.hour} * * *"
    weekly_cron = (
        f"{settings.weekly_at.minute} {settings.weekly_at.hour} * * {get_args(Weekday).index(settings.weekly_on)}"
    )

    @dg.schedule(nightly_cron, job=PIPELINE_JOB, execution_timezone=time_zone, default_status=running)
    def nightly(context: dg.ScheduleEvaluationContext, lake: dg.ResourceParam[Lake]) -> ScheduleResult:
        """Scans every batch's directory and launches the first stale phase. The sensor launches the rest."""
        with record_run(lake.layout):
            collect_garbage(lake)
            prune_history(context.instance, lake, lake.settings.keeping.run_days)
            return _plan_runs_after_full_scan(context.instance, lake)

    @dg.schedule(weekly_cron, job=PIPELINE_JOB, execution_timezone=time_zone, default_status=running)
    def weekly(context: dg.ScheduleEvaluationContext, lake: dg.ResourceParam[Lake]) -> ScheduleResult:
        """Requests training, an index rebuild and new identifications for old batches."""
        with record_run(lake.layout):
            request_weekly_work(lake)
            return _plan_runs_after_full_scan(context.instance, lake)

    return [nightly, weekly]


def _plan_runs_after_full_scan(instance: dg.DagsterInstance, lake: Lake) -> ScheduleResult:
    lake.batches.add_inbox()
    runs = _plan_runs(instance, StalenessResolver(lake, math.inf))
    return dg.SkipReason(runs.value) if isinstance(runs, SkipCause) else runs


def _plan_runs(instance: dg.DagsterInstance, resolver: StalenessResolver) -> list[dg.RunRequest] | SkipCause:
    """Return the runs to launch, or why there are none. An active training run blocks only other training runs."""
    lake = resolver.lake
    partitions = sync_partitions(instance, lake)
    active_phases = [run.tags.get(PHASE_TAG) for run in list_active_runs(instance, lake)]
    record_last_run(instance, lake)
    if any(phase != Phase.TRAINING for phase in active_phases):
        return SkipCause.RUN_ACTIVE
    if has_failed_to_start(instance):
        return SkipCause.START_FAILED
    requests = plan_next_phase(resolver, create_backoff_predicate(lake))
    if active_phases and any(request.phase == Phase.TRAINING for request in requests):
        return SkipCause.TRAINING_ACTIVE
    batches_per_run = lake.settings.schedule.batches_per_run
    return [
        run for request in requests for run in iter_run_requests(request, partitions, batches_per_run)
    ] or SkipCause.IDLE
