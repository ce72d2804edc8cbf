import csv
import io
import shutil
from collections import Counter
from datetime import datetime, timedelta

import pytest

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.web.support import post_search, serve_lake, update_settings
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.planner import staleness
from vsfg_pipeline.planner.failures import FailureRecord, write_failure
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.web import service
from vsfg_pipeline.web.last_run import GROUP_TITLES


def get_notices(client):
    return {notice["title"]: notice for notice in client.get("/api/overview/run").json()["notices"]}


def test_empty_workspace_responds_and_loads_its_first_run(tmp_path, station_lake, query_photo):
    with serve_lake(lake := create_test_lake(tmp_path)) as client:
        for path in ("run", "stations", "timeline", "model"):
            assert client.get(f"/api/overview/{path}").status_code == 200
        assert client.get("/api/usage").json()["searches"] == 0
        assert client.get("/health").json()["crops"] == 0
        assert "vsfg run" in client.post("/api/exports/csv").json()["detail"]
        assert (response := post_search(client, query_photo)).status_code == 503 and "vsfg run" in response.json()[
            "detail"
        ]

        lake.batches.add(query_photo.parent)
        client.get("/api/overview/run")
        assert not lake.layout.derived.exists()
        run_pipeline(lake)
        client.service.refresh()
        assert post_search(client, query_photo).json()["results"][0]["path"] == str(query_photo)
        assert client.get("/api/overview/stations").json()["unreviewed"] == 1


def test_run_notices_are_built_without_scanning_directories(mutable_client, monkeypatch):
    lake = mutable_client.lake
    monkeypatch.setattr(staleness, "compute_listing_version", None)
    assert all(
        "card" in line
        for title, notice in get_notices(mutable_client).items()
        if "read" in title
        for line in notice["details"]
    )
    assert any("could not be read" in title for title in get_notices(mutable_client))

    picture_id = query_rows(lake, "FROM crops")[0]["picture_id"]
    lake.decisions.add([Decision("label", picture_id, {"species": "Blue Tindle"}, REVIEW_SOURCE)])
    assert "Changes are waiting for the next run" in get_notices(mutable_client)

    write_failure(lake.layout, "labels", None, FailureRecord(message="The disk is full.", inputs={}, attempts=1, at=0))
    shutil.rmtree(lake.layout.root / "card")
    notices = get_notices(mutable_client)
    assert notices["Sorting photos into visits and labels failed"]["advice"].startswith("The disk is full.")
    assert notices["A folder cannot be reached"]["level"] == "warning"


def test_every_asset_group_has_a_title():
    assert {spec.group for spec in BUILD_SPECS.values()} == GROUP_TITLES.keys()


@pytest.mark.slow
def test_station_table_and_timeline_match_the_observations(mutable_client):
    lake = mutable_client.lake
    start = datetime.combine(
        query_rows(lake, "SELECT min(start)::DATE AS day FROM observations")[0]["day"], datetime.min.time()
    )
    outage = (start + timedelta(20), start + timedelta(22.5))
    store_deployments(lake, [Deployment("p", "pond-edge", start=start, end=start + timedelta(30), outages=(outage,))])
    run_pipeline(lake)
    events = query_rows(lake, "FROM observations")
    summary = mutable_client.get("/api/overview/stations").json()
    assert summary["visits"] == len({event["visit_id"] for event in events})
    assert 0 < summary["unreviewed"] == len({event["visit_id"] for event in events if not event["confirmed"]})
    assert sum(cell["visits"] for cell in summary["cells"]) == len(events)
    assert {row["station"]: row["camera_days"] for row in summary["stations"]}["pond-edge"] == 27.5

    periods = mutable_client.get("/api/overview/timeline").json()["periods"]
    assert [sum(row[name] for row in periods) for name in ("visits", "unreviewed")] == [
        summary["visits"],
        summary["unreviewed"],
    ]
    filters = {"station": "pond-edge", "species": "Blue Tindle"}
    periods = mutable_client.get("/api/overview/timeline", params=filters).json()["periods"]
    assert sum(row["visits"] for row in periods) == sum(filters.items() <= event.items() for event in events) > 0
    assert [row["camera_days"] for row in periods[19:24]] == [1, 0, 0, 0.5, 1]
    periods = mutable_client.get("/api/overview/timeline", params={"species": "' OR ''='"}).json()["periods"]
    assert not any(row["visits"] for row in periods)


