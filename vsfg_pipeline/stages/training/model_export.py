"""Stores trained weights in the model registry, with a model card."""

import hashlib
from collections.abc import Mapping
from typing import Literal

import numpy as np
from safetensors.torch import save

from vsfg_pipeline.lake.store import get_utc_timestamp
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.encoder import get_license
from vsfg_pipeline.models.model import PART_PROBE
from vsfg_pipeline.stages.embedding.features import get_features
from vsfg_pipeline.stages.training.embedding_module import add_gate
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.stages.training.instance_retrieval import SAME_ITEM, evaluate_instance_retrieval
from vsfg_pipeline.stages.training.loop import LossCurve
from vsfg_pipeline.stages.training.part_probe import fit_part_probe
from vsfg_pipeline.stages.training.trainer import Trainer
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.hashing import compute_digest, compute_file_digest


def store_model(trainer: Trainer, curves: Mapping[str, LossCurve], teacher: ModelCard | None = None) -> ModelCard:
    """Evaluate and store the trainer's model. The id is derived from the weights, so an equal model is stored once."""
    lake, samples = trainer.lake, trainer.samples
    kind: Literal["student", "trained"] = "student" if teacher else "trained"
    weights_digest = hashlib.sha256(save(trainer.module.export_weights())).hexdigest()
    model_id = f"{kind}-{compute_digest(trainer.key, weights_digest)[:12]}"
    if registry.is_stored(lake, model_id):
        return registry.get_card(lake, model_id)
    card = ModelCard(
        id=model_id,
        kind=kind,
        backbone=trainer.base_card.backbone.model_copy(update={"tuned": _store_tuned_weights(trainer, model_id)}),
        base=(teacher or trainer.base_card).base,
        licence=get_license(trainer.base_card.backbone),
        created=get_utc_timestamp(),
        teacher=teacher.id if teacher else None,
        data_version=trainer.data_version,
        species=samples.species_names,
        parts=samples.parts,
        config={
            "encoder": lake.settings.encoder.model_dump(mode="json"),
            "crops": lake.settings.crops.model_dump(mode="json"),
            "training": trainer.settings.model_dump(mode="json"),
        },
        steps=trainer.steps | {"views": trainer.view_count},
        curves=dict(curves),
    )
    head = trainer.module.to_head()
    if trainer.settings.head.kind == "gated" and samples.species_names:
        features = get_features(lake, card, samples.crop_ids)[0]
        head = add_gate(head, features, samples.species, trainer.settings.head.species_weight)
    arrays: dict[str, np.ndarray] = head.to_arrays()
    if samples.parts:
        arrays[PART_PROBE] = fit_part_probe(registry.load_model(lake, card).network, samples)
    picture_ids = set(samples.rows["picture_id"].to_pylist())
    evaluator = Evaluator(lake, trainer.examples, card, head, picture_ids)
    scores = evaluator.evaluate_validation().compute_means() if evaluator.members else {}
    if trainer.settings.is_instance_retrieval:
        view_scores = evaluate_instance_retrieval(lake, trainer.examples, card, head, picture_ids).values
        if len(view_scores):
            scores[SAME_ITEM] = round(float(view_scores.mean()), 4)
    card = card.model_copy(update={"scores": scores})
    registry.save_model(lake, card, arrays, picture_ids)
    return card


def _store_tuned_weights(trainer: Trainer, model_id: str) -> str | None:
    """Write the tuned backbone weights and return the file's digest, or None if the backbone is frozen."""
    weights = trainer.module.export_weights()
    tuned = {name.removeprefix("encoder."): value for name, value in weights.items() if name.startswith("encoder.")}
    if not tuned:
        return None
    directory = trainer.lake.layout.models / model_id
    with replace_atomically(directory / registry.TUNED_WEIGHTS_FILENAME) as temporary_path:
        temporary_path.write_bytes(save(tuned))
    return compute_file_digest(directory / registry.TUNED_WEIGHTS_FILENAME)
