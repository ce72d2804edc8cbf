"""The indexing assets, checked through the searcher that reads them."""

import shutil

import numpy as np

from testkit.workspace import build_asset, create_test_lake, query_rows
from tests.search.support import FIRST, SECOND, run_query
from tests.stages.indexing.support import track_embedding_reads
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.search.generation import SearchGeneration
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.indexing import index_build, index_tuning
from vsfg_pipeline.stages.indexing.gallery import load_gallery


def test_ivf_index_reports_recall_and_rebuilds_after_backfill(tmp_path, monkeypatch):
    monkeypatch.setattr(index_tuning, "POINTS_PER_CENTROID", 2)
    lake, builds = create_test_lake(tmp_path, "index.exact_up_to=2"), []
    for batch, photo_count in enumerate((4, 2, 1)):
        for number in range(photo_count):
            draw_photo(tmp_path / f"card{batch}" / f"{number}.jpg", FIRST, (batch, number))
        lake.batches.add(tmp_path / f"card{batch}")
        build_asset(lake, "faiss_index")
        counts = read_manifest(lake.layout, "faiss_index").counts
        builds.append((counts["work"], counts["recall@10"], counts["lists probed"]))
    assert builds == [("rebuild", 1, 2), ("append", 1, 2), ("rebuild", 1, 3)]


def test_gallery_positions_match_member_embeddings(lake):
    members = query_rows(lake, "FROM species_gallery.members WHERE position NOT NULL ORDER BY position")
    gallery = load_gallery(lake.layout, read_manifest(lake.layout, "species_gallery"))
    assert len(members) == 7
    generation = SearchGeneration(lake)
    vectors = generation.get_vectors([generation.entries.find_row(member["crop_id"]) for member in members])
    assert np.allclose(vectors, gallery.vectors, atol=1e-3)


def test_incremental_gallery_reads_only_new_crops_and_equals_full_rebuild(lake_copy, tmp_path, monkeypatch):
    draw_photo(tmp_path / "card" / SECOND / "0.jpg", SECOND, "another")
    batch = lake_copy.batches.add(tmp_path / "card", folder_labels=True)
    for asset in ("embeddings", "splits"):
        build_asset(lake_copy, asset)
    read_directories = track_embedding_reads(monkeypatch)
    build_asset(lake_copy, "species_gallery")
    assert read_directories == {lake_copy.layout.get_output_directory("embeddings", batch.name)}
    incremental = read_manifest(lake_copy.layout, "species_gallery")
    shutil.rmtree(lake_copy.layout.get_output_directory("species_gallery"))
    build_asset(lake_copy, "species_gallery")
    assert (incremental.version, incremental.counts["labelled crops"]) == (
        read_manifest(lake_copy.layout, incremental.asset).version,
        8,
    )


def test_quantized_index_matches_exact_index(lake, lake_copy, monkeypatch):
    """The lake has too few crops to train the codes, so the training sample repeats them."""
    exact = Searcher(lake)
    monkeypatch.setattr(index_build, "get_factory_string", lambda *_: "IVF2,PQ1x4fsr")
    monkeypatch.setattr(index_tuning, "sample_indices", lambda count, size: np.arange(size) % count)
    update_config(lake_copy.layout.config, ["index.kind=ivfpq"])
    build_asset(lake_copy, "search_catalog")
    crop_id = query_rows(lake, "SELECT min(crop_id) AS first FROM crops WHERE searched")[0]["first"]
    actual, expected = (run_query(searcher, crop_id=crop_id).results for searcher in (Searcher(lake_copy), exact))
    assert [result.crop_id for result in actual] == [result.crop_id for result in expected]
    assert np.allclose([result.similarity for result in actual], [result.similarity for result in expected], atol=1e-3)


def test_lake_without_crops_returns_empty_answer(tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "empty.jpg").touch()
    lake.batches.add(tmp_path / "card")
    build_asset(lake, "search_catalog")
    searcher = Searcher(lake)
    answer = run_query(
        searcher, draw_photo(tmp_path / "a.jpg", FIRST, 0).path, filters={"sex": "f", "since": "2020-01-01"}
    )
    assert (answer.error, answer.results, answer.candidates, searcher.size) == (None, [], [], 0)
