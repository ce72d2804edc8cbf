import pytest
from fastapi.testclient import TestClient

from testkit.workspace import create_test_lake, run_pipeline
from tests.review.support import ObserverClient, to_target
from tests.stages.curation.support import AMBER, BLUE, ROSY
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.review import queues
from vsfg_pipeline.review.grids import GridBuilder
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.web.app import create_app


def list_files(item):
    return [tile["file"] for tile in item["tiles"]]


def create_session(client, section, **settings):
    lake = Lake(client.lake.layout.root)
    changed = getattr(lake.settings, section).model_copy(update=settings)
    lake.settings = lake.settings.model_copy(update={section: changed})
    return ReviewSession(lake)


def test_each_special_case_is_in_its_queue(ana):
    assert list_files(ana.list_items("unknowns")[0]) == ["odd/stranger.jpg"]
    assert [(list_files(item), item["names"]) for item in ana.list_items("unpinned")] == [(["odd/two.jpg"] * 2, [BLUE])]
    assert [(list_files(item), item["names"]) for item in ana.list_items("boxless")] == [(["odd/boxless.jpg"], [ROSY])]
    assert [item["names"] for item in ana.list_items("spelling")] == [["Amber Pipwik", AMBER]]
    assert [len(item["tiles"]) for item in ana.list_items("static")] == [6]
    assert {len(item["tiles"]) for item in ana.list_items("pairs")} == {2}
    mislabeled = ana.list_items("doubts")[0]
    assert (list_files(mislabeled), mislabeled["tiles"][0]["label"], mislabeled["candidates"][0]["species"]) == (
        ["odd/wrong.jpg"],
        ROSY,
        BLUE,
    )
    assert sum(len(item["tiles"]) for item in ana.list_items("empty")) == ana.get_counts()["empty"] == 3 + 6


def test_unknown_crop_is_queued_and_gets_no_species_from_its_visit(ana, client):
    with client.service.lock_snapshot() as snapshot:
        rows = snapshot.query("SELECT crop_id FROM identifications WHERE unknown").to_pylist()
    flagged_ids, items = {row["crop_id"] for row in rows}, ana.list_items("recent")
    unlabeled = {tile["crop_id"]: tile["unknown"] for item in items for tile in item["tiles"]}
    assert unlabeled == {crop_id: crop_id in flagged_ids for crop_id in unlabeled}
    assert set(unlabeled.values()) == {False, True}
    queued_ids = {tile["crop_id"] for item in ana.list_items("unknowns") for tile in item["tiles"] if not tile["label"]}
    assert queued_ids == flagged_ids & set(unlabeled)
    unknown_items = [item for item in items if all(tile["unknown"] for tile in item["tiles"])]
    assert unknown_items
    for item in unknown_items:
        assert item["unknown"] and not item["context"] and item["candidates"][0]["probability"] <= 0.1


def test_visits_are_paged_least_certain_first_with_context_and_reading_records_nothing(ana, client):
    items = ana.list_items("recent")
    assert len(items) == ana.get_counts()["recent"] > 6
    page = ana.get("/queues/recent", offset=2, limit=3)
    assert (page["total"], page["items"]) == (len(items), items[2:5])
    assert ana.get("/queues/recent", offset=len(items))["offset"] == 0

    with client.service.lock_snapshot() as snapshot:
        stored = {row["crop_id"]: row for row in snapshot.query("FROM identifications").to_pylist()}
    predictions = [[stored[tile["crop_id"]] for tile in item["tiles"]] for item in items]
    certainty = [
        max(sum(row["probability"] for row in visit if row["species"] == name) for name in (AMBER, BLUE, ROSY))
        / len(visit)
        for visit in predictions
    ]
    assert certainty == sorted(certainty)
    burst = next(item for item in items if len(set(list_files(item))) == 2 and not item["unknown"])
    assert "visit" in [adjustment["kind"] for adjustment in burst["context"]]
    assert any(row["probability"] != row["without_context"] for row in burst["candidates"])
    assert not client.lake.store.fetch_all("SELECT * FROM decisions WHERE source = 'review' AND retracted_at IS NULL")


def decide_item(observer, queue, item):
    tiles = item["tiles"]
    if queue == "pairs":
        return observer.post("pair", first=to_target(tiles[0]), second=to_target(tiles[1]), same=False)["action"]
    if queue == "spelling":
        return observer.post("spelling", written=item["names"][0], means=item["names"][1])["action"]
    if queue in ("static", "boxless"):
        return observer.post("check", queue=queue, targets=[to_target(tile) for tile in tiles])["action"]
    name = {"empty": "blank", "doubts": tiles[0]["label"], "unknowns": "unknown"}.get(queue, BLUE)
    return observer.submit_labels(tiles, name, queue=queue)


@pytest.mark.parametrize(
    "queue", ["recent", "unknowns", "doubts", "unpinned", "boxless", "spelling", "pairs", "static", "empty"]
)
def test_decided_item_leaves_the_queue_and_returns_on_undo(ana, queue):
    before = [list_files(item) for item in ana.list_items(queue)]
    action = decide_item(ana, queue, ana.list_items(queue)[0])
    assert [list_files(item) for item in ana.list_items(queue)] == before[1:]
    ana.post("undo", action=action)
    assert [list_files(item) for item in ana.list_items(queue)] == before


def test_frames_with_people_are_hidden_from_queues_by_default(ana, client):
    (grid,) = ana.post("grid")["items"]
    assert "odd/handled.jpg" not in list_files(grid) + [
        file for item in ana.list_items("recent") for file in list_files(item)
    ]
    page = queues.get_queue_page(create_session(client, "service", show_people=True), "recent", limit=20)
    (person_tile,) = [tile for item in page.items for tile in item.tiles if tile.file == "odd/handled.jpg"]
    assert client.get(f"/api/review/frames/{person_tile.picture_id}").status_code == 404

    person_tile, other_tile = ana.list_items("unpinned")[0]["tiles"]
    ana.submit_labels([person_tile], "human")
    assert other_tile["crop_id"] not in [tile["crop_id"] for tile in ana.post("grid")["items"][0]["tiles"]]


def test_recent_queue_holds_the_latest_batches_and_overflow_tiles_become_others(ana, client):
    session = create_session(client, "review", recent_hours=1e-9, grid_size=4)
    counts = queues.count_queue_items(session)
    assert counts["earlier"] > counts["recent"]
    assert counts["earlier"] + counts["recent"] == ana.get_counts()["recent"]
    (static_item,) = queues.get_queue_page(session, "static").items
    assert (len(static_item.tiles), len(static_item.others)) == (4, 2)


@pytest.mark.slow
def test_refresh_reidentifies_old_batches(ana, lake_copy):
    def get_stale_reasons():
        return (
            StalenessResolver(lake_copy, scan_seconds=0).get_staleness(BUILD_SPECS["identifications"], "card").reasons
        )

    run_pipeline(lake_copy)
    page = ObserverClient(TestClient(create_app(lake_copy), "http://127.0.0.1"), "Ana")
    page.submit_labels(ana.find_burst()["tiles"], "Newcomer")
    run_pipeline(lake_copy)
    assert get_stale_reasons()
    page.post("refresh")
    assert not get_stale_reasons()


def test_workspace_without_a_run_has_empty_queues(tmp_path):
    session = ReviewSession(create_test_lake(tmp_path))
    assert not any(queues.count_queue_items(session).values())
    assert not queues.get_queue_page(session, "recent").items and not GridBuilder(session).build_next_page({}).items
