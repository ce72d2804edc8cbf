"""Prunes Dagster's run history, and moves its corrupt databases aside so that they block no run."""

import shutil
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
from dagster._core.storage.event_log import SqliteEventLogStorage

from vsfg_pipeline.lake.database import delete_database, is_corruption_error, move_database
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.planner.graph import iter_outputs

# SQLite does not detect an altered value. These errors trigger a check of the records, and prove nothing alone.
_DECODE_ERRORS = ("JSONDecodeError", "DeserializationError", "UnicodeDecodeError", "Could not decode to UTF-8")
_SERIALIZED_COLUMNS = {"runs": "run_body", "event_logs": "event", "asset_keys": "last_materialization"}


def prune_history(instance: dg.DagsterInstance, lake: Lake, keep_days: float) -> None:
    """Delete runs older than `keep_days`. A run that produced a current output loses only its logs."""
    cutoff = datetime.now(UTC) - timedelta(days=keep_days)
    if not (expired_run_ids := instance.get_run_ids(dg.RunsFilter(updated_before=cutoff))):
        return
    manifests = (read_manifest(lake.layout, spec.name, batch) for spec, batch in iter_outputs(lake))
    producing_run_ids = {manifest.run_id for manifest in manifests if manifest}
    event_log = instance.event_log_storage
    for run_id in expired_run_ids:
        if run_id not in producing_run_ids:
            instance.delete_run(run_id)
        for log_directory in (lake.layout.dagster / "logs" / run_id, Path(instance.storage_directory()) / run_id):
            shutil.rmtree(log_directory, ignore_errors=True)
        if isinstance(event_log, SqliteEventLogStorage):
            with suppress(OSError):  # Windows cannot delete an open file.
                delete_database(Path(event_log.path_for_shard(run_id)))


def discard_damaged_history(layout: WorkspaceLayout, error_text: str = "") -> bool:
    """Move aside each database that is proven corrupt, and return whether any was. `error_text` is Dagster's error."""
    decode_records = any(name in error_text for name in _DECODE_ERRORS)
    corrupt_paths = [path for path in sorted(layout.dagster.glob("**/*.db")) if _is_corrupt(path, decode_records)]
    quarantine_directory = layout.lake / "dagster-damaged" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
    for path in corrupt_paths:
        move_database(path, destination := quarantine_directory / path.relative_to(layout.dagster))
        print(
            f"Dagster's history in {path} is damaged, and was moved to {destination}. The lake is unaffected.",
            file=sys.stderr,
        )
    return bool(corrupt_paths)


def _is_corrupt(path: Path, decode_records: bool) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            if database.execute("PRAGMA integrity_check").fetchone()[0] != "ok":
                return True
            return decode_records and _has_undecodable_record(database)
    except sqlite3.Error as error:
        return is_corruption_error(error)
    except UnicodeDecodeError:  # A stored value, or the schema that SQLite's message quotes, is not UTF-8.
        return True


def _has_undecodable_record(database: sqlite3.Connection) -> bool:
    from dagster import deserialize_value

    database.text_factory, database.row_factory = bytes.decode, sqlite3.Row
    for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        column = _SERIALIZED_COLUMNS.get(table)
        for row in database.execute(f'SELECT * FROM "{table}"'):
            if column and (record := row[column]):
                try:
                    deserialize_value(record)
                except Exception:  # The class that a record names raises its own errors for altered fields.
                    return True
    return False
