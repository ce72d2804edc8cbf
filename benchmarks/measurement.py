"""Measures the time and memory of commands, and prints results as Markdown tables."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil

from testkit.workspace import BIN_DIRECTORY

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
YOLO_WEIGHTS = DATA_DIRECTORY / "weights" / "yolo11n.pt"
VSFG_EXECUTABLE = BIN_DIRECTORY / "vsfg"
SAMPLE_INTERVAL_SECONDS = 0.1
MAX_MEGABYTES = 3000


class ResultRow(NamedTuple):
    task: str
    target: str
    baseline: str
    measured: str
    is_target_met: bool


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float
    """The peak sampled resident memory of the process and its descendants together."""


def measure_command(*command: object) -> ResourceUsage:
    """Run `command` in a new process. Raise `CalledProcessError` if it fails."""
    start_time, peak_bytes = time.perf_counter(), 0
    with psutil.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in tree))
                process.wait(SAMPLE_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e6)


def measure_vsfg(workspace: Path, *arguments: object) -> ResourceUsage:
    return measure_command(VSFG_EXECUTABLE, "-w", workspace, *arguments)


def build_memory_row(task: str, usage: ResourceUsage) -> ResultRow:
    return ResultRow(task, "under 3 GB", "", f"{usage.megabytes / 1000:.1f} GB", usage.megabytes < MAX_MEGABYTES)


def print_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print each row as soon as `rows` yields it."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(cells) + " |", flush=True)


def run_benchmarks(*benchmarks: Callable[[Path], Iterable[ResultRow]]) -> None:
    """Call each of `benchmarks` with an empty temporary directory, and print all their rows as one table."""

    def iter_cells() -> Iterator[list[str]]:
        for benchmark in benchmarks:
            with tempfile.TemporaryDirectory() as directory:
                for row in benchmark(Path(directory)):
                    yield [*row[:-1], "" if row.is_target_met else "**missed**"]

    print_markdown_table(["Task", "Target", "Baseline", "vsfg", ""], iter_cells())
