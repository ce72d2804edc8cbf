"""Context for species ranking: the other frames of a photo's visit, and its station's confirmed records."""

from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.search.catalog import CatalogEntries

MAX_VISIT_FRAMES = 12
_DAYS_PER_YEAR = 365.25
_HALF_SATURATION_VISITS = 2  # The visit count at which the history prior's exponent is 1/2.


def apply_visit_context(probabilities: np.ndarray, others: np.ndarray, weight: float) -> np.ndarray:
    """Return a weighted mean of `probabilities` and the other frames' probabilities `others`.

    A mean is used and not a product, because a burst's frames are not independent evidence. Each frame is weighted by
    its Bhattacharyya coefficient with `probabilities`, so a frame of a clearly different species has no effect.
    """
    weights = weight * np.sqrt(others * probabilities).sum(axis=1) / len(others)
    return (probabilities + weights @ others) / (1 + weights.sum())


def apply_history_prior(probabilities: np.ndarray, visits: np.ndarray, limit: float) -> np.ndarray:
    """Multiply each species' probability by a factor that rises from 1 toward `limit` with `visits`; renormalize."""
    weighted = probabilities * limit ** (visits / (visits + _HALF_SATURATION_VISITS))
    return weighted / weighted.sum()


def select_candidates(final: np.ndarray, visual: np.ndarray, count: int) -> list[int]:
    """Return the top `count` species of `final`, always including the best of `visual`, a possible first record."""
    top, visual_best = np.argsort(-final, kind="stable")[:count].tolist(), int(visual.argmax())
    return top if visual_best in top else [*top[: max(count - 1, 1)], visual_best]


class CaptureContext(NamedTuple):
    """A query's station, time and visit. `station` and `visit` are dictionary codes in the entries, or -1."""

    station: int
    time: np.datetime64
    visit: int
    row: int | None = None


class _StationHistory(NamedTuple):
    times: np.ndarray
    visits: np.ndarray
    """`times` and `visits` cover the station's crops that have a time, sorted by time."""
    record_visits: np.ndarray
    record_species: np.ndarray
    record_days: np.ndarray
    """`record_*` have one row per visit and confirmed species. The day is NaN if the time is unknown."""


class ContextIndex:
    """Looks up visits and station history. `species` has each row's index in the gallery's species, or -1."""

    def __init__(self, entries: CatalogEntries, species: np.ndarray, species_count: int) -> None:
        self._entries, self._species, self._species_count = entries, species, species_count
        self._visits = entries.get_dictionary_column("visit_id").codes
        self._stations = entries.get_dictionary_column("station").codes
        self._times = entries.get_array("taken_at")
        self._get_history = lru_cache(maxsize=None)(self._build_history)

    def get_row_context(self, row: int) -> CaptureContext:
        return CaptureContext(int(self._stations[row]), self._times[row], int(self._visits[row]), row)

    def find_context(self, station: int, taken_at: datetime | None, gap_seconds: float) -> CaptureContext:
        """Return the context of an external photo: it joins the visit of the nearest crop within `gap_seconds`."""
        time, history = np.datetime64(taken_at and taken_at.replace(tzinfo=None), "ms"), self._get_history(station)
        if taken_at is None or not len(history.times):
            return CaptureContext(station, time, -1)
        after = int(np.searchsorted(history.times, time))
        nearest = min(
            range(max(after - 1, 0), min(after + 1, len(history.times))),
            key=lambda index: abs(history.times[index] - time),
        )
        is_in_visit = abs(history.times[nearest] - time) / np.timedelta64(1, "s") <= gap_seconds
        return CaptureContext(station, time, int(history.visits[nearest]) if is_in_visit else -1)

    def find_visit_rows(self, capture: CaptureContext) -> np.ndarray:
        """Return the visit's rows that are nearest in time, excluding the query's own frame and duplicates."""
        if capture.visit < 0:
            return np.empty(0, int)
        rows, clusters = np.flatnonzero(self._visits == capture.visit), self._entries.get_array("cluster")
        rows = rows[self._entries.is_subject[rows] & ~self._entries.get_array("has_person")[rows]]
        rows = rows[np.unique(clusters[rows], return_index=True)[1]]
        if (query_row := capture.row) is not None:
            pictures = self._entries.get_dictionary_column("picture_id").codes
            frames = self._entries.get_array("frame_ms")
            is_same_frame = (pictures[rows] == pictures[query_row]) & (frames[rows] == frames[query_row])
            rows = rows[~is_same_frame & (clusters[rows] != clusters[query_row])]
        return rows[np.argsort(abs(self._times[rows] - capture.time), kind="stable")[:MAX_VISIT_FRAMES]]

    def count_station_visits(self, capture: CaptureContext, days: int) -> tuple[np.ndarray, np.ndarray]:
        """Count each species' other confirmed visits to the station: within `days` of this date, and all year."""
        history = self._get_history(capture.station)
        others = history.record_visits != capture.visit
        day_distance = abs(
            (history.record_days - _to_days(capture.time) + _DAYS_PER_YEAR / 2) % _DAYS_PER_YEAR - _DAYS_PER_YEAR / 2
        )
        seasonal, all_time = (history.record_species[rows] for rows in (others & (day_distance <= days), others))
        return np.bincount(seasonal, minlength=self._species_count), np.bincount(
            all_time, minlength=self._species_count
        )

    def _build_history(self, station: int) -> _StationHistory:
        at_station = (self._stations == station) & (self._visits >= 0) & self._entries.is_subject & (station >= 0)
        timed = np.flatnonzero(at_station & ~np.isnat(self._times))
        timed = timed[np.argsort(self._times[timed])]
        labelled = np.flatnonzero(at_station & (self._species >= 0))
        pairs = self._visits[labelled].astype(np.int64) * self._species_count + self._species[labelled]
        labelled = labelled[np.unique(pairs, return_index=True)[1]]
        return _StationHistory(
            self._times[timed],
            self._visits[timed],
            self._visits[labelled],
            self._species[labelled],
            _to_days(self._times[labelled]),
        )


def _to_days(times: np.ndarray | np.datetime64) -> np.ndarray:
    return np.asarray((times - np.datetime64("2000-01-01")) / np.timedelta64(1, "D"))
