"""The trainer in each of its modes, on drawn birds with real pretrained weights."""

import json
import shutil

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from safetensors.torch import load_file

from testkit.cub import override_settings, replace_column, train_model
from tests.stages.training.conftest import configure_lake
from tests.stages.training.support import create_trainer
from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training import budget, loop
from vsfg_pipeline.stages.training.threads import limit_opencv_threads
from vsfg_pipeline.stages.training.trainer import resolve_training_settings
from vsfg_pipeline.utils.errors import VsfgError

SHORT_RUN = {"stage1.epochs": 1, "stage1.batch_size": 24, "stage2.epochs": 1}


@pytest.fixture
def birds(lake, examples, drawn_photos):
    """The drawn bird of each example."""
    bird_by_path = {str(photo.path): photo.birds[0] for photo in drawn_photos[1]}
    path_by_crop = dict(open_snapshot(lake).connection.execute("SELECT crop_id, path FROM crops").fetchall())
    return [bird_by_path[path_by_crop[crop_id]] for crop_id in examples["crop_id"].to_pylist()]


def train_weights(lake, examples, changes):
    shutil.rmtree(lake.layout.cache / "checkpoints")
    trainer = create_trainer(lake, examples, changes)
    trainer.train_stage("stage1")
    trainer.train_stage("stage2")
    return trainer.module.export_weights()


def are_weights_equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.slow
def test_both_stages_reduce_loss_and_are_deterministic(lake, examples):
    trainer = create_trainer(lake, examples, {})
    for stage in trainer.build_stages():

        def compute_loss(stage=stage):
            return sum(
                stage.compute_loss(stage.sample_batch(rng), rng).item() for rng in map(np.random.default_rng, range(20))
            )

        before = compute_loss()
        trainer.train_stage(stage.name)
        assert compute_loss() < 0.95 * before
    first = train_weights(lake, examples, {})
    assert are_weights_equal(first, train_weights(lake, examples, {}))
    assert not are_weights_equal(first, train_weights(lake, examples, {"seed": 1}))


@pytest.mark.parametrize(
    "change", [{"warmup_steps": 9}, {"gradient_norm": 1}, {"weight_average": 0.9}, {"stage2.loss": "triplet"}], ids=str
)
@pytest.mark.slow
def test_each_optimization_setting_changes_weights(lake, examples, change):
    assert not are_weights_equal(train_weights(lake, examples, {}), train_weights(lake, examples, change))


@pytest.mark.parametrize("changes", [{"weight_average": 0.9}, {"tune": "blocks", **SHORT_RUN}], ids=["head", "blocks"])
@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(lake, examples, changes, monkeypatch):
    reference = create_trainer(lake, examples, changes)
    curve, steps = reference.train_stage("stage1"), reference.steps["stage1"]
    shutil.rmtree(lake.layout.cache / "checkpoints")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    real_step, calls = loop._TrainingState.step, []

    def step_until_killed(*arguments):
        calls.append(True)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real_step(*arguments)

    monkeypatch.setattr(loop._TrainingState, "step", step_until_killed)
    with pytest.raises(KeyboardInterrupt):
        create_trainer(lake, examples, changes).train_stage("stage1")
    monkeypatch.setattr(budget, "measure_seconds", lambda function: 1e6)  # A second measurement would differ.
    resumed = create_trainer(lake, examples, changes)
    assert resumed.train_stage("stage1") == curve
    assert len(calls) == steps + 1
    assert are_weights_equal(resumed.module.export_weights(), reference.module.export_weights())
    finished = create_trainer(lake, examples, changes)  # As after a kill between the last step and publishing.
    assert finished.train_stage("stage1") == curve and len(calls) == steps + 1
    assert are_weights_equal(finished.module.export_weights(), reference.module.export_weights())


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["empty", "cut", "one bit"],
)
@pytest.mark.slow
def test_corrupt_checkpoint_is_reported_and_stage_restarts(lake, examples, corrupt, capsys):
    (first := create_trainer(lake, examples, {})).train_stage("stage1")
    (path,) = (lake.layout.cache / "checkpoints" / "stage1").iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    (path.parent / ".half-written").touch()
    (second := create_trainer(lake, examples, {})).train_stage("stage1")
    assert f"{path} is corrupt" in capsys.readouterr().err
    assert are_weights_equal(first.module.export_weights(), second.module.export_weights()) and list(
        path.parent.iterdir()
    ) == [path]


def test_lake_contains_no_pickle(trained_lake):
    files = [path for path in trained_lake.layout.lake.rglob("*") if path.is_file()]
    weights = [path for path in files if path.suffix == ".safetensors"]
    assert {"stage1", "stage2", "stage1_model", registry.get_serving_model(trained_lake).id} <= {
        path.parent.name for path in weights
    }
    assert all(load_file(path) for path in weights)
    # A pickle starts with its protocol number, and torch.save wraps one in a zip file.
    pickled = (b"PK\3\4", *(bytes([0x80, protocol]) for protocol in range(2, 6)))
    assert not [path for path in files if path not in weights and path.read_bytes().startswith(pickled)]


def test_opencv_thread_limit_is_restored():
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(2)
    try:
        with limit_opencv_threads():
            assert cv2.getNumThreads() == 1
        assert cv2.getNumThreads() == 2
    finally:
        cv2.setNumThreads(thread_count)


def test_auto_tuning_on_gpu_selects_blocks_with_stabilizing_defaults():
    on_gpu = resolve_training_settings(TrainingSettings(gradient_norm=5), gpu=True)
    assert (on_gpu.tune, on_gpu.warmup_steps, on_gpu.gradient_norm, on_gpu.weight_average) == ("blocks", 3000, 5, 0.998)
    assert resolve_training_settings(TrainingSettings(), gpu=False) == TrainingSettings(tune="head")
    assert resolve_training_settings(TrainingSettings(tune="blocks"), gpu=True) == TrainingSettings(tune="blocks")


