"""Mild and harsh augmentation of training crops. A view depends only on its random generator, so runs repeat."""

import albumentations as A
import numpy as np
from PIL import Image

from vsfg_pipeline.config.training import AugmentSettings
from vsfg_pipeline.models.preprocess import apply_letterbox, get_letterbox_region
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

MILD_MIN_AREA = 0.85  # Minimum fraction of the crop's area in a mild view.
MILD_LIGHT_LIMIT = 0.1  # Maximum brightness and contrast change in a mild view.
COLOR_JITTER_PROBABILITY = 0.8  # For harsh views, as in SimCLR.


class Augmenter:
    def __init__(self, settings: AugmentSettings, size: int) -> None:
        self._settings = settings
        self._size = size
        self._idle_transforms: dict[tuple[bool, bool], list[A.Compose]] = {}

    def create_view(
        self, crop: Image.Image, subject: Box, points: np.ndarray, harsh: bool, gentle: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented encoder input and the positions of `points` in it.

        `points` has shape (..., 2), normalized to the crop. A point outside the view becomes NaN. `gentle` reduces
        color augmentation.
        """
        window = FULL_FRAME
        if self._settings.views:
            window = self._sample_window(subject, harsh, rng)
            crop = self._apply_transforms(self._extract_window(crop, window), harsh, gentle, int(rng.integers(2**31)))
        points = (points - window[:2]) / window[2:]
        if self._settings.views and rng.random() < 0.5:
            crop, points = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT), points * (-1, 1) + (1, 0)
        points[((points < 0) | (points > 1)).any(axis=-1)] = np.nan
        region = get_letterbox_region(*crop.size)
        return apply_letterbox(crop, self._size), points * region[2:] + region[:2]

    def _apply_transforms(self, crop: Image.Image, harsh: bool, gentle: bool, seed: int) -> Image.Image:
        """Apply the photometric transforms. Each thread borrows a `Compose` from a pool, since it holds a generator."""
        idle = self._idle_transforms.setdefault((harsh, gentle), [])
        try:
            transform = idle.pop()
        except IndexError:
            settings = _reduce_color_augmentation(self._settings) if gentle else self._settings
            mild = [A.RandomBrightnessContrast(MILD_LIGHT_LIMIT, MILD_LIGHT_LIMIT)]
            operations = (
                _build_field_transforms(settings, self._size) + _build_phone_transforms(settings) if harsh else mild
            )
            transform = A.Compose(operations, strict=True)
        transform.set_random_seed(seed)
        pixels = transform(image=np.asarray(crop))["image"]
        idle.append(transform)
        return Image.fromarray(pixels)

    def _sample_window(self, subject: Box, harsh: bool, rng: np.random.Generator) -> Box:
        if rng.random() < self._settings.background_crop:
            return subject
        area = rng.uniform(self._settings.smallest_crop if harsh else MILD_MIN_AREA, 1)
        w = area ** rng.uniform(0.3, 0.7)
        h = area / w
        return Box(rng.uniform(0, 1 - w), rng.uniform(0, 1 - h), w, h)

    def _extract_window(self, crop: Image.Image, window: Box) -> Image.Image:
        """Resize `window` to the encoder's scale, so that blur and noise strength do not depend on the crop's size."""
        left, top, width, height = np.multiply(window, crop.size * 2)
        scale = self._size / max(width, height)
        shape = max(round(width * scale), 16), max(round(height * scale), 16)
        corners = left, top, min(left + width, crop.width), min(top + height, crop.height)
        return crop.resize(shape, Image.Resampling.BICUBIC, corners)


def _build_field_transforms(settings: AugmentSettings, size: int) -> list[A.BasicTransform]:
    return [
        A.RandomBrightnessContrast(settings.light, settings.light),
        A.RandomGamma((100 * (1 - settings.gamma), 100 * (1 + settings.gamma))),
        A.RandomSunFlare(src_radius=size // 3, num_flare_circles_range=(1, 3), p=settings.sun_flare),
        A.RandomFog(fog_coef_range=(0.2, 0.6), p=settings.fog),
        A.RandomRain(drop_length=max(size // 20, 1), blur_value=2, rain_type="drizzle", p=settings.rain),
        A.MotionBlur((3, 9), p=settings.motion_blur),
        A.Downscale((0.2, 0.6), {"downscale": 3, "upscale": 1}, p=settings.low_resolution),  # area, then linear
        A.GaussNoise((0.0124, 0.0215), p=settings.noise),  # a variance of 10 to 30 grey levels
        A.CoarseDropout((1, 3), (0.1, 0.25), (0.1, 0.25), fill="random_uniform", p=settings.occlusion),
        A.ToGray(p=settings.grey),
    ]


def _build_phone_transforms(settings: AugmentSettings) -> list[A.BasicTransform]:
    strength = settings.colour_jitter
    return [
        A.ColorJitter(
            strength, strength, strength, settings.hue, p=COLOR_JITTER_PROBABILITY if strength or settings.hue else 0
        ),
        A.Erasing((0.02, 0.2), fill="random_uniform", p=settings.erasing),
        A.RandomShadow((0, 0, 1, 1), shadow_intensity_range=(0.2, 0.5), p=settings.shadow),
        A.GaussianBlur(sigma_limit=(0.5, 2), p=settings.blur),
        A.ImageCompression(quality_range=(settings.jpeg_quality,) * 2, p=settings.jpeg),
    ]


def _reduce_color_augmentation(settings: AugmentSettings) -> AugmentSettings:
    scaled = {name: settings.gentle_share * getattr(settings, name) for name in ("colour_jitter", "hue", "grey")}
    return settings.model_copy(update=scaled)
