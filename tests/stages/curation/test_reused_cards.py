"""A directory receives successive cards, and each picture keeps the options of its own card."""

import shutil

import pytest

from testkit.workspace import build_asset
from tests.stages.curation.support import (
    AMBER,
    build_and_query,
    draw_card_photos,
    get_picture_ids,
    get_time_at,
    invoke_cli,
)
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride, store_capture_overrides

STATION_COUNTS_QUERY = "SELECT station, count(*) FROM media GROUP BY ALL ORDER BY ALL"


def insert_card(mount_point, first_day, file_count, directory="DCIM"):
    shutil.rmtree(mount_point, ignore_errors=True)
    draw_card_photos(
        mount_point,
        {f"{directory}/IMG_{index}.JPG": get_time_at(days=first_day + index) for index in range(file_count)},
    )


@pytest.fixture
def mount_point(lake, tmp_path):
    """A directory whose first card, three photos from the station North, has been ingested."""
    insert_card(tmp_path / "SDCARD", 0, 3)
    invoke_cli(lake, "add", tmp_path / "SDCARD", "--station", "North")
    build_asset(lake, "visits")
    return tmp_path / "SDCARD"


@pytest.mark.slow
def test_new_station_and_its_correction_leave_earlier_card_unchanged(lake, mount_point):
    insert_card(mount_point, 30, 2)
    assert "3 earlier file(s) keep" in invoke_cli(lake, "add", mount_point, "--station", "Pnod")
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("North", 3), ("Pnod", 2)]
    (mount_point / "DCIM/IMG_0.JPG").unlink()
    assert "apply to 2 file(s)" in invoke_cli(lake, "add", mount_point, "--station", "Pond")
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("North", 3), ("Pond", 2)]
    assert "apply to" not in invoke_cli(lake, "add", mount_point, "--station", "Pond")
    invoke_cli(lake, "add", mount_point, "--station", "Lake", "--all-files")
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("Lake", 5)]


@pytest.mark.parametrize("has_derived_outputs", [True, False])
def test_unwiped_card_applies_station_to_new_photos_only(lake, mount_point, has_derived_outputs):
    if not has_derived_outputs:  # As after a restore.
        shutil.rmtree(lake.layout.derived)
    draw_card_photos(mount_point, {"DCIM/IMG_9.JPG": get_time_at(days=30)})
    invoke_cli(lake, "add", mount_point, "--station", "Pond")
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("North", 3), ("Pond", 1)]


def test_station_from_an_import_or_pattern_is_reported_as_unchanged(lake, mount_point):
    picture_id = get_picture_ids(lake)[mount_point / "DCIM/IMG_0.JPG"]
    store_capture_overrides(lake, [CaptureOverride("SDCARD", "DCIM/IMG_0.JPG", picture_id, station="Lake")])
    output = invoke_cli(lake, "add", mount_point, "--pattern", "{station}/IMG_1.JPG")
    assert "1 file(s) keep the station" in output
    output = invoke_cli(lake, "add", mount_point, "--station", "Pond")
    assert "apply to 1 file(s)" in output
    assert "2 file(s) keep the station" in output
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("DCIM", 1), ("Lake", 1), ("Pond", 1)]


def test_an_assumed_station_is_reported_and_can_be_corrected(lake, mount_point):
    insert_card(mount_point, 30, 2)
    assert "Assumed for new files, as given earlier: --station North" in invoke_cli(lake, "add", mount_point)
    build_asset(lake, "visits")
    note = read_manifest(lake.layout, "raw_media", "SDCARD").notes[0]
    assert "assumed to be from the previous card's station, 'North'" in note
    invoke_cli(lake, "add", mount_point, "--station", "Pond")
    assert build_and_query(lake, "visits", STATION_COUNTS_QUERY) == [("North", 3), ("Pond", 2)]


@pytest.mark.slow
def test_pattern_labels_role_and_zone_stay_with_their_card(lake, tmp_path):
    mount_point = tmp_path / "SDCARD"
    insert_card(mount_point, 0, 1, f"North/{AMBER}")
    invoke_cli(lake, "add", mount_point, "--pattern", "{station}", "--labels", "folders", "--role", "gallery")
    invoke_cli(lake, "clock", "SDCARD", "--zone", "+03:00")
    build_asset(lake, "labels")
    insert_card(mount_point, 30, 1, "Other/Blue Tindle")
    invoke_cli(lake, "add", mount_point, "--station", "Pond", "--role", "train")
    query = (
        "SELECT station, utc_offset, searched, species FROM media JOIN crops USING (picture_id)"
        " LEFT JOIN labels USING (crop_id) ORDER BY ALL"
    )
    assert build_and_query(lake, "labels", query) == [("North", 180, True, AMBER), ("Pond", None, False, None)]
    assert lake.batches.get("SDCARD").is_searched


def test_a_clock_correction_applies_to_the_last_card(lake, mount_point):
    insert_card(mount_point, 30, 1)
    build_asset(lake, "visits")
    output = invoke_cli(lake, "clock", "SDCARD", "--offset", "+1h", "--zone", "+02:00")
    assert "Corrected 1 file(s)" in output
    assert "3 file(s) of earlier cards are unchanged" in output
    assert build_and_query(lake, "visits", "SELECT taken_at, utc_offset FROM media ORDER BY ALL") == [
        *((get_time_at(days=day), None) for day in range(3)),
        (get_time_at(days=30, hours=1), 120),
    ]
    assert "Nothing changed" in invoke_cli(lake, "clock", "SDCARD", "--offset", "+1h", "--zone", "+02:00")


def test_config_reports_only_a_real_change(lake):
    assert "Changed" in invoke_cli(lake, "config", "visits.gap_seconds=7")
    assert "Nothing changed" in invoke_cli(lake, "config", "visits.gap_seconds=7")
