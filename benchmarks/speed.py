"""Times `vsfg run` and the plain script from a directory of photos to a searchable index, each in a new process.

python -m benchmarks.speed
"""

import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.measurement import (
    DATA_DIRECTORY,
    VSFG_EXECUTABLE,
    YOLO_WEIGHTS,
    ResultRow,
    measure_command,
    measure_vsfg,
    run_benchmarks,
)
from testkit.cub import read_cub

BASELINE_PROGRAM = """
import sys
from pathlib import Path
from benchmarks.plain_script import PlainScript
PlainScript(Path(sys.argv[1])).build_gallery(sorted(Path(sys.argv[2]).iterdir()))
"""
YOLO_OPTIONS = ("--set", f"detector.weights={YOLO_WEIGHTS}")
BASELINE_MODEL_OPTIONS = (
    *YOLO_OPTIONS,
    "--set=encoder.name=vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "--set=encoder.image_size=224",
)
OTHER_MODEL_OPTIONS = {
    "DETR": ("--set", "detector.weights=facebook/detr-resnet-50"),
    "`birds-accurate`": ("--profile", "birds-accurate", *YOLO_OPTIONS),
}


def list_cub_photos(is_training: bool) -> list[Path]:
    return [photo.path for photo in read_cub(DATA_DIRECTORY / "cub-30") if photo.is_training == is_training]


def copy_to_card(card: Path, photos: Sequence[Path]) -> Path:
    card.mkdir()
    for photo in photos:
        shutil.copy2(photo, card)
    return card


def create_warm_up_card(directory: Path) -> Path:
    """Copy a few trap frames. Their low-confidence boxes make the detector load all of its models."""
    frames = sorted((DATA_DIRECTORY / "nest-cameras" / "owls").rglob("*.[jJ][pP][gG]"))
    return copy_to_card(directory / "warm-up", frames[::11])


def create_workspace(root: Path, *options: str) -> Path:
    measure_command(VSFG_EXECUTABLE, "init", root, *options)
    return root


def measure_baseline_seconds(card: Path) -> float:
    return measure_command(sys.executable, "-c", BASELINE_PROGRAM, YOLO_WEIGHTS, card).seconds


def measure_run_seconds(root: Path, card: Path, warm_up_card: Path, options: Sequence[str]) -> float:
    """Time a run on `card`, after a run on `warm_up_card` in another workspace has cached the compiled models."""
    measure_vsfg(create_workspace(root.with_name(f"{root.name}-warm"), *options), "run", warm_up_card)
    return measure_vsfg(create_workspace(root, *options), "run", card).seconds


def build_speedup_row(task: str, min_speedup: float | None, baseline_seconds: float, seconds: float) -> ResultRow:
    speedup, target = baseline_seconds / seconds, f"{min_speedup}x" if min_speedup else ""
    measured = f"{seconds:.1f} s, {speedup:.1f}x"
    return ResultRow(task, target, f"{baseline_seconds:.1f} s", measured, speedup >= (min_speedup or 0))


def measure_latency(task: str, max_seconds: float, *arguments: object) -> ResultRow:
    """Compare the median of five runs of `vsfg *arguments` with `max_seconds`."""
    seconds = statistics.median(measure_command(VSFG_EXECUTABLE, *arguments).seconds for _ in range(5))
    return ResultRow(task, f"{max_seconds} s", "", f"{seconds:.2f} s", seconds <= max_seconds)


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    """Time the 900 training photos. They have no labels, so nothing is trained."""
    photos, query = list_cub_photos(is_training=True), list_cub_photos(is_training=False)[0]
    card, warm_up_card = copy_to_card(directory / "card", photos), create_warm_up_card(directory)
    baseline_seconds = measure_baseline_seconds(card)
    seconds = measure_run_seconds(directory / "default", card, warm_up_card, YOLO_OPTIONS)
    yield build_speedup_row(f"`cub-30`, {len(photos)} photos, directory to searchable", 5, baseline_seconds, seconds)
    seconds = measure_run_seconds(directory / "baseline-models", card, warm_up_card, BASELINE_MODEL_OPTIONS)
    yield build_speedup_row("The same with the plain script's models", 3, baseline_seconds, seconds)
    yield measure_latency("`vsfg --help`", 0.3, "--help")
    yield measure_latency("A cold `vsfg search`", 3, "-w", directory / "default", "search", query)


def compare_other_models(directory: Path) -> Iterator[ResultRow]:
    """Time each model choice on 60 photos, where start-up is a larger share of the total."""
    photos = list_cub_photos(is_training=True)[::15]
    card, warm_up_card = copy_to_card(directory / "card", photos), create_warm_up_card(directory)
    baseline_seconds = measure_baseline_seconds(card)
    for index, (name, options) in enumerate({"the default profile": YOLO_OPTIONS, **OTHER_MODEL_OPTIONS}.items()):
        seconds = measure_run_seconds(directory / f"lake{index}", card, warm_up_card, options)
        yield build_speedup_row(f"{len(photos)} of those photos, with {name}", None, baseline_seconds, seconds)


if __name__ == "__main__":
    run_benchmarks(run_benchmark, compare_other_models)
