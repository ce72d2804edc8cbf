"""Builds the `visits` asset: each file's station, local time and visit, and each deployment's effort."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import IncrementalScope
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import INTEGER, TEXT, TIME
from vsfg_pipeline.stages.curation.capture_overrides import register_capture_overrides
from vsfg_pipeline.stages.curation.clocks import read_offset_table
from vsfg_pipeline.stages.curation.deployments import (
    Deployment,
    count_working_days,
    load_deployments,
    read_sensitive_stations,
    trim_changeover_days,
)
from vsfg_pipeline.stages.curation.path_patterns import build_field_regex
from vsfg_pipeline.stages.curation.queries import SQL_DIRECTORY, count_rows, run_script
from vsfg_pipeline.stages.curation.tables import DEPLOYMENTS_TABLE, IMPORTED_OBSERVATION_RECORD
from vsfg_pipeline.utils.time_zones import iter_utc_offsets

_ZONE_PERIODS_SCHEMA = pa.schema(
    {"zone": TEXT, "year": INTEGER, "offset_minutes": INTEGER}
    | dict.fromkeys(("utc_from", "utc_to", "local_from", "local_to"), TIME)
)
_PATH_STATIONS_QUERY = """
SELECT batch, file, picture_id, coalesce(nullif(regexp_extract(file, ?, 1), ''), card_station) AS station,
       nullif(regexp_extract(file, ?, 1), '') AS camera
