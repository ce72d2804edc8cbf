"""Back up the state that cannot be recomputed. The lake may be in use, and only new crops are copied."""

import json
import random
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from vsfg_pipeline.config.file import list_weight_files
from vsfg_pipeline.lake.archive import Archive
from vsfg_pipeline.lake.database import is_corruption_error
from vsfg_pipeline.lake.lake import LAKE_FORMAT, Lake
from vsfg_pipeline.lake.mounts import find_mount_point, find_unmounted_directory, record_mount_point
from vsfg_pipeline.lake.output_paths import check_outside_workspace_files
from vsfg_pipeline.lake.store import get_utc_timestamp
from vsfg_pipeline.maintenance.backup_format import (
    CROPS_DIRECTORY,
    FILES_DIRECTORY,
    LOCK_FILENAME,
    MANIFEST_FILENAME,
    STORE_PATH,
    BackupManifest,
    StoreWatermark,
    is_intact,
    open_backup_database,
    read_backup_manifest,
    write_backup_manifest,
)
from vsfg_pipeline.models import registry
from vsfg_pipeline.utils.atomic import commit_file, create_temporary_path
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_file_digest
from vsfg_pipeline.utils.progress import track_progress

BACKUP_DESTINATION_RECORD = "backup_destinations"  # Record kind: the mount point of each backup directory.
CROPS_PER_PACK = 2000
# Each backup verifies this many bytes of randomly chosen earlier packs, and rewrites any corrupt pack.
RECHECKED_BYTES = 10**9
# `+rowid` reads the ids from the index, and sorts them in disk order.
_CROP_IDS_SQL = "SELECT crop_id FROM crops ORDER BY +rowid"


class BackupSummary(NamedTuple):
    crop_count: int
    new_crop_count: int
    corrupt_crop_count: int
    """The number of crops that are corrupt in the lake, and were omitted."""
    size_bytes: int


def create_backup(lake: Lake, directory: Path, new: bool = False) -> BackupSummary:
    """Back up `lake` to `directory`. With `new`, start a backup even if the drive appears to be unmounted.

    The store is copied first. Crops and models are written before the store refers to them, so none is missed.
    """
    directory = directory.resolve()
    _check_destination(lake, directory)
    try:
        if not new:
            _check_mounted(lake, directory)
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK_FILENAME):
            return _write_backup(lake, directory, read_backup_manifest(directory))
    except sqlite3.DatabaseError as error:
        if not is_corruption_error(error):
            raise
        raise _build_corruption_error(lake.layout.durable) from error


def _write_backup(lake: Lake, directory: Path, previous: BackupManifest | None) -> BackupSummary:
    layout, archive = lake.layout, Archive(lake)
    identity = archive.get_identity()
    if lake.store.check_integrity():
        raise _build_corruption_error(layout.store)
    with closing(sqlite3.connect(layout.store, timeout=120)) as store:
        if previous and not (previous.mark.is_contained_in(store) and previous.archive == identity):
            raise VsfgError(
                f"{directory} contains decisions or crops that {layout.root} lacks, and was not changed. If it is this "
                "workspace's backup, use `vsfg restore` first. Otherwise back up into a new directory."
            )
    # Recorded before the store is copied, so that the workspace does not get ahead of its backup.
    lake.store.put_records(BACKUP_DESTINATION_RECORD, {str(directory): str(find_mount_point(directory))})
    record_mount_point(lake, directory)
    databases = [layout.store, *sorted(set(layout.durable.glob("[!.]*.sqlite")) - {layout.store})]
    files = {layout.to_stored_path(path): _save_database(directory, path) for path in databases}
    with closing(open_backup_database(directory / files[STORE_PATH])) as store:
        watermark = StoreWatermark.from_store(store)
    files |= _save_models(lake, directory, previous) | {
        layout.to_stored_path(path): _save_file(directory, path) for path in _list_settings_files(lake)
    }
    weights = {}
    for key, path in list_weight_files(lake.settings).items():
        if backup_file := _save_file(directory, path) if path.is_file() else previous and previous.weights.get(key):
            weights[key] = backup_file

    packs = _read_intact_packs(directory, previous)
    packed_ids = {crop_id for crop_ids in packs.values() for crop_id in crop_ids}
    missing_ids = [crop_id for (crop_id,) in archive.fetch_all(_CROP_IDS_SQL) if crop_id not in packed_ids]
    new_packs = dict(_save_crops(directory, archive, missing_ids))

    manifest = BackupManifest(
        format=LAKE_FORMAT,
        made_at=get_utc_timestamp(),
        mark=watermark,
        archive=identity,
        files=files,
        weights=weights,
        packs=[*packs, *new_packs],
    )
    write_backup_manifest(directory, manifest)
    backup_files = {directory / backup_file for backup_file in manifest.backup_files}
    for path in {
        *directory.glob(f"{FILES_DIRECTORY}/*"),
        *directory.glob(f"{CROPS_DIRECTORY}/*"),
        *directory.glob(".*.tmp*"),
    } - backup_files:
        with suppress(OSError):
            path.unlink()
    new_count = sum(new_packs.values())
    return BackupSummary(
        len(packed_ids) + new_count,
        new_count,
        len(missing_ids) - new_count,
        sum(backup_file.stat().st_size for backup_file in backup_files),
    )


