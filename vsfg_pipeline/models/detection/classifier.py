"""Rescores an uncertain box by the total probability that an ImageNet classifier assigns to bird classes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.hub import download_hub_file
from vsfg_pipeline.models.runtime.backends import compile_model

if TYPE_CHECKING:
    import torch

MODEL_NAME = "deit_tiny_patch16_224.fb_in1k"
INPUT_SIDE = 224
BIRD_CLASS_IDS = np.r_[7:25, 80:101, 127:147]
"""ImageNet's 59 birds: cock to great grey owl, black grouse to black swan, white stork to albatross."""


class BirdClassifier:
    def __init__(self, runtime: RuntimeSettings) -> None:
        # Download eagerly: the first uncertain box may occur weeks later, without a network connection.
        self._weights_path = download_hub_file(f"timm/{MODEL_NAME}", "model.safetensors")
        self._runner = compile_model(self._build_module, f"classifier {MODEL_NAME}", runtime)

    def predict_bird_probability(self, pixels: np.ndarray) -> float:
        square = Image.fromarray(pixels).resize((INPUT_SIDE, INPUT_SIDE), Image.Resampling.BICUBIC)
        return float(self._runner.run(np.asarray(square))[BIRD_CLASS_IDS].sum())

    def _build_module(self) -> torch.nn.Module:
        import timm
        import torch

        from vsfg_pipeline.models.detection.normalization import InputNormalization

        model = timm.create_model(MODEL_NAME, pretrained=True, pretrained_cfg_overlay={"file": str(self._weights_path)})
        config = model.pretrained_cfg
        return torch.nn.Sequential(InputNormalization(config["mean"], config["std"]), model, torch.nn.Softmax(1))
