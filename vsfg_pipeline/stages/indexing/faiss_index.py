"""The Faiss index: a base segment of the configured kind, followed by one small exact segment per append."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import faiss
import numpy as np

from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import Manifest, StoredFile
from vsfg_pipeline.utils.errors import VsfgError

SEGMENT_SUFFIX = ".faiss"
FULL_VECTORS_FILENAME = "vectors.f16"  # Headerless float16 vectors of a quantized first segment.
SHORTLIST_FACT = "shortlist"
RECALL_K = 10
MAX_SHORTLIST = 1000

VectorLookup = Callable[[np.ndarray], np.ndarray]
"""Returns the unquantized vectors of the given ids."""


def to_float32(vectors: np.ndarray) -> np.ndarray:
    """Convert float16 `vectors` to float32 with Faiss, which is four times faster than numpy at this hot spot."""
    if vectors.dtype != np.float16:
        return vectors
    codec = faiss.ScalarQuantizer(vectors.shape[1], faiss.ScalarQuantizer.QT_fp16)
    return codec.decode(vectors.view(np.uint8))


def build_exact_segment(vectors: np.ndarray) -> faiss.Index:
    """Return a flat inner-product index. For unit `vectors`, the inner product is the cosine."""
    segment = faiss.IndexFlatIP(vectors.shape[1])
    segment.add(to_float32(vectors))
    return segment


def is_quantized(segment: faiss.Index) -> bool:
    """Return whether `segment` stores lossy codes, which give neither exact vectors nor exact similarities."""
    return isinstance(segment, faiss.IndexIVFPQ | faiss.IndexIVFPQFastScan)


def write_segment(segment: faiss.Index, path: Path) -> None:
    with path.open("wb") as file:  # Faiss cannot open a non-ASCII path on Windows by itself.
        faiss.write_index(segment, faiss.PyCallbackIOWriter(file.write))


def _map_segment(path: Path) -> faiss.Index:
    """Memory-map the segment at `path`, so that its vectors are read from disk on demand."""
    mapped = np.memmap(path, mode="r")
    try:
        segment = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(mapped), len(mapped)))
    except RuntimeError as error:
        raise VsfgError(f"{path} is corrupt. Use `vsfg verify`, then `vsfg run`.") from error
    segment.referenced_objects = [mapped]
    return segment


def list_index_files(manifest: Manifest) -> dict[str, StoredFile]:
    """Return the files of `manifest` that a search reads."""
    return {
        name: file
        for name, file in manifest.files.items()
        if name.endswith(SEGMENT_SUFFIX) or name == FULL_VECTORS_FILENAME
    }


class SegmentedIndex:
    """A sequence of Faiss segments, with ids numbered across them. Searching is thread-safe.

    A quantized base segment only produces a shortlist, which is reranked with the vectors from `get_full_vectors`.
    """

    def __init__(
        self,
        segments: Sequence[faiss.Index],
        get_full_vectors: VectorLookup | None = None,
        shortlist: int = MAX_SHORTLIST,
    ) -> None:
        self.segments, appended = list(segments[:1]), segments[1:]
        if appended:  # Merged, so that a query makes one Faiss call for all appends.
            self.segments.append(build_exact_segment(np.concatenate([segment.reconstruct_n() for segment in appended])))
        self.size = sum(segment.ntotal for segment in self.segments)
        self.shortlist = shortlist
        self._get_full_vectors = get_full_vectors if segments and is_quantized(segments[0]) else None
        if segments and isinstance(segments[0], faiss.IndexIVFScalarQuantizer):
            segments[0].make_direct_map()

    @classmethod
    def open(
        cls, layout: WorkspaceLayout, manifest: Manifest, get_full_vectors: VectorLookup | None = None
    ) -> "SegmentedIndex":
        """Open the index of `manifest`. An ivfpq index stores no full vectors, so it needs `get_full_vectors`."""
        names = sorted(name for name in manifest.files if name.endswith(SEGMENT_SUFFIX))
        segments = [_map_segment(manifest.get_path(layout, name)) for name in names]
        if FULL_VECTORS_FILENAME in manifest.files:
            mapped = np.memmap(manifest.get_path(layout, FULL_VECTORS_FILENAME), np.float16, "r")
            get_full_vectors = np.asarray(mapped).reshape(-1, segments[0].d).__getitem__
        return cls(segments, get_full_vectors, manifest.facts.get(SHORTLIST_FACT) or MAX_SHORTLIST)

    def append_segment(self, segment: faiss.Index) -> "SegmentedIndex":
        return SegmentedIndex([*self.segments, segment], self._get_full_vectors, self.shortlist)

    def get_vectors(self, ids: np.ndarray) -> np.ndarray:
        first, vectors = self.segments[0], np.empty((len(ids), self.segments[0].d), np.float32)
        appended = ids >= first.ntotal
        if appended.any():
            vectors[appended] = self.segments[1].reconstruct_batch(ids[appended] - first.ntotal)
        if not appended.all():
            vectors[~appended] = (self._get_full_vectors or first.reconstruct_batch)(ids[~appended])
        return vectors

    def search(self, query: np.ndarray, k: int, allowed: np.ndarray, effort: int = 1) -> list[tuple[int, float]]:
        """Return (id, similarity) for the `k` nearest ids where `allowed` is true, nearest first.

        `effort` multiplies the tuned probe count and shortlist length of an approximate index.
        """
        hits: list[tuple[int, float]] = []
        start = 0
        for segment in self.segments:
            segment_allowed = allowed[start : start + segment.ntotal]
            if self._get_full_vectors and not start:
                # Measured: the shortlist needed for constant recall grows sublinearly in k.
                shortlist = max(round(self.shortlist * math.sqrt(max(k / RECALL_K, 1))), 3 * k)
                ids, similarities = _search_segment(segment, query, k, effort * shortlist, segment_allowed, effort)
                if len(ids):
                    similarities = np.vecdot(to_float32(self._get_full_vectors(ids)), query)
                nearest = np.argsort(-similarities)[:k]
                ids, similarities = ids[nearest], similarities[nearest]
            else:
                ids, similarities = _search_segment(segment, query, k, k, segment_allowed, effort)
            hits += zip((start + ids).tolist(), similarities.tolist(), strict=True)
            start += segment.ntotal
        return sorted(hits, key=lambda hit: -hit[1])[:k]


def _search_segment(
    segment: faiss.Index, query: np.ndarray, min_results: int, max_results: int, allowed: np.ndarray, effort: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return positions and scores, best first, with at least `min_results` rows if that many are allowed."""
    allowed_count = int(np.count_nonzero(allowed))
    if not (min_results := min(min_results, allowed_count)):
        return np.empty(0, np.int64), np.empty(0, np.float32)
    selector = (
        faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little")) if allowed_count < segment.ntotal else None
    )
    for parameters in _iter_search_parameters(segment, query, allowed if selector else None, effort):
        parameters.sel = selector
        (scores,), (positions,) = segment.search(query[None], min(max_results, allowed_count), params=parameters)
        if positions[min_results - 1] >= 0:
            break
    return positions[positions >= 0], scores[positions >= 0]


