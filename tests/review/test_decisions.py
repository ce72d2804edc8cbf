import subprocess
from contextlib import suppress

import httpx
import pytest
from filelock import FileLock

from testkit.workspace import BIN_DIRECTORY, build_asset, find_free_port, run_pipeline, wait_until
from tests.review.support import ObserverClient, to_target
from tests.stages.curation.support import AMBER, BLUE, ROSY, fetch_rows
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.review import actions, queues
from vsfg_pipeline.review.items import TargetPayload
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.taxonomy.names import NAME_RULE_RECORD

ACTIVE_DECISIONS_QUERY = "SELECT kind, made_by, made_at FROM decisions WHERE source = 'review' AND retracted_at IS NULL"


def find_stale_outputs(lake):
    resolver = StalenessResolver(lake, scan_seconds=0)
    return {(spec.name, batch) for spec, batch in iter_outputs(lake) if resolver.get_staleness(spec, batch).reasons}


def get_input_versions(lake):
    resolver = StalenessResolver(lake, scan_seconds=0)
    return {(spec.name, batch): resolver.get_input_versions(spec, batch) for spec, batch in iter_outputs(lake)}


def get_subjects(observer, tile):
    return observer.get(f"/frames/{tile['picture_id']}")["subjects"]


def test_frame_and_its_boxes_show_the_latest_count(ana, client):
    tile, session = ana.find_burst()["tiles"][0], ReviewSession(client.lake)
    for target, count in ((to_target(tile) | {"box": None}, 44), (to_target(tile), 4)):
        actions.submit_labels(session, actions.LabelRequest(targets=[target], count=count), "Ana")
    assert {subject["count"] for subject in get_subjects(ana, tile)} == {4}


@pytest.mark.slow
def test_each_decision_kind_makes_exactly_its_assets_stale(ana, client, lake_copy):
    run_pipeline(lake_copy)
    session, tiles = ReviewSession(lake_copy), ana.find_burst()["tiles"]
    label_outputs, crop_outputs = {("static_objects", None), ("labels", None)}, {("crops", "card")}
    first, second = (TargetPayload(**tile) for tile in ana.list_items("pairs")[0]["tiles"])
    drawn = to_target(tiles[0]) | {"box": [0.01, 0.01, 0.2, 0.2]}

    def create_label_action(target, species="", **fields):
        return lambda: actions.submit_labels(
            session, actions.LabelRequest(targets=[target | {"species": species}], **fields), "Ana"
        )

    for run_action, expected in [
        (
            lambda: actions.mark_checked(
                session, "static", [TargetPayload(**ana.list_items("static")[0]["tiles"][0])], "Ana"
            ),
            set(),
        ),
        (lambda: actions.submit_pair_decision(session, first, second, True, "Ana"), {("duplicates", None)}),
        (create_label_action(to_target(tiles[0]), BLUE), label_outputs),
        (
            create_label_action(to_target(tiles[0]), count=3, attributes={"sex": "F"}, parts={"eye": (0.5, 0.5)}),
            label_outputs,
        ),
        (create_label_action(to_target(ana.list_items("empty")[-1]["tiles"][0]), "blank"), label_outputs),
        (lambda: actions.submit_spelling_rule(session, "Amber Pipwik", AMBER, "Ana"), label_outputs),
        (create_label_action(to_target(tiles[1]), "blank"), label_outputs | crop_outputs),
        (create_label_action(drawn), crop_outputs),
        (create_label_action(drawn | {"box": [0.7, 0.01, 0.2, 0.2]}, ROSY), label_outputs | crop_outputs),
    ]:
        before = get_input_versions(lake_copy)
        run_action()
        assert {
            output for output, inputs in get_input_versions(lake_copy).items() if inputs != before[output]
        } == expected
    assert find_stale_outputs(lake_copy) == label_outputs | crop_outputs | {("duplicates", None)}

    # The run publishes what the overlay showed, without decoding or encoding any other batch.
    computed = run_pipeline(lake_copy)
    assert {batch for asset, batch in computed if asset in ("crops", "features")} == {"card"}
    assert not {"raw_media", "detections"} & {asset for asset, _ in computed}
    labels_query = "SELECT species, sex, parts FROM crops LEFT JOIN labels USING (crop_id) WHERE picture_id = ?"
    assert set(fetch_rows(lake_copy, labels_query, tiles[0]["picture_id"])) == {
        (BLUE, "female", '{"eye":[0.5,0.5]}'),
        (ROSY, None, None),
        (None, None, None),
    }
    assert fetch_rows(
        lake_copy, "SELECT count FROM labels.frames WHERE picture_id = ? AND taxon = ?", tiles[0]["picture_id"], BLUE
    ) == [(3,)]
    assert fetch_rows(lake_copy, "SELECT status FROM crops WHERE crop_id = ?", tiles[1]["crop_id"]) == [("rejected",)]
    assert fetch_rows(
        lake_copy, "SELECT species FROM crops JOIN labels USING (crop_id) WHERE file LIKE '%Pipwik%'"
    ) == [(AMBER,)]
    counts = queues.count_queue_items(ReviewSession(lake_copy))
    assert (counts["static"], counts["spelling"], counts["boxless"]) == (0, 0, 1)

    # The latest decision on a pair merges or splits its cluster, and the pair leaves the queue.
    cluster_count_query = "SELECT count(DISTINCT coalesce(duplicate_of, crop_id)) FROM crops WHERE picture_id IN (?, ?)"
    assert fetch_rows(lake_copy, cluster_count_query, first.picture_id, second.picture_id) == [(1,)]
    actions.submit_pair_decision(session, second, first, False, "Ben")
    build_asset(lake_copy, "duplicates")
    assert fetch_rows(lake_copy, cluster_count_query, first.picture_id, second.picture_id) == [(2,)]
    queued_pairs = [
        {tile.picture_id for tile in item.tiles}
        for item in queues.get_queue_page(ReviewSession(lake_copy), "pairs", limit=20).items
    ]
    assert queued_pairs and {first.picture_id, second.picture_id} not in queued_pairs


