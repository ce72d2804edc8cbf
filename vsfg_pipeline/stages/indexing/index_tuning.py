"""Selects an index type, trains the index and tunes it by its recall against exact search."""

from typing import NamedTuple

import faiss
import numpy as np

from vsfg_pipeline.config.search import IndexSettings
from vsfg_pipeline.stages.indexing.faiss_index import MAX_SHORTLIST, RECALL_K, SegmentedIndex, is_quantized, to_float32

POINTS_PER_CENTROID = 39  # The minimum that Faiss needs to train a list or a code.
AUTO_LISTS = 512  # Scanning codes is so fast that more lists would only slow the build.
TUNING_QUERIES = 400
DRIFT_QUERIES = 50  # Sampled at each append; also the minimum sample that can trigger a rebuild.
_CODE_CENTROIDS = 16  # For a 4-bit code.
_KMEANS_ITERATIONS = 5
_CHUNK_ROWS = 8192
# Fewer probes save no time, and reduce recall more for new photos than for indexed vectors.
_MIN_PROBES = 16
MIN_SCANNED_BYTES = 1_700_000
_REFERENCE_EFFORT = 5  # The `effort` of the reference search.


class RecallQueries(NamedTuple):
    """Indexed vectors used as queries, with their exact neighbors. A query is not its own neighbor."""

    ids: np.ndarray
    queries: np.ndarray
    neighbor_ids: np.ndarray
    threshold: np.ndarray
    """The similarity of each query's farthest neighbor."""


