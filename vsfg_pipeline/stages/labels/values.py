"""Parses user text into the value and box of a label decision."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vsfg_pipeline.taxonomy.parsing import split_qualifiers
from vsfg_pipeline.taxonomy.vocabulary import ATTRIBUTES, parse_attribute
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.sheets.cells import is_missing, parse_number

_MAX_COUNT = 999_999
_EDGE_TOLERANCE = 0.02  # Annotation tools allow a box to extend slightly beyond the picture.


def parse_label_value(fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the label value for `fields`. Omit missing cells, and a count of 0, which tools use for not counted."""
    texts = {name: text.strip() for name, text in fields.items() if not is_missing(text)}
    value: dict[str, Any] = {name: texts.get(name) for name in ("species", "scientific_name")}
    value |= split_qualifiers(texts.get("species", ""))[1]
    value |= {name: parse_attribute(name, texts[name]) for name in ATTRIBUTES if name in texts}
    value["count"] = _parse_count(texts["count"]) if "count" in texts else None
    return {name: item for name, item in value.items() if item}


def parse_box(coordinates: Sequence[str]) -> Box:
    """Parse x, y, w and h in 0..1, and clip the box to the picture."""
    if len(coordinates) != len(Box._fields) or any(map(is_missing, coordinates)):
        raise VsfgError(f"A box needs all of x, y, w and h, but got {','.join(coordinates)!r}.")
    x, y, w, h = map(parse_number, coordinates)
    box = Box.from_corners(x, y, x + w, y + h)
    if min(x, y) < -_EDGE_TOLERANCE or max(x + w, y + h) > 1 + _EDGE_TOLERANCE or min(box.w, box.h) <= 0:
        raise VsfgError(
            f"{','.join(coordinates)} is not a box inside the picture. Give left, top, width and height as "
            "fractions of the picture's size, such as 0.25,0.1,0.5,0.4."
        )
    return box


def _parse_count(text: str) -> int:
    """Parse a count with any thousands separator. Raise a VsfgError for the ambiguous `2.000` and `2,000`."""
    if match := re.fullmatch(r"([1-9]\d{0,2})[.,]000", text):
        raise VsfgError(
            f"The count {text!r} is ambiguous: its separator may mark decimals or thousands. "
            f"Write {match[1]} or {match[1]}000."
        )
    count = parse_number(re.sub(r"^([1-9]\d{0,2})[\s.,'](\d{3})$", r"\1\2", text))
    if not count.is_integer() or not 0 <= count <= _MAX_COUNT:
        raise VsfgError(f"{text!r} is not a count. Write a whole number from 1 to {_MAX_COUNT:,}.")
    return int(count)
