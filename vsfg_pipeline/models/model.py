"""A loaded embedding model. Once its backbone is compiled, inference does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.cards import Backbone, ModelCard
from vsfg_pipeline.models.head import EmbeddingHead, compute_softmax, l2_normalize
from vsfg_pipeline.models.preprocess import (
    PADDING_COLOR,
    apply_letterbox,
    decode_crop,
    get_letterbox_region,
    get_mask_bounds,
)
from vsfg_pipeline.models.runtime.backends import Runner, compile_model, map_in_threads
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

if TYPE_CHECKING:
    from vsfg_pipeline.models.encoder import Encoder, GridEncoder

PART_PROBE = "part_probe"


class BackboneRunner:
    """A backbone that is compiled on first use. Models that differ only in their heads share one instance."""

    def __init__(self, backbone: Backbone, build: Callable[[], Encoder], runtime: RuntimeSettings) -> None:
        self.size = backbone.image_size
        self.build_encoder = build
        self._background, self._runtime = backbone.background, runtime
        self.pooled = compile_model(build, f"encoder-{backbone.key}", runtime)
        self.grid = compile_model(self._build_grid, f"grid-{backbone.key}", runtime)

    def prepare_image(self, crop: bytes) -> Image.Image:
        """Decode `crop` and apply the `background` setting. Augmentation and letterboxing follow this step."""
        image = decode_crop(crop)
        if self._background == "keep":
            return image
        background = Image.new("RGB", image.size, "black" if self._background == "black" else PADDING_COLOR)
        return Image.composite(image, background, self._get_mask(crop)).crop(
            self.get_visible_region(crop).to_pixels(*image.size)
        )

    def get_visible_region(self, crop: bytes) -> Box:
        """Return the region of the stored `crop` that `prepare_image` keeps."""
        return get_mask_bounds(self._get_mask(crop)) if self._background == "trim" else FULL_FRAME

    def _get_mask(self, crop: bytes) -> Image.Image:
        from vsfg_pipeline.models.masks import get_mask_cache

        return get_mask_cache(self._runtime).get_mask(crop)

    def prepare_input(self, crop: bytes) -> np.ndarray:
        return apply_letterbox(self.prepare_image(crop), self.size)

    def _build_grid(self) -> GridEncoder:
        from vsfg_pipeline.models.encoder import GridEncoder

        return GridEncoder(self.build_encoder())


class EmbeddingModel:
    def __init__(
        self,
        card: ModelCard,
        network: BackboneRunner,
        read_arrays: Callable[[], dict[str, np.ndarray]],
        int8_ranges: bytes | None,
    ) -> None:
        self.card = card
        self.network = network
        self._get_arrays = cache(read_arrays)
        self._int8_ranges = int8_ranges

    @property
    def encoder(self) -> Runner:
        """The backbone runner, quantized to int8 if the lake's quantization check passed."""
        return self.network.pooled.quantize(self._int8_ranges) if self._int8_ranges else self.network.pooled

    @property
    def head(self) -> EmbeddingHead:
        return EmbeddingHead(**{name: array for name, array in self._get_arrays().items() if name != PART_PROBE})

    def extract_features(self, crops: Iterable[bytes]) -> Iterator[np.ndarray]:
        """Yield the backbone features of stored `crops` lazily and in order, using all cores."""
        encoder = self.encoder
        return map_in_threads(lambda crop: encoder.run(self.network.prepare_input(crop)), crops)

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return N x D L2-normalized float32 embeddings of `features`, without loading the backbone."""
        return self.head.embed(features)

    def locate_parts(self, crop: bytes) -> dict[str, tuple[float, float]]:
        """Return (x, y) in 0..1 of the stored `crop` for each of the card's parts. This runs the backbone once."""
        if not self.card.parts:
            return {}
        image = self.network.prepare_image(crop)
        points = find_peaks(
            l2_normalize(self.network.grid.run(apply_letterbox(image, self.network.size)))
            @ self._get_arrays()[PART_PROBE]
        )
        letterbox, visible_region = get_letterbox_region(*image.size), self.network.get_visible_region(crop)
        points = (
            ((points - letterbox[:2]) / letterbox[2:]).clip(0, 1) * visible_region[2:] + visible_region[:2]
        ).round(4)
        return {name: (float(x), float(y)) for name, (x, y) in zip(self.card.parts, points, strict=True)}


def find_peaks(logits: np.ndarray) -> np.ndarray:
    """Return (x, y) in 0..1 for each part in `logits` (rows x columns x parts).

    The point is the softmax-weighted centroid of the 3 x 3 cells around the part's maximum.
    """
    row_count, column_count, part_count = logits.shape
    cells = np.stack(np.meshgrid(np.arange(column_count), np.arange(row_count)), axis=-1).reshape(-1, 2)
    heatmaps = logits.reshape(-1, part_count).T
    is_near_peak = (np.abs(cells - cells[heatmaps.argmax(axis=1), None]) <= 1).all(axis=-1)
    return (compute_softmax(np.where(is_near_peak, heatmaps, -np.inf)) @ cells + 0.5) / (column_count, row_count)
