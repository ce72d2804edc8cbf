"""Collective operations that shard one batch across torchrun processes. They are no-ops in a single process.

Every process samples the same batch, encodes its shard, and computes the full batch's loss from the gathered shards.
Pairs therefore span processes, and the result equals single-process training on the same batch.
"""

from collections.abc import Iterable
from math import ceil

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def is_main_process() -> bool:
    """Return whether this process has rank 0, the only one that writes files."""
    return not _is_distributed() or dist.get_rank() == 0


def get_shard_indices(count: int) -> np.ndarray:
    """Return this process's indices in a batch of `count`. Shards have equal size, so the last indices wrap around."""
    if not _is_distributed():
        return np.arange(count)
    size = ceil(count / dist.get_world_size())
    return (dist.get_rank() * size + np.arange(size)) % count


def gather_shards(shard: Tensor, count: int) -> Tensor:
    """Concatenate every process's `shard` in batch order.

    Only the local shard has a gradient. It is multiplied by the world size, because gradients are averaged later.
    """
    if not _is_distributed():
        return shard
    detached = shard.detach().contiguous()
    shards = [torch.empty_like(detached) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, detached)
    shards[dist.get_rank()] = detached + len(shards) * (shard - detached)
    return torch.cat(shards)[:count]


def average_gradients(parameters: Iterable[Tensor]) -> None:
    if not _is_distributed():
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([tensor.numel() for tensor in gradients]), strict=True):
        gradient.copy_(total.view(gradient.shape) / dist.get_world_size())


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
