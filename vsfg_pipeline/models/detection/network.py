"""Loads a detection network of any family. After the first conversion, loading does not import torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vsfg_pipeline.config import weights
from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.detection.preprocess import resize_image
from vsfg_pipeline.models.hub import download_hub_file
from vsfg_pipeline.models.runtime.backends import Runner, compile_model
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.user_cache import get_cached_directory

if TYPE_CHECKING:
    import torch

MODULE_VERSION = 1
"""Increment it when `Yolo` or `Detr` changes, to invalidate the cached conversions."""


@dataclass(frozen=True)
class DetectionNetwork:
    runner: Runner
    """Outputs one column per box: center x, center y, width and height in 0..1, then the class scores."""
    names: list[str]
    side: int
    """The long side of the training images, in pixels."""
    stride: int = 32
    square: bool = False
    """Whether the input must be exactly `side` x `side`."""

    def resize_input(self, pixels: np.ndarray, side: int) -> np.ndarray:
        """Resize `pixels` to a long side of about `side`, stretched to multiples of `stride` to avoid padding."""
        lengths = pixels.shape[1::-1]
        if self.square:
            return resize_image(pixels, self.side, self.side)
        width, height = (max(round(length * side / max(lengths) / self.stride), 2) for length in lengths)
        return resize_image(pixels, width * self.stride, height * self.stride)


def load_detection_network(name: str, runtime: RuntimeSettings) -> DetectionNetwork:
    key = compute_digest("detector", MODULE_VERSION, weights.get_weights_identity(name))
    return (_load_detr if weights.classify_weights(name) == "hub" else _load_yolo)(name, key, runtime)


def _load_yolo(name: str, key: str, runtime: RuntimeSettings) -> DetectionNetwork:
    @cache
    def load_module() -> torch.nn.Module:
        from vsfg_pipeline.models.detection.yolo import Yolo

        return Yolo(weights.get_weights_path(name))

    def write_metadata(directory: Path) -> None:
        metadata = {attribute: getattr(load_module(), attribute) for attribute in ("names", "side", "stride", "square")}
        (directory / "facts.json").write_text(json.dumps(metadata), "utf-8")

    metadata = json.loads((get_cached_directory(f"detectors/{key}", write_metadata) / "facts.json").read_bytes())
    return DetectionNetwork(compile_model(load_module, key, runtime, any_shape=not metadata["square"]), **metadata)


def _load_detr(repo: str, key: str, runtime: RuntimeSettings) -> DetectionNetwork:
    def load_module() -> torch.nn.Module:
        from vsfg_pipeline.models.detection.detr import Detr

        return Detr(repo)

    config = json.loads(download_hub_file(repo, "config.json").read_bytes())
    if config.get("architectures") != ["DetrForObjectDetection"]:
        raise VsfgError(f"'{repo}' is not a DETR detector. Set detector.weights to one such as {weights.HUB_DETECTOR}.")
    names = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
    return DetectionNetwork(
        compile_model(load_module, key, runtime, any_shape=True, use_cuda_graphs=False), names, side=800
    )
