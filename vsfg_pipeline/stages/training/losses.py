"""Loss functions. Each returns one value per crop, so that the trainer can weight crops by pose and occlusion."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vsfg_pipeline.stages.training.samples import UNKNOWN_CLASS

PART_SIGMA = 0.6  # Standard deviation of a marked point's Gaussian target, in grid cells.
MASKED_LOGIT = -1e4  # Its exponential is 0, and unlike -inf it keeps gradients finite.


def build_pair_masks(species: Tensor, attributes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the masks of positive and negative pairs.

    A pair of one species with different known `attributes`, such as a male and a female, is in neither mask: pulling it
    together would weaken the features that separate species.
    """
    same_class = species[:, None] == species
    positives = same_class & ~torch.eye(len(species), dtype=torch.bool, device=species.device)
    if attributes is not None:
        known = attributes != UNKNOWN_CLASS
        positives &= ~((attributes[:, None] != attributes) & known[:, None] & known).any(dim=2)
    return positives, ~same_class


def compute_nt_xent_loss(vectors: Tensor, temperature: float) -> Tensor:
    """Return the NT-Xent loss (Chen et al. 2020). The two views of a crop are half a batch apart.

    loss_i = -log(exp(s_ij / T) / sum_{k != i} exp(s_ik / T)), where s is cosine similarity, j is the other view of i,
    and T is `temperature`.
    """
    indices = torch.arange(len(vectors), device=vectors.device)
    logits = (vectors @ vectors.T / temperature).masked_fill(indices[:, None] == indices, MASKED_LOGIT)
    return F.cross_entropy(logits, indices.roll(len(vectors) // 2), reduction="none")


def compute_circle_loss(vectors: Tensor, positives: Tensor, negatives: Tensor, margin: float, scale: float) -> Tensor:
    """Return the circle loss (Sun et al. 2020), which weights each similarity s by its distance from the optimum.

    loss = log(1 + sum_p exp(-g * a_p * (s_p - 1 + m)) * sum_n exp(g * a_n * (s_n - m))), where g is `scale`, m is
    `margin`, a_p = max(1 + m - s_p, 0) and a_n = max(s_n + m, 0).
    """
    similarity = vectors @ vectors.T
    positive_logits = -scale * (1 + margin - similarity.detach()).relu() * (similarity - 1 + margin)
    negative_logits = scale * (similarity.detach() + margin).relu() * (similarity - margin)
    return F.softplus(
        positive_logits.masked_fill(~positives, MASKED_LOGIT).logsumexp(1)
        + negative_logits.masked_fill(~negatives, MASKED_LOGIT).logsumexp(1)
    )


def compute_triplet_loss(vectors: Tensor, positives: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """Return each anchor's mean of max(d(a, p) - d(a, n) + `margin`, 0) over its triplets, with Euclidean d."""
    distance = (2 - 2 * vectors @ vectors.T).clamp(min=1e-6).sqrt()
    triplets = positives[:, :, None] & negatives[:, None, :]
    excess = (distance[:, :, None] - distance[:, None, :] + margin).relu()
    return (excess * triplets).sum(dim=(1, 2)) / triplets.sum(dim=(1, 2)).clamp(min=1)


def compute_part_loss(logits: Tensor, points: Tensor) -> Tensor:
    """Return the cross-entropy between `logits` and a Gaussian around each marked point, averaged over parts.

    `logits` has shape (N, rows, columns, parts). `points` has shape (N, parts, marks, 2), as (x, y) normalized to the
    input. An unmarked point is NaN and contributes 0.
    """
    _, rows, columns, _ = logits.shape
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).to(points) + 0.5
    offsets = (points * points.new_tensor([columns, rows]))[..., None, :] - cells
    target = (-offsets.square().sum(dim=-1) / (2 * PART_SIGMA**2)).exp().nansum(dim=2)
    target = target / target.sum(dim=-1, keepdim=True).clamp(min=1e-9)
    return -(target * logits.flatten(1, 2).transpose(1, 2).log_softmax(dim=-1)).sum(dim=-1).mean(dim=1)
