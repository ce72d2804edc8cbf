"""Imported boxes, review verdicts, and the fallback for a missing original."""

import shutil

import pytest

from tests.stages.ingest.support import ASSETS, generate_image, write_file
from vsfg_pipeline.lake.archive import Archive, find_archive_corruption, find_missing_crops, iter_crop_images
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

LEFT, NEAR_LEFT, RIGHT = Box(0.1, 0.2, 0.3, 0.5), Box(0.12, 0.22, 0.3, 0.5), Box(0.6, 0.2, 0.3, 0.5)


@pytest.fixture
def picture_id(card):
    write_file(card.directory / "a.jpg", generate_image(size=(640, 480)))
    return card.build_crops().read_files()["a.jpg"]["picture_id"]


def import_boxes(card, picture_id, origin, scores):
    card.lake.decisions.apply_import(
        [Decision("box", picture_id, {"score": score}, "megadetector", origin, box) for box, score in scores.items()]
    )


def add_decision(card, picture_id, kind, box, source=REVIEW_SOURCE, **value):
    card.lake.decisions.add([Decision(kind, picture_id, value, source, box=box)])


def build_box_statuses(card):
    return {Box(*(row[side] for side in "xywh")): row["status"] for row in card.build_crops().read_table("crops.crops")}


def test_latest_import_replaces_detector_without_loading_it(card, picture_id, tmp_path):
    (tmp_path / "broken.pt").write_bytes(b"no weights")
    card.configure(f"detector.weights={tmp_path / 'broken.pt'}")
    import_boxes(card, picture_id, "first.json", {LEFT: 0.9, RIGHT: 0.01})
    assert build_box_statuses(card) == {LEFT: "kept", RIGHT: "weak"}
    import_boxes(card, picture_id, "second.json", {None: None})
    assert build_box_statuses(card) == {}
    assert len(card.read_table("detections.frames")) == 1


def test_keep_verdict_overrides_weak_and_missing_boxes(card, picture_id):
    import_boxes(card, picture_id, "md.json", {LEFT: 0.01})
    add_decision(card, picture_id, "verdict", LEFT, keep=True)
    add_decision(card, picture_id, "verdict", RIGHT, keep=True)
    assert build_box_statuses(card) == {LEFT: "kept", RIGHT: "kept"}
    assert all(crop["vouched"] and crop["trainable"] for crop in card.read_kept_crops())


def test_verdict_matches_shifted_box_and_review_overrides_later_import(card, picture_id):
    add_decision(card, picture_id, "verdict", LEFT, keep=False)
    add_decision(card, picture_id, "verdict", LEFT, "csv", keep=True)
    import_boxes(card, picture_id, "md.json", {NEAR_LEFT: 0.9, RIGHT: 0.9})
    assert build_box_statuses(card) == {NEAR_LEFT: "rejected", RIGHT: "kept"}
    add_decision(card, picture_id, "verdict", LEFT, keep=True)
    assert build_box_statuses(card) == {NEAR_LEFT: "kept", RIGHT: "kept"}


def test_drawn_box_keeps_matching_detection_but_does_not_replace_person(card, picture_id):
    import_boxes(card, picture_id, "md.json", {LEFT: 0.9})
    person = Box(0.62, 0.2, 0.3, 0.5)
    card.lake.decisions.add([Decision("box", picture_id, {"category": "person"}, "megadetector", "md.json", person)])
    add_decision(card, picture_id, "verdict", NEAR_LEFT, keep=True)
    add_decision(card, picture_id, "verdict", RIGHT, keep=True)
    assert build_box_statuses(card) == {LEFT: "kept", RIGHT: "kept", person: "person"}


def test_missing_file_keeps_crops_after_settings_change_and_rebuild(card, picture_id, tmp_path):
    import_boxes(card, picture_id, "md.json", {LEFT: 0.9})
    before = card.build_crops().read_kept_crops()
    card.lake.batches.add(shutil.copytree(card.directory, tmp_path / "copy"))
    (card.directory / "a.jpg").unlink()
    assert card.build_crops().read_kept_crops() == before and not card.read_table("detections.frames")[0]["outdated"]

    card.configure("crops.margin=0.3")
    shutil.rmtree(card.lake.layout.frame_copies.parent)
    import_boxes(card, picture_id, "other.json", {RIGHT: 0.9})
    add_decision(card, picture_id, "verdict", RIGHT, keep=True)
    assert build_box_statuses(card) == {LEFT: "kept", RIGHT: "no_original"}
    assert card.read_kept_crops() == before and card.read_table("detections.frames")[0]["outdated"]

    versions = [card.get_manifest(asset).version for asset in ASSETS]
    shutil.rmtree(card.lake.layout.derived)
    assert [card.build_crops().get_manifest(asset).version for asset in ASSETS] == versions


def test_archive_corruption_is_detected_and_deleted_archive_is_rebuilt(card, picture_id):
    crop_ids = [crop["crop_id"] for crop in card.read_kept_crops()]
    assert find_archive_corruption(card.lake) == [] and find_missing_crops(card.lake, [*crop_ids, "other"]) == ["other"]
    Archive(card.lake).execute_many("UPDATE crops SET jpeg = x'00'", [()])
    assert crop_ids[0] in find_archive_corruption(card.lake)[0]
    with pytest.raises(VsfgError, match="vsfg verify"):
        next(iter_crop_images(card.lake, crop_ids))

    for path in card.lake.layout.durable.glob("archive.sqlite*"):
        path.unlink()
    assert build_box_statuses(card) == {FULL_FRAME: "kept"}
    assert card.read_crop_images("a.jpg")[0].size == (336, 252)
