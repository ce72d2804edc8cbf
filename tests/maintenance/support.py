"""Helpers that unpack the released lakes, run commands on them and inspect the result."""

import sqlite3
import tarfile
from contextlib import closing

from typer.testing import CliRunner

from testkit.workspace import query_rows
from tests.maintenance.make_lake import LAKES
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.lake.lake import Lake

VIEWS = ("media", "frames", "crops", "labels", "splits", "deployments", "observations", "rates", "review", "candidates")
EXPENSIVE_ASSETS = {"detections", "crops", "features", "embeddings", "stage1_model", "stage2_model"}


def unpack_lake(root, archive=LAKES / "format-1.tar.xz"):
    with tarfile.open(archive) as tar:
        tar.extractall(root, filter="data")
    return Lake(root)


def invoke_command(root, *arguments):
    """Run a `vsfg` command in this process and return its output. A VsfgError propagates."""
    result = CliRunner().invoke(
        app, list(map(str, arguments)), env={"VSFG_WORKSPACE": str(root)}, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.output


def fetch_sqlite_rows(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchall()


def fetch_decisions(lake):
    return fetch_sqlite_rows(lake.layout.store, "SELECT * FROM decisions ORDER BY id")


def dump_views(lake, moves=()):
    """Return each view's rows as text, with each (old, new) directory in `moves` replaced."""
    texts = {view: repr(query_rows(lake, f"FROM {view} ORDER BY ALL")) for view in VIEWS}
    for old, new in moves:
        texts = {view: text.replace(str(old), str(new)) for view, text in texts.items()}
    return texts


def read_directory_contents(directory):
    """Return every file's bytes by relative path, except for SQLite's shared-memory files and lock files."""
    files = (path for path in directory.rglob("*") if path.is_file() and not path.name.endswith(("-shm", ".lock")))
    return {path.relative_to(directory): path.read_bytes() for path in files}
