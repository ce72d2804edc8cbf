"""Training, promotion and rollback as the pipeline runs them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.stages.training.conftest import configure_lake
from vsfg_pipeline.config.training import PromotionSettings
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import request_training, request_weekly_work
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.assets import training_set
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.stages.training.examples import build_training_set
from vsfg_pipeline.stages.training.promotion import MetricChange, compare_models, decide_promotion
from vsfg_pipeline.utils.errors import VsfgError


def get_asset_names(computed):
    return {asset for asset, _ in computed}


def add_photos(lake, directory, count, **options):
    for name in SPECIES:
        for number in range(count):
            draw_photo(directory / name / f"{number}.jpg", name, (directory.name, number))
    lake.batches.add(directory, **options)


def test_first_run_trains_promotes_and_writes_model_card(trained_lake):
    lake = trained_lake
    card, snapshot = registry.get_serving_model(lake), open_snapshot(lake)
    assert card.kind == "trained" and card.species == sorted(SPECIES) and card.licence == "apache-2.0"
    assert card.data_version == snapshot.get_manifest("training_set").version
    assert card.config["training"]["stage2"]["circle_scale"] == 80 and card.scores["map_at_r"] > 0.5
    assert snapshot.get_manifest("species_gallery").facts["model"] == card.id
    trained = query_rows(
        lake, "SELECT picture_id FROM crops JOIN splits USING (crop_id) WHERE split = 'train' AND trainable"
    )
    assert registry.load_training_picture_ids(lake, card) == {row["picture_id"] for row in trained}
    assert not run_pipeline(lake)


@pytest.mark.slow
def test_training_is_skipped_with_too_few_labels_and_ignores_predictions(tmp_path):
    lake = create_test_lake(tmp_path / "lake")
    add_photos(lake, tmp_path / "few", 2, folder_labels=True)
    add_photos(lake, tmp_path / "unlabelled", 8)
    run_pipeline(lake)
    assert len(query_rows(lake, "FROM identifications")) >= 50
    manifest = open_snapshot(lake).get_manifest("training_set")
    assert "Too few labels" in manifest.skipped and manifest.counts["train"] == 12
    assert registry.get_serving_model(lake).kind == "pretrained"
    lake.batches.add(tmp_path / "unlabelled", folder_labels=True)
    assert "stage2_model" in get_asset_names(run_pipeline(lake))


@pytest.mark.slow
def test_new_labels_are_deferred_to_weekly_run_and_roles_are_respected(lake, tmp_path):
    first = registry.get_serving_model(lake)
    for role in ("train", "gallery", "query"):
        add_photos(lake, tmp_path / role, 3, folder_labels=True, role=role)
    (tmp_path / "query" / "Blue Tindle" / "broken.jpg").write_bytes(b"no photo")
    assert "training_set" not in get_asset_names(run_pipeline(lake))
    request_weekly_work(lake)
    run_pipeline(lake)
    second = registry.get_card(lake, open_snapshot(lake).get_manifest("stage2_model").facts["model"])
    trained_ids = registry.load_training_picture_ids(lake, second)
    batches = {
        row["batch"]
        for row in query_rows(lake, "SELECT batch, picture_id FROM crops")
        if row["picture_id"] in trained_ids
    }
    assert second.id != first.id and batches == {"birds", "train"}
    (field,) = query_rows(
        lake, "FROM evaluation.scores WHERE queries = 'field' AND stratum = 'all' AND measure = 'recall_at_10'"
    )
    results = Evaluator.from_examples(
        lake, open_snapshot(lake).read_table("training_set.examples"), second
    ).evaluate_field()
    hits = results.measures["recall_at_10"]
    assert hits[~results.has_crop].tolist() == [0] and hits[results.has_crop].mean() > 0.8
    assert field["count"] == 19 and field["value"] == pytest.approx(hits.sum() / 19, abs=1e-4)


@pytest.mark.slow
def test_rollback_persists_and_does_not_rerun_detection(lake):
    trained = registry.get_serving_model(lake)
    assert registry.roll_back_promotion(lake).kind == "pretrained"
    request_training(lake)
    computed = get_asset_names(run_pipeline(lake))
    assert {"stage2_model", "embeddings", "faiss_index"} <= computed and not {"detections", "features"} & computed
    assert registry.get_serving_model(lake).kind == "pretrained" and len(registry.list_cards(lake)) == 2
    with pytest.raises(VsfgError, match="nothing to roll back"):
        registry.roll_back_promotion(lake)
    registry.promote_model(lake, trained)
    assert registry.get_serving_model(lake) == trained


@pytest.mark.slow
def test_rollback_persists_when_an_upgrade_retrains(lake, monkeypatch):
    registry.roll_back_promotion(lake)
    run_pipeline(lake)
    monkeypatch.setitem(
        BUILD_SPECS, "training_set", replace(training_set, build=build_upgraded_training_set, code_version=99)
    )
    run_pipeline(lake)
    assert registry.get_serving_model(lake).kind == "pretrained" and len(registry.list_cards(lake)) == 3
    assert "which was rolled back" in open_snapshot(lake).get_manifest("promoted_model").notes[0]


def build_upgraded_training_set(context):
    build_training_set(context)
    context.facts["release"] = "next"


@pytest.mark.slow
def test_rebuilding_derived_directory_does_not_retrain(lake):
    trained = registry.get_serving_model(lake)
    shutil.rmtree(lake.layout.derived)
    assert "stage1_model" not in get_asset_names(run_pipeline(lake))
    assert registry.get_serving_model(lake) == trained
    request_training(lake)
    assert "stage1_model" in get_asset_names(run_pipeline(lake))


@pytest.mark.slow
def test_rejected_model_is_reassessed_when_promotion_settings_change(lake):
    registry.roll_back_promotion(lake)
    lake = configure_lake(lake, "training.augment.views=0", "promotion.min_groups=500")
    run_pipeline(lake)
    assert registry.get_serving_model(lake).kind == "pretrained"
    assert "too few to compare" in open_snapshot(lake).get_manifest("promoted_model").notes[0]
    assert "stage2_model" not in get_asset_names(run_pipeline(configure_lake(lake, "promotion.min_groups=20")))
    assert registry.get_serving_model(lake).steps["views"] == 0


def test_comparison_excludes_groups_that_either_model_trained_on(lake):
    examples, trained = open_snapshot(lake).read_table("training_set.examples"), registry.get_serving_model(lake)
    assert compare_models(lake, examples, trained, registry.get_pretrained_card(lake)).promoted
    assert not compare_models(lake, examples, trained, trained).promoted
    (lake.layout.models / trained.id / registry.PICTURES_FILENAME).write_text(
        json.dumps(examples["picture_id"].to_pylist())
    )
    for pair in [(trained, registry.get_pretrained_card(lake)), (registry.get_pretrained_card(lake), trained)]:
        assert compare_models(lake, examples, *pair).reason.startswith("0 validation groups")


@pytest.mark.parametrize(
    ("gains", "groups", "rules", "reason"),
    [
        ([0.05] * 30, range(30), {}, None),
        ([0.005] * 30, range(30), {}, "promotion.margin"),
        ([0.05] * 30, [0, 1, 2] * 10, {}, "promotion.min_groups"),
        ([0.0] * 25 + [0.1] * 100, [*range(25), *[25] * 100], {}, "promotion.margin"),
        ([-0.1] * 3 + [0.2] * 27, range(30), {}, "rare classes lose 10.0"),
        ([0.05] * 30, range(30), {"automatic": False}, "promotion.automatic"),
    ],
)
def test_promotion_rules(gains, groups, rules, reason):
    change = MetricChange.from_gains("MAP@R", np.array(gains), np.array(groups), np.arange(len(gains)) < 3)
    decision = decide_promotion([change], PromotionSettings(**rules))
    assert decision.promoted == (reason is None) and (reason or "+5.0 points") in decision.reason


@pytest.mark.parametrize(("groups", "gain", "promoted"), [(30, -0.01, True), (30, -0.05, False), (5, -0.05, True)])
def test_promotion_requires_one_gain_and_no_large_regression(groups, gain, promoted):
    changes = [MetricChange("Finding the same item", 30, 0.1, 0), MetricChange("MAP@R", groups, gain, 0)]
    assert (
        decide_promotion(changes, PromotionSettings()).promoted
        == decide_promotion(changes[::-1], PromotionSettings()).promoted
        == promoted
    )


def test_promotion_is_scoped_to_encoder_settings(lake):
    trained, other = registry.get_serving_model(lake), configure_lake(lake, "encoder.image_size=64")
    assert (
        registry.get_serving_model(other) == registry.get_pretrained_card(other) != registry.get_pretrained_card(lake)
    )
    with pytest.raises(VsfgError, match="other encoder settings"):
        registry.promote_model(other, trained)
    assert registry.get_serving_model(configure_lake(lake, "encoder.image_size=96")) == trained


@pytest.mark.parametrize("name", [registry.CARD_FILENAME, registry.HEAD_FILENAME])
@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_corrupt_model_file_is_reported_and_can_be_rolled_back(lake, name, corrupt):
    corrupt(lake.layout.models / registry.get_serving_model(lake).id / name)
    with pytest.raises(VsfgError, match=f"{name} is missing or damaged"):
        registry.load_model(lake, registry.get_serving_model(lake)).embed(np.ones((1, 192)))
    assert registry.roll_back_promotion(lake).kind == "pretrained"


@pytest.mark.slow
def test_distilled_student_learns_and_can_be_promoted(lake):
    teacher = registry.get_serving_model(lake)
    lake = configure_lake(lake, "training.distil={enabled: true, image_size: 64, epochs: 6}")
    assert "stage1_model" not in get_asset_names(run_pipeline(lake))
    student = registry.get_card(lake, open_snapshot(lake).get_manifest("student_model").facts["model"])
    losses = [loss for _, loss in student.curves["distil"]]
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    assert (
        student.teacher == teacher.id == registry.get_serving_model(lake).id and student.scores["first_candidate"] > 0.5
    )
    registry.promote_model(lake, student)
    computed = get_asset_names(run_pipeline(lake))
    assert {"features", "faiss_index"} <= computed and not {"detections", "stage1_model"} & computed
    assert {row["model"] for row in query_rows(lake, "FROM identifications")} == {student.id}
