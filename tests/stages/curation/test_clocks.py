from datetime import datetime, timedelta

import pytest

from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import (
    build_and_query,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_picture_ids,
    get_time_at,
    invoke_cli,
)
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride, store_capture_overrides
from vsfg_pipeline.utils.errors import VsfgError

FACTORY_TIME = datetime(2017, 1, 1)
TIMES_QUERY = "SELECT taken_at, time_flag FROM media WHERE status = 'ok' ORDER BY file"


def test_clock_reset_is_flagged_and_offset_corrects_it_without_decoding(lake, tmp_path):
    times = [get_time_at(), get_time_at(days=2), FACTORY_TIME, FACTORY_TIME + timedelta(days=1)]
    names = ["100RECNX/IMG_0001.JPG", "100RECNX/IMG_0002.JPG", "100RECNX/IMG_0003.JPG", "101RECNX/IMG_0001.JPG"]
    draw_card_photos(tmp_path / "card", dict(zip(names, times, strict=True)))
    lake.batches.add(tmp_path / "card", station="pond")

    assert [flag for _, flag in build_and_query(lake, "visits", TIMES_QUERY)] == [
        None,
        None,
        "clock reset",
        "clock reset",
    ]
    assert (
        "2 file(s), from card/100RECNX/IMG_0003.JPG on, follow a clock reset" in get_manifest(lake, "visits").notes[0]
    )
    assert fetch_rows(lake, "SELECT camera_days, dates_inferred FROM deployments") == [(2, True)]

    ledger = get_manifest(lake, "batch_ledger")
    assert "2 file(s)" in invoke_cli(lake, "clock", "card", "--from", "img_0003.jpg", "--true-time", "2025-06-05 06:00")
    assert build_and_query(lake, "visits", TIMES_QUERY) == [(get_time_at(days=days), None) for days in (0, 2, 3, 4)]
    assert get_manifest(lake, "batch_ledger") == ledger
    with pytest.raises(VsfgError, match=r"could be 100RECNX/IMG_0001\.JPG or 101RECNX"):
        invoke_cli(lake, "clock", "card", "--to", "IMG_0001.JPG", "--offset", "1h")

    invoke_cli(lake, "clock", "card", "--folder", "101RECNX", "--offset", "-1h30m")
    assert build_and_query(lake, "visits", TIMES_QUERY)[3] == (times[3] - timedelta(minutes=90), "clock reset")


def test_wiped_card_inherits_no_offset_and_is_not_a_reset(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"IMG_1.JPG": get_time_at(), "IMG_2.JPG": get_time_at(hours=1)})
    lake.batches.add(tmp_path / "card", station="pond")
    build_asset(lake, "visits")
    invoke_cli(lake, "clock", "card", "--offset", "+1h")
    draw_card_photos(tmp_path / "card", {"IMG_1.JPG": get_time_at(days=30), "IMG_2.JPG": get_time_at(days=31)})

    assert build_and_query(lake, "visits", "SELECT taken_at, time_flag FROM media ORDER BY ALL") == [
        (time, None)
        for time in (get_time_at(hours=1), get_time_at(hours=2), get_time_at(days=30), get_time_at(days=31))
    ]


def test_counter_wraparound_is_not_a_reset_but_unset_clock_is(lake, tmp_path):
    draw_card_photos(
        tmp_path / "card",
        {"IMG_0001.JPG": get_time_at(days=9), "IMG_9999.JPG": get_time_at(), "x/a.jpg": datetime(2000, 1, 1)},
    )
    lake.batches.add(tmp_path / "card")
    assert [flag for _, flag in build_and_query(lake, "visits", TIMES_QUERY)] == [None, None, "clock reset"]


