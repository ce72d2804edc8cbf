"""Only a Dagster database that is proven corrupt is moved aside, and none is deleted."""

import sqlite3
from contextlib import closing

import dagster as dg
import pytest

from testkit.workspace import create_test_lake
from vsfg_pipeline.defs.history import discard_damaged_history
from vsfg_pipeline.defs.in_process import open_instance

UNRELATED_ERROR = "UnicodeDecodeError: 'utf-8' codec can't decode byte 0xe9 in labels.csv"


@pytest.fixture
def layout(tmp_path):
    @dg.asset
    def number():
        return dg.MaterializeResult()

    layout = create_test_lake(tmp_path).layout
    with open_instance(tmp_path) as instance:
        dg.materialize([number], instance=instance)
    return layout


@pytest.mark.parametrize("run_body", ["substr(run_body, 2)", "CAST(x'ff' AS TEXT)"])
def test_healthy_databases_stay_and_an_undecodable_one_is_moved_aside(layout, run_body):
    databases = set(layout.dagster.rglob("*.db"))
    assert not discard_damaged_history(layout, UNRELATED_ERROR)
    assert set(layout.dagster.rglob("*.db")) == databases

    runs = layout.dagster / "history" / "runs.db"
    with closing(sqlite3.connect(runs)) as database, database:
        database.execute(f"UPDATE runs SET run_body = {run_body}")
    content = runs.read_bytes()
    assert discard_damaged_history(layout, UNRELATED_ERROR)
    assert set(layout.dagster.rglob("*.db")) == databases - {runs}
    assert [path.read_bytes() for path in layout.lake.glob("dagster-damaged/*/history/*.db")] == [content]
