"""User-facing exception types, and helpers that format error messages."""

import errno
import os
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

INTERRUPTED_MESSAGE = "The run was interrupted."
DISK_FULL_MESSAGE = "The disk is full. Nothing is lost: free some space."
# Arrow, DuckDB and Dagster wrap the operating system's message in their own exceptions. The last entry is SQLite's.
_DISK_FULL_PATTERNS = (os.strerror(errno.ENOSPC), "quota exceeded", "not enough space on the disk", "or disk is full")


class VsfgError(Exception):
    """An error that the user can correct. The message names the file or value and the next step."""


class UnreadableFileError(VsfgError):
    """A photo or clip cannot be read. The reason is recorded in its row, and the rest of the batch is processed."""


def format_error(error: BaseException) -> str:
    """Return the user-facing message for `error`."""
    if isinstance(error, VsfgError):
        return str(error)
    if is_interrupt(error):
        return INTERRUPTED_MESSAGE
    return DISK_FULL_MESSAGE if is_disk_full(error) else f"{type(error).__name__}: {error}"


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` results from Ctrl-C, which DuckDB converts to a RuntimeError."""
    return isinstance(error, KeyboardInterrupt) or (type(error), str(error)) == (RuntimeError, "Query interrupted")


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error`, or any exception in its `__context__` chain, reports a full disk."""
    if error is None:
        return False
    is_wal_index_error = getattr(error, "sqlite_errorname", None) == "SQLITE_IOERR_SHMSIZE"
    return (
        is_wal_index_error
        or any(pattern in str(error) for pattern in _DISK_FULL_PATTERNS)
        or is_disk_full(error.__context__)
    )


def format_suggestion(value: object, choices: Iterable[object], fallback: str | None = None) -> str:
    """Return a sentence that suggests the closest of `choices` to `value`, else `fallback`, else a list of them all."""
    names = sorted(str(name) for name in choices)
    names_by_key = {name.casefold(): name for name in names}
    if matches := get_close_matches(str(value).casefold(), names_by_key, n=1):
        return f"Did you mean '{names_by_key[matches[0]]}'?"
    return fallback or (f"Choose from: {', '.join(names)}." if names else "There are none yet.")


def format_truncated_list(names: Sequence[str]) -> str:
    """Join the first three `names`, and append the count of the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
