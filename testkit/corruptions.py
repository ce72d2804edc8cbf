"""Simulates poor field conditions in query photos. It shares no code with the training augmentation."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

ImageCorruption = Callable[[Image.Image, np.random.Generator], Image.Image]


def _to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_fog(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Blend with gray at an opacity that varies between 0.4 and 0.7 across the image."""
    grid = Image.fromarray(rng.uniform(0.4, 0.7, (4, 4)).astype(np.float32))
    opacity = np.asarray(grid.resize(photo.size, Image.Resampling.BICUBIC))[..., None]
    return _to_image(np.asarray(photo) * (1 - opacity) + 205 * opacity)


def add_glare(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Add a warm Gaussian highlight at a random point in the central half of the image."""
    rows, columns = np.ogrid[: photo.height, : photo.width]
    x, y = rng.uniform(0.25, 0.75, 2) * photo.size
    intensity = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * (0.25 * max(photo.size)) ** 2))
    return _to_image(np.asarray(photo) + intensity[..., None] * (170, 160, 130))


def add_blur(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a Gaussian blur of 2 to 3 pixels per 500 pixels of the long side."""
    return photo.filter(ImageFilter.GaussianBlur(rng.uniform(2, 3) * max(photo.size) / 500))


def reduce_exposure(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Reduce the brightness to a quarter, and add Poisson noise."""
    return _to_image(rng.poisson(np.asarray(photo) * 0.25 * 2) / 2)


def simulate_infrared(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Convert to noisy grayscale, weighted towards the red channel."""
    gray = np.asarray(photo) @ (0.6, 0.3, 0.1) + rng.normal(0, 4, photo.size[::-1])
    return _to_image(gray).convert("RGB")


def reduce_resolution(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Downscale to a long side of 100 to 140 pixels."""
    side = int(rng.integers(100, 141))
    thumbnail = photo.copy()
    thumbnail.thumbnail((side, side))
    return thumbnail


CORRUPTIONS: list[ImageCorruption] = [
    add_fog,
    add_glare,
    add_blur,
    reduce_exposure,
    simulate_infrared,
    reduce_resolution,
]


def corrupt_photo(photo: Image.Image, index: int) -> Image.Image:
    """Apply one of `CORRUPTIONS`. `index` selects it round-robin, and seeds it."""
    return CORRUPTIONS[index % len(CORRUPTIONS)](photo.convert("RGB"), np.random.default_rng(index))
