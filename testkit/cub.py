"""Reads a data set in the CUB layout, ingests its training photos, and trains and scores models on them."""

import hashlib
import json
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from testkit.corruptions import corrupt_photo
from testkit.workspace import run_pipeline
from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.workspace import init_workspace, open_workspace
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.search.subjects import QuerySubject, extract_subjects
from vsfg_pipeline.stages.training.evaluation import EvaluationResults, Evaluator
from vsfg_pipeline.stages.training.model_export import store_model
from vsfg_pipeline.stages.training.trainer import Trainer
from vsfg_pipeline.taxonomy.spelling import clean_name
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.hashing import compute_digest

FEW_SHOT_PHOTO_COUNT = 5


class CubPhoto(NamedTuple):
    path: Path
    species: str
    is_training: bool
    size: tuple[int, int]
    box: Box
    """The ground-truth box, normalized to 0..1."""
    parts: dict[str, tuple[float, float]]
    """The position of each visible part, normalized to 0..1."""


def read_cub(directory: Path) -> list[CubPhoto]:
    def read_rows(filename: str) -> list[list[str]]:
        return [line.split() for line in (directory / filename).read_text(encoding="utf-8").splitlines()]

    is_training = {id_: flag == "1" for id_, flag in read_rows("train_test_split.txt")}
    pixel_boxes = {id_: values for id_, *values in read_rows("bounding_boxes.txt")}
    part_names = {id_: " ".join(words) for id_, *words in read_rows("parts/parts.txt")}
    pixel_parts = defaultdict(list)
    for id_, part_id, x, y, visible in read_rows("parts/part_locs.txt"):
        if visible == "1":
            pixel_parts[id_].append((part_names[part_id], float(x), float(y)))
    photos = []
    for id_, file in read_rows("images.txt"):
        with Image.open(path := directory / "images" / file) as image:
            box = Box(*(float(value) / side for value, side in zip(pixel_boxes[id_], image.size * 2, strict=True)))
            parts = {name: (x / image.width, y / image.height) for name, x, y in pixel_parts[id_]}
            photos.append(CubPhoto(path, clean_name(path.parent.name), is_training[id_], image.size, box, parts))
    return photos


def build_lake(
    work_directory: Path, photos: Sequence[CubPhoto], weights: Path, profile: str, assignments: Sequence[str]
) -> Lake:
    """Run the pipeline on the training split of `photos`, labelled by directory name."""
    batch_directory = work_directory / "train"
    for photo in photos:
        if photo.is_training and not (copy := batch_directory / photo.path.parent.name / photo.path.name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(photo.path, copy)
    root, assignments = work_directory / Path(profile).stem, [f"detector.weights={weights}", *assignments]
    lake = open_workspace(root, assignments) if root.exists() else init_workspace(root, profile, assignments)
    lake.batches.add(batch_directory, folder_labels=True)
    run_pipeline(lake)
    return lake


def write_corrupted_copies(work_directory: Path, photos: Sequence[CubPhoto]) -> list[CubPhoto]:
    (directory := work_directory / "corrupted").mkdir(parents=True, exist_ok=True)
    copies = [photo._replace(path=directory / photo.path.name) for photo in photos]
    for index, (photo, copy) in enumerate(zip(photos, copies, strict=True)):
        if not copy.path.exists():
            corrupt_photo(Image.open(photo.path), index).save(copy.path, quality=90)
    return copies


class CubQueries:
    """Query photos outside the lake, cropped as by `vsfg search`. Their features are cached per backbone."""

    def __init__(self, lake: Lake, photos: Sequence[CubPhoto]) -> None:
        self.photos = photos
        self.species = np.array([photo.species for photo in photos])
        self.subjects: list[QuerySubject] = []
        results = extract_subjects([photo.path for photo in photos], lake.settings, lake.settings.crops)
        for photo, result in zip(photos, results, strict=True):
            if not isinstance(result, QuerySubject):
                raise SystemExit(f"Cannot read the query photo {photo.path}: {result}")
            self.subjects.append(result)

    def score_model(self, evaluator: Evaluator, mask: np.ndarray | None = None) -> EvaluationResults:
        """Score the model of `evaluator` on the queries that `mask` selects, or on all."""
        rows = np.arange(len(self.photos)) if mask is None else np.flatnonzero(mask)
        model = registry.load_model(evaluator.lake, evaluator.card)
        crops = [self.subjects[row].crop for row in rows]
        keys = [hashlib.sha256(crop).hexdigest() for crop in crops]
        crop_by_key = dict(zip(keys, crops, strict=True))
        features, _ = get_cached_features(
            evaluator.lake,
            f"{evaluator.card.backbone.key}-queries",
            keys,
            lambda missing_keys: model.extract_features(crop_by_key[key] for key in missing_keys),
        )
        nulls = pa.nulls(len(rows))
        columns = {"species": self.species[rows], "group_id": rows, "station": nulls, "infrared": nulls}
        return evaluator.score_queries(pa.table(columns), np.ones(len(rows), bool), features)


def train_model(lake: Lake, examples: pa.Table, settings: TrainingSettings) -> ModelCard:
    """Train both stages on `examples` as the training assets do, and store the model."""
    digest = compute_digest(examples.to_pydict())
    trainer = Trainer(lake, examples, digest, settings, registry.get_pretrained_card(lake))
    return store_model(trainer, {stage: trainer.train_stage(stage) for stage in ("stage1", "stage2")})


def override_settings(settings: TrainingSettings, overrides: dict[str, Any]) -> TrainingSettings:
    """Return a copy of `settings` with `overrides`, whose keys are dotted paths under `training`."""
    values = settings.model_dump()
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    return TrainingSettings(**values)


def replace_column(table: pa.Table, name: str, values: Sequence[object] | np.ndarray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))


def find_photo_indices(lake: Lake, examples: pa.Table, photos: Sequence[CubPhoto]) -> np.ndarray:
    """Return the index in `photos` of each example's source photo."""
    index_by_filename = {photo.path.name: index for index, photo in enumerate(photos)}
    path_by_id = dict(open_snapshot(lake).connection.execute("SELECT picture_id, path FROM media").fetchall())
    return np.array([index_by_filename[Path(path_by_id[id_]).name] for id_ in examples["picture_id"].to_pylist()])


def set_part_annotations(examples: pa.Table, photos: Sequence[CubPhoto | None]) -> pa.Table:
    """Return `examples` with the parts of the corresponding photos. A photo of None gives a null."""
    return replace_column(examples, "parts", [json.dumps(photo.parts) if photo else None for photo in photos])
