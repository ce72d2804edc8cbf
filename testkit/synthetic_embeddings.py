"""Publishes arbitrary vectors as a lake's embeddings, so that the real index asset can be built from them."""

import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, publish_manifest
from vsfg_pipeline.lake.tables import to_vector_column
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.embedding.assets import embeddings
from vsfg_pipeline.stages.indexing.assets import faiss_index
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex
from vsfg_pipeline.stages.indexing.vectors import load_embeddings
from vsfg_pipeline.utils.hashing import compute_digest


def to_crop_ids(rows: Sequence[int] | np.ndarray) -> list[str]:
    return [f"{row:020}" for row in rows]


def publish_embeddings(lake: Lake, batch_name: str, rows: np.ndarray, vectors: np.ndarray) -> None:
    """Create or replace the batch `batch_name`, with `vectors[rows]` as its embeddings."""
    (directory := lake.layout.root.with_name("cards") / batch_name).mkdir(parents=True, exist_ok=True)
    batch = lake.batches.add(directory, batch_name)
    context = BuildContext(lake, embeddings, batch, StalenessResolver(lake).create_snapshot([]), {}, None)
    columns = {
        "batch": [batch_name] * len(rows),
        "crop_id": to_crop_ids(rows),
        "vector": to_vector_column(vectors[rows]),
    }
    context.write_table("vectors", pa.table(columns))
    manifest = Manifest(
        asset=embeddings.name,
        batch=batch_name,
        version=compute_digest(context.files),
        inputs={},
        files=context.files,
        facts={"model": registry.get_serving_model(lake).id},
        counts={},
        notes=[],
        skipped=None,
        preview=None,
        run_id=None,
        finished=time.time(),
        seconds=0,
    )
    publish_manifest(lake.layout, manifest)


def cache_features(lake: Lake, vectors: np.ndarray) -> None:
    """Store `vectors` in the feature cache. With the pretrained model, a crop's embedding equals its feature."""
    cache_name = registry.get_serving_model(lake).backbone.key
    get_cached_features(lake, cache_name, to_crop_ids(range(len(vectors))), lambda _: vectors)


def build_and_open_index(lake: Lake) -> tuple[Manifest, SegmentedIndex, np.ndarray]:
    """Build the index. Return its manifest, the open index, and the row in `vectors` of each index id."""
    lake = Lake(lake.layout.root)
    manifest = execute_build(lake, faiss_index, None).manifest
    model = registry.load_model(lake, registry.get_serving_model(lake))
    rows = manifest.read_table(lake.layout, "ids")["crop_id"].cast(pa.int64()).to_numpy()
    index = SegmentedIndex.open(lake.layout, manifest, lambda ids: load_embeddings(lake, model, to_crop_ids(rows[ids])))
    return manifest, index, rows
