import faiss
import numpy as np
import pytest

from testkit.synthetic_embeddings import build_and_open_index, cache_features, publish_embeddings
from testkit.workspace import create_test_lake
from tests.stages.indexing.support import track_embedding_reads
from vsfg_pipeline.config.search import IndexSettings
from vsfg_pipeline.lake.manifests import StoredFile
from vsfg_pipeline.stages.indexing import index_tuning
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex, build_exact_segment, to_float32, write_segment
from vsfg_pipeline.stages.indexing.index_tuning import create_index, get_factory_string, tune_index
from vsfg_pipeline.stages.indexing.recall_check import APPENDED_RECALL_COUNT, RECALL_COUNT, format_recall_warning


@pytest.fixture(autouse=True)
def few_probes(monkeypatch):
    """Disable the minimum scan size, which would probe every list of such small indexes."""
    monkeypatch.setattr(index_tuning, "MIN_SCANNED_BYTES", 0)


def generate_vectors(count, seed, dimensions=32, spread=0.5):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(40, dimensions))[rng.integers(40, size=count)]
    vectors += spread * rng.normal(size=vectors.shape)
    return to_float32((vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16))


def search_brute_force(vectors, query, k, allowed):
    return [id_ for id_ in np.argsort(-vectors @ query) if allowed[id_]][:k]


@pytest.mark.parametrize("seed", range(5))
def test_filtered_search_across_segments_equals_brute_force(seed):
    vectors, rng = generate_vectors(700, seed), np.random.default_rng(seed)
    index = SegmentedIndex([build_exact_segment(part) for part in np.split(vectors, np.sort(rng.integers(1, 699, 3)))])
    allowed = rng.random(700) < rng.choice([0.005, 0.5, 1])
    assert [id_ for id_, _ in index.search(vectors[0], 10, allowed)] == search_brute_force(
        vectors, vectors[0], 10, allowed
    )


@pytest.mark.parametrize("kind", ["auto", "ivf", "ivfpq"])
def test_tuned_recall_holds_for_new_queries_and_filters(kind):
    vectors, queries = np.split(generate_vectors(10_100, 0), [10_000])
    settings = IndexSettings(kind=kind, lists=200, code_bytes=4, exact_up_to=0)
    index = create_index(vectors.astype(np.float16), get_factory_string(*vectors.shape, settings))
    assert tune_index(index, vectors, IndexSettings(probes=1)) < 0.9
    assert tune_index(index, vectors, settings) >= 0.99
    assert index.segments[0].nprobe < 50
    ids = np.arange(10_000)
    for allowed in (ids >= 0, ids % 20 == 0, ids % 2000 == 0, vectors[:, 0] > 0, vectors[:, 0] > 0.3):
        exact = np.argsort(np.where(allowed, -queries @ vectors.T, 9), axis=1)[:, : min(10, allowed.sum())]
        results = [dict(index.search(query, 10, allowed)) for query in queries]
        assert all(len(hits) == exact.shape[1] and allowed[list(hits)].all() for hits in results)
        assert np.mean([id_ in hits for nearest, hits in zip(exact, results, strict=True) for id_ in nearest]) >= 0.99
        assert np.allclose(list(results[0].values()), vectors[list(results[0])] @ queries[0], atol=1e-5)
    assert index.search(queries[0], 10, ids < 0) == []
    assert len(index.search(queries[0], 3000, ids >= 0)) == 3000


