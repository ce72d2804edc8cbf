"""Fits a linear probe on the backbone's grid features that locates body parts."""

import numpy as np
import torch

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.model import BackboneRunner
from vsfg_pipeline.models.preprocess import apply_letterbox, get_letterbox_region
from vsfg_pipeline.stages.training.losses import compute_part_loss
from vsfg_pipeline.stages.training.samples import TrainingSamples
from vsfg_pipeline.stages.training.threads import limit_threads

MAX_CROPS_PER_PART = 100
MAX_ITERATIONS = 60
WEIGHT_DECAY = 1e-4


def fit_part_probe(network: BackboneRunner, samples: TrainingSamples) -> np.ndarray:
    """Return the probe, of shape (channels, parts). Crops are also mirrored, which helps when few are marked."""
    is_marked = np.isfinite(samples.points).any(axis=(2, 3))
    shuffled = np.random.default_rng(0).permutation(len(samples))
    rows = np.unique(np.concatenate([shuffled[mask[shuffled]][:MAX_CROPS_PER_PART] for mask in is_marked.T]))
    inputs, points = [], []
    for row, crop in samples.iter_crops(rows):
        image, _, crop_points = samples.prepare_image(row, crop)
        region = get_letterbox_region(*image.size)
        square, input_points = apply_letterbox(image, network.size), crop_points * region[2:] + region[:2]
        inputs += [square, square[:, ::-1].copy()]
        points += [input_points, input_points * (-1, 1) + (1, 0)]
    grids = torch.from_numpy(np.stack([l2_normalize(grid) for grid in network.grid.map(inputs)]))
    targets = torch.tensor(np.array(points), dtype=torch.float32)

    probe = torch.zeros(grids.shape[-1], len(samples.parts), requires_grad=True)
    optimizer = torch.optim.LBFGS([probe], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_part_loss(grids @ probe, targets).mean() + WEIGHT_DECAY * probe.square().sum() / probe.shape[1]
        loss.backward()
        return loss

    with limit_threads(1):
        optimizer.step(compute_loss)
    return probe.detach().numpy()
