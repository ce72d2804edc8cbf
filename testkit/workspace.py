"""Creates test workspaces, and builds their assets without the start-up cost of a Dagster run."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.scheduling import iter_build_requests
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.utils.errors import VsfgError

BIN_DIRECTORY = Path(sys.executable).parent
# A pretrained encoder that costs a few milliseconds per crop. Without a detector, each picture is one crop.
FAST_SETTINGS = ["detector.weights=none", "encoder.name=deit_tiny_patch16_224.fb_in1k", "encoder.image_size=96"]

T = TypeVar("T")


def create_test_lake(root: Path, *assignments: str) -> Lake:
    return init_workspace(root, assignments=[*FAST_SETTINGS, *assignments])


def run_pipeline(lake: Lake, keep_going: bool = False) -> set[tuple[str, str | None]]:
    """Reload the settings, execute the planner's requests, and return the (asset, batch) pairs recomputed."""
    lake = Lake(lake.layout.root)
    recomputed = set()
    for request in iter_build_requests(lake):
        for batch in request.batches or (None,):
            with suppress(*([VsfgError] if keep_going else [])):
                for asset in request.assets:
                    if execute_build(lake, BUILD_SPECS[asset], batch).recomputed:
                        recomputed.add((asset, batch))
    return recomputed


def build_asset(lake: Lake, asset: str) -> None:
    """Build only `asset` and its upstream assets. For the curation assets, this loads no encoder."""
    lake = Lake(lake.layout.root)
    required = {asset}
    for spec in reversed(BUILD_SPECS.values()):
        if spec.name in required:
            required.update(spec.upstream)
    for spec, batch in iter_outputs(lake, [spec for spec in BUILD_SPECS.values() if spec.name in required]):
        execute_build(lake, spec, batch)


def query_rows(lake: Lake, query: str, *parameters: object) -> list[dict[str, Any]]:
    return open_snapshot(Lake(lake.layout.root), predictions=True).query(query, parameters).to_pylist()


def run_cli(
    *arguments: object, cwd: Path | None = None, expected_exit_code: int = 0
) -> subprocess.CompletedProcess[str]:
    """Run the installed `vsfg` command in a subprocess, and assert that its exit code is `status`."""
    process = subprocess.run(
        [BIN_DIRECTORY / "vsfg", *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return process


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition: Callable[[], T], timeout_seconds: float = 300) -> T:
    """Poll `condition` and return its first truthy result. Fail after `seconds`, so that no test hangs."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.5)
    return result
