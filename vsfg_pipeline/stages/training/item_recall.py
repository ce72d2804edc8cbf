"""Scores real query photos on whether search retrieves the individual or item that they are labelled with."""

from typing import Any

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.stages.embedding.features import get_features
from vsfg_pipeline.stages.training.evaluation import embed_in_chunks, estimate_mean
from vsfg_pipeline.stages.training.metrics import RECALL_AT, LabelledVectors, compute_retrieval_metrics

MAX_SEARCHED_CROPS = 50_000  # Crops of the queries' items take priority.

_CROPS_SQL = """
WITH kept AS (
    SELECT crop_id, picture_id, held_out, searched, lower(individual) AS item
    FROM crops LEFT JOIN labels.crops USING (crop_id) WHERE status = 'kept'
), queries AS (
    FROM kept WHERE held_out AND item IS NOT NULL
)
FROM queries
UNION ALL (
    FROM kept WHERE searched AND NOT held_out AND EXISTS (FROM queries)
    ORDER BY coalesce(item IN (SELECT item FROM queries), false) DESC, crop_id LIMIT ?
)
"""


def score_items(lake: Lake, snapshot: Snapshot, card: ModelCard) -> dict[str, Any] | None:
    """Return item-level Recall@K of the query batches, or None without labelled queries or searched crops.

    Recall@K = queries with a crop of their item among the K nearest crops / queries.
    """
    crops = snapshot.query(_CROPS_SQL, [MAX_SEARCHED_CROPS])
    is_query = crops["held_out"].to_numpy()
    if is_query.all():
        return None
    vectors = embed_in_chunks(
        registry.load_model(lake, card).head, get_features(lake, card, crops["crop_id"].to_pylist())[0]
    )
    labels = [_to_string_array(crops[column]) for column in ("item", "picture_id")]
    queries, searched = (
        LabelledVectors(*(array[rows] for array in (vectors, *labels))) for rows in (is_query, ~is_query)
    )
    scores = compute_retrieval_metrics(queries, searched)
    return {
        "queries": len(queries.vectors),
        "searched": len(searched.vectors),
        "absent": int((~np.isin(queries.species, searched.species)).sum()),
        "recall": {k: estimate_mean(scores[f"recall_at_{k}"], queries.species) for k in RECALL_AT},
    }


def _to_string_array(column: pa.ChunkedArray) -> np.ndarray:
    return np.array(column.fill_null("").to_pylist(), str)
