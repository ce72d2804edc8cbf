"""Model cards: a model's identity, provenance and scores. This module does not import torch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from vsfg_pipeline.config.models import Background, Pooling
from vsfg_pipeline.utils.hashing import compute_digest

PREPROCESSING_VERSION = 1
"""Increment it when `apply_letterbox` or `Encoder.forward` produces different features."""


class Backbone(BaseModel):
    """The feature extractor of a model. Models whose backbones have the same `key` share cached features."""

    model_config = ConfigDict(frozen=True)

    name: str
    image_size: int
    checkpoint: str | None = None
    """Digest of the local checkpoint that replaces the hub weights."""
    tuned: str | None = None
    """Digest of the fine-tuned weights file in the model's directory."""
    pooling: Pooling = "own"
    background: Background = "keep"

    @property
    def key(self) -> str:
        """The cache key. Options at their defaults are omitted, so adding an option keeps existing keys valid."""
        options = self.model_dump(exclude={"name", "image_size", "checkpoint", "tuned"}, exclude_defaults=True)
        return compute_digest(
            PREPROCESSING_VERSION, self.name, self.image_size, self.checkpoint, self.tuned, *options.items()
        )


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    kind: Literal["pretrained", "trained", "student"]
    backbone: Backbone
    base: str
    """Key of the configured encoder that the model derives from. The model serves only while that is configured."""
    licence: str | None = None
    """License of the pretrained weights, as reported by timm."""
    created: str | None = None
    teacher: str | None = None
    data_version: str | None = None
    species: list[str] = []
    parts: list[str] = []
    """Names of the body parts that the model can locate."""
    config: dict[str, Any] = {}
    steps: dict[str, int] = {}
    """Number of training steps that the time budget allowed, by stage."""
    scores: dict[str, float] = {}
    """Metrics on the validation split of `data_version`."""
    curves: dict[str, list[tuple[int, float]]] = {}
    """(step, loss) pairs, by stage."""

    @property
    def has_head(self) -> bool:
        """False when the embedding is the L2-normalized backbone feature."""
        return self.kind != "pretrained"

    def dump_for_loading(self) -> dict[str, Any]:
        """Return the fields that `load_model` needs, for a manifest that must outlive the encoder settings."""
        return self.model_dump(include={"id", "kind", "backbone", "base", "parts"})

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> "ModelCard":
        return cls(id=f"pretrained-{backbone.key[:12]}", kind="pretrained", backbone=backbone, base=backbone.key)
