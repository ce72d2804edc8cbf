"""Decides whether a trained model replaces the serving model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from vsfg_pipeline.config.training import PromotionSettings, TrainingSettings
from vsfg_pipeline.lake.build_spec import BUILD_REQUEST_RECORD
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.stages.training.instance_retrieval import evaluate_instance_retrieval


class PromotionDecision(NamedTuple):
    promoted: bool
    reason: str


class MetricChange(NamedTuple):
    """The candidate's mean gain over the serving model on one measure, overall and for rare species."""

    measure: str
    groups: int
    gain: float
    rare_gain: float

    @classmethod
    def from_gains(cls, measure: str, gains: np.ndarray, groups: np.ndarray, rare: np.ndarray) -> "MetricChange":
        """Average the per-query `gains` with weight 1 / group size, so that each group counts once."""
        _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        weights = 1 / sizes[group_indices]
        means = (np.average(gains[mask], weights=weights[mask]) if mask.any() else 0 for mask in (weights > 0, rare))
        return cls(measure, len(sizes), *map(float, means))

    def __str__(self) -> str:
        return f"{self.measure} changes by {100 * self.gain:+.1f} points on {self.groups} validation groups"


def compare_models(lake: Lake, examples: pa.Table, candidate: ModelCard, serving: ModelCard) -> PromotionDecision:
    """Evaluate both models on the same validation queries, from groups that neither trained on, and decide."""
    if equivalent_id := _find_rolled_back_equivalent(lake, candidate):
        return PromotionDecision(
            False, f"The model repeats {equivalent_id}, which was rolled back. To serve it, use `vsfg models promote`."
        )
    trained_ids = registry.load_training_picture_ids(lake, candidate) | registry.load_training_picture_ids(
        lake, serving
    )
    evaluators = [Evaluator.from_examples(lake, examples, card, trained_ids) for card in (candidate, serving)]
    changes = []
    if lake.settings.training.is_instance_retrieval:
        new_views, old_views = (
            evaluate_instance_retrieval(lake, examples, evaluator.card, evaluator.head, trained_ids)
            for evaluator in evaluators
        )
        is_rare = np.zeros(len(new_views.groups), bool)
        changes.append(
            MetricChange.from_gains(
                "Finding the same item", new_views.values - old_views.values, new_views.groups, is_rare
            )
        )
    if evaluators[0].members:
        new, old = (evaluator.evaluate_validation() for evaluator in evaluators)
        in_gallery = new.rarity != "absent"
        gains = (new.measures["map_at_r"] - old.measures["map_at_r"])[in_gallery]
        changes.append(
            MetricChange.from_gains("MAP@R", gains, new.queries.groups[in_gallery], new.rarity[in_gallery] == "rare")
        )
    return decide_promotion(changes, lake.settings.promotion)


def _find_rolled_back_equivalent(lake: Lake, candidate: ModelCard) -> str | None:
    """Return the id of a rolled-back model with the settings and training pictures of `candidate`, if there is one.

    An upgrade can retrain without a request, which gives an equivalent model a new id.
    """

    def get_recipe(card: ModelCard) -> object:
        settings = card.base, card.config["crops"], TrainingSettings(**card.config["training"])
        return settings, registry.load_training_picture_ids(lake, card)

    requested_at = lake.store.get_record(BUILD_REQUEST_RECORD, "training_set")
    promoted_ids = lake.store.get_record(registry.PROMOTION_RECORD, candidate.base)
    for model_id, record in lake.store.get_records(registry.PROMOTION_DECISION_RECORD).items():
        if (
            record["requested"] == requested_at
            and model_id not in (candidate.id, *(promoted_ids or ()))
            and registry.is_stored(lake, model_id)
        ):
            old_card = registry.get_card(lake, model_id)
            if registry.has_served(lake, old_card) and get_recipe(old_card) == get_recipe(candidate):
                return model_id
    return None


def decide_promotion(changes: Sequence[MetricChange], rules: PromotionSettings) -> PromotionDecision:
    """Promote if a measure gains at least `rules.margin` and none loses more than `rules.rare_tolerance`.

    Measures with fewer than `rules.min_groups` groups are ignored.
    """
    eligible = [change for change in changes if change.groups >= rules.min_groups]
    if not eligible:
        max_groups = max((change.groups for change in changes), default=0)
        return PromotionDecision(
            False, f"{max_groups} validation groups are too few to compare; promotion.min_groups is {rules.min_groups}."
        )
    summary = ". ".join(map(str, eligible))
    if max(change.gain for change in eligible) < rules.margin:
        return PromotionDecision(False, f"{summary}; promotion.margin requires {100 * rules.margin:+.1f}.")
    if -min(change.gain for change in eligible) > rules.rare_tolerance:
        return PromotionDecision(False, f"{summary}. The decrease exceeds promotion.rare_tolerance.")
    if (rare_loss := -min(change.rare_gain for change in eligible)) > rules.rare_tolerance:
        return PromotionDecision(
            False, f"{summary}, but rare classes lose {100 * rare_loss:.1f}, exceeding promotion.rare_tolerance."
        )
    if not rules.automatic:
        return PromotionDecision(False, f"{summary}, but promotion.automatic is off.")
    return PromotionDecision(True, f"{summary}.")
