"""Stores clock offsets and clock zones. The `visits` asset applies them, so no original is read or changed."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.pinned_options import ZONE_PREFIX, read_pinned_options
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import NUMBER, TEXT, build_table
from vsfg_pipeline.stages.curation.capture_overrides import register_capture_overrides
from vsfg_pipeline.stages.curation.card_options import OptionChange, list_pictures, select_last_card, set_options
from vsfg_pipeline.stages.curation.tables import CLOCK_OFFSET_RECORD
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import parse_time
from vsfg_pipeline.utils.time_zones import parse_time_zone

_OFFSET_PATTERN = re.compile(r"([+-]?)(?:([0-3]?\d{1,4})d)?(?:(\d{1,5})h)?(?:(\d{1,6})m)?(?:(\d{1,9})s)?")
_TIMED_FILES_QUERY = """
SELECT file, picture_id, f.camera_time, coalesce(o.taken_at, f.camera_time) AS base_time
FROM batch_ledger.files f LEFT JOIN capture_overrides o USING (batch, file, picture_id)
WHERE batch = ? AND starts_with(file, ?) AND base_time IS NOT NULL
"""


class TimedFile(NamedTuple):
    file: str
    picture_id: str
    camera_time: datetime | None
    base_time: datetime
    """The time that an offset is added to: the imported one, or else `camera_time`."""


def parse_offset(text: str) -> timedelta:
    """Parse an offset such as `+1h`, `-30m` or `365d12h`."""
    match = _OFFSET_PATTERN.fullmatch(text.replace(" ", "").lower())
    if not match or not any(match.groups()[1:]):
        raise VsfgError(f"'{text}' is not an offset. Write it in d, h, m and s, as in +1h, -30m, 365d12h or 0s.")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[1:])
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds) * (-1 if match[1] == "-" else 1)


def compute_offset(true_time: str, timed_file: TimedFile) -> timedelta:
    """Return the offset that changes the time of `timed_file` to `true_time`."""
    with suppress(VsfgError):
        time, has_time_of_day = parse_time(true_time)
        if has_time_of_day and not time.tzinfo:
            return time - timed_file.base_time
    raise VsfgError(f"'{true_time}' is not a date and time without a zone. Write it like '2025-05-14 06:10'.")


def read_timed_files(lake: Lake, snapshot: Snapshot, batch: str, directory: str) -> list[TimedFile]:
    """Return the timed files of `directory` in name order, as of the last run and with the times imported since."""
    register_capture_overrides(lake, snapshot)
    return sorted(
        (
            TimedFile(**row)
            for row in snapshot.query(_TIMED_FILES_QUERY, (batch, _to_path_prefix(directory))).to_pylist()
        ),
        key=_get_sort_key,
    )


def select_timed_files(
    lake: Lake,
    timed_files: list[TimedFile],
    batch: str,
    directory: str,
    first: str | None,
    last: str | None,
    all_files: bool,
) -> list[TimedFile]:
    """Return `timed_files` from the name `first` to `last`. Without `all_files`, exclude those of earlier cards."""
    if not all_files:
        files = list_pictures(lake, lake.batches.get(batch), _to_path_prefix(directory))
        picture_ids = select_last_card(files, read_pinned_options(lake.store, batch))
        timed_files = [timed_file for timed_file in timed_files if timed_file.picture_id in picture_ids]
    if not timed_files:
        raise VsfgError(f"'{batch}/{directory}' has no file with a capture time. If it is new, run `vsfg run` first.")
    start = _find_file_indices(timed_files, first)[0] if first else 0
    stop = _find_file_indices(timed_files, last)[-1] + 1 if last else len(timed_files)
    if stop <= start:
        raise VsfgError(f"{last} comes before {first}. Swap --from and --to.")
    return timed_files[start:stop]


def set_offset(lake: Lake, timed_files: Sequence[TimedFile], offset: timedelta) -> list[TimedFile]:
    """Replace the offset of `timed_files` and return those whose time changes. A reused card does not inherit it."""
    with lake.store.transaction():
        offsets = _read_offsets(lake)

        def get_current_seconds(timed_file: TimedFile) -> float:
            base_time, seconds = offsets.get(_get_offset_key(timed_file), (None, 0))
            return (
                seconds
                if timed_file.base_time == timed_file.camera_time or timed_file.base_time.isoformat() == base_time
                else 0
            )

        changed = [
            timed_file for timed_file in timed_files if get_current_seconds(timed_file) != offset.total_seconds()
        ]
        if changed:
            pictures = [[*_get_offset_key(timed_file), timed_file.base_time.isoformat()] for timed_file in changed]
            record_key = str(len(lake.store.get_records(CLOCK_OFFSET_RECORD)) + 1)
            lake.store.put_records(
                CLOCK_OFFSET_RECORD, {record_key: {"seconds": offset.total_seconds(), "pictures": pictures}}
            )
    return changed


def set_zone(lake: Lake, batch: str, directory: str, name: str, all_files: bool) -> OptionChange:
    """Set the clock zone of `directory` in `batch` to `name`, for the last card and for later files."""
    try:
        parse_time_zone(name)
    except ValueError as error:
        raise VsfgError(str(error)) from error
    prefix = _to_path_prefix(directory)
    if not (lake.batches.get(batch).directory / prefix).is_dir() and prefix:
        raise VsfgError(f"The batch '{batch}' has no folder '{directory}'. Give its path within the batch's folder.")
    return set_options(lake, lake.batches.get(batch), {ZONE_PREFIX + prefix: name}, all_files, prefix)


def read_offset_table(lake: Lake) -> pa.Table:
    """Return one row per picture and camera time that has an offset."""
    schema = pa.schema({"picture_id": TEXT, "camera_time": TEXT, "base_time": TEXT, "seconds": NUMBER})
    return build_table(((*key, *value) for key, value in _read_offsets(lake).items()), schema)


def _read_offsets(lake: Lake) -> dict[tuple[str, str | None], tuple[str, float]]:
    """Map (picture_id, camera_time) to the latest (base_time, seconds). A record's base_time is optional."""
    return {
        (picture_id, times[0]): (times[-1], correction["seconds"])
        for correction in lake.store.get_records(CLOCK_OFFSET_RECORD).values()
        for picture_id, *times in correction["pictures"]
    }


def _get_offset_key(timed_file: TimedFile) -> tuple[str, str | None]:
    return timed_file.picture_id, timed_file.camera_time.isoformat() if timed_file.camera_time else None


def _to_path_prefix(directory: str) -> str:
    return (directory.replace("\\", "/").strip("/") + "/").lstrip("/")


def _get_sort_key(timed_file: TimedFile) -> tuple[str, datetime]:
    """Return a natural sort key, so that IMG_9 precedes IMG_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), timed_file.file), timed_file.base_time


def _find_file_indices(timed_files: Sequence[TimedFile], name: str) -> list[int]:
    """Return the indices of the one path that ends with `name`. A reused card may repeat the path."""
    suffix = "/" + name.replace("\\", "/").casefold()
    indices = [
        index for index, timed_file in enumerate(timed_files) if f"/{timed_file.file}".casefold().endswith(suffix)
    ]
    indices = [index for index in indices if len(timed_files[index].file) == len(name)] or indices
    files = sorted({timed_files[index].file for index in indices})
    if not files:
        raise VsfgError(
            f"No file with a capture time is named {name}. "
            f"The files range from {timed_files[0].file} to {timed_files[-1].file}."
        )
    if len(files) > 1:
        raise VsfgError(f"{name} could be {' or '.join(files[:3])}. Include its directory.")
    return indices
