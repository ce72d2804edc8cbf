"""The baseline of all comparisons: a direct, unoptimized implementation of the published bird recipe.

Stock YOLO11n keeps every `bird` box, ViT-B/16 embeds them in float32, and exact search lists the neighbours' species.
It shares no code with vsfg.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

import faiss
import imagehash
import numpy as np
import timm
import torch
from PIL import Image
from ultralytics import YOLO

ENCODER_NAME = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
COCO_BIRD_CLASS = 14
MIN_CONFIDENCE = 0.25
BATCH_SIZE = 16


@dataclass
class BaselineGallery:
    index: faiss.IndexFlatIP
    photo_indices: np.ndarray
    """For each vector, the index of its photo in `paths`."""
    hashes: list[str]


class PlainScript:
    def __init__(self, weights: Path) -> None:
        self.detector = YOLO(str(weights))
        self.encoder = timm.create_model(ENCODER_NAME, pretrained=True, num_classes=0).eval()
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.encoder))

    def crop_birds(self, photo: Image.Image) -> list[Image.Image]:
        """Return a crop of each bird in `photo`, by descending confidence."""
        boxes = self.detector(photo, classes=[COCO_BIRD_CLASS], conf=MIN_CONFIDENCE, verbose=False)[0].boxes
        torch.set_num_threads(os.cpu_count() or 1)  # ultralytics leaves a core unused
        return [photo.crop(tuple(box)) for box in boxes.xyxy.tolist()]

    @torch.inference_mode()
    def embed_crops(self, crops: Sequence[torch.Tensor]) -> np.ndarray:
        return torch.nn.functional.normalize(self.encoder(torch.stack(list(crops))), dim=1).numpy()

    def build_gallery(self, paths: Sequence[Path]) -> BaselineGallery:
        index, photo_indices, hashes, pending_crops = faiss.IndexFlatIP(self.encoder.num_features), [], [], []
        for photo_index, path in enumerate(paths):
            photo = Image.open(path).convert("RGB")
            hashes.append(str(imagehash.phash(photo)))
            for bird in self.crop_birds(photo):
                pending_crops.append(self.transform(bird))
                photo_indices.append(photo_index)
                if len(pending_crops) == BATCH_SIZE:
                    index.add(self.embed_crops(pending_crops))
                    pending_crops.clear()
        if pending_crops:
            index.add(self.embed_crops(pending_crops))
        return BaselineGallery(index, np.array(photo_indices, dtype=np.int64), hashes)

    def embed_queries(self, paths: Sequence[Path | IO[bytes]]) -> np.ndarray:
        """Return one vector per photo, from its most confident box or else from the full frame."""
        vectors = []
        for start in range(0, len(paths), BATCH_SIZE):
            photos = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH_SIZE]]
            vectors.append(
                self.embed_crops([self.transform((self.crop_birds(photo) or [photo])[0]) for photo in photos])
            )
        return np.concatenate(vectors)
