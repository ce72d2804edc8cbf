"""Prints a lake's disk usage over a simulated year of `vsfg run`, including Dagster's storage.

python -m benchmarks.disk_usage [--every NIGHTS] [--keep DIRECTORY]
"""

import argparse
import tempfile
from pathlib import Path

from tabulate import tabulate

from testkit.disk_usage import simulate_nights
from vsfg_pipeline.cli.pipeline import run_pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="The number of nights between runs. Higher is faster.")
    parser.add_argument("--keep", type=Path, help="Work in this directory, and resume the simulation that it holds.")
    arguments = parser.parse_args()
    nights = range(0, 365, arguments.every)
    with tempfile.TemporaryDirectory() as temporary_directory:
        usages = simulate_nights(arguments.keep or Path(temporary_directory), nights, run_pipeline)
    rows = [
        {"night": night} | {category: size / 1e6 for category, size in usage.items()}
        for night, usage in zip(nights, usages, strict=True)
    ]
    print("Megabytes", tabulate(rows[:: max(28 // arguments.every, 1)], headers="keys", floatfmt=".1f"), sep="\n")


if __name__ == "__main__":
    main()
