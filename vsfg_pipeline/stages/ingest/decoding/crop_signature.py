"""Computes the sharpness and perceptual hashes of each kept crop while its frame is decoded."""

from collections.abc import Callable, Sequence
from statistics import fmean

import imagehash
import numpy as np
from PIL import Image

from vsfg_pipeline.utils.geometry import Box

_THUMBNAIL_SIDE = 256
_MIN_QUANTIZATION_STEP = 12  # The mean quantization step at JPEG quality 90. Finer steps make no visible difference.


def create_crop_describer(
    frame: Image.Image, quantization: Sequence[int] | None
) -> Callable[[Box], tuple[float, bytes]]:
    """Return a function that computes the sharpness and signature of a box in the upright `frame`.

    `quantization` is the luminance table of a JPEG. The signature is the pHash of the frame, which is invariant to box
    shifts, followed by the pHash of the box. Sharpness weights the frame more than the box for the same reason.
    Compression and brightening increase edge contrast without adding detail, so both are penalized and an original
    scores higher than such a copy.
    """
    gray = frame.convert("L")
    thumbnail = gray.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    relative_step = (
        max(fmean(quantization or [_MIN_QUANTIZATION_STEP]), _MIN_QUANTIZATION_STEP) / _MIN_QUANTIZATION_STEP
    )
    brightness = (np.asarray(thumbnail).mean() + 1) / 128
    frame_detail, frame_hash = _measure_detail(thumbnail), _compute_phash(thumbnail)

    def describe_box(box: Box) -> tuple[float, bytes]:
        edges = (box.x * gray.width, box.y * gray.height, (box.x + box.w) * gray.width, (box.y + box.h) * gray.height)
        left, top, right, bottom = map(min, edges, gray.size * 2)
        crop = gray.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR, (left, top, right, bottom))
        sharpness = frame_detail**0.7 * _measure_detail(crop) ** 0.3 / relative_step**0.06 / brightness**0.35
        return round(float(sharpness), 6), frame_hash + _compute_phash(crop)

    return describe_box


def _measure_detail(gray: Image.Image) -> float:
    """Return the RMS difference between adjacent pixels, relative to the mean intensity."""
    pixels = np.asarray(gray, np.float32)
    energy = np.square(np.diff(pixels, axis=0)).mean() + np.square(np.diff(pixels, axis=1)).mean()
    return float(np.sqrt(energy) / (pixels.mean() + 1))


def _compute_phash(gray: Image.Image) -> bytes:
    return np.packbits(imagehash.phash(gray.reduce(4)).hash).tobytes()
