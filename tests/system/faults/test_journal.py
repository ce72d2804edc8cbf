"""The failure of an unattended run is reported by `vsfg status` and the overview page."""

import json
import os
import signal
import sqlite3
import threading
import time
from functools import partial

import dagster as dg
import duckdb
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.system.faults.support import fill_disk, mount_tmpfs
from tests.web.support import open_page, serve_lake
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.defs import runs
from vsfg_pipeline.defs.in_process import open_instance
from vsfg_pipeline.defs.location import build_definitions
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.build_spec import request_build
from vsfg_pipeline.planner import journal
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.failures import read_failure
from vsfg_pipeline.stages.training import splits
from vsfg_pipeline.utils.errors import DISK_FULL_MESSAGE, INTERRUPTED_MESSAGE, VsfgError, format_error


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.setenv("VSFG_WORKSPACE", str(tmp_path))
    return create_test_lake(tmp_path)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, arguments)


def ingest_photo(lake):
    lake.batches.add(draw_photo(lake.layout.root / "card" / "a.jpg", next(iter(SPECIES)), 0).path.parent)
    run_pipeline(lake)


def test_config_failure_is_reported_until_a_run_succeeds(lake):
    valid_config = lake.layout.config.read_bytes()
    lake.layout.config.write_bytes(valid_config + b"\ndetectr: 1\n")
    assert isinstance(invoke_cli("run").exception, VsfgError)
    lake.layout.config.write_bytes(valid_config)
    assert "The last run failed at 20" in (output := invoke_cli("status").output) and "detectr" in output
    assert invoke_cli("run").exit_code == 0
    assert json.loads(invoke_cli("status", "--json").output)["last_run"]["problem"] is None
    assert "The last run finished at 20" in invoke_cli("status").output
    assert [path.name for path in lake.layout.journal.iterdir()] == ["last-run.json"]


def test_active_run_is_not_reported_as_dead(lake):
    with journal.record_run(lake.layout):
        assert journal.read_last_run_result(lake.layout) is None


def test_status_warns_after_two_days_without_a_run(lake):
    journal.write_run_result(lake.layout, time.time() - 24 * 3600, None)
    assert "Nothing has run since" not in invoke_cli("status").output
    (lake.layout.journal / "last-run.json").unlink()
    journal.write_run_result(lake.layout, time.time() - 48 * 3600, None)
    assert "Nothing has run since" in invoke_cli("status").output


def test_daemon_records_idle_ticks_dead_runs_and_invalid_config(lake, monkeypatch):
    instance, defs = open_instance(lake.layout.root), build_definitions(lake)
    context_arguments = {"instance": instance, "resources": defs.resources, "repository_def": defs.get_repository_def()}

    def evaluate_nightly_schedule():
        with dg.build_schedule_context(**context_arguments) as context:
            defs.resolve_schedule_def("nightly").evaluate_tick(context)

    evaluate_nightly_schedule()
    assert journal.read_last_run_result(lake.layout).problem is None

    monkeypatch.setattr(runs, "STARTUP_SECONDS", -1)
    instance.add_run(dg.DagsterRun("pipeline", status=dg.DagsterRunStatus.STARTED))
    with dg.build_sensor_context(**context_arguments) as context:
        defs.resolve_sensor_def("inbox").evaluate_tick(context)
    assert "process has died" in journal.read_last_run_result(lake.layout).problem

    lake.layout.config.write_text("detectr: 1\n")
    with pytest.raises(dg.DagsterError):
        evaluate_nightly_schedule()
    assert "detectr" in journal.read_last_run_result(lake.layout).problem


def test_overview_shows_failed_run_and_check_until_the_check_passes(lake, browser):
    ingest_photo(lake)
    journal.record_check(lake.layout, "splits", ["Group 7 is both trained on and held out."])
    assert "The check of splits has failed" in str(invoke_cli("run").exception)
    assert "Group 7" in invoke_cli("status").output
    with serve_lake(lake) as client, open_page(browser, f"{client.url}/overview") as page:
        for text in ("Needs attention", "The last run failed", "Group 7"):
            expect(page.locator(".run")).to_contain_text(text)
        assert verify_lake(lake) == [] and invoke_cli("run").exit_code == 0
        page.reload()
        expect(page.locator(".run")).to_contain_text("All is well")


def test_sigint_during_a_query_is_recorded_as_an_interruption(lake, monkeypatch):
    def run_long_query(context):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        # Use one thread: on SIGINT, DuckDB waits for the tasks that its other threads have started.
        duckdb.connect(config={"threads": 1}).sql("SELECT sum(hash(range)) FROM range(20_000_000_000)").fetchall()

    ingest_photo(lake)
    monkeypatch.setattr(splits, "build_splits", run_long_query)
    request_build(lake, ["splits"])
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_pipeline(lake)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert read_failure(lake.layout, "splits", None).message == INTERRUPTED_MESSAGE


def test_full_database_is_reported_as_full_disk(lake):
    lake.store.fetch_all("PRAGMA max_page_count = 1")
    with pytest.raises(sqlite3.OperationalError) as error_info:
        lake.store.put_records("large", {"key": "x" * 100_000})
    assert format_error(error_info.value) == DISK_FULL_MESSAGE
    assert format_error(KeyError("other")) == "KeyError: 'other'"


def test_decision_is_not_acknowledged_when_the_disk_is_full(tmp_path):
    with mount_tmpfs(tmp_path):
        ingest_photo(lake := create_test_lake(tmp_path))
        (target,) = query_rows(lake, "SELECT picture_id, frame_ms, [x, y, w, h] AS box FROM crops")
        lake.store.fetch_all("PRAGMA wal_checkpoint(TRUNCATE)")
        with serve_lake(lake) as client:
            submit_label = partial(
                client.post, "/api/review/label", json={"targets": [target | {"species": "Fish Crow"}]}
            )
            fill_disk(tmp_path / "filler")
            assert (response := submit_label()).status_code == 507 and "disk is full" in response.json()["detail"]
            (tmp_path / "filler").unlink()
            assert lake.decisions.list_active("label") == [] and submit_label().is_success
        assert len(lake.decisions.list_active("label")) == 1
