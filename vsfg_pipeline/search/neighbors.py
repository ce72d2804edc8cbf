"""Finds a query's nearest crops, subject to filters, duplicate clusters and the per-visit limit."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.search.catalog import CatalogEntries
from vsfg_pipeline.search.queries import Filters
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex

_OVERFETCH_FACTOR = 3  # Fetch extra results, because the per-visit limit discards some.


class SearchHit(NamedTuple):
    row: int
    similarity: float


class NeighborFinder:
    """Joins an index to the catalog entries. `ids` has each row's id in the index, or -1."""

    def __init__(self, index: SegmentedIndex, entries: CatalogEntries, ids: np.ndarray) -> None:
        self._index, self._entries, self._ids = index, entries, ids
        self._searchable = entries.is_subject & (ids >= 0)
        self._row_of_id = np.full(index.size, -1)
        self._row_of_id[ids[ids >= 0]] = np.flatnonzero(ids >= 0)
        self._get_allowed_mask = lru_cache(maxsize=32)(self._build_allowed_mask)

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self._get_allowed_mask(Filters(people=True))))

    def find_nearest(
        self, vector: np.ndarray, count: int, filters: Filters, per_visit: int, excluded_row: int | None
    ) -> list[SearchHit]:
        """Return up to `count` hits, nearest first, with at most `per_visit` per visit.

        The duplicate cluster of `excluded_row` is omitted.
        """
        allowed, visits = self._get_allowed_mask(filters), self._entries.get_dictionary_column("visit_id").codes
        if excluded_row is not None:
            clusters = self._entries.get_array("cluster")
            allowed = self._exclude_rows(allowed, clusters == clusters[excluded_row])
        hits: dict[int, SearchHit] = {}
        visit_counts: Counter[int] = Counter()
        while True:
            results = self._index.search(vector, _OVERFETCH_FACTOR * count, allowed)
            for id_, similarity in results:
                row = int(self._row_of_id[id_])
                if row not in hits and len(hits) < count and (visits[row] < 0 or visit_counts[visits[row]] < per_visit):
                    hits[row] = SearchHit(row, similarity)
                    visit_counts[visits[row]] += 1
            if len(hits) == count or len(results) < _OVERFETCH_FACTOR * count:
                return sorted(hits.values(), key=lambda hit: -hit.similarity)
            full_visits = [visit for visit, hit_count in visit_counts.items() if visit >= 0 and hit_count >= per_visit]
            allowed = self._exclude_rows(allowed, np.isin(visits, full_visits, kind="table"))

    def _exclude_rows(self, allowed: np.ndarray, rows: np.ndarray) -> np.ndarray:
        allowed = allowed.copy()
        allowed[self._ids[rows & self._searchable]] = False
        return allowed

    def _build_allowed_mask(self, filters: Filters) -> np.ndarray:
        """Return a mask of index ids with one crop per duplicate cluster: the sharpest, unless it is filtered out."""
        matching = self._entries.filter_rows(filters)
        visible = self._searchable if matching is None else self._searchable & matching
        clusters, rows = self._entries.get_array("cluster"), np.flatnonzero(visible)
        orphans = rows[~visible[clusters[rows]]]
        substitutes = orphans[np.unique(clusters[orphans], return_index=True)[1]]
        allowed = np.zeros(self._index.size, bool)
        allowed[self._ids[np.concatenate([rows[clusters[rows] == rows], substitutes])]] = True
        return allowed
