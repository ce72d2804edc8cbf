"""Staleness resolution, scheduling and execution of asset builds."""
