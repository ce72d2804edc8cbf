"""The feature cache: ordering, reuse and recovery from corruption."""

import sqlite3
import zlib
from contextlib import closing
from random import Random

import numpy as np
import pytest

from testkit.workspace import create_test_lake
from vsfg_pipeline.lake.database import Database
from vsfg_pipeline.models import feature_cache
from vsfg_pipeline.models.feature_cache import get_cached_features

KEYS = [f"crop {index}" for index in range(40)]


def compute_vectors(keys):
    return [np.random.default_rng(zlib.crc32(key.encode())).normal(size=96).astype(np.float16) for key in keys]


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path)


def create_cache_file(lake):
    """Fill the cache with `KEYS`, checkpoint its write-ahead log, and return its path."""
    get_cached_features(lake, "test", KEYS, compute_vectors)
    path = lake.layout.cache / "features" / "test.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path


def test_missing_keys_are_computed_in_one_call_and_returned_in_request_order(lake, monkeypatch):
    monkeypatch.setattr(feature_cache, "PAGE_SIZE", 7)
    get_cached_features(lake, "test", KEYS[::2], compute_vectors)
    compute_calls, requested_keys = [], Random(0).choices(KEYS, k=60)
    matrix, computed_count = get_cached_features(
        lake, "test", requested_keys, lambda keys: compute_calls.append(keys) or compute_vectors(keys)
    )
    np.testing.assert_array_equal(matrix, compute_vectors(requested_keys))
    assert [sorted(keys) for keys in compute_calls] == [
        sorted(set(requested_keys) - set(KEYS[::2]))
    ] and computed_count == len(compute_calls[0])


def test_only_corrupt_vector_is_recomputed(lake):
    path, vector = create_cache_file(lake), compute_vectors(KEYS)[3].tobytes()
    path.write_bytes(path.read_bytes().replace(vector, vector[::-1]))
    matrix, computed_count = get_cached_features(lake, "test", KEYS, compute_vectors)
    np.testing.assert_array_equal(matrix, compute_vectors(KEYS))
    assert computed_count == 1 and get_cached_features(lake, "test", KEYS, compute_vectors)[1] == 0


def test_random_corruption_yields_correct_vectors_and_is_repaired(lake):
    content, rng = create_cache_file(lake).read_bytes(), Random(0)
    for iteration in range(150):
        offset, length = rng.randrange(rng.choice([100, 4096, len(content)])), rng.choice([1, 1, 8, 4096])
        corrupted = content[:offset] + (rng.randbytes(length) + content[offset + length :] if iteration % 10 else b"")
        (lake.layout.cache / "features" / f"{iteration}.sqlite").write_bytes(corrupted)
        for _ in range(2):
            np.testing.assert_array_equal(
                get_cached_features(lake, str(iteration), KEYS, compute_vectors)[0], compute_vectors(KEYS)
            )
        assert get_cached_features(lake, str(iteration), KEYS, compute_vectors)[1] == 0


def test_cache_without_checksums_is_reused(lake):
    schema = "CREATE TABLE features (name TEXT PRIMARY KEY, vector BLOB NOT NULL)"
    rows = [(key, vector.tobytes()) for key, vector in zip(KEYS, compute_vectors(KEYS), strict=True)]
    Database(lake.layout.cache / "features" / "test.sqlite", schema).execute_many(
        "INSERT INTO features VALUES (?, ?)", rows
    )
    assert get_cached_features(lake, "test", KEYS, compute_vectors)[1] == 0
