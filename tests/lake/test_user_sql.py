"""A user's SQL writes nothing into the workspace or a batch, and a corrupt store is reported with its path."""

import duckdb
import pytest

from testkit.workspace import create_test_lake
from tests.maintenance.support import invoke_command, read_directory_contents
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.utils.errors import VsfgError

STORE_PATH = "station/data_lake/durable/store.sqlite"


@pytest.fixture
def lake(tmp_path, monkeypatch):
    lake = create_test_lake(tmp_path / "station")
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "a.jpg").write_bytes(b"original")
    lake.batches.add(tmp_path / "card")
    (tmp_path / "link").symlink_to(lake.layout.durable)
    (tmp_path / "hard.csv").hardlink_to(lake.layout.config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lake


@pytest.mark.parametrize(
    "query",
    [
        f"COPY (FROM media) TO '{STORE_PATH}'",
        f"SELECT 1; /* 鳥 */ copy (SELECT 'é鳥 ) TO' AS \"to\") to '~/{STORE_PATH}' (FORMAT csv)",
        "COPY media TO 'link/store.sqlite'",
        "COPY media TO ('card/../card/' || 'a.jpg')",
        "COPY media TO 'hard.csv' (USE_TMP_FILE false)",
        "COPY media TO 'station/assets_config/pipeline.yaml'",
        "COPY media TO 'station/dagster.yaml'",
        "COPY media TO 'file://{root}/card/a.jpg'",
        "COPY media TO 'station' (FORMAT csv, PER_THREAD_OUTPUT, OVERWRITE)",
        "COPY media TO 'station' (FORMAT csv, PARTITION_BY batch, OVERWRITE)",
        "COPY (PIVOT (SELECT 1 AS a) ON a) TO 'card/a.jpg'",
        "WITH written AS (COPY media TO 'card/a.jpg') SELECT 1",
        "FROM query('WITH written AS (COPY media TO ''card/a.jpg'') SELECT 1')",
        "EXPLAIN ANALYZE COPY media TO 'card/a.jpg'",
        "PRAGMA import_database('card')",
        "EXPORT DATABASE 'card'",
        "ATTACH 'card/new.duckdb'",
        "SET log_query_path = 'card/a.jpg'; SELECT 1",
        "FROM enable_logging(storage = 'file', storage_path = 'card')",
    ],
)
def test_sql_writes_nothing_into_the_workspace_or_a_batch(lake, tmp_path, query):
    before = read_directory_contents(tmp_path)
    with pytest.raises((VsfgError, duckdb.Error), match=r"own files|originals|can write only|has been locked"):
        Workspace("station").sql(query.format(root=tmp_path))
    assert read_directory_contents(tmp_path) == before


def test_sql_command_rejects_the_store_and_copies_to_other_paths(lake, tmp_path):
    with pytest.raises(VsfgError, match="own files"):
        invoke_command(lake.layout.root, "sql", f"COPY (FROM media) TO '{STORE_PATH}'")
    (tmp_path / "mine.csv").write_text("name\nwren\n")
    for name in ("out.csv", "station/out.parquet", "鳥.json"):
        query = f"SET TimeZone = 'UTC'; COPY (FROM 'mine.csv') TO '{name}'; FROM '{name}'"
        assert invoke_command(lake.layout.root, "sql", query, "--json") == '[{"name": "wren"}]\n'


@pytest.mark.parametrize("content", [b"", b"path,batch\n" * 100])
def test_every_command_reports_a_corrupt_store(lake, tmp_path, content):
    lake.store.fetch_all("PRAGMA wal_checkpoint(TRUNCATE)")
    lake.store.delete()
    lake.layout.store.write_bytes(content)
    for arguments in (["status"], ["run"], ["sql", "FROM media"], ["export", "csv", "out.csv"], ["backup", "usb"]):
        with pytest.raises(VsfgError, match=r"durable(.store\.sqlite)? is damaged.*vsfg restore"):
            invoke_command(lake.layout.root, *arguments)
