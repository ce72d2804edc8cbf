"""Runs SigLIP's image and text towers on the inference runtime. Once compiled, they do not import torch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.hub import download_hub_file
from vsfg_pipeline.models.preprocess import decode_crop
from vsfg_pipeline.models.runtime.backends import compile_model, map_in_threads

if TYPE_CHECKING:
    import torch

REPO = "timm/ViT-B-16-SigLIP"
SIGLIP_CACHE_KEY = "siglip-b16-1"  # Increment the suffix when the output of either tower changes.
IMAGE_SIZE = 224
CONTEXT_LENGTH = 64
_END_TOKEN_ID = 1  # The end-of-text token, which is also the padding token.


class Siglip:
    def __init__(self, runtime: RuntimeSettings) -> None:
        self._image_runner = compile_model(lambda: _build_tower(is_text=False), f"{SIGLIP_CACHE_KEY}-image", runtime)
        self._text_runner = compile_model(lambda: _build_tower(is_text=True), f"{SIGLIP_CACHE_KEY}-text", runtime)

    def encode_crops(self, crops: Iterable[bytes]) -> Iterator[np.ndarray]:
        """Yield an L2-normalized vector for each stored crop, stretched to a square as in SigLIP's training."""

        def encode_crop(crop: bytes) -> np.ndarray:
            return l2_normalize(
                self._image_runner.run(
                    np.asarray(decode_crop(crop).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
                )
            )

        return map_in_threads(encode_crop, crops)

    def encode_text(self, text: str) -> np.ndarray:
        """Return the L2-normalized vector of `text`.

        The runtime accepts only images, so the token ids are packed as one row of (high byte, low byte, 0) pixels.
        """
        token_ids = np.array(self.tokenize_text(text))
        return l2_normalize(
            self._text_runner.run(
                np.stack([token_ids // 256, token_ids % 256, 0 * token_ids], axis=-1).astype(np.uint8)[None]
            )
        )

    def tokenize_text(self, text: str) -> list[int]:
        """Return `CONTEXT_LENGTH` token ids for `text`, lowercased and without punctuation as in training.

        Hyphens separate words, because deleting them would join the words.
        """
        words = re.findall(r"[^\W_]+", re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", text.lower()))
        token_ids = self._tokenizer.encode(" ".join(words), add_special_tokens=False).ids[: CONTEXT_LENGTH - 1]
        return [*token_ids, *[_END_TOKEN_ID] * (CONTEXT_LENGTH - len(token_ids))]

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_str(download_hub_file(REPO, "tokenizer.json").read_text(encoding="utf-8"))


@cache
def load_siglip(runtime: RuntimeSettings) -> Siglip:
    return Siglip(runtime)


def _build_tower(is_text: bool) -> torch.nn.Module:
    import open_clip
    import torch

    config = json.loads(download_hub_file(REPO, "open_clip_config.json").read_bytes())["model_cfg"]
    del config["custom_text"]
    model = open_clip.CustomTextCLIP(**config)
    open_clip.load_checkpoint(model, str(download_hub_file(REPO, "open_clip_model.safetensors")))

    class SiglipTower(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = model.text if is_text else model.visual

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            if is_text:
                return self.network(256 * pixels[:, 0, :, 0].long() + pixels[:, 0, :, 1].long())
            return self.network(pixels.permute(0, 3, 1, 2).float() / 127.5 - 1)

    return SiglipTower()