def get_factory_string(count: int, dimensions: int, settings: IndexSettings) -> str:
    """Return the Faiss factory string. If `count` is too small to train `settings.kind`, a simpler kind is used."""
    lists = min(settings.lists, count // POINTS_PER_CENTROID)
    if settings.kind == "flat" or lists < 2 or (settings.kind == "auto" and count <= settings.exact_up_to):
        return "Flat"
    if settings.kind == "ivf" or count < _CODE_CENTROIDS * POINTS_PER_CENTROID:
        return f"IVF{lists},SQfp16"  # Lossless, because embeddings are stored as float16.
    if settings.kind == "auto":
        return f"IVF{min(lists, AUTO_LISTS)},PQ{dimensions if dimensions % 2 else dimensions // 2}x4fsr"
    return f"IVF{lists},PQ{max(n for n in range(1, 2 * settings.code_bytes + 1) if dimensions % n == 0)}x4fsr"


def create_index(vectors: np.ndarray, kind: str) -> SegmentedIndex:
    """Train and fill an index. `vectors` may be memory-mapped: only a sample and one chunk at a time are copied."""
    segment = faiss.index_factory(vectors.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    if isinstance(segment, faiss.IndexIVF):
        segment.cp.niter, segment.by_residual = _KMEANS_ITERATIONS, is_quantized(segment)
        if is_quantized(segment):
            segment.pq.cp.niter = _KMEANS_ITERATIONS
        sample = sample_indices(len(vectors), POINTS_PER_CENTROID * max(segment.nlist, _CODE_CENTROIDS))
        segment.train(to_float32(vectors[sample]))
    for start in range(0, len(vectors), _CHUNK_ROWS):
        segment.add(to_float32(vectors[start : start + _CHUNK_ROWS]))
    return SegmentedIndex([segment], vectors.__getitem__)


def tune_index(index: SegmentedIndex, vectors: np.ndarray, settings: IndexSettings) -> float:
    """Set the smallest probe count and shortlist that reach `settings.recall`, and return the measured recall.

    Recall is the mean over queries of (exact `RECALL_K` nearest neighbors that are returned) / `RECALL_K`.
    """
    (segment,), sample = index.segments, _sample_recall_queries(vectors)
    neighbor_lists = segment.quantizer.assign(to_float32(vectors[sample.neighbor_ids.ravel()]), 1).reshape(
        sample.neighbor_ids.shape
    )
    list_ranks = segment.quantizer.assign(sample.queries, segment.nlist).argsort(axis=1)
    needed = _find_required_depth(np.take_along_axis(list_ranks, neighbor_lists, 1), settings.recall)
    min_probes = max(_MIN_PROBES, MIN_SCANNED_BYTES * segment.nlist // (len(vectors) * segment.code_size))
    segment.nprobe = min(settings.probes or max(needed, min_probes), segment.nlist)
    if is_quantized(segment):
        _, shortlists = segment.search(sample.queries, MAX_SHORTLIST)
        hits = sample.neighbor_ids[:, :, None] == shortlists[:, None]
        needed = _find_required_depth(np.where(hits.any(axis=2), hits.argmax(axis=2), MAX_SHORTLIST), settings.recall)
        # Measured: a photo from outside the lake needs about twice the shortlist of an indexed vector.
        index.shortlist = min(2 * needed, MAX_SHORTLIST)
    allowed = np.ones(len(vectors), bool)
    results = [
        _search_excluding_self(index, id_, query, allowed)
        for id_, query in zip(sample.ids, sample.queries, strict=True)
    ]
    return float(
        np.mean(
            [_compute_recall(result, threshold) for result, threshold in zip(results, sample.threshold, strict=True)]
        )
    )


def measure_recall(index: SegmentedIndex, ids: np.ndarray, live: np.ndarray) -> float:
    """Return the mean recall@`RECALL_K` with the vectors `ids` as queries.

    Exact search would read every vector, so the reference is a search with `_REFERENCE_EFFORT` times the effort.
    """
    recalls = []
    for id_, query in zip(ids, index.get_vectors(ids), strict=True):
        if len(reference := _search_excluding_self(index, id_, query, live, _REFERENCE_EFFORT)):
            recalls.append(_compute_recall(_search_excluding_self(index, id_, query, live), reference[-1]))
    return float(np.mean(recalls or 1))


def _find_required_depth(ranks: np.ndarray, recall: float) -> int:
    """Return the ranking depth that reaches `recall`, given the `ranks` of each query's exact neighbors.

    Half of the allowed misses are reserved for sampling error and out-of-distribution photos. Each chunk of
    `DRIFT_QUERIES` must also reach `recall`, so that typical crops cannot mask a card of atypical ones.
    """
    chunks = [ranks[start : start + DRIFT_QUERIES] for start in range(0, len(ranks), DRIFT_QUERIES)]
    targets = [(ranks, (1 + recall) / 2), *((chunk, recall) for chunk in chunks)]
    return 1 + max(int(np.quantile(subset, quantile, method="higher")) for subset, quantile in targets)


def _sample_recall_queries(vectors: np.ndarray) -> RecallQueries:
    """Sample the tuning queries. Half are the newest vectors, so that a rebuild corrects the drift that caused it."""
    count = len(vectors)
    ids = np.union1d(sample_indices(count, TUNING_QUERIES // 2), np.arange(count)[-TUNING_QUERIES // 2 :])
    queries, neighbor_count = to_float32(vectors[ids]), min(RECALL_K, count - 1)
    heap = faiss.ResultHeap(len(ids), neighbor_count + 1, keep_max=True)
    for start in range(0, count, _CHUNK_ROWS):
        chunk = to_float32(vectors[start : start + _CHUNK_ROWS])
        scores, positions = faiss.knn(queries, chunk, neighbor_count + 1, faiss.METRIC_INNER_PRODUCT)
        heap.add_result(scores, start + positions)
    heap.finalize()
    others = np.argsort(heap.I == ids[:, None], axis=1, kind="stable")[:, :neighbor_count]  # noqa: SIM300
    return RecallQueries(
        ids, queries, np.take_along_axis(heap.I, others, 1), np.take_along_axis(heap.D, others, 1)[:, -1]
    )


def sample_indices(count: int, max_size: int) -> np.ndarray:
    """Return a sorted, deterministic sample of at most `max_size` indices below `count`."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, max_size), replace=False))


def _search_excluding_self(
    index: SegmentedIndex, id_: int, query: np.ndarray, allowed: np.ndarray, effort: int = 1
) -> np.ndarray:
    """Return the similarities of the `RECALL_K` nearest results for the indexed vector `id_`, excluding itself."""
    hits = index.search(query, RECALL_K + 1, allowed, effort)
    return np.array([similarity for other, similarity in hits if other != id_][:RECALL_K])


def _compute_recall(similarities: np.ndarray, threshold: float) -> float:
    """Return count(`similarities` >= `threshold`) / count. Ids are ignored, since a neighbor's duplicate is as good."""
    return float(np.mean(similarities >= threshold - 1e-5))