def test_time_budget_limits_views_and_steps(lake, examples, monkeypatch):
    monkeypatch.setattr(budget, "measure_seconds", lambda function: 1.0)
    ample, short = (create_trainer(lake, examples, {"minutes": minutes}) for minutes in (10, 0.1))
    assert ample.view_count == 2 and sum(ample.steps.values()) > 50
    assert short.view_count == 0 and 4 <= sum(short.steps.values()) <= 6


@pytest.mark.parametrize(("tune", "first_block"), [("blocks", 10), ("backbone", 0)])
@pytest.mark.slow
def test_tuned_backbone_weights_are_stored_and_loaded(lake, examples, birds, tune, first_block):
    marked = replace_column(examples, "parts", [json.dumps(bird.parts) for bird in birds])
    changes = {"tune": tune, **SHORT_RUN} | (
        {"head.kind": "none", "stage1.batch_size": 96} if tune == "backbone" else {}
    )
    trainer = create_trainer(lake, marked, changes)
    before = trainer.module.export_weights()
    trainer.train_stage("stage1")
    changed = {name for name, value in trainer.module.export_weights().items() if not torch.equal(value, before[name])}
    assert {int(name.split(".")[3]) for name in changed if ".blocks." in name} == set(range(first_block, 12))
    assert "part_probe" in changed and any("patch_embed" in name for name in changed) == (tune == "backbone")
    if tune == "blocks":
        card = train_model(lake, marked, override_settings(lake.settings.training, changes))
        assert card.backbone.key != card.base == registry.get_pretrained_card(lake).base
        tuned, pretrained = (
            registry.load_model(lake, model_card).network.build_encoder().state_dict()
            for model_card in (card, trainer.base_card)
        )
        assert {name for name in tuned if not torch.equal(tuned[name], pretrained[name])} == {
            name.removeprefix("encoder.") for name in changed if name.startswith("encoder.")
        }


@pytest.mark.slow
def test_parts_are_located_after_twenty_marked_crops(lake, examples, birds):
    lake = configure_lake(lake, "encoder.image_size=192", "runtime.backend=torch", "training.augment.views=0")
    rows = np.flatnonzero(np.array(examples["use"].to_pylist()) == "train")
    names = {"bill": "beak", "eye": "left eye"}
    marks = [json.dumps({names.get(part, part): point for part, point in bird.parts.items()}) for bird in birds]
    marked = replace_column(
        examples, "parts", [points if row in rows[:20] else None for row, points in enumerate(marks)]
    )
    model = registry.load_model(lake, train_model(lake, marked, lake.settings.training))
    assert model.card.parts == ["bill", "eye", "wing"]
    predictions = [
        model.locate_parts(crop) for crop in iter_crop_images(lake, examples["crop_id"].take(rows[20:]).to_pylist())
    ]
    for part in model.card.parts:
        expected = np.array([birds[row].parts[part] for row in rows[20:]])
        error = np.linalg.norm([points[part] for points in predictions] - expected, axis=1)
        assert (
            np.median(error) < 0.1
            and np.median(error) < np.median(np.linalg.norm(expected - expected.mean(0), axis=1)) / 2
        )


@pytest.mark.slow
def test_attribute_pairing_increases_distance_between_sexes(lake, examples, birds):
    sexed = replace_column(examples, "sex", [bird.sex for bird in birds])

    def measure_distance_across_sexes(pairing):
        changes = {"stage2.attribute_pairing": pairing, "stage2.learning_rate": 3e-3, "stage2.epochs": 60}
        trainer = create_trainer(lake, sexed, changes)
        trainer.train_stage("stage2")
        vectors, samples = trainer.module.to_head().embed(trainer.features[0]), trainer.samples
        sex = samples.attributes[:, 1]
        return (1 - vectors @ vectors.T)[(samples.species[:, None] == samples.species) & (sex[:, None] != sex)].mean()

    assert measure_distance_across_sexes(True) > 1.2 * measure_distance_across_sexes(False)


@pytest.mark.parametrize(("column", "label", "weight"), [("occlusion", "heavy", 0.3), ("pose", "Flying", 0.8)])
def test_pose_and_occlusion_weight_the_loss(lake, examples, column, label, weight):
    first = examples["use"].to_pylist().index("train")
    labelled = replace_column(examples, column, [label if row == first else None for row in range(len(examples))])

    def compute_loss(table, rows):
        stage = create_trainer(lake, table, {"augment.views": 0}).build_stages()[0]
        return stage.compute_loss(np.array(rows), np.random.default_rng(0)).item()

    expected = (weight * compute_loss(examples, [0]) + compute_loss(examples, [1])) / (weight + 1)
    assert compute_loss(labelled, [0, 1]) == pytest.approx(expected, rel=1e-4)


def test_a_species_with_one_crop_trains(lake, examples):
    lone = examples.filter(pc.field("use") == "train").slice(0, 1)
    card = train_model(
        lake, pa.concat_tables([examples, replace_column(lone, "species", ["Lone Bird"])]), lake.settings.training
    )
    assert "Lone Bird" in card.species
    vectors = registry.load_model(lake, card).embed(np.random.default_rng(0).normal(size=(5, 192)))
    assert vectors.dtype == np.float32 and np.allclose(vectors, l2_normalize(vectors))


def test_divergence_raises_error(lake, examples):
    trainer = create_trainer(lake, examples, {})
    trainer.module.project.data[0] = torch.inf
    with pytest.raises(VsfgError, match="diverged"):
        trainer.train_stage("stage1")
