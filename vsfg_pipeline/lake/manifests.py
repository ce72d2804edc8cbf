"""Published outputs. Files are content-addressed and immutable, and replacing a manifest publishes them atomically."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError

from vsfg_pipeline.lake.integrity import add_json_checksum, has_invalid_checksum, is_altered
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.errors import VsfgError

MANIFEST_FILENAME = "manifest.json"
FAILURE_FILENAME = "failure.json"
REBUILD_HINT = "`vsfg run` rebuilds it."
GRACE_SECONDS = 600  # How long a superseded file is kept for open snapshots.
# Each staleness check reads every manifest, so parsed manifests are cached and paths are handled as strings.
_MANIFEST_CACHE: dict[str, tuple[tuple[int, ...], "Manifest"]] = {}


class StoredFile(BaseModel):
    path: str
    """Relative to `layout.derived`. The file may be in another output's directory."""
    size: int
    checksum: str

    def get_path(self, layout: WorkspaceLayout) -> Path:
        return layout.derived / self.path

    def get_path_string(self, layout: WorkspaceLayout) -> str:
        """Return `get_path` as a string, which is several times faster to construct."""
        return f"{layout.derived}{os.sep}{self.path.replace('/', os.sep)}"

    def find_corruption(self, layout: WorkspaceLayout, thorough: bool = False) -> str | None:
        """Return a message if the file is missing or corrupt. Without `thorough`, only a modified file is read."""
        path = self.get_path_string(layout)
        try:
            stat = os.stat(path)
            is_intact = stat.st_size == self.size and not is_altered(layout, path, stat, self.checksum, thorough)
        except FileNotFoundError:
            return f"{path} is missing"
        return None if is_intact else f"{path} is damaged"


class Manifest(BaseModel):
    asset: str
    batch: str | None
    version: str
    """Digest of the files and facts. Downstream assets are rebuilt only when it changes."""
    inputs: dict[str, str]
    """The version of each input, by name."""
    files: dict[str, StoredFile]
    facts: dict[str, Any]
    counts: dict[str, int | float | str]
    notes: list[str]
    skipped: str | None
    preview: str | None
    run_id: str | None
    finished: float
    seconds: float

    def get_path(self, layout: WorkspaceLayout, name: str) -> Path:
        return self.files[name].get_path(layout)

    def read_table(self, layout: WorkspaceLayout, table: str, columns: list[str] | None = None) -> pa.Table:
        with pq.ParquetFile(self.get_path(layout, f"{table}.parquet"), page_checksum_verification=True) as file:
            return file.read(columns)

    def find_corruption(self, layout: WorkspaceLayout) -> list[str]:
        return [problem for file in self.files.values() if (problem := file.find_corruption(layout))]

    def delete_corrupt_files(self, layout: WorkspaceLayout) -> list[str]:
        """Verify every file, delete the corrupt ones so that the next run rebuilds them, and return the problems."""
        problems = []
        for file in self.files.values():
            if problem := file.find_corruption(layout, thorough=True):
                file.get_path(layout).unlink(missing_ok=True)
                problems.append(problem)
        return problems

    def require_intact(self, layout: WorkspaceLayout, error: type[VsfgError] = VsfgError) -> None:
        """Raise `error` if a file is missing or corrupt. This is for readers, which cannot rebuild it."""
        if problems := self.find_corruption(layout):
            raise error(f"{problems[0]}. {REBUILD_HINT}")


def read_manifest(layout: WorkspaceLayout, asset: str, batch: str | None = None) -> Manifest | None:
    """Return the manifest, or None if it is absent or corrupt. In both cases the output is stale."""
    path = os.path.join(_get_cached_output_directory(layout, asset, batch), MANIFEST_FILENAME)
    try:
        stat = os.stat(path)
        signature = stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size
        if path not in _MANIFEST_CACHE or _MANIFEST_CACHE[path][0] != signature:
            with open(path, "rb") as file:
                text = file.read()
            if has_invalid_checksum(text):
                return None
            _MANIFEST_CACHE[path] = signature, Manifest.model_validate_json(text)
    except (FileNotFoundError, ValidationError):
        return None
    return _MANIFEST_CACHE[path][1]


def publish_manifest(layout: WorkspaceLayout, manifest: Manifest) -> None:
    if previous := read_manifest(layout, manifest.asset, manifest.batch):
        for name in previous.files:
            if (path := previous.get_path(layout, name)).exists():
                path.touch()  # Starts its grace period.
    write_text(
        layout.get_output_directory(manifest.asset, manifest.batch) / MANIFEST_FILENAME,
        add_json_checksum(manifest.model_dump_json(indent=1).encode()).decode(),
    )


def delete_unreferenced_files(layout: WorkspaceLayout, outputs: Iterable[tuple[str, str | None]]) -> None:
    """Delete the derived files that none of `outputs` references and whose grace period has ended.

    These are superseded files, temporary files left by a crash, and the files of removed batches.
    """
    referenced = set()
    for asset, batch in outputs:
        directory = _get_cached_output_directory(layout, asset, batch)
        referenced |= {os.path.join(directory, MANIFEST_FILENAME), os.path.join(directory, FAILURE_FILENAME)}
        if manifest := read_manifest(layout, asset, batch):
            referenced |= {file.get_path_string(layout) for file in manifest.files.values()}
    cutoff = time.time() - GRACE_SECONDS
    for directory, subdirectories, filenames in os.walk(layout.derived):
        with suppress(OSError):
            if not (subdirectories or filenames) and os.stat(directory).st_mtime < cutoff:
                os.rmdir(directory)
        for path in {os.path.join(directory, name) for name in filenames} - referenced:
            with suppress(OSError):  # Another run deleted it, or a reader on Windows has it open.
                if os.stat(path).st_mtime < cutoff:
                    os.unlink(path)


@lru_cache(maxsize=100_000)
def _get_cached_output_directory(layout: WorkspaceLayout, asset: str, batch: str | None) -> str:
    return str(layout.get_output_directory(asset, batch))
