"""Maps backbone features to embeddings in numpy, so a new head re-embeds a lake without a backbone or torch.

A projection trained on the labelled species separates those and degrades all others. The gated head therefore keeps the
whitened feature, which suits any species, and weights the projection by the crop's similarity to a trained species.
"""

from dataclasses import dataclass

import numpy as np

LOGIT_SCALE = 20.0
"""The factor that converts cosine similarities to species logits."""
DEFAULT_PROJECTION_WEIGHT = 1.2
"""The default of `EmbeddingHead.weight`."""


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class EmbeddingHead:
    """The embedding head. Its field names are the tensor names in `head.safetensors`.

    For a backbone feature `x`, with `norm` as L2 normalization:

        whitened  = norm((norm(x) - centre) @ whiten)
        projected = norm(relu(whitened @ hidden + hidden_bias) @ project)
        mixture   = norm(softmax(LOGIT_SCALE * projected @ prototypes.T) @ prototypes)
        openness  = clip((max(whitened @ anchors.T) - gate[0]) / (gate[1] - gate[0]), 0, 1)
        embedding = norm(concatenate(whitened, weight * openness * mixture))

    A layer whose tensors are None is skipped. Without `prototypes`, `anchors` and `gate` the embedding is `projected`;
    with no tensors at all it is `norm(x)`.
    """

    centre: np.ndarray | None = None
    whiten: np.ndarray | None = None
    project: np.ndarray | None = None
    prototypes: np.ndarray | None = None
    """The mean projection of each species."""
    anchors: np.ndarray | None = None
    """The mean whitened feature of each species, scaled down for species whose crops are more similar."""
    gate: np.ndarray | None = None
    """The similarities to the nearest anchor at which the gate is fully closed and fully open."""
    hidden: np.ndarray | None = None
    """An optional ReLU layer before `project`, as in SimCLR's projection head."""
    hidden_bias: np.ndarray | None = None
    weight: np.ndarray | None = None
    """The weight of the mixture at an open gate, relative to the whitened feature. None means the default."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def whiten_features(self, features: np.ndarray) -> np.ndarray:
        if self.centre is None or self.whiten is None:
            return l2_normalize(features)
        return l2_normalize((l2_normalize(features) - self.centre) @ self.whiten)

    def project_features(self, whitened: np.ndarray) -> np.ndarray:
        if self.hidden is not None and self.hidden_bias is not None:
            whitened = np.maximum(whitened @ self.hidden + self.hidden_bias, 0)
        return whitened if self.project is None else l2_normalize(whitened @ self.project)

    def embed(self, features: np.ndarray) -> np.ndarray:
        whitened = self.whiten_features(features)
        projected = self.project_features(whitened)
        if self.prototypes is None or self.anchors is None or self.gate is None:
            return projected
        mixture = l2_normalize(compute_softmax(LOGIT_SCALE * projected @ self.prototypes.T) @ self.prototypes)
        weight = DEFAULT_PROJECTION_WEIGHT if self.weight is None else self.weight.item()
        gated_weight = np.interp((whitened @ self.anchors.T).max(axis=1, keepdims=True), self.gate, (0, weight))
        return l2_normalize(np.hstack([whitened, gated_weight.astype(np.float32) * mixture]))
