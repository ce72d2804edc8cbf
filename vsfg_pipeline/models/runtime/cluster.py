"""Maps a function over items on a Dask cluster, or in this process if none is configured.

Workers return results and open no database, because SQLite is unsafe on a network file system.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from vsfg_pipeline.config.models import ClusterSettings
from vsfg_pipeline.utils.errors import VsfgError

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_cluster(
    cluster: ClusterSettings,
    function: Callable[[Iterable[Item]], Iterable[Result]],
    items: Iterable[Item],
    items_per_task: int,
) -> Iterator[Result]:
    """Yield the results of `function(items)` lazily and in order, computed in tasks of `items_per_task` items.

    If `items` is empty, `function` is not called and no connection is made.
    """
    remaining = iter(items)
    if not (first_item := list(islice(remaining, 1))):
        return
    items = chain(first_item, remaining)
    if not cluster.scheduler:
        yield from function(items)
        return
    try:
        from vsfg_pipeline.models.runtime.dask_client import submit_to_workers
    except ModuleNotFoundError as error:
        raise VsfgError(
            f"cluster.scheduler is set, and {error.name} is not installed. Install vsfg with its extra `cluster`, "
            "or disable the cluster: `vsfg config cluster.scheduler=null`."
        ) from error
    yield from submit_to_workers(cluster, function, iter(lambda: list(islice(items, items_per_task)), []))
