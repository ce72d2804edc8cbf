"""Select the crops of the next grid from embeddings and the current labels. NumPy only, fast enough for each request.

The selection has three cases, in order of priority:

1. Skipped crops that resemble each other probably belong to an unlabeled species, and are shown again as a group.
2. Crops far from every labeled crop are shown as a small group without suggestions, so that a new species first
   appears as one pure group rather than as many wrong suggestions.
3. Otherwise the most confident predictions come first, since each confirmed grid improves the later, harder ones.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.models.head import compute_softmax, l2_normalize

UNLABELED = -1
PCA_DIMENSIONS = 128
NEIGHBOR_COUNT = 15
MAX_VISITS_PER_GROUP = 12
MAX_SKIPPED_GROUP_SIZE = 5
LOOKAHEAD_GRIDS = 10
COVARIANCE_SHRINKAGE = 1.0
INVERSE_TEMPERATURE = 10.0
_CHUNK_ROWS = 1024


class GridProposal(NamedTuple):
    rows: np.ndarray
    predictions: np.ndarray | None
    """The most likely class of each row, or None for a group that resembles no labeled class."""
    ranked_classes: np.ndarray
    """Every class that may be suggested, by descending similarity to the grid as a whole."""


class LookalikeSelector:
    """Holds the PCA-reduced `vectors` of a pool and their nearest neighbors. `visits` has each row's visit id."""

    def __init__(self, vectors: np.ndarray, visits: np.ndarray) -> None:
        centered = l2_normalize(vectors) - l2_normalize(vectors).mean(axis=0)
        self.vectors = l2_normalize(centered @ np.linalg.eigh(centered.T @ centered)[1][:, -PCA_DIMENSIONS:])
        self.visits = visits
        self.neighbors, self.density = self._find_neighbors()

    def propose_grid(
        self,
        classes: np.ndarray,
        is_pending: np.ndarray,
        unknown_class: int,
        skipped: Mapping[int, Sequence[int]],
        grid_size: int,
    ) -> GridProposal:
        """Select at most `grid_size` of the rows where `is_pending` is true.

        `classes` holds each row's class id, or UNLABELED. `unknown_class` is never suggested. `skipped` maps the rows
        that the observer skipped, which are selected last, to the classes excluded for them.
        """
        is_preferred = is_pending.copy()
        is_preferred[list(skipped)] = False
        candidates = np.flatnonzero(is_preferred if is_preferred.any() else is_pending)
        is_example = (classes != UNLABELED) & (classes != unknown_class)
        if not is_example.any():
            return GridProposal(self._select_group(candidates, candidates, grid_size), None, np.empty(0, int))

        class_ids, class_indices = np.unique(classes[is_example], return_inverse=True)
        scores = self._compute_class_scores(is_example, class_indices)
        labeled_fraction = (classes != UNLABELED)[self.neighbors].mean(axis=1)
        rows = self._select_skipped_group(is_pending, labeled_fraction, skipped, min(grid_size, MAX_SKIPPED_GROUP_SIZE))
        if not len(rows):
            seeds = self._find_novel_rows(candidates, labeled_fraction, scores.max(axis=1), is_example)
            rows = self._select_group(seeds, candidates, grid_size)
        if len(rows):
            return GridProposal(rows, None, class_ids[np.argsort(-scores[rows].mean(axis=0))])

        for row, excluded_classes in skipped.items():
            scores[row, np.isin(class_ids, excluded_classes)] = -1
        probabilities = compute_softmax(INVERSE_TEMPERATURE * scores)
        # Similarity breaks ties, for example when there is one class and every probability is 1.
        confidence = probabilities.max(axis=1) + scores.max(axis=1) / INVERSE_TEMPERATURE
        shortlist_size = min(LOOKAHEAD_GRIDS * grid_size, len(candidates) // 2 + grid_size)
        shortlist = candidates[np.argsort(-confidence[candidates], kind="stable")[:shortlist_size]]
        # The most frequent predictions come first, because a grid of few species is quicker to check.
        predictions = scores[shortlist].argmax(axis=1)
        rows = shortlist[np.lexsort((predictions, -np.bincount(predictions)[predictions]))[:grid_size]]
        return GridProposal(
            rows, class_ids[scores[rows].argmax(axis=1)], class_ids[np.argsort(-probabilities[rows].sum(0))]
        )

    def _find_neighbors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's nearest neighbors and its mean similarity to them.

        Rows of the same visit are excluded; otherwise each burst would be a disconnected component of the graph.
        """
        count = min(NEIGHBOR_COUNT, len(self.vectors))
        neighbors, density = [], []
        for start in range(0, len(self.vectors), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            similarity = self.vectors[rows] @ self.vectors.T
            similarity[self.visits[rows, None] == self.visits] = -1
            neighbors.append(np.argpartition(similarity, -count, axis=1)[:, -count:].copy())
            density.append(np.take_along_axis(similarity, neighbors[-1], axis=1).mean(axis=1))
        return np.concatenate(neighbors), np.concatenate(density)

    def _compute_class_scores(self, is_example: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return each row's cosine to each class mean, after whitening the within-class variation, such as pose."""
        examples = self.vectors[is_example]
        membership = (class_indices == np.arange(class_indices.max() + 1)[:, None]).astype(np.float32)
        residuals = examples - (membership @ examples / membership.sum(axis=1, keepdims=True))[class_indices]
        variances, axes = np.linalg.eigh(residuals.T @ residuals)
        whitened = l2_normalize(self.vectors @ (axes / np.sqrt(variances + COVARIANCE_SHRINKAGE)))
        scores: np.ndarray = whitened @ l2_normalize(membership @ whitened[is_example]).T
        return scores

    def _find_novel_rows(
        self, candidates: np.ndarray, labeled_fraction: np.ndarray, best_scores: np.ndarray, is_example: np.ndarray
    ) -> np.ndarray:
        """Return the `candidates` with no labeled neighbor, few labeled second neighbors, and low-scoring neighbors.

        `labeled_fraction` is the fraction of each row's neighbors that have a label.
        """
        is_isolated = (labeled_fraction == 0) & (labeled_fraction[self.neighbors].mean(axis=1) <= 0.1)
        is_dissimilar = best_scores[self.neighbors].mean(axis=1) < np.quantile(best_scores[is_example], 0.1)
        rows: np.ndarray = candidates[(is_isolated & is_dissimilar)[candidates]]
        return rows

    def _select_skipped_group(
        self, is_pending: np.ndarray, labeled_fraction: np.ndarray, skipped: Mapping[int, Sequence[int]], max_size: int
    ) -> np.ndarray:
        """Return a group of similar rows that each had a suggestion refused, or no rows if there is no such group."""
        refusal_counts = np.zeros(len(is_pending), int)
        refusal_counts[list(skipped)] = [len(excluded_classes) for excluded_classes in skipped.values()]
        is_refused = is_pending & (refusal_counts > 0)
        has_refused_neighbors = is_refused[self.neighbors].sum(axis=1) >= 3
        is_seed = is_refused & (refusal_counts == 1) & has_refused_neighbors & (labeled_fraction <= 0.3)
        return self._select_group(np.flatnonzero(is_seed), np.flatnonzero(is_refused), max_size)

    def _select_group(self, seeds: np.ndarray, candidates: np.ndarray, max_size: int) -> np.ndarray:
        """Return the `candidates` nearest to the densest of `seeds`, from at most MAX_VISITS_PER_GROUP visits."""
        if not len(seeds):
            return seeds
        seed = seeds[self.density[seeds].argmax()]
        center = self.vectors[seed] + 0.3 * self.vectors[self.neighbors[seed]].sum(axis=0)
        rows = candidates[np.argsort(-self.vectors[candidates] @ center, kind="stable")[:max_size]]
        visit_starts = np.sort(np.unique(self.visits[rows], return_index=True)[1])
        return rows[: visit_starts[MAX_VISITS_PER_GROUP]] if len(visit_starts) > MAX_VISITS_PER_GROUP else rows
