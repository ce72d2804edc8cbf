"""Per-crop training arrays and batch samplers."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from vsfg_pipeline.config.ingest import CropSettings
from vsfg_pipeline.config.training import MetricSettings, TrainingSettings
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.head import LOGIT_SCALE, compute_softmax, l2_normalize
from vsfg_pipeline.models.model import BackboneRunner
from vsfg_pipeline.stages.ingest.decoding.crop_image import get_crop_region
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.taxonomy.vocabulary import parse_part_name
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

UNKNOWN_CLASS = -1
PAIRING_ATTRIBUTES = ("subspecies", "sex", "age", "season")
MARKS_PER_PART = 2  # Left and right.
MIN_MARKED_CROPS = 5  # Minimum number of marked crops needed to learn a part.


class TrainingSamples:
    """Labels, weights and geometry, with one row per example. Coordinates are normalized to the stored crop."""

    def __init__(
        self,
        rows: pa.Table,
        settings: TrainingSettings,
        crop_settings: CropSettings,
        network: BackboneRunner,
        read_crops: Callable[[Iterable[str]], Iterator[bytes]],
    ) -> None:
        """`read_crops` yields the stored crops for crop ids. `network` preprocesses them as it does at inference."""
        self.rows, self.network, self.read_crops = rows, network, read_crops
        self.crop_ids: list[str] = rows["crop_id"].to_pylist()
        self.species_names, self.species = _encode_classes(rows["species"])
        self.individuals = _encode_classes(pc.utf8_lower(rows["individual"]))[1]
        self.attributes = np.stack([_encode_classes(rows[name])[1] for name in PAIRING_ATTRIBUTES], axis=1)
        self.weights = _get_label_weights(rows["pose"], settings.pose_weights)
        self.weights *= _get_label_weights(rows["occlusion"], settings.occlusion_weights)
        self.gentle = _match_directories(rows["folder"], settings.augment.gentle_folders)
        boxes = np.stack([rows[side].to_numpy() for side in Box._fields], axis=1, dtype=float)
        regions = np.array([get_crop_region(Box(*box), crop_settings) for box in boxes])
        self.subjects = np.hstack([boxes[:, :2] - regions[:, :2], boxes[:, 2:]]) / np.tile(regions[:, 2:], 2)
        points = np.array([_parse_part_points(marked, settings.parts) for marked in rows["parts"].to_pylist()])
        points = (points - regions[:, None, None, :2]) / regions[:, None, None, 2:]
        points[((points < 0) | (points > 1)).any(axis=-1)] = np.nan
        learnable = np.isfinite(points).any(axis=(2, 3)).sum(axis=0) >= MIN_MARKED_CROPS
        self.parts = [part for part, is_learnable in zip(settings.parts, learnable, strict=True) if is_learnable]
        self.points = points[:, learnable].astype(np.float32)
        """Shape (crops, parts, marks, 2). Unmarked points are NaN."""

    @classmethod
    def from_examples(
        cls, lake: Lake, rows: pa.Table, settings: TrainingSettings, network: BackboneRunner
    ) -> "TrainingSamples":
        return cls(rows, settings, lake.settings.crops, network, partial(iter_crop_images, lake))

    def __len__(self) -> int:
        return len(self.crop_ids)

    def iter_crops(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        return zip(rows, self.read_crops(self.crop_ids[row] for row in rows), strict=True)

    def prepare_image(self, row: int, crop: bytes) -> tuple[Image.Image, Box, np.ndarray]:
        """Return the preprocessed crop, with its subject box and marked points normalized to that image."""
        window = self.network.get_visible_region(crop)
        # A trimmed image has no margin around its subject.
        subject = Box(*self.subjects[row]) if window == FULL_FRAME else FULL_FRAME
        return self.network.prepare_image(crop), subject, (self.points[row] - window[:2]) / window[2:]


def group_rows_by_class(classes: np.ndarray) -> list[np.ndarray]:
    """Return each class's row indices, in class order. Rows of `UNKNOWN_CLASS` are omitted."""
    ends = np.bincount(classes - UNKNOWN_CLASS).cumsum()
    return np.split(np.argsort(classes, kind="stable"), ends[:-1])[1:]


def _encode_classes(labels: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the sorted distinct labels and each row's index in them. A single distinct label gives no classes."""
    species_names = sorted(filter(None, labels.unique().to_pylist()))
    species_names = species_names if len(species_names) > 1 else []
    return species_names, pc.index_in(labels, pa.array(species_names, pa.string())).fill_null(
        UNKNOWN_CLASS
    ).to_numpy().astype(np.int64)


def _get_label_weights(labels: pa.ChunkedArray, weights: dict[str, float]) -> np.ndarray:
    weights = {word.casefold(): weight for word, weight in weights.items()}
    return np.array([weights.get((label or "").casefold(), 1) for label in labels.to_pylist()], np.float32)


def _match_directories(directories: pa.ChunkedArray, species_names: list[str]) -> np.ndarray:
    keys = set(map(normalize_name, species_names))
    matches = [
        path for path in directories.unique().to_pylist() if keys.intersection(map(normalize_name, path.split("/")))
    ]
    return pc.is_in(directories, pa.array(matches, pa.string())).to_numpy()


def _parse_part_points(parts_json: str | None, parts: list[str]) -> np.ndarray:
    points = np.full((len(parts), MARKS_PER_PART, 2), np.nan)
    for name, point in json.loads(parts_json or "{}").items():
        part, on_right = parse_part_name(name, parts)
        if part in parts:
            points[parts.index(part), int(on_right)] = point
    return points


def sample_balanced_batch(species: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `size` rows, each species in proportion to the square root of its count.

    This oversamples rare species without overfitting them.
    """
    rows = np.flatnonzero(species != UNKNOWN_CLASS)
    weights = np.bincount(species[rows])[species[rows]] ** -0.5
    return rng.choice(rows, size, p=weights / weights.sum())


def sample_distinct_batch(crop_count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample without replacement, because SimCLR would treat a repeated crop as its own negative."""
    return rng.choice(crop_count, min(size, crop_count), replace=False)


def compute_confusion(prototypes: np.ndarray) -> np.ndarray:
    """Return the confusion matrix that the prototypes imply: each row is a softmax over the other species."""
    logits = LOGIT_SCALE * l2_normalize(prototypes) @ l2_normalize(prototypes).T
    np.fill_diagonal(logits, -np.inf)
    return compute_softmax(logits)


class PairSampler:
    """Samples P classes with K crops each. Pairs form within a batch, so confusable classes are sampled together."""

    def __init__(self, classes: np.ndarray, confusion: np.ndarray | None, settings: MetricSettings) -> None:
        """If `confusion` is None, classes are sampled uniformly."""
        self._rows = group_rows_by_class(classes)
        self._confusion = confusion
        self._settings = settings

    def sample_batch(self, rng: np.random.Generator) -> np.ndarray:
        count = self._settings.crops_per_species
        # A class with fewer than `count` crops repeats them; augmentation varies the repeats.
        return np.concatenate(
            [np.resize(rng.permutation(self._rows[label]), count) for label in self._sample_classes(rng)]
        )

    def _sample_classes(self, rng: np.random.Generator) -> list[int]:
        available = np.ones(len(self._rows))
        chosen: list[int] = []
        for _ in range(min(self._settings.species_per_batch, len(available))):
            weights = available
            if chosen and self._confusion is not None and rng.random() < self._settings.confused_share:
                weights = available * (self._confusion[chosen[-1]] + 1e-12)
            chosen.append(int(rng.choice(len(available), p=weights / weights.sum())))
            available[chosen[-1]] = 0
        return chosen
