"""Image operations on uint8 HWC RGB frames before detection. Stored crops are not affected."""

from collections.abc import Iterable

import cv2
import numpy as np

from vsfg_pipeline.models.detection.types import INFO_BAR_HEIGHT
from vsfg_pipeline.utils.geometry import Box

cv2.setNumThreads(1)  # Frames are already processed in parallel, one per core.


def resize_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize bilinearly, as in detector training. Large reductions are first halved repeatedly to avoid aliasing."""
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height))


def stretch_levels(pixels: np.ndarray) -> np.ndarray:
    """Stretch each channel to the full range, which corrects haze, dusk and color casts. Info bars are ignored."""
    margin = len(pixels) // 10
    low_levels, high_levels = np.percentile(pixels[margin:-margin:8, ::8].reshape(-1, 3), [1, 99], axis=0)
    lookup_table = (np.arange(256)[:, None] - low_levels) * 255 / np.maximum(high_levels - low_levels, 80)
    return cv2.LUT(pixels, lookup_table.clip(0, 255).astype(np.uint8)[None])


def equalize_contrast(pixels: np.ndarray) -> np.ndarray:
    """Increase local contrast with CLAHE, to expose subjects in shadow or at the edge of the flash."""
    planes = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)
    planes[..., 0] = cv2.createCLAHE(2, (4, 4)).apply(planes[..., 0])
    return cv2.cvtColor(planes, cv2.COLOR_YCrCb2RGB)


def crop_context(pixels: np.ndarray, box: Box, scale: float) -> tuple[np.ndarray, Box]:
    """Return the pixels and region of a square around `box`, shifted and clipped to fit the image.

    The side of the square is `scale` times the longer side of `box`.
    """
    height, width = pixels.shape[:2]
    side = max(round(max(box.w * width, box.h * height) * scale), 1)
    crop_width, crop_height = min(side, width), min(side, height)
    left = min(max(round((box.x + box.w / 2) * width - crop_width / 2), 0), width - crop_width)
    top = min(max(round((box.y + box.h / 2) * height - crop_height / 2), 0), height - crop_height)
    region = Box(left / width, top / height, crop_width / width, crop_height / height)
    return pixels[top : top + crop_height, left : left + crop_width], region


def mask_boxes(pixels: np.ndarray, boxes: Iterable[Box]) -> np.ndarray:
    """Return a copy of `pixels` with `boxes` filled in gray."""
    pixels = pixels.copy()
    height, width = pixels.shape[:2]
    for x, y, w, h in boxes:
        pixels[round(y * height) : round((y + h) * height), round(x * width) : round((x + w) * width)] = 114
    return pixels


def find_scene_bounds(pixels: np.ndarray) -> Box:
    """Return the region of the frame that excludes the camera's info bars."""
    top, bottom = _measure_bar_height(pixels), _measure_bar_height(pixels[::-1])
    return Box(0, top, 1, 1 - top - bottom)


def _measure_bar_height(pixels: np.ndarray) -> float:
    """Return the height of the top info bar as a fraction of the frame height, or 0 if there is none.

    A bar is a run of mostly pure black or pure white rows that ends in a sharp edge. Sky and darkness fade gradually.
    """
    rows = pixels[: int(len(pixels) * INFO_BAR_HEIGHT), ::4, 1]
    for is_saturated in (rows < 16, rows > 239):
        saturated_fraction = is_saturated.mean(1)
        edge_rows = np.flatnonzero((saturated_fraction[:-2] > 0.8) & (saturated_fraction[2:] < 0.2))
        if len(edge_rows) and saturated_fraction[: edge_rows[0] + 1].mean() > 0.5:
            return (int(edge_rows[0]) + 2) / len(pixels)
    return 0.0
