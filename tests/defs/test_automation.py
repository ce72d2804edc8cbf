"""The schedules fire at the configured local times."""

from datetime import datetime
from zoneinfo import ZoneInfo

from dagster._utils.schedules import schedule_execution_time_iterator

from vsfg_pipeline.config.operations import ScheduleSettings
from vsfg_pipeline.defs import automation


def test_schedules_fire_at_configured_local_times(monkeypatch):
    monkeypatch.setattr(automation, "get_localzone_name", lambda: "America/Lima")
    settings = ScheduleSettings(nightly_at="01:30", weekly_on="tuesday", weekly_at="04:05")
    friday_noon = datetime(2025, 5, 16, 12, tzinfo=ZoneInfo("America/Lima")).timestamp()
    next_ticks = {
        schedule.name: next(
            schedule_execution_time_iterator(friday_noon, schedule.cron_schedule, schedule.execution_timezone)
        ).isoformat()
        for schedule in automation.build_schedules(settings)
    }
    assert next_ticks == {"nightly": "2025-05-17T01:30:00-05:00", "weekly": "2025-05-20T04:05:00-05:00"}
