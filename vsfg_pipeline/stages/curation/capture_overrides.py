"""Stores the capture times and stations that imported files give. They outrank EXIF and path patterns."""

import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.curation.queries import SQL_DIRECTORY, read_record_table, run_script
from vsfg_pipeline.stages.curation.tables import CAPTURE_OVERRIDE_RECORD

_CAMERA_TIME_QUERY = """
SELECT substr(json_extract(facts, '$.camera_time'), 1, 19) FROM files WHERE batch = ? AND file = ? AND picture_id = ?
"""


class CaptureOverride(NamedTuple):
    """The imported fields of one file. A field that is None keeps its stored value."""

    batch: str
    file: str
    picture_id: str
    taken_at: datetime | None = None
    """Local time at the station, or any time with its offset."""
    deployment_id: str | None = None
    station: str | None = None
    sequence: str | None = None
    """Files of one station with the same sequence share a visit."""


def merge_capture_overrides(overrides: Iterable[CaptureOverride]) -> dict[str, dict[str, Any]]:
    """Return the fields that `overrides` set, by record key."""
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    for override in overrides:
        fields[to_canonical_json(override[:3])].update(_to_record_value(override))
    return dict(fields)


def store_capture_overrides(lake: Lake, overrides: Iterable[CaptureOverride], dry_run: bool = False) -> int:
    """Store `overrides` unless `dry_run`, and return the number of files whose effective fields change."""
    with lake.store.transaction():
        changed, changed_count = {}, 0
        for key, value in merge_capture_overrides(overrides).items():
            stored = lake.store.get_record(CAPTURE_OVERRIDE_RECORD, key) or {}
            if stored | value != stored:
                changed[key] = stored | value
                changed_count += _drop_camera_time(lake, key, changed[key]) != _drop_camera_time(lake, key, stored)
        if not dry_run:
            lake.store.put_records(CAPTURE_OVERRIDE_RECORD, changed)
    return changed_count


def register_capture_overrides(lake: Lake, snapshot: Snapshot) -> None:
    """Create the table `capture_overrides`, with one row per file of the ledger that has an override."""
    records = read_record_table(lake.store, CAPTURE_OVERRIDE_RECORD)
    run_script(snapshot, SQL_DIRECTORY / "capture_overrides.sql", override_records=records)


def _drop_camera_time(lake: Lake, key: str, value: dict[str, Any]) -> dict[str, Any]:
    """Return `value` without a `taken_at` that equals the file's camera time, since that overrides nothing."""
    if "taken_at" not in value or value.get("utc_offset") is not None:
        return value
    if [value["taken_at"]] != [row[0] for row in lake.store.fetch_all(_CAMERA_TIME_QUERY, json.loads(key))]:
        return value
    return {name: item for name, item in value.items() if name not in ("taken_at", "utc_offset")}


def _to_record_value(override: CaptureOverride) -> dict[str, Any]:
    text_fields = {name: getattr(override, name) for name in ("deployment_id", "station", "sequence")}
    value = {name: text for name, text in text_fields.items() if text is not None}
    if taken_at := override.taken_at:
        utc_offset = taken_at.utcoffset()
        value["taken_at"] = taken_at.replace(tzinfo=None).isoformat()
        value["utc_offset"] = None if utc_offset is None else utc_offset // timedelta(minutes=1)
    return value