FROM batch_ledger.files WHERE coalesce(pattern, '') = ?
"""
_PREVIOUS_FILES_IN_SCOPE = "previous_files SEMI JOIN scope USING (picture_id)"
# Each picture with its current and previous locations.
_LOCATION_LINKS_QUERY = f"""
SELECT picture_id, hash_location(station, batch) FROM file_stations
UNION ALL SELECT picture_id, hash_location(station, batch) FROM {_PREVIOUS_FILES_IN_SCOPE}
"""
_MERGED_ACTIVITY_QUERY = f"""
FROM deployment_activity UNION ALL FROM memo ANTI JOIN (FROM {_PREVIOUS_FILES_IN_SCOPE}) USING (deployment_id)
"""
# The pictures whose row or latitude changed, and the others of their visits. Seasons depend on the latitude, and a
# visit's counts depend on all of its files.
_CHANGED_PICTURES_QUERY = f"""
WITH old_rows AS (
    FROM {_PREVIOUS_FILES_IN_SCOPE}
    LEFT JOIN (SELECT deployment_id, latitude FROM previous_deployments) USING (deployment_id)
), new_rows AS (
    FROM new_files SEMI JOIN scope USING (picture_id)
    LEFT JOIN (SELECT deployment_id, latitude FROM new_deployments) USING (deployment_id)
), changed_rows AS ((FROM old_rows EXCEPT FROM new_rows) UNION ALL (FROM new_rows EXCEPT FROM old_rows))
SELECT picture_id FROM changed_rows UNION SELECT picture_id FROM new_rows SEMI JOIN changed_rows USING (visit_id)
"""
_ZONE_YEARS_QUERY = """
SELECT DISTINCT zone, year(clock_time) FROM (
    SELECT clock_time, unnest([clock_zone, nearest_zone, getvariable('time_zone')]) AS zone
    FROM clocked_files LEFT JOIN nearest_deployments USING (file_id)
) WHERE zone IS NOT NULL AND year(clock_time) BETWEEN 1900 AND 9000
"""
_ADVICE_BY_CONDITION = {
    "time_flag = 'clock reset'": "follow a clock reset. Set their true time with `vsfg clock`",
    "time_flag = 'outside its deployment'": (
        "lie outside their deployment's dates. Correct the dates with `vsfg deployments import`, "
        "or the time with `vsfg clock`"
    ),
    "station IS NULL AND camera IS NULL AND (batch, picture_id) IN (FROM pictures_with_pattern)": (
        "do not match their batch's pattern, so they have no station. Give another pattern with `vsfg add`"
    ),
}


def build_visits(context: BuildContext) -> None:
    """Recompute the files, visits and deployments of every location that has a changed picture."""
    lake, snapshot, settings = context.lake, context.upstream, context.settings.visits
    stored_deployments = trim_changeover_days(load_deployments(lake))
    register_capture_overrides(lake, snapshot)
    run_script(
        snapshot,
        SQL_DIRECTORY / "stations.sql",
        stored_deployments=pa.Table.from_pylist(
            [_to_row(deployment) for deployment in stored_deployments], DEPLOYMENTS_TABLE.schema
        ),
        path_stations=_extract_path_stations(snapshot),
    )
    scope = IncrementalScope(context)
    if not scope.full_rebuild:
        scope.expand(
            _LOCATION_LINKS_QUERY,
            previous_files=scope.read_previous("files"),
            previous_deployments=scope.read_previous("deployments"),
        )
    scope.restrict_tables("batch_ledger.files", "batch_ledger.frames")
    run_script(
        snapshot, SQL_DIRECTORY / "clock_times.sql", clock_offsets=read_offset_table(lake), **settings.model_dump()
    )
    run_script(snapshot, SQL_DIRECTORY / "visits.sql", zone_periods=_build_zone_periods(snapshot))

    activity = (
        snapshot.query("FROM deployment_activity")
        if scope.full_rebuild
        else snapshot.query(_MERGED_ACTIVITY_QUERY, memo=scope.memo)
    )
    deployments = list(_iter_deployment_rows(lake, stored_deployments, activity.to_pylist()))
    tables = {
        "files": scope.merge_rows("files", "visit_files"),
        "visits": scope.merge_rows(
            "visits", "visit_periods", "visit_id", f"SELECT visit_id FROM {_PREVIOUS_FILES_IN_SCOPE}"
        ),
        "deployments": pa.Table.from_pylist(deployments, DEPLOYMENTS_TABLE.schema),
    }
    for name, table in tables.items():
        snapshot.connection.register(f"new_{name}", table)
    _record_summary(context)
    scope.write_tables(tables, _CHANGED_PICTURES_QUERY, memo=activity)


def _record_summary(context: BuildContext) -> None:
    context.counts = {
        "visits": count_rows(context.upstream, "new_visits"),
        "deployments": count_rows(context.upstream, "new_deployments"),
        "deployments with inferred dates": count_rows(context.upstream, "new_deployments WHERE dates_inferred"),
        "copies": count_rows(context.upstream, "new_files WHERE is_copy"),
        "files with no time": count_rows(context.upstream, "new_files WHERE time_flag = 'no time'"),
    }
    for condition, advice in _ADVICE_BY_CONDITION.items():
        query = f"SELECT count(*), min(batch || '/' || file) FROM new_files WHERE {condition}"
        ((file_count, example),) = context.upstream.connection.execute(query).fetchall()
        if file_count:
            context.notes.append(f"{file_count} file(s), from {example} on, {advice}.")
    if truncated := context.upstream.query("FROM new_deployments WHERE planned_end NOT NULL ORDER BY ALL").to_pylist():
        first = truncated[0]
        context.notes.append(
            f"The effort of {len(truncated)} deployment(s) ends at the last card that was read, before the planned "
            f"end: '{first['deployment_id']}' counts {first['camera_days'] or 0:.1f} camera-days, not those up to "
            f"{first['planned_end']:%Y-%m-%d}. Once a camera is retrieved, import its end date again."
        )


def _extract_path_stations(snapshot: Snapshot) -> pa.Table:
    """Return each file's station and camera. One query per pattern compiles its regex once, not per file."""
    patterns = snapshot.query("SELECT DISTINCT coalesce(pattern, '') FROM batch_ledger.files UNION SELECT ''")[0]
    return pa.concat_tables(
        snapshot.query(
            _PATH_STATIONS_QUERY, (build_field_regex(pattern, "station"), build_field_regex(pattern, "camera"), pattern)
        )
        for pattern in patterns.to_pylist()
    )


