"""Connection lifetime of a SQLite database that is reopened for each batch."""

import gc

import psutil

from vsfg_pipeline.lake.database import Database


def test_unreferenced_database_closes_its_files_without_garbage_collection(tmp_path):
    """macOS allows a process 256 open files, and Windows cannot move or delete one."""
    gc.disable()
    try:
        for _ in range(5):
            Database(tmp_path / "some.sqlite", "CREATE TABLE IF NOT EXISTS rows (id)").fetch_all("SELECT * FROM rows")
        assert [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []
    finally:
        gc.enable()
