"""Syncing batch directories whose files are copied, moved, deleted, partly written or invalid."""

import os
import random
import shutil
import threading
import time

import pytest

from tests.stages.ingest.support import ASSETS, Card, encode_jpeg, generate_image, write_file
from vsfg_pipeline.lake.scan import compute_listing_version, list_photos
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.stages.ingest.file_records import iter_file_records, sync_files


def test_files_with_same_name_are_identified_by_content(card):
    for directory, seed in ("100RECNX", 1), ("101RECNX", 2), ("copy", 1):
        write_file(card.directory / directory / "IMG_0001.JPG", generate_image(seed))
    first, second, copy = (row["picture_id"] for row in card.build_crops().read_files().values())
    assert first == copy != second
    assert len(card.read_kept_crops()) == 2


def test_only_new_content_is_decoded_after_copy_move_and_add(card, tmp_path):
    for seed in range(3):
        write_file(card.directory / f"{seed}.jpg", generate_image(seed))
    assert card.build_crops().get_decoded_counts() == [0, 3, 3]
    card.lake.batches.add(shutil.copytree(card.directory, tmp_path / "again"))
    assert compute_listing_version(tmp_path / "again") == compute_listing_version(card.directory)
    assert card.build_crops().get_decoded_counts("again") == [0, 0, 0]

    (card.directory / "0.jpg").rename(card.directory / "moved.jpg")
    write_file(card.directory / "new.jpg", generate_image(9))
    assert card.build_crops().get_decoded_counts() == [0, 1, 1]
    assert card.get_manifest("raw_media").counts["read"] == 2
    assert card.read_statuses() == [(name, "ok") for name in ("1.jpg", "2.jpg", "moved.jpg", "new.jpg")]


def test_reused_card_keeps_earlier_pictures_as_missing(card):
    write_file(card.directory / "a.jpg", generate_image(1))
    write_file(card.directory / "b.jpg", generate_image(2))
    write_file(card.directory / "never read.jpg", b"text")
    before = card.build_crops().read_kept_crops()
    shutil.rmtree(card.directory)
    write_file(card.directory / "a.jpg", generate_image(3))
    assert card.build_crops().read_statuses() == [("a.jpg", "missing"), ("a.jpg", "ok"), ("b.jpg", "missing")]
    assert len(card.read_kept_crops()) == 3 and all(crop in card.read_kept_crops() for crop in before)

    write_file(card.directory / "back.jpg", generate_image(2))
    assert card.build_crops().read_statuses() == [("a.jpg", "missing"), ("a.jpg", "ok"), ("back.jpg", "ok")]
    assert card.get_decoded_counts() == [0, 0, 0]


def test_unreachable_directory_changes_nothing_and_is_rebuilt_when_reachable(card, tmp_path):
    write_file(card.directory / "a.jpg", generate_image())
    before = card.build_crops().read_kept_crops()
    card.directory.rename(tmp_path / "away")
    card.configure("crops.size=64")
    shutil.rmtree(card.lake.layout.derived)
    assert card.build_crops().read_kept_crops() == before
    assert card.read_statuses() == [("a.jpg", "ok")]
    assert not any(card.create_resolver().get_staleness(BUILD_SPECS[asset], "card").is_due for asset in ASSETS)

    (tmp_path / "away").rename(card.directory)
    assert card.build_crops().read_crop_images("a.jpg")[0].size == (64, 48)


def test_growing_file_is_deferred_and_complete_file_is_ingested(card):
    content, stop = encode_jpeg(generate_image(size=(640, 480))), threading.Event()
    growing = card.directory / "growing.jpg"
    growing.write_bytes(content[:2000])
    generate_image(1).save(card.directory / "finished.jpg")
    generate_image(2).save(card.directory / "finished.tif")

    def copy_slowly():
        while not stop.is_set():
            with growing.open("ab") as file:
                file.write(b"\0")
            time.sleep(0.02)

    (writer_thread := threading.Thread(target=copy_slowly)).start()
    try:
        assert card.build_crops().read_statuses() == [("finished.jpg", "ok"), ("finished.tif", "ok")]
    finally:
        stop.set()
        writer_thread.join()
    assert "growing.jpg" in card.get_manifest("raw_media").notes[0]
    growing.write_bytes(content)
    assert len(card.build_crops().read_kept_crops("growing.jpg")) == 1


def test_system_files_symlinks_and_nested_lake_are_ignored_and_raw_files_are_counted(card):
    ignored_names = [
        "._a.JPG",
        ".DS_Store",
        "Thumbs.db",
        "$RECYCLE.BIN/a.jpg",
        ".Trashes/a.jpg",
        "ws/data_lake/format.json",
    ]
    for name in [*ignored_names, "ws/data_lake/reports/a.png", "birds/a.JPG", "birds/a.CR2", "birds/b.nef"]:
        write_file(card.directory / name, encode_jpeg(generate_image()))
    for link, target in ("birds/loop", ".."), ("alias", "birds"), ("up", ".."), ("self.jpg", "self.jpg"):
        (card.directory / link).symlink_to(target)
    assert card.build_crops().read_statuses() == [("birds/a.JPG", "ok")]
    assert list_photos(card.directory) == [card.directory / "birds" / "a.JPG"]
    assert card.get_manifest("raw_media").notes[0].startswith("2 RAW or other unsupported files")


