"""Each training stage's batch sampler and loss. No lake access is needed, so torchrun workers can use it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vsfg_pipeline.config.training import StageSettings, TrainingSettings
from vsfg_pipeline.stages.training import losses
from vsfg_pipeline.stages.training.augment import Augmenter
from vsfg_pipeline.stages.training.augment_cache import generate_views, get_harsh_view_mask
from vsfg_pipeline.stages.training.embedding_module import EmbeddingModule
from vsfg_pipeline.stages.training.loop import TrainingStage
from vsfg_pipeline.stages.training.samples import (
    UNKNOWN_CLASS,
    PairSampler,
    TrainingSamples,
    compute_confusion,
    sample_balanced_batch,
    sample_distinct_batch,
)
from vsfg_pipeline.stages.training.torchrun import collectives

GRAD_CHECKPOINTING_THRESHOLD = 64  # Above this batch size, a fully tuned backbone uses gradient checkpointing.


class StageObjectives:
    """Builds the stages. In a gated head, item-level losses train the whitening and species losses the projection."""

    def __init__(
        self,
        module: EmbeddingModule,
        samples: TrainingSamples,
        settings: TrainingSettings,
        cached_features: np.ndarray | None = None,
    ) -> None:
        """`cached_features` has shape (views, crops, channels). If None, each step encodes new views."""
        self.module, self.samples, self.settings, self._cached_features = module, samples, settings, cached_features
        self._augmenter = Augmenter(settings.augment, samples.network.size)
        self._is_gated = settings.head.kind == "gated"

    def build_stages(self) -> list[TrainingStage]:
        """Return the stages that the labels allow. Call before each stage: stage 2 samples by the current confusion."""
        stage1, stage2, samples = self.settings.stage1, self.settings.stage2, self.samples
        labelled_count = int((samples.species != UNKNOWN_CLASS).sum())
        loss: Callable[[np.ndarray, np.random.Generator], Tensor]
        if self.settings.is_self_supervised:
            sample_batch = partial(sample_distinct_batch, len(samples), stage1.batch_size)
            loss, crop_count = self._compute_simclr_loss, len(samples)
        else:
            sample_batch = partial(sample_balanced_batch, samples.species, min(stage1.batch_size, labelled_count))
            loss, crop_count = self._compute_classification_loss, labelled_count
        by_item = self.settings.is_self_supervised
        stages = [self._create_stage("stage1", stage1, sample_batch, loss, crop_count, by_item)]

        by_item = stage2.pair_by == "individual" and bool((samples.individuals != UNKNOWN_CLASS).any())
        if by_item or labelled_count:
            classes = samples.individuals if by_item else samples.species
            confusion = None if by_item else compute_confusion(self.module.prototypes.detach().cpu().numpy())
            sampler = PairSampler(classes, confusion, stage2)
            loss, crop_count = partial(self._compute_pair_loss, by_item), int((classes != UNKNOWN_CLASS).sum())
            stages.append(self._create_stage("stage2", stage2, sampler.sample_batch, loss, crop_count, by_item))
        return stages

    def encode(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return pooled and grid features with gradients. The encoder stays in eval mode to freeze batch norm."""
        encoder, device = self.module.encoder, self.module.prototypes.device
        assert encoder is not None
        if self.settings.tune == "backbone" and len(images) > GRAD_CHECKPOINTING_THRESHOLD:
            encoder.network.set_grad_checkpointing()
        with torch.autocast(device.type, torch.bfloat16, self.settings.mixed_precision and _has_bf16(device)):
            tokens = encoder.extract_tokens(self.to_tensor(images))
            return encoder.pool_tokens(tokens), encoder.to_feature_grid(tokens)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.module.prototypes.device)

    def compute_weighted_mean(self, values: Tensor, rows: np.ndarray) -> Tensor:
        weights = self.to_tensor(self.samples.weights[rows])
        return (values * weights).sum() / weights.sum().clamp(min=1e-6)

    def _create_stage(
        self,
        name: str,
        settings: StageSettings,
        sample_batch: Callable[[np.random.Generator], np.ndarray],
        compute_loss: Callable[[np.ndarray, np.random.Generator], Tensor],
        crop_count: int,
        by_item: bool,
    ) -> TrainingStage:
        rates = settings.learning_rate, settings.backbone_learning_rate
        return TrainingStage(
            name,
            sample_batch,
            compute_loss,
            crop_count,
            settings.epochs,
            *rates,
            trains_whitening=by_item and self._is_gated,
        )

    def _compute_classification_loss(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        vectors, part_losses = self._embed_batch(rows, rng, by_item=False)
        species = self.to_tensor(self.samples.species[rows])
        loss = F.cross_entropy(self.module.compute_logits(vectors), species, reduction="none")
        return self.compute_weighted_mean(loss + part_losses, rows)

    def _compute_simclr_loss(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        vectors, part_losses = self._embed_batch(rows, rng, by_item=True, two_views=True)
        return self.compute_weighted_mean(
            losses.compute_nt_xent_loss(vectors, self.settings.stage1.temperature) + part_losses, np.tile(rows, 2)
        )

    def _compute_pair_loss(self, by_item: bool, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        settings, classes = self.settings.stage2, self.samples.individuals if by_item else self.samples.species
        vectors, part_losses = self._embed_batch(rows, rng, by_item)
        attributes = self.to_tensor(self.samples.attributes[rows]) if settings.attribute_pairing else None
        positives, negatives = losses.build_pair_masks(self.to_tensor(classes[rows]), attributes)
        if settings.loss == "circle":
            loss = losses.compute_circle_loss(
                vectors, positives, negatives, settings.circle_margin, settings.circle_scale
            )
        else:
            loss = losses.compute_triplet_loss(vectors, positives, negatives, settings.triplet_margin)
        return self.compute_weighted_mean(loss + part_losses, rows)

    def _embed_batch(
        self, rows: np.ndarray, rng: np.random.Generator, by_item: bool, two_views: bool = False
    ) -> tuple[Tensor, Tensor | float]:
        """Return the batch's vectors and part losses. With `two_views`, a second view of every crop is appended."""
        part_losses: Tensor | float = 0.0
        if self._cached_features is None:
            features, part_losses = self._encode_new_views(np.tile(rows, 2) if two_views else rows, rng)
        elif two_views:
            view_indices = rng.random((len(self._cached_features), len(rows))).argsort(axis=0)[:2]
            features = self.to_tensor(self._cached_features[view_indices, rows]).flatten(0, 1)
        else:
            harsh = np.append(False, get_harsh_view_mask(len(self._cached_features) - 1, self.settings.augment))
            use_harsh = harsh.any() and rng.random() < self.settings.augment.harsh_share
            features = self.to_tensor(
                self._cached_features[rng.choice(np.flatnonzero(harsh == use_harsh), len(rows)), rows]
            )
        whitened = self.module.whiten_features(features)
        return whitened if by_item and self._is_gated else self.module.project_features(whitened), part_losses

    def _encode_new_views(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor | float]:
        harsh, rngs = rng.random() < self.settings.augment.harsh_share, rng.spawn(len(rows))
        shard = collectives.get_shard_indices(len(rows))
        images, points = generate_views(
            self.samples, self._augmenter, rows[shard], harsh, [rngs[index] for index in shard]
        )
        pooled, grid = self.encode(images)
        features = collectives.gather_shards(pooled.float(), len(rows))
        if self.module.part_probe is None:
            return features, 0.0
        logits = F.normalize(grid.float(), dim=-1) @ self.module.part_probe
        part_losses = collectives.gather_shards(losses.compute_part_loss(logits, self.to_tensor(points)), len(rows))
        return features, self.settings.part_loss * part_losses


def _has_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
