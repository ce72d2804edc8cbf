"""Compares the index's latency, size and recall at full scale with plain Faiss. See benchmarks/README.md.

python -m benchmarks.index [speed] [size] [--keep DIRECTORY]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.measurement import YOLO_WEIGHTS, ResultRow, run_benchmarks
from benchmarks.speed import list_cub_photos
from testkit.synthetic_embeddings import build_and_open_index, cache_features, publish_embeddings
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex, to_float32

QUERY_COUNT = 600
ISOTROPIC_NOISE = 0.25
QUERY_NOISE_SCALE = 2.4  # In units of a cluster's spread. At this scale, exact search misses many true matches.
CHUNK_SIZE = 20_000

SearchFunction = Callable[[np.ndarray], list[int]]


def load_real_embeddings(cache_directory: Path) -> np.ndarray:
    """Return the plain script's 768-dimensional vectors of the `cub-30` training photos."""
    if not (path := cache_directory / "real.npy").exists():
        from benchmarks.plain_script import PlainScript

        photos = sorted(list_cub_photos(is_training=True), key=lambda photo: photo.name)
        np.save(path, PlainScript(YOLO_WEIGHTS).build_gallery(photos).index.reconstruct_n())
    return np.load(path)


class GaussianMixture:
    """Clusters around three quarters of the real vectors, with the covariance of their offsets from their neighbors."""

    def __init__(self, real_vectors: np.ndarray) -> None:
        self.held_out, self._centers = real_vectors[::4], np.delete(real_vectors, slice(None, None, 4), axis=0)
        self._rng = np.random.default_rng(7)
        centers, dimensions = self._centers, real_vectors.shape[1]
        offsets = centers - centers[np.argsort(-centers @ centers.T, axis=1)[:, 1:11]].mean(axis=1)
        covariance = offsets.T @ offsets / len(centers) + np.eye(dimensions) * ISOTROPIC_NOISE**2 / dimensions
        self._cholesky = np.linalg.cholesky(covariance).T.astype(np.float32)

    def add_noise(self, vectors: np.ndarray, scale: float = 1) -> np.ndarray:
        return l2_normalize(vectors + scale * self._rng.standard_normal(vectors.shape, np.float32) @ self._cholesky)

    def sample_vectors(self, count: int) -> np.ndarray:
        sizes = np.diff([*range(0, count, CHUNK_SIZE), count])
        return np.concatenate(
            [self.add_noise(self._rng.choice(self._centers, size)).astype(np.float16) for size in sizes]
        )


def search_exactly(vectors: np.ndarray, queries: np.ndarray, k: int, allowed: np.ndarray) -> np.ndarray:
    chunks = (to_float32(vectors[start : start + CHUNK_SIZE]) for start in range(0, len(vectors), CHUNK_SIZE))
    distances = np.hstack([-queries @ chunk.T for chunk in chunks])
    distances[:, ~allowed] = np.inf
    return np.array([np.argpartition(row, k)[:k] for row in distances])


def measure_search(search: SearchFunction, queries: np.ndarray, round_count: int = 3) -> tuple[list[list[int]], float]:
    """Return the results, and the mean milliseconds per query in the fastest round."""
    durations = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        results = [search(query) for query in queries]
        durations.append(time.perf_counter() - start_time)
    return results, 1000 * min(durations) / len(queries)


def compute_recall(expected: np.ndarray, results: list[list[int]]) -> float:
    return float(np.mean([np.isin(expected_ids, ids) for expected_ids, ids in zip(expected, results, strict=True)]))


def create_search_function(index: SegmentedIndex, k: int, allowed: np.ndarray) -> SearchFunction:
    return lambda query: [id_ for id_, _ in index.search(query, k, allowed)]


def create_lake(directory: Path, vectors: np.ndarray) -> Lake:
    lake = init_workspace(directory / "workspace")
    for batch_index, rows in enumerate(np.array_split(np.arange(len(vectors)), 20)):
        publish_embeddings(lake, f"batch-{batch_index:02}", rows, vectors)
    return lake


def measure_speed(real_vectors: np.ndarray, directory: Path) -> Iterator[ResultRow]:
    """Query with three equal groups: samples of the mixture, held-out real vectors, and those vectors with noise."""
    mixture = GaussianMixture(real_vectors)
    vectors, group_size = mixture.sample_vectors(286_000), QUERY_COUNT // 3
    held_out = mixture.held_out[:group_size]
    queries = np.vstack([to_float32(mixture.sample_vectors(group_size)), held_out, mixture.add_noise(held_out)])
    manifest, index, _ = build_and_open_index(create_lake(directory, vectors))
    print(f"Built in {manifest.seconds:.1f} s: {manifest.counts}, shortlist {index.shortlist}")

    baseline = faiss.index_factory(vectors.shape[1], "IVF1000,Flat", faiss.METRIC_INNER_PRODUCT)
    baseline.train(to_float32(vectors[:40_000]))
    baseline.add(to_float32(vectors))
    baseline.nprobe = 64
    allow_all = np.ones(len(vectors), bool)
    expected = search_exactly(vectors, queries, 10, allow_all)
    baseline_results, baseline_ms = measure_search(
        lambda query: baseline.search(query[None], 10)[1][0].tolist(), queries
    )
    results, milliseconds = measure_search(create_search_function(index, 10, allow_all), queries)
    recall = compute_recall(expected, results)
    groups = [slice(start, start + group_size) for start in range(0, QUERY_COUNT, group_size)]
    print("Recall@10 by query group:", [round(compute_recall(expected[group], results[group]), 4) for group in groups])
    _print_filtered_results(index, vectors, queries[::4], real_vectors)
    yield ResultRow(
        "One query, 286,000 x 768",
        "4x, recall@10 0.99",
        f"`IVF1000,Flat`: {baseline_ms:.2f} ms, {compute_recall(expected, baseline_results):.3f}",
        f"{milliseconds:.2f} ms, {recall:.3f}: {baseline_ms / milliseconds:.1f}x",
        baseline_ms >= 4 * milliseconds and recall >= 0.99,
    )


