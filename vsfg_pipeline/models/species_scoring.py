"""Computes calibrated species probabilities from the embeddings of labelled crops, using only numpy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vsfg_pipeline.models.head import compute_softmax
from vsfg_pipeline.utils.hashing import compute_digest

MAX_CROPS_PER_SPECIES = 64
NEAREST_FRACTION = 0.25
CALIBRATION_CROPS = 4000
ROWS_PER_CHUNK = 256
ACCEPT_PRECISION = 0.98
UNKNOWN_THRESHOLD = 0.05
"""A crop with lower familiarity is flagged as unknown. This is also the false positive rate on known species."""
_INVERSE_TEMPERATURE_GRID = np.geomspace(2, 200, 48)
_DEFAULT_INVERSE_TEMPERATURE = 20.0
_MAX_VECDOT_ROWS = 6  # Up to this row count, a matrix product spends more time copying the gallery than multiplying.
_QUANTILES = np.linspace(0.01, 0.99, 50)
_TENSOR_NAME_BY_FIELD = {
    "inverse_temperature": "sharpness",
    "class_offsets": "handicaps",
    "resemblance_quantiles": "usual_scores",
}
"""The `SpeciesGallery` fields that are stored under another tensor name."""
_FIELD_BY_TENSOR_NAME = {tensor_name: field for field, tensor_name in _TENSOR_NAME_BY_FIELD.items()}

LabelArray = Sequence[Any] | np.ndarray


@dataclass(frozen=True)
class SpeciesGallery:
    """A bounded sample of labelled embeddings. Probabilities are `softmax(inverse_temperature * scores)`."""

    species: list[str]
    vectors: np.ndarray
    """One embedding per gallery crop, sorted by species."""
    ends: np.ndarray
    """The exclusive end index of each species' rows in `vectors`."""
    groups: np.ndarray
    rows: np.ndarray
    """The index of each gallery crop in the input of `fit_gallery`."""
    inverse_temperature: float = _DEFAULT_INVERSE_TEMPERATURE
    accept_above: float = np.inf
    """The lowest probability at which first candidates reach `ACCEPT_PRECISION`. Infinite with too few crops."""
    resemblance_quantiles: np.ndarray | None = None
    """Quantiles of `compute_resemblance` over crops whose species is in the gallery."""
    class_offsets: np.ndarray | None = None
    """Subtracted from each species' score to give resemblance, so a homogeneous species needs a closer match."""

    def predict_probabilities(self, vectors: np.ndarray, groups: LabelArray | None = None) -> np.ndarray:
        """Return N x species probabilities. With `groups`, a crop is not compared with its own group."""
        return self.compute_probabilities(self.predict_scores(vectors, groups))

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        return compute_softmax(self.inverse_temperature * scores) if self.species else scores

    def compute_familiarity(self, scores: np.ndarray) -> np.ndarray:
        """Return the fraction of known crops with lower resemblance. A low value suggests an unlabelled species."""
        if self.resemblance_quantiles is None:
            return scores.max(axis=1, initial=-1).clip(0, 1)
        return np.interp(self.compute_resemblance(scores), [-2, *self.resemblance_quantiles, 2], [0, *_QUANTILES, 1])

    def compute_resemblance(self, scores: np.ndarray) -> np.ndarray:
        """Return each crop's highest score minus the class offset of that species."""
        return scores.max(axis=1) - (0 if self.class_offsets is None else self.class_offsets[scores.argmax(axis=1)])

    def predict_scores(self, vectors: np.ndarray, groups: LabelArray | None = None) -> np.ndarray:
        scores = np.empty((len(vectors), len(self.species)), np.float32)
        for start in range(0, len(vectors) if self.species else 0, ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            scores[rows] = self.aggregate_scores(
                self.compute_similarities(vectors[rows], None if groups is None else groups[rows])
            )
        return scores

    def compute_similarities(self, vectors: np.ndarray, groups: LabelArray | None = None) -> np.ndarray:
        """Return N x gallery crops cosine similarities, with minus infinity for crops of the same group."""
        vectors = vectors.astype(np.float32)
        use_vecdot = len(vectors) <= _MAX_VECDOT_ROWS
        similarities = np.vecdot(self.vectors[:, None], vectors).T if use_vecdot else vectors @ self.vectors.T
        if groups is not None:
            similarities[hash_groups(groups)[:, None] == self.groups] = -np.inf
        return similarities

    def aggregate_scores(self, similarities: np.ndarray) -> np.ndarray:
        """Return the mean similarity to the nearest `NEAREST_FRACTION` of each species' crops.

        A fraction is used instead of a fixed count so that rare species are not penalized.
        """
        sizes = np.diff(self.ends, prepend=0)
        padded = np.full((len(similarities), len(sizes), sizes.max()), -np.inf, np.float32)
        padded[:, np.arange(sizes.max()) < sizes[:, None]] = similarities
        return _compute_nearest_mean(padded.reshape(-1, sizes.max())).reshape(len(similarities), -1).astype(np.float32)

    def copy_calibration(self, other: "SpeciesGallery") -> "SpeciesGallery":
        """Return this gallery with the calibration of `other`, which must have nearly the same crops.

        A species that `other` lacks gets the median class offset.
        """
        class_offsets = None
        if other.class_offsets is not None:
            offset_by_species, median_offset = (
                dict(zip(other.species, other.class_offsets, strict=True)),
                np.median(other.class_offsets),
            )
            class_offsets = np.array([offset_by_species.get(name, median_offset) for name in self.species])
        crop_fields = {name: getattr(self, name) for name in ("species", "vectors", "ends", "groups", "rows")}
        return replace(other, **crop_fields, class_offsets=class_offsets)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all fields except `species` as numeric arrays, by stored tensor name."""
        return {
            _TENSOR_NAME_BY_FIELD.get(name, name): np.asarray(value)
            for name, value in vars(self).items()
            if name != "species" and value is not None
        }

    @classmethod
    def from_arrays(cls, species: Sequence[str], arrays: Mapping[str, np.ndarray]) -> "SpeciesGallery":
        values: dict[str, Any] = {
            _FIELD_BY_TENSOR_NAME.get(name, name): array if array.ndim else float(array)
            for name, array in arrays.items()
        }
        return cls(list(species), **values)


def fit_gallery(
    vectors: np.ndarray, species: LabelArray, groups: LabelArray, is_held_out: LabelArray | None = None
) -> SpeciesGallery:
    """Sample up to `MAX_CROPS_PER_SPECIES` crops per species, and calibrate by leave-one-group-out.

    `unseen` marks the crops that the model was not trained on. Only those calibrate: it is overconfident on the rest.
    """
    names, labels = np.unique(np.asarray(species, str), return_inverse=True)
    group_codes = hash_groups(groups)
    rows_by_species = [sample_round_robin(np.flatnonzero(labels == label), group_codes) for label in range(len(names))]
    rows = np.concatenate([np.empty(0, int), *rows_by_species])
    ends = np.cumsum([len(species_rows) for species_rows in rows_by_species], dtype=np.int64)
    gallery = SpeciesGallery(names.tolist(), vectors[rows].astype(np.float32), ends, group_codes[rows], rows)

    # Leave-one-group-out needs at least two groups of the species.
    group_counts = np.array([len(set(group_codes[species_rows])) for species_rows in rows_by_species], int)
    is_testable = (group_counts[labels] > 1) & (True if is_held_out is None else np.asarray(is_held_out, bool))
    calibration_rows = sample_round_robin(np.flatnonzero(is_testable), group_codes, CALIBRATION_CROPS)
    if not len(calibration_rows):
        return gallery
    scores = gallery.predict_scores(vectors[calibration_rows], np.asarray(groups)[calibration_rows])
    gallery = replace(gallery, class_offsets=_compute_class_offsets(gallery))
    return _calibrate_gallery(gallery, scores, labels[calibration_rows], group_codes[calibration_rows])


def _compute_class_offsets(gallery: SpeciesGallery) -> np.ndarray:
    """Return half of each species' median within-species score. A species with one group gets the median offset."""
    median_scores = np.full(len(gallery.species), np.nan)
    for label, rows in enumerate(np.split(np.arange(len(gallery.vectors)), gallery.ends[:-1])):
        vectors, groups = gallery.vectors[rows], gallery.groups[rows]
        if len(set(groups)) > 1:
            median_scores[label] = np.median(
                _compute_nearest_mean(np.where(groups[:, None] == groups, -np.inf, vectors @ vectors.T))
            )
    return np.nan_to_num(median_scores, nan=np.nanmedian(median_scores)) / 2


def _calibrate_gallery(
    gallery: SpeciesGallery, scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> SpeciesGallery:
    """Fit the inverse temperature, acceptance threshold and resemblance quantiles. Each group has total weight 1."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights = 1 / sizes[group_indices]
    rows = np.arange(len(labels))
    # The log-space prior prevents a few correctly classified crops from driving every probability to 1.
    losses = [
        -weights @ np.log(compute_softmax(inverse_temperature * scores)[rows, labels].clip(1e-9))
        + np.log(inverse_temperature / _DEFAULT_INVERSE_TEMPERATURE) ** 2
        for inverse_temperature in _INVERSE_TEMPERATURE_GRID
    ]
    inverse_temperature = float(_INVERSE_TEMPERATURE_GRID[np.argmin(losses)])
    confidence, is_correct = compute_softmax(inverse_temperature * scores).max(axis=1), scores.argmax(axis=1) == labels
    return replace(
        gallery,
        inverse_temperature=inverse_temperature,
        accept_above=find_acceptance_threshold(confidence, is_correct, weights),
        resemblance_quantiles=np.quantile(gallery.compute_resemblance(scores), _QUANTILES)
        if len(sizes) >= 1 / UNKNOWN_THRESHOLD
        else None,
    )


def find_acceptance_threshold(confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray) -> float:
    """Return the lowest `confidence` above which the weighted precision reaches `ACCEPT_PRECISION`, or infinity.

    The accepted weight must be large enough to resolve one error. Half an error is added, because a threshold that only
    just fits the calibration crops misses the target on new crops.
    """
    order = np.argsort(-confidence, kind="stable")
    accepted_weight = weights[order].cumsum()
    is_precise = (weights * is_correct)[order].cumsum() - 0.5 >= ACCEPT_PRECISION * accepted_weight
    is_last_of_tie = np.append(np.diff(confidence[order]) < 0, True)
    is_valid = is_precise & is_last_of_tie & (accepted_weight >= round(1 / (1 - ACCEPT_PRECISION)))
    return float(confidence[order][is_valid][-1]) if is_valid.any() else np.inf


def _compute_nearest_mean(similarity: np.ndarray) -> np.ndarray:
    """Return each row's mean over its highest `NEAREST_FRACTION` of finite values, or -1 if it has none."""
    counts = np.ceil(NEAREST_FRACTION * np.isfinite(similarity).sum(axis=1)).astype(int).clip(1)
    sums = np.sort(similarity, axis=1)[:, : -counts.max() - 1 : -1].clip(-1).cumsum(axis=1)
    return sums[np.arange(len(sums)), counts - 1] / counts


def sample_round_robin(rows: np.ndarray, groups: np.ndarray, max_count: int = MAX_CROPS_PER_SPECIES) -> np.ndarray:
    """Return up to `max_count` of `rows`, taking one row from each group in turn."""
    rows = rows[np.argsort(groups[rows], kind="stable")]
    rank_in_group = np.arange(len(rows)) - np.searchsorted(groups[rows], groups[rows])
    return rows[np.argsort(rank_in_group, kind="stable")[:max_count]]


def hash_groups(groups: LabelArray) -> np.ndarray:
    """Map group names to integer codes that are the same in every process. None matches no named group."""
    names, positions = np.unique(np.asarray(groups, str), return_inverse=True)
    return np.array([int(compute_digest(name)[:15], 16) for name in names.tolist()], np.int64)[positions]
