"""Evaluates a model's queries against the lake's labelled crops, overall and by stratum."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.head import EmbeddingHead
from vsfg_pipeline.models.species_ranking import SpeciesRanking, rank_species
from vsfg_pipeline.models.species_scoring import fit_gallery, sample_round_robin
from vsfg_pipeline.stages.embedding.features import create_unknown_check, get_features
from vsfg_pipeline.stages.training.metrics import (
    LabelledVectors,
    compute_auroc,
    compute_confidence_interval,
    compute_retrieval_metrics,
)

EMBEDDING_CHUNK_SIZE = 4096
MAX_QUERIES = 20_000
RARITY_MIN_GROUPS = {"absent": 0, "rare": 1, "middling": 10, "common": 50}
"""For each rarity, the minimum number of other gallery groups that have the query's species."""


@dataclass(frozen=True)
class EvaluationResults:
    """Evaluation outputs, with one row for each query."""

    rows: pa.Table
    """Has at least the columns species, group_id, station and infrared."""
    queries: LabelledVectors
    has_crop: np.ndarray
    """False for a query without a crop, which scores 0 on every measure."""
    rarity: np.ndarray
    ranking: SpeciesRanking
    measures: dict[str, np.ndarray]
    """By name: the retrieval metrics, `first_candidate` = [label is ranked first] and `three_candidates` = [label is
    ranked in the first three].
    """

    def compute_means(self) -> dict[str, float]:
        return {name: round(float(values.mean()), 4) for name, values in self.measures.items() if len(values)}

    def iter_strata(self) -> Iterator[dict[str, Any]]:
        """Yield each measure's mean and confidence interval, for all queries and for each non-empty stratum."""
        stations, infrared = (np.array(self.rows[name].to_pylist(), object) for name in ("station", "infrared"))
        masks = {"all": np.ones(len(self.rows), bool)}
        masks |= {f"{name} species": self.rarity == name for name in reversed(RARITY_MIN_GROUPS)}
        masks |= {"day": np.equal(infrared, False), "infrared": np.equal(infrared, True)}
        masks |= {f"station {name}": stations == name for name in sorted(set(stations) - {None})}
        for stratum, mask in masks.items():
            for measure, values in self.measures.items() if mask.any() else ():
                yield {"stratum": stratum, "measure": measure, **estimate_mean(values[mask], self.queries.groups[mask])}

    def summarize(self) -> dict[str, Any]:
        """Return the JSON summary of `vsfg evaluate`.

        `accepted` = accepted queries / queries. `accepted_precision` = correct accepted queries / accepted queries.
        `unknown_auroc` is the AUROC of familiarity, with the species that are in the gallery as positives.
        """
        accepted, absent = self.ranking.accepted & self.has_crop, self.rarity == "absent"
        is_correct = self.measures["first_candidate"]
        return {
            "queries": len(self.rows),
            "groups": len(set(self.queries.groups)),
            "without_crop": int((~self.has_crop).sum()),
            **self.compute_means(),
            "accepted": round(float(accepted.mean()), 4) if len(accepted) else None,
            "accepted_precision": round(float(is_correct[accepted].mean()), 4) if accepted.any() else None,
            "unknown_auroc": compute_auroc(self.ranking.familiarity[self.has_crop], ~absent[self.has_crop]),
            "strata": list(self.iter_strata()),
        }


