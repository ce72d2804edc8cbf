"""Reduced frame copies remain available after a card is wiped, within a storage budget."""

import io
import shutil

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from testkit.workspace import build_asset
from tests.stages.ingest.support import (
    Card,
    build_exif,
    compute_mean_difference,
    generate_image,
    write_clip,
    write_file,
)
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.frame_copies import FrameCopies, FrameCopy
from vsfg_pipeline.maintenance.frame_copies import maintain_frame_copies
from vsfg_pipeline.stages.ingest.decoding.crop_image import get_crop_region
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.web.app import create_app

PHOTO = generate_image(size=(2048, 1536))
BOX = Box(0.6, 0.2, 0.2, 0.3)


def add_empty_photo(card, name="a.jpg", image=PHOTO, **options):
    """Write a photo, import a detector result without boxes for it, and return its picture id."""
    write_file(card.directory / name, image, **options)
    build_asset(card.lake, "raw_media")
    picture_id = card.read_files()[name]["picture_id"]
    card.lake.decisions.apply_import([Decision("box", picture_id, {}, "megadetector", "md.json")])
    return picture_id


def test_copy_is_upright_reduced_and_without_metadata(card):
    picture_id = add_empty_photo(card, exif=build_exif(Orientation=6, Make="nest camera"), comment=b"nest camera")
    write_clip(card.directory / "b.mp4", [generate_image(seed) for seed in range(6)])
    assert card.build_crops().get_decoded_counts()[1] == 2
    copies = FrameCopies(card.lake)
    assert (
        compute_mean_difference(copies.read_image(picture_id, 0), PHOTO.rotate(-90, expand=True).resize((768, 1024)))
        < 2
    )
    assert (
        compute_mean_difference(copies.read_image(card.read_files()["b.mp4"]["picture_id"], 1000), generate_image(4))
        < 4
    )
    rows = copies.fetch_all("SELECT has_subject, jpeg FROM copies ORDER BY id")
    assert [row["has_subject"] for row in rows] == [0, 1, 1]
    assert not Image.open(io.BytesIO(rows[0]["jpeg"])).getexif() and b"nest" not in rows[0]["jpeg"]


@pytest.mark.parametrize(
    ("new_count", "expected_ids", "expected_note"),
    [
        (1, ["old empty", "boxed", "empty"], ""),
        (2, ["old empty", "empty"], "1 unreviewed"),
        (3, ["empty"], "2 unreviewed"),
    ],
)
def test_eviction_order_is_labelled_then_boxed_then_oldest_empty(tmp_path, new_count, expected_ids, expected_note):
    lake = Card(tmp_path, "keeping.frame_copies_gb=0.00045").lake
    copies, jpeg, ids = FrameCopies(lake), bytes(100_000), ["old empty", "boxed", "labelled", "empty"]
    lake.decisions.add([Decision("label", "labelled", {"species": "blank"}, REVIEW_SOURCE)])
    copies.save([FrameCopy(picture_id, 0, picture_id == "boxed", jpeg) for picture_id in ids], may_evict=True)
    assert not copies.save([FrameCopy("detected again", 0, False, jpeg)], may_evict=False)
    copies.save([FrameCopy("new", frame_ms, False, jpeg) for frame_ms in range(new_count)], may_evict=True)
    assert [picture_id for picture_id in ids if copies.has_copy(picture_id, 0)] == expected_ids
    notes = copies.describe_evictions()
    assert len(notes) == bool(expected_note) and expected_note in "".join(notes)
    copies.fetch_all("PRAGMA wal_checkpoint(TRUNCATE)")
    assert 400_000 < copies.path.stat().st_size <= 450_000


def test_run_reports_evicted_unreviewed_frames(tmp_path):
    card = Card(tmp_path, "keeping.frame_copies_gb=0.00003")
    add_empty_photo(card)
    (note,) = card.build_crops().get_manifest("detections").notes
    assert "1 unreviewed frame(s) were deleted" in note and "keeping.frame_copies_gb" in note


def test_missing_copies_are_backfilled_once_and_lowered_budget_evicts(card):
    picture_id = add_empty_photo(card)
    version = card.build_crops().get_manifest("detections").version
    shutil.rmtree(card.lake.layout.frame_copies.parent)
    assert maintain_frame_copies(card.lake) == []
    assert FrameCopies(card.lake).read_image(picture_id, 0).size == (1024, 768)
    assert card.build_crops().get_manifest("detections").version == version

    card.configure("keeping.frame_copies_gb=0")
    assert "1 unreviewed frame(s) were deleted" in maintain_frame_copies(card.lake)[0]
    card.configure()
    assert maintain_frame_copies(card.lake) == [] and not FrameCopies(card.lake).has_copy(picture_id, 0)


def test_review_serves_copy_of_deleted_file_and_drawn_box_becomes_crop(card):
    picture_id = add_empty_photo(card)
    card.build_crops()
    (card.directory / "a.jpg").unlink()
    build_asset(card.lake, "labels")
    client, url = TestClient(create_app(card.lake), "http://127.0.0.1"), f"/media/frames/{picture_id}"
    (item,) = client.get("/api/review/queues/empty").json()["items"]
    assert [tile["picture_id"] for tile in item["tiles"]] == [picture_id]
    assert compute_mean_difference(Image.open(io.BytesIO(client.get(url).content)), PHOTO.resize((1024, 768))) < 2

    target = {"picture_id": picture_id, "frame_ms": 0, "box": BOX, "species": "Winter Wren"}
    assert client.post("/api/review/label", json={"targets": [target]}).status_code == 200
    (crop,) = card.build_crops().read_crop_images("a.jpg")
    expected = PHOTO.crop(get_crop_region(BOX, card.lake.settings.crops).to_pixels(*PHOTO.size))
    assert compute_mean_difference(crop, expected.resize(crop.size)) < 2

    card.lake.decisions.add([Decision("label", picture_id, {"species": "person"}, REVIEW_SOURCE)])
    assert client.get(url).status_code == 403


def test_crop_from_copy_survives_copy_deletion_and_is_replaced_from_original(card, tmp_path):
    picture_id = add_empty_photo(card)
    card.build_crops().directory.rename(tmp_path / "unplugged")
    card.lake.decisions.add([Decision("verdict", picture_id, {"keep": True}, REVIEW_SOURCE, box=BOX)])
    from_copy = card.build_crops().read_kept_crops()
    assert [max(image.size) for image in card.read_crop_images("a.jpg")] == [276]

    shutil.rmtree(card.lake.layout.frame_copies.parent)
    card.configure("crops.margin=0.2")
    assert card.build_crops().read_kept_crops() == from_copy
    (tmp_path / "unplugged").rename(card.directory)
    assert [max(image.size) for image in card.build_crops().read_crop_images("a.jpg")] == [336]
