"""Builds the `features` and `embeddings` assets. Features are cached by backbone key and crop id."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from threadpoolctl import ThreadpoolController

from vsfg_pipeline.config.models import ClusterSettings
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.lake.tables import to_matrix, to_vector_column
from vsfg_pipeline.models import int8_check, registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.feature_cache import PAGE_SIZE, FeatureCache, get_cached_features
from vsfg_pipeline.models.model import EmbeddingModel
from vsfg_pipeline.models.runtime.cluster import map_on_cluster
from vsfg_pipeline.models.species_ranking import UnknownCheck
from vsfg_pipeline.models.species_scoring import SpeciesGallery
from vsfg_pipeline.models.unknown_probes import load_probe_features
from vsfg_pipeline.utils.errors import VsfgError

VectorPage = tuple[Sequence[str] | pa.Array, np.ndarray]
CROPS_PER_TASK = 64
_NO_CLUSTER = ClusterSettings()
_get_thread_pools = cache(ThreadpoolController)  # Discovering thread pools is slower than embedding a batch.


def get_features(lake: Lake, card: ModelCard, crop_ids: Sequence[str]) -> tuple[np.ndarray, int]:
    """Return the float16 features of `crop_ids` under the backbone of `card`, and the number that were computed.

    Missing features are computed in this process, because a search must not wait for a cluster.
    """
    return get_cached_features(lake, card.backbone.key, crop_ids, partial(_encode_crops, lake, card, _NO_CLUSTER))


def _encode_crops(lake: Lake, card: ModelCard, cluster: ClusterSettings, crop_ids: list[str]) -> Iterator[np.ndarray]:
    return map_on_cluster(
        cluster,
        partial(_extract_features, registry.create_model_loader(lake, card)),
        iter_crop_images(lake, crop_ids),
        CROPS_PER_TASK,
    )


def _extract_features(load_model: Callable[[], EmbeddingModel], crops: Iterable[bytes]) -> Iterator[np.ndarray]:
    return load_model().extract_features(crops)


def _create_feature_cache(context: BuildContext, card: ModelCard) -> FeatureCache:
    def encode_missing(crop_ids: list[str]) -> Iterator[np.ndarray]:
        if check := int8_check.run_check_if_due(context.lake, registry.load_model(context.lake, card), crop_ids):
            context.notes.append(str(check))
        return _encode_crops(context.lake, card, context.settings.cluster, crop_ids)

    return FeatureCache(context.lake, card.backbone.key, encode_missing)


def build_features(context: BuildContext) -> None:
    card = registry.get_serving_model(context.lake)
    crops = context.upstream.read_table("crops.crops", ["crop_id", "status"])
    kept_crop_ids = crops["crop_id"].filter(pc.equal(crops["status"], "kept")).to_pylist()
    feature_cache = _create_feature_cache(context, card)
    _write_vectors(context, feature_cache.iter_pages(kept_crop_ids))
    context.facts = {"backbone": card.backbone.key}
    context.counts |= {
        "encoded": feature_cache.computed_count,
        "reused": len(kept_crop_ids) - feature_cache.computed_count,
    }


def build_embeddings(context: BuildContext) -> None:
    card, features_manifest = registry.get_serving_model(context.lake), context.upstream.get_manifest("features")
    model = _load_cached_model(context.lake, card.id)
    if features_manifest.facts["backbone"] == card.backbone.key:
        pages = _iter_stored_pages(context, features_manifest)
    else:  # A backfill promoted a new backbone after it built the features.
        pages = _create_feature_cache(context, card).iter_pages(
            context.upstream.read_table("features.vectors", ["crop_id"])["crop_id"].to_pylist()
        )
    # Under CPU load, BLAS thread synchronization makes these small products many times slower.
    with _get_thread_pools().limit(limits=1, user_api="blas"):
        _write_vectors(context, ((crop_ids, model.embed(features)) for crop_ids, features in pages))
    context.facts = {"model": card.id}


@lru_cache(maxsize=1)
def _load_cached_model(lake: Lake, model_id: str) -> EmbeddingModel:
    """Load the model `model_id`. The cache makes a run read the head once instead of once per batch."""
    return registry.load_model(lake, registry.get_card(lake, model_id))


def _iter_stored_pages(context: BuildContext, features: Manifest) -> Iterator[VectorPage]:
    path = features.get_path(context.lake.layout, "vectors.parquet")
    with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
        for page in file.iter_batches(PAGE_SIZE, columns=["crop_id", "vector"], use_threads=False):
            yield page["crop_id"], to_matrix(pa.chunked_array([page["vector"]]))


def get_common_embeddings(context: BuildContext) -> tuple[str, Sequence[Manifest]]:
    """Return the serving model's id and every batch's embeddings manifest.

    Raise VsfgError while any batch is embedded with another model, so that the previous index keeps serving.
    """
    model_id, manifests = registry.get_serving_model(context.lake).id, context.upstream.list_manifests("embeddings")
    if stale_batches := [str(manifest.batch) for manifest in manifests if manifest.facts["model"] != model_id]:
        raise VsfgError(
            f"Model {model_id} cannot serve until every batch is embedded with it. {len(stale_batches)} batch(es) "
            f"remain (first: {stale_batches[0]}). Search uses the previous model until then. See `vsfg status`."
        )
    return model_id, manifests


def _write_vectors(context: BuildContext, pages: Iterator[VectorPage]) -> None:
    # Fetching the first page does all the encoding. An output file opened before that could be garbage-collected as
    # orphaned.
    first_page = list(islice(pages, 1))
    crop_count = dimension_count = 0

    def iter_tables() -> Iterator[pa.Table]:
        nonlocal crop_count, dimension_count
        for crop_ids, vectors in chain(first_page, pages):
            crop_count, dimension_count = crop_count + len(vectors), vectors.shape[1]
            columns = [pa.repeat(context.batch.name, len(vectors)), crop_ids, to_vector_column(vectors)]
            yield pa.table(columns, schema=context.spec.get_table("vectors").schema)

    context.write_table_chunks("vectors", iter_tables())
    context.counts = {"crops": crop_count, "dimensions": dimension_count}


def create_unknown_check(
    lake: Lake, model: EmbeddingModel, gallery: SpeciesGallery, crop_ids: Sequence[str]
) -> UnknownCheck:
    """Return the unknown check for `gallery`, whose rows are the crops `crop_ids`. Their features load lazily."""

    def read_features(rows: np.ndarray) -> np.ndarray:
        return get_features(lake, model.card, [crop_ids[row] for row in rows])[0]

    probe_features = load_probe_features(model.network, model.card.backbone.key)
    return UnknownCheck(gallery, probe_features, read_features if model.card.has_head else None)
