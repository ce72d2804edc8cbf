"""Measures the marginal cost of a trap frame in `vsfg run` and in the plain script. Half of the frames are empty.

python -m benchmarks.trap_frames [--other-models]
"""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, cycle, islice
from multiprocessing import get_context
from pathlib import Path
from shutil import copytree

from PIL import Image

from benchmarks.measurement import DATA_DIRECTORY, YOLO_WEIGHTS, ResultRow, measure_vsfg, run_benchmarks
from benchmarks.speed import OTHER_MODEL_OPTIONS, YOLO_OPTIONS, copy_to_card, create_workspace
from testkit.detection import is_match
from testkit.labelled_frames import LabelledFrame, read_empty_frames, read_owl_frames, read_portraits, sample_frames
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.int8_check import MIN_CROPS_FOR_INT8
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.utils.geometry import Box

MIN_SPEEDUP = 3
STARTUP_FRAME_COUNT = 8
"""Enough frames to load every model. Their run time is subtracted as start-up."""
OWL_COPY_COUNT = 2

BoxesByPath = dict[Path, Sequence[Box]]


def write_frames(directory: Path, owl_frames: Sequence[LabelledFrame], count: int, first_index: int) -> BoxesByPath:
    """Write `count` frames, alternating owl and empty ones, and return their ground-truth boxes.

    A corner patch whose color encodes the index makes each copy a distinct picture, so no result is cached.
    """
    directory.mkdir(parents=True)
    frames = islice(chain.from_iterable(zip(cycle(owl_frames), cycle(read_empty_frames(DATA_DIRECTORY)))), count)
    expected: BoxesByPath = {}
    for index, frame in enumerate(frames, first_index):
        with Image.open(frame.path) as photo:
            photo.paste((index % 16 * 16, index // 16 * 16, 0), (0, 0, 8, 8))
            photo.save(copy := directory / f"{index:04}.jpg", quality="keep")
        expected[copy] = frame.animal_boxes
    return expected


def format_recall(expected: BoxesByPath, detections: Sequence[tuple[Path, Box]]) -> str:
    matched_paths = {path for path, box in detections if is_match(box, expected.get(path, ()))}
    return f"{len(matched_paths)} of {sum(map(bool, expected.values()))} owl frames"


def measure_baseline(startup_frames: BoxesByPath, timed_frames: BoxesByPath) -> tuple[float, str]:
    """Return the plain script's seconds and recall on `timed_frames`."""
    from benchmarks.plain_script import COCO_BIRD_CLASS, MIN_CONFIDENCE, PlainScript

    script = PlainScript(YOLO_WEIGHTS)
    script.build_gallery(list(startup_frames))
    start_time = time.perf_counter()
    script.build_gallery(list(timed_frames))
    seconds = time.perf_counter() - start_time
    options = {"classes": [COCO_BIRD_CLASS], "conf": MIN_CONFIDENCE, "verbose": False}
    detections = [
        (path, Box.from_corners(*corners))
        for path, boxes in timed_frames.items()
        if boxes
        for corners in script.detector(Image.open(path), **options)[0].boxes.xyxyn
    ]
    return seconds, format_recall(timed_frames, detections)


def measure_marginal_run(workspace: Path, card: Path, timed_frames: BoxesByPath) -> tuple[float, str]:
    """Return the seconds of a run on `card` minus those of a run on its start-up frames, and the recall.

    Each run uses its own copy of `workspace`. A first, untimed run converts the models.
    """
    directories = {"warm-up": card / "startup", "startup": card / "startup", "full": card}
    _, startup, full = (
        measure_vsfg(Path(copytree(workspace, f"{workspace}-{name}")), "run", directory)
        for name, directory in directories.items()
    )
    snapshot = open_snapshot(Lake(Path(f"{workspace}-full")))
    crops = snapshot.query("SELECT path, x, y, w, h FROM crops WHERE status = 'kept'").to_pylist()
    recall = format_recall(timed_frames, [(Path(crop["path"]), Box.from_row(crop)) for crop in crops])
    return full.seconds - startup.seconds, recall


def compare_with_baseline(
    directory: Path, owl_frames: Sequence[LabelledFrame], workspaces: dict[str, Path], min_speedup: int | None
) -> Iterator[ResultRow]:
    card = directory.resolve() / "card"
    startup_frames = write_frames(card / "startup", owl_frames, STARTUP_FRAME_COUNT, 0)
    timed_frames = write_frames(card / "timed", owl_frames, 2 * len(owl_frames), STARTUP_FRAME_COUNT)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # Importing ultralytics has process-wide side effects.
        baseline_seconds, baseline_recall = pool.submit(measure_baseline, startup_frames, timed_frames).result()
    for name, workspace in workspaces.items():
        seconds, recall = measure_marginal_run(workspace, card, timed_frames)
        yield ResultRow(
            f"A trap frame after start-up, half of {len(timed_frames)} empty, {name}",
            f"{min_speedup}x" if min_speedup else "",
            f"{1000 * baseline_seconds / len(timed_frames):.0f} ms, {baseline_recall}",
            f"{1000 * seconds / len(timed_frames):.0f} ms, {baseline_seconds / seconds:.1f}x, {recall}",
            baseline_seconds / seconds >= (min_speedup or 0),
        )


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    empty, populated = (create_workspace(directory / name, *YOLO_OPTIONS) for name in ("empty", "populated"))
    portraits = sample_frames(read_portraits(DATA_DIRECTORY), MIN_CROPS_FOR_INT8 + 20)
    measure_vsfg(populated, "run", copy_to_card(directory / "portraits", [photo.path for photo in portraits]))
    workspaces = {"into a new lake": empty, f"into a lake past its first {MIN_CROPS_FOR_INT8} crops": populated}
    return compare_with_baseline(directory, OWL_COPY_COUNT * read_owl_frames(DATA_DIRECTORY), workspaces, MIN_SPEEDUP)


def compare_other_models(directory: Path) -> Iterator[ResultRow]:
    workspaces = {
        f"with {name}": create_workspace(directory / f"lake{index}", *options)
        for index, (name, options) in enumerate(OTHER_MODEL_OPTIONS.items())
    }
    return compare_with_baseline(directory, read_owl_frames(DATA_DIRECTORY)[::3], workspaces, None)


if __name__ == "__main__":
    run_benchmarks(compare_other_models if "--other-models" in sys.argv else run_benchmark)
