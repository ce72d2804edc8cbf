"""Backbone features of synthetic images that show no subject.

Cosine similarities are not comparable between backbones: unrelated images score about 0.05 with DINOv2 and 0.5 with
DeiT. A crop's similarity to these images measures that baseline for any backbone, including a tuned one.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.model import BackboneRunner
from vsfg_pipeline.models.preprocess import apply_letterbox
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.user_cache import get_cached_directory

PROBE_VERSION = 1  # Increment it when `generate_probe_images` changes.
_GRID_SIZES = (2, 4, 8, 16, 32, 64)
_IMAGE_SIZE = 256
_FEATURES_FILENAME = "features.npy"


def generate_probe_images() -> Iterator[Image.Image]:
    """Yield seeded noise for each grid size: blocky and smooth, in colour and in greyscale."""
    generator = np.random.default_rng(0)
    resamplings = (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)
    for grid_size, resampling, mode in product(_GRID_SIZES, resamplings, ("RGB", "L")):
        noise = Image.fromarray(generator.integers(0, 256, (grid_size, grid_size, 3), np.uint8))
        yield noise.convert(mode).resize((_IMAGE_SIZE, _IMAGE_SIZE), resampling).convert("RGB")


def load_probe_features(network: BackboneRunner, backbone_key: str) -> np.ndarray:
    """Return a unit row for each probe image. They are encoded once for each backbone, into the user cache."""

    def write_features(directory: Path) -> None:
        features = network.pooled.map(apply_letterbox(image, network.size) for image in generate_probe_images())
        np.save(directory / _FEATURES_FILENAME, l2_normalize(np.stack(list(features))))

    return np.load(
        get_cached_directory(f"probes/{compute_digest(backbone_key, PROBE_VERSION)}", write_features)
        / _FEATURES_FILENAME
    )
