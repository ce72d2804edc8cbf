"""Settings for the daemon's schedules and for data retention."""

from datetime import time
from typing import Literal

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection

Weekday = Literal["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"]


class ScheduleSettings(SettingsSection):
    """The daemon's schedules, in this computer's local time. Restart `vsfg ui` after a change."""

    nightly_at: time = time(2, 0)
    """Time of the nightly scan of every batch's directory."""
    weekly_on: Weekday = "sunday"
    """Day of the weekly run, which trains, rebuilds the index and identifies old batches again."""
    weekly_at: time = time(3, 0)
    """Time of the weekly run."""
    sensor_seconds: int = Field(default=15, ge=1)
    """Interval at which the inbox is polled while no work is due."""
    batches_per_run: int = Field(default=50, ge=1)
    """Maximum number of batches in one Dagster run. Each run that the daemon starts reloads the models."""


class RetentionSettings(SettingsSection):
    """What is deleted after a run. Decisions, crops and originals are never deleted."""

    days: int = Field(default=30, ge=1, le=100_000)
    """Days for which an unused model, cache, checkpoint or report is kept."""
    models: int = Field(default=5, ge=1, le=100_000)
    """Number of promotions that can be rolled back, and of newest models that are kept regardless of age."""
    run_days: int = Field(default=30, ge=1, le=100_000)
    """Days for which Dagster keeps a run and its logs."""
    frame_copies_gb: float = Field(default=5, ge=0, le=1_000_000)
    """Disk budget for reduced copies of frames, which let you review a card after it is wiped. 0 keeps none."""
