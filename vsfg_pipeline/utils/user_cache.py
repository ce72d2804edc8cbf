"""The per-user cache of downloaded and converted models, which all workspaces share."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from vsfg_pipeline.utils.atomic import rename_with_retry, write_text
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_file_digest

CHECKSUMS_FILENAME = "checksums.json"  # Its mtime is the time at which the directory was last verified.
VERIFY_INTERVAL_SECONDS = 24 * 3600


def get_cache_root() -> Path:
    return Path(os.environ.get("VSFG_CACHE") or user_cache_path("vsfg", appauthor=False)).expanduser().absolute()


def get_cached_directory(name: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache directory `name`. If it is absent or corrupt, create it atomically with `fill`, under a lock."""
    directory = get_cache_root() / name
    if _is_intact(directory):
        with suppress(OSError):
            os.utime(directory)  # Pruning deletes by mtime.
        return directory
    partial_directory = directory.with_name(f"{directory.name}.partial")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{directory.name}.lock")):
            if not _is_intact(directory):
                shutil.rmtree(partial_directory, ignore_errors=True)
                partial_directory.mkdir()
                fill(partial_directory)
                _sync_files(partial_directory)
                write_text(partial_directory / CHECKSUMS_FILENAME, json.dumps(_compute_checksums(partial_directory)))
                shutil.rmtree(directory, ignore_errors=True)
                rename_with_retry(partial_directory, directory)
    except OSError as error:
        raise VsfgError(
            f"Cannot fill the model cache {directory}: {error}. Set VSFG_CACHE to a writable directory with free space."
        ) from error
    return directory


def _is_intact(directory: Path) -> bool:
    """Verify the checksums of `directory` if a file has changed or `VERIFY_INTERVAL_SECONDS` have passed.

    A corrupt model can load without error and produce wrong vectors.
    """
    checksums_path = directory / CHECKSUMS_FILENAME
    try:
        if not checksums_path.exists():  # The files were copied in manually, or written by a release without checksums.
            if checksums := _compute_checksums(directory):
                with suppress(OSError):
                    write_text(checksums_path, json.dumps(checksums))
            return bool(checksums)
        verified_at = checksums_path.stat().st_mtime
        expected = dict(json.loads(checksums_path.read_bytes()))
        stats = ((directory / name).stat() for name in expected)
        modified_at = max(max(stat.st_mtime, stat.st_ctime) for stat in stats)
        if modified_at < verified_at <= time.time() < verified_at + VERIFY_INTERVAL_SECONDS:
            return True
        if any(compute_file_digest(directory / name) != checksum for name, checksum in expected.items()):
            return False
    except (OSError, ValueError, TypeError):
        return False
    with suppress(OSError):  # The cache may be read-only.
        checksums_path.touch()
    return True


def _compute_checksums(directory: Path) -> dict[str, str]:
    return {path.name: compute_file_digest(path) for path in directory.iterdir() if not path.name.startswith(".")}


def _sync_files(directory: Path) -> None:
    """Sync the files to disk. Otherwise a power failure can leave the renamed directory with empty files."""
    for path in directory.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
