"""Computes a photo's id: a digest of its encoded image data and orientation, without metadata or decoding.

Decisions reference these ids permanently, so the digest's inputs must never change.
"""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import ImageFile, TiffImagePlugin

from vsfg_pipeline.stages.ingest.decoding.photos import get_orientation
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.hashing import compute_digest

SELF_TERMINATING_FORMATS = ("JPEG", "MPO", "PNG", "WEBP")
"""Formats with an end marker. A file in one of them is complete if its id can be computed."""

_TRUNCATED_MESSAGE = "The file is truncated. Copy it from the card again."


def compute_photo_id(path: Path, photo: ImageFile.ImageFile) -> str:
    if photo.format in ("HEIF", "AVIF"):
        from vsfg_pipeline.stages.ingest.decoding import clips

        with clips.open_clip(path) as container:  # Each tile and thumbnail is a video stream of one frame.
            content_digest = clips.compute_stream_digest(container, container.streams.video)
    else:
        hasher = hashlib.sha256()
        for chunk in _iter_encoded_chunks(path.read_bytes(), photo):
            hasher.update(chunk)
        content_digest = hasher.hexdigest()
    return compute_digest(content_digest, photo.size, photo.info.get("original_orientation") or get_orientation(photo))


def _iter_encoded_chunks(data: bytes, photo: Any) -> Iterator[bytes]:
    match photo.format:
        case "JPEG" | "MPO":
            return _iter_jpeg_segments(data)
        case "PNG":
            return _iter_png_chunks(data)
        case "WEBP":
            return _iter_webp_chunks(data)
        case "TIFF":
            return _iter_tiff_strips(data, photo.tag_v2)
    return iter([data])


def _iter_jpeg_segments(data: bytes) -> Iterator[bytes]:
    """Yield the tables and scans. Application segments, comments and data after the end marker are metadata."""
    offset = 2
    while (offset := data.index(b"\xff", offset)) and (marker := data[offset + 1]) != 0xDA:
        if marker in (0x00, 0xFF):  # Padding.
            offset += 1
            continue
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if marker < 0xE0:
            yield data[offset:end]
        offset = end
    if (end := data.find(b"\xff\xd9", offset)) < 0:
        raise UnreadableFileError(_TRUNCATED_MESSAGE)
    yield data[offset:end]


def _iter_png_chunks(data: bytes) -> Iterator[bytes]:
    offset = 8
    while offset + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, offset)
        if name == b"IEND":
            return
        if name in (b"IHDR", b"PLTE", b"tRNS", b"IDAT"):
            yield data[offset + 8 : offset + 8 + length]
        offset += length + 12
    raise UnreadableFileError(_TRUNCATED_MESSAGE)


def _iter_webp_chunks(data: bytes) -> Iterator[bytes]:
    offset = 12
    while offset + 8 <= len(data):
        name, length = struct.unpack_from("<4sI", data, offset)
        if name in (b"VP8 ", b"VP8L", b"ALPH", b"ANMF"):
            yield data[offset + 8 : offset + 8 + length]
        offset += 8 + length + length % 2


def _iter_tiff_strips(data: bytes, tags: TiffImagePlugin.ImageFileDirectory_v2) -> Iterator[bytes]:
    offsets = tags.get(TiffImagePlugin.STRIPOFFSETS) or tags[TiffImagePlugin.TILEOFFSETS]
    lengths = tags.get(TiffImagePlugin.STRIPBYTECOUNTS) or tags[TiffImagePlugin.TILEBYTECOUNTS]
    for offset, length in zip(offsets, lengths, strict=True):
        if offset + length > len(data):
            raise UnreadableFileError(_TRUNCATED_MESSAGE)
        yield data[offset : offset + length]
