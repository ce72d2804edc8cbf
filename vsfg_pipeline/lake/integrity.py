"""Detect corrupt derived files without reading the entire lake on every staleness check.

Each scrub records its start time. A file whose mtime and ctime are earlier is assumed to be intact, and any other is
verified, so a copied lake is read once and is not stale. Corruption that changes neither timestamp is found by the
scrubs, which together verify every file once a week.
"""

import errno
import os
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.hashing import compute_file_digest

SCRUB_PERIOD_NS = 7 * 24 * 3600 * 10**9
_SCRUB_TIME_FILENAME = "scrubbed"
_CHECKSUM_PREFIX = b'{"crc": "%08x",'
_CHECKSUM_PREFIX_LENGTH = len(_CHECKSUM_PREFIX % 0)


def is_altered(layout: WorkspaceLayout, path: str, stat: os.stat_result, checksum: str, thorough: bool) -> bool:
    """Return whether `path` no longer has `checksum`. Without `thorough`, read it only if modified since the scrub."""
    try:
        if thorough:
            return compute_file_digest(Path(path)) != checksum
        modified_ns = max(stat.st_mtime_ns, stat.st_ctime_ns)
        return (
            modified_ns >= _read_last_scrub_time(layout)
            and _compute_cached_digest(path, stat.st_mtime_ns, stat.st_ctime_ns) != checksum
        )
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return True  # A bad sector.


def scrub_files(layout: WorkspaceLayout, files: Iterable[tuple[str, str]]) -> bool:
    """Delete the corrupt ones of the (path, checksum) `files`, to force a rebuild. Return whether any was deleted."""
    any_deleted, last_scrub_time = False, _read_last_scrub_time(layout)
    # On a full disk, the previous scrub time is kept.
    with suppress(OSError), replace_atomically(layout.cache / _SCRUB_TIME_FILENAME) as marker_path:
        marker_path.touch()
        now = marker_path.stat().st_mtime_ns  # Uses the file system's clock, which also sets the files' timestamps.
        for path, checksum in files:
            offset = zlib.crc32(checksum.encode()) * SCRUB_PERIOD_NS >> 32  # Spreads the files over the period.
            is_due = (last_scrub_time - offset) // SCRUB_PERIOD_NS != (now - offset) // SCRUB_PERIOD_NS
            with suppress(FileNotFoundError):
                if is_altered(layout, path, os.stat(path), checksum, thorough=is_due):
                    os.unlink(path)
                    any_deleted = True
        marker_path.write_text(str(now))
    _read_last_scrub_time.cache_clear()
    return any_deleted


def add_json_checksum(document: bytes) -> bytes:
    """Return the JSON object `document` with a first key `crc` that holds the checksum of the remainder."""
    return _CHECKSUM_PREFIX % zlib.crc32(document[1:]) + document[1:]


def has_invalid_checksum(document: bytes) -> bool:
    """Return whether the `crc` key of `document` is wrong. A document without one is valid."""
    return document.startswith(b'{"crc"') and add_json_checksum(b"{" + document[_CHECKSUM_PREFIX_LENGTH:]) != document


@lru_cache(maxsize=8)
def _read_last_scrub_time(layout: WorkspaceLayout) -> int:
    """Return the last scrub's start in nanoseconds, or 0 if its record is missing, corrupt or in the future."""
    try:
        scrub_time = int((layout.cache / _SCRUB_TIME_FILENAME).read_bytes())
    except (OSError, ValueError):
        return 0
    return scrub_time if scrub_time <= time.time_ns() else 0


@lru_cache(maxsize=100_000)
def _compute_cached_digest(path: str, *_cache_key: int) -> str:
    return compute_file_digest(Path(path))
