"""Which outputs are recomputed after each kind of change."""

import shutil
import time

import pytest

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner import staleness
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import create_backoff_predicate, plan_next_phase, request_weekly_work
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.stages.ingest import crops
from vsfg_pipeline.utils.errors import VsfgError

pytestmark = pytest.mark.slow

SPECIES_NAMES = list(SPECIES)[:3]
PARTITIONED_ASSETS = {name for name, spec in BUILD_SPECS.items() if spec.is_partitioned}
TRAINING_ASSETS = {name for name, spec in BUILD_SPECS.items() if spec.phase == "training"}


def add_card(lake, name, photos_per_species=2):
    """Add a batch inside the workspace, so that a copy of the workspace has its own originals."""
    for species in SPECIES_NAMES:
        for number in range(photos_per_species):
            draw_photo(lake.layout.root / name / species / f"{number}.jpg", species, (name, number))
    lake.batches.add(lake.layout.root / name, folder_labels=True)


@pytest.fixture(scope="module")
def built_lake(tmp_path_factory):
    lake = create_test_lake(tmp_path_factory.mktemp("built"), "training.augment.views=0")
    add_card(lake, "first", photos_per_species=20)
    add_card(lake, "second")
    run_pipeline(lake)
    assert not read_manifest(lake.layout, "stage2_model").skipped
    return lake


@pytest.fixture
def lake(built_lake, tmp_path):
    copy = Lake(shutil.copytree(built_lake.layout.root, tmp_path / "it's [a] café 鸟"))
    assert not get_asset_names(run_pipeline(copy)) & (PARTITIONED_ASSETS | TRAINING_ASSETS | {"faiss_index"})
    return copy


def get_asset_names(computed):
    return {asset for asset, _ in computed}


def read_counts(lake, asset, batch=None):
    return read_manifest(lake.layout, asset, batch).counts


def relabel_first_crop(lake, species="Grey Rarity"):
    (crop,) = query_rows(lake, "SELECT crop_id, picture_id FROM crops WHERE batch = 'second' ORDER BY path LIMIT 1")
    lake.decisions.add([Decision("label", crop["picture_id"], {"species": species}, REVIEW_SOURCE)])
    return crop["crop_id"]


def test_unchanged_lake_plans_no_builds(lake):
    assert plan_next_phase(StalenessResolver(lake), create_backoff_predicate(lake)) == []


def test_new_batch_builds_its_partitions_the_lake_tables_and_an_index_append(lake):
    before = read_manifest(lake.layout, "faiss_index")
    add_card(lake, "third")
    computed = run_pipeline(lake)
    assert {pair for pair in computed if pair[1]} == {(asset, "third") for asset in PARTITIONED_ASSETS}
    assert {"batch_ledger", "duplicates", "labels", "splits", "observations"} <= get_asset_names(computed)
    assert not get_asset_names(computed) & TRAINING_ASSETS
    index = read_manifest(lake.layout, "faiss_index")
    assert (index.counts["work"], index.counts["added"]) == ("append", 6)
    assert index.files["000.faiss"] == before.files["000.faiss"]
    assert verify_lake(lake) == []


@pytest.mark.parametrize("name", ["0.jpg", "new.jpg"], ids=["changed", "added"])
def test_only_the_changed_file_is_decoded(lake, name):
    draw_photo(lake.layout.root / "second" / SPECIES_NAMES[0] / name, SPECIES_NAMES[0], "another")
    assert {batch for _, batch in run_pipeline(lake)} == {"second", None}
    assert read_counts(lake, "detections", "second")["decoded"] <= 1
    assert read_counts(lake, "crops", "second")["decoded"] == 1
    assert read_counts(lake, "features", "second")["encoded"] == 1


def test_touched_file_rebuilds_only_raw_media(lake):
    (lake.layout.root / "second" / SPECIES_NAMES[0] / "0.jpg").touch()
    assert run_pipeline(lake) == {("raw_media", "second")}


def test_deleted_file_is_marked_missing_and_keeps_its_crop_and_label(lake, tmp_path):
    missing_path = lake.layout.root / "second" / SPECIES_NAMES[0] / "0.jpg"
    query = missing_path.rename(tmp_path / "query.jpg")
    assert not get_asset_names(run_pipeline(lake)) & {"features", "embeddings", "faiss_index"}
    status_query = (
        "SELECT m.status, species FROM media m JOIN crops USING (path) JOIN labels USING (crop_id) WHERE path = ?"
    )
    assert query_rows(lake, status_query, str(missing_path)) == [{"status": "missing", "species": SPECIES_NAMES[0]}]
    assert Workspace(lake.layout.root).search(query).results[0].path == str(missing_path)


def test_corrected_label_decodes_embeds_and_indexes_nothing(lake):
    crop_id = relabel_first_crop(lake)
    computed = run_pipeline(lake)
    assert {"labels", "species_gallery", "search_catalog", "observations"} <= get_asset_names(computed)
    assert not get_asset_names(computed) & (
        PARTITIONED_ASSETS | TRAINING_ASSETS | {"faiss_index", "batch_ledger", "duplicates"}
    )
    assert query_rows(lake, "SELECT species FROM labels WHERE crop_id = ?", crop_id) == [{"species": "Grey Rarity"}]


def test_index_setting_rebuilds_only_the_index_and_catalog(lake):
    update_config(lake.layout.config, ["index.kind=flat"])
    assert {"faiss_index"} <= get_asset_names(run_pipeline(lake)) <= {"faiss_index", "search_catalog"}
    assert read_counts(lake, "faiss_index")["work"] == "rebuild"


