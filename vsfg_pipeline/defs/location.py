"""Assembles the `Definitions` of one workspace."""

import warnings

import dagster as dg

from vsfg_pipeline.defs.assets import build_asset_definition
from vsfg_pipeline.defs.automation import build_inbox_sensor, build_schedules
from vsfg_pipeline.defs.checks import ASSET_CHECKS
from vsfg_pipeline.defs.resources import LakeResource
from vsfg_pipeline.defs.runs import PIPELINE_JOB
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.graph import BUILD_SPECS

warnings.filterwarnings("ignore", "Parameter `backfill_policy`", dg.BetaWarning)


def build_definitions(lake: Lake) -> dg.Definitions:
    schedule = lake.settings.schedule
    return dg.Definitions(
        assets=[build_asset_definition(spec, schedule.batches_per_run) for spec in BUILD_SPECS.values()],
        asset_checks=ASSET_CHECKS,
        jobs=[PIPELINE_JOB],
        schedules=build_schedules(schedule),
        sensors=[build_inbox_sensor(schedule)],
        resources={"lake": LakeResource(root=str(lake.layout.root))},
        executor=dg.in_process_executor,
    )
