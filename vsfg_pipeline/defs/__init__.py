"""Dagster definitions: assets, checks, the job, schedules and the sensor. They delegate to the planner."""