def test_label_and_rejection_appear_in_search_immediately(ana, client):
    def search_species():
        (answer,) = client.service.searcher.search([Query(crop_id=query, k=100)])
        return {result.crop_id: result.species for result in answer.results}

    query, (labeled, rejected) = ana.list_items("unknowns")[0]["tiles"][0]["crop_id"], ana.find_burst()["tiles"]
    before = search_species()
    assert (before[labeled["crop_id"]], before[rejected["crop_id"]]) == (None, None)
    ana.post(
        "label",
        targets=[to_target(labeled) | {"species": "rosy_fenwhistle"}, to_target(rejected) | {"species": "blank"}],
    )
    assert search_species()[labeled["crop_id"]] == ROSY and rejected["crop_id"] not in search_species()
    ana.post("undo")
    assert search_species() == before


@pytest.mark.parametrize("first, second", [(AMBER, BLUE), (AMBER, "blank"), ("blank", AMBER)])
def test_disagreement_is_a_conflict_until_overruled(ana, ben, client, first, second):
    tiles = ana.find_burst()["tiles"]
    ana.submit_labels(tiles, ROSY)
    ana.submit_labels(tiles, first)  # An observer's correction of their own label is no conflict.
    ben.submit_labels(tiles, second)
    (conflict,) = ana.list_items("conflicts")
    assert f"{first} (Ana)" in conflict["question"] and f"{second} (Ben)" in conflict["question"]
    assert [statement["by"] for statement in get_subjects(ana, tiles[0])[0]["statements"]] == ["Ana", "Ana", "Ben"]

    ObserverClient(client, "Chloé").submit_labels(conflict["tiles"], second, queue="conflicts")
    assert not ana.list_items("conflicts")
    subject = get_subjects(ana, tiles[0])[0]
    assert (subject["status"], subject["label"]) == (("rejected", None) if second == "blank" else ("kept", second))


def test_conflict_on_a_frame_without_crops_can_be_overruled(ana, ben):
    tile = ana.list_items("empty")[-1]["tiles"][0]
    ana.submit_labels([tile], "blank")
    ben.submit_labels([tile], ROSY)
    (conflict,) = ana.list_items("conflicts")
    ana.submit_labels(conflict["tiles"], "blank", queue="conflicts")
    assert not ana.list_items("conflicts")


def test_undo_retracts_one_whole_action_of_the_same_author(ana, ben, client):
    earlier_action = ana.submit_labels(ana.find_burst()["tiles"], "blank")
    ana.submit_labels(ana.list_items("unknowns")[0]["tiles"], BLUE)
    assert ben.send("undo", action=earlier_action).status_code == 400
    ana.post("undo", action=earlier_action)
    assert [tuple(row)[:2] for row in client.lake.store.fetch_all(ACTIVE_DECISIONS_QUERY)] == [("label", "Ana")]
    assert ana.send("undo", action=earlier_action).status_code == 400