def _print_filtered_results(
    index: SegmentedIndex, vectors: np.ndarray, queries: np.ndarray, real_vectors: np.ndarray
) -> None:
    """Measure random filters, and filters that exclude entire regions of the space as a species filter does."""
    uniform = np.random.default_rng(1).random(len(vectors))
    region = faiss.knn(to_float32(vectors), real_vectors[:: len(real_vectors) // 30], 1)[1][:, 0]
    filters = {f"{fraction:.1%} at random": uniform < fraction for fraction in (0.88, 0.05, 0.001)}
    filters |= {"80% of the regions": region % 5 > 0, "50% of the regions": region % 2 == 0, "one region": region == 3}
    for name, allowed in filters.items():
        results, milliseconds = measure_search(create_search_function(index, 10, allowed), queries)
        recall = compute_recall(search_exactly(vectors, queries, 10, allowed), results)
        print(f"Allowing {name}: {milliseconds:.2f} ms, {recall:.3f}")


def measure_size(real_vectors: np.ndarray, directory: Path) -> Iterator[ResultRow]:
    """Compare the index kinds. Each query is a noisy copy of one stored vector, which is its true match."""
    centered = real_vectors - real_vectors.mean(axis=0)
    mixture = GaussianMixture(l2_normalize(centered @ np.linalg.svd(centered, full_matrices=False)[2][:128].T))
    vectors = mixture.sample_vectors(500_000)
    true_matches, allow_all = np.arange(QUERY_COUNT)[:, None], np.ones(len(vectors), bool)
    queries = mixture.add_noise(to_float32(vectors[:QUERY_COUNT]), QUERY_NOISE_SCALE)
    exact_results, lake = search_exactly(vectors, queries, 5, allow_all), create_lake(directory, vectors)
    cache_features(lake, vectors)

    def report_index(name: str, manifest: Manifest, index: SegmentedIndex) -> tuple[float, float]:
        results, milliseconds = measure_search(create_search_function(index, 5, allow_all), queries, round_count=1)
        overlap, match_rate = compute_recall(exact_results, results), compute_recall(true_matches, results)
        print(
            f"{name}: {_get_megabytes(manifest):.0f} MB, built in {manifest.seconds:.0f} s, {milliseconds:.1f} ms, "
            f"overlap {overlap:.1%}, true match {match_rate:.1%}; {manifest.counts} {index.shortlist}"
        )
        return overlap, match_rate

    report_index("auto", *build_and_open_index(lake)[:2])
    update_config(lake.layout.config, ["index.kind=flat"])
    flat_megabytes = _get_megabytes(build_and_open_index(lake)[0])
    exact_match_rate = compute_recall(true_matches, exact_results.tolist())
    update_config(lake.layout.config, ["index.kind=ivfpq"])
    manifest, index, _ = build_and_open_index(lake)
    report_index("ivfpq without re-ranking", manifest, SegmentedIndex.open(lake.layout, manifest))
    (overlap, match_rate), megabytes = report_index("ivfpq", manifest, index), _get_megabytes(manifest)
    yield ResultRow(
        "`ivfpq`, 500,000 x 128",
        "a fifth of the size, 1 point of Recall@5",
        f"flat: {flat_megabytes:.0f} MB, true match {exact_match_rate:.1%}",
        f"{megabytes:.0f} MB, true match {match_rate:.1%}, overlap {overlap:.1%}",
        5 * megabytes <= flat_megabytes and overlap >= 0.99 and match_rate >= exact_match_rate - 0.01,
    )


def _get_megabytes(manifest: Manifest) -> float:
    return sum(file.size for file in manifest.files.values()) / 1e6


PARTS = {"speed": measure_speed, "size": measure_size}


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    real_vectors = load_real_embeddings(directory)
    for name, measure_part in PARTS.items():
        yield from measure_part(real_vectors, directory / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--keep", type=Path, help="A directory that caches the real embeddings, which take minutes.")
    arguments = parser.parse_args()

    def run_part(name: str, directory: Path) -> Iterator[ResultRow]:
        return PARTS[name](load_real_embeddings(arguments.keep or directory), directory)

    run_benchmarks(*(partial(run_part, name) for name in arguments.parts))


if __name__ == "__main__":
    main()
