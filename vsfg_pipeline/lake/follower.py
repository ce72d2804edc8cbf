"""A long-lived workspace handle, for the service and the Python API, that reloads after changes by other processes."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import MANIFEST_FILENAME
from vsfg_pipeline.utils.errors import format_error

RETRY_SECONDS = 60
log = logging.getLogger(__name__)


class LakeFollower:
    def __init__(self, lake: Lake, on_reload: Callable[[], None], assets: Sequence[str] = ()) -> None:
        """`on_reload` is called once `lake` is reopened for changed settings or a new version of one of `assets`."""
        self.lake = lake
        self.problem: str | None = None
        """The error message of the last reload, if it failed."""
        self._on_reload, self._assets = on_reload, assets
        self._signatures: object = None
        self._attempt_time = 0.0
        self._refresh_lock = threading.Lock()

    def refresh(self) -> None:
        """Reload if the settings or a watched manifest changed. On failure, the previous state stays in use."""
        with self._refresh_lock:
            layout = self.lake.layout
            paths = [layout.config, *(layout.get_output_directory(asset) / MANIFEST_FILENAME for asset in self._assets)]
            signatures = [get_file_signature(path) for path in paths]
            if signatures == self._signatures and not (
                self.problem and time.monotonic() > self._attempt_time + RETRY_SECONDS
            ):
                return
            self._signatures, self._attempt_time = signatures, time.monotonic()
            try:
                self.lake = Lake(layout.root)
                self._on_reload()
                self.problem = None
            except Exception as error:
                self.problem = format_error(error)
                log.error("The newest settings or index cannot be used. %s", self.problem)


def get_file_signature(path: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when the file does, or None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
