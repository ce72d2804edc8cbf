"""Trains a head on cached features, the last blocks or the whole backbone, through both stages."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.config.training import NON_RECIPE_FIELDS, TrainingSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.head import EmbeddingHead
from vsfg_pipeline.models.runtime.backends import select_backend
from vsfg_pipeline.stages.embedding.features import get_features
from vsfg_pipeline.stages.training import budget
from vsfg_pipeline.stages.training.augment import Augmenter
from vsfg_pipeline.stages.training.augment_cache import generate_views, get_harsh_view_mask, get_view_features
from vsfg_pipeline.stages.training.checkpoints import Checkpoint
from vsfg_pipeline.stages.training.embedding_module import (
    EmbeddingModule,
    build_tunable_encoder,
    compute_species_prototypes,
    initialize_head,
)
from vsfg_pipeline.stages.training.loop import LossCurve, TrainingStage, count_completed_steps, run_training_loop
from vsfg_pipeline.stages.training.objectives import StageObjectives
from vsfg_pipeline.stages.training.part_probe import fit_part_probe
from vsfg_pipeline.stages.training.samples import TrainingSamples
from vsfg_pipeline.stages.training.threads import limit_threads
from vsfg_pipeline.stages.training.torchrun.worker import TrainingTask, train_in_processes
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.hashing import compute_digest

MAX_VIEWS_TIME_FRACTION = 0.7  # Maximum fraction of the time budget spent encoding cached views.
BACKBONE_TUNING_DEFAULTS = {"warmup_steps": 3000, "gradient_norm": 1.0, "weight_average": 0.998}
"""Stabilize backbone tuning under `tune: auto` and in distillation. The values are part of `Trainer.key`."""
SINGLE_PROCESS_DEFAULTS = {"processes": 1, "machines": 1}


def resolve_training_settings(settings: TrainingSettings, gpu: bool) -> TrainingSettings:
    """Resolve `tune: auto` to `blocks` on a GPU, else to `head`, which takes seconds and always uses one process."""
    if settings.tune == "auto" and gpu:
        defaults = {name: getattr(settings, name) or value for name, value in BACKBONE_TUNING_DEFAULTS.items()}
        return settings.model_copy(update={"tune": "blocks", **defaults})
    if settings.tune in ("auto", "head"):
        return settings.model_copy(update={"tune": "head", **SINGLE_PROCESS_DEFAULTS})
    return settings


class Trainer:
    """Runs the training stages. Each run starts from the pretrained weights, so replaced labels have no effect."""

    def __init__(
        self, lake: Lake, examples: pa.Table, data_version: str, settings: TrainingSettings, base_card: ModelCard
    ) -> None:
        self.lake, self.examples, self.data_version, self.base_card = lake, examples, data_version, base_card
        gpu = select_backend(lake.settings.runtime) == "cuda"
        self.settings = resolve_training_settings(settings, gpu)
        self.tunes_backbone = self.settings.tune != "head"
        self.device = "cuda" if gpu and self.tunes_backbone else "cpu"
        self.network = registry.load_model(lake, base_card).network
        self.samples = TrainingSamples.from_examples(
            lake, examples.filter(pc.field("use") == "train"), settings, self.network
        )
        self.key = compute_digest(
            data_version, base_card.backbone.key, self.settings.model_dump(exclude=NON_RECIPE_FIELDS)
        )
        self._thread_count = CPU_COUNT if self.tunes_backbone else 1

    def build_stages(self) -> list[TrainingStage]:
        """Return the stages that the available labels allow."""
        return self.objectives.build_stages()

    def train_stage(self, name: str) -> LossCurve:
        """Train the stage `name`, resuming from its checkpoint if any. Return the loss curve, empty without steps."""
        if not self.steps.get(name):
            return []
        (stage,) = (stage for stage in self.build_stages() if stage.name == name)
        steps, run_digest = self.steps[name], compute_digest(self.key, self.steps, self.view_count)
        checkpoint = Checkpoint.for_stage(self.lake.layout, name, run_digest)
        if self.settings.processes * self.settings.machines > 1 and count_completed_steps(checkpoint) < steps:
            pinned = self.lake.settings.model_copy(update={"training": self.settings})
            task = TrainingTask(
                stage=name,
                steps=steps,
                run_digest=run_digest,
                device=self.device,
                backbone=self.base_card.backbone,
                settings=pinned,
            )
            train_in_processes(self.lake.layout, task, self.module, self.samples)
        with limit_threads(self._thread_count):
            return run_training_loop(self.module, stage, steps, self.settings, checkpoint)

    @cached_property
    def steps(self) -> dict[str, int]:
        """The step count of each stage that fits the time budget."""

        def measure_steps() -> dict[str, int]:
            seconds = 60 * self.settings.minutes * (1 - MAX_VIEWS_TIME_FRACTION if self.view_count else 1)
            # CPU processes share one machine's cores, so they add no throughput.
            seconds *= self.settings.machines * (self.settings.processes if self.device == "cuda" else 1)
            stages = self.build_stages()
            with limit_threads(self._thread_count):
                return budget.allocate_steps(stages, self.module, seconds)

        return budget.load_or_measure_steps(self.lake, self.key, measure_steps)

    @cached_property
    def view_count(self) -> int:
        """The number of cached views per crop: `augment.views`, reduced to fit the time budget.

        A tuned backbone needs views only for SimCLR's initial whitening. SimCLR always gets at least one.
        """
        settings = self.settings

        def measure_view_count() -> dict[str, int]:
            rows = np.resize(np.arange(len(self.samples)), budget.TIMED_CROPS)
            augmenter, rngs = Augmenter(settings.augment, self.network.size), np.random.default_rng(0).spawn(len(rows))
            seconds = budget.measure_seconds(
                lambda: list(self.network.pooled.map(generate_views(self.samples, augmenter, rows, True, rngs)[0]))
            )
            max_views = MAX_VIEWS_TIME_FRACTION * 60 * settings.minutes / (seconds / len(rows) * len(self.samples))
            return {"views": min(settings.augment.views, max(int(max_views), int(settings.is_self_supervised)))}

        whitens_views = settings.is_self_supervised and settings.head.kind != "none" and not settings.head.hidden
        if not settings.augment.views or (self.tunes_backbone and not whitens_views):
            return 0
        return budget.load_or_measure_steps(self.lake, f"{self.key}-views", measure_view_count)["views"]

    @cached_property
    def features(self) -> np.ndarray:
        """Pretrained backbone features, of shape (views, crops, channels). View 0 is the unaugmented crop."""
        stored = get_features(self.lake, self.base_card, self.samples.crop_ids)[0]
        views = np.empty((1 + self.view_count, *stored.shape), stored.dtype)
        views[0], augment, seed = stored, self.settings.augment, self.settings.seed
        for index, harsh in enumerate(get_harsh_view_mask(self.view_count, augment).tolist()):
            views[1 + index] = get_view_features(
                self.lake, self.base_card.backbone, self.samples, augment, seed, index, harsh
            )
        return views

    @cached_property
    def module(self) -> EmbeddingModule:
        features = self.features
        with limit_threads(1):
            head = initialize_head(features, self.samples, self.settings)
        return self.create_module(head, self.settings.part_loss > 0)

    @cached_property
    def objectives(self) -> StageObjectives:
        return StageObjectives(self.module, self.samples, self.settings, None if self.tunes_backbone else self.features)

    def create_module(self, head: EmbeddingHead, with_parts: bool) -> EmbeddingModule:
        encoder = build_tunable_encoder(self.network, self.settings) if self.tunes_backbone else None
        probe = fit_part_probe(self.network, self.samples) if encoder and with_parts and self.samples.parts else None
        prototypes = compute_species_prototypes(head, self.features[0], self.samples.species)
        return EmbeddingModule(head, prototypes, encoder, probe).to(self.device)
