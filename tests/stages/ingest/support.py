"""Helpers that write small test cards and read the output of the ingest assets."""

import io
import os
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from testkit.workspace import build_asset, create_test_lake
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.staleness import StalenessResolver

ASSETS = ("raw_media", "detections", "crops")


def generate_image(seed=0, size=(160, 120)):
    """Return a smooth random image that differs under every rotation and flip."""
    blobs = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def backdate_file(path):
    """Move the file's mtime one hour back, so that ingestion does not wait for it to stop changing."""
    written = path.stat().st_mtime - 3600
    os.utime(path, (written, written))
    return path


def write_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content) if isinstance(content, bytes) else content.save(path, **options)
    return backdate_file(path)


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()


def build_exif(**tags):
    block = Image.Exif()
    for name, value in tags.items():
        (block.get_ifd(IFD.Exif) if Base[name] > 0x8769 else block)[Base[name]] = value
    return block.tobytes()


def write_clip(path, images, rate=4, codec="mpeg4", rotation=0, **metadata):
    with av.open(str(path), "w") as clip:
        clip.metadata.update(metadata)
        stream = clip.add_stream(codec, rate, width=images[0].width, height=images[0].height, bit_rate=2_000_000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = index, Fraction(1, rate)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
    return backdate_file(path)


def compute_mean_difference(image, other):
    """Return the mean absolute pixel difference of two images."""
    assert image.size == other.size
    return np.abs(np.asarray(image, float) - np.asarray(other, float)).mean()


class Card:
    def __init__(self, root, *assignments):
        self.directory = root / "card"
        self.directory.mkdir(parents=True)
        self.lake = create_test_lake(root / "workspace", *assignments)
        self.lake.batches.add(self.directory)

    def configure(self, *assignments):
        self.lake.layout.config.unlink()
        self.lake = create_test_lake(self.lake.layout.root, *assignments)

    def build_crops(self):
        build_asset(self.lake, "crops")
        return self

    def create_resolver(self):
        return StalenessResolver(Lake(self.lake.layout.root))

    def get_manifest(self, asset, batch="card"):
        return self.create_resolver().get_manifest(asset, batch)

    def get_decoded_counts(self, batch="card"):
        return [self.get_manifest(asset, batch).counts["decoded"] for asset in ASSETS]

    def read_table(self, name, batch="card"):
        return self.create_resolver().create_snapshot(ASSETS, batch).read_table(name).to_pylist()

    def read_files(self):
        return {row["file"]: row for row in self.read_table("raw_media.files")}

    def read_statuses(self):
        return sorted((row["file"], row["status"]) for row in self.read_table("raw_media.files"))

    def read_kept_crops(self, file=None):
        crops = [row for row in self.read_table("crops.crops") if row["status"] == "kept"]
        picture_id = file and self.read_files()[file]["picture_id"]
        return sorted(
            (row for row in crops if picture_id in (None, row["picture_id"])), key=lambda row: row["frame_ms"]
        )

    def read_crop_images(self, file):
        return [
            Image.open(io.BytesIO(crop_bytes))
            for crop_bytes in iter_crop_images(self.lake, [crop["crop_id"] for crop in self.read_kept_crops(file)])
        ]