def test_clock_zone_corrects_missing_daylight_saving(tmp_path):
    lake = create_test_lake(tmp_path / "workspace", "visits.time_zone=Europe/Brussels")
    before, after = datetime(2025, 3, 30, 1, 59), datetime(2025, 3, 30, 2, 1)
    draw_card_photos(tmp_path / "card", {"fixed/1.jpg": before, "fixed/2.jpg": after, "right/1.jpg": get_time_at()})
    lake.batches.add(tmp_path / "card", pattern="{station}")
    invoke_cli(lake, "clock", "card", "--folder", "fixed", "--zone", "+01:00")

    assert build_and_query(lake, "visits", "SELECT taken_at, utc_offset FROM media ORDER BY file") == [
        (before, 60),
        (datetime(2025, 3, 30, 3, 1), 120),
        (get_time_at(), 120),
    ]
    assert fetch_rows(lake, "SELECT count(DISTINCT visit_id) FROM media WHERE station = 'fixed'") == [(1,)]


def test_invalid_correction_raises_and_stores_nothing(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"IMG_9.JPG": get_time_at(), "IMG_10.JPG": get_time_at(hours=1)})
    lake.batches.add(tmp_path / "card")
    build_asset(lake, "visits")
    for arguments, message in [
        (["--zone", "Europe/Brusels"], "Did you mean 'Europe/Brussels'"),
        (["--zone", "+01:00", "--offset", "5"], "not an offset"),
        (["--offset", "99999d"], "not an offset"),
        (["--zone", "UTC", "--folder", "nowhere"], "no folder"),
        (["--from", "IMG_10.JPG", "--to", "IMG_9.JPG", "--offset", "1h"], "Swap"),
        (["--from", "IMG_11.JPG", "--offset", "1h"], "from IMG_9.JPG to IMG_10.JPG"),
        (["--true-time", "2025-06-02"], "06:10"),
        (["--true-time", "01/02/2025 06:00"], "2025-05-14 06:10'.$"),
        ([], "Give --offset"),
    ]:
        with pytest.raises(VsfgError, match=message):
            invoke_cli(lake, "clock", "card", *arguments)
    assert lake.store.fetch_all("SELECT * FROM records WHERE kind LIKE 'clock%'") == []


def test_offset_applies_to_imported_time_until_reimport(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"1.jpg": get_time_at(), "2.jpg": get_time_at(days=1), "3.jpg": None})
    lake.batches.add(tmp_path / "card", station="pond")
    keys = [("card", path.name, picture_id) for path, picture_id in get_picture_ids(lake).items()]
    imported = [get_time_at(), get_time_at(days=1, hours=1), get_time_at(days=2)]
    overrides = [CaptureOverride(*key, time) for key, time in zip(keys, imported, strict=True)]
    store_capture_overrides(lake, overrides)
    build_asset(lake, "visits")

    def read_times():
        return [time for time, _ in build_and_query(lake, "visits", TIMES_QUERY)]

    assert "Corrected 3 file(s)" in invoke_cli(lake, "clock", "card", "--offset", "+12h")
    store_capture_overrides(lake, overrides)
    assert read_times() == [time + timedelta(hours=12) for time in imported]
    invoke_cli(lake, "clock", "card", "--from", "2.jpg", "--true-time", "2025-06-10 06:00")
    assert read_times() == [get_time_at(hours=12), get_time_at(days=8), get_time_at(days=8, hours=23)]
    store_capture_overrides(lake, [CaptureOverride(*keys[0], get_time_at(hours=12))])
    assert read_times()[0] == get_time_at(hours=12)


def test_zone_applies_to_imported_time_equal_to_camera_time(tmp_path):
    lake = create_test_lake(tmp_path / "workspace", "visits.time_zone=+02:00")
    draw_card_photos(tmp_path / "card", {"1.jpg": get_time_at(), "2.jpg": get_time_at(days=1)})
    lake.batches.add(tmp_path / "card", station="pond")
    times = {"1.jpg": get_time_at(), "2.jpg": get_time_at(days=2)}
    store_capture_overrides(
        lake,
        [
            CaptureOverride("card", path.name, picture_id, times[path.name])
            for path, picture_id in get_picture_ids(lake).items()
        ],
    )
    build_asset(lake, "visits")
    assert "1 file(s) keep their imported time" in invoke_cli(lake, "clock", "card", "--zone", "UTC")
    assert build_and_query(lake, "visits", TIMES_QUERY) == [(get_time_at(hours=2), None), (get_time_at(days=2), None)]