def _check_destination(lake: Lake, directory: Path) -> None:
    check_outside_workspace_files(lake, directory)
    is_in_use = directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*")))
    if is_in_use and not (directory / MANIFEST_FILENAME).exists() and not _is_partial_backup(directory):
        raise VsfgError(
            f"{directory} is neither empty nor a backup. Give a new directory, such as {directory / 'vsfg'}."
        )


def _check_mounted(lake: Lake, destination: Path) -> None:
    mount_points = lake.store.get_records(BACKUP_DESTINATION_RECORD)
    mount_point = mount_points.get(str(destination))
    # A directory that contained a backup and is now missing or empty is treated as a mount point.
    backup_ancestors = {ancestor for path in map(Path, mount_points) for ancestor in (path, *path.parents)}
    if mount_point and not any((destination / name).exists() for name in (MANIFEST_FILENAME, FILES_DIRECTORY)):
        reason = "the backup that was made there is absent"
    elif mount_point and find_mount_point(destination) in Path(mount_point).parents:
        reason = f"no drive is mounted on {mount_point}"
    elif unmounted := find_unmounted_directory(lake, destination, backup_ancestors):
        reason = f"no drive is mounted on {unmounted}"
    else:
        return
    raise VsfgError(
        f"Nothing was written to {destination}, because {reason}. Mount the drive and try again. "
        "To start another backup at this path, such as on a second drive, add --new."
    )


def _is_partial_backup(directory: Path) -> bool:
    """Return whether `directory` contains only the files of an interrupted first backup."""
    names = {path.name for path in directory.glob("[!.]*") if path.name != LOCK_FILENAME}
    paths = (path for name in (FILES_DIRECTORY, CROPS_DIRECTORY) for path in (directory / name).glob("[!.]*"))
    return (
        directory.is_dir()
        and names <= {name for name in (FILES_DIRECTORY, CROPS_DIRECTORY) if (directory / name).is_dir()}
        and all(map(is_intact, paths))
    )


def _build_corruption_error(path: Path) -> VsfgError:
    return VsfgError(f"{path} is damaged, so the backup was not changed. See `vsfg verify` and `vsfg restore`.")


def _list_settings_files(lake: Lake) -> list[Path]:
    layout = lake.layout
    paths = [layout.format, layout.config, layout.root / "workspace.yaml", layout.root / "dagster.yaml"]
    return [path for path in paths if path.is_file()]


def _save_models(lake: Lake, directory: Path, previous: BackupManifest | None) -> dict[str, str]:
    """Copy the models, and return their backup files by workspace path.

    Models are immutable, so an intact earlier copy is retained while its model is stored or promoted, even if the
    workspace's files are corrupt.
    """
    layout = lake.layout
    cards = list(layout.models.glob(f"*/{registry.CARD_FILENAME}"))
    model_ids = {card.parent.name for card in cards}.union(*lake.store.get_records(registry.PROMOTION_RECORD).values())
    files = {
        stored_path: backup_file
        for stored_path, backup_file in (previous.files if previous else {}).items()
        if (model_directory := (layout.root / stored_path).parent).parent == layout.models
        and model_directory.name in model_ids
        and is_intact(directory / backup_file)
    }
    for card in cards:
        with suppress(FileNotFoundError):  # The model was pruned concurrently.
            new_paths = [path for path in card.parent.glob("[!.]*") if layout.to_stored_path(path) not in files]
            files |= {layout.to_stored_path(path): _save_file(directory, path) for path in new_paths}
    return files


