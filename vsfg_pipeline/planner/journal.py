"""Record the result of the last run and the failed checks. Build failures are recorded by `planner.failures`."""

import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from vsfg_pipeline.lake.lake import check_format_supported
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.planner.failures import is_locked
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.errors import DISK_FULL_MESSAGE, format_error

PROCESS_DIED_MESSAGE = "The process ended unexpectedly: it was killed, the computer shut down, or the disk was full."
OVERDUE_AFTER = timedelta(hours=36)
OVERDUE_ADVICE = "If the pipeline should run every night, check that `vsfg ui` or the scheduler is running."
_LAST_RUN_FILENAME = "last-run.json"
_RUN_MARKER_SUFFIX = ".begun"
_CHECK_SUFFIX = ".check"


class RunResult(BaseModel):
    at: datetime
    """The end time of the run, or the start time if its process died."""
    problem: str | None = None

    @classmethod
    def from_timestamp(cls, timestamp: float, problem: str | None = None) -> "RunResult":
        return cls(at=datetime.fromtimestamp(timestamp, UTC), problem=problem)

    @property
    def is_overdue(self) -> bool:
        """Whether a nightly run has been missed, assuming that the workspace runs nightly."""
        return datetime.now(UTC) - self.at > OVERDUE_AFTER


@contextmanager
def record_run(layout: WorkspaceLayout) -> Iterator[None]:
    """Record the block as a run, which fails if the block raises.

    A run in progress is an empty marker file and a lock. They need no disk space, and a marker whose lock is free
    identifies a killed process.
    """
    check_format_supported(layout)
    if not layout.format.exists():  # No workspace, or one that this run is about to set up.
        yield
        return
    marker_path, problem = layout.journal / f"{uuid.uuid4().hex}{_RUN_MARKER_SUFFIX}", None
    layout.journal.mkdir(exist_ok=True)
    with FileLock(layout.get_lock_path(marker_path.name)) as lock:
        marker_path.touch()
        try:
            yield
        except BaseException as error:
            problem = format_error(error)
            raise
        finally:
            with suppress(OSError):
                write_run_result(layout, time.time(), problem)
                marker_path.unlink()
                lock.release()
                layout.get_lock_path(marker_path.name).unlink(missing_ok=True)


def write_run_result(layout: WorkspaceLayout, timestamp: float, problem: str | None) -> None:
    """Record a run's result unless a later one is stored, and delete the markers of runs that died before it."""
    result, stored_result = RunResult.from_timestamp(timestamp, problem), _read_stored_result(layout)
    if stored_result and result.at <= stored_result.at <= datetime.now(UTC):
        return
    write_text(layout.journal / _LAST_RUN_FILENAME, result.model_dump_json())
    for marker_path, killed_run in _iter_killed_runs(layout):
        if killed_run.at <= result.at:
            marker_path.unlink(missing_ok=True)
            layout.get_lock_path(marker_path.name).unlink(missing_ok=True)


def read_last_run_result(layout: WorkspaceLayout) -> RunResult | None:
    """Return the result of the latest run that died and is not superseded, or else the stored result."""
    killed_runs = [killed_run for _, killed_run in _iter_killed_runs(layout)]
    return max(killed_runs, key=lambda killed_run: killed_run.at) if killed_runs else _read_stored_result(layout)


def record_check(layout: WorkspaceLayout, asset: str, problems: Sequence[str]) -> None:
    """Record the check result of `asset`. A failure persists across runs until the check passes."""
    path = layout.journal / f"{asset}{_CHECK_SUFFIX}"
    if problems:
        write_text(path, problems[0] + (f" That is the first of {len(problems):,} problems." if problems[1:] else ""))
    else:
        path.unlink(missing_ok=True)


def read_failed_checks(layout: WorkspaceLayout) -> dict[str, str]:
    failed = {}
    for path in sorted(layout.journal.glob(f"*{_CHECK_SUFFIX}")):
        with suppress(FileNotFoundError):
            failed[path.stem] = path.read_text(encoding="utf-8", errors="replace")
    return failed


def _read_stored_result(layout: WorkspaceLayout) -> RunResult | None:
    try:
        return RunResult.model_validate_json((layout.journal / _LAST_RUN_FILENAME).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _iter_killed_runs(layout: WorkspaceLayout) -> Iterator[tuple[Path, RunResult]]:
    for marker_path in list(layout.journal.glob(f"*{_RUN_MARKER_SUFFIX}")):
        if not is_locked(layout, marker_path.name):
            with suppress(FileNotFoundError):  # The run finished concurrently.
                problem = DISK_FULL_MESSAGE if _is_disk_nearly_full(layout) else PROCESS_DIED_MESSAGE
                yield marker_path, RunResult.from_timestamp(marker_path.stat().st_mtime, problem)


def _is_disk_nearly_full(layout: WorkspaceLayout) -> bool:
    return shutil.disk_usage(layout.lake).free < 1e6
