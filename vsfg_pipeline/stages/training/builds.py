"""Build functions of the training assets. Heavy imports are local, so that a skipped build does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import BUILD_REQUEST_RECORD
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.stages.training.assets import get_serving_version
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_digest

if TYPE_CHECKING:
    from vsfg_pipeline.stages.training.trainer import Trainer

WEIGHTS_FILENAME = "weights.safetensors"
NO_TRAINING_SET_REASON = "There is no training set."


def build_stage1(context: BuildContext) -> None:
    if _skip_without_training_set(context):
        return
    from safetensors.torch import save

    trainer = _create_trainer(context)
    curve = trainer.train_stage("stage1")
    with context.create_file(WEIGHTS_FILENAME) as path:
        path.write_bytes(save(trainer.module.export_weights()))
    context.facts = {"run": trainer.key, "curve": curve}
    _report_stage(context, trainer, "stage1", curve)
    if trainer.settings.augment.gentle_folders and not trainer.samples.gentle.any():
        context.notes.append("training.augment.gentle_folders matches no directory or batch of the training crops.")


def build_stage2(context: BuildContext) -> None:
    if _skip_without_training_set(context):
        return
    from safetensors.torch import load

    from vsfg_pipeline.stages.training.model_export import store_model

    trainer, stage1_manifest = _create_trainer(context), context.upstream.get_manifest("stage1_model")
    if stage1_manifest.facts.get("run") != trainer.key:
        raise VsfgError("stage1_model was built from different crops or settings. Rebuild it with `vsfg run --train`.")
    trainer.module.load_state_dict(
        load(stage1_manifest.get_path(context.lake.layout, WEIGHTS_FILENAME).read_bytes()), strict=False
    )
    curve = trainer.train_stage("stage2")
    card = store_model(trainer, {"stage1": stage1_manifest.facts["curve"], "stage2": curve})
    _report_stage(context, trainer, "stage2", curve)
    if "stage2" not in trainer.steps:
        context.preview = "Stage 2 was skipped because no labels define pairs. The model has the stage 1 weights."
    _report_model(context, card)


def build_student(context: BuildContext) -> None:
    if not context.settings.training.distil.enabled:
        context.skipped = "training.distil.enabled is off."
    if context.skipped or _skip_without_training_set(context):
        return
    from vsfg_pipeline.stages.training.distillation import DISTILLATION_STAGE, Distiller
    from vsfg_pipeline.stages.training.model_export import store_model

    teacher = _get_upstream_card(context, "stage2_model")
    trainer = Distiller(
        context.lake, _read_examples(context), context.upstream.get_manifest("training_set").version, teacher
    )
    curve = trainer.train_stage(DISTILLATION_STAGE)
    card = store_model(trainer, {DISTILLATION_STAGE: curve}, teacher)
    _report_stage(context, trainer, DISTILLATION_STAGE, curve)
    _report_model(context, card)
    context.notes.append(f"The student model is ready. To promote it: vsfg models promote {card.id}")


def build_evaluation(context: BuildContext) -> None:
    if _skip_without_training_set(context):
        return
    from vsfg_pipeline.stages.training.evaluation import Evaluator, estimate_mean
    from vsfg_pipeline.stages.training.instance_retrieval import SAME_ITEM, evaluate_instance_retrieval
    from vsfg_pipeline.stages.training.report import write_report

    examples, card = _read_examples(context), _get_upstream_card(context, "stage2_model")
    evaluator = Evaluator.from_examples(context.lake, examples, card)
    results = (
        {"validation": evaluator.evaluate_validation(), "field": evaluator.evaluate_field()}
        if evaluator.members
        else {}
    )
    scores = [{"queries": name, **row} for name, result in results.items() for row in result.iter_strata()]
    if SAME_ITEM in card.scores:
        view_scores = evaluate_instance_retrieval(
            context.lake, examples, card, evaluator.head, registry.load_training_picture_ids(context.lake, card)
        )
        scores.append({"queries": "views", "stratum": "all", "measure": SAME_ITEM, **estimate_mean(*view_scores)})
    context.write_table("scores", scores)
    context.facts = {"model": evaluator.card.id}
    context.counts = {f"{name} queries": len(result.rows) for name, result in results.items()}
    context.counts |= {
        f"{name} {measure}": value
        for name, result in results.items()
        for measure, value in result.compute_means().items()
    }
    context.counts["report"] = str(write_report(evaluator, results, evaluator.card.id))


def build_promotion(context: BuildContext) -> None:
    if not context.upstream.get_manifest("training_set").skipped:
        _assess_candidate(context, _get_upstream_card(context, "evaluation"))
    context.inputs |= get_serving_version(context.lake)
    serving = registry.get_serving_model(context.lake)
    _report_model(context, serving)
    context.preview = f"`{serving.id}` is the serving model."


def _assess_candidate(context: BuildContext, candidate: ModelCard) -> None:
    """Compare `candidate` with the serving model, store the decision and promote the candidate if it wins.

    A model that has already served is never promoted automatically again, so a rollback persists.
    """
    lake, serving = context.lake, registry.get_serving_model(context.lake)
    rules_digest = compute_digest(context.settings.promotion.model_dump())
    record = lake.store.get_record(registry.PROMOTION_DECISION_RECORD, candidate.id) or {}
    has_served = registry.has_served(lake, candidate)
    if not has_served and record.get("rules") != rules_digest:
        from vsfg_pipeline.stages.training.promotion import compare_models

        decision = compare_models(lake, _read_examples(context), candidate, serving)
        record = decision._asdict() | {"against": serving.id, "rules": rules_digest}
    record |= {"base": candidate.base, "requested": lake.store.get_record(BUILD_REQUEST_RECORD, "training_set")}
    with lake.store.transaction():
        lake.store.put_records(registry.PROMOTION_DECISION_RECORD, {candidate.id: record})
        if not has_served and record["promoted"]:
            registry.promote_model(lake, candidate)
    if not has_served:
        outcome = "replaced" if record["promoted"] else "did not replace"
        context.notes.append(f"{candidate.id} {outcome} {record['against']}: {record['reason']}")


def _skip_without_training_set(context: BuildContext) -> bool:
    """Mark the build as skipped if `training_set` was skipped. Return whether the build is skipped."""
    if context.upstream.get_manifest("training_set").skipped:
        context.skipped = NO_TRAINING_SET_REASON
    return context.skipped is not None


def _read_examples(context: BuildContext) -> pa.Table:
    return context.upstream.read_table("training_set.examples")


def _get_upstream_card(context: BuildContext, asset: str) -> ModelCard:
    if (manifest := context.upstream.get_manifest(asset)).skipped:
        raise VsfgError(f"{asset} was skipped because there was no training set. Materialize it, or use `vsfg run`.")
    return registry.get_card(context.lake, manifest.facts["model"])


def _create_trainer(context: BuildContext) -> Trainer:
    from vsfg_pipeline.stages.training.trainer import Trainer

    version = context.upstream.get_manifest("training_set").version
    return Trainer(
        context.lake,
        _read_examples(context),
        version,
        context.settings.training,
        registry.get_pretrained_card(context.lake),
    )


def _report_stage(context: BuildContext, trainer: Trainer, stage: str, curve: list[tuple[int, float]]) -> None:
    context.counts = {
        "tuned": trainer.settings.tune,
        "crops": len(trainer.samples),
        "steps": trainer.steps.get(stage, 0),
    }
    rows = [f"| {step} | {loss} |" for step, loss in curve[:: max(len(curve) // 10, 1)]]
    context.preview = "\n".join(["| Step | Loss |", "|---|---|", *rows])


def _report_model(context: BuildContext, card: ModelCard) -> None:
    context.facts = {"model": card.id}
    context.counts |= {"model": card.id, "species": len(card.species), **card.scores}