def test_paths_with_special_characters_are_ingested(tmp_path):
    card = Card(tmp_path / "Bob's [2024] 鸟 e\u0301")
    names = sorted(["it's [a] b.JPG", "鸟/翠鸟.jpeg", "he\u0301ron {n} 100%.jpg"])
    for seed, name in enumerate(names):
        write_file(card.directory / name, generate_image(seed))
    assert card.build_crops().read_statuses() == [(name, "ok") for name in names]
    assert len(card.read_kept_crops()) == 3


def test_non_utf8_filename_is_reported_as_failure(card):
    try:
        write_file(card.directory / os.fsdecode(b"h\xe9ron.jpg"), generate_image())
    except (OSError, UnicodeError):
        pytest.skip("this file system allows no such name")
    assert card.build_crops().read_files()["h\\xe9ron.jpg"]["problem"] == "The file name is not valid UTF-8. Rename it."


def test_invalid_files_get_failed_rows_and_valid_files_are_ingested(card):
    content_jpeg = encode_jpeg(generate_image(size=(640, 480)))
    problems = {
        "truncated.jpg": (content_jpeg[: len(content_jpeg) // 2], "truncated"),
        "padded.jpg": (content_jpeg[: len(content_jpeg) // 2] + bytes(9000), "truncated"),
        "empty.jpg": (b"", "empty"),
        "text.jpg": (b"not a photo", "not a photo"),
        "empty.mp4": (b"", "empty"),
        "text.avi": (b"not a clip", "not a clip"),
        "playlist.mp4": (b"ffconcat version 1.0\nfile good.jpg\n", "not a clip"),
    }
    for name, (content, _) in problems.items():
        write_file(card.directory / name, content)
    write_file(card.directory / "good.jpg", content_jpeg)
    files = card.build_crops().read_files()
    for name, (_, reason) in problems.items():
        assert (files[name]["status"], files[name]["stage"]) == ("failed", "raw_media")
        assert reason in files[name]["problem"]
    assert len(card.read_kept_crops()) == 1
    assert not card.create_resolver().get_staleness(BUILD_SPECS["raw_media"], "card").is_due


def test_failure_from_earlier_reader_version_is_retried(card):
    write_file(card.directory / "a.jpg", generate_image())
    card.build_crops()
    card.lake.store.execute_many("UPDATE files SET facts = ?", [('{"kind": "photo", "problem": "It is damaged."}',)])
    assert sync_files(card.lake, card.lake.batches.list_all()[0]).read_counts == {"photo": 1}
    assert ["problem" in record.facts for record in iter_file_records(card.lake, "card")] == [False]


def test_decode_failure_is_listed_and_its_row_is_deleted_after_repair(card):
    path = write_file(card.directory / "a.png", generate_image())
    content = path.read_bytes()
    write_file(path, content[:100] + bytes(200) + content[300:])
    (failure,) = card.build_crops().read_table("detections.failures")
    assert failure["stage"] == "detections" and "damaged" in failure["problem"]
    write_file(path, content)
    assert card.build_crops().read_statuses() == [("a.png", "ok")]


def test_file_over_limit_is_rejected_until_limit_is_raised(tmp_path):
    card = Card(tmp_path, "limits.megapixels=0.01")
    write_file(card.directory / "wide.jpg", generate_image())
    assert "limits.megapixels" in card.build_crops().read_files()["wide.jpg"]["problem"]
    card.configure()
    assert card.build_crops().read_statuses() == [("wide.jpg", "ok")]


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_keep_every_picture_and_present_rows_match_directory(card, seed):
    rng, batch, seen_ids = random.Random(seed), card.lake.batches.get("card"), set()
    for _ in range(15):
        for _ in range(3):
            path, other_path = (card.directory / f"{rng.randrange(5)}.jpg" for _ in range(2))
            if not path.exists() or rng.random() < 0.3:
                generate_image(rng.randrange(8), (16, 12)).save(path)
                os.utime(path, (rng.randrange(10**9),) * 2)
            else:
                path.replace(other_path) if rng.random() < 0.6 else path.unlink()
        sync_files(card.lake, batch)
        rows = list(iter_file_records(card.lake, "card"))
        assert [row.file for row in rows if row.present] == sorted(os.listdir(card.directory))
        assert seen_ids <= (seen_ids := {row.picture_id for row in rows})
    assert not sync_files(card.lake, batch).read_counts
