"""Wraps a hub DETR model as a torch module. It is imported only for conversion and for the torch backends."""

import json

import torch
from transformers import DetrConfig, DetrForObjectDetection
from transformers.utils import logging

from vsfg_pipeline.models.detection.normalization import InputNormalization
from vsfg_pipeline.models.hub import download_hub_file


class Detr(torch.nn.Module):
    """Outputs one column per query: center x, center y, width and height in 0..1, then the class probabilities."""

    def __init__(self, repo: str) -> None:
        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        config = DetrConfig.from_json_file(download_hub_file(repo, "config.json"))
        self.model = DetrForObjectDetection.from_pretrained(
            download_hub_file(repo, "model.safetensors").parent, config=config, local_files_only=True
        )
        preprocessing = json.loads(download_hub_file(repo, "preprocessor_config.json").read_bytes())
        self.normalize = InputNormalization(preprocessing["image_mean"], preprocessing["image_std"])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(self.normalize(images))
        return torch.cat([output.pred_boxes, output.logits.softmax(2)[..., :-1]], 2).transpose(1, 2)
