"""Runs a task of `benchmarks.scale` in its own process, so that its memory can be measured. Writes timings as JSON.

python -m benchmarks.scale_worker WORKSPACE OUTPUT_PATH review|overview|ASSET
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS

ROUND_COUNT = 3


class TimedApiClient:
    """Calls the real routes in this process, without a socket and without loading the search model."""

    def __init__(self, lake: Lake) -> None:
        from fastapi.testclient import TestClient

        from vsfg_pipeline.web.app import create_app

        self._client = TestClient(create_app(lake), base_url="http://localhost")
        self.timings: dict[str, list[float]] = defaultdict(list)

    def call_route(self, task: str, route: str, body: object = None) -> Any:
        start_time = time.perf_counter()
        response = self._client.request("GET" if body is None else "POST", f"/api/{route}", json=body)
        self.timings[task].append(time.perf_counter() - start_time)
        return response.raise_for_status().json()


def exercise_review_page(client: TimedApiClient) -> None:
    client.call_route("opening it, once for each run", "review")
    grid = client.call_route("the first grid", "review/grid", {})
    for _ in range(ROUND_COUNT):
        targets = [{key: tile[key] for key in ("picture_id", "frame_ms", "box")} for tile in grid["items"][0]["tiles"]]
        body = {"targets": [target | {"species": "Golden Warbler"} for target in targets]}
        client.call_route("storing a grid's names", "review/label", body)
        client.call_route("every queue after a decision", "review")
        grid = client.call_route("a later grid", "review/grid", {})
        client.call_route("a page of seven visits", "review/queues/recent?offset=100&limit=7")
        client.call_route("completing a name", "review/names?typed=gol")


def exercise_overview_page(client: TimedApiClient) -> None:
    for part in ("run", "stations", "timeline"):
        client.call_route(part, f"overview/{part}")


def measure_task(lake: Lake, task: str) -> dict[str, float]:
    if task in BUILD_SPECS:
        return {f"`{task}`": execute_build(lake, BUILD_SPECS[task], None).manifest.seconds}
    {"review": exercise_review_page, "overview": exercise_overview_page}[task](client := TimedApiClient(lake))
    return {f"{task.capitalize()} page: {name}": median(durations) for name, durations in client.timings.items()}


if __name__ == "__main__":
    workspace, output_path, name = sys.argv[1:]
    Path(output_path).write_text(json.dumps(measure_task(Lake(Path(workspace)), name)), encoding="utf-8")
