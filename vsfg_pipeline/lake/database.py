"""A SQLite database that is shared between threads and processes."""

import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from vsfg_pipeline.utils.errors import VsfgError, is_disk_full

# The write-ahead log is first, because an orphaned log would be replayed into a new database at the same path.
_FILE_SUFFIXES = ("-wal", "-shm", "")


class CorruptDatabaseError(VsfgError, sqlite3.DatabaseError):
    """A database file is corrupt. The message names the file and the next step."""

    sqlite_errorname = "SQLITE_CORRUPT"


def is_corruption_error(error: sqlite3.Error) -> bool:
    """Return whether `error` results from a corrupt file, as opposed to the disk, a lock or the statement."""
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def delete_database(path: Path) -> None:
    for suffix in _FILE_SUFFIXES:
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def move_database(path: Path, destination: Path) -> None:
    """Move the file `path`, with its write-ahead log if it has one, to the file `destination`."""
    for suffix in _FILE_SUFFIXES:
        if (file := path.with_name(path.name + suffix)).exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, destination.with_name(destination.name + suffix))


class _ConnectionFinalizer:
    """Closes a connection promptly. Its reference cycle would keep its files open until a garbage collection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def __del__(self) -> None:
        self._connection.close()


class Database:
    """Uses WAL mode and one connection per thread. Reads never block, and committed transactions are durable."""

    recovery_hint = "Restore it with `vsfg restore BACKUP`."

    def __init__(self, path: Path, schema: str) -> None:
        """`schema` is executed on each new connection, so its statements need IF NOT EXISTS."""
        self.path = path
        self._schema = schema
        self._thread_local = threading.local()

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._thread_local, "connection"):
            # SQLite ignores the busy timeout when two processes switch a new file to WAL concurrently.
            with FileLock(self.path.with_suffix(".lock")):
                connection = sqlite3.connect(self.path, timeout=120, isolation_level=None, check_same_thread=False)
                try:
                    connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {self._schema}")
                except UnicodeDecodeError as error:  # SQLite's message quotes the corrupt schema.
                    connection.close()
                    raise self._build_corruption_error(error) from error
                except sqlite3.Error:
                    connection.close()
                    raise
            connection.row_factory = sqlite3.Row
            self._thread_local.connection, self._thread_local.finalizer = connection, _ConnectionFinalizer(connection)
        return cast(sqlite3.Connection, self._thread_local.connection)

    @contextmanager
    def _translate_corruption_errors(self) -> Iterator[None]:
        try:
            yield
        except CorruptDatabaseError:
            raise
        except sqlite3.Error as error:
            if not is_corruption_error(error):
                raise
            raise self._build_corruption_error(error) from error

    def _build_corruption_error(self, cause: Exception) -> CorruptDatabaseError:
        return CorruptDatabaseError(f"{self.path} is damaged: {cause}. {self.recovery_hint}")

    def fetch_all(self, query: str, values: Sequence[Any] = ()) -> list[sqlite3.Row]:
        with self._translate_corruption_errors():
            try:
                connection = self._connection
            except sqlite3.OperationalError as error:
                if not is_disk_full(error):
                    raise
                return self._fetch_read_only(query, values)
            return connection.execute(query, values).fetchall()

    def _fetch_read_only(self, query: str, values: Sequence[Any]) -> list[sqlite3.Row]:
        """Run `query` on a full disk, keeping in memory the WAL index that the first reader normally writes."""
        with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro&readonly_shm=1", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            return connection.execute(query, values).fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        """Execute `statement` for each of `rows` in one transaction."""
        with self.transaction() as connection:
            connection.executemany(statement, rows)

    def check_integrity(self) -> list[str]:
        """Return the problems that `PRAGMA integrity_check` reports."""
        try:
            return [row[0] for row in self.fetch_all("PRAGMA integrity_check") if row[0] != "ok"]
        except sqlite3.DatabaseError as error:
            return [str(error.__cause__ or error)]

    def delete(self) -> None:
        """Delete the files, for example of a corrupt cache. The next access creates an empty database."""
        vars(self._thread_local).clear()  # Closes this thread's connection.
        with FileLock(self.path.with_suffix(".lock")):
            delete_database(self.path)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold the write lock. A nested transaction joins the outer one."""
        with self._translate_corruption_errors():
            connection = self._connection
            if connection.in_transaction:
                yield connection
                return
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                yield connection
