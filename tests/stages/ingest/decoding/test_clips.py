"""Frame sampling, metadata and failures of video clips."""

from datetime import datetime
from fractions import Fraction

import av
import pytest
from PIL import Image

from tests.stages.ingest.support import (
    Card,
    backdate_file,
    compute_mean_difference,
    encode_jpeg,
    generate_image,
    write_clip,
    write_file,
)
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.utils.geometry import Box

SCENES = [generate_image(seed) for seed in range(10)]


@pytest.mark.parametrize("name", ["a.AVI", "a.mp4", "a.MOV"])
def test_sampled_frames_have_expected_times_and_pixels(card, name):
    write_clip(card.directory / name, SCENES)
    assert [crop["frame_ms"] for crop in card.build_crops().read_kept_crops(name)] == [0, 1000, 2000]
    assert all(
        compute_mean_difference(crop, expected) < 5
        for crop, expected in zip(card.read_crop_images(name), SCENES[::4], strict=True)
    )
    assert card.read_files()[name]["camera_time"] is None


def test_header_provides_time_and_rotation_and_only_rotation_changes_id(card):
    write_clip(card.directory / "plain.mp4", SCENES)
    write_clip(card.directory / "dated.mp4", SCENES, creation_time="2024-05-06T07:08:09Z")
    write_clip(card.directory / "turned.mp4", SCENES, rotation=90)
    files = card.build_crops().read_files()
    assert files["dated.mp4"]["camera_time"] == datetime(2024, 5, 6, 7, 8, 9)
    assert files["dated.mp4"]["picture_id"] == files["plain.mp4"]["picture_id"] != files["turned.mp4"]["picture_id"]
    assert (
        compute_mean_difference(card.read_crop_images("turned.mp4")[0], SCENES[0].transpose(Image.Transpose.ROTATE_90))
        < 5
    )


def test_invalid_utf8_tags_are_replaced(card):
    clip = write_clip(card.directory / "a.mov", SCENES, title="Mxller", make="Mxller")
    clip.write_bytes(clip.read_bytes().replace(b"Mxller", "Müller".encode("latin-1")))
    backdate_file(clip)
    assert card.build_crops().read_files()["a.mov"]["camera_model"] == "M?ller"


def test_pixel_format_and_size_can_change_within_clip(card):
    expected = [SCENES[0], SCENES[1], generate_image(2, (96, 64)), SCENES[3].convert("L")]
    with av.open(str(card.directory / "a.avi"), "w") as clip:
        stream = clip.add_stream("mjpeg", 1, width=160, height=120, pix_fmt="yuvj420p")
        for second, (image, subsampling) in enumerate(zip(expected, (2, 0, 1, 0), strict=True)):
            packet = av.Packet(encode_jpeg(image, quality=95, subsampling=subsampling))
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, second, second, Fraction(1)
            clip.mux(packet)
    backdate_file(card.directory / "a.avi")
    crops = card.build_crops().read_crop_images("a.avi")
    assert all(
        compute_mean_difference(crop, image.convert("RGB")) < 3 for crop, image in zip(crops, expected, strict=True)
    )


def test_truncated_and_overlong_clips_report_their_problem(tmp_path):
    card = Card(tmp_path, "limits.clip_minutes=0.1")
    write_clip(card.directory / "long.mp4", SCENES, rate=1)
    for name in "cut.avi", "cut.mp4":
        content = write_clip(card.directory / name, SCENES).read_bytes()
        write_file(card.directory / name, content[: len(content) * 2 // 3])
    problems = {name: row["problem"] for name, row in card.build_crops().read_files().items()}
    assert "limits.clip_minutes" in problems["long.mp4"]
    assert "truncated" in problems["cut.avi"] and "truncated" in problems["cut.mp4"]


def test_unknown_codec_is_reported_as_codec_problem(card):
    content = write_clip(card.directory / "odd.avi", SCENES).read_bytes()
    tag = content[content.index(b"vids") + 4 :][:4]
    write_file(card.directory / "odd.avi", content.replace(tag, b"ZZQ9"))
    assert "codec" in card.build_crops().read_files()["odd.avi"]["problem"]


def test_sampling_change_decodes_only_clips_and_import_can_reference_unsampled_frame(card):
    write_clip(card.directory / "a.mp4", SCENES)
    write_file(card.directory / "b.jpg", generate_image())
    card.build_crops().configure("video.every_seconds=0.5")
    assert [crop["frame_ms"] for crop in card.build_crops().read_kept_crops("a.mp4")] == [0, 500, 1000, 1500, 2000]
    assert card.get_manifest("detections").counts["decoded"] == 1

    decision = Decision(
        "box", card.read_files()["a.mp4"]["picture_id"], {}, "megadetector", "md.json", Box(0, 0, 1, 1), 751
    )
    card.lake.decisions.add([decision])
    (crop,) = card.build_crops().read_crop_images("a.mp4")
    assert compute_mean_difference(crop, SCENES[3]) < 5


def test_real_trap_clips_have_expected_frame_counts(card, shared_data):
    (card.directory / "in").symlink_to(shared_data / "clips")
    counts = {name: len(card.read_kept_crops(name)) for name in card.build_crops().read_files()}
    assert counts == {"in/04250002.MP4": 61, "in/09100029_Eland.MP4": 31, "in/09190048_Hyena.AVI": 15}
