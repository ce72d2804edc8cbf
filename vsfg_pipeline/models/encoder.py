"""Wraps any timm model as an encoder of uint8 images. It imports torch, so serving loads it only to compile."""

from math import isqrt
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from vsfg_pipeline.config.models import Pooling
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.hub import download_hub_file
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

GEM_POWER = 3.0


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.pooling = network, pooling
        self.power = nn.Parameter(torch.tensor(GEM_POWER)) if pooling == "gem" else None
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(network.pretrained_cfg[name]).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Map N x H x W x 3 uint8 images to N x D features."""
        return self.pool_tokens(self.extract_tokens(images))

    def extract_tokens(self, images: Tensor) -> Tensor:
        return self.network.forward_features((images.permute(0, 3, 1, 2).float() - self.mean) / self.std)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` to N x D features by the `pooling` method.

        GeM interpolates between the mean (power 1) and the maximum. Its power is trained with the backbone.
        """
        if self.power is not None:
            return (
                self.to_feature_grid(tokens)
                .float()
                .clamp(min=1e-6)
                .pow(self.power)
                .mean(dim=(1, 2))
                .pow(1 / self.power)
            )
        native_features = self.network.forward_head(tokens, pre_logits=True)
        if self.pooling == "joined":
            return torch.cat(
                [F.normalize(native_features), F.normalize(self.to_feature_grid(tokens).mean(dim=(1, 2)))], dim=1
            )
        return native_features

    def to_feature_grid(self, tokens: Tensor) -> Tensor:
        """Return the local features as N x rows x columns x C, for any output layout of the network."""
        if tokens.ndim == 3:
            side = isqrt(int(tokens.shape[1]) - getattr(self.network, "num_prefix_tokens", 0))
            return tokens[:, -side * side :].unflatten(1, (side, side))
        return tokens if getattr(self.network, "output_fmt", None) == "NHWC" else tokens.permute(0, 2, 3, 1)


class GridEncoder(nn.Module):
    """Wraps an encoder to output its grid of local features, which part localization and masks use."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder.to_feature_grid(self.encoder.extract_tokens(images))


def build_encoder(backbone: Backbone, checkpoint: Path | None, tuned: Path | None) -> Encoder:
    """Build an encoder from `checkpoint`, or the hub weights if it is None, and overlay the `tuned` weights."""
    config = _get_pretrained_config(backbone.name)
    source = checkpoint or download_hub_file(config.hf_hub_id, config.hf_hub_filename or "model.safetensors")
    options = {"img_size": backbone.image_size} if config.fixed_input_size else {}
    overlay = {"file": str(source), "custom_load": False}
    try:
        network = timm.create_model(backbone.name, True, pretrained_cfg_overlay=overlay, num_classes=0, **options)
        encoder = Encoder(network, backbone.pooling).eval()
        with torch.no_grad():
            encoder(torch.zeros(1, backbone.image_size, backbone.image_size, 3))
    except Exception as error:  # torch, pickle, safetensors and timm share no exception type.
        reason = " ".join(str(error).split())[:200]
        raise VsfgError(
            f"Cannot run {source} as {backbone.name} at {backbone.image_size} pixels: {reason} "
            "Check encoder.name, encoder.weights and encoder.image_size."
        ) from error
    if tuned:
        encoder.load_state_dict(encoder.state_dict() | load_file(tuned))
    return encoder


def get_license(backbone: Backbone) -> str:
    if backbone.checkpoint:
        return "that of the local checkpoint"
    return str(_get_pretrained_config(backbone.name).license or "not stated by timm")


def _get_pretrained_config(name: str) -> timm.models.PretrainedCfg:
    available_names = timm.list_pretrained()
    if name not in available_names and name not in {tagged_name.partition(".")[0] for tagged_name in available_names}:
        raise VsfgError(f"timm has no encoder named '{name}'. {format_suggestion(name, available_names)[:200]}")
    return timm.models.get_pretrained_cfg(name)
