"""Submits tasks to a Dask cluster through a bounded queue, and translates cluster failures into VsfgError."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Future, KilledWorker

from vsfg_pipeline.config.models import ClusterSettings
from vsfg_pipeline.models.runtime.dask_worker import SOURCE_DIGEST
from vsfg_pipeline.utils.errors import VsfgError

TASKS_PER_THREAD = 4  # Results are consumed in order, so workers need queued tasks while a slow one finishes.
OUTAGE_SECONDS = 300
_outages: dict[ClusterSettings, tuple[float, str]] = {}


class _NoWorkersError(Exception):
    pass


class _DaskClient(Client):
    def start(self, **options: Any) -> None:
        """Mark the client closed if connecting fails. Otherwise Dask hangs at exit while it tries to close it."""
        try:
            super().start(**options)
        except Exception:
            self.status = "closed"
            raise


def submit_to_workers(
    cluster: ClusterSettings, function: Callable[[Any], Iterable[Any]], chunks: Iterable[Any]
) -> Iterator[Any]:
    """Yield the results of `function` on each chunk, in order. Dask reschedules the tasks of a worker that dies."""
    with _connect_client(cluster) as client:
        task, pending, max_pending = _create_task_function(), deque[Future](), 0
        for chunk in chunks:
            if len(pending) >= max_pending:  # The worker count can change.
                max_pending = TASKS_PER_THREAD * _wait_for_threads(client, cluster)
            while len(pending) >= max_pending:
                yield from _wait_for_results(pending.popleft(), cluster)
            pending.append(client.submit(task, SOURCE_DIGEST, pickle.dumps((function, chunk)), pure=False))
        while pending:
            yield from _wait_for_results(pending.popleft(), cluster)


def _create_task_function() -> Callable[[str, bytes], bytes | str]:
    """Return the function that workers run. It returns pickled results, or an error message as a string.

    A nested function is pickled by value, so the scheduler needs no vsfg and a worker without it can report that.
    """

    def run_vsfg_task(source_digest: str, payload: bytes) -> bytes | str:
        from distributed import get_worker

        try:
            from vsfg_pipeline.models.runtime.dask_worker import run_task

            return run_task(source_digest, payload)
        except Exception as error:
            advice = ". Install the same version of vsfg on every computer." if isinstance(error, ImportError) else ""
            return f"The Dask worker {get_worker().name} failed: {str(error) or repr(error)}{advice}"

    return run_vsfg_task


def _wait_for_results(future: Future, cluster: ClusterSettings) -> list[Any]:
    while True:
        with suppress(TimeoutError):
            reply = future.result(cluster.wait_seconds)
            if isinstance(reply, str):
                raise VsfgError(reply)
            return pickle.loads(reply)
        _wait_for_threads(future.client, cluster)


def _wait_for_threads(client: Client, cluster: ClusterSettings) -> int:
    """Return the cluster's total thread count, waiting up to `cluster.wait_seconds` for a worker."""
    deadline = time.monotonic() + cluster.wait_seconds
    while not (thread_count := sum(client.nthreads().values())):
        if time.monotonic() > deadline:
            raise _NoWorkersError
        time.sleep(0.2)
    return thread_count


@contextmanager
def _connect_client(cluster: ClusterSettings) -> Iterator[Client]:
    """Connect to the scheduler. An outage is cached for `OUTAGE_SECONDS`, so that not every batch times out."""
    retry_time, message = _outages.get(cluster, (0.0, ""))
    if time.monotonic() < retry_time:
        raise VsfgError(message)
    try:
        client = _DaskClient(cluster.scheduler, timeout=cluster.wait_seconds, set_as_default=False, name="vsfg")
    except Exception as error:  # Address, certificate and peer errors share no exception type.
        advice = "Check the address, any TLS certificates and that the scheduler is running"
        raise _record_outage(cluster, f"cannot be reached ({error}). {advice}") from error
    with client:
        try:
            yield client
        except _NoWorkersError:
            raise _record_outage(cluster, f"has had no workers for {cluster.wait_seconds:g} s. Start workers") from None
        except KilledWorker as error:
            raise VsfgError(
                f"One task killed several Dask workers, most recently {error.last_worker.address}. "
                "See that worker's log; it may need a higher --memory-limit."
            ) from error
        except Exception as error:
            if client.status == "running":
                raise
            raise _record_outage(cluster, "was lost. Completed results are saved. Restart the scheduler") from error


def _record_outage(cluster: ClusterSettings, description: str) -> VsfgError:
    message = (
        f"The Dask scheduler at {cluster.scheduler} {description}, "
        "or disable the cluster: `vsfg config cluster.scheduler=null`."
    )
    _outages[cluster] = time.monotonic() + OUTAGE_SECONDS, message
    return VsfgError(message)