@pytest.mark.parametrize("max_crops", [0, service.MAX_CROPS_TO_REIDENTIFY])
@pytest.mark.slow
def test_download_matches_the_page_and_does_not_change_it(mutable_client, monkeypatch, max_crops):
    lake = mutable_client.lake
    monkeypatch.setattr(service, "MAX_CROPS_TO_REIDENTIFY", max_crops)
    labeled_rows = query_rows(lake, "SELECT picture_id FROM labels.frames WHERE taxon = 'Blue Tindle'")
    lake.decisions.add(
        [Decision("label", row["picture_id"], {"species": "Grey Rarity"}, REVIEW_SOURCE) for row in labeled_rows]
    )
    run_pipeline(lake)

    page = mutable_client.get("/api/overview/stations").json()
    events = list(
        csv.DictReader(io.StringIO(mutable_client.post("/api/exports/observations").content.decode("utf-8-sig")))
    )
    assert mutable_client.get("/api/overview/stations").json() == page
    assert Counter((event["station"] or None, event["species"] or None) for event in events) == {
        (cell["station"], cell["species"]): cell["visits"] for cell in page["cells"]
    }
    estimated = {event["visit_id"] for event in events if event["count_estimated"] == "true"}
    assert page["estimated_counts"] == len(estimated) > 0
    assert ("identifications" in {entry.asset for entry in get_status(staleness.StalenessResolver(lake)).waiting}) == (
        max_crops == 0
    )


@pytest.mark.slow
def test_train_only_batch_adds_no_effort(mutable_client):
    lake = mutable_client.lake
    for batch in lake.batches.list_all():
        lake.batches.add(batch.directory, role="train")
    run_pipeline(lake)
    assert query_rows(lake, "FROM deployments WHERE camera_days > 0")
    assert mutable_client.get("/api/overview/stations").json()["stations"] == []


def test_usage_summary_reports_click_through_conversion_and_coverage(mutable_client):
    def post_usage(search_id, action, *ranks, kind="results"):
        names = {1: "Blue Tindle", 2: "Amber Pipwick"}
        items = [{"list": kind, "rank": rank, "species": names.get(rank)} for rank in ranks]
        assert mutable_client.post(
            "/api/usage", json={"search": search_id, "action": action, "items": items}
        ).is_success

    for search_id in "abcd":
        post_usage(search_id, "shown", 1, 2)
    for search_id, rank in [("a", 1), ("a", 1), ("b", 1), ("b", 2), ("c", 3), ("never shown", 1)]:
        post_usage(search_id, "clicked", rank)
    post_usage("a", "accepted", 1, 2)
    post_usage("d", "shown", 1, kind="candidates")
    post_usage("d", "accepted", 1, kind="candidates")
    summary = mutable_client.get("/api/usage").json()
    assert summary["ranks"] == [{"rank": 1, "shown": 4, "clicked": 2}, {"rank": 2, "shown": 4, "clicked": 1}]
    assert [summary[name] for name in ("searches", "converted", "rare", "rare_shown")] == [4, 2, 6, 2]

    update_settings(mutable_client, "service.usage_days=0")
    post_usage("e", "shown", 1)
    update_settings(mutable_client, "service.usage_days=30")
    assert mutable_client.get("/api/usage").json()["searches"] == 0


def test_exports_contain_no_local_paths(mutable_client):
    response = mutable_client.post("/api/exports/csv")
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))
    assert response.headers["content-disposition"] == 'attachment; filename="crops.csv"'
    assert "Blue Tindle" in {row["species"] for row in rows}
    assert str(mutable_client.lake.layout.root) not in response.text
    assert mutable_client.post("/api/exports/coco").json()["images"]
    assert "vsfg" in mutable_client.post("/api/exports/camtrap-dp").json()["detail"]
    assert mutable_client.get("/api/exports/csv").status_code == 405


def test_report_is_linked_once_written_and_forbids_scripts(mutable_client):
    model = mutable_client.get("/api/overview/model").json()["in_use"]
    assert (model["kind"], model["report"]) == ("pretrained", None)
    (reports := mutable_client.lake.layout.reports).mkdir(exist_ok=True)
    (reports / f"{model['id']}-lake.html").write_text("<h1>Scores</h1>")
    report = mutable_client.get(mutable_client.get("/api/overview/model").json()["in_use"]["report"])
    assert report.text == "<h1>Scores</h1>" and "default-src 'none'" in report.headers["content-security-policy"]
