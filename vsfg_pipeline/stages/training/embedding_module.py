"""The trainable torch module (the head and the tuned part of the backbone) and the head's initialization."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from timm.models import group_parameters
from torch import Tensor, nn

from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.models.encoder import Encoder
from vsfg_pipeline.models.head import LOGIT_SCALE, EmbeddingHead, l2_normalize
from vsfg_pipeline.models.model import BackboneRunner
from vsfg_pipeline.stages.training.samples import UNKNOWN_CLASS, TrainingSamples, group_rows_by_class

GATE_QUANTILES = (0.01, 0.2)  # Of the training crops' similarity to their own species.
STRICTNESS_EXPONENT = 0.75
EXTRA_DIMENSION_SCALE = 0.1  # Initial scale of the projection dimensions beyond the number of classes.
MAX_FIT_VALUES = 2**26  # Bounds the memory used to fit the initial head.
HEAD_ARRAYS = ("centre", "whiten", "hidden", "hidden_bias", "project")


class EmbeddingModule(nn.Module):
    """A differentiable `EmbeddingHead`, with species prototypes and an optional encoder and part probe."""

    def __init__(
        self, head: EmbeddingHead, prototypes: np.ndarray, encoder: Encoder | None, probe: np.ndarray | None
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.centre = _to_parameter(head.centre, trainable=False)
        self.whiten = _to_parameter(head.whiten, trainable=False)
        self.hidden = _to_parameter(head.hidden)
        self.hidden_bias = _to_parameter(head.hidden_bias)
        self.project = _to_parameter(head.project)
        self.part_probe = _to_parameter(probe)
        self.prototypes = nn.Parameter(torch.tensor(prototypes))

    def whiten_features(self, features: Tensor) -> Tensor:
        features = F.normalize(features.float())
        if self.centre is None or self.whiten is None:
            return features
        return F.normalize((features - self.centre) @ self.whiten)

    def project_features(self, whitened: Tensor) -> Tensor:
        if self.hidden is not None and self.hidden_bias is not None:
            whitened = (whitened @ self.hidden + self.hidden_bias).relu()
        return whitened if self.project is None else F.normalize(whitened @ self.project)

    def compute_logits(self, projected: Tensor) -> Tensor:
        return LOGIT_SCALE * projected @ F.normalize(self.prototypes).T

    def set_whitening_trainable(self, trainable: bool) -> None:
        if self.whiten is not None:
            self.whiten.requires_grad_(trainable)

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def export_weights(self) -> dict[str, Tensor]:
        """Return a CPU copy of all head parameters and of the trainable backbone parameters."""
        parameters = dict(self.named_parameters(recurse=False)) | self.get_trainable_parameters()
        return {name: value.detach().cpu().contiguous().clone() for name, value in parameters.items()}

    def to_head(self) -> EmbeddingHead:
        return build_head(dict(self.named_parameters(recurse=False)))


def build_head(weights: Mapping[str, Tensor]) -> EmbeddingHead:
    return EmbeddingHead(**{name: weights[name].detach().cpu().numpy() for name in HEAD_ARRAYS if name in weights})


def initialize_head(views: np.ndarray, samples: TrainingSamples, settings: TrainingSettings) -> EmbeddingHead:
    """Fit a head in closed form: whiten the within-class covariance, then project onto the class means' span.

    `views` has shape (views, crops, channels). Augmented views make the whitening suppress weather and lighting. A
    class is a species, or one crop for SimCLR. A gated head always projects by species, and has no projection without
    species labels.
    """
    kind, dimensions = settings.head.kind, settings.head.dimensions
    if kind == "none":
        return EmbeddingHead()
    classes = np.arange(len(samples)) if settings.is_self_supervised else samples.species
    features, labels = _sample_fit_features(views, classes)
    if settings.head.hidden:
        return _create_random_head(features.mean(axis=0), settings)
    within = features - _compute_class_means(features, labels)[labels]
    variances, axes = np.linalg.eigh((within.T @ within).astype(np.float64))
    variances = variances.clip(0) / max(variances.mean(), 1e-12) + settings.head.shrinkage
    head = EmbeddingHead(features.mean(axis=0), ((axes / np.sqrt(variances)) @ axes.T).astype(np.float32))
    if kind == "gated" and settings.is_self_supervised:
        if not samples.species_names:
            return head
        features, labels = _sample_fit_features(views, samples.species)
    means = _compute_class_means(head.whiten_features(features), labels)
    project = np.linalg.svd(means, full_matrices=len(means) < means.shape[1])[2][:dimensions].T.copy()
    project[:, len(means) :] *= EXTRA_DIMENSION_SCALE
    return replace(head, project=project)


def _sample_fit_features(views: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all views of a bounded sample of the crops that have a class, and their contiguous class indices."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(classes != UNKNOWN_CLASS))
    rows = np.sort(rows[: MAX_FIT_VALUES // views[:, 0].size])
    labels = np.unique(classes[rows], return_inverse=True)[1]
    return l2_normalize(views[:, rows]).reshape(-1, views.shape[-1]), np.tile(labels, len(views))


def _create_random_head(feature_mean: np.ndarray, settings: TrainingSettings) -> EmbeddingHead:
    """Create a random two-layer head. The bias centers the hidden layer, since CNN features share a mean direction."""
    rng, sizes = (
        np.random.default_rng(settings.seed),
        (len(feature_mean), settings.head.hidden, settings.head.dimensions),
    )
    hidden, project = (rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in pairwise(sizes))
    return EmbeddingHead(hidden=hidden, hidden_bias=-feature_mean @ hidden, project=project)


def add_gate(head: EmbeddingHead, features: np.ndarray, species: np.ndarray, weight: float) -> EmbeddingHead:
    """Return `head` with a species gate, calibrated on each crop's leave-one-out similarity to its species' mean."""
    features, species = features[species != UNKNOWN_CLASS], species[species != UNKNOWN_CLASS]
    counts, similarities = np.bincount(species), np.empty(len(species), np.float32)
    sums = np.empty((len(counts), head.whiten_features(features[:1]).shape[1]), np.float32)
    for label, rows in enumerate(group_rows_by_class(species)):
        whitened = head.whiten_features(features[rows])
        sums[label] = whitened.sum(axis=0)
        similarities[rows] = (l2_normalize(sums[label] - whitened) * whitened).sum(axis=1)
    has_peers = counts[species] > 1
    similarities[~has_peers] = np.median(similarities[has_peers]) if has_peers.any() else 1
    # A species with low variance requires a closer match, or similar species would pass the gate.
    medians = np.array([np.median(similarities[rows]) for rows in group_rows_by_class(species)])
    strictness = medians.clip(np.median(medians) / 2).clip(0.05) ** STRICTNESS_EXPONENT
    return replace(
        head,
        prototypes=compute_species_prototypes(head, features, species),
        anchors=l2_normalize(sums) / strictness[:, None],
        gate=np.quantile(similarities / strictness[species], GATE_QUANTILES),
        weight=np.array([weight]),
    )


def _compute_class_means(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return np.stack([vectors[rows].mean(axis=0) for rows in group_rows_by_class(classes)])


def compute_species_prototypes(head: EmbeddingHead, features: np.ndarray, species: np.ndarray) -> np.ndarray:
    """Return each species' normalized mean projection, computed one species at a time to bound memory."""
    means = [
        head.project_features(head.whiten_features(features[rows])).mean(axis=0)
        for rows in group_rows_by_class(species)
    ]
    return l2_normalize(np.array(means)) if means else np.empty((0, 0), np.float32)


def build_tunable_encoder(network: BackboneRunner, settings: TrainingSettings) -> Encoder:
    encoder = network.build_encoder()
    if settings.tune == "blocks":
        unfreeze_last_blocks(encoder, settings.blocks)
    return encoder


def unfreeze_last_blocks(encoder: Encoder, count: int) -> None:
    """Freeze all parameters before the last `count` blocks, as grouped by timm's `group_matcher`."""
    network = encoder.network
    layers = list(group_parameters(network, network.group_matcher(coarse=False), return_values=True).values())
    sizes = [sum(parameter.numel() for parameter in layer) for layer in layers]
    blocks = [index for index, size in enumerate(sizes) if size > max(sizes) / 100]  # Excludes a final norm layer.
    for layer in layers[: blocks[-min(count, len(blocks))] if count else None]:
        for parameter in layer:
            parameter.requires_grad_(False)


def _to_parameter(array: np.ndarray | None, trainable: bool = True) -> nn.Parameter | None:
    return None if array is None else nn.Parameter(torch.tensor(array, dtype=torch.float32), requires_grad=trainable)
