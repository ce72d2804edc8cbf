"""Ranks the species for a crop, and sets its `unknown` flag when the first candidate is unreliable.

A crop is unknown when either test fails:

- Similarity floor. Its nearest labelled crop of that species must be similar enough. This needs no calibration, so it
  holds from the first label. It compares backbone features, because a head maps any input towards its own species.
- Familiarity. With 20 labelled groups, it must resemble the gallery at least as much as the lowest 5% of those do.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.species_scoring import UNKNOWN_THRESHOLD, LabelArray, SpeciesGallery, fit_gallery, hash_groups

SIMILARITY_FLOOR = 0.45
"""On a scale where the crop's cosine to its nearest probe image is 0 and an identical feature is 1."""
CALIBRATED_SIMILARITY_FLOOR = 0.4
"""The floor when the familiarity test applies too."""
UNKNOWN_PROBABILITY_SUM = 0.1
"""The sum of an unknown crop's probabilities. They only order its candidates; the remainder is "none of these"."""
_MAX_BACKBONE_CALIBRATION_CROPS = 500


class UnknownResult(NamedTuple):
    """Arrays with one element for each crop."""

    familiarity: np.ndarray
    unknown: np.ndarray
    probability_sums: np.ndarray
    """The probability that the crop is of any labelled species."""

    def scale_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Scale each row of an N x species softmax to its element of `probability_sums`."""
        return probabilities * self.probability_sums[:, None]


class UnknownCheck:
    def __init__(
        self,
        gallery: SpeciesGallery,
        probe_features: np.ndarray,
        read_features: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """`read_features` returns the backbone features of gallery rows. None means that they are `gallery.vectors`."""
        self.gallery, self._probe_features, self._read_features = gallery, probe_features, read_features
        self.feature_size = probe_features.shape[1]
        self._species_rows = np.split(np.arange(len(gallery.vectors)), gallery.ends[:-1])
        self._feature_cache: dict[int, np.ndarray] = {}
        # A softmax over one species is always 1, so Laplace's rule of succession over its groups replaces it.
        self._known_probability_sum = 1 - 1 / (len(np.unique(gallery.groups)) + 2) if len(gallery.species) == 1 else 1

    def evaluate(self, scores: np.ndarray, features: np.ndarray, groups: LabelArray | None = None) -> UnknownResult:
        """Test crops by their gallery `scores` and backbone `features`. `groups` excludes each crop's own group."""
        features, group_codes = l2_normalize(features), None if groups is None else hash_groups(groups)
        calibration = self._backbone_gallery or self.gallery
        familiarity = calibration.compute_familiarity(
            scores if calibration is self.gallery else calibration.predict_scores(features, group_codes)
        )
        floor = SIMILARITY_FLOOR if calibration.resemblance_quantiles is None else CALIBRATED_SIMILARITY_FLOOR
        baseline = (features @ self._probe_features.T).max(axis=1)
        nearest = self._compute_nearest_similarity(features, scores.argmax(axis=1), group_codes)
        is_below_floor = nearest <= baseline + floor * (1 - baseline)
        unknown = is_below_floor | (familiarity < UNKNOWN_THRESHOLD)
        return UnknownResult(
            familiarity * np.where(is_below_floor, UNKNOWN_THRESHOLD, 1),
            unknown,
            np.where(unknown, UNKNOWN_PROBABILITY_SUM, self._known_probability_sum),
        )

    def _compute_nearest_similarity(
        self, features: np.ndarray, species_indices: np.ndarray, group_codes: np.ndarray | None
    ) -> np.ndarray:
        """Return each crop's cosine to the nearest gallery crop of the species that `species_indices` gives for it."""
        nearest = np.empty(len(features), np.float32)
        for species_index in np.unique(species_indices).tolist():
            mask = species_indices == species_index
            similarities = features[mask] @ self._get_species_features(species_index).T
            if group_codes is not None:
                similarities[group_codes[mask, None] == self.gallery.groups[self._species_rows[species_index]]] = -1
            nearest[mask] = similarities.max(axis=1)
        return nearest

    def _get_species_features(self, species_index: int) -> np.ndarray:
        rows = self._species_rows[species_index]
        if self._read_features is None:
            return self.gallery.vectors[rows]
        if species_index not in self._feature_cache:
            self._feature_cache[species_index] = l2_normalize(self._read_features(rows))
        return self._feature_cache[species_index]

    @cached_property
    def _backbone_gallery(self) -> SpeciesGallery | None:
        """The same crops without the head, when the head trained on too many of them to calibrate familiarity."""
        gallery = self.gallery
        if self._read_features is None or gallery.resemblance_quantiles is not None:
            return None
        rows = np.arange(len(gallery.vectors))
        species = np.repeat(gallery.species, np.diff(gallery.ends, prepend=0))
        is_sampled = np.random.default_rng(0).permutation(rows) < _MAX_BACKBONE_CALIBRATION_CROPS
        return fit_gallery(l2_normalize(self._read_features(rows)), species, gallery.groups, is_sampled)


class SpeciesRanking(NamedTuple):
    """One row per crop: its top species in descending probability, and the reliability of the first."""

    species: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray
    unknown: np.ndarray
    accepted: np.ndarray


def rank_species(
    check: UnknownCheck, vectors: np.ndarray, features: np.ndarray, count: int, groups: Sequence[str] | None = None
) -> SpeciesRanking:
    """Rank the species of `check.gallery` for crops with the embeddings `vectors` and the backbone `features`."""
    gallery = check.gallery
    scores = gallery.predict_scores(vectors, groups)
    familiarity, unknown, _ = result = check.evaluate(scores, features, groups)
    probabilities = result.scale_probabilities(gallery.compute_probabilities(scores))
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    top_probabilities = np.take_along_axis(probabilities, order, axis=1)
    accepted = ~unknown & (top_probabilities[:, 0] >= gallery.accept_above)
    return SpeciesRanking(
        np.array(gallery.species)[order],
        top_probabilities.astype(float).round(4),
        familiarity.round(4),
        unknown,
        accepted,
    )