def _iter_search_parameters(
    segment: faiss.Index, query: np.ndarray, allowed: np.ndarray | None, effort: int
) -> Iterator[faiss.SearchParameters]:
    """Yield the parameters to try in order. The last attempt probes every list.

    With a filter, more lists are probed, so that as many vectors are compared as when the recall was measured.
    """
    if not isinstance(segment, faiss.IndexIVF):
        yield faiss.SearchParameters()
        return
    fraction = 1 if allowed is None else _estimate_allowed_fraction(segment, query, allowed)
    for probes in (math.ceil(effort * segment.nprobe / fraction), segment.nlist):
        yield faiss.SearchParametersIVF(nprobe=min(probes, segment.nlist))


def _estimate_allowed_fraction(segment: faiss.IndexIVF, query: np.ndarray, allowed: np.ndarray) -> float:
    """Return the smaller of the allowed fractions overall and in the two lists nearest to `query`.

    A filter that passes most vectors can still exclude all those near the query.
    """
    total_count, allowed_count = 1, 1
    for list_id in segment.quantizer.assign(query[None], 2)[0].tolist():
        if size := segment.invlists.list_size(list_id):
            total_count += size
            allowed_count += int(np.count_nonzero(allowed[faiss.rev_swig_ptr(segment.invlists.get_ids(list_id), size)]))
    return min(allowed_count / total_count, int(np.count_nonzero(allowed)) / len(allowed))