class Evaluator:
    """Evaluates one model on one table of examples. The gallery is every labelled example except field queries."""

    def __init__(
        self, lake: Lake, examples: pa.Table, card: ModelCard, head: EmbeddingHead, trained_picture_ids: Collection[str]
    ) -> None:
        """Groups that contain any of `trained_picture_ids` are used neither as queries nor for calibration."""
        labelled = examples["species"].is_valid().to_numpy()
        self.lake, self.examples, self.card, self.head = lake, examples.filter(labelled), card, head
        self._uses = _to_string_array(self.examples, "use")
        self.unseen = get_unseen_group_mask(examples, trained_picture_ids)[labelled]
        self.members = self.examples.filter(self._uses != "query")

    @classmethod
    def from_examples(
        cls, lake: Lake, examples: pa.Table, card: ModelCard, trained_picture_ids: Collection[str] | None = None
    ) -> "Evaluator":
        trained_picture_ids = (
            registry.load_training_picture_ids(lake, card) if trained_picture_ids is None else trained_picture_ids
        )
        return cls(lake, examples, card, registry.load_model(lake, card).head, trained_picture_ids)

    @cached_property
    def gallery(self) -> LabelledVectors:
        vectors = self._embed_crops(self.members["crop_id"].to_pylist())
        return LabelledVectors(
            vectors, _to_string_array(self.members, "species"), _to_string_array(self.members, "group_id")
        )

    def evaluate_validation(self) -> EvaluationResults:
        """Score up to `MAX_QUERIES` validation crops, sampled round-robin by species so that rare species keep all."""
        rows = np.flatnonzero((self._uses == "validation") & self.unseen)
        return self._score_examples(
            np.sort(sample_round_robin(rows, _to_string_array(self.examples, "species"), MAX_QUERIES))
        )

    def evaluate_field(self) -> EvaluationResults:
        return self._score_examples(np.flatnonzero((self._uses == "query") & self.unseen))

    def score_queries(self, rows: pa.Table, has_crop: np.ndarray, features: np.ndarray) -> EvaluationResults:
        """Score the queries `rows`. `features` has the backbone's output for each row where `has_crop` is true."""
        vectors = np.zeros((len(rows), self.gallery.vectors.shape[1]), np.float32)
        vectors[has_crop] = embed_in_chunks(self.head, features) if has_crop.any() else 0
        queries = LabelledVectors(vectors, _to_string_array(rows, "species"), _to_string_array(rows, "group_id"))
        candidates = fit_gallery(*self.gallery, is_held_out=self.unseen[self._uses != "query"])
        crop_ids = self.members["crop_id"].take(candidates.rows).to_pylist()
        check = create_unknown_check(self.lake, registry.load_model(self.lake, self.card), candidates, crop_ids)
        query_features = np.zeros((len(rows), check.feature_size), np.float16)
        query_features[has_crop] = features if has_crop.any() else 0
        ranking = rank_species(check, vectors, query_features, 3, queries.groups.tolist())
        rarity = self._classify_rarity(queries)
        is_correct = (ranking.species == queries.species[:, None]) & (rarity != "absent")[:, None]
        measures = {"first_candidate": is_correct[:, 0], "three_candidates": is_correct.any(axis=1)}
        measures |= compute_retrieval_metrics(queries, self.gallery)
        measures = {name: values.astype(float) * has_crop for name, values in measures.items()}
        return EvaluationResults(rows, queries, has_crop, rarity, ranking, measures)

    def _score_examples(self, indices: np.ndarray) -> EvaluationResults:
        rows = self.examples.take(indices)
        crop_ids = rows["crop_id"].to_pylist()
        has_crop = np.array([crop_id is not None for crop_id in crop_ids], bool)
        return self.score_queries(rows, has_crop, get_features(self.lake, self.card, list(filter(None, crop_ids)))[0])

    def _embed_crops(self, crop_ids: list[str]) -> np.ndarray:
        if not crop_ids:
            return np.empty((0, 0))
        return embed_in_chunks(self.head, get_features(self.lake, self.card, crop_ids)[0])

    def _classify_rarity(self, queries: LabelledVectors) -> np.ndarray:
        groups_by_species: dict[str, set[str]] = {name: set() for name in queries.species}
        for species, group in zip(self.gallery.species, self.gallery.groups, strict=True):
            groups_by_species.setdefault(species, set()).add(group)
        counts = [
            len(groups_by_species[name]) - (group in groups_by_species[name])
            for name, group in zip(*queries[1:], strict=True)
        ]
        return np.array(list(RARITY_MIN_GROUPS))[
            np.searchsorted(list(RARITY_MIN_GROUPS.values()), counts, side="right") - 1
        ]


def estimate_mean(values: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """Return the count and mean of `values`, and the mean's 95% confidence interval over `groups`."""
    scores = zip(
        ("value", "low", "high"), (float(values.mean()), *compute_confidence_interval(values, groups)), strict=True
    )
    return {"count": len(values)} | {name: round(value, 4) for name, value in scores}


def get_unseen_group_mask(examples: pa.Table, trained_picture_ids: Collection[str]) -> np.ndarray:
    """Return a mask of the examples whose group contains none of `trained_picture_ids`."""
    is_trained = pc.is_in(examples["picture_id"], pa.array(trained_picture_ids, pa.string()))
    return ~pc.is_in(examples["group_id"], examples["group_id"].filter(is_trained).unique()).to_numpy()


def embed_in_chunks(head: EmbeddingHead, features: np.ndarray) -> np.ndarray:
    """Apply `head` in chunks, because its intermediate arrays are several times larger than its output."""
    starts = range(0, len(features), EMBEDDING_CHUNK_SIZE)
    return np.concatenate([head.embed(features[start : start + EMBEDDING_CHUNK_SIZE]) for start in starts])


def _to_string_array(table: pa.Table, column: str) -> np.ndarray:
    return np.array(table[column].to_pylist(), str)
