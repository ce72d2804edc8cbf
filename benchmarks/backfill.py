"""Compares many small batches with the same photos as one batch, through `vsfg run` and through Dagster's daemon.

python -m benchmarks.backfill [BATCH_COUNT]
"""

import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.measurement import (
    DATA_DIRECTORY,
    VSFG_EXECUTABLE,
    ResultRow,
    build_memory_row,
    measure_vsfg,
    run_benchmarks,
)
from benchmarks.speed import YOLO_OPTIONS, create_workspace
from testkit.workspace import find_free_port
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import read_manifest

PHOTOS_PER_BATCH = 50
MAX_TIME_RATIO = 1.5
LAST_ASSET = "promoted_model"


def write_cards(directory: Path, card_count: int) -> list[Path]:
    """Fill cards with `cub-30` photos. Each pass over them crops 8 more pixels, so that all pictures are distinct."""
    originals = sorted((DATA_DIRECTORY / "cub-30" / "images").rglob("*.jpg"))
    photos = ((8 * pass_index, path) for pass_index in count() for path in originals)
    cards = [directory / f"card-{index:03}" for index in range(card_count)]
    for card in cards:
        card.mkdir(parents=True)
        for index, (margin, path) in enumerate(islice(photos, PHOTOS_PER_BATCH)):
            with Image.open(path) as photo:
                photo.crop((margin, margin, *photo.size)).save(card / f"{index}.jpg", quality=90)
    return cards


def measure_daemon_seconds(workspace: Path, cards: list[Path]) -> float:
    """Move `cards` into the inbox of a running daemon, and return the time until the last phase has finished."""
    port, layout = find_free_port(), WorkspaceLayout(workspace)
    daemon = psutil.Popen([VSFG_EXECUTABLE, "-w", workspace, "ui", "--port", str(port)], stdout=sys.stderr)
    try:
        while daemon.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(1)
        start_time = time.perf_counter()
        for card in cards:
            card.rename(layout.inbox / card.name)
        while not (read_manifest(layout, LAST_ASSET) and read_manifest(layout, "identifications", cards[-1].name)):
            if daemon.poll() is not None:
                raise RuntimeError(f"`vsfg ui` exited with code {daemon.returncode} before the run finished.")
            time.sleep(0.2)
        return time.perf_counter() - start_time
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [daemon, *daemon.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def run_benchmark(directory: Path, batch_count: int = 100) -> Iterator[ResultRow]:
    cards = write_cards(directory / "cards", batch_count)
    measure_vsfg(create_workspace(directory / "warm-up", *YOLO_OPTIONS), "run", *cards[:6])
    single_batch = measure_vsfg(create_workspace(directory / "single", *YOLO_OPTIONS), "run", directory / "cards")
    yield build_memory_row(f"Memory of one batch of {batch_count * PHOTOS_PER_BATCH:,} photos", single_batch)

    def build_row(runner: str, seconds: float) -> ResultRow:
        ratio = seconds / single_batch.seconds
        return ResultRow(
            f"{batch_count} batches of {PHOTOS_PER_BATCH} photos, by {runner}",
            f"{MAX_TIME_RATIO}x the time",
            f"{single_batch.seconds:.0f} s as one batch, by `vsfg run`",
            f"{seconds:.0f} s, {ratio:.2f}x",
            ratio <= MAX_TIME_RATIO,
        )

    many_batches = measure_vsfg(create_workspace(directory / "many", *YOLO_OPTIONS), "run", *cards)
    yield build_row("`vsfg run`", many_batches.seconds)
    yield build_row("the daemon", measure_daemon_seconds(create_workspace(directory / "daemon", *YOLO_OPTIONS), cards))


if __name__ == "__main__":
    run_benchmarks(partial(run_benchmark, batch_count=int(sys.argv[1])) if sys.argv[1:] else run_benchmark)
