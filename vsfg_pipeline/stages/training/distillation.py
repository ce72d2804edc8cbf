"""Distills a trained model into a small student, using `Trainer` with a distillation loss."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.head import LOGIT_SCALE, compute_softmax, l2_normalize
from vsfg_pipeline.models.preprocess import apply_letterbox
from vsfg_pipeline.models.runtime.backends import map_in_threads
from vsfg_pipeline.stages.embedding.features import get_features
from vsfg_pipeline.stages.training.augment import Augmenter
from vsfg_pipeline.stages.training.augment_cache import generate_views
from vsfg_pipeline.stages.training.embedding_module import EmbeddingModule, compute_species_prototypes
from vsfg_pipeline.stages.training.loop import TrainingStage
from vsfg_pipeline.stages.training.samples import UNKNOWN_CLASS, sample_balanced_batch
from vsfg_pipeline.stages.training.trainer import BACKBONE_TUNING_DEFAULTS, SINGLE_PROCESS_DEFAULTS, Trainer
from vsfg_pipeline.utils.hashing import compute_digest

DISTILLATION_STAGE = "distil"
RIDGE_PENALTY = 0.3
HEAD_LEARNING_RATE = 1e-3
TEMPERATURE = 2.0
FEATURE_WEIGHT = 4.0
MAX_FIT_CROPS = 30_000  # Maximum number of crops used to fit the student's initial head.


class Distiller(Trainer):
    """Trains the student to reproduce the teacher's whitened features and species probabilities on the same views."""

    def __init__(self, lake: Lake, examples: pa.Table, data_version: str, teacher: ModelCard) -> None:
        distil, recipe = lake.settings.training.distil, lake.settings.training
        head = recipe.head if recipe.head.kind != "none" else recipe.head.model_copy(update={"kind": "linear"})
        training_overrides = {"tune": "backbone", "minutes": distil.minutes, "head": head}
        settings = recipe.model_copy(update=BACKBONE_TUNING_DEFAULTS | SINGLE_PROCESS_DEFAULTS | training_overrides)
        encoder_overrides = {"name": distil.encoder, "image_size": distil.image_size, "pooling": "own"}
        backbone = teacher.backbone.model_copy(update=encoder_overrides | {"checkpoint": None, "tuned": None})
        super().__init__(lake, examples, data_version, settings, ModelCard.from_backbone(backbone))
        self.key = compute_digest(self.key, teacher.id, distil.model_dump())
        self.teacher = registry.load_model(lake, teacher)
        self.augmenter = Augmenter(settings.augment, self.teacher.network.size)
        self._teacher_features = get_features(lake, teacher, self.samples.crop_ids)[0]
        self._prototypes = compute_species_prototypes(self.teacher.head, self._teacher_features, self.samples.species)
        self.view_count = 0

    def build_stages(self) -> list[TrainingStage]:
        distil, species = self.settings.distil, self.samples.species
        # Unlabelled crops are sampled as one extra class, because the teacher needs no label.
        sample_batch = partial(sample_balanced_batch, species - UNKNOWN_CLASS, min(distil.batch_size, len(species)))
        rates = HEAD_LEARNING_RATE, distil.learning_rate
        return [
            TrainingStage(
                DISTILLATION_STAGE,
                sample_batch,
                self._compute_loss,
                len(species),
                distil.epochs,
                *rates,
                trains_whitening=True,
            )
        ]

    @cached_property
    def module(self) -> EmbeddingModule:
        """The student, initialized by ridge regression from its pretrained features to the teacher's whitened ones."""
        features, head = l2_normalize(self.features[0, :MAX_FIT_CROPS]), self.teacher.head
        mean = features.mean(axis=0)
        centered = features - mean
        scatter = centered.T @ centered
        scatter += RIDGE_PENALTY * np.diag(scatter).mean() * np.eye(len(scatter), dtype=np.float32)
        mapping = np.linalg.solve(scatter, centered.T @ head.whiten_features(self._teacher_features[:MAX_FIT_CROPS]))
        return self.create_module(replace(head, centre=mean, whiten=mapping / mapping.std()), with_parts=False)

    def _resize_for_student(self, image: np.ndarray) -> np.ndarray:
        return apply_letterbox(Image.fromarray(image), self.network.size)

    def _compute_loss(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        objectives, harsh = self.objectives, rng.random() < self.settings.augment.harsh_share
        images, _ = generate_views(self.samples, self.augmenter, rows, harsh, rng.spawn(len(rows)))
        target = self.teacher.head.whiten_features(np.stack(list(self.teacher.network.pooled.map(images))))
        features, _ = objectives.encode(np.stack(list(map_in_threads(self._resize_for_student, images))))
        whitened = self.module.whiten_features(features)
        loss = FEATURE_WEIGHT * (1 - (whitened * objectives.to_tensor(target)).sum(dim=1))
        if self.samples.species_names:
            teacher_probabilities = compute_softmax(
                LOGIT_SCALE / TEMPERATURE * self.teacher.head.project_features(target) @ self._prototypes.T
            )
            log_probabilities = (
                self.module.compute_logits(self.module.project_features(whitened)) / TEMPERATURE
            ).log_softmax(dim=1)
            loss = loss + TEMPERATURE**2 * F.kl_div(
                log_probabilities, objectives.to_tensor(teacher_probabilities), reduction="none"
            ).sum(dim=1)
        return objectives.compute_weighted_mean(loss, rows)
