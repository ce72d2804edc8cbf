"""Ablates each component of the training recipe, using only the training split of a CUB directory.

Each seed holds out a different third of the photos and trains on the rest, so three seeds query every photo once.
Example: python -m benchmarks.ablation ../shared/data/cub-30 ../shared/data/weights/yolo11n.pt WORK
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import typer

from benchmarks.measurement import print_markdown_table
from testkit import cub
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.evaluation import Evaluator

Overrides = dict[str, Any] | None
"""Dotted keys under `training`. None selects the pretrained model, without training."""

FOLD_COUNT = 3
METRICS = ("first_candidate", "three_candidates", "map_at_r")
HEADER = ["Percent", "First candidate", "Among three", "MAP@R", "Corrupted", "Five photos", "New species' MAP@R"]
FULL_RECIPE = {"augment.background_crop": 0.5, "warmup_steps": 3000, "gradient_norm": 1.0, "weight_average": 0.998}
"""Enables the components that are off by default. Every variant is applied on top of it."""
HEAD_VARIANTS: dict[str, Overrides] = {
    "Full recipe": {},
    "Pretrained encoder": None,
    "Neither stage": {"stage1.epochs": 0, "stage2.epochs": 0},
    "No stage 1": {"stage1.epochs": 0},
    "No stage 2": {"stage2.epochs": 0},
    "Triplet loss": {"stage2.loss": "triplet"},
    "Circle loss at scale 1": {"stage2.circle_scale": 1},
    "8 species a batch, at random": {"stage2.species_per_batch": 8, "stage2.confused_share": 0},
    "8 species a batch, confused together": {"stage2.species_per_batch": 8},
    "Linear head": {"head.kind": "linear"},
    "No whitening": {"head.shrinkage": 1000},
    "No augmentation": {"augment.views": 0},
    "Mild augmentation only": {"augment.harsh_share": 0},
    "No background crop": {"augment.background_crop": 0},
    "No warm-up": {"warmup_steps": 0},
    "No clipping": {"gradient_norm": 0},
    "No weight average": {"weight_average": 0},
}
TUNE_BLOCKS = {"tune": "blocks", "minutes": 1.25, "stage1.batch_size": 32, "stage2.species_per_batch": 8}
BACKBONE_VARIANTS: dict[str, dict[str, Any]] = {
    "Head": {},
    "Last two blocks": TUNE_BLOCKS,
    "Last two blocks, no part loss": TUNE_BLOCKS | {"part_loss": 0},
    "Last two blocks, no mixed precision": TUNE_BLOCKS | {"mixed_precision": False},
}
"""Variants that fine-tune the backbone. They cannot use cached features, so they get one seed and a short budget."""


class AblationStudy:
    def __init__(self, lake: Lake, work_directory: Path, photos: list[cub.CubPhoto]) -> None:
        self.lake, self._work_directory = lake, work_directory
        examples = open_snapshot(lake).read_table("training_set.examples")
        self.examples = cub.replace_column(examples, "use", ["train"] * len(examples))
        self.photo_indices = cub.find_photo_indices(lake, examples, photos)
        self.queries = cub.CubQueries(lake, photos)
        self.folds = np.arange(len(photos)) % FOLD_COUNT

    @cached_property
    def corrupted_queries(self) -> cub.CubQueries:
        return cub.CubQueries(self.lake, cub.write_corrupted_copies(self._work_directory, self.queries.photos))

    def train_variant(self, gallery: pa.Table, training_set: pa.Table, overrides: Overrides, seed: int) -> Evaluator:
        """Train on `training_set`, and return an evaluator of that model against `gallery`."""
        if overrides is None:
            return Evaluator.from_examples(self.lake, gallery, registry.get_pretrained_card(self.lake))
        settings = cub.override_settings(self.lake.settings.training, FULL_RECIPE | overrides | {"seed": seed})
        return Evaluator.from_examples(self.lake, gallery, cub.train_model(self.lake, training_set, settings))

    def score_fold(self, overrides: Overrides, fold: int) -> list[float]:
        """Return `METRICS` on the held-out `fold`, then the first-candidate accuracy on its corrupted copies."""
        training_set, query_mask = self.examples.filter(self.folds[self.photo_indices] != fold), self.folds == fold
        evaluator = self.train_variant(training_set, training_set, overrides, fold)
        clean = self.queries.score_model(evaluator, query_mask).compute_means()
        corrupted = self.corrupted_queries.score_model(evaluator, query_mask).compute_means()
        return [*(clean[metric] for metric in METRICS), corrupted["first_candidate"]]

    def score_backbone_variant(self, overrides: dict[str, Any]) -> list[str]:
        """Hold out fold 0, and train with part annotations on every crop."""
        photos = [self.queries.photos[index] for index in self.photo_indices]
        training_set = cub.set_part_annotations(self.examples, photos).filter(self.folds[self.photo_indices] != 0)
        evaluator = self.train_variant(training_set, training_set, overrides, 0)
        means = self.queries.score_model(evaluator, self.folds == 0).compute_means()
        steps = " + ".join(str(evaluator.card.steps[stage]) for stage in ("stage1", "stage2"))
        return [*(f"{100 * means[metric]:.1f}" for metric in METRICS), steps]

    def score_rare_species(self, overrides: Overrides, fold: int) -> list[float]:
        """Train with five photos for one third of the species, and with another third only in the gallery."""
        species = self.queries.species
        groups = np.array_split(np.random.default_rng(1).permutation(np.unique(species)), FOLD_COUNT)
        is_few_shot, is_new = np.isin(species, groups[fold]), np.isin(species, groups[fold - 1])
        in_gallery = self.folds != fold
        for name in groups[fold]:
            in_gallery[np.flatnonzero(in_gallery & (species == name))[cub.FEW_SHOT_PHOTO_COUNT :]] = False
        gallery = self.examples.filter(in_gallery[self.photo_indices])
        training_set = self.examples.filter((in_gallery & ~is_new)[self.photo_indices])
        evaluator = self.train_variant(gallery, training_set, overrides, fold)
        return [
            self.queries.score_model(evaluator, is_few_shot & ~in_gallery).compute_means()["first_candidate"],
            self.queries.score_model(evaluator, is_new & ~in_gallery).compute_means()["map_at_r"],
        ]

    def iter_head_rows(self) -> Iterator[list[str]]:
        for title, overrides in HEAD_VARIANTS.items():
            scores = [
                self.score_fold(overrides, fold) + self.score_rare_species(overrides, fold)
                for fold in range(FOLD_COUNT)
            ]
            yield [title, *(f"{mean:.1f}" for mean in 100 * np.mean(scores, axis=0))]


def main(cub_directory: Path, weights: Path, work_directory: Path, tuned: bool = False) -> None:
    photos = [photo for photo in cub.read_cub(cub_directory) if photo.is_training]
    study = AblationStudy(cub.build_lake(work_directory, photos, weights, "birds", ()), work_directory, photos)
    if tuned:
        rows = ([title, *study.score_backbone_variant(overrides)] for title, overrides in BACKBONE_VARIANTS.items())
        print_markdown_table([*HEADER[:4], "Steps"], rows)
    else:
        print_markdown_table(HEADER, study.iter_head_rows())


if __name__ == "__main__":
    typer.run(main)
