"""Dagster's SQLite storage with cached connections to the event log. The file format is Dagster's own.

The stock storage creates a database engine for every event, so it recompiles each statement and checkpoints the file
on close. Workspaces name this class in dagster.yaml, which Dagster reads before any vsfg code could migrate it.
The base classes are private, so pyproject.toml bounds Dagster's version.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import sqlalchemy
from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._core.storage.sqlite_storage import DagsterSqliteStorage
from filelock import FileLock

_INDEX_SHARD = "index"  # Dagster has one shard for each run, and this one for cross-run queries.
_MAX_OPEN_SHARDS = 4


class _CachedEventLogStorage(SqliteEventLogStorage):
    def __init__(self, base_dir: str) -> None:
        self._get_engine = lru_cache(_MAX_OPEN_SHARDS)(self._create_engine)
        self._table_names: set[str] = set()
        super().__init__(base_dir)

    def _create_engine(self, shard: str) -> sqlalchemy.Engine:
        with super().run_connection(shard):
            pass  # Dagster creates the tables.

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(self.path_for_shard(shard), timeout=30, check_same_thread=False)
            connection.execute("PRAGMA synchronous = NORMAL")  # A power cut may lose events but corrupts nothing.
            return connection

        return sqlalchemy.create_engine("sqlite://", creator=connect, poolclass=sqlalchemy.QueuePool, max_overflow=-1)

    @contextmanager
    def run_connection(self, run_id: str | None = None) -> Iterator[sqlalchemy.Connection]:
        with self._get_engine(run_id).begin() as connection:
            yield connection

    def index_connection(self) -> AbstractContextManager[sqlalchemy.Connection]:
        return self.run_connection(_INDEX_SHARD)

    def has_table(self, table_name: str) -> bool:
        if table_name not in self._table_names:
            self._table_names = set(sqlalchemy.inspect(self._get_engine(_INDEX_SHARD)).get_table_names())
        return table_name in self._table_names

    def dispose(self) -> None:
        self._get_engine.cache_clear()
        super().dispose()


class SqliteStorage(DagsterSqliteStorage):
    """The storage class in dagster.yaml."""

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        with FileLock(f"{base_dir}/tables.lock"):  # Concurrent first runs would both create Dagster's tables.
            super().__init__(base_dir, inst_data)
            self._event_log_storage = _CachedEventLogStorage(f"{base_dir}/history/runs")

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> "SqliteStorage":
        return cls.from_local(inst_data=inst_data, **config_value)
