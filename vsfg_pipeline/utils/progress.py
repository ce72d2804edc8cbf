"""Helpers for long loops: progress reporting on standard error, and chunking of results for periodic saves."""

import io
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
SAVE_INTERVAL_SECONDS = 15


class _LogProgressBar(tqdm):
    """A progress bar for log files, which prints a line for each update instead of redrawing."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def track_progress(items: Iterable[T], description: str, total: int | None = None, unit: str = "file") -> Iterator[T]:
    """Yield `items`, and report progress once the loop has run for a few seconds.

    The first item is excluded from the rate estimate, because its time includes loading models.
    """
    total, iterator = total or length_hint(items) or None, iter(items)
    yield from islice(iterator, 1)
    options: dict[str, Any] = {"desc": description, "total": total, "unit": unit, "initial": 1, "leave": False}
    if sys.stderr.isatty():
        yield from tqdm(iterator, delay=1, **options)
    else:
        bar_format = "{desc}: {n_fmt} of {total_fmt}, {remaining} left"
        yield from _LogProgressBar(
            iterator, file=io.StringIO(), delay=5, mininterval=15, miniters=1, bar_format=bar_format, **options
        )


def iter_timed_chunks(items: Iterable[T], max_size: int = 1000) -> Iterator[list[T]]:
    """Yield lists of at most `max_size` items, ending each after `SAVE_INTERVAL_SECONDS`.

    Saving each list bounds both the memory use and the work that a crash loses.
    """
    chunk: list[T] = []
    start_time = time.monotonic()
    for item in items:
        chunk.append(item)
        if len(chunk) >= max_size or time.monotonic() - start_time > SAVE_INTERVAL_SECONDS:
            yield chunk
            chunk, start_time = [], time.monotonic()
    if chunk:
        yield chunk
