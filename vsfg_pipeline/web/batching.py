"""A bounded queue that batches requests for the model's worker threads."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from fastapi import HTTPException

from vsfg_pipeline.utils.cpu import CPU_COUNT

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH_SIZE = 4
WORKER_COUNT = min(max(CPU_COUNT, 2), 8)


class _QueuedTask(NamedTuple):
    function: Callable[[list[Any]], Sequence[Any]]
    item: Any
    future: Future[Any]


class RequestBatcher:
    """Divides queued tasks evenly among idle workers. No task waits for a batch to fill, so latency stays low."""

    def __init__(self) -> None:
        self.admitted_count = 0
        self._seconds_per_task = 0.1  # An exponential moving average.
        self._queue: deque[_QueuedTask] = deque()
        self._condition = threading.Condition()
        self._idle_count = 0
        self._is_closed = False
        for _ in range(WORKER_COUNT):
            threading.Thread(target=self._run_worker, name="vsfg-search", daemon=True).start()

    @contextmanager
    def reserve_slot(self, limit: int) -> Iterator[None]:
        """Hold one of `limit` slots, or raise 429. Call it on the event loop, before reading an upload into memory."""
        if self.admitted_count >= limit:
            raise self.build_busy_error(self.admitted_count)
        self.admitted_count += 1
        try:
            yield
        finally:
            self.admitted_count -= 1

    def build_busy_error(self, pending_count: int) -> HTTPException:
        """Return a 429 whose Retry-After is the estimated time for `pending_count` tasks."""
        seconds = max(math.ceil(pending_count * self._seconds_per_task / WORKER_COUNT), 1)
        return HTTPException(429, f"The service is busy. Try again in {seconds} s.", {"Retry-After": str(seconds)})

    def submit(self, function: Callable[[list[T]], Sequence[R]], item: T) -> asyncio.Future[R]:
        """Queue `item`. Only items with an equal `function` share a batch, so a batch never mixes generations."""
        task = _QueuedTask(function, item, Future())
        with self._condition:
            self._queue.append(task)
            self._condition.notify()
        return asyncio.wrap_future(task.future)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run_worker(self) -> None:
        while self._process_next_batch():
            pass

    def _process_next_batch(self) -> bool:
        """Wait for a batch and run it. Return False once the batcher is closed.

        As a separate method, it releases its locals, so an idle worker keeps no reference to an old generation.
        """
        with self._condition:
            self._idle_count += 1
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return False
            batch_size = min(math.ceil(len(self._queue) / self._idle_count), MAX_BATCH_SIZE)
            self._idle_count -= 1
            batch = [self._queue.popleft()]
            while len(batch) < batch_size and self._queue[0].function == batch[0].function:
                batch.append(self._queue.popleft())
        if active_tasks := [task for task in batch if task.future.set_running_or_notify_cancel()]:
            start_time = time.monotonic()
            _run_batch(active_tasks)
            seconds_per_task = (time.monotonic() - start_time) / len(active_tasks)
            self._seconds_per_task += 0.1 * (seconds_per_task - self._seconds_per_task)
        return True


def _run_batch(batch: list[_QueuedTask]) -> None:
    """Run `batch`. If it raises, retry each task alone, so that one client's upload cannot fail another's request."""
    try:
        results = batch[0].function([task.item for task in batch])
    except Exception as error:
        if len(batch) == 1:
            return batch[0].future.set_exception(error)
        for task in batch:
            _run_batch([task])
    else:
        for task, result in zip(batch, results, strict=True):
            task.future.set_result(result)
