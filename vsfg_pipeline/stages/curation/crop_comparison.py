"""Compares stored crops pixel by pixel, with checkpoints for long runs.

Detected boxes vary slightly between frames, so two crops are first aligned by their position in the picture.
"""

import hashlib
import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.stages.curation.hash_neighbors import MIN_IOU
from vsfg_pipeline.stages.ingest.decoding.crop_image import get_crop_region
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.progress import iter_timed_chunks, track_progress

_SAMPLE_SIDE = 48  # Crops are compared at this size, in pixels.
_PATCH_SIDE = 3
_QUANTILE_INDICES = np.linspace(0, 3 * _SAMPLE_SIDE**2 - 1, 17).astype(int)
_OUTLIER_RATIO = 6
_MAX_DRIFT_PIXELS = 4
_RADIUS = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, _SAMPLE_SIDE)] * 2))
_CENTER_MASK, _BORDER_MASK = _RADIUS < 0.7, _RADIUS > 0.9
_MIN_CONTRAST = 12  # Gray levels. A lower divisor would amplify noise and compression artifacts.


class DecodedCrop(NamedTuple):
    image: Image.Image
    region: Box
    """The region of the picture that `image` covers."""


class CropComparator:
    """Decodes and compares the crops of a table with `crop_id`, the box, `width` and `height`, by row index."""

    def __init__(self, lake: Lake, crops: pa.Table) -> None:
        self._lake = lake
        self._crops = crops.select(["crop_id", *Box._fields, "width", "height"]).combine_chunks()
        self._requested_ids: list[str] = []
        self._jpegs = iter_crop_images(lake, iter(self._requested_ids.pop, None))  # Reuses one connection.
        self.load_crop = lru_cache(maxsize=256)(self._decode_crop)

    def compare(
        self, metric: Callable[[DecodedCrop, DecodedCrop], float], pairs: np.ndarray, description: str
    ) -> np.ndarray:
        """Return `metric` for each pair of row indices. `description` names the progress bar and checkpoint."""
        ids_digest = hashlib.sha256("".join(self._crops["crop_id"].take(pairs.ravel()).to_pylist()).encode())
        return measure_with_checkpoints(
            self._lake.layout,
            compute_digest(description, ids_digest.hexdigest(), self._lake.settings.crops.model_dump()),
            len(pairs),
            lambda index: round(metric(*map(self.load_crop, pairs[index].tolist())), 3),
            description,
        )

    def _decode_crop(self, row: int) -> DecodedCrop:
        crop_id, x, y, w, h, width, height = (column[row].as_py() for column in self._crops.columns)
        self._requested_ids.append(crop_id)
        image = Image.open(io.BytesIO(next(self._jpegs)))
        return DecodedCrop(
            image, _round_to_pixels(get_crop_region(Box(x, y, w, h), self._lake.settings.crops), width, height)
        )


def _round_to_pixels(box: Box, width: int, height: int) -> Box:
    """Round `box` to the pixel grid that crops are cut on. Half a pixel is significant in a small crop."""
    left, top = round(box.x * width), round(box.y * height)
    right, bottom = max(round((box.x + box.w) * width), left + 1), max(round((box.y + box.h) * height), top + 1)
    return Box(left / width, top / height, (right - left) / width, (bottom - top) / height)


def compute_patch_difference(first: DecodedCrop, second: DecodedCrop) -> float:
    """Return the largest patch difference in any channel, relative to the contrast, after matching exposure.

    The maximum is used so that an identical background cannot mask a different subject.
    """
    if first.region.compute_iou(second.region) < MIN_IOU:  # One picture was trimmed, so compare the full crops.
        first, second = first._replace(region=FULL_FRAME), second._replace(region=FULL_FRAME)
    dark, light = _align_crops(first, second)
    if dark.mean() > light.mean():
        first, second, dark, light = second, first, light, dark
    unadjusted = _compute_max_patch_error(dark, light)
    unclipped = _compute_quantiles(light) < 240
    gain = (
        np.median(_compute_quantiles(light)[unclipped] / (_compute_quantiles(dark)[unclipped] + 1e-3))
        if unclipped.any()
        else 1
    )
    if gain < 1.03:
        return unadjusted
    # Brightening clips thin highlights, so the gain must be applied before downsampling.
    levels = np.minimum(np.arange(256) * gain, 255).round().astype(int).tolist()
    return min(
        unadjusted, _compute_max_patch_error(*_align_crops(first._replace(image=first.image.point(levels * 3)), second))
    )


