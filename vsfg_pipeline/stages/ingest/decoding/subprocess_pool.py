"""Runs decoders in subprocesses, so that decoding overlaps inference and a crash or hang fails only one file.

`multiprocessing` would import the caller's main module (Dagster, torch, an unguarded script) in every worker, and its
pools cannot stream a clip frame by frame. These workers are plain subprocesses that communicate over pipes.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, TypeVar, cast

from vsfg_pipeline.stages.ingest.decoding.errors import DecoderCrashError
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.errors import UnreadableFileError, VsfgError

Task = TypeVar("Task")
Item = TypeVar("Item")

MAX_WORKERS = 8
TASKS_PER_WORKER = 4
"""Tasks are queued ahead, so that a worker is not idle while the caller submits the next one."""
# PILLOW_BLOCKS_MAX reuses the memory of freed images, which saves 20% of the time to crop a large photo.
_WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PILLOW_BLOCKS_MAX": "4"}
_HEARTBEAT = "alive"
_idle_workers: "SimpleQueue[_Subprocess]" = SimpleQueue()


def map_in_subprocesses(
    function: Callable[[Task], Iterable[Item]], tasks: Iterable[Task], timeout_seconds: float
) -> Iterator[tuple[Task, Item | UnreadableFileError | None]]:
    """Yield (task, item) for each item of `function(task)` in task order, then (task, None) or (task, error).

    A worker runs ahead of the caller only until its pipe is full, so memory is bounded. A worker that produces no
    output for `timeout_seconds` is killed.
    """
    worker_count = min(CPU_COUNT, MAX_WORKERS)
    workers: list[_Subprocess] = []
    submitted: deque[tuple[Task, _Subprocess]] = deque()

    def collect_oldest_task() -> Iterator[tuple[Task, Item | UnreadableFileError | None]]:
        task, worker = submitted.popleft()
        return ((task, item) for item in worker.iter_results(timeout_seconds))

    try:
        for task_index, task in enumerate(tasks):
            if len(submitted) == worker_count * TASKS_PER_WORKER:
                yield from collect_oldest_task()
            if task_index < worker_count:
                workers.append(_acquire_worker())
            submitted.append((task, workers[task_index % worker_count]))
            workers[task_index % worker_count].submit_task(function, task)
        while submitted:
            yield from collect_oldest_task()
    finally:
        for worker in workers:
            if worker.pending_requests:
                worker.stop()
            else:
                _idle_workers.put(worker)


class _Subprocess:
    def __init__(self) -> None:
        self.pending_requests: deque[object] = deque()
        self._start_process()

    def _start_process(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._requests, self._replies = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self._deadline = float("inf")
        self._has_timed_out = False
        threading.Thread(target=self._enforce_deadline, args=[self.process], daemon=True).start()
        for request in self.pending_requests:
            self._send_request(request)

    def submit_task(self, function: object, task: object) -> None:
        self.pending_requests.append((function, task))
        self._send_request((function, task))

    def _send_request(self, request: object) -> None:
        with suppress(OSError):  # The process crashed on an earlier task; `_start_process` resends the request.
            _send_message(pickle.dumps(request), self._requests)

    def iter_results(self, timeout_seconds: float) -> Iterator[Any]:
        """Yield the items of the oldest pending task, then None or its error."""
        # The worker sends a heartbeat when it starts a task. A crash before that is not caused by the file.
        if self._receive_reply(float("inf")) != _HEARTBEAT:
            self._start_process()
            if self._receive_reply(float("inf")) != _HEARTBEAT:
                raise VsfgError("A decoder process exited during startup. Run again; if that fails, reinstall vsfg.")
        while (reply := self._receive_reply(timeout_seconds)) is not None and not isinstance(
            reply, UnreadableFileError
        ):
            if reply != _HEARTBEAT:
                yield reply
        self.pending_requests.popleft()
        if isinstance(reply, DecoderCrashError):
            self._start_process()
        yield reply

    def stop(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process blocked on an unresponsive drive cannot be killed.
            self.process.wait(5)
        for pipe in self._requests, self._replies:
            with suppress(OSError):
                pipe.close()

    def _receive_reply(self, timeout_seconds: float) -> Any:
        self._deadline = time.monotonic() + timeout_seconds
        try:
            return pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            self.stop()
            if self._has_timed_out:
                return DecoderCrashError(
                    f"The decoder timed out after {timeout_seconds:g} s without output (limits.decode_seconds)."
                )
            return DecoderCrashError("The decoder process crashed.")
        finally:
            self._deadline = float("inf")

    def _enforce_deadline(self, process: "subprocess.Popen[bytes]") -> None:
        while process.returncode is None:
            if time.monotonic() > self._deadline:
                self._has_timed_out = True
                process.kill()
            time.sleep(0.25)


def _acquire_worker() -> _Subprocess:
    with suppress(Empty):
        return _idle_workers.get_nowait()
    return _Subprocess()


@atexit.register
def _stop_idle_workers() -> None:
    while not _idle_workers.empty():
        _idle_workers.get().stop()


def _send_message(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


# The functions below run in the worker process.

_reply_pipe: IO[bytes] | None = None
_last_heartbeat_time = 0.0


def send_heartbeat() -> None:
    """Reset the parent's timeout. Call it regularly during long work that yields nothing."""
    global _last_heartbeat_time
    if _reply_pipe and time.monotonic() - _last_heartbeat_time > 0.5:
        _last_heartbeat_time = time.monotonic()
        _send_message(_HEARTBEAT, _reply_pipe)


def run_worker() -> None:
    """Run tasks until the parent closes the request pipe."""
    global _reply_pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _reply_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout to stderr, so that decoder output cannot corrupt the replies.
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_requests, args=[_detach_stdin(), requests], daemon=True).start()
    with suppress(BrokenPipeError):
        while True:
            function, task = pickle.loads(requests.get())
            _send_message(_HEARTBEAT, _reply_pipe)
            try:
                for item in function(task):
                    _send_message(item, _reply_pipe)
            except UnreadableFileError as error:
                _send_message(error, _reply_pipe)
            else:
                _send_message(None, _reply_pipe)
    os._exit(0)


def _detach_stdin() -> IO[bytes]:
    """Move the request pipe to a private descriptor, and open the null device as standard input.

    On Windows, loading an extension module such as numpy queries standard input, which deadlocks while another thread
    is blocked reading that pipe (numpy/numpy#24290).
    """
    pipe = os.fdopen(os.dup(0), "rb")
    with open(os.devnull, "rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    return pipe


def _read_requests(pipe: IO[bytes], requests: "SimpleQueue[bytes]") -> None:
    """Queue requests so that the parent never blocks on a write, and exit on EOF, even in the middle of a task."""
    with suppress(EOFError, pickle.UnpicklingError), pipe:
        while True:
            requests.put(pickle.load(pipe))
    os._exit(0)
