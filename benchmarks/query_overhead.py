"""Measures query cost excluding the detector and encoder, index recall on real photos, and a cold search.

python -m benchmarks.query_overhead LARGE_LAKE PHOTO_DIRECTORY
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.index import compute_recall, create_search_function, search_exactly
from benchmarks.measurement import measure_vsfg
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.scan import list_photos
from vsfg_pipeline.search.catalog import CatalogEntries
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.search.searcher import Searcher


def build_query_variants(entries: CatalogEntries) -> dict[str, dict[str, Any]]:
    """Return `Query` options by title. Filters and context use the largest (station, species, sex) group."""
    crops = entries.table.select(["station", "species", "sex", "taken_at"]).drop_null()
    groups = crops.group_by(["station", "species", "sex"]).aggregate([("taken_at", "min"), ("taken_at", "count")])
    (largest_group,) = groups.sort_by([("taken_at_count", "descending")])[:1].to_pylist()
    return {
        "k = 5": {},
        "k = 20": {"k": 20},
        "One station": {"filters": {"station": largest_group["station"]}},
        "One species, sex and station": {
            "filters": {name: largest_group[name] for name in ("station", "species", "sex")}
        },
        "Known sex": {"known": {"sex": "female"}},
        "Visit and history": {"station": largest_group["station"], "taken_at": largest_group["taken_at_min"]},
    }


def measure_queries(lake: Lake, photos: list[Path]) -> None:
    searcher = Searcher(lake)
    view, encoded_queries = searcher._generation.get_current_view(), []
    for photo, result in zip(photos, searcher._encode_queries([Query(photo=photo) for photo in photos]), strict=True):
        if isinstance(result, Exception):
            raise SystemExit(f"Cannot read the query photo {photo}: {result}")
        encoded_queries.append(result)
    rows = []
    for variant, options in build_query_variants(view.entries).items():
        query, durations_ms = Query(photo=b"", **options), []
        view.predictions.fill(np.nan)
        for encoded in encoded_queries:
            start_time = time.thread_time()
            answer = searcher._answer_query(searcher._generation.get_current_view(), query, encoded)
            durations_ms.append(1000 * (time.thread_time() - start_time))
            if len(answer.results) != query.k:
                raise SystemExit(f"{variant}: expected {query.k} results, got {len(answer.results)}. {answer.error}")
        rows.append((variant, np.median(durations_ms), max(durations_ms)))
    print(tabulate(rows, ("Query", "Median CPU ms", "Slowest"), "github", floatfmt=".1f"))

    index, queries = searcher._generation.index, np.array([encoded.vector for encoded in encoded_queries])
    allow_all = np.ones(index.size, bool)
    expected = search_exactly(index.get_vectors(np.arange(index.size)), queries, 10, allow_all)
    recall = compute_recall(expected, list(map(create_search_function(index, 10, allow_all), queries)))
    print(f"Recall@10 of {len(photos)} real photos among {index.size:,} vectors: {recall:.3f}")
    cold = min(measure_vsfg(lake.layout.root, "search", photo) for photo in photos[:3])
    print(f"A cold `vsfg search`: {cold.seconds:.1f} s, {cold.megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="A workspace that benchmarks.large_lake has filled and finished.")
    parser.add_argument("photos", type=Path, help="Query photos that are not in the workspace; at most 100 are used.")
    arguments = parser.parse_args()
    photos = list_photos(arguments.photos)
    measure_queries(Lake(arguments.workspace), photos[:: -(-len(photos) // 100)])


if __name__ == "__main__":
    main()
