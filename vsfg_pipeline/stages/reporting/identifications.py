"""Builds the `identifications` asset: the ranked candidate species of each crop in a batch."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.tables import to_matrix
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.species_ranking import rank_species
from vsfg_pipeline.stages.embedding.features import create_unknown_check, get_features
from vsfg_pipeline.stages.indexing.gallery import load_gallery


def build_identifications(context: BuildContext) -> None:
    manifest = context.upstream.get_manifest("species_gallery")
    gallery, model = load_gallery(context.lake.layout, manifest), manifest.facts["model"]
    crops = context.upstream.read_table("embeddings.vectors")
    context.counts = {"crops": len(crops), "identified": 0}
    if not gallery:
        context.skipped = (
            f"No crop has a label yet, so there are no {context.settings.words.species_plural} to choose from."
        )
    elif context.upstream.get_manifest("embeddings").facts["model"] != model:
        context.skipped = "The gallery of labelled crops is not yet built with this batch's model."
    elif crops:
        crop_ids = crops["crop_id"].to_numpy()
        member_ids, member_groups, gallery_crop_ids = _read_members(
            manifest.get_path(context.lake.layout, "members.parquet")
        )
        groups = pc.coalesce(
            member_groups.take(_find_sorted_indices(crop_ids.astype(bytes), member_ids)), crops["crop_id"]
        ).to_pylist()
        card, vectors = ModelCard(**manifest.facts["card"]), to_matrix(crops["vector"])
        unknown_check = create_unknown_check(
            context.lake, registry.load_model(context.lake, card), gallery, gallery_crop_ids
        )
        features = _read_features(context, card, crops["crop_id"]) if card.has_head else vectors
        ranking = rank_species(unknown_check, vectors, features, context.settings.search.candidates, groups)
        candidate_count = ranking.species.shape[1]
        columns = {
            "crop_id": crop_ids.repeat(candidate_count),
            "batch": [context.batch.name] * ranking.species.size,
            "rank": np.tile(np.arange(1, candidate_count + 1), len(crop_ids)),
            "species": ranking.species.ravel(),
            "probability": ranking.probabilities.ravel(),
            "familiarity": ranking.familiarity.repeat(candidate_count),
            "unknown": ranking.unknown.repeat(candidate_count),
            "accepted": ranking.accepted.repeat(candidate_count),
            "model": [model] * ranking.species.size,
        }
        context.write_table("candidates", pa.table(columns))
        context.counts |= {
            "identified": len(crop_ids),
            "safe to accept": int(ranking.accepted.sum()),
            "unknown": int(ranking.unknown.sum()),
        }


def _read_features(context: BuildContext, card: ModelCard, crop_ids: pa.ChunkedArray) -> np.ndarray:
    """Read the batch's `features` table, or the feature cache when the table has another backbone or other crops."""
    if context.upstream.get_manifest("features").facts["backbone"] == card.backbone.key:
        table = context.upstream.read_table("features.vectors")
        if table["crop_id"].equals(crop_ids):
            return to_matrix(table["vector"])
    return get_features(context.lake, card, crop_ids.to_pylist())[0]


@lru_cache(maxsize=1)
def _read_members(path: Path) -> tuple[np.ndarray, pa.Array, list[str]]:
    """Return the members' sorted crop ids, their groups, and the crop id of each gallery row. Cached across batches."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        members = file.read(["crop_id", "group_id", "position"])
    gallery_crop_ids = members.filter(members["position"].is_valid()).sort_by("position")["crop_id"].to_pylist()
    return members["crop_id"].to_numpy().astype(bytes), members["group_id"].combine_chunks(), gallery_crop_ids


def _find_sorted_indices(values: np.ndarray, sorted_values: np.ndarray) -> pa.Array:
    """Return the index of each of `values` in `sorted_values`, or null if it is absent."""
    start, end = (np.searchsorted(sorted_values, values, side) for side in ("left", "right"))
    return pa.array(start, mask=start == end)
