import os
import shutil
from datetime import datetime, timedelta, timezone

import av
import numpy as np
import pytest

from testkit.workspace import create_test_lake
from tests.stages.curation.support import (
    build_and_query,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_picture_ids,
    get_time_at,
    group_names_by_key,
)
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride, store_capture_overrides
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.stages.curation.path_patterns import validate_pattern
from vsfg_pipeline.utils.errors import VsfgError


def list_visit_files(lake):
    return group_names_by_key(build_and_query(lake, "visits", "SELECT file, visit_id FROM media"))


def test_frames_within_gap_form_one_visit_across_batches(lake, tmp_path):
    draw_card_photos(
        tmp_path / "one",
        {
            "a.jpg": get_time_at(),
            "b.jpg": get_time_at(seconds=300),
            "d.jpg": get_time_at(seconds=701),
            "none.jpg": None,
        },
    )
    draw_card_photos(tmp_path / "two", {"c.jpg": get_time_at(seconds=400), "none2.jpg": None})
    draw_card_photos(tmp_path / "far", {"e.jpg": get_time_at()})
    for name, station in (("one", "007"), ("two", "007"), ("far", "pond")):
        lake.batches.add(tmp_path / name, station=station)

    assert list_visit_files(lake) == [["a.jpg", "b.jpg", "c.jpg"], ["d.jpg"], ["e.jpg"], ["none.jpg"], ["none2.jpg"]]
    assert fetch_rows(lake, "SELECT station, taken_at, time_flag FROM media WHERE file = 'none.jpg'") == [
        ("007", None, "no time")
    ]
    assert fetch_rows(lake, 'SELECT max("end" - start) FROM visits.visits') == [(timedelta(seconds=400),)]


def test_stationless_directories_never_share_a_visit(lake, tmp_path):
    draw_card_photos(
        tmp_path / "card",
        {
            "x/1.jpg": get_time_at(),
            "x/2.jpg": get_time_at(seconds=1),
            "y/1.jpg": get_time_at(seconds=2),
            "y/2.jpg": None,
        },
    )
    lake.batches.add(tmp_path / "card")
    assert list_visit_files(lake) == [["x/1.jpg", "x/2.jpg"], ["y/1.jpg"], ["y/2.jpg"]]
    assert fetch_rows(lake, "FROM deployments") == []


def test_burst_sorted_into_species_directories_is_one_visit(lake, tmp_path):
    times = {
        "Crow/IMG_1.jpg": get_time_at(),
        "blank/IMG_2.jpg": get_time_at(seconds=1),
        "Crow/IMG_3.jpg": get_time_at(days=-40),
    }
    draw_card_photos(tmp_path / "sorted", times)
    lake.batches.add(tmp_path / "sorted", station="pond", folder_labels=True)
    assert list_visit_files(lake) == [["Crow/IMG_1.jpg", "blank/IMG_2.jpg"], ["Crow/IMG_3.jpg"]]
    assert fetch_rows(lake, "SELECT DISTINCT time_flag FROM media") == [(None,)]


def test_station_and_camera_come_from_the_path_pattern(lake, tmp_path):
    cases = {
        "{station}/{camera}": {"Éire's (N)/cam 1/DCIM/a.jpg": ("Éire's (N)", "cam 1"), "pond/a.jpg": (None, None)},
        "*\\{station}-{camera}\\": {"2025/pond-2/a.jpg": ("pond", "2")},
        "**/{station}_*.JPG": {"x/y/pond_12_3.jpg": ("pond", None), "oak_1.jpg": ("oak", None)},
        "site (old)+{camera}": {"site (old)+7/a.jpg": (None, "7")},
    }
    for index, (pattern, expected) in enumerate(cases.items()):
        validate_pattern(pattern)
        draw_card_photos(tmp_path / str(index), dict.fromkeys(expected, get_time_at()))
        lake.batches.add(tmp_path / str(index), pattern=pattern)

    actual = {
        file: tuple(location)
        for file, *location in build_and_query(lake, "visits", "SELECT file, station, camera FROM media")
    }
    assert actual == {file: location for expected in cases.values() for file, location in expected.items()}
    assert "1 file(s), from 0/pond/a.jpg on, do not match" in get_manifest(lake, "visits").notes[0]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{staton}", "Did you mean 'station'"),
        ("site", "must hold"),
        ("{camera}/{camera}", "once"),
        ("{station}/{c", ""),
    ],
)
def test_invalid_pattern_raises(pattern, message):
    with pytest.raises(VsfgError, match=message or "must hold"):
        validate_pattern(pattern)


