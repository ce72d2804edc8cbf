"""Label-free evaluation: retrieves each held-out crop among all examples from harsh augmented views of it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.head import EmbeddingHead
from vsfg_pipeline.stages.embedding.features import get_features
from vsfg_pipeline.stages.training.augment_cache import get_view_features
from vsfg_pipeline.stages.training.evaluation import embed_in_chunks, get_unseen_group_mask
from vsfg_pipeline.stages.training.metrics import LabelledVectors, compute_retrieval_metrics
from vsfg_pipeline.stages.training.samples import TrainingSamples

SAME_ITEM = "same_item"
VIEW_COUNT = 3
MAX_QUERY_CROPS = 500


class InstanceRetrievalScores(NamedTuple):
    """The score and group id of each query view."""

    values: np.ndarray
    groups: np.ndarray


def evaluate_instance_retrieval(
    lake: Lake, examples: pa.Table, card: ModelCard, head: EmbeddingHead, trained_picture_ids: Collection[str]
) -> InstanceRetrievalScores:
    """Return MAP@R for each view, where the relevant crops are its source crop and the others of its individual.

    Without an individual, R = 1 and the score equals Recall@1. The views depend only on the crops and the settings, so
    every model gets the same queries.
    """
    members = examples.filter(pc.field("use") != "query")
    held_out = pc.equal(members["use"], "validation").to_numpy() & get_unseen_group_mask(members, trained_picture_ids)
    rows = np.flatnonzero(held_out)[:MAX_QUERY_CROPS]  # Sorted by digest, so this is a random sample.
    if not len(rows):
        return InstanceRetrievalScores(np.empty(0), np.empty(0, str))
    training = lake.settings.training
    samples = TrainingSamples.from_examples(lake, members.take(rows), training, registry.load_model(lake, card).network)
    augment = training.augment.model_copy(update={"views": VIEW_COUNT})
    views = [
        get_view_features(lake, card.backbone, samples, augment, 0, -1 - index, True) for index in range(VIEW_COUNT)
    ]
    items = np.array(pc.coalesce(pc.utf8_lower(members["individual"]), members["crop_id"]).to_pylist(), str)
    vectors = embed_in_chunks(head, get_features(lake, card, members["crop_id"].to_pylist())[0])
    rows = np.tile(rows, VIEW_COUNT)
    queries = LabelledVectors(head.embed(np.concatenate(views)), items[rows], np.zeros(len(rows)))
    scores = compute_retrieval_metrics(queries, LabelledVectors(vectors, items, np.ones(len(items))))
    return InstanceRetrievalScores(scores["map_at_r"], np.array(members["group_id"].take(rows).to_pylist(), str))
