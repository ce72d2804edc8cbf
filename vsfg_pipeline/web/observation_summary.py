"""Aggregate visits by station, species and period, with camera effort and the number of unreviewed visits."""

from datetime import datetime, timedelta
from typing import Any

from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.stages.curation.deployments import count_working_days

_MAX_SPAN_DAYS = {"day": 62, "week": 2 * 366, "month": 10 * 366}  # Longer spans use years.
_TOTALS_QUERY = """
SELECT count(*) AS visits, count(*) FILTER (NOT confirmed) AS unreviewed,
       count(*) FILTER (count_estimated) AS estimated_counts
FROM (
    SELECT bool_and(confirmed) AS confirmed, bool_or(coalesce(count_estimated, count IS NOT NULL)) AS count_estimated
    FROM observations GROUP BY visit_id
)
"""
# Effort is read from `deployments`, because `rates` has no rows until some species is observed at some station.
# As in `rates`, copies and files with the role `train` contribute no effort.
_CREATE_EFFORT_VIEW = """
CREATE TEMP VIEW IF NOT EXISTS effort_deployments AS FROM deployments WHERE camera_days IS NOT NULL
AND deployment_id IN (
    SELECT deployment_id FROM visits.files
    JOIN batch_ledger.files f USING (batch, file, picture_id) JOIN batch_ledger.batches b USING (batch)
    WHERE visit_id IS NOT NULL AND NOT is_copy AND coalesce(f.role, b.role) != 'train'
    UNION SELECT deployment_id FROM observations
)
"""
_STATIONS_QUERY = """
WITH visit_counts AS (
    SELECT station, count(DISTINCT visit_id) AS visits, count(DISTINCT visit_id) FILTER (NOT confirmed) AS unreviewed
    FROM observations GROUP BY ALL
), effort AS (
    SELECT station, sum(camera_days) AS camera_days, bool_or(dates_inferred) AS dates_inferred
    FROM effort_deployments GROUP BY ALL
)
SELECT station, coalesce(visits, 0) AS visits, coalesce(unreviewed, 0) AS unreviewed, camera_days, dates_inferred
FROM visit_counts FULL JOIN effort USING (station) ORDER BY station NULLS LAST
"""
_CELLS_QUERY = """
SELECT o.station, o.species, count(*) AS visits, count(*) FILTER (NOT confirmed) AS unreviewed,
       max(visits_per_day) AS visits_per_day
FROM observations o LEFT JOIN rates r ON r.station = o.station AND r.species IS NOT DISTINCT FROM o.species
GROUP BY ALL ORDER BY ALL
"""
_TIMED_VISITS_QUERY = """
SELECT start, bool_and(confirmed) AS confirmed FROM observations
WHERE start IS NOT NULL AND time_flag IS DISTINCT FROM 'clock reset'
  AND ($1::TEXT IS NULL OR station = $1) AND ($2::TEXT IS NULL OR species = $2)
GROUP BY visit_id, start
"""
_SPAN_QUERY = """
SELECT min(start), max("end") FROM (
    SELECT start, "end" FROM effort_deployments
    UNION ALL SELECT start, "end" FROM observations WHERE time_flag IS DISTINCT FROM 'clock reset'
)
"""
_PERIODS_QUERY = f"""
WITH periods AS (
    SELECT unnest(generate_series(date_trunc($3, $4::TIMESTAMP), $5::TIMESTAMP, ('1 ' || $3)::INTERVAL)) AS start
)
SELECT p.start, p.start + ('1 ' || $3)::INTERVAL AS "end",
       count(t.start) AS visits, count(*) FILTER (NOT confirmed) AS unreviewed
FROM periods p LEFT JOIN ({_TIMED_VISITS_QUERY}) t ON date_trunc($3, t.start) = p.start GROUP BY ALL ORDER BY ALL
"""


def summarize_by_station(snapshot: Snapshot) -> dict[str, Any]:
    """Return the visit totals, a row per station, and a cell per station and species."""
    snapshot.connection.execute(_CREATE_EFFORT_VIEW)
    (totals,) = snapshot.query(_TOTALS_QUERY).to_pylist()
    return totals | {
        "stations": snapshot.query(_STATIONS_QUERY).to_pylist(),
        "cells": snapshot.query(_CELLS_QUERY).to_pylist(),
    }


def summarize_over_time(snapshot: Snapshot, station: str | None, species: str | None) -> dict[str, Any]:
    """Return visits and camera-days per period, optionally for one `station` and `species`.

    Every period in the lake's time span is included, so that zero effort can be told apart from zero visits.
    """
    snapshot.connection.execute(_CREATE_EFFORT_VIEW)
    start, end = snapshot.connection.execute(_SPAN_QUERY).fetchall()[0]
    if not start or not end:
        return {"period": "day", "periods": []}
    period = next((name for name, days in _MAX_SPAN_DAYS.items() if end - start <= timedelta(days)), "year")
    periods = snapshot.query(_PERIODS_QUERY, [station, species, period, start, end]).to_pylist()
    deployments = snapshot.query(
        "FROM effort_deployments WHERE $1::TEXT IS NULL OR station = $1", [station]
    ).to_pylist()
    for row in periods:
        days = sum(_count_days_in_period(deployment, row["start"], row["end"]) for deployment in deployments)
        row["camera_days"] = round(days, 3)
    return {"period": period, "periods": periods}


def _count_days_in_period(deployment: dict[str, Any], start: datetime, end: datetime) -> float:
    start, end = max(start, deployment["start"]), min(end, deployment["end"])
    if start >= end:
        return 0
    return count_working_days(start, end, [(outage["start"], outage["end"]) for outage in deployment["outages"] or ()])
