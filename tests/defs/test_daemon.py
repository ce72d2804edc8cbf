"""The sensor, both schedules and a backfill, against Dagster's real daemon and web server."""

import os
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

import dagster as dg
import httpx
import psutil
import pytest

from testkit.workspace import BIN_DIRECTORY, create_test_lake, find_free_port, query_rows, run_pipeline, wait_until
from vsfg_pipeline.defs.in_process import open_instance
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import create_backoff_predicate, plan_next_phase
from vsfg_pipeline.planner.staleness import StalenessResolver

pytestmark = pytest.mark.slow

NAMES = list(SPECIES)[:2]
PARTITIONED_ASSETS = {name for name, spec in BUILD_SPECS.items() if spec.is_partitioned}
INGEST_ASSETS = ["raw_media", "detections", "crops", "features"]
REPOSITORY_SELECTOR = {"repositoryLocationName": "vsfg", "repositoryName": "__repository__"}


class DaemonClient:
    def __init__(self, lake, port):
        self.lake, self.url, self.instance = lake, f"http://127.0.0.1:{port}", open_instance(lake.layout.root)

    def execute_graphql(self, query, **variables):
        body = {"query": query, "variables": variables}
        response = httpx.post(f"{self.url}/graphql", json=body, timeout=300, trust_env=False)
        assert response.is_success, response.text
        return response.json()["data"]

    def get_automation_states(self):
        query = """query($at: RepositorySelector!) { repositoryOrError(repositorySelector: $at) { ... on Repository {
            sensors { name state: sensorState { id status } } schedules { name state: scheduleState { id status } }
        } } }"""
        with suppress(httpx.TransportError):
            repository = self.execute_graphql(query, at=REPOSITORY_SELECTOR)["repositoryOrError"]
            return {item["name"]: item["state"] for kind in repository.values() for item in kind}

    def list_runs(self, **filters):
        return self.instance.get_runs(dg.RunsFilter(**filters))

    def list_finished_runs(self, **tags):
        runs = self.list_runs(tags={f"dagster/{name}": value for name, value in tags.items()})
        return runs if all(item.is_finished for item in runs) else []

    def get_recomputed_outputs(self, runs):
        assert all(item.is_success for item in runs)
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        events = [log.asset_materialization for item in runs for log in self.instance.all_logs(item.run_id, kind)]
        return {(item.asset_key.path[0], item.partition) for item in events if item.metadata["recomputed"].value}

    def run_schedule_tick(self, name):
        """Evaluate the schedule in the code server and launch its runs, as the UI's "Preview tick result" does."""
        tick = self.execute_graphql(
            """mutation($selector: ScheduleSelector!, $timestamp: Float) {
                scheduleDryRun(selectorData: $selector, timestamp: $timestamp) { ... on DryRunInstigationTick {
                    evaluationResult { runRequests { tags { key value } assetSelection { path } } }
                } }
            }""",
            selector=REPOSITORY_SELECTOR | {"scheduleName": name},
            timestamp=datetime.now().timestamp(),
        )["scheduleDryRun"]["evaluationResult"]
        for request in tick["runRequests"]:
            selector = REPOSITORY_SELECTOR | {"jobName": "pipeline", "assetSelection": request["assetSelection"]}
            self.execute_graphql(
                """mutation($parameters: ExecutionParams!) {
                    launchRun(executionParams: $parameters) { ... on PythonError { message } }
                }""",
                parameters={"selector": selector, "executionMetadata": {"tags": request["tags"]}},
            )
        return wait_until(lambda: self.list_finished_runs(schedule_name=name))

    def get_last_skip_reason(self):
        states = [state for state in self.instance.all_instigator_state() if state.name == "inbox"]
        ticks = [
            tick for item in states for tick in self.instance.get_ticks(item.instigator_origin_id, item.selector_id)
        ]
        return ticks[0].skip_reason if ticks else None


