"""Counts the actions that a simulated observer needs to label unlabelled photos through the review API.

    python -m benchmarks.observer ../shared/data/cub-30/images ../shared/data/weights/yolo11n.pt WORK

A photo's directory name is its species, which the observer reads only for the tiles that the API returns. WORK/lake
is created once and reused; each observer works on a copy.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from fastapi.testclient import TestClient

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import iter_build_requests
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.taxonomy.spelling import clean_name
from vsfg_pipeline.web.app import create_app

TileJson = dict[str, Any]
_LABELS_SQL = """
SELECT any_value(file) AS file, list(DISTINCT taxon) AS taxa
FROM batch_ledger.files LEFT JOIN labels.frames USING (picture_id) GROUP BY picture_id
"""


def get_true_species(file: str) -> str:
    return clean_name(Path(file).parent.name)


class SimulatedObserver:
    """An error-free observer. It relabels a wrong tile if `corrects_tiles` is set, and otherwise deselects it."""

    def __init__(self, lake: Lake, corrects_tiles: bool) -> None:
        self.client = TestClient(create_app(lake), "http://127.0.0.1", headers={"X-Observer": "simulated"})
        self.corrects_tiles = corrects_tiles
        self.action_counts: Counter[str] = Counter()
        self.rejected_names: dict[str, list[str]] = {}
        self.max_grid_size = 0

    def label_all(self) -> None:
        while items := self.call_route("grid", {"passed": self.rejected_names})["items"]:
            self.review_grid(items[0]["tiles"])
        while items := self.call_route("queues/empty")["items"]:
            for tile in items[0]["tiles"]:
                self.action_counts.update(["boxes drawn", "single corrections"])
                self.submit_labels([tile | {"box": tile["hint"] or [0, 0, 1, 1]}], [get_true_species(tile["file"])])

    def review_grid(self, tiles: list[TileJson]) -> None:
        """Accept the suggestions or apply one name to all `tiles`, whichever needs fewer corrections."""
        self.max_grid_size = max(self.max_grid_size, len(tiles))
        true_names = [get_true_species(tile["file"]) for tile in tiles]
        majority_name = Counter(true_names).most_common(1)[0][0]
        choices = [[tile["suggestion"] for tile in tiles], [majority_name] * len(tiles)]
        names = max(
            choices, key=lambda names: sum(name == true_name for name, true_name in zip(names, true_names, strict=True))
        )
        correct = []
        for tile, name, true_name in zip(tiles, names, true_names, strict=True):
            if name == true_name:
                correct.append(tile)
            elif self.corrects_tiles:
                self.action_counts["single corrections"] += 1
                self.submit_labels([tile], [true_name])
            else:
                self.action_counts["deselections"] += 1
                self.rejected_names.setdefault(tile["crop_id"], []).append(name)
        self.action_counts["grids"] += 1
        self.submit_labels(correct, [get_true_species(tile["file"]) for tile in correct])

    def submit_labels(self, tiles: list[TileJson], names: list[str]) -> None:
        targets = [
            {field: tile[field] for field in ("picture_id", "frame_ms", "box")} | {"species": name}
            for tile, name in zip(tiles, names, strict=True)
        ]
        self.call_route("label", {"targets": targets})

    def call_route(self, route: str, body: object = None) -> Any:
        response = self.client.request("POST" if body else "GET", f"/api/review/{route}", json=body)
        return response.raise_for_status().json()


def build_through(lake: Lake, last_asset: str) -> None:
    """Execute the planner's requests up to the one that includes `last_asset`."""
    for request in iter_build_requests(lake):
        for batch in request.batches or (None,):
            for asset in request.assets:
                execute_build(lake, BUILD_SPECS[asset], batch)
        if last_asset in request.assets:
            return


def run_trial(workspace: Path, corrects_tiles: bool) -> str:
    """Label a copy of `workspace`, and score the labels that the next run resolves from the decisions."""
    with tempfile.TemporaryDirectory() as directory:
        lake = Lake(Path(shutil.copytree(workspace, Path(directory) / "lake")))
        observer = SimulatedObserver(lake, corrects_tiles)
        observer.label_all()
        build_through(lake, "labels")
        photos = open_snapshot(lake).query(_LABELS_SQL).to_pylist()
    correct_count = sum(photo["taxa"] == [get_true_species(photo["file"])] for photo in photos)
    breakdown = ", ".join(f"{count} {kind}" for kind, count in observer.action_counts.items())
    return (
        f"{observer.action_counts.total()} actions ({breakdown}) for {len(photos)} photos, "
        f"{correct_count / len(photos):.1%} correct; "
        f"at most {observer.max_grid_size} crops per grid"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("photos", "weights", "work_directory"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if not (workspace := arguments.work_directory / "lake").exists():
        # A few photos have a person detection, and the observer must label those too.
        lake = init_workspace(
            workspace, assignments=[f"detector.weights={arguments.weights}", "service.show_people=true"]
        )
        lake.batches.add(arguments.photos)
        build_through(lake, "observations")
    print("Correcting wrong tiles:", run_trial(workspace, corrects_tiles=True), flush=True)
    print("Only deselecting them: ", run_trial(workspace, corrects_tiles=False))


if __name__ == "__main__":
    main()
