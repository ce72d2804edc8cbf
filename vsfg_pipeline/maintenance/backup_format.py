"""Define the backup's format: immutable files named by their checksum, and the manifest backup.json.

Renaming a new manifest into place replaces the backup atomically, and no file is copied twice.
"""

import os
import sqlite3
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import quote

from pydantic import BaseModel, StringConstraints, ValidationError

from vsfg_pipeline.lake.decisions import ADDITIONS_QUERY, RETRACTIONS_QUERY
from vsfg_pipeline.lake.lake import LAKE_FORMAT
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import DIGEST_LENGTH, compute_digest, compute_file_digest

MANIFEST_FILENAME, FILES_DIRECTORY, CROPS_DIRECTORY, LOCK_FILENAME = "backup.json", "files", "crops", "backup.lock"
STORE_PATH, ARCHIVE_PATH = "data_lake/durable/store.sqlite", "data_lake/durable/archive.sqlite"
_WATERMARK_QUERIES = ("SELECT id, made_at FROM records", ADDITIONS_QUERY, RETRACTIONS_QUERY)
_PATH_COMPONENT = r"(/[^/\\.\x00][^/\\\x00]*)"

BackupPath = Annotated[
    str, StringConstraints(pattern=rf"^({FILES_DIRECTORY}|{CROPS_DIRECTORY})/[0-9a-f]{{{DIGEST_LENGTH}}}(\.\w+)?$")
]
"""A file's path relative to the backup directory."""
WorkspacePath = Annotated[str, StringConstraints(pattern=rf"^(\w+\.yaml|(assets_config|data_lake){_PATH_COMPONENT}+)$")]
"""A file's path relative to the workspace root."""


class StoreWatermark(NamedTuple):
    """The id and time of a store's last record, decision and retraction, and its number of retractions.

    Rows are only appended or retracted, so these identify the store's whole content.
    """

    record: tuple[int, str] | None
    decision: tuple[int, str] | None
    retraction: tuple[int, str] | None
    retraction_count: int

    @classmethod
    def from_store(cls, store: sqlite3.Connection) -> "StoreWatermark":
        record, decision, retraction = (
            store.execute(f"SELECT * FROM ({query}) ORDER BY {order} DESC LIMIT 1").fetchone()
            for query, order in zip(_WATERMARK_QUERIES, ("id", "id", "retracted_at"), strict=True)
        )
        return cls(record, decision, retraction, _count_retractions(store))

    def is_contained_in(self, store: sqlite3.Connection) -> bool:
        """Return whether `store` contains everything up to this watermark."""
        return self.retraction_count <= _count_retractions(store) and all(
            store.execute(f"SELECT * FROM ({query}) WHERE id = ?", last[:1]).fetchone() == last
            for query, last in zip(_WATERMARK_QUERIES, self[:3], strict=True)
            if last
        )


def _count_retractions(store: sqlite3.Connection) -> int:
    return int(store.execute(f"SELECT count(*) FROM ({RETRACTIONS_QUERY})").fetchone()[0])


class _FormatHeader(BaseModel):
    format: int


class BackupManifest(_FormatHeader):
    """The content of backup.json. The field names are stored keys."""

    made_at: str
    mark: StoreWatermark
    archive: str
    """The identity of the archive that the crops came from."""
    files: dict[WorkspacePath, BackupPath]
    """Backup files by workspace path. The archive's copy has no crops."""
    weights: dict[str, BackupPath]
    """The user's own weight files, by setting key."""
    packs: list[BackupPath]
    """Parquet files with the archive's crops."""
    seal: str = ""
    """The checksum of the other fields."""

    @property
    def backup_files(self) -> set[str]:
        return {*self.files.values(), *self.weights.values(), *self.packs}

    def add_checksum(self) -> "BackupManifest":
        """Return a copy whose `seal` is the checksum of the other fields."""
        return self.model_copy(update={"seal": compute_digest(self.model_dump(exclude={"seal"}))})


def read_backup_manifest(directory: Path) -> BackupManifest | None:
    """Return the verified manifest, or None if no backup in `directory` has finished."""
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        return None
    corruption_error = VsfgError(f"{path} is damaged. Restore from another backup, and back up into a new directory.")
    try:
        if (version := _FormatHeader.model_validate_json(path.read_bytes()).format) > LAKE_FORMAT:
            raise VsfgError(f"{path} has format {version}, and this vsfg reads up to {LAKE_FORMAT}. Upgrade vsfg.")
        manifest = BackupManifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise corruption_error from error
    if manifest != manifest.add_checksum():
        raise corruption_error
    return manifest


def write_backup_manifest(directory: Path, manifest: BackupManifest) -> None:
    write_text(directory / MANIFEST_FILENAME, manifest.add_checksum().model_dump_json(indent=1))


def is_intact(path: Path) -> bool:
    return path.is_file() and compute_file_digest(path) == path.stem


def open_backup_database(path: Path) -> sqlite3.Connection:
    """Open a backup's database without locking. It has one user, and network drives often refuse SQLite's locks."""
    return sqlite3.connect(_build_uri(path, "nolock=1"), uri=True, isolation_level=None, timeout=120)


def attach_backup_database(connection: sqlite3.Connection, path: Path) -> None:
    """Attach the database at `path` read-only, as the schema `copy`."""
    connection.execute("ATTACH ? AS copy", (_build_uri(path, "immutable=1"),))


def _build_uri(path: Path, option: str) -> str:
    """Return a SQLite URI. Unlike `Path.as_uri`, it keeps a network share's server in the path, as SQLite requires."""
    return f"file://{'' if path.as_posix().startswith('/') else '/'}{quote(os.fsencode(path.as_posix()))}?{option}"