def _build_zone_periods(snapshot: Snapshot) -> pa.Table:
    """Return the periods of constant UTC offset for each zone and year in use. A repeated hour is the later one."""
    rows = []
    for name, year in snapshot.connection.execute(_ZONE_YEARS_QUERY).fetchall():
        transitions = [*iter_utc_offsets(name, year), (datetime(year + 2, 1, 1), 0)]
        for (period_start, offset_minutes), (period_end, next_offset_minutes) in pairwise(transitions):
            local_bounds = (
                period_start + timedelta(minutes=offset_minutes),
                period_end + timedelta(minutes=next_offset_minutes),
            )
            rows.append(
                dict(
                    zip(
                        _ZONE_PERIODS_SCHEMA.names,
                        (name, year, offset_minutes, period_start, period_end, *local_bounds),
                        strict=True,
                    )
                )
            )
    return pa.Table.from_pylist(rows, _ZONE_PERIODS_SCHEMA)


def _iter_deployment_rows(
    lake: Lake, stored_deployments: Sequence[Deployment], activity: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Yield the stored and the inferred deployments, with missing dates taken from `activity`."""
    stored_by_id = {deployment.deployment_id: deployment for deployment in stored_deployments}
    activity_by_id = {row["deployment_id"]: row for row in activity}
    inferred = [
        _infer_deployment(row, stored_by_id.get(row["nearest_id"]))
        for deployment_id, row in activity_by_id.items()
        if deployment_id not in stored_by_id
    ]
    sensitive_stations = read_sensitive_stations(lake, stored_deployments)
    last_activity = _find_last_activity(lake, stored_deployments, activity)
    for deployment in (*stored_deployments, *inferred):
        dates_inferred = not (deployment.start and deployment.end)
        if dates_inferred and (row := activity_by_id.get(deployment.deployment_id)):
            deployment = replace(
                deployment,
                start=deployment.start or row["first_time"],
                end=deployment.end or row["last_time"],
                outages=(*deployment.outages, *map(tuple, row["long_gaps"] or ())),
            )
        start, end, planned_end = deployment.start, deployment.end, None
        if deployment.end_planned and end:
            last_time = last_activity.get(deployment.deployment_id, start)
            if last_time is None or last_time < end:
                end, planned_end = last_time and max(last_time, start or last_time), end
        yield _to_row(deployment) | {
            "end": end,
            "planned_end": planned_end,
            "time_zone": deployment.time_zone or lake.settings.visits.time_zone,
            "dates_inferred": dates_inferred or planned_end is not None,
            "camera_days": round(count_working_days(start, end, deployment.outages), 3) if start and end else None,
            "sensitive": deployment.station.lower() in sensitive_stations,
        }


def _find_last_activity(
    lake: Lake, stored_deployments: Sequence[Deployment], activity: Sequence[Mapping[str, Any]]
) -> dict[str, datetime]:
    """Return, by deployment id, the time of its last photo or imported observation. Only planned ends need it."""
    planned = {deployment.deployment_id: deployment for deployment in stored_deployments if deployment.end_planned}
    if not planned:
        return {}
    # A photo of the same camera within `silence_days` after the planned end shows that the camera ran until that end.
    # A later one may come from a wrong clock.
    max_gap = timedelta(days=lake.settings.visits.silence_days)
    times = [
        (row["last_time"], row["nearest_id"])
        for row in activity
        if row["last_time"] and (deployment := planned.get(row["nearest_id"]))
        if not (deployment.camera and row["camera"]) or row["camera"].lower() == deployment.camera_key[1]
        if deployment.end and row["first_time"] - deployment.end <= max_gap
    ]
    times += [
        (datetime.fromisoformat(row["end"]), row["deployment_id"])
        for row in lake.store.get_records(IMPORTED_OBSERVATION_RECORD).values()
    ]
    return {deployment_id: time for time, deployment_id in sorted(times)}


def _infer_deployment(activity: Mapping[str, Any], nearest: Deployment | None) -> Deployment:
    """Return a deployment for `activity`, with the coordinates and zone of the `nearest` stored one."""
    inferred = Deployment(activity["deployment_id"], activity["station"], activity["camera"])
    if nearest is None:
        return inferred
    return replace(inferred, latitude=nearest.latitude, longitude=nearest.longitude, time_zone=nearest.time_zone)


def _to_row(deployment: Deployment) -> dict[str, Any]:
    return asdict(deployment) | {"outages": sorted(deployment.outages)}
