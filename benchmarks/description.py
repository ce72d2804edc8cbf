"""Measures the precision@10 of search by description, with each species' name as the description.

python -m benchmarks.description WORKSPACE

WORKSPACE must be labelled, and built with search.description.enabled. The labels are used only for scoring.
"""

import argparse
from statistics import mean

from tabulate import tabulate

from vsfg_pipeline.api import Workspace

K = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace")
    workspace = Workspace(parser.parse_args().workspace)
    species = workspace.sql("SELECT DISTINCT species FROM labels WHERE species NOT NULL")["species"].to_pylist()
    precision = {
        name: sum(result.species == name for result in workspace.search(text=name, k=K).results) / K for name in species
    }
    print(tabulate(sorted(precision.items(), key=lambda row: row[::-1]), ("Species", f"Precision@{K}"), "github"))
    print(f"Mean over {len(species)} species: {mean(precision.values()):.3f}")


if __name__ == "__main__":
    main()
