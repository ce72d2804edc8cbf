"""The detections asset, rebuilt from the archive."""

import shutil

from tests.stages.ingest.support import generate_image, write_file


def test_corrupt_picture_stays_failed_after_rebuild_with_unreachable_directory(card):
    write_file(card.directory / "good.jpg", generate_image(1))
    content = write_file(card.directory / "damaged.png", generate_image()).read_bytes()
    write_file(card.directory / "damaged.png", content[:100] + bytes(200) + content[300:])
    before = card.build_crops().get_manifest("detections")
    assert before.counts["failed"] == 1

    card.directory.rename(card.directory.with_name("away"))
    shutil.rmtree(card.lake.layout.derived)
    after = card.build_crops().get_manifest("detections")
    assert (after.version, after.inputs) == (before.version, before.inputs)