@contextmanager
def start_daemon(lake, *command):
    port = find_free_port()
    environment = {name: value for name, value in os.environ.items() if name not in ("DAGSTER_HOME", "VSFG_WORKSPACE")}
    arguments = [BIN_DIRECTORY / command[0], *command[1:], "--port", str(port)]
    process = psutil.Popen(arguments, cwd=lake.layout.root, env=environment)
    try:
        daemon = DaemonClient(lake, port)
        statuses = {name: state["status"] for name, state in wait_until(daemon.get_automation_states).items()}
        assert statuses == {"inbox": "RUNNING", "nightly": "RUNNING", "weekly": "RUNNING"}
        yield daemon
    finally:
        for item in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                item.kill()
        process.wait()


def draw_card(directory):
    for name in NAMES:
        draw_photo(directory / name / "1.jpg", name, directory.name)
    return directory


@pytest.fixture
def lake(tmp_path):
    schedule_time = datetime.now() + timedelta(hours=6)
    times = [f"schedule.{name}_at={schedule_time:%H:%M}" for name in ("nightly", "weekly")]
    lake = create_test_lake(tmp_path / "it's a café", "schedule.sensor_seconds=1", *times)
    open_instance(lake.layout.root).dispose()
    for name in ("first", "second"):
        lake.batches.add(draw_card(tmp_path / name), folder_labels=True)
        run_pipeline(lake)
    return lake


def test_sensor_builds_inbox_directory_then_idles(lake, tmp_path):
    with start_daemon(lake, "dagster", "dev") as daemon:
        wait_until(lambda: daemon.get_last_skip_reason() == "Nothing is due.")
        assert daemon.list_runs() == []

        draw_card(tmp_path / "night").rename(lake.layout.inbox / "night")
        wait_until(lambda: read_manifest(lake.layout, "identifications", "night"))
        wait_until(
            lambda: (
                not plan_next_phase(StalenessResolver(lake), create_backoff_predicate(lake))
                and daemon.get_last_skip_reason() == "Nothing is due."
            )
        )
        computed = daemon.get_recomputed_outputs(wait_until(lambda: daemon.list_finished_runs(sensor_name="inbox")))
    assert {pair for pair in computed if pair[1]} == {(asset, "night") for asset in PARTITIONED_ASSETS}
    assert {("faiss_index", None), ("observations", None)} <= computed
    assert read_manifest(lake.layout, "faiss_index").counts["work"] == "append"
    assert len(query_rows(lake, "FROM identifications")) == 6


def test_backfill_and_schedules_build_only_stale_outputs(lake, tmp_path, browser):
    with start_daemon(lake, "vsfg", "ui") as daemon:
        wait_until(lambda: daemon.get_last_skip_reason() == "Nothing is due.")
        daemon.execute_graphql(
            "mutation($id: String) { stopSensor(id: $id) { __typename } }",
            id=daemon.get_automation_states()["inbox"]["id"],
        )

        draw_photo(tmp_path / "second" / NAMES[0] / "2.jpg", NAMES[0], "added")
        selection = {
            "partitionNames": ["first", "second"],
            "assetSelection": [{"path": [name]} for name in INGEST_ASSETS],
        }
        backfill = daemon.execute_graphql(
            """mutation($what: LaunchBackfillParams!) {
                launchPartitionBackfill(backfillParams: $what) { ... on LaunchBackfillSuccess { backfillId } }
            }""",
            what=selection,
        )["launchPartitionBackfill"]["backfillId"]
        wait_until(lambda: daemon.instance.get_backfill(backfill).status.value.startswith("COMPLETED"))
        assert daemon.get_recomputed_outputs(daemon.list_finished_runs(backfill=backfill)) == {
            (asset, "second") for asset in INGEST_ASSETS
        }

        page = browser.new_page()
        page.goto(f"{daemon.url}/assets/crops?view=partitions&partition=second")
        page.get_by_text("Show Markdown").last.click(timeout=120_000)
        assert wait_until(page.locator("img[alt=crop]").count) == 3
        page.close()

        assert daemon.get_recomputed_outputs(daemon.run_schedule_tick("nightly")) == {("embeddings", "second")}
        assert ("faiss_index", None) in daemon.get_recomputed_outputs(daemon.run_schedule_tick("weekly"))
    assert read_manifest(lake.layout, "faiss_index").counts["work"] == "rebuild"
