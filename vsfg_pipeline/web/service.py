"""The state that all routes share, reloaded when another process changes the settings or publishes an asset."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Request

from vsfg_pipeline.lake.follower import LakeFollower, get_file_signature
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import MANIFEST_FILENAME
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.planner.executor import refresh_identifications
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.utils.errors import VsfgError, format_error
from vsfg_pipeline.web.batching import RequestBatcher

POLL_INTERVAL_SECONDS = 1.0
MAX_OBSERVER_LENGTH = 80
MAX_CROPS_TO_REIDENTIFY = 20_000
"""Above this crop count, `refresh_predictions` does nothing, because a request would wait too long for it."""
log = logging.getLogger(__name__)


class Service(LakeFollower):
    def __init__(self, lake: Lake) -> None:
        super().__init__(lake, self._load_searcher, ("search_catalog", "description_index"))
        self.batcher = RequestBatcher()
        self._searcher: Searcher | None = None
        self._snapshot_lock = threading.RLock()
        self._identification_lock = threading.Lock()
        self._identified_version: object = None
        self._cached_snapshot: tuple[object, Snapshot] | None = None

    @property
    def is_searchable(self) -> bool:
        return self._searcher is not None

    @property
    def searcher(self) -> Searcher:
        """The newest warmed-up searcher. Read it once per request, so that a response comes from one generation."""
        return self.require_searcher()

    def require_searcher(self) -> Searcher:
        """Return the searcher, or raise 503 if none is loaded."""
        if not self._searcher:
            raise HTTPException(503, self.problem or "Nothing is searchable yet. Add photos with `vsfg run FOLDER`.")
        return self._searcher

    def _load_searcher(self) -> None:
        if get_file_signature(self.lake.layout.get_output_directory("search_catalog") / MANIFEST_FILENAME):
            searcher = Searcher(self.lake)
            searcher.warm_up()
            self._searcher = searcher

    def poll_for_changes(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            self.refresh()

    def get_version(self, *assets: str) -> object:
        """Return a value that changes when one of `assets` is published. The default is every unpartitioned asset."""
        names = assets or [spec.name for spec in BUILD_SPECS.values() if not spec.is_partitioned]
        return tuple(
            get_file_signature(self.lake.layout.get_output_directory(name) / MANIFEST_FILENAME) for name in names
        )

    def refresh_predictions(self) -> None:
        """Re-identify old batches with the latest labels, once per version of `species_gallery`.

        The overview and export routes both call this first and build nothing else, so their figures agree.
        """
        with self._identification_lock:
            if (version := self.get_version("species_gallery")) == self._identified_version:
                return
            self._identified_version = version
            manifests = StalenessResolver(self.lake, scan_seconds=0).list_manifests("identifications")
            if sum(int(manifest.counts.get("crops", 0)) for manifest in manifests) <= MAX_CROPS_TO_REIDENTIFY:
                try:
                    refresh_identifications(self.lake)
                except (VsfgError, OSError) as error:
                    log.warning(
                        "Re-identification failed, so old batches keep their earlier candidates. %s",
                        format_error(error),
                    )

    @contextmanager
    def lock_snapshot(self) -> Iterator[Snapshot]:
        """Yield a snapshot of all published tables to one thread at a time, without building any asset."""
        with self._snapshot_lock:
            version = self.get_version()
            if not self._cached_snapshot or self._cached_snapshot[0] != version:
                snapshot = StalenessResolver(self.lake, scan_seconds=0).create_snapshot(intact_only=True)
                self._cached_snapshot = version, snapshot
            yield self._cached_snapshot[1]


async def _get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _parse_observer(
    x_observer: Annotated[str, Header(description="The observer's name, percent-encoded.")] = "",
) -> str | None:
    name = " ".join("".join(char if char.isprintable() else " " for char in unquote(x_observer)).split())
    if len(name) > MAX_OBSERVER_LENGTH:
        raise HTTPException(
            422, f"The observer's name (X-Observer) must have at most {MAX_OBSERVER_LENGTH} characters."
        )
    return name or None


CurrentService = Annotated[Service, Depends(_get_service)]
Observer = Annotated[str | None, Depends(_parse_observer)]
