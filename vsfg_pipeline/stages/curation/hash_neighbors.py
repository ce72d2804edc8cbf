"""Finds, for each crop, the sharper crops with the nearest perceptual hashes, by multi-index hashing.

Crops are indexed in order of descending sharpness. A pair is a row of (crop, sharper crop, Hamming distance).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.utils.geometry import compute_pairwise_iou

NEIGHBOR_COUNT = 4
"""Pairs kept per crop. A fixed camera produces thousands of similar hashes, and this bounds the comparisons."""
MIN_IOU = 0.25
"""The minimum IoU between the boxes of a copy and its original, as when only one of them includes the wings."""

_BAND_COUNT, _BAND_BITS = 6, 21
# Hamming distances, in bits.
_MAX_FRAME_DISTANCE = 12  # Between the frames of a copy and its original, regardless of the boxes.
_MAX_CROP_DISTANCE = 8  # Between crops whose frames differ.
_MAX_SHIFTED_CROP_DISTANCE = 20  # Between crops with different capture times, which also need `_MIN_IOU_ACROSS_TIMES`.
_MAX_TOTAL_DISTANCE = 56  # Exclusive. It admits one close hash and one unrelated hash.
_MIN_IOU_ACROSS_TIMES = 0.75
_CHUNK_SIZE = 100_000


class HashedCrops(NamedTuple):
    signatures: np.ndarray
    """N x 16 bytes: the frame's perceptual hash, then the crop's."""
    boxes: np.ndarray
    frames: np.ndarray
    """Equal for the crops of one frame."""
    timestamps: np.ndarray
    """Capture times as integers, and 0 where there is none."""


def find_nearest_pairs(crops: HashedCrops, known_pairs: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return `known_pairs` updated with a search for only the crops where `is_new` is true."""
    pairs = _select_nearest_pairs(known_pairs[~is_new[known_pairs[:, 0]]])
    for start_bit in range(0, _BAND_COUNT * _BAND_BITS, _BAND_BITS) if is_new.any() else ():
        band_pairs = (
            _select_nearest_pairs(_select_plausible_pairs(crops, *collision))
            for collision in _iter_band_collisions(crops, is_new, start_bit)
        )
        pairs = _select_nearest_pairs(np.concatenate([pairs, *band_pairs]))
    return pairs


def _iter_band_collisions(
    crops: HashedCrops, is_new: np.ndarray, start_bit: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (crops, sharper crops) whose `_BAND_BITS` bits from `start_bit` differ in at most one bit.

    At least one crop of each pair is new. Crops are sorted by those bits, so each lookup is a contiguous range.
    """
    low, high = crops.signatures.view("<u8").T
    bits = low >> start_bit | high << 64 - start_bit if start_bit < 64 else high >> start_bit - 64
    keys = (bits & (1 << _BAND_BITS) - 1).astype(np.int32) << 1 | is_new
    order = np.argsort(keys)
    keys, hashes, timestamps = keys[order], high[order], crops.timestamps[order]
    query_indices = np.flatnonzero(keys & 1)
    for bit_flip in (0, *(2 << bit for bit in range(_BAND_BITS))):
        first, first_new, end = (keys.searchsorted((keys[query_indices] ^ bit_flip) + shift) for shift in (-1, 0, 1))
        for left, right in _expand_ranges(
            query_indices, first, query_indices.clip(first_new, end)
        ):  # Yields a pair of new crops only once.
            is_similar = np.bitwise_count(hashes[left] ^ hashes[right]) <= _MAX_SHIFTED_CROP_DISTANCE
            candidates = np.flatnonzero(is_similar | _may_be_copy(timestamps[left], timestamps[right]))
            left, right = order[left[candidates]], order[right[candidates]]
            yield np.maximum(left, right), np.minimum(left, right)


def _expand_ranges(
    indices: np.ndarray, range_starts: np.ndarray, range_ends: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pair each of `indices` with every integer in its range, in chunks of about `_CHUNK_SIZE` pairs."""
    sizes = range_ends - range_starts
    chunk_bounds = np.flatnonzero(np.diff(sizes.cumsum() // _CHUNK_SIZE)) + 1
    for chunk, starts, counts in zip(
        *(np.split(values, chunk_bounds) for values in (indices, range_starts, sizes)), strict=True
    ):
        yield chunk.repeat(counts), np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def _may_be_copy(timestamps: np.ndarray, other_timestamps: np.ndarray) -> np.ndarray:
    """Return where the capture times are equal or either is unknown."""
    return np.asarray((timestamps == other_timestamps) | (timestamps == 0) | (other_timestamps == 0))


def _select_plausible_pairs(crops: HashedCrops, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return the pairs whose hash distances and boxes justify a pixel comparison."""
    hashes = crops.signatures.view(np.uint64)
    frame_distance, crop_distance = np.bitwise_count(hashes[rows] ^ hashes[other_rows]).T
    may_be_copy = _may_be_copy(crops.timestamps[rows], crops.timestamps[other_rows])
    is_near = (crop_distance <= _MAX_CROP_DISTANCE) | (
        (frame_distance <= _MAX_FRAME_DISTANCE) & (may_be_copy | (crop_distance <= _MAX_SHIFTED_CROP_DISTANCE))
    )
    is_near &= frame_distance + crop_distance < _MAX_TOTAL_DISTANCE
    rows, other_rows, frame_distance, crop_distance, may_be_copy = (
        values[is_near] for values in (rows, other_rows, frame_distance, crop_distance, may_be_copy)
    )
    is_same_position = compute_pairwise_iou(crops.boxes[rows], crops.boxes[other_rows]) >= np.where(
        may_be_copy, MIN_IOU, _MIN_IOU_ACROSS_TIMES
    )
    is_plausible = (is_same_position | (crop_distance <= _MAX_CROP_DISTANCE)) & (
        crops.frames[rows] != crops.frames[other_rows]
    )
    return np.stack([rows, other_rows, frame_distance + crop_distance], axis=1)[is_plausible]


def _select_nearest_pairs(pairs: np.ndarray) -> np.ndarray:
    """Return each crop's `NEIGHBOR_COUNT` nearest distinct pairs, sorted by crop, distance and sharpness."""
    keys = np.sort(pairs[:, 0] << 36 | pairs[:, 2] << 28 | pairs[:, 1])
    keys = keys[np.diff(keys, prepend=-1) != 0]  # np.unique hashes, which is several times slower.
    rows = keys >> 36
    keys = keys[np.arange(len(keys)) - np.searchsorted(rows, rows) < NEIGHBOR_COUNT]
    return np.stack([keys >> 36, keys & (1 << 28) - 1, keys >> 28 & 255], axis=1)
