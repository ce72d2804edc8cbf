from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from vsfg_pipeline.utils.time_zones import iter_utc_offsets


@pytest.mark.parametrize("name", ["America/St_Johns", "Australia/Lord_Howe", "Africa/Casablanca", "Asia/Kathmandu"])
def test_utc_offsets_match_zoneinfo(name):
    transitions = list(iter_utc_offsets(name, 2024))
    for hour in range(0, 366 * 24, 5):
        utc_time = datetime(2024, 1, 1) + timedelta(hours=hour)
        offset_minutes = [offset_minutes for start, offset_minutes in transitions if start <= utc_time][-1]
        assert timedelta(minutes=offset_minutes) == utc_time.replace(tzinfo=UTC).astimezone(ZoneInfo(name)).utcoffset()
