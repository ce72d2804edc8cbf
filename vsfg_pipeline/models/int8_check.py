"""Checks on the lake's own crops that the int8 encoder matches the float encoder, before int8 is used.

The result is cached beside the features. No asset version depends on it, so it makes nothing stale.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zipfile import BadZipFile

import numpy as np

from vsfg_pipeline.lake.archive import Archive, iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.runtime.backends import OpenVinoRunner, map_in_threads
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.errors import VsfgError

if TYPE_CHECKING:
    from vsfg_pipeline.models.model import EmbeddingModel

MIN_CROPS_FOR_INT8 = 500
"""Up to this number of crops, the check costs more time than int8 saves."""
CALIBRATION_CROP_COUNT, VALIDATION_CROP_COUNT = 16, 24
MIN_MEAN_COSINE, MIN_COSINE = 0.995, 0.98


class QuantizationCheck(NamedTuple):
    ranges: bytes
    cosines: np.ndarray
    """Cosine similarity of the float and int8 features of each validation crop. None was used for `ranges`."""

    @property
    def passed(self) -> bool:
        return bool(self.cosines.mean() >= MIN_MEAN_COSINE and self.cosines.min() >= MIN_COSINE)

    def __str__(self) -> str:
        return (
            f"The int8 encoder {'is in use' if self.passed else 'was rejected, so the float encoder stays in use'}: on "
            f"{len(self.cosines)} crops, its cosine similarity to the float encoder has mean {self.cosines.mean():.4f} "
            f"(required: {MIN_MEAN_COSINE}) and minimum {self.cosines.min():.4f} (required: {MIN_COSINE})."
        )


def load_quantization_check(lake: Lake, backbone: Backbone) -> QuantizationCheck | None:
    """Return the stored check, or None if `runtime.int8` is off or the file is missing or corrupt."""
    if not lake.settings.runtime.int8:
        return None
    try:
        with _get_check_path(lake, backbone).open("rb") as file, np.load(file) as stored:
            return QuantizationCheck(stored["ranges"].tobytes(), stored["cosines"])
    except (OSError, EOFError, ValueError, KeyError, NotImplementedError, RuntimeError, BadZipFile):
        return None


def get_approved_ranges(lake: Lake, backbone: Backbone) -> bytes | None:
    """Return the activation ranges for int8 quantization if the check passed, otherwise None."""
    check = load_quantization_check(lake, backbone)
    return check.ranges if check and check.passed else None


def run_check_if_due(lake: Lake, model: EmbeddingModel, pending_crop_ids: Sequence[str]) -> QuantizationCheck | None:
    """Run the check if none is stored and `pending_crop_ids` goes beyond the first `MIN_CROPS_FOR_INT8` crops.

    The trigger and the sample depend only on the archive, so resumed and cluster runs decide as a local run does.
    """
    runner, backbone = model.network.pooled, model.card.backbone
    if (
        not lake.settings.runtime.int8
        or not isinstance(runner, OpenVinoRunner)
        or load_quantization_check(lake, backbone)
    ):
        return None
    initial_crop_ids = [
        row[0]
        for row in Archive(lake).fetch_all("SELECT crop_id FROM crops ORDER BY rowid LIMIT ?", (MIN_CROPS_FOR_INT8,))
    ]
    if set(initial_crop_ids).issuperset(pending_crop_ids) or not runner.benefits_from_int8(
        np.zeros((backbone.image_size,) * 2 + (3,), "u1")
    ):
        return None
    try:  # Crop ids are digests, so the lowest ones are a random sample.
        crops = list(iter_crop_images(lake, sorted(initial_crop_ids)[: CALIBRATION_CROP_COUNT + VALIDATION_CROP_COUNT]))
    except VsfgError:  # A corrupt crop in another batch must not block this batch.
        return None

    images = list(map_in_threads(model.network.prepare_input, crops))
    ranges = runner.measure_activation_ranges(images[:CALIBRATION_CROP_COUNT])
    float_features, int8_features = (
        l2_normalize(np.stack(list(encoder.map(images[CALIBRATION_CROP_COUNT:]))))
        for encoder in (runner, runner.quantize(ranges))
    )
    check = QuantizationCheck(ranges, (float_features * int8_features).sum(axis=1))
    with replace_atomically(_get_check_path(lake, backbone)) as temporary_path:
        np.savez(temporary_path, ranges=np.frombuffer(ranges, np.uint8), cosines=check.cosines)
    return check


def _get_check_path(lake: Lake, backbone: Backbone) -> Path:
    return lake.layout.cache / "int8" / f"{backbone.key}.npz"