def _commit_backup_file(directory: Path, subdirectory: str, temporary_path: Path, suffix: str) -> str:
    """Rename `temporary_path` to its checksum in `subdirectory`, and return its path within the backup."""
    backup_file = f"{subdirectory}/{compute_file_digest(temporary_path)}{suffix}"
    commit_file(temporary_path, directory / backup_file)
    return backup_file


def _save_file(directory: Path, path: Path) -> str:
    suffix = path.suffix if path.suffix[1:].isalnum() else ""
    if is_intact(directory / (backup_file := f"{FILES_DIRECTORY}/{compute_file_digest(path)}{suffix}")):
        return backup_file
    with create_temporary_path(directory / FILES_DIRECTORY) as temporary_path:
        shutil.copyfile(path, temporary_path)
        return _commit_backup_file(directory, FILES_DIRECTORY, temporary_path, suffix)


def _save_database(directory: Path, path: Path) -> str:
    """Copy the tables of the database at `path` in one read transaction, without indexes and crops.

    Writers are not blocked.
    """
    with create_temporary_path(directory / FILES_DIRECTORY) as temporary_path:
        with closing(open_backup_database(temporary_path)) as copy:
            copy.execute("PRAGMA main.journal_mode = OFF")
            copy.execute("ATTACH ? AS live", (str(path),))
            copy.execute("BEGIN")
            tables_sql = "SELECT name, sql FROM live.sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
            for name, create_sql in copy.execute(tables_sql).fetchall():
                copy.execute(create_sql)
                if name != "crops":
                    copy.execute(f"INSERT INTO main.{name} SELECT * FROM live.{name}")
            copy.execute("COMMIT")
        return _commit_backup_file(directory, FILES_DIRECTORY, temporary_path, path.suffix)


def _read_intact_packs(directory: Path, previous: BackupManifest | None) -> dict[str, list[str]]:
    """Return the crop ids of each usable pack. Packs of an interrupted backup are verified and reused."""
    listed_packs, packs, remaining_bytes = set(previous.packs if previous else ()), {}, RECHECKED_BYTES
    paths = list(directory.glob(f"{CROPS_DIRECTORY}/[!.]*.parquet"))
    for path in track_progress(random.sample(paths, len(paths)), "Checking the last backup"):
        backup_file = f"{CROPS_DIRECTORY}/{path.name}"
        if (remaining_bytes <= 0 and backup_file in listed_packs) or is_intact(path):
            with suppress(pa.ArrowException, OSError), pq.ParquetFile(path, page_checksum_verification=True) as pack:
                packs[backup_file] = pack.read(["crop_id"])["crop_id"].to_pylist()
        remaining_bytes -= path.stat().st_size
    return dict(sorted(packs.items()))


def _save_crops(directory: Path, archive: Archive, crop_ids: list[str]) -> Iterator[tuple[str, int]]:
    """Write `crop_ids` to new packs, and yield each pack's path within the backup and its crop count."""
    for start in track_progress(range(0, len(crop_ids), CROPS_PER_PACK), "Copying crops", unit="pack"):
        ids_json = json.dumps(crop_ids[start : start + CROPS_PER_PACK])
        rows = archive.fetch_all("SELECT * FROM crops WHERE crop_id IN (SELECT value FROM json_each(?))", (ids_json,))
        if intact_rows := [dict(row) for row in rows if zlib.crc32(row["jpeg"]) == row["crc"]]:
            with create_temporary_path(directory / CROPS_DIRECTORY) as temporary_path:
                with temporary_path.open("wb") as file:
                    write_options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
                    pq.write_table(pa.Table.from_pylist(intact_rows), file, write_page_checksum=True, **write_options)
                yield _commit_backup_file(directory, CROPS_DIRECTORY, temporary_path, ".parquet"), len(intact_rows)
