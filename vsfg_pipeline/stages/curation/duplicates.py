"""Builds the `duplicates` asset. Perceptual hashes propose pairs of crops, and a pixel comparison decides."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.stages.curation.crop_comparison import CropComparator, compute_patch_difference
from vsfg_pipeline.stages.curation.hash_neighbors import HashedCrops, find_nearest_pairs
from vsfg_pipeline.stages.curation.pair_decisions import apply_pair_decisions, register_pair_decisions
from vsfg_pipeline.stages.curation.queries import extract_boxes, read_previous_measurements, record_changed_crops

# One row per kept crop, ordered by priority within a cluster. Sharpness is measured at a fixed size, so the picture's
# resolution distinguishes an original from its reduced copy. Searched crops come first; otherwise a sharper crop that
# is only trained on would remove the photo from the index.
_CREATE_RANKED_CROPS = """
CREATE TEMP TABLE ranked_crops AS
SELECT row_number() OVER (ORDER BY searched DESC, sharpness * pow(width * height, 0.1) DESC, crop_id) - 1 AS row,
       crop_id, picture_id, frame_ms, x, y, w, h, width, height, signature, hash(picture_id, frame_ms) AS frame_hash,
       coalesce(picture_time_ms + frame_ms, 0) AS timestamp_ms,
       hash(crop_id, signature, sharpness, searched, picture_time_ms) AS fingerprint
FROM batch_ledger.crops JOIN batch_ledger.frames USING (picture_id, frame_ms)
JOIN (SELECT picture_id, epoch_ms(min(camera_time)) AS picture_time_ms FROM batch_ledger.files GROUP BY ALL)
    USING (picture_id)
