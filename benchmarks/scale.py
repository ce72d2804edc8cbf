"""Measures a large lake: the nightly targets, and each unpartitioned asset, page and export at several sizes.

    python -m benchmarks.scale PART... [--crops 286000] [--keep DIRECTORY]

| Part | Action |
|---|---|
| fill | Fills a lake with synthetic rows. The other parts do this first if needed |
| steps | Builds each unpartitioned asset for the first time |
| pages | Times `vsfg status`, the review page and the overview page |
| exports | Times each export format |
| night, head | Checks the targets: a run without changes and 200 new photos; a new head |
| table | Prints the results of steps, pages and exports at every size |

With `--keep`, lakes and results persist in that directory, and an interrupted part resumes.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import load_file

from benchmarks import large_lake
from benchmarks.measurement import (
    DATA_DIRECTORY,
    YOLO_WEIGHTS,
    ResourceUsage,
    ResultRow,
    build_memory_row,
    measure_command,
    measure_vsfg,
    print_markdown_table,
)
from benchmarks.speed import YOLO_OPTIONS, create_workspace, list_cub_photos
from testkit import cub
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.staleness import StalenessResolver

DEFAULT_CROP_COUNT = 286_000
NEW_PHOTO_COUNT = 200
REDUCED_DIMENSIONS = 32
EXPORT_FORMATS = ("csv", "observations", "megadetector", "coco", "camtrap-dp")


class ScaleBenchmark:
    def __init__(self, directory: Path, crop_count: int) -> None:
        self._directory, self._crop_count = directory.resolve(), crop_count
        self._size_directory = self._directory / str(crop_count)
        self._workspace, self._results_path = self._size_directory / "lake", self._size_directory / "measured.json"
        self._source_workspace, self._small_workspace = self._directory / "birds", self._directory / "empty"

    def fill_lake(self) -> None:
        """Create the lake. Above `DEFAULT_CROP_COUNT`, it has 100 batches, no files and `REDUCED_DIMENSIONS`."""
        source, crop_count = self._source_workspace, self._crop_count
        if not source.exists():
            cub.build_lake(self._directory, cub.read_cub(DATA_DIRECTORY / "cub-30"), YOLO_WEIGHTS, "birds", [])
        if not self._results_path.exists():
            shutil.rmtree(self._size_directory, ignore_errors=True)
            if crop_count > DEFAULT_CROP_COUNT:
                large_lake.fill_lake(source, self._size_directory, crop_count, 100, REDUCED_DIMENSIONS, files=False)
            else:
                large_lake.fill_lake(source, self._size_directory, crop_count, crop_count * 1000 // DEFAULT_CROP_COUNT)
            self._results_path.write_text("{}", encoding="utf-8")

    def measure_assets(self) -> None:
        self.fill_lake()
        for spec in large_lake.NIGHTLY_SPECS:
            if spec.is_partitioned:
                large_lake.mark_fresh(Lake(self._workspace), spec)
            elif StalenessResolver(Lake(self._workspace), scan_seconds=0).get_staleness(spec, None).reasons:
                self._run_worker(self._workspace, spec.name)

    def measure_pages(self) -> None:
        workspace = self._clone_workspace()
        self._save_results({"`vsfg status`": measure_vsfg(workspace, "status")})
        self._run_worker(workspace, "overview")
        self._run_worker(workspace, "review")

    def measure_exports(self) -> None:
        self.measure_assets()
        for name in EXPORT_FORMATS:
            if (task := f"`vsfg export {name}`") not in _load_results(self._results_path):
                with tempfile.TemporaryDirectory(dir=self._size_directory) as output_directory:
                    self._save_results({task: measure_vsfg(self._workspace, "export", name, output_directory)})

    def measure_nightly_runs(self) -> Iterator[ResultRow]:
        workspace = self._clone_workspace()
        measure_vsfg(workspace, "run")  # Creates the Dagster history and scrub state that a lake in use has.
        start_time = time.time()
        idle_seconds = measure_vsfg(workspace, "run").seconds
        has_built = bool(_sum_build_seconds(workspace, start_time))
        yield ResultRow(
            f"Nothing changed, {len(Lake(workspace).batches.list_all()):,} batches and {self._crop_count:,} files",
            "no run, 10 s",
            "",
            f"{idle_seconds:.1f} s, {'and a run' if has_built else 'no run'}",
            idle_seconds <= 10 and not has_built,
        )

        baseline, usage = self._ingest_into_empty_lake(), self._ingest_new_card(workspace)
        print(f"Seconds per asset for the new photos: {_sum_build_seconds(workspace, start_time)}", file=sys.stderr)
        ratio = usage.seconds / baseline.seconds
        yield ResultRow(
            f"{NEW_PHOTO_COUNT} new photos into that lake",
            "at most 2x",
            f"{baseline.seconds:.1f} s in an empty lake",
            f"{usage.seconds:.1f} s, {ratio:.1f}x",
            ratio <= 2,
        )
        yield build_memory_row("Memory of that run", usage)

    def measure_new_head(self) -> Iterator[ResultRow]:
        workspace, seconds_per_crop = self._clone_workspace(), self._measure_seconds_per_crop()
        start_time = time.time()
        measure_vsfg(workspace, "models", "promote", _save_perturbed_head(Lake(workspace)))
        usage = measure_vsfg(workspace, "run")
        print(f"Seconds per asset for the new head: {_sum_build_seconds(workspace, start_time)}", file=sys.stderr)
        encoding_seconds = self._crop_count * seconds_per_crop
        speedup = encoding_seconds / usage.seconds
        yield ResultRow(
            "A new head on that lake",
            "100x",
            f"{encoding_seconds:,.0f} s to encode again, at {1000 * seconds_per_crop:.1f} ms per crop",
            f"{usage.seconds:.0f} s, {speedup:.0f}x",
            speedup >= 100,
        )
        yield build_memory_row("Memory of the run with a new head", usage)

    def print_results(self) -> None:
        by_size = {int(path.parent.name): _load_results(path) for path in self._directory.glob("*/measured.json")}
        columns = [by_size[size] for size in sorted(by_size)]
        print_markdown_table(
            ["Task", *(f"{size:,} crops" for size in sorted(by_size))],
            (
                [task, *("{:.2f} s, {:,.0f} MB".format(*column[task]) if task in column else "" for column in columns)]
                for task in dict.fromkeys(task for column in columns for task in column)
            ),
        )

    def _clone_workspace(self) -> Path:
        self.measure_assets()
        shutil.rmtree(copy := self._size_directory / "copy", ignore_errors=True)
        large_lake.clone_workspace(self._workspace, copy)
        return copy

    def _run_worker(self, workspace: Path, name: str) -> None:
        output_path = self._size_directory / f"{name}.json"
        usage = measure_command(sys.executable, "-m", "benchmarks.scale_worker", workspace, output_path, name)
        timings = json.loads(output_path.read_bytes())
        self._save_results({task: usage._replace(seconds=seconds) for task, seconds in timings.items()})

    def _save_results(self, results: dict[str, ResourceUsage]) -> None:
        self._results_path.write_text(json.dumps(_load_results(self._results_path) | results), encoding="utf-8")

    def _ingest_into_empty_lake(self) -> ResourceUsage:
        shutil.rmtree(self._small_workspace, ignore_errors=True)
        return self._ingest_new_card(create_workspace(self._small_workspace, *YOLO_OPTIONS))

    def _ingest_new_card(self, workspace: Path) -> ResourceUsage:
        """Ingest real photos that are in no lake yet, under a station that exists in the large lake."""
        (card := self._directory / "new card").mkdir(exist_ok=True)
        for photo in list_cub_photos(is_training=False)[::4][:NEW_PHOTO_COUNT]:
            shutil.copy2(photo, card)
        return measure_vsfg(workspace, "run", card, "--station", "Station 1")

    def _measure_seconds_per_crop(self) -> float:
        """Time the serving model on the new photos' stored crops, excluding the time to load it."""
        if not self._small_workspace.exists():
            self._ingest_into_empty_lake()
        lake = Lake(self._small_workspace)
        snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(["features"])
        jpegs = list(iter_crop_images(lake, snapshot.read_table("features.vectors", ["crop_id"])[0].to_pylist()))
        model = registry.load_model(lake, registry.get_serving_model(lake))
        list(model.extract_features(jpegs[:8]))
        start_time = time.perf_counter()
        model.embed(np.stack(list(model.extract_features(jpegs))))
        return (time.perf_counter() - start_time) / len(jpegs)


