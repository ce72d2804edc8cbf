"""Restore a backup into a new directory, or into its own workspace to recover lost data.

User data is never overwritten: a store with newer decisions is kept, and a replaced file is moved to a before-restore
directory. Each step is idempotent, so repeating an interrupted restore completes it.
"""

import shutil
import sqlite3
import time
import zlib
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

from vsfg_pipeline.config.file import list_weight_files, read_settings, update_config
from vsfg_pipeline.lake.build_spec import request_build
from vsfg_pipeline.lake.database import is_corruption_error, move_database
from vsfg_pipeline.lake.lake import Lake, check_format_supported
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.maintenance.backup_format import (
    ARCHIVE_PATH,
    MANIFEST_FILENAME,
    STORE_PATH,
    BackupManifest,
    StoreWatermark,
    attach_backup_database,
    is_intact,
    open_backup_database,
    read_backup_manifest,
)
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.failures import is_locked
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.errors import VsfgError, format_truncated_list
from vsfg_pipeline.utils.hashing import compute_file_digest
from vsfg_pipeline.utils.progress import track_progress


def restore_backup(backup: Path, root: Path, dry_run: bool = False, skip_damaged: bool = False) -> list[str]:
    """Restore `backup` into `root`, and return notes for the user. All checksums are verified before any write."""
    backup, layout = backup.resolve(), WorkspaceLayout(root.resolve())
    check_format_supported(layout)
    if not (manifest := read_backup_manifest(backup)):
        raise VsfgError(f"{backup} has no {MANIFEST_FILENAME}. Give a directory in which `vsfg backup` has finished.")
    damaged = [
        backup_file
        for backup_file in track_progress(sorted(manifest.backup_files), "Checking")
        if not is_intact(backup / backup_file)
    ]
    if damaged:
        databases = {manifest.files[STORE_PATH], manifest.files[ARCHIVE_PATH]}
        is_database_damaged = not databases.isdisjoint(damaged)
        if is_database_damaged or not skip_damaged:
            raise VsfgError(
                f"These files in {backup} are missing or damaged: {format_truncated_list(damaged)}. "
                "Nothing was restored. If the workspace is intact, back it up again. "
                f"Otherwise {'use another backup' if is_database_damaged else 'add --skip-damaged'}."
            )
    notes = [f"The backup was made on {manifest.made_at[:16].replace('T', ' at ')} UTC."]
    notes.append(f"Skipped damaged files: {format_truncated_list(damaged)}." if damaged else "Every checksum is valid.")
    if dry_run:
        return notes
    if layout.root.is_relative_to(backup):
        raise VsfgError(f"{layout.root} is inside the backup. Give another directory: `vsfg restore BACKUP DIR`.")
    return notes + _Restorer(backup, manifest, layout, set(damaged)).restore()


