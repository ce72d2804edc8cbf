"""Retention deletes expired models and temporary files, and nothing else."""

import os
import time

import pytest
from filelock import FileLock

from testkit.disk_usage import PHOTO_DATA, simulate_nights
from testkit.workspace import run_pipeline
from tests.maintenance.support import fetch_sqlite_rows, read_directory_contents
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.retention import DAY_SECONDS, prune_expired_files


def age_files(directory, days):
    for path in directory.rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * DAY_SECONDS,) * 2)


def create_empty_files(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    return paths


def test_old_models_are_deleted_and_remaining_rollbacks_work(lake, tmp_path):
    published, ids = registry.get_serving_model(lake), [f"trained-{week:02}" for week in range(20)]
    head = registry.load_model(lake, published).head.to_arrays()
    for week, id_ in enumerate(ids):
        backbone = published.backbone.model_copy(update={"tuned": id_})
        card = published.model_copy(update={"id": id_, "created": f"2999-01-{week:02}", "backbone": backbone})
        registry.save_model(lake, card, head, [])
        create_empty_files(
            lake.layout.reports / f"{id_}-lake.html", lake.layout.cache / f"features/{backbone.key}.sqlite"
        )
        if week < 10:
            registry.promote_model(lake, card)
    initial_contents = read_directory_contents(lake.layout.lake)

    age_files(tmp_path, 29)
    prune_expired_files(lake)
    assert read_directory_contents(lake.layout.lake).keys() == initial_contents.keys()

    age_files(tmp_path, 2)
    prune_expired_files(lake)
    assert set(ids).intersection(card.id for card in registry.list_cards(lake)) == {*ids[4:10], *ids[15:]}
    assert registry.is_stored(lake, published.id)  # Search uses this model until the next run.
    assert {path.name[:10] for path in lake.layout.reports.glob("*-lake.html")} == {*ids[4:10], *ids[15:]}
    cached_backbone_keys = {path.name[:20] for path in lake.layout.cache.glob("features/*.sqlite")}
    assert cached_backbone_keys == {registry.get_card(lake, id_).backbone.key for id_ in (published.id, *ids[8:10])}
    pretrained = registry.get_pretrained_card(lake).id
    assert [registry.roll_back_promotion(lake).id for _ in range(7)] == [*ids[8:3:-1], published.id, pretrained]


def test_only_expired_temporary_files_are_deleted(lake, tmp_path, monkeypatch):
    monkeypatch.setenv("VSFG_CACHE", str(user_cache := tmp_path / "user cache"))
    layout, digest = lake.layout, "0123456789abcdef0123"
    expired_paths = create_empty_files(
        layout.cache / "checkpoints/stage1/checkpoint.safetensors",
        layout.cache / "spill/block",
        layout.cache / f"features/{digest}-views.sqlite",
        layout.cache / f"features/{digest}-views.sqlite-wal",
        layout.models / "trained-unfinished/backbone.safetensors",
        layout.models / registry.get_serving_model(lake).id / f".{digest}.tmp.json",
        layout.get_lock_path("run-killed"),
        user_cache / f"openvino/{digest}/model.bin",
    )
    retained_paths = create_empty_files(
        layout.inbox / "card/.IMG_1.tmp.JPG",
        layout.models / "my notes/why.txt",
        user_cache / "weights/yolo11n.pt/yolo11n.pt",
        user_cache / "openvino/mine/model.bin",
    )
    crops = fetch_sqlite_rows(layout.archive, "SELECT * FROM crops")

    with FileLock(held_lock := layout.get_lock_path("run-working")):
        age_files(tmp_path, 400)
        (recent_path,) = create_empty_files(user_cache / f"openvino/{digest[::-1]}/model.bin")
        prune_expired_files(lake)
        assert [path for path in (*retained_paths, held_lock, recent_path) if not path.exists()] == []

    assert [path for path in expired_paths if path.exists()] == []
    assert fetch_sqlite_rows(layout.archive, "SELECT * FROM crops") == crops
    assert time.time() - (layout.models / registry.get_serving_model(lake).id).stat().st_mtime < DAY_SECONDS


@pytest.mark.slow
def test_disk_usage_other_than_photo_data_is_bounded(tmp_path):
    """Simulate four weekly runs. Dagster is bypassed, because the retention of its history is tested separately."""
    *_, early, late = simulate_nights(
        tmp_path, range(0, 4 * 7, 7), run_pipeline, ["keeping.days=1", "keeping.models=1"]
    )

    assert late[PHOTO_DATA] > early[PHOTO_DATA]
    for category in ("models", "reports", "other"):
        assert 0 < late[category] < 1.15 * early[category], category
