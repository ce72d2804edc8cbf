"""Atomic file writes: after a crash, and to concurrent readers, a file is either complete or absent."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RENAME_TIMEOUT_SECONDS = 2


@contextmanager
def create_temporary_path(directory: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a unique path in `directory`, and delete the file at that path on exit."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".{uuid.uuid4().hex}.tmp{suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` to disk, then rename it to `path`."""
    with temporary_path.open("rb+") as file:
        os.fsync(file.fileno())
    rename_with_retry(temporary_path, path)


def rename_with_retry(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, retrying on PermissionError for `RENAME_TIMEOUT_SECONDS`.

    Windows denies the rename while any process, such as a reader or a virus scanner, has either file open.
    """
    deadline = time.monotonic() + RENAME_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(destination)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    with create_temporary_path(path.parent, path.suffix) as temporary_path:
        yield temporary_path
        commit_file(temporary_path, path)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
