"""Kills a nightly run at 100 seeded fault points, and checks the recovery from each. See benchmarks/README.md.

python -m benchmarks.faults [FIRST [LAST]]
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.measurement import ResultRow, run_benchmarks
from testkit.crash_recovery import (
    FAULT_POINT_COUNT,
    MAX_REPEATED_SECONDS,
    ScenarioProcess,
    check_recovery,
    interrupt_run,
    select_fault_points,
)
from testkit.nightly_scenario import ScenarioPaths, run_reference


def run_benchmark(directory: Path, first: int, last: int) -> Iterator[ResultRow]:
    """Test the fault points numbered `first` to `last`, inclusive and counted from 1."""
    paths = ScenarioPaths(directory)
    reference = ScenarioProcess(run_reference, paths).wait_for_result()
    reports = []
    for number, point in islice(enumerate(select_fault_points(reference), 1), first - 1, last):
        reports.append(report := check_recovery(paths, reference, point, interrupt_run(paths, point)))
        runner = "vsfg run" if point.use_dagster else "planner"
        line = (
            f"{number:3} {runner:8} {point.location}, {report.interrupted_write}: {report.repeated_seconds} s redone."
        )
        print(line, *report.violations, file=sys.stderr, flush=True)
    recovered_count = sum(not report.violations for report in reports)
    measured = f"{recovered_count} of {len(reports)}"
    yield ResultRow("Recoveries with identical outputs", "all", "", measured, recovered_count == len(reports))
    for task, seconds in (
        ("Maximum work repeated after a kill", max(report.repeated_seconds for report in reports)),
        ("Maximum work between two saves", max(build.max_unsaved_seconds for build in reference.builds)),
    ):
        yield ResultRow(task, f"{MAX_REPEATED_SECONDS} s", "", f"{seconds} s", seconds <= MAX_REPEATED_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=1)
    parser.add_argument("last", type=int, nargs="?", default=FAULT_POINT_COUNT)
    arguments = parser.parse_args()
    run_benchmarks(partial(run_benchmark, first=arguments.first, last=arguments.last))


if __name__ == "__main__":
    main()
