"""The model registry: saves and loads a lake's models, and tracks which one is serving.

A trained model is the directory `durable/models/ID`. Its card is written last, so a directory with a card is complete.
The serving model of each configured encoder is a record in the durable store.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.cards import Backbone, ModelCard
from vsfg_pipeline.utils.atomic import replace_atomically, write_text
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion
from vsfg_pipeline.utils.hashing import compute_file_digest

if TYPE_CHECKING:
    import numpy as np

    from vsfg_pipeline.models.encoder import Encoder
    from vsfg_pipeline.models.model import BackboneRunner, EmbeddingModel

PROMOTION_RECORD = "promotion"
"""Record kind: the ids of the promoted models, oldest first, by encoder key. The last one is serving."""
PROMOTION_DECISION_RECORD = "verdict"
"""Record kind: whether a trained model was promoted and why, by model id."""
CARD_FILENAME = "card.json"
HEAD_FILENAME = "head.safetensors"
TUNED_WEIGHTS_FILENAME = "backbone.safetensors"
PICTURES_FILENAME = "trained_on.json"


def get_pretrained_card(lake: Lake) -> ModelCard:
    """Return the card of the configured encoder with its pretrained weights and no head."""
    encoder, checkpoint = lake.settings.encoder, _get_checkpoint_path(lake)
    version = _compute_checkpoint_digest(checkpoint, checkpoint.stat().st_mtime_ns) if checkpoint else None
    return ModelCard.from_backbone(Backbone(**encoder.model_dump(exclude={"weights"}), checkpoint=version))


def get_serving_model(lake: Lake) -> ModelCard:
    """Return the last promoted model of the configured encoder, or the pretrained card if there is none."""
    base = get_pretrained_card(lake)
    promoted_ids = lake.store.get_record(PROMOTION_RECORD, base.base)
    return get_card(lake, promoted_ids[-1]) if promoted_ids else base


def get_card(lake: Lake, model_id: str) -> ModelCard:
    """Return the card of the stored model or configured pretrained encoder whose id is `model_id`."""
    base = get_pretrained_card(lake)
    if model_id == base.id:
        return base
    stored = _list_stored_ids(lake)
    if model_id not in stored:
        if any(model_id in ids for ids in lake.store.get_records(PROMOTION_RECORD).values()):
            raise _build_corruption_error(lake.layout.models / model_id / CARD_FILENAME)
        raise VsfgError(
            f"There is no model '{model_id}' in {lake.layout.models}. {format_suggestion(model_id, [base.id, *stored])}"
        )
    path = lake.layout.models / model_id / CARD_FILENAME
    try:
        return ModelCard.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise _build_corruption_error(path) from error


def list_cards(lake: Lake) -> list[ModelCard]:
    """Return the pretrained card, followed by the cards of all stored models, oldest first."""
    stored = sorted(
        (get_card(lake, model_id) for model_id in _list_stored_ids(lake)), key=lambda card: card.created or ""
    )
    return [get_pretrained_card(lake), *stored]


def is_stored(lake: Lake, model_id: str) -> bool:
    return model_id in _list_stored_ids(lake)


def load_model(lake: Lake, model: ModelCard) -> EmbeddingModel:
    """Load `model` lazily: head and backbone are read on first use, and the backbone is cached in the process."""
    return create_model_loader(lake, model)()


def create_model_loader(lake: Lake, model: ModelCard) -> Callable[[], EmbeddingModel]:
    """Return a picklable equivalent of `load_model` for cluster workers. It reads files and opens no database."""
    from vsfg_pipeline.models.int8_check import get_approved_ranges

    checkpoint = None
    if model.backbone.checkpoint:
        if get_pretrained_card(lake).backbone.checkpoint != model.backbone.checkpoint:
            raise VsfgError(f"Model {model.id} needs the checkpoint it was built on. Set encoder.weights to that file.")
        checkpoint = _get_checkpoint_path(lake)
    int8_ranges = get_approved_ranges(lake, model.backbone)
    return partial(
        _load_from_directory, model, lake.layout.models / model.id, checkpoint, lake.settings.runtime, int8_ranges
    )


def _load_from_directory(
    model: ModelCard,
    model_directory: Path,
    checkpoint: Path | None,
    runtime: RuntimeSettings,
    int8_ranges: bytes | None,
) -> EmbeddingModel:
    from vsfg_pipeline.models.model import EmbeddingModel

    tuned = model_directory / TUNED_WEIGHTS_FILENAME if model.backbone.tuned else None
    network = _get_backbone_runner(model.backbone, checkpoint, tuned, runtime)
    return EmbeddingModel(
        model,
        network,
        dict if model.kind == "pretrained" else partial(_read_head, model_directory / HEAD_FILENAME),
        int8_ranges,
    )


def save_model(lake: Lake, model: ModelCard, head: dict[str, np.ndarray], pictures: Collection[str]) -> None:
    """Write the head, training picture ids and card of `model`. Any tuned weights must be written beforehand."""
    from safetensors.numpy import save

    model_directory = lake.layout.models / model.id
    with replace_atomically(model_directory / HEAD_FILENAME) as temporary_path:
        temporary_path.write_bytes(save({name: array.astype("float32", order="C") for name, array in head.items()}))
    write_text(model_directory / PICTURES_FILENAME, json.dumps(sorted(pictures)))
    write_text(model_directory / CARD_FILENAME, model.model_dump_json(indent=1))


def load_training_picture_ids(lake: Lake, model: ModelCard) -> set[str]:
    """Return the ids of the pictures that `model` was trained on, which evaluation must exclude."""
    if model.kind == "pretrained":
        return set()
    path = lake.layout.models / model.id / PICTURES_FILENAME
    try:
        return set(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise _build_corruption_error(path) from error


def promote_model(lake: Lake, model: ModelCard) -> None:
    base = get_pretrained_card(lake)
    if model.base != base.base:
        raise VsfgError(
            f"Model {model.id} was trained from other encoder settings than those in {lake.layout.config}. "
            f"To promote it, set `encoder` to {model.config['encoder']}."
        )
    if model.kind != "pretrained":
        _read_head(lake.layout.models / model.id / HEAD_FILENAME)
    with lake.store.transaction():
        promoted_ids = lake.store.get_record(PROMOTION_RECORD, base.base) or []
        if model.id != (promoted_ids or [base.id])[-1]:
            lake.store.put_records(PROMOTION_RECORD, {base.base: [*promoted_ids, model.id]})


def has_served(lake: Lake, model: ModelCard) -> bool:
    return any(model.id in record.value for record in lake.store.list_history(PROMOTION_RECORD))


def roll_back_promotion(lake: Lake) -> ModelCard:
    """Undo the latest active promotion, and return the card of the model that is then serving."""
    key = get_pretrained_card(lake).base
    with lake.store.transaction():
        promoted_ids = lake.store.get_record(PROMOTION_RECORD, key)
        if not promoted_ids:
            raise VsfgError("The pretrained encoder is serving, so there is nothing to roll back. See `vsfg models`.")
        lake.store.put_records(PROMOTION_RECORD, {key: promoted_ids[:-1]})
    return get_serving_model(lake)


@lru_cache(maxsize=3)
def _get_backbone_runner(
    backbone: Backbone, checkpoint: Path | None, tuned: Path | None, runtime: RuntimeSettings
) -> BackboneRunner:
    from vsfg_pipeline.models.model import BackboneRunner

    return BackboneRunner(backbone, partial(_build_verified_encoder, backbone, checkpoint, tuned), runtime)


def _read_head(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise _build_corruption_error(path) from error


def _build_verified_encoder(backbone: Backbone, checkpoint: Path | None, tuned: Path | None) -> Encoder:
    from vsfg_pipeline.models.encoder import build_encoder

    if tuned and not (tuned.is_file() and compute_file_digest(tuned) == backbone.tuned):
        raise _build_corruption_error(tuned)
    return build_encoder(backbone, checkpoint, tuned)


def _list_stored_ids(lake: Lake) -> list[str]:
    return [path.parent.name for path in lake.layout.models.glob(f"*/{CARD_FILENAME}")]


def _get_checkpoint_path(lake: Lake) -> Path | None:
    weights = lake.settings.encoder.weights
    if weights and not (lake.layout.root / weights).is_file():
        raise VsfgError(f"encoder.weights is {weights}, which is not a file. Correct it in {lake.layout.config}.")
    return lake.layout.root / weights if weights else None


@lru_cache
def _compute_checkpoint_digest(path: Path, mtime_ns: int) -> str:
    """Return the digest of `path`. `mtime_ns` only invalidates the cached result."""
    return compute_file_digest(path)


def _build_corruption_error(path: Path) -> VsfgError:
    return VsfgError(
        f"{path} is missing or damaged. Restore it from a backup, or discard the model: "
        "run `vsfg models rollback` if it is serving, then move its directory elsewhere."
    )
