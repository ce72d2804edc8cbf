"""Compares vsfg with the plain script, and prints the speed table of benchmarks/README.md.

python -m benchmarks [PART]...
"""

import argparse
import pkgutil

from benchmarks.measurement import run_benchmarks

# Functions are resolved by name, so that only the selected benchmarks' libraries are imported.
PARTS = {
    "speed": ("speed:run_benchmark", "trap_frames:run_benchmark"),
    "index": ("index:run_benchmark",),
    "scale": ("scale:run_benchmark",),
    "backfill": ("backfill:run_benchmark",),
    "other-models": ("speed:compare_other_models", "trap_frames:compare_other_models"),
    "peak": ("peak:run_benchmark",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"Any of: {', '.join(PARTS)}. Default: all.")
    parts = parser.parse_args().parts or PARTS
    if unknown_parts := set(parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown_parts)}")
    run_benchmarks(*(pkgutil.resolve_name(f"benchmarks.{function}") for part in parts for function in PARTS[part]))


if __name__ == "__main__":
    main()