def test_detector_setting_reruns_detection_and_keeps_labels(tmp_path, shared_data):
    lake = create_test_lake(tmp_path)
    for photo in sorted((shared_data / "cub-30/images").glob("017*/*.jpg"))[:3]:
        (tmp_path / "second/Cardinal").mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, tmp_path / "second/Cardinal")
    lake.batches.add(tmp_path / "second", folder_labels=True)
    run_pipeline(lake)
    relabel_first_crop(lake)
    run_pipeline(lake)
    labels_query = "SELECT path, species FROM crops JOIN labels USING (crop_id) ORDER BY path"
    before = query_rows(lake, labels_query)
    update_config(lake.layout.config, [f"detector.weights={shared_data / 'weights/yolo11n.pt'}"])
    computed = get_asset_names(run_pipeline(lake))
    assert {"detections", "crops", "features", "embeddings", "faiss_index"} <= computed
    assert "raw_media" not in computed
    assert query_rows(lake, "SELECT count(*) AS n FROM crops WHERE w * h = 1") == [{"n": 0}]
    assert query_rows(lake, labels_query) == before
    assert [row["species"] for row in before] == ["Grey Rarity", "Cardinal", "Cardinal"]


def test_promoted_model_embeds_and_rebuilds_the_index_but_detects_nothing(lake):
    (other_card,) = (card for card in registry.list_cards(lake) if card.id != registry.get_serving_model(lake).id)
    registry.promote_model(lake, other_card)
    computed = run_pipeline(lake)
    assert {("embeddings", "first"), ("embeddings", "second"), ("identifications", "first")} <= computed
    assert not get_asset_names(computed) & {"raw_media", "detections", "crops", "features", "stage1_model"}
    assert read_counts(lake, "faiss_index")["work"] == "rebuild"
    assert query_rows(lake, "SELECT DISTINCT model FROM identifications") == [{"model": other_card.id}]


def test_failed_batch_does_not_block_others_and_is_retried(lake, monkeypatch):
    def build_or_fail(context, build=crops.build_crops):
        if context.batch.name == "bad":
            raise VsfgError("Simulated read error.")
        build(context)

    add_card(lake, "bad")
    add_card(lake, "good")
    with monkeypatch.context() as patch:
        patch.setattr(crops, "build_crops", build_or_fail)
        computed = run_pipeline(lake, keep_going=True)
    assert ("identifications", "good") in computed
    assert get_status(StalenessResolver(lake)).failed == [("crops", ["bad"], "Simulated read error.")]

    assert plan_next_phase(StalenessResolver(lake), create_backoff_predicate(lake)) == []
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 61)
        assert [
            request.batches for request in plan_next_phase(StalenessResolver(lake), create_backoff_predicate(lake))
        ] == [("bad",)]
    assert {batch for _, batch in run_pipeline(lake)} == {"bad", None}
    assert get_status(StalenessResolver(lake)).failed == []


def test_unreachable_directory_changes_nothing(lake):
    before = query_rows(lake, "FROM media ORDER BY path")
    (lake.layout.root / "second").rename(lake.layout.root / "elsewhere")
    assert run_pipeline(lake) == set()
    assert query_rows(lake, "FROM media ORDER BY path") == before
    assert [batch["reachable"] for batch in get_status(StalenessResolver(lake)).batches] == [True, False]

    lake.batches.add(lake.layout.root / "elsewhere", "second")
    assert not get_asset_names(run_pipeline(lake)) & PARTITIONED_ASSETS
    assert len(query_rows(lake, "FROM media WHERE path LIKE '%elsewhere%'")) == 6


def test_removed_batch_is_not_searched_and_keeps_its_decisions(lake):
    crop_id = relabel_first_crop(lake)
    lake.batches.remove("second")
    run_pipeline(lake)
    query = lake.layout.root / "second" / SPECIES_NAMES[0] / "0.jpg"
    assert not [item for item in Workspace(lake.layout.root).search(query, k=100).results if "second" in item.path]
    assert verify_lake(lake) == []
    lake.batches.add(lake.layout.root / "second")
    run_pipeline(lake)
    assert query_rows(lake, "SELECT species FROM labels WHERE crop_id = ?", crop_id) == [{"species": "Grey Rarity"}]


def test_weekly_run_builds_only_deferred_outputs(lake):
    add_card(lake, "third")
    run_pipeline(lake)
    assert {item.asset for item in get_status(StalenessResolver(lake)).waiting} == {"training_set", "identifications"}
    request_weekly_work(lake)
    assert {("stage2_model", None), ("identifications", "first"), ("faiss_index", None)} <= run_pipeline(lake)
    assert read_manifest(lake.layout, "faiss_index").facts["appended"] == 0
    request_weekly_work(lake)
    assert run_pipeline(lake) == set()


def test_deferred_outputs_are_due_after_a_week(lake, monkeypatch):
    relabel_first_crop(lake, SPECIES_NAMES[1])
    run_pipeline(lake)
    monkeypatch.setattr(staleness, "WEEK_SECONDS", 0)
    assert {("training_set", None), ("identifications", "first")} <= run_pipeline(lake)


def test_corrupt_derived_file_is_detected_and_rebuilt(lake):
    path = read_manifest(lake.layout, "embeddings", "second").get_path(lake.layout, "vectors.parquet")
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:100] + bytes(50) + original_bytes[150:])
    assert verify_lake(lake) == [f"{path} is damaged. `vsfg run` rebuilds it."]
    assert run_pipeline(lake) == {("embeddings", "second")}
    assert path.read_bytes() == original_bytes
    assert verify_lake(lake) == []