def test_typo_is_rejected_unless_new_name_is_set(ana, client):
    def get_completions(typed):
        return [(completion["name"], completion["match"]) for completion in ana.get("/names", typed=typed)]

    assert get_completions("bl ti") == get_completions("TIND") == [(BLUE, "start")]
    assert get_completions("blue_tindle") == [(BLUE, "exact")] and get_completions("Blue Tindel") == [(BLUE, "slip")]
    tiles = ana.find_burst()["tiles"]
    response = ana.send("label", targets=[to_target(tiles[0]) | {"species": "Blue Tindel"}])
    assert response.status_code == 400 and BLUE in response.json()["detail"]
    ana.submit_labels(tiles, "Blue Tindel", new_name=True)
    assert get_completions("blue tindel")[0] == ("Blue Tindel", "exact")
    ana.submit_labels(ana.list_items("unknowns")[0]["tiles"], BLUE)  # The similar name is still a species.
    ana.post("undo")
    ana.post("undo")
    assert not client.lake.store.get_records(NAME_RULE_RECORD)


def test_drawn_box_appears_in_its_frame_and_adds_no_queue_item(ana):
    before = ana.get_counts()
    (tile,) = ana.list_items("boxless")[0]["tiles"]
    ana.submit_labels(
        [tile | {"box": [0.8, 0.2, 0.21, 0.3]}], ROSY, attributes={"age": "Juv."}, parts={"bill": [0.9, 0.3]}
    )
    drawn = get_subjects(ana, tile)[0]
    assert (drawn["box"], drawn["label"], drawn["attributes"]) == ([0.8, 0.2, 0.2, 0.3], ROSY, {"age": "juvenile"})
    assert drawn["parts"] == {"bill": [0.9, 0.3]}
    ana.submit_labels(ana.list_items("static")[0]["tiles"], AMBER)
    assert ana.get_counts() == before | {"boxless": 0, "static": 0, "empty": 3}


@pytest.mark.parametrize(
    "target, fields",
    [
        ({"picture_id": "'; DROP TABLE boxes; --"}, {}),
        ({"frame_ms": 500}, {}),
        ({"box": [0.5, 0.5, 0.9, 0.1]}, {}),
        ({"box": [0.5, 0.5, 0, 0]}, {}),
        ({"box": ["NaN", 0, 1, 1]}, {}),
        ({"species": "=SUM(A1)"}, {"new_name": True}),
        ({"species": "x" * 201}, {}),
        ({}, {"attributes": {"sex": "purple"}}),
        ({}, {"count": 0}),
        ({}, {"parts": {"eye": [2, 0]}}),
    ],
)
def test_one_invalid_field_rejects_the_whole_action(ana, client, target, fields):
    valid_target = to_target(ana.find_burst()["tiles"][0]) | {"species": AMBER}
    response = ana.send("label", targets=[valid_target, valid_target | target], **fields)
    assert response.status_code in (400, 422) and response.json()["detail"]
    assert not client.lake.store.fetch_all(ACTIVE_DECISIONS_QUERY)


@pytest.mark.slow
def test_decision_is_accepted_during_a_run_and_survives_a_killed_server(ana, lake_copy):
    tiles, port = ana.find_burst()["tiles"], find_free_port()
    # With no search catalog, the server starts without loading a model.
    (lake_copy.layout.get_output_directory("search_catalog") / "manifest.json").unlink()
    command = [BIN_DIRECTORY / "vsfg", "-w", lake_copy.layout.root, "serve", "--port", str(port)]

    def is_server_ready():
        with suppress(httpx.TransportError):
            return client.get("/api/review").is_success

    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            wait_until(is_server_ready)
            locks = [
                FileLock(lake_copy.layout.get_lock_path(spec.name, batch))
                for spec, batch in iter_outputs(lake_copy, BUILD_SPECS.values())
            ]
            for lock in locks:
                lock.acquire()
            ObserverClient(client, "Zoë 李").submit_labels(tiles, "blank")
        finally:
            server.kill()
    stored = lake_copy.store.fetch_all(ACTIVE_DECISIONS_QUERY)
    assert sorted(row["kind"] for row in stored) == ["label"] * 2 + ["verdict"] * 2
    assert len({row["made_at"] for row in stored}) == 1 and stored[0]["made_by"] == "Zoë 李"
    assert not lake_copy.store.check_integrity()
