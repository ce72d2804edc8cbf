"""Formats, orientation, picture ids and metadata of photos."""

import io
from datetime import datetime

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from tests.stages.ingest.support import build_exif, compute_mean_difference, encode_jpeg, generate_image, write_file
from vsfg_pipeline.config.ingest import CropSettings, LimitSettings
from vsfg_pipeline.stages.ingest.decoding.crop_image import crop_photo, get_crop_region
from vsfg_pipeline.stages.ingest.decoding.metadata import read_photo_tags
from vsfg_pipeline.stages.ingest.decoding.photos import open_photo, read_photo
from vsfg_pipeline.stages.ingest.decoding.picture_id import compute_photo_id
from vsfg_pipeline.stages.ingest.decoding.tasks import is_infrared
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

LIMITS = LimitSettings()
BOX = Box(0.1, 0.2, 0.5, 0.4)


def build_xmp(**properties):
    lists = "".join(
        f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{word}</rdf:li>' for word in words)}</rdf:Bag></{name}>"
        for name, words in ((name.replace("_", ":"), words) for name, words in properties.items())
    )
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:digiKam="http://www.digikam.org/ns/1.0/"'
        f' xmlns:lr="http://ns.adobe.com/lightroom/1.0/">{lists}</rdf:Description></rdf:RDF></x:xmpmeta>'
    ).encode()


def crop_image(source, box=BOX):
    return Image.open(io.BytesIO(crop_photo(source, [box], CropSettings(), LIMITS)[0]))


def read_photo_id(path):
    with open_photo(path, LIMITS) as photo:
        return compute_photo_id(path, photo)


def read_tags(source):
    with open_photo(source, LIMITS) as photo:
        return read_photo_tags(photo)


def test_every_format_yields_crop_of_rgb_original(card):
    color, gray = generate_image(), generate_image().convert("L")
    gray_16_bit = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    color_images = {
        f"a.{extension}": color for extension in ("JPG", "jpeg", "png", "tif", "webp", "heic", "avif", "bmp")
    }
    color_images |= {"cmyk.jpg": color.convert("CMYK"), "alpha.png": color.convert("RGBA"), "p.png": color.quantize()}
    gray_images = {"grey.jpg": gray, "16.png": gray_16_bit, "16.tif": gray_16_bit, "la.png": gray.convert("LA")}
    for name, image in (color_images | gray_images).items():
        write_file(card.directory / name, image, quality=95) if "tif" not in name else write_file(
            card.directory / name, image
        )
    card.build_crops()
    for name in color_images | gray_images:
        assert (
            compute_mean_difference(
                card.read_crop_images(name)[0], color if name in color_images else gray.convert("RGB")
            )
            < 6
        ), name


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "heic"])
def test_boxes_are_relative_to_upright_picture(tmp_path, extension):
    stored, ids = generate_image(), set()
    for orientation in range(1, 9):
        path = write_file(tmp_path / f"{orientation}.{extension}", stored, exif=build_exif(Orientation=orientation))
        upright = ImageOps.exif_transpose(
            Image.open(io.BytesIO(encode_jpeg(stored, quality=98, exif=build_exif(Orientation=orientation))))
        )
        assert read_photo(path, 20, LIMITS)[1:] == upright.size
        assert compute_mean_difference(crop_image(path), crop_image(encode_jpeg(upright, quality=98))) < 6
        ids.add(read_photo_id(path))
    assert len(ids) == 8


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "heic", "avif"])
def test_metadata_does_not_change_picture_id(tmp_path, extension):
    packet, text = build_xmp(dc_subject=["Fish Crow"]), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", packet.decode())
    options = {"png": {"pnginfo": text}, "tif": {"tiffinfo": {700: packet}}}.get(extension, {"xmp": packet})
    tagged = write_file(
        tmp_path / f"tagged.{extension}", generate_image(), exif=build_exif(Artist="A", Orientation=1), **options
    )
    plain, other = (write_file(tmp_path / f"{seed}.{extension}", generate_image(seed)) for seed in (0, 1))
    assert read_photo_id(tagged) == read_photo_id(plain) != read_photo_id(other)
    assert read_tags(tagged)["keywords"] == ["Fish Crow"]