class _Restorer:
    def __init__(self, backup: Path, manifest: BackupManifest, layout: WorkspaceLayout, skipped: set[str]) -> None:
        self.backup, self.manifest, self.layout, self.skipped = backup, manifest, layout, skipped
        self.notes: list[str] = []

    def restore(self) -> list[str]:
        layout, files = self.layout, self.manifest.files
        self._require_idle()
        is_store_intact = _is_intact_database(layout.store)
        is_behind, is_unused = True, not layout.derived.exists()
        if is_store_intact:
            with closing(_connect(layout.store)) as store:
                is_behind, is_unused = self._is_behind(store), is_unused and not any(StoreWatermark.from_store(store))
        if is_unused:  # The config is still the one that `vsfg init` wrote.
            self._move_aside_if_different(layout.config, files[layout.to_stored_path(layout.config)])

        has_new_crops = self._restore_archive()
        if is_behind:
            if layout.derived.exists():  # The outputs were derived from the store that is being replaced.
                shutil.rmtree(layout.derived)
            self._restore_store(is_store_intact)
            self.notes.append("Batches and decisions were restored to that time.")
        else:
            self.notes.append("The workspace has every decision of the backup, so its own store was kept.")
        # Copy model cards and the config last: a card marks its model as complete, and a config marks a workspace.
        for stored_path in sorted(
            files, key=lambda name: (name.startswith("assets_config"), name.endswith(registry.CARD_FILENAME))
        ):
            if (path := layout.root / stored_path).is_relative_to(layout.models):
                self._move_aside_if_different(path, files[stored_path])
            self._copy_if_absent(files[stored_path], path)
        layout.inbox.mkdir(exist_ok=True)
        self._restore_weights()
        if has_new_crops and not is_behind:
            request_build(Lake(layout.root), ["detections", "crops"])
        return self.notes

    def _require_idle(self) -> None:
        if any(is_locked(self.layout, path.stem) for path in self.layout.locks.glob("*.lock")):
            raise VsfgError(f"A run is in progress in {self.layout.root}. Wait for it to finish, or stop it.")

    def _is_behind(self, store: sqlite3.Connection) -> bool:
        """Return whether `store` lacks rows of the backup.

        Raise a VsfgError if the backup also lacks rows of `store`.
        """
        if self.manifest.mark.is_contained_in(store):
            return False
        with closing(open_backup_database(self.backup / self.manifest.files[STORE_PATH])) as backup_store:
            if not StoreWatermark.from_store(store).is_contained_in(backup_store):
                raise VsfgError(
                    f"{self.layout.root} and {self.backup} each contain batches or decisions that the other lacks. "
                    "Restore into a new directory: `vsfg restore BACKUP DIR`."
                )
        return True

    def _restore_store(self, is_store_intact: bool) -> None:
        path, backup_file = self.layout.store, self.manifest.files[STORE_PATH]
        if not is_store_intact:
            self._move_aside(path)
            self._copy_if_absent(backup_file, path)
            return
        with closing(_connect(path)) as store:
            attach_backup_database(store, self.backup / backup_file)
            store.execute("BEGIN IMMEDIATE")
            if self._is_behind(store):  # Recheck inside the transaction, since a decision may have been added.
                _merge_tables(store, replace=True)
            store.execute("COMMIT")

    def _restore_archive(self) -> bool:
        """Add the backup's rows that the archive lacks, and return whether any crop was added."""
        path, backup_file = self.layout.archive, self.manifest.files[ARCHIVE_PATH]
        if not _is_intact_database(path):
            self._move_aside(path)
            self._copy_if_absent(backup_file, path)
        with closing(_connect(path)) as archive:
            attach_backup_database(archive, self.backup / backup_file)
            archive.create_function("crc32", 1, zlib.crc32)
            archive.execute("BEGIN IMMEDIATE")
            archive.execute("DELETE FROM main.crops WHERE crc32(jpeg) != crc")
            _merge_tables(archive, replace=False)
            archive.execute("DELETE FROM main.identity")
            archive.execute("INSERT INTO main.identity VALUES (?)", (self.manifest.archive,))
            archive.execute("COMMIT")
            initial_changes = archive.total_changes
            for backup_file in track_progress(
                [pack_file for pack_file in self.manifest.packs if pack_file not in self.skipped], "Restoring crops"
            ):
                with pq.ParquetFile(self.backup / backup_file) as pack:
                    crops = pack.read().to_pydict()
                insert_sql = (
                    f"INSERT OR IGNORE INTO main.crops ({', '.join(crops)}) VALUES ({', '.join('?' * len(crops))})"
                )
                archive.execute("BEGIN IMMEDIATE")
                archive.executemany(insert_sql, zip(*crops.values(), strict=True))
                archive.execute("COMMIT")
            if added_count := archive.total_changes - initial_changes:
                self.notes.append(f"{added_count:,} crops were restored.")
        return bool(added_count)

    def _restore_weights(self) -> None:
        """Copy weight files that are missing from their configured paths into the workspace, and update the config."""
        config, assignments = self.layout.config, []
        for key, configured_path in list_weight_files(read_settings(config)).items():
            if (
                (backup_file := self.manifest.weights.get(key))
                and backup_file not in self.skipped
                and not configured_path.is_file()
            ):
                self._copy_if_absent(backup_file, path := self.layout.root / "weights" / Path(backup_file).name)
                assignments.append(f"{key}={path}")
                self.notes.append(f"{configured_path} does not exist, so {key} is now the restored {path}.")
        if assignments:
            update_config(config, assignments)

    def _copy_if_absent(self, backup_file: str, path: Path) -> None:
        if backup_file not in self.skipped and not path.exists():
            with replace_atomically(path) as temporary_path:
                shutil.copyfile(self.backup / backup_file, temporary_path)

    def _move_aside_if_different(self, path: Path, backup_file: str) -> None:
        if backup_file not in self.skipped and path.is_file() and compute_file_digest(path) != Path(backup_file).stem:
            self._move_aside(path)

    def _move_aside(self, path: Path) -> None:
        destination = (
            self.layout.root / f"before-restore-{time.strftime('%Y%m%d-%H%M%S')}" / self.layout.to_stored_path(path)
        )
        move_database(path, destination)
        if destination.exists():
            self.notes.append(f"{path} was replaced by the backup's copy, and is kept as {destination}.")


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, uri=True, isolation_level=None, timeout=120)


def _is_intact_database(path: Path) -> bool:
    """Return whether `path` is an intact database with tables. SQLite accepts an empty file as a valid database."""
    if not path.is_file():
        return False
    try:
        with closing(_connect(path)) as database:
            has_tables = database.execute("SELECT 1 FROM sqlite_master").fetchone()
            return bool(has_tables) and database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        if is_corruption_error(error):
            return False
        raise


def _merge_tables(database: sqlite3.Connection, replace: bool) -> None:
    """Insert the rows of each table in the attached schema `copy`. With `replace`, delete the existing rows first."""
    tables = database.execute("SELECT name, sql FROM copy.sqlite_master WHERE type = 'table'").fetchall()
    for name, create_sql in tables:
        database.execute(create_sql.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS", 1))
        if replace:
            database.execute(f"DELETE FROM main.{name}")
        database.execute(f"INSERT OR IGNORE INTO main.{name} SELECT * FROM copy.{name}")
