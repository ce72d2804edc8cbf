"""Parse time zone names and list their UTC offset transitions."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from vsfg_pipeline.utils.errors import format_suggestion

_FIXED_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-]?)(0?\d|1[0-4])(?::?([0-5]\d))?", re.IGNORECASE)
_MINUTE = timedelta(minutes=1)
_QUARTER_HOUR = timedelta(minutes=15)  # Every offset transition falls on a quarter hour.
_WEEK = timedelta(weeks=1)


def parse_time_zone(name: str) -> tzinfo:
    """Parse an IANA name or a fixed offset such as `+02:00` or `UTC-5`. Raise ValueError for any other `name`."""
    if match := _FIXED_OFFSET.fullmatch(name):
        sign, hours, minutes = match.groups()
        return timezone(timedelta(hours=int(hours), minutes=int(minutes or 0)) * (-1 if sign == "-" else 1))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        fallback = "Give a name such as Europe/Brussels, or an offset such as +01:00."
        hint = format_suggestion(name, available_timezones(), fallback)
        raise ValueError(f"'{name}' is not a time zone. {hint}") from None


def iter_utc_offsets(name: str, year: int) -> Iterator[tuple[datetime, int]]:
    """Yield (UTC start time, minutes east of UTC) for each offset of the zone `name` that applies during `year`."""
    zone = parse_time_zone(name)

    def get_offset_minutes(utc_time: datetime) -> int:
        return (utc_time.replace(tzinfo=UTC).astimezone(zone).utcoffset() or timedelta()) // _MINUTE

    utc_time = datetime(year, 1, 1) - _WEEK
    yield utc_time, get_offset_minutes(utc_time)
    for _ in range(55):
        next_week = utc_time + _WEEK
        if get_offset_minutes(next_week) != get_offset_minutes(utc_time):
            while get_offset_minutes(utc_time) != get_offset_minutes(next_week):
                utc_time += _QUARTER_HOUR
            yield utc_time, get_offset_minutes(utc_time)
        utc_time = next_week
