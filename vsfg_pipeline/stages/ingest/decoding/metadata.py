"""Reads capture time, camera and keywords from a file's metadata. An invalid tag is treated as absent."""

import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any
from xml.etree import ElementTree

from PIL import ExifTags, Image
from PIL.ExifTags import Base

from vsfg_pipeline.stages.ingest.decoding.photos import read_exif

_TIME_PATTERN = re.compile(r"(\d{4})\D(\d\d?)\D(\d\d?)\D+(\d\d?)\D(\d\d?)(?:\D(\d\d?)(?:\.(\d+))?)?")
_UTC_OFFSET_PATTERN = re.compile(r"([+-])([01]\d):?([0-5]\d)$")
_RECONYX_OFFSETS = {b"\x01\xf1": (0x16, 0x2A), b"RECONYXH2": (0x3E, 0x7E)}
"""The byte offsets of the timestamp and serial number in a HyperFire maker note, by the note's prefix."""
_KEYWORD_SEPARATORS = {
    "{http://ns.adobe.com/lightroom/1.0/}hierarchicalSubject": "|",
    "{http://www.digikam.org/ns/1.0/}TagsList": "/",
    "{http://purl.org/dc/elements/1.1/}subject": "|",
}
"""The hierarchy separator of each XMP property that holds keywords."""


def read_photo_tags(photo: Image.Image) -> dict[str, Any]:
    exif = read_exif(photo)
    tags = dict[int, Any]()
    with suppress(Exception):
        tags |= exif
        tags |= exif.get_ifd(ExifTags.IFD.Exif)

    def get_text(tag: Base) -> str:
        return _clean_text(tags.get(tag))

    maker_note_time, maker_note_serial = _parse_reconyx_note(tags.get(Base.MakerNote))
    time = (
        _parse_time(get_text(Base.DateTimeOriginal), get_text(Base.SubsecTimeOriginal))
        or maker_note_time
        or _parse_time(get_text(Base.DateTimeDigitized))
        # DateTime is the modification time, which is the capture time only if no software has saved the file.
        or (None if get_text(Base.Software) else _parse_time(get_text(Base.DateTime)))
    )
    offset = _parse_utc_offset(get_text(Base.OffsetTimeOriginal))
    model = _format_camera_name(get_text(Base.Make), get_text(Base.Model))
    return _build_facts(
        time, offset, model, get_text(Base.BodySerialNumber) or maker_note_serial, photo.info.get("xmp")
    )


def read_clip_tags(header: Mapping[str, str]) -> dict[str, Any]:
    """Return a clip's metadata facts. A 'Z' suffix is ignored: trap cameras write local time in the UTC field."""
    candidates = (_clean_text(header.get(key)) for key in ("com.apple.quicktime.creationdate", "creation_time", "date"))
    timestamp = next(filter(_parse_time, candidates), "")
    make, model = (
        _clean_text(header.get(f"com.apple.quicktime.{key}") or header.get(key)) for key in ("make", "model")
    )
    return _build_facts(
        _parse_time(timestamp), _parse_utc_offset(timestamp), _format_camera_name(make, model), "", header.get("xmp")
    )


def parse_xmp_keywords(xmp: bytes | str) -> list[str]:
    """Return sorted keywords with | between levels, omitting the flat duplicates that editors add for each level."""
    root = ElementTree.fromstring(xmp)
    paths = {
        tuple(level.strip() for level in item.text.split(separator))
        for name, separator in _KEYWORD_SEPARATORS.items()
        for item in root.iterfind(f".//{name}//{{*}}li")
        if item.text and item.text.strip()
    }
    implied = {
        part for path in paths if len(path) > 1 for depth in range(len(path)) for part in (path[:depth], (path[depth],))
    }
    return sorted("|".join(path) for path in paths - implied)


def _build_facts(time: datetime | None, offset: int | None, model: str, serial: str, xmp: Any) -> dict[str, Any]:
    keywords: list[str] = []
    with suppress(ElementTree.ParseError, ValueError, LookupError):
        keywords = parse_xmp_keywords(xmp.rstrip(b"\0") if isinstance(xmp, bytes) else xmp) if xmp else []
    return {
        "camera_time": time.isoformat() if time else None,
        "camera_utc_offset": offset if time else None,
        "camera_model": model or None,
        "camera_serial": serial or None,
        "keywords": keywords,
    }


def _clean_text(value: object) -> str:
    """Return `value` as stripped valid text, or "" if it is not a string. A clip's tag can hold invalid UTF-8."""
    return value.partition("\0")[0].strip().encode(errors="replace").decode() if isinstance(value, str) else ""


def _format_camera_name(make: str, model: str) -> str:
    return model if model.lower().startswith(make.lower()) else f"{make} {model}".strip()


def _parse_time(text: str, fraction: str = "") -> datetime | None:
    if match := _TIME_PATTERN.match(text):
        year, month, day, hour, minute, second = (int(number or 0) for number in match.groups()[:6])
        digits = match[7] or (fraction if fraction.isdecimal() else "0")
        with suppress(ValueError):
            time = datetime(year, month, day, hour, minute, second)
            if year > 1970:  # An unset header reads as 1904 or 1970.
                return time + timedelta(milliseconds=int(digits.ljust(3, "0")[:3]))
    return None


def _parse_utc_offset(text: str) -> int | None:
    match = _UTC_OFFSET_PATTERN.search(text)
    return (int(match[2]) * 60 + int(match[3])) * int(match[1] + "1") if match else None


def _parse_reconyx_note(note: object) -> tuple[datetime | None, str]:
    for prefix, (time_offset, serial_offset) in _RECONYX_OFFSETS.items():
        if isinstance(note, bytes) and note.startswith(prefix) and len(note) >= serial_offset + 30:
            second, minute, hour, month, day, year = struct.unpack_from("<6H", note, time_offset)
            time = _parse_time(f"{year}:{month}:{day} {hour}:{minute}:{second}")
            return time, _clean_text(note[serial_offset : serial_offset + 30].decode("utf-16-le", "ignore"))
    return None, ""
