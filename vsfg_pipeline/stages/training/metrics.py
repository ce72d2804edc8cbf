"""Retrieval metrics. Each has one value per query, so that any subset can be averaged and bootstrapped."""

from typing import NamedTuple

import numpy as np

RECALL_AT = (1, 5, 10)
METRIC_TITLES = {
    "first_candidate": "First candidate",
    "three_candidates": "Among three",
    **{f"recall_at_{k}": f"Recall@{k}" for k in RECALL_AT},
    "map_at_r": "MAP@R",
}
BOOTSTRAP_RESAMPLES = 1000
MAX_CHUNK_SIMILARITIES = 2**22


class LabelledVectors(NamedTuple):
    """Unit vectors with the species and group of each."""

    vectors: np.ndarray
    species: np.ndarray
    groups: np.ndarray


def compute_retrieval_metrics(queries: LabelledVectors, gallery: LabelledVectors) -> dict[str, np.ndarray]:
    """Return Recall@K and MAP@R for each query. Gallery rows of the query's own group are excluded.

    Let rel(i) be 1 if result i has the query's species, and R the number of such rows in the gallery.

    Recall@K = max(rel(1), ..., rel(K)).

    MAP@R = sum_{i=1..R} rel(i) * P(i) / R, where P(i) = (rel(1) + ... + rel(i)) / i. For example, rel = (1, 0, 1) with
    R = 3 gives (1 + 2/3) / 3. A query with R = 0 scores 0.
    """
    scores = {name: np.zeros(len(queries.vectors)) for name in [*(f"recall_at_{k}" for k in RECALL_AT), "map_at_r"]}
    if not len(gallery.vectors):
        return scores
    query_species, gallery_species = _encode_labels(queries.species, gallery.species)
    query_groups, gallery_groups = _encode_labels(queries.groups, gallery.groups)
    chunk_size = max(MAX_CHUNK_SIMILARITIES // len(gallery.vectors), 1)
    for start in range(0, len(queries.vectors), chunk_size):
        rows = slice(start, start + chunk_size)
        allowed = query_groups[rows, None] != gallery_groups
        relevant = (query_species[rows, None] == gallery_species) & allowed
        relevant_counts = relevant.sum(axis=1, keepdims=True)
        distances = np.where(allowed, -queries.vectors[rows] @ gallery.vectors.T, np.inf)
        hits = np.take_along_axis(
            relevant, _find_nearest_indices(distances, max(int(relevant_counts.max()), *RECALL_AT)), axis=1
        )
        for k in RECALL_AT:
            scores[f"recall_at_{k}"][rows] = hits[:, :k].any(axis=1)
        ranks = np.arange(1, hits.shape[1] + 1)
        precisions = hits.cumsum(axis=1) / ranks * (hits & (ranks <= relevant_counts))
        scores["map_at_r"][rows] = precisions.sum(axis=1) / relevant_counts[:, 0].clip(1)
    return scores


def compute_confidence_interval(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return a 95% cluster-bootstrap interval of the mean of `values`.

    The bounds are the 2.5% and 97.5% quantiles of sum(values) / count(values) over resamples of whole `groups`, widened
    to include the mean. Groups are resampled because errors within a burst are correlated. Two pseudo-groups of mean
    size, one of all 0 and one of all 1, keep the interval wide for small samples.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.append(np.bincount(group_indices, values), [0, sizes.mean()])
    sizes = np.append(sizes, [sizes.mean()] * 2)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(len(sizes), size=len(sizes)) for _ in range(BOOTSTRAP_RESAMPLES))
    low, high = np.quantile([sums[sample].sum() / sizes[sample].sum() for sample in resamples], [0.025, 0.975])
    return float(min(low, values.mean())), float(max(high, values.mean()))


def compute_auroc(scores: np.ndarray, positive: np.ndarray) -> float | None:
    """Return AUROC = P(positive score > negative score) + P(tie) / 2, or None if either class is empty."""
    positives, negatives = scores[positive], np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return None
    below = np.searchsorted(negatives, positives, side="left") + np.searchsorted(negatives, positives, side="right")
    return round(float(below.mean() / (2 * len(negatives))), 4)


def _encode_labels(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Map both arrays to shared integer codes, which are faster than strings to compare pairwise."""
    return np.split(np.unique(np.concatenate([first, second]), return_inverse=True)[1], [len(first)])


def _find_nearest_indices(distances: np.ndarray, count: int) -> np.ndarray:
    count = min(count, distances.shape[1])
    nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return np.take_along_axis(nearest, np.take_along_axis(distances, nearest, axis=1).argsort(axis=1), axis=1)
