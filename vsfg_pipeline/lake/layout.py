"""The paths of a workspace's files and directories."""

import re
from pathlib import Path, PureWindowsPath

from vsfg_pipeline.utils.hashing import compute_digest


class WorkspaceLayout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "assets_config" / "pipeline.yaml"
        self.lake = root / "data_lake"
        self.format = self.lake / "format.json"
        self.inbox = self.lake / "inbox"

        self.durable = self.lake / "durable"  # Cannot be recomputed, so this directory needs backups.
        self.store = self.durable / "store.sqlite"
        self.archive = self.durable / "archive.sqlite"
        self.models = self.durable / "models"
        self.frame_copies = self.durable / "frames" / "copies.sqlite"  # Size-limited and excluded from backups.

        self.derived = self.lake / "derived"  # Safe to delete: the next run rebuilds it.
        self.cache = self.lake / "cache"
        self.reports = self.lake / "reports"
        self.locks = self.lake / "locks"
        self.journal = self.lake / "journal"
        self.dagster = self.lake / "dagster"

    def get_output_directory(self, asset: str, batch: str | None = None) -> Path:
        """Return the output directory of `asset`, or of its partition `batch`."""
        return self.derived / asset / _to_directory_name(batch) if batch else self.derived / asset

    def to_stored_path(self, path: Path) -> str:
        """Return `path` as text, relative to the workspace if it is inside, so that the workspace can be moved."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def resolve_stored_path(self, stored_path: str) -> Path:
        """Invert `to_stored_path`. A path from another system, such as E:/cards on Linux, is returned unchanged."""
        return Path(stored_path) if PureWindowsPath(stored_path).root else self.root / stored_path

    def get_lock_path(self, name: str, batch: str | None = None) -> Path:
        return self.locks / (f"{name}.{_to_directory_name(batch)}.lock" if batch else f"{name}.lock")


def _to_directory_name(batch: str) -> str:
    """Return a readable, portable name for `batch` that is unique even on case-insensitive file systems."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', batch)[:40]}-{compute_digest(batch)[:8]}"
