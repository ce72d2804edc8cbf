"""Compares candidates with and without context, at simulated stations built from real photos.

python -m benchmarks.context WORKSPACE [--tune]

WORKSPACE holds labelled photos, and unlabelled photos in directories whose names give their species. The labelled ones
simulate last year's confirmed visits, and the others this year's visits. Half of the unlabelled photos are used to tune
the settings, and the other half for the reported results.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tabulate import tabulate

from vsfg_pipeline.config.search import ContextSettings, SearchSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.search.answers import Answer
from vsfg_pipeline.search.candidates import SpeciesRanker
from vsfg_pipeline.search.catalog import CatalogEntries
from vsfg_pipeline.search.generation import GenerationView, SearchGeneration
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.taxonomy.spelling import normalize_name

STATION_COUNT = 20
REGULAR_SPECIES_FRACTION = 0.4
FIRST_RECORD_COUNT = 8
MIXED_VISIT_FRACTION = 0.2
VISIT_LENGTHS = (1, 1, 2, 3, 4)
SEASON_DAYS = 40


class SimulatedStation(NamedTuple):
    view: GenerationView
    rows: np.ndarray
    expected_species: list[str]
    is_first_record: np.ndarray
    is_mixed_visit: np.ndarray


def group_unlabelled_rows(view: GenerationView) -> list[np.ndarray]:
    """Return, per species, the row of the largest crop of each photo that has no labelled crop."""
    entries, largest_row_by_path = view.entries, {}
    for row in np.argsort(entries.get_array("w") * entries.get_array("h")):
        largest_row_by_path[entries.get_value("path", row)] = row
    labelled = set(entries.get_values("path", np.flatnonzero(view.species >= 0)))
    expected_species = {
        path: normalize_name(Path(path).parent.name) for path in sorted(largest_row_by_path) if path not in labelled
    }
    return [
        np.array(
            [largest_row_by_path[path] for path in expected_species if expected_species[path] == normalize_name(name)],
            int,
        )
        for name in view.species_names
    ]


def simulate_station(view: GenerationView, photos: list[np.ndarray], seed: int) -> SimulatedStation:
    """Assign `photos` to visits. Regular species have earlier visits; rare species have one visit and no history."""
    rng, row_count = np.random.default_rng(seed), len(view.entries.table)
    order = rng.permutation(len(view.species_names))
    regular, rare = np.split(order, [round(REGULAR_SPECIES_FRACTION * len(order))])
    visit, day = np.full(row_count, -1), np.zeros(row_count, int)
    visits: list[list[int]] = []
    for species in regular:
        history_rows = rng.permutation(np.flatnonzero(view.species == species))[: round(30 ** rng.uniform(0.2, 1))]
        visit[history_rows], day[history_rows] = (
            row_count + history_rows,
            rng.integers(SEASON_DAYS, size=len(history_rows)),
        )
        ends = rng.choice(VISIT_LENGTHS, len(photos[species])).cumsum()
        visits += [list(rows) for rows in np.split(rng.permutation(photos[species]), ends) if len(rows)]
    visits += [
        list(rng.permutation(photos[species])[: rng.choice(VISIT_LENGTHS)]) for species in rare[:FIRST_RECORD_COUNT]
    ]
    visits = [visits[index] for index in rng.permutation(len(visits))]
    for _ in range(round(MIXED_VISIT_FRACTION * len(visits) / (1 + MIXED_VISIT_FRACTION))):
        visits.append(visits.pop(0) + visits.pop(0))
    for visit_id, frames in enumerate(visits):
        visit[frames], day[frames] = visit_id, 365 + rng.integers(SEASON_DAYS)

    table = view.entries.table
    context_columns = {
        "station": pa.array(np.full(row_count, "here"), mask=visit < 0),
        "visit_id": pa.array(visit.astype(str), mask=visit < 0),
        "taken_at": pa.array(np.datetime64("2024-04-15", "ms") + day * 86_400_000, mask=visit < 0),
    }
    entries = CatalogEntries(pa.table(dict(zip(table.column_names, table.columns, strict=True)) | context_columns))
    species_by_row = {row: species for species, rows in enumerate(photos) for row in rows}
    rows = np.concatenate(visits)
    return SimulatedStation(
        GenerationView(view.generation, entries, view.gallery, view.members),
        rows,
        [view.species_names[species_by_row[row]] for row in rows],
        np.array([species_by_row[row] in rare for row in rows]),
        np.array([len({species_by_row[row] for row in frames}) > 1 for frames in visits for _ in frames]),
    )


def iter_outcomes(station: SimulatedStation, context: ContextSettings) -> Iterator[tuple[bool, bool, float]]:
    """Yield, per photo, whether its species is ranked first, whether it is listed, and the top probability."""
    view = station.view
    assert view.gallery, "The workspace has no labelled crops."
    ranker = SpeciesRanker(view, view.gallery, SearchSettings(context=context, examples=0))
    vectors = view.generation.get_vectors(station.rows)
    features = view.generation.read_features(station.rows, vectors)
    for row, vector, feature, expected_species in zip(
        station.rows, vectors, features, station.expected_species, strict=True
    ):
        answer = Answer(query="", model="", generation="")
        ranker.add_candidates(answer, Query(crop_id=""), vector, feature, view.context_index.get_row_context(row))
        listed = [candidate.species for candidate in answer.candidates]
        yield listed[0] == expected_species, expected_species in listed, answer.candidates[0].probability


def score_stations(stations: list[SimulatedStation], context: ContextSettings) -> dict[str, float]:
    is_correct, is_listed, probability = np.array(
        [outcome for station in stations for outcome in iter_outcomes(station, context)]
    ).T
    is_first_record = np.concatenate([station.is_first_record for station in stations])
    is_mixed_visit = np.concatenate([station.is_mixed_visit for station in stations])
    return {
        "First correct": 100 * is_correct.mean(),
        "Mean probability": 100 * probability.mean(),
        "In mixed visits": 100 * is_correct[is_mixed_visit].mean(),
        "First records: first": 100 * is_correct[is_first_record].mean(),
        "First records: listed": 100 * is_listed[is_first_record].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--tune", action="store_true", help="Try a grid of settings on the tuning stations.")
    arguments = parser.parse_args()
    view, default = SearchGeneration(Lake(arguments.workspace)).get_current_view(), ContextSettings()
    photos = [rows[0 if arguments.tune else 1 :: 2] for rows in group_unlabelled_rows(view)]
    stations = [simulate_station(view, photos, seed + STATION_COUNT * arguments.tune) for seed in range(STATION_COUNT)]
    grid = ((0, 2, 4, 10), (1, 2, 4, 8)) if arguments.tune else ((0, default.visit_weight), (1, default.history_limit))
    rows = [
        {"visit_weight": weight, "history_limit": limit}
        | score_stations(stations, ContextSettings(visit_weight=weight, history_limit=limit))
        for weight, limit in product(*grid)
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".1f"))
    query_count = sum(len(station.rows) for station in stations)
    first_count = sum(station.is_first_record.sum() for station in stations)
    print(f"{STATION_COUNT} stations from {sum(map(len, photos))} photos")
    print(f"{query_count} identifications, {first_count} of first records")


if __name__ == "__main__":
    main()