def test_factory_string_depends_on_vector_count():
    assert get_factory_string(50, 384, IndexSettings(kind="ivfpq")) == "Flat"
    assert get_factory_string(20_000, 384, IndexSettings()) == "Flat"
    assert get_factory_string(286_000, 384, IndexSettings()) == "IVF512,PQ192x4fsr"
    assert get_factory_string(286_000, 384, IndexSettings(kind="ivf")) == "IVF1000,SQfp16"
    assert get_factory_string(500_000, 128, IndexSettings(kind="ivfpq")) == "IVF1000,PQ64x4fsr"


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(["auto", "flat", "ivf", "ivfpq"])))
def test_index_equals_brute_force_after_batches_are_added_changed_and_removed(tmp_path, seed, kind):
    """Batches share some crops. Every list is probed, so the results must be exact."""
    lake = create_test_lake(tmp_path / "lake", f"index.kind={kind}", "index.exact_up_to=600", "index.probes=99")
    vectors, rng = generate_vectors(3000, seed), np.random.default_rng(seed)
    cache_features(lake, vectors)
    batches, operations = {}, []
    for night, name in enumerate(["first", "a", "b", "a", "first", "c", "b", "c", "a", "first"]):
        if night in (6, 9):
            lake.batches.remove(name)
            del batches[name]
        else:
            kept = batches.get(name, np.arange(1000) if name == "first" else np.empty(0, int))
            batches[name] = np.union1d(kept[rng.random(len(kept)) < 0.95], rng.choice(3000, 60))
            publish_embeddings(lake, name, batches[name], vectors)
        manifest, index, numbers = build_and_open_index(lake)
        operations.append(manifest.counts["work"])
        live = manifest.read_table(lake.layout, "ids")["live"].to_numpy()
        assert sorted(numbers[live]) == sorted(set(np.concatenate(list(batches.values()))))
        ids = rng.permutation(np.flatnonzero(live))
        assert np.allclose(index.get_vectors(ids), vectors[numbers[ids]], atol=1e-3)
        for allowed in (live, live & (rng.random(len(live)) < 0.05)):
            query = vectors[rng.integers(3000)]
            actual = [similarity for _, similarity in index.search(query, 5, allowed)]
            expected = vectors[numbers[search_brute_force(vectors[numbers], query, 5, allowed)]] @ query
            assert np.allclose(actual, expected, atol=1e-3)
    assert operations == ["rebuild", *["append"] * 8, "append" if kind == "flat" else "rebuild"]


def test_append_reads_only_the_changed_batch(tmp_path, monkeypatch):
    lake, vectors = create_test_lake(tmp_path / "lake", "index.exact_up_to=500"), generate_vectors(1100, 0)
    publish_embeddings(lake, "old", np.arange(1000), vectors)
    before, *_ = build_and_open_index(lake)
    read_directories = track_embedding_reads(monkeypatch)
    publish_embeddings(lake, "new", np.arange(1000, 1100), vectors)
    after, index, _ = build_and_open_index(lake)
    assert (after.counts["work"], index.size, after.files["000.faiss"]) == ("append", 1100, before.files["000.faiss"])
    assert after.counts[APPENDED_RECALL_COUNT] >= 0.99
    assert read_directories == {lake.layout.get_output_directory("embeddings", "new")}


def test_recall_drift_triggers_rebuild(tmp_path):
    lake = create_test_lake(tmp_path / "lake", "index.exact_up_to=500")
    vectors = np.vstack([generate_vectors(20_000, 0, 64), generate_vectors(120, 1, 64, spread=100)])
    publish_embeddings(lake, "usual", np.arange(20_000), vectors)
    before, *_ = build_and_open_index(lake)
    publish_embeddings(lake, "strange", np.arange(20_000, 20_060), vectors)
    after, *_ = build_and_open_index(lake)
    assert "recall for new crops fell" in after.counts["rebuilt because"]
    assert after.counts["lists probed"] > before.counts["lists probed"]
    publish_embeddings(lake, "as strange", np.arange(20_060, 20_120), vectors)
    assert build_and_open_index(lake)[0].counts["work"] == "append"


def test_recall_below_target_is_reported(tmp_path):
    lake = create_test_lake(tmp_path / "lake", "index.kind=ivf", "index.probes=1")
    publish_embeddings(lake, "only", np.arange(3000), generate_vectors(3000, 0, spread=2))
    manifest, *_ = build_and_open_index(lake)
    assert manifest.counts[RECALL_COUNT] < 0.9
    assert manifest.notes == [format_recall_warning(manifest.counts, lake.settings.index)]
    assert format_recall_warning(manifest.counts, IndexSettings(recall=0.1)) is None


@pytest.mark.parametrize("kind", ["IVF8,SQfp16", "IVF8,PQ8x4np"])
def test_index_from_first_release_opens(tmp_path, kind):
    lake, vectors = create_test_lake(tmp_path / "lake"), generate_vectors(700, 0)
    segment = faiss.index_factory(32, kind, faiss.METRIC_INNER_PRODUCT)
    segment.train(vectors)
    segment.add(vectors)
    publish_embeddings(lake, "only", np.arange(1), vectors)
    files = {"000.faiss": StoredFile(path="old.faiss", size=0, checksum="")}
    manifest = build_and_open_index(lake)[0].model_copy(update={"files": files, "facts": {}})
    write_segment(segment, manifest.get_path(lake.layout, "000.faiss"))
    index = SegmentedIndex.open(lake.layout, manifest, vectors.__getitem__)
    assert index.search(vectors[5], 1, np.ones(700, bool)) == [(5, pytest.approx(1, abs=1e-3))]
    assert np.allclose(index.get_vectors(np.arange(700)), vectors, atol=1e-3)
