"""Converts a stored crop to encoder input. Training, the gallery and queries all use this code."""

from io import BytesIO

import numpy as np
from PIL import Image

from vsfg_pipeline.utils.geometry import Box

PADDING_COLOR = (124, 116, 104)  # ImageNet's mean color, which most encoders normalize to zero.
TRIM_MARGIN = 0.04  # Fraction of the subject's longer side.


def decode_crop(crop: bytes) -> Image.Image:
    return Image.open(BytesIO(crop)).convert("RGB")


def get_mask_bounds(mask: Image.Image) -> Box:
    """Return the bounding box of the nonzero pixels of `mask`, expanded by `TRIM_MARGIN`."""
    left, top, right, bottom = mask.getbbox() or (0, 0, *mask.size)
    margin = TRIM_MARGIN * max(right - left, bottom - top)
    corners = np.array([left - margin, top - margin, right + margin, bottom + margin]) / (mask.size * 2)
    return Box.from_corners(*corners.tolist())


def get_letterbox_region(width: int, height: int) -> Box:
    """Return the region of the letterboxed square that a crop of `width` x `height` occupies."""
    w, h = width / max(width, height), height / max(width, height)
    return Box((1 - w) / 2, (1 - h) / 2, w, h)


def apply_letterbox(crop: Image.Image, size: int) -> np.ndarray:
    """Center `crop` in a padded square of `size` pixels. Stretching distorts, and a center crop cuts off bills."""
    left, top, width, height = (round(value * size) for value in get_letterbox_region(*crop.size))
    square = Image.new("RGB", (size, size), PADDING_COLOR)
    square.paste(crop.resize((max(width, 1), max(height, 1)), Image.Resampling.BICUBIC), (left, top))
    return np.asarray(square)
