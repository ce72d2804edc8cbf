"""Augmented views of training crops: generated per step for a tuned backbone, cached as features for a frozen one."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil

import numpy as np

from vsfg_pipeline.config.training import AugmentSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.models.runtime.backends import map_in_threads
from vsfg_pipeline.stages.training.augment import Augmenter
from vsfg_pipeline.stages.training.samples import TrainingSamples
from vsfg_pipeline.stages.training.threads import limit_opencv_threads
from vsfg_pipeline.utils.hashing import compute_digest

VIEW_CODE_VERSION = 1  # Increment when the same seed would produce a different view.
_VIEW_SELECTION_FIELDS = {"views", "harsh_share", "gentle_folders", "gentle_share"}
_CACHE_KEY_FIELDS = {"background_crop", "smallest_crop", "light", "gamma", "sun_flare", "fog", "noise", "motion_blur"}
_CACHE_KEY_FIELDS |= {"rain", "occlusion", "grey", "low_resolution"}
"""Always part of a view's cache key. Other fields count only when not default, so adding one invalidates nothing."""


def generate_views(
    samples: TrainingSamples, augmenter: Augmenter, rows: np.ndarray, harsh: bool, rngs: Sequence[np.random.Generator]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch of encoder inputs and the marked points in them.

    Each row has its own generator in `rngs`, so any process can generate any row.
    """
    with limit_opencv_threads():
        images, points = zip(*_iter_views(samples, augmenter, rows, harsh, rngs), strict=True)
    return np.stack(images), np.stack(points).astype(np.float32)


def _iter_views(
    samples: TrainingSamples, augmenter: Augmenter, rows: np.ndarray, harsh: bool, rngs: Iterable[np.random.Generator]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the views of `rows`, generated on all cores so that a GPU does not wait for its input."""

    def create_view(task: tuple[tuple[int, bytes], np.random.Generator]) -> tuple[np.ndarray, np.ndarray]:
        (row, crop), rng = task
        return augmenter.create_view(*samples.prepare_image(row, crop), harsh, samples.gentle[row], rng)

    return map_in_threads(create_view, zip(samples.iter_crops(rows), rngs, strict=True))


def get_harsh_view_mask(count: int, settings: AugmentSettings) -> np.ndarray:
    """Return a mask of the harsh views among `count` cached views."""
    return np.arange(count) < ceil(count * settings.harsh_share)


def get_view_features(
    lake: Lake,
    backbone: Backbone,
    samples: TrainingSamples,
    settings: AugmentSettings,
    seed: int,
    view_index: int,
    harsh: bool,
) -> np.ndarray:
    """Return the backbone features of view `view_index` of every crop.

    A view is seeded by its crop id and cached, so a later run encodes only new crops.
    """
    augmenter = Augmenter(settings, backbone.image_size)
    changed_settings = settings.model_dump(exclude=_VIEW_SELECTION_FIELDS, exclude_defaults=True)
    recipe_digest = compute_digest(
        VIEW_CODE_VERSION, changed_settings | settings.model_dump(include=_CACHE_KEY_FIELDS), seed, view_index, harsh
    )
    recipes = np.where(samples.gentle & harsh, compute_digest(recipe_digest, settings.gentle_share), recipe_digest)
    keys = [f"{crop_id}-{recipe}" for crop_id, recipe in zip(samples.crop_ids, recipes, strict=True)]
    row_by_key = {key: row for row, key in enumerate(keys)}

    def iter_images(missing: list[str]) -> Iterator[np.ndarray]:
        rngs = (np.random.default_rng(int(compute_digest(key), 16)) for key in missing)
        rows = np.array([row_by_key[key] for key in missing])
        return (image for image, _ in _iter_views(samples, augmenter, rows, harsh, rngs))

    cache_name = f"{backbone.key}-views"
    with limit_opencv_threads():
        return get_cached_features(
            lake, cache_name, keys, lambda missing: samples.network.pooled.map(iter_images(missing))
        )[0]