def test_copied_card_counts_once_and_keeps_visit_id(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at(), "b.jpg": get_time_at(seconds=2)})
    lake.batches.add(tmp_path / "card")
    [(visit,)] = build_and_query(lake, "visits", "SELECT visit_id FROM visits.visits")
    lake.batches.add(shutil.copytree(tmp_path / "card", tmp_path / "again"), station="pond")

    assert build_and_query(lake, "visits", "SELECT visit_id, station FROM visits.visits") == [(visit, "pond")]
    assert fetch_rows(lake, "SELECT DISTINCT batch, is_copy, visit_id FROM media ORDER BY ALL") == [
        ("again", False, visit),
        ("card", True, visit),
    ]


def test_clip_extends_visit_to_its_last_frame(tmp_path):
    lake = create_test_lake(tmp_path / "workspace", "visits.gap_seconds=5")
    draw_card_photos(tmp_path / "card", {"after.jpg": get_time_at(seconds=12), "later.jpg": get_time_at(seconds=30)})
    with av.open(tmp_path / "card" / "clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=1, width=64, height=48)
        for second in range(10):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 20 * second, np.uint8))))
        clip.mux(stream.encode())
    os.utime(tmp_path / "card" / "clip.mp4", (0, 0))
    lake.batches.add(tmp_path / "card", station="pond")
    store_capture_overrides(
        lake,
        [CaptureOverride("card", "clip.mp4", get_picture_ids(lake)[tmp_path / "card" / "clip.mp4"], get_time_at())],
    )
    assert list_visit_files(lake) == [["after.jpg", "clip.mp4"], ["later.jpg"]]


def test_capture_overrides_outrank_file_metadata(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at(), "b.jpg": None, "c.jpg": None, "d.jpg": get_time_at()})
    lake.batches.add(tmp_path / "card", station="wrong")
    ids = {path.name: ("card", path.name, picture_id) for path, picture_id in get_picture_ids(lake).items()}
    store_deployments(lake, [Deployment("d1", "pond", time_zone="Europe/Brussels")])
    overrides = [
        CaptureOverride(*ids["a.jpg"], datetime(2024, 7, 1, 10, tzinfo=timezone(timedelta(0))), "d1"),
        *(CaptureOverride(*ids[name], station="oak", sequence="s") for name in ("b.jpg", "c.jpg")),
    ]
    assert [store_capture_overrides(lake, overrides, dry_run) for dry_run in (True, False, False)] == [3, 3, 0]
    assert store_capture_overrides(lake, [CaptureOverride(*ids["b.jpg"], get_time_at(days=1))]) == 1

    assert list_visit_files(lake) == [["a.jpg"], ["b.jpg", "c.jpg"], ["d.jpg"]]
    assert fetch_rows(lake, "SELECT station, deployment_id, taken_at, utc_offset FROM media ORDER BY file") == [
        ("pond", "d1", datetime(2024, 7, 1, 12), 120),
        ("oak", "oak", get_time_at(days=1), None),
        ("oak", "oak", None, None),
        ("wrong", "wrong", get_time_at(), None),
    ]


def test_capture_override_applies_to_copies_and_survives_rename(lake, tmp_path):
    draw_card_photos(tmp_path / "season/pond", {"a.jpg": get_time_at()})
    lake.batches.add(tmp_path / "season", pattern="{station}")
    lake.batches.add(tmp_path / "season/pond")
    store_capture_overrides(
        lake,
        [CaptureOverride("pond", "a.jpg", get_picture_ids(lake)[tmp_path / "season/pond/a.jpg"], get_time_at(hours=1))],
    )
    originals_query = "SELECT station, taken_at FROM media WHERE NOT is_copy"
    assert build_and_query(lake, "visits", originals_query) == [("pond", get_time_at(hours=1))]
    (tmp_path / "season/pond/a.jpg").rename(tmp_path / "season/pond/b.jpg")
    assert build_and_query(lake, "visits", originals_query) == [("pond", get_time_at(hours=1))]


def test_moved_directory_added_again_updates_paths_and_keeps_visits(lake, tmp_path):
    draw_card_photos(tmp_path / "old", {"a.jpg": get_time_at()})
    lake.batches.add(tmp_path / "old", station="pond")
    before = build_and_query(lake, "visits", "SELECT visit_id, station FROM visits.visits")
    lake.batches.add((tmp_path / "old").rename(tmp_path / "new"))
    assert build_and_query(lake, "visits", "SELECT visit_id, station FROM visits.visits") == before
    assert fetch_rows(lake, "SELECT path FROM batch_ledger.crops") == [(str(tmp_path / "new/a.jpg"),)]


def test_override_equal_to_camera_time_is_not_counted_as_a_change(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at()})
    lake.batches.add(tmp_path / "card")
    (picture_id,) = get_picture_ids(lake).values()
    overrides = [CaptureOverride("card", "a.jpg", picture_id, get_time_at(hours=hours)) for hours in (0, 1, 0)]
    assert [store_capture_overrides(lake, [override]) for override in overrides] == [0, 1, 1]
