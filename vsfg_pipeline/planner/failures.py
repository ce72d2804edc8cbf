"""Failure records of unfinished builds, and the backoff before a retry."""

import time

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import FAILURE_FILENAME

INITIAL_BACKOFF_SECONDS = 60
MAX_BACKOFF_SECONDS = 6 * 3600


class FailureRecord(BaseModel):
    message: str
    inputs: dict[str, str]
    attempts: int
    at: float

    def is_backing_off(self, inputs: dict[str, str]) -> bool:
        """Return whether the daemon must delay a retry. The delay doubles per attempt and ends if `inputs` change."""
        backoff_seconds = min(INITIAL_BACKOFF_SECONDS * 2 ** (self.attempts - 1), MAX_BACKOFF_SECONDS)
        return inputs == self.inputs and time.time() < self.at + backoff_seconds


def read_failure(layout: WorkspaceLayout, asset: str, batch: str | None) -> FailureRecord | None:
    try:
        return FailureRecord.model_validate_json(
            (layout.get_output_directory(asset, batch) / FAILURE_FILENAME).read_bytes()
        )
    except (FileNotFoundError, ValidationError):
        return None


def read_finished_failure(layout: WorkspaceLayout, asset: str, batch: str | None) -> FailureRecord | None:
    """Like `read_failure`, but return None during a build, whose record is written before it starts."""
    if not read_failure(layout, asset, batch) or is_locked(layout, asset, batch):
        return None
    return read_failure(layout, asset, batch)


def write_failure(layout: WorkspaceLayout, asset: str, batch: str | None, failure: FailureRecord) -> None:
    """Overwrite the record in place, which is fast and works on a full disk. A partial record is read as None."""
    directory = layout.get_output_directory(asset, batch)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / FAILURE_FILENAME).write_text(failure.model_dump_json(), encoding="utf-8")


def clear_failure(layout: WorkspaceLayout, asset: str, batch: str | None) -> None:
    (layout.get_output_directory(asset, batch) / FAILURE_FILENAME).unlink(missing_ok=True)


def is_locked(layout: WorkspaceLayout, name: str, batch: str | None = None) -> bool:
    """Return whether a process holds the lock. The operating system releases it when that process ends."""
    try:
        with FileLock(layout.get_lock_path(name, batch), timeout=0):
            return False
    except Timeout:
        return True