def compute_texture_correlation(first: DecodedCrop, second: DecodedCrop) -> float:
    """Return the correlation of the central texture of two crops. It is sensitive to motion, and little to light.

    Camera drift shifts the border and the center alike, unlike a moving subject, so it is estimated from the border and
    compensated.
    """
    first_texture, second_texture = map(_extract_texture, _align_crops(first, second))
    shifted = sliding_window_view(np.pad(second_texture, _MAX_DRIFT_PIXELS), first_texture.shape).reshape(
        -1, *first_texture.shape
    )
    drifted = shifted[_compute_correlations(first_texture[_BORDER_MASK], shifted[:, _BORDER_MASK]).argmax()]
    return float(
        _compute_correlations(
            first_texture[_CENTER_MASK], np.stack([second_texture[_CENTER_MASK], drifted[_CENTER_MASK]])
        ).max()
    )


def _compute_correlations(vector: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    return np.asarray(
        (candidates * vector).sum(axis=1) / np.sqrt((vector**2).sum() * (candidates**2).sum(axis=1) + 1e-6)
    )


def _align_crops(first: DecodedCrop, second: DecodedCrop) -> tuple[np.ndarray, np.ndarray]:
    """Return the intersection of both crops' regions, as two arrays of equal shape."""
    a, b = first.region, second.region
    left, top = max(a.x, b.x), max(a.y, b.y)
    intersection = Box(left, top, min(a.x + a.w, b.x + b.w) - left, min(a.y + a.h, b.y + b.h) - top)
    # Both are sampled at the resolution of the coarser crop.
    min_side = min(
        min(crop.image.width * intersection.w / crop.region.w, crop.image.height * intersection.h / crop.region.h)
        for crop in (first, second)
    )
    side = int(np.clip(min_side / 2, 8, _SAMPLE_SIDE))
    return _resample_region(first, intersection, side), _resample_region(second, intersection, side)


def _resample_region(crop: DecodedCrop, box: Box, side: int) -> np.ndarray:
    image, region = crop
    x_scale, y_scale = image.width / region.w, image.height / region.h
    left, top = (box.x - region.x) * x_scale, (box.y - region.y) * y_scale
    edges = left, top, min(left + box.w * x_scale, image.width), min(top + box.h * y_scale, image.height)
    resized = image.resize((side, side), Image.Resampling.BILINEAR, edges)
    return np.asarray(resized.resize((_SAMPLE_SIDE, _SAMPLE_SIDE), Image.Resampling.BILINEAR), np.float32)


def _compute_max_patch_error(source: np.ndarray, target: np.ndarray) -> float:
    """Return the error after histogram matching. One curve for all channels removes brightness but preserves hue."""
    error = np.abs(np.interp(source, _compute_quantiles(source), _compute_quantiles(target)) - target) / max(
        target.std(), _MIN_CONTRAST
    )
    patches = error.reshape(_SAMPLE_SIDE // _PATCH_SIDE, _PATCH_SIDE, _SAMPLE_SIDE // _PATCH_SIDE, _PATCH_SIDE, 3).mean(
        axis=(1, 3)
    )
    # Re-encoding causes uniform error. An outlier indicates a small subject in a wide view, so it raises the result.
    percentile_95, max_error = np.sort(error.max(axis=2), axis=None)[[-(_SAMPLE_SIDE**2) // 20, -1]]
    return float(patches.max() * max(max_error / (percentile_95 + 0.01) / _OUTLIER_RATIO, 1) ** 2)


def _compute_quantiles(pixels: np.ndarray) -> np.ndarray:
    return np.sort(pixels, axis=None)[_QUANTILE_INDICES]


def _extract_texture(pixels: np.ndarray) -> np.ndarray:
    """Return edges normalized by local contrast, so that no single outline or shadow dominates."""
    from scipy.ndimage import uniform_filter

    gray = uniform_filter(pixels.mean(axis=2), 3)
    detail = gray - uniform_filter(gray, 9)
    return np.asarray(detail / np.sqrt(uniform_filter(detail**2, 11) + 1))


def measure_with_checkpoints(
    layout: WorkspaceLayout, key: str, count: int, measure: Callable[[int], float], description: str
) -> np.ndarray:
    """Return `measure(index)` for each index below `count`, resuming from the checkpoint of an interrupted run.

    `key` must identify all inputs of `measure`. Work that completes in one chunk writes no checkpoint.
    """
    path, values = layout.cache / "checkpoints" / f"{key}.numbers", []
    with suppress(FileNotFoundError, zlib.error):  # zlib verifies a checksum.
        values = np.frombuffer(zlib.decompress(path.read_bytes())).tolist()
    remaining = range(len(values), count)
    for chunk in iter_timed_chunks(
        track_progress(map(measure, remaining), description, len(remaining), "pair"), max_size=count
    ):
        if len(values := values + chunk) > len(chunk) or len(values) < count:
            with replace_atomically(path) as temporary_path:
                temporary_path.write_bytes(zlib.compress(np.array(values, float).tobytes(), 1))
    return np.array(values, float)
