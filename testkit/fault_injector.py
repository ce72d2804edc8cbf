"""Instruments a run so that a fault can be injected before any write, and counts the work done.

The patches cannot be undone, so create a `FaultInjector` only in a child process.
"""

import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vsfg_pipeline.planner import executor
from vsfg_pipeline.stages.ingest.assets import crops
from vsfg_pipeline.stages.ingest.decoding import subprocess_pool
from vsfg_pipeline.stages.ingest.decoding.tasks import CropTask
from vsfg_pipeline.stages.training import loop
from vsfg_pipeline.utils import progress

SECONDS_PER_ITEM = 2
"""The simulated clock advances only by this, for each decoded file, encoded crop and training step.

A small synthetic batch therefore takes simulated minutes, and is checkpointed at the same points in every run.
"""

# The locations of writes that belong to no asset.
DAGSTER_STORAGE = "Dagster storage"
BETWEEN_ASSETS = "between assets"


class FaultInjector:
    def __init__(self, workspace_root: Path) -> None:
        self.simulated_seconds = 0
        self.location = BETWEEN_ASSETS
        """The name of the asset that is being built, or `BETWEEN_ASSETS`."""
        self.on_write: Callable[[str, str], None] = lambda location, operation: None
        """Called immediately before each write."""
        self.wrap_build: Callable[[str, Callable[[], Any]], Any] = lambda asset, build: build()
        """Called in place of each build. It must call `build` and return the result."""
        self._workspace_root = str(workspace_root)
        self._patch_file_operations()
        self._patch_sqlite()
        self._patch_executor()
        self._patch_clock()

    def _patch_file_operations(self) -> None:
        def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and arguments[2] & os.O_CREAT:
                self._report_file_write("create", arguments[0])
            elif event == "os.rename":
                self._report_file_write("rename to", arguments[1])
            elif event == "os.remove" and os.path.exists(arguments[0]):
                self._report_file_write("delete", arguments[0])

        def fsync(descriptor: int, original: Callable[[int], None] = os.fsync) -> None:
            self.on_write(self.location, "flush")
            original(descriptor)

        sys.addaudithook(handle_audit_event)
        os.fsync = fsync  # type: ignore[assignment]

    def _report_file_write(self, operation: str, path: object) -> None:
        if str(path).startswith(self._workspace_root) and not str(path).endswith(".lock"):
            filename = os.path.basename(str(path))
            self.on_write(self.location, f"{operation} {'a temporary file' if filename[0] == '.' else filename}")

    def _patch_sqlite(self) -> None:
        original_connect = sqlite3.connect

        def connect(path: Any, *args: Any, **kwargs: Any) -> sqlite3.Connection:
            connection: sqlite3.Connection = original_connect(path, *args, **kwargs)
            filename = os.path.basename(path)

            def trace_statement(statement: str) -> None:
                keyword = statement.split(None, 1)[0]
                if filename.endswith(".db") and keyword in ("COMMIT", "CREATE"):
                    self.on_write(DAGSTER_STORAGE, f"{keyword.lower()} in {filename}")
                elif keyword == "COMMIT":
                    self.on_write(self.location, f"commit in {filename}")

            connection.set_trace_callback(trace_statement)
            return connection

        sqlite3.connect = sqlite3.dbapi2.connect = connect  # type: ignore[assignment]

    def _patch_executor(self) -> None:
        original_execute = executor.execute_build

        def execute_build(lake: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
            def build_output() -> Any:
                self.location = spec.name
                try:
                    return original_execute(lake, spec, *args, **kwargs)
                finally:
                    self.location = BETWEEN_ASSETS

            return self.wrap_build(spec.name, build_output)

        _patch_function(original_execute, execute_build)

    def _patch_clock(self) -> None:
        original_map = subprocess_pool.map_in_subprocesses

        def track_progress(items: Iterable[Any], _: str, total: int | None = None, unit: str = "file") -> Iterator[Any]:
            for item in items:
                # `crops` iterates over every picture. Only those that it decodes count, in `map_in_subprocesses`.
                if unit in ("file", "crop", "step") and self.location != crops.name:
                    self.simulated_seconds += SECONDS_PER_ITEM
                yield item

        def map_in_subprocesses(*args: Any, **kwargs: Any) -> Iterator[Any]:
            for task, reply in original_map(*args, **kwargs):
                if isinstance(task, CropTask) and reply is None:
                    self.simulated_seconds += SECONDS_PER_ITEM
                yield task, reply

        _patch_function(progress.track_progress, track_progress)
        _patch_function(original_map, map_in_subprocesses)
        for module in progress, loop:
            vars(module)["time"] = SimpleNamespace(**vars(time) | {"monotonic": lambda: self.simulated_seconds})


def _patch_function(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Replace `function` in its own module, and in every module that has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("vsfg_pipeline", "testkit.workspace")) and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)