WHERE status = 'kept'
"""
# One row per pair of the previous output. `other_row` is -1 if that crop is no longer kept.
_PREVIOUS_PAIRS_QUERY = """
SELECT c.row, coalesce(o.row, -1) AS other_row, coalesce(distance, -1) AS distance, difference
FROM previous_pairs p JOIN ranked_crops c USING (crop_id) LEFT JOIN ranked_crops o ON o.crop_id = p.other_id
"""
_PAIR_DECISIONS_QUERY = """
SELECT c.row, o.row, same
FROM answered a JOIN ranked_crops c USING (crop_id) JOIN ranked_crops o ON o.crop_id = a.other_id
WHERE c.row > o.row ORDER BY id
"""
# One row per crop that is no duplicate, with its most similar undecided pair in the borderline range.
_BORDERLINE_QUERY = """
SELECT DISTINCT ON (crop_id) *
FROM compared_pairs ANTI JOIN duplicate_crops USING (crop_id) ANTI JOIN answered USING (crop_id, other_id)
WHERE difference > ? AND difference <= ? ORDER BY difference, other_id
"""
_NO_DISTANCE = -1  # Marks a comparison with a neighbor's kept crop, which the hash search did not propose.


class _DifferenceCache:
    """Returns the pixel differences of pairs, and measures only those that the previous output lacks."""

    def __init__(
        self, comparator: CropComparator, rows: np.ndarray, other_rows: np.ndarray, differences: np.ndarray
    ) -> None:
        keys = rows << 32 | other_rows
        order = np.argsort(keys)
        self._keys, self._differences = (
            np.append(keys[order], np.iinfo(np.int64).max),
            np.append(differences[order], np.nan),
        )
        self._comparator = comparator
        self.measured_count = 0

    def get_difference(self, row: int, other_row: int) -> float:
        index = self._keys.searchsorted(key := row << 32 | other_row)
        if self._keys[index] == key:
            return float(self._differences[index])
        self.measured_count += 1
        return round(
            compute_patch_difference(self._comparator.load_crop(row), self._comparator.load_crop(other_row)), 3
        )

    def get_differences(self, pairs: np.ndarray) -> np.ndarray:
        indices = self._keys.searchsorted(keys := pairs[:, 0] << 32 | pairs[:, 1])
        differences = self._differences[indices]
        is_new = self._keys[indices] != keys
        differences[is_new] = self._comparator.compare(
            compute_patch_difference, pairs[is_new, :2], "Comparing similar crops"
        )
        self.measured_count += int(is_new.sum())
        return differences


def build_duplicates(context: BuildContext) -> None:
    snapshot, settings = context.upstream, context.settings.duplicates
    snapshot.connection.execute(_CREATE_RANKED_CROPS)
    crops = snapshot.query("FROM ranked_crops ORDER BY row")
    previous_pairs = read_previous_measurements(context, "pairs")
    pair_rows = snapshot.query(_PREVIOUS_PAIRS_QUERY, previous_pairs=previous_pairs)
    rows, other_rows, distances, differences = (column.to_numpy() for column in pair_rows.columns)

    is_new = np.ones(len(crops), bool)
    searched = snapshot.query(
        "SELECT row FROM ranked_crops SEMI JOIN searched_crops USING (fingerprint)",
        searched_crops=read_previous_measurements(context, "searched"),
    )
    is_new[searched[0].to_numpy()] = False
    is_neighbor_stale = (other_rows < 0) | is_new[other_rows]
    is_new[rows[is_neighbor_stale]] = True  # A crop that lost a neighbor needs a new search.
    known_pairs = np.stack([rows, other_rows, distances], axis=1)[~is_neighbor_stale & (distances != _NO_DISTANCE)]
    hashed_crops = _to_hashed_crops(crops)
    pairs = find_nearest_pairs(hashed_crops, known_pairs, is_new)
    cache = _DifferenceCache(CropComparator(context.lake, crops), rows, other_rows, differences)
    differences = cache.get_differences(pairs)

    extra_differences: dict[tuple[int, int], float] = {}

    def is_match(row: int, kept_row: int) -> bool:
        extra_differences[row, kept_row] = cache.get_difference(row, kept_row)
        return (
            extra_differences[row, kept_row] <= settings.max_difference
            and hashed_crops.frames[row] != hashed_crops.frames[kept_row]
        )

    kept_by_duplicate = cluster_duplicates(pairs[differences <= settings.max_difference, :2].tolist(), is_match)
    register_pair_decisions(context.lake, snapshot, "ranked_crops")
    decisions = snapshot.connection.execute(_PAIR_DECISIONS_QUERY).fetchall()
    _write_tables(
        context, crops, apply_pair_decisions(kept_by_duplicate, decisions), pairs, differences, extra_differences
    )
    context.counts |= {"crops searched for": int(is_new.sum()), "pairs compared": cache.measured_count}


def cluster_duplicates(matching_pairs: list[list[int]], is_match: Callable[[int, int], bool]) -> dict[int, int]:
    """Map each duplicate's row to its kept row. `matching_pairs` are sorted (row, sharper row) pairs.

    A crop that matches a duplicate joins its cluster only if `is_match` holds for the kept crop too, which prevents
    chains.
    """
    kept_by_duplicate: dict[int, int] = {}
    for row, pairs in groupby(matching_pairs, key=lambda pair: pair[0]):
        other_rows = [other_row for _, other_row in pairs]
        for kept_row in dict.fromkeys(kept_by_duplicate.get(other_row, other_row) for other_row in other_rows):
            if kept_row in other_rows or is_match(row, kept_row):
                kept_by_duplicate[row] = kept_row
                break
    return kept_by_duplicate


def _to_hashed_crops(crops: pa.Table) -> HashedCrops:
    signatures = crops["signature"].cast(pa.binary(16)).combine_chunks()
    return HashedCrops(
        np.frombuffer(signatures.buffers()[1] or b"", np.uint8)[: 16 * len(crops)].reshape(-1, 16),
        extract_boxes(crops),
        crops["frame_hash"].to_numpy(),
        crops["timestamp_ms"].to_numpy(),
    )


def _write_tables(
    context: BuildContext,
    crops: pa.Table,
    kept_by_duplicate: dict[int, int],
    pairs: np.ndarray,
    differences: np.ndarray,
    extra_differences: dict[tuple[int, int], float],
) -> None:
    def take_crop_ids(rows: np.ndarray | list[int]) -> pa.ChunkedArray:
        return crops["crop_id"].take(pa.array(rows, pa.int64()))

    pairs = np.concatenate([pairs, np.array([(*pair, _NO_DISTANCE) for pair in extra_differences], int).reshape(-1, 3)])
    compared = pa.table(
        {
            "crop_id": take_crop_ids(pairs[:, 0]),
            "other_id": take_crop_ids(pairs[:, 1]),
            "distance": pa.array(pairs[:, 2], mask=pairs[:, 2] == _NO_DISTANCE),
            "difference": np.append(differences, list(extra_differences.values())),
        }
    )
    duplicates = pa.table(
        {
            "crop_id": take_crop_ids(list(kept_by_duplicate)),
            "duplicate_of": take_crop_ids(list(kept_by_duplicate.values())),
        }
    )
    settings = context.settings.duplicates
    borderline = context.upstream.query(
        _BORDERLINE_QUERY,
        (settings.max_difference, settings.borderline_difference),
        compared_pairs=compared,
        duplicate_crops=duplicates,
    )
    context.write_table("duplicates", duplicates)
    context.write_table("borderline", borderline)
    context.write_table("pairs", compared)
    context.write_table("searched", crops)
    record_changed_crops(context, "duplicates", duplicates)
    context.counts = {
        "crops": len(crops),
        "duplicates": len(duplicates),
        "clusters": len(set(kept_by_duplicate.values())),
        "borderline": len(borderline),
    }
