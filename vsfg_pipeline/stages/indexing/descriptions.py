"""Builds the SigLIP vectors and the index for search by description."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import to_vector_column
from vsfg_pipeline.models import siglip
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.stages.indexing.assets import get_description_unavailable_reason
from vsfg_pipeline.stages.indexing.index_build import index_vectors


def build_description_vectors(context: BuildContext) -> None:
    context.skipped = get_description_unavailable_reason(context.lake)
    context.counts = {"crops": 0}
    if context.skipped or not context.batch.is_searched:
        context.skipped = context.skipped or "The batch is not searched."
        return
    crops = context.upstream.read_table("crops.crops", ["crop_id", "status"])
    crop_ids = crops.filter(pc.field("status") == "kept")["crop_id"].to_pylist()
    vectors, encoded_count = _get_siglip_vectors(context.lake, crop_ids)
    context.write_table(
        "vectors",
        pa.table(
            {"batch": [context.batch.name] * len(crop_ids), "crop_id": crop_ids, "vector": to_vector_column(vectors)}
        ),
    )
    context.counts = {"crops": len(crop_ids), "encoded": encoded_count}


def _get_siglip_vectors(lake: Lake, crop_ids: list[str]) -> tuple[np.ndarray, int]:
    """Return the vectors of `crop_ids` and the number of them that were not cached."""
    return get_cached_features(
        lake,
        siglip.SIGLIP_CACHE_KEY,
        crop_ids,
        lambda missing: siglip.load_siglip(lake.settings.runtime).encode_crops(iter_crop_images(lake, missing)),
    )


def load_description_vectors(lake: Lake, crop_ids: list[str]) -> np.ndarray:
    return _get_siglip_vectors(lake, crop_ids)[0]


def build_description_index(context: BuildContext) -> None:
    context.skipped = get_description_unavailable_reason(context.lake)
    manifests = [] if context.skipped else context.upstream.list_manifests("description_vectors")
    index_vectors(context, siglip.SIGLIP_CACHE_KEY, manifests, partial(load_description_vectors, context.lake))
