"""A SQLite cache of float16 feature vectors by key. Missing and corrupt entries are recomputed."""

import json
import sqlite3
import sys
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from vsfg_pipeline.lake.database import Database, is_corruption_error
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.utils.progress import iter_timed_chunks, track_progress

ComputeFunction = Callable[[list[str]], Iterable[np.ndarray]]
PAGE_SIZE = 4096
"""The maximum number of vectors held in memory at once."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS features (name TEXT PRIMARY KEY, vector BLOB NOT NULL);

-- SQLite does not detect a corrupted value. A vector without a checksum row is trusted.
CREATE TABLE IF NOT EXISTS checksums (name TEXT PRIMARY KEY, crc INTEGER NOT NULL) WITHOUT ROWID;
"""
_SELECT_VECTORS = """
SELECT requested.key, CAST(vector AS BLOB), CAST(crc AS INTEGER)
FROM json_each(?) AS requested CROSS JOIN features ON features.name = requested.value LEFT JOIN checksums USING (name)
WHERE vector IS NOT NULL
"""
# The statements above are valid, so "no such column" or "readonly database" indicates a corrupt schema or header.
_OTHER_CORRUPTION_CODES = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CONSTRAINT_NOTNULL)


class FeatureCache:
    def __init__(self, lake: Lake, name: str, compute: ComputeFunction) -> None:
        self._database = Database(lake.layout.cache / "features" / f"{name}.sqlite", _SCHEMA)
        self._compute = compute
        self.computed_count = 0

    def iter_pages(self, keys: Sequence[str]) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        """Yield each page of `keys` with a float16 matrix that has one row per key."""
        pages = [keys[start : start + PAGE_SIZE] for start in range(0, len(keys), PAGE_SIZE)]
        if len(pages) > 1:  # One stream for all pages keeps a cluster busy and gives one progress estimate.
            for _ in self._add_vectors(
                [key for page in pages for key in _find_missing_keys(page, self._read_vectors(page))]
            ):
                pass
        for page in pages:
            stored = self._read_vectors(page)
            stored.update(self._add_vectors(_find_missing_keys(page, stored)))
            yield page, np.frombuffer(b"".join(map(stored.__getitem__, page)), np.float16).reshape(len(page), -1)

    def _read_vectors(self, keys: Sequence[str]) -> dict[str, bytes]:
        rows = []
        with self._delete_on_corruption():
            rows = self._database.fetch_all(_SELECT_VECTORS, (json.dumps(list(keys)),))
        return {keys[index]: vector for index, vector, crc in rows if crc is None or crc == zlib.crc32(vector)}

    def _add_vectors(self, keys: list[str]) -> Iterator[tuple[str, bytes]]:
        """Compute and store the vectors for `keys`, and yield each distinct key with its vector's bytes."""
        if not (missing := list(dict.fromkeys(keys))):
            return
        vectors = (vector.astype(np.float16).tobytes() for vector in self._compute(missing))
        rows = track_progress(zip(missing, vectors, strict=True), "Encoding crops", len(missing), "crop")
        for chunk in iter_timed_chunks(rows):
            checksums = [(key, zlib.crc32(vector)) for key, vector in chunk]
            with self._delete_on_corruption(), self._database.transaction():
                self._database.execute_many("INSERT OR REPLACE INTO features VALUES (?, ?)", chunk)
                self._database.execute_many("INSERT OR REPLACE INTO checksums VALUES (?, ?)", checksums)
            self.computed_count += len(chunk)
            yield from chunk

    @contextmanager
    def _delete_on_corruption(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message quotes the corrupt schema.
            code = getattr(error, "sqlite_errorcode", None)
            if (
                isinstance(error, sqlite3.Error)
                and not is_corruption_error(error)
                and code not in _OTHER_CORRUPTION_CODES
            ):
                raise
            print(f"{self._database.path} is damaged. Rebuilding this feature cache.", file=sys.stderr)
            self._database.delete()


def _find_missing_keys(keys: Sequence[str], stored: Container[str]) -> list[str]:
    return [key for key in keys if key not in stored]


def get_cached_features(lake: Lake, name: str, keys: Sequence[str], compute: ComputeFunction) -> tuple[np.ndarray, int]:
    """Return a matrix with one row per key from the cache `name`, and the number of rows that `compute` added."""
    cache, matrix = FeatureCache(lake, name, compute), np.empty((0, 0), np.float16)
    for page_index, (_, rows) in enumerate(cache.iter_pages(keys)):
        if not page_index:
            matrix = np.empty((len(keys), rows.shape[1]), np.float16)
        matrix[page_index * PAGE_SIZE : (page_index + 1) * PAGE_SIZE] = rows
    return matrix, cache.computed_count