def test_keywords_update_from_file_and_sidecar_without_decoding(card):
    write_file(card.directory / "a.JPG", generate_image())
    before = card.build_crops().read_kept_crops()
    write_file(
        card.directory / "a.JPG",
        generate_image(),
        xmp=build_xmp(lr_hierarchicalSubject=["Birds|Crow"], dc_subject=["Crow", "rain"]),
    )
    assert card.build_crops().read_files()["a.JPG"]["keywords"] == ["Birds|Crow", "rain"]
    for name in "a.XMP", "a.JPG.xmp":
        write_file(card.directory / name, build_xmp(digiKam_TagsList=[f"Birds/Héron/{name}"]))
        assert card.build_crops().read_files()["a.JPG"]["keywords"] == [f"Birds|Héron|{name}"]
    assert card.read_kept_crops() == before and card.get_decoded_counts() == [0, 0, 0]

    write_file(card.directory / "a.JPG.xmp", b"<broken")
    assert card.build_crops().read_kept_crops() == before
    assert "sidecars" in card.get_manifest("raw_media").notes[0]


@pytest.mark.parametrize(
    ("exif_tags", "time", "offset"),
    [
        ({}, None, None),
        ({"DateTimeOriginal": "2024:05:06 07:08:09", "DateTime": "2025:01:01 00:00:00"}, "2024-05-06T07:08:09", None),
        ({"DateTimeOriginal": "2024:05:06 07:08:09", "OffsetTimeOriginal": "-03:30"}, "2024-05-06T07:08:09", -210),
        ({"DateTimeOriginal": "2024:05:06 07:08:09", "SubsecTimeOriginal": "25"}, "2024-05-06T07:08:09.250000", None),
        ({"DateTimeOriginal": "0000:00:00 00:00:00"}, None, None),
        ({"DateTime": "2024:05:06 07:08:09"}, "2024-05-06T07:08:09", None),
        ({"DateTime": "2024:05:06 07:08:09", "Software": "GIMP"}, None, None),
    ],
)
def test_capture_time_is_read_only_from_valid_tags(exif_tags, time, offset):
    facts = read_tags(encode_jpeg(generate_image(), exif=build_exif(**exif_tags)))
    assert (facts["camera_time"], facts["camera_utc_offset"]) == (time, offset)


def test_photo_with_malformed_exif_is_readable():
    source = encode_jpeg(generate_image(), exif=b"Exif\0\0II*\0\xff\xff\xff\x7fnonsense")
    assert read_tags(source)["camera_time"] is None
    assert crop_image(source, FULL_FRAME).size == (160, 120)


def test_real_edge_case_photos_are_ingested(card, shared_data):
    (card.directory / "in").symlink_to(shared_data / "awkward")
    files = card.build_crops().read_files()
    reconyx = files["in/Reconyx_HC500_Hyperfire.jpg"]
    assert (reconyx["camera_time"], reconyx["camera_serial"]) == (datetime(2020, 3, 16, 10), "H500EE06130468")
    assert [name for name in files if files[name]["status"] != "ok"] == ["in/african_elephants_truncated_file.jpg"]
    (elephants,) = card.read_crop_images("in/african_elephants.jpg")
    for variant in "cmyk", "with_exif_orientation":
        assert compute_mean_difference(card.read_crop_images(f"in/african_elephants_{variant}.jpg")[0], elephants) < 3
    (with_gps,) = card.read_crop_images("in/with_gps.jpg")
    assert [marker for marker, _ in with_gps.applist] == ["APP0"]


def test_infrared_detection_ignores_info_bar():
    night = generate_image().convert("L").convert("RGB")
    ImageDraw.Draw(night).rectangle((0, 108, 160, 120), "orange")
    assert is_infrared(night)
    assert not is_infrared(generate_image())


def test_crop_has_margin_keeps_aspect_ratio_and_is_independent_of_other_boxes():
    source, settings = encode_jpeg(generate_image(size=(3000, 2000))), CropSettings()
    assert get_crop_region(Box(0, 0.5, 0.5, 0.2), settings) == Box(0, 0.48, 0.55, 0.24)
    boxes = [FULL_FRAME, Box(0.5, 0.5, 0.05, 0.05), Box(1, 1, 0, 0)]
    crops = crop_photo(source, boxes, settings, LIMITS)
    assert [Image.open(io.BytesIO(crop_bytes)).size for crop_bytes in crops] == [(336, 224), (180, 120), (1, 1)]
    assert crops == [crop_photo(source, [box], settings, LIMITS)[0] for box in boxes]
