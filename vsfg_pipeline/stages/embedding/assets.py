"""Defines the assets that turn crops into vectors. Their bodies import lazily, so the definitions load quickly."""

from collections.abc import Mapping

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import BATCH, CROP_ID, VECTOR, ColumnSpec, TableSpec
from vsfg_pipeline.models.registry import get_serving_model
from vsfg_pipeline.stages.ingest.assets import crops

# Stored as input keys in manifests, so the values must not change.
BACKBONE_INPUT = "the backbone"
SERVING_MODEL_INPUT = "the promoted model"


def _build_vector_table_spec(vector_description: str) -> TableSpec:
    columns = [BATCH, CROP_ID, ColumnSpec("vector", VECTOR, vector_description)]
    return TableSpec("vectors", "One row for each kept crop.", ("crop_id",), columns)


FEATURE_VECTORS_TABLE = _build_vector_table_spec("The backbone's output")
EMBEDDING_VECTORS_TABLE = _build_vector_table_spec("Unit length")


def _get_backbone_version(lake: Lake) -> Mapping[str, str]:
    return {BACKBONE_INPUT: get_serving_model(lake).backbone.key}


def _get_serving_model_version(lake: Lake) -> Mapping[str, str]:
    return {SERVING_MODEL_INPUT: get_serving_model(lake).id}


@lake_asset(
    phase=Phase.BATCHES,
    group="intake",
    deps=[crops],
    external_versions=_get_backbone_version,
    tables=[FEATURE_VECTORS_TABLE],
)
def features(context: BuildContext) -> None:
    """Backbone features of each kept crop: the input for head training and for embeddings."""
    from vsfg_pipeline.stages.embedding.features import build_features

    build_features(context)


@lake_asset(
    phase=Phase.BATCHES,
    group="search",
    deps=[features],
    external_versions=_get_serving_model_version,
    tables=[EMBEDDING_VECTORS_TABLE],
)
def embeddings(context: BuildContext) -> None:
    """The serving model's embedding of each kept crop."""
    from vsfg_pipeline.stages.embedding.features import build_embeddings

    build_embeddings(context)
