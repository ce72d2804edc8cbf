"""Distinguishes faults of a drive from faults of a file, when a file is missing or cannot be decoded.

An unmounted drive leaves an empty directory, as a wiped card does, so the store records each batch's mount points.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

from vsfg_pipeline.lake.archive import Archive
from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.ingest.decoding.errors import (
    DecoderCrashError,
    FileUnavailableError,
    RejectedFileError,
    TransientDecodeError,
)
from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import Item, map_in_subprocesses
from vsfg_pipeline.stages.ingest.decoding.tasks import CropTask, IdentifyTask, SampleTask, SourceFile
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.hashing import compute_digest, compute_file_digest

Task = TypeVar("Task", IdentifyTask, SampleTask, CropTask)

MOUNTS_RECORD = "mounts"
"""Record kind: the relative paths of a batch's mount points, by batch name. "." is the batch directory."""


def run_decode_tasks(
    lake: Lake, function: Callable[[Task], Iterable[Item]], tasks: Iterable[Task]
) -> Iterator[tuple[Task, Item | UnreadableFileError | None]]:
    """Run `map_in_subprocesses`, and reclassify its errors.

    An error caused by the drive becomes FileUnavailableError. A file's first decoder crash or timeout stays transient,
    and a repeated one becomes RejectedFileError.
    """
    for task, reply in map_in_subprocesses(function, tasks, lake.settings.limits.decode_seconds):
        if isinstance(reply, UnreadableFileError) and _is_unavailable(task.original, reply):
            reply = FileUnavailableError(task.original.entry.file)
        elif isinstance(reply, DecoderCrashError) and Archive(lake).record_crash(compute_digest(*task.original.entry)):
            reply = RejectedFileError(
                f"{reply} This file has failed that way before. Convert it, or remove it from the directory."
            )
        yield task, reply


def _is_unavailable(original: SourceFile, problem: UnreadableFileError) -> bool:
    """Return whether `problem` was caused by the file or its drive becoming unavailable.

    An unplugged drive can still list its files for a while, and decoders misreport OS errors, so the file is read.
    """
    if not original.is_unchanged():
        return True
    if type(problem) is TransientDecodeError:
        try:
            compute_file_digest(original.path)
        except OSError as error:
            return not isinstance(error, PermissionError)
    return False


def is_reachable(lake: Lake, batch: Batch, subdirectory: str = ".") -> bool:
    """Return whether `subdirectory` of the batch can be opened and is not an unmounted mount point."""
    path = batch.directory / subdirectory
    try:
        with os.scandir(path) as entries:
            is_empty = next(entries, None) is None
    except OSError:
        return False
    return not (is_empty and subdirectory in _load_mounts(lake, batch) and not _is_mount(path))


def record_mounts(lake: Lake, batch: Batch, files: Iterable[str]) -> None:
    """Record the mount points above `files`, and keep the recorded ones under which no file was listed."""
    directories = {
        str(ancestor)
        for directory in {file.rpartition("/")[0] for file in files}
        for ancestor in _list_self_and_parents(directory)
    }
    mounts = {directory for directory in directories if _is_mount(batch.directory / directory)}
    mounts |= {directory for directory in _load_mounts(lake, batch) if directory not in directories}
    lake.store.put_records(MOUNTS_RECORD, {batch.name: sorted(mounts) or None})


def is_on_unmounted_drive(lake: Lake, batch: Batch, file: str) -> bool:
    """Return whether the unlisted `file` may still exist, because its nearest existing ancestor is unreachable."""
    try:
        os.stat(batch.directory / file)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        return True
    for directory in _list_self_and_parents(file.rpartition("/")[0]):
        path = batch.directory / directory
        if os.path.lexists(path):
            return not (os.path.isfile(path) or is_reachable(lake, batch, str(directory)))
    return True


def _list_self_and_parents(directory: str) -> list[PurePosixPath]:
    path = PurePosixPath(directory)
    return [path, *path.parents]


def _load_mounts(lake: Lake, batch: Batch) -> list[str]:
    return list(lake.store.get_record(MOUNTS_RECORD, batch.name) or ())


def _is_mount(path: Path) -> bool:
    return os.path.ismount(os.path.realpath(path))
