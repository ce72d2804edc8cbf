"""Paging and garbage collection in the `features` and `embeddings` assets."""

import numpy as np

from testkit.workspace import build_asset
from tests.stages.ingest.support import Card, generate_image, write_file
from vsfg_pipeline.lake import manifests
from vsfg_pipeline.models import feature_cache
from vsfg_pipeline.planner.scheduling import collect_garbage
from vsfg_pipeline.stages.embedding import features


def test_page_size_does_not_change_rows(tmp_path, monkeypatch):
    def build_vectors(name):
        card = Card(tmp_path / name)
        for seed in range(5):
            write_file(card.directory / f"{seed}.jpg", generate_image(seed))
        build_asset(card.lake, "embeddings")
        snapshot = card.create_resolver().create_snapshot(["features", "embeddings"], "card")
        return [snapshot.read_table(f"{asset}.vectors").to_pylist() for asset in ("features", "embeddings")]

    single_page = build_vectors("at once")
    monkeypatch.setattr(feature_cache, "PAGE_SIZE", 2)
    monkeypatch.setattr(features, "PAGE_SIZE", 2)
    assert build_vectors("paged") == single_page and len(single_page[1]) == 5


def test_garbage_collection_during_encoding_does_not_delete_output(tmp_path, monkeypatch):
    def collect_garbage_and_encode(lake, card, cluster, crop_ids):
        collect_garbage(lake)
        return np.ones((len(crop_ids), 96), np.float16)

    card = Card(tmp_path)
    write_file(card.directory / "bird.jpg", generate_image(0))
    monkeypatch.setattr(manifests, "GRACE_SECONDS", -1)
    monkeypatch.setattr(features, "_encode_crops", collect_garbage_and_encode)
    build_asset(card.lake, "features")
    assert card.create_resolver().get_manifest("features", "card").counts["encoded"] == 1
