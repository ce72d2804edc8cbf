"""The input normalization layer shared by the detection modules."""

from collections.abc import Sequence

import torch


class InputNormalization(torch.nn.Module):
    """Converts uint8 NHWC images to float NCHW, normalized by `mean` and `std`."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images.permute(0, 3, 1, 2).float() - self.mean) / self.std