def _load_results(path: Path) -> dict[str, ResourceUsage]:
    return {task: ResourceUsage(*values) for task, values in json.loads(path.read_bytes()).items()}


def _sum_build_seconds(workspace: Path, since: float) -> dict[str, float]:
    """Return the total seconds, over all batches, of each nightly asset that was built after the timestamp `since`."""
    resolver = StalenessResolver(Lake(workspace), scan_seconds=0)
    durations = {
        spec.name: [manifest.seconds for manifest in resolver.list_manifests(spec.name) if manifest.finished > since]
        for spec in large_lake.NIGHTLY_SPECS
    }
    return {asset: round(sum(seconds), 1) for asset, seconds in durations.items() if seconds}


def _save_perturbed_head(lake: Lake) -> str:
    """Store the serving model with 1% multiplicative noise on its head's weights, and return the new model's id."""
    serving_card, rng = registry.get_serving_model(lake), np.random.default_rng(0)
    arrays = load_file(lake.layout.models / serving_card.id / registry.HEAD_FILENAME)
    perturbed = {name: array * rng.normal(1, 0.01, array.shape) for name, array in arrays.items()}
    registry.save_model(lake, card := serving_card.model_copy(update={"id": "trained-again"}), perturbed, [])
    return card.id


PARTS: dict[str, Callable[[ScaleBenchmark], Iterable[ResultRow] | None]] = {
    "fill": ScaleBenchmark.fill_lake,
    "steps": ScaleBenchmark.measure_assets,
    "pages": ScaleBenchmark.measure_pages,
    "exports": ScaleBenchmark.measure_exports,
    "night": ScaleBenchmark.measure_nightly_runs,
    "head": ScaleBenchmark.measure_new_head,
    "table": ScaleBenchmark.print_results,
}


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    benchmark = ScaleBenchmark(directory, DEFAULT_CROP_COUNT)
    yield from benchmark.measure_nightly_runs()
    yield from benchmark.measure_new_head()


def main(
    parts: list[str], crops: int = DEFAULT_CROP_COUNT, keep: Annotated[Path | None, typer.Option()] = None
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = ScaleBenchmark(keep or Path(temporary_directory), crops)
        for part in parts:
            for row in PARTS[part](benchmark) or ():
                print(" | ".join([*row[:-1], "met" if row.is_target_met else "missed"]), flush=True)


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
