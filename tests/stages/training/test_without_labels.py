"""SimCLR as stage 1, pairing by individual, and label-free evaluation."""

import shutil

import numpy as np
import pytest
import torch

from testkit.cub import override_settings, replace_column, train_model
from testkit.workspace import build_asset, create_test_lake, query_rows, run_pipeline
from tests.stages.training.conftest import configure_lake
from tests.stages.training.support import create_trainer
from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.head import EmbeddingHead
from vsfg_pipeline.planner.scheduling import request_training
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.examples import select_examples
from vsfg_pipeline.stages.training.instance_retrieval import evaluate_instance_retrieval

pytestmark = pytest.mark.slow  # The module trains its own lake.

SIMCLR = ["training.stage1.loss=simclr", "training.augment={views: 4, harsh_share: 1}", "promotion.min_groups=10"]
MLP_HEAD = {"head.kind": "linear", "head.hidden": 512, "stage1.learning_rate": 1e-3}


@pytest.fixture(scope="module")
def trained_lake(tmp_path_factory, drawn_photos):
    lake = create_test_lake(tmp_path_factory.mktemp("unlabelled"), "encoder.image_size=64", *SIMCLR)
    lake.batches.add(drawn_photos[0])
    run_pipeline(lake)
    return lake


@pytest.fixture
def lake(trained_lake, tmp_path):
    return Lake(shutil.copytree(trained_lake.layout.root, tmp_path / "lake"))


def score_instance_retrieval(lake, examples, head):
    return evaluate_instance_retrieval(lake, examples, registry.get_pretrained_card(lake), head, ()).values.mean()


def test_unlabelled_lake_trains_evaluates_and_promotes(lake, examples):
    card = registry.get_serving_model(lake)
    assert card.kind == "trained" and not card.species and "stage2" not in card.steps
    assert card.scores["same_item"] > score_instance_retrieval(lake, examples, EmbeddingHead()) + 0.05
    assert (
        "Finding the same item changes by +"
        in lake.store.get_record(registry.PROMOTION_DECISION_RECORD, card.id)["reason"]
    )
    (score,) = query_rows(lake, "FROM evaluation.scores")
    assert score["low"] < score["value"] == card.scores["same_item"] <= score["high"]
    held_out = {row["picture_id"] for row in examples.to_pylist() if row["use"] == "validation"}
    assert len(held_out) >= 10 and not held_out & registry.load_training_picture_ids(lake, card)
    assert not run_pipeline(lake)


def test_adding_labels_enables_stage2_and_species_evaluation(lake, drawn_photos):
    lake.batches.add(drawn_photos[0], folder_labels=True)
    request_training(lake)
    run_pipeline(lake)
    card = registry.get_serving_model(lake)
    assert card.species == sorted(SPECIES) and card.steps["stage2"] and {"same_item", "map_at_r"} <= set(card.scores)
    assert "MAP@R changes by +" in lake.store.get_record(registry.PROMOTION_DECISION_RECORD, card.id)["reason"]


def test_simclr_improves_retrieval_with_random_mlp_head(shared_data, tmp_path):
    """Uses real photos, because drawn birds are too similar for a gain above chance."""
    lake = create_test_lake(tmp_path, "encoder.image_size=64", *SIMCLR)
    lake.batches.add(shared_data / "clothing" / "train")
    build_asset(lake, "training_set")
    examples = open_snapshot(lake).read_table("training_set.examples")
    trainer = create_trainer(lake, examples, MLP_HEAD | {"stage1.epochs": 100})
    before = score_instance_retrieval(lake, examples, trainer.module.to_head())
    curve = trainer.train_stage("stage1")
    head = trainer.module.to_head()
    assert head.hidden.shape == (192, 512) and head.project.shape == (512, 128) and head.whiten is None
    assert curve[-1][1] < curve[0][1] / 2 and score_instance_retrieval(lake, examples, head) > before + 0.05
    expected = trainer.module.project_features(trainer.module.whiten_features(torch.tensor(trainer.features[0])))
    assert head.embed(trainer.features[0]) == pytest.approx(expected.detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("tune", [{"tune": "blocks", "blocks": 0}, {"tune": "backbone"}], ids=["frozen", "trained"])
def test_simclr_trains_gem_exponent_of_resnet(lake, examples, tune):
    lake = configure_lake(
        lake, "encoder={name: resnet18.a1_in1k, image_size: 32, pooling: gem}", "runtime.backend=torch"
    )
    changes = MLP_HEAD | tune | {"stage1.epochs": 1, "stage1.batch_size": 8, "stage1.backbone_learning_rate": 1e-4}
    card = train_model(lake, examples.slice(0, 30), override_settings(lake.settings.training, changes))
    tuned, pretrained = (
        registry.load_model(lake, model_card).network.build_encoder().state_dict()
        for model_card in (card, registry.get_pretrained_card(lake))
    )
    changed = {name for name in tuned if not torch.equal(tuned[name], pretrained[name])}
    assert "power" in changed and ("network.conv1.weight" in changed) == (len(changed) > 1) == (
        tune["tune"] == "backbone"
    )


def test_pairing_by_individual_needs_no_species_labels(lake, examples, drawn_photos):
    """Each drawn species is labelled as one individual."""
    directories = [path.split("/")[-1] for path in examples["folder"].to_pylist()]
    labelled = replace_column(examples, "individual", directories)
    assert "stage2" not in create_trainer(lake, labelled, {}).steps
    trainer = create_trainer(lake, labelled, {"stage2.pair_by": "individual", "stage2.learning_rate": 2e-3})
    before = score_instance_retrieval(lake, labelled, trainer.module.to_head())
    trainer.train_stage("stage2")
    assert score_instance_retrieval(lake, labelled, trainer.module.to_head()) > 1.25 * before


def test_unlabelled_crops_are_capped_and_gentle_folders_affect_only_their_views(lake, examples):
    capped = configure_lake(lake, "training.max_unlabelled_crops=50")
    assert len(select_examples(open_snapshot(capped), capped.settings)) == 50 < len(examples)
    name = min(SPECIES)
    default, gentle = (
        create_trainer(lake, examples, {"augment.gentle_folders": names}) for names in ([], [name.lower()])
    )
    is_gentle = np.array([path.endswith(name) for path in gentle.samples.rows["folder"].to_pylist()])
    assert is_gentle.any() and np.array_equal((default.features != gentle.features).any(axis=(0, 2)), is_gentle)


def test_a_student_needs_no_labels(lake):
    run_pipeline(lake := configure_lake(lake, "training.distil={enabled: true, image_size: 32, epochs: 1}"))
    student = registry.get_card(lake, open_snapshot(lake).get_manifest("student_model").facts["model"])
    assert student.curves["distil"] and student.scores["same_item"] > 0


@pytest.mark.parametrize("settings", [{"head": {"hidden": 8}}, {"stage1": {"loss": "simclr"}, "augment": {"views": 0}}])
def test_untrainable_settings_are_rejected(settings):
    with pytest.raises(ValueError, match=r"training\.(head\.kind|augment\.views)"):
        TrainingSettings(**settings)
