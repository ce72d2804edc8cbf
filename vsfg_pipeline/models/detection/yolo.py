"""Wraps ultralytics weights as a torch module. It is imported only for conversion and for the torch backends."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.user_cache import get_cache_root


class Yolo(torch.nn.Module):
    """Outputs one column per box, for any head: center x, center y, width and height in 0..1, then class scores."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.model = _load_checkpoint(path)
        head = self.model.model[-1]
        self.names = [str(name) for _, name in sorted(self.model.names.items())]
        self.side = int(np.max(self.model.args["imgsz"]))
        self.stride = max(int(self.model.stride.max()), 32)
        self.strides = getattr(head, "stride", None)
        self.square = type(head).__name__ == "RTDETRDecoder"
        self.outputs_corners = getattr(head, "end2end", False)
        head.export, head.format, head.dynamic, head.xyxy = True, "", not self.square, False
        # Bypass the top-k selection of end-to-end heads: every class score of every box is needed.
        if self.square:
            head.postprocess = lambda boxes, scores: torch.cat([boxes, scores], 2).transpose(1, 2)
        else:
            head.postprocess = lambda rows: rows.transpose(1, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.is_cuda and not self.square:
            self.model.model[-1].stride = self.strides  # A CUDA graph cannot capture a read from the GPU.
        output = self.model(images.permute(0, 3, 1, 2).float() / 255)
        rows = (output[0] if isinstance(output, tuple) else output)[:, : 4 + len(self.names)]
        if self.square:
            return rows
        horizontal, vertical = rows[:, 0:4:2] / images.shape[2], rows[:, 1:4:2] / images.shape[1]
        x, w, y, h = horizontal[:, :1], horizontal[:, 1:], vertical[:, :1], vertical[:, 1:]
        if self.outputs_corners:
            x, y, w, h = (x + w) / 2, (y + h) / 2, w - x, h - y
        return torch.cat([x, y, w, h, rows[:, 4:]], 1)


def _load_checkpoint(path: Path) -> Any:
    tasks = import_ultralytics()
    try:
        # ultralytics' asset lookup strips apostrophes from the path, then tries to download the missing file.
        with patch("ultralytics.utils.downloads.attempt_download_asset", str):
            model, _ = tasks.load_checkpoint(path)
        head = model.model[-1]
    except Exception as error:  # Unpickling can raise any exception.
        raise VsfgError(
            f"ultralytics cannot load the detector's weights {path}: {error}\n"
            "Copy or download the file again, or set detector.weights to another file. Of MegaDetector's weights, "
            "v1000 sorrel and larch load (set detector.weights to megadetector or megadetector-larch), as do V6's "
            "yolov9, yolov10 and rtdetr files. MegaDetector v5 does not load in ultralytics, nor do v1000 redwood, "
            "spruce and cedar: run those in MegaDetector, then `vsfg labels import RESULTS.json`."
        ) from error
    if not isinstance(head, tasks.Detect | tasks.RTDETRDecoder) or isinstance(head, tasks.OBB):
        raise VsfgError(
            f"{path} holds a '{type(head).__name__}' model, which gives no upright boxes. "
            "Set detector.weights to a detector."
        )
    return model.fuse(verbose=False)


@cache
def import_ultralytics() -> Any:
    """Import `ultralytics.nn.tasks` silently, with its settings in the user cache, and revert its monkeypatches."""
    originals = Image.open, torch.save, cv2.imread, cv2.imwrite
    with patch.dict(os.environ, YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(get_cache_root())), np.printoptions():
        from ultralytics.nn import tasks
    Image.open, torch.save, cv2.imread, cv2.imwrite = originals
    logging.getLogger("ultralytics").handlers = [logging.NullHandler()]  # Its default handler writes to stdout.
    return tasks
