"""Generates the rows of a large lake: fixed cameras with visits, duplicates, perches, static objects and labels."""

from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.utils.geometry import Box

FRAMES_PER_CARD = 286
CARDS_PER_STATION = 20
CARD_DAYS = 18
START_TIME = np.datetime64("2025-01-01", "ms")
FRAME_WIDTH, FRAME_HEIGHT = 2048, 1536
_NAME_NOUNS = "Warbler Finch Thrush Sparrow Bunting Flycatcher Pipit Wagtail Shrike Starling Lark Woodpecker"
_NAME_ADJECTIVES = "Golden Crested Spotted Marsh Alpine Olive Hooded Desert Pygmy Rufous Collared"
SPECIES = [f"{adjective} {noun}" for adjective, noun in product(_NAME_ADJECTIVES.split(), _NAME_NOUNS.split())][:124]
_HOUR_MS = 3_600_000


def sample_features(
    real_features: np.ndarray,
    real_species: np.ndarray,
    species: np.ndarray,
    visits: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return one feature per element of `species` and `visits`. Features of the same visit are similar.

    `real_species` holds the species index of each row of `real_features`. Higher indices reuse those species with
    their dimensions rotated.
    """
    _, first_rows, visit_indices = np.unique(visits, return_index=True, return_inverse=True)
    sizes = np.bincount(real_species)
    rotations, base_species = np.divmod(species[first_rows], len(sizes))
    sampled_rows = (np.cumsum(sizes) - sizes)[base_species] + rng.integers(
        sizes[base_species], size=(3, len(first_rows))
    )
    anchor, left, right = real_features[np.argsort(real_species, kind="stable")[sampled_rows]]
    columns = (np.arange(real_features.shape[1]) + 7 * rotations[:, None]) % real_features.shape[1]
    visit_features = np.take_along_axis(anchor + 0.5 * (left - right), columns, axis=1)[visit_indices]
    noise = l2_normalize(rng.standard_normal(visit_features.shape, np.float32))
    return np.asarray(visit_features + 0.3 * np.linalg.norm(visit_features, axis=1, keepdims=True) * noise)


class SyntheticCards:
    """`frames` ordered by card and time, and `boxes` ordered by frame, each with its ground truth.

    10% of the frames are empty and 10% hold two animals, so the number of kept crops equals `frame_count`.
    """

    def __init__(self, frame_count: int) -> None:
        self._rng = np.random.default_rng(0)
        self.station_count = max(frame_count // (FRAMES_PER_CARD * CARDS_PER_STATION), 1)
        self.frames = self._generate_frames(frame_count)
        self.boxes = self._generate_boxes()

    def _generate_frames(self, frame_count: int) -> pa.Table:
        rng = self._rng
        card, index_in_card = np.divmod(np.arange(frame_count), FRAMES_PER_CARD)
        starts_visit = (rng.random(frame_count) < 0.25) | (index_in_card == 0)
        visit, first_rows = np.cumsum(starts_visit) - 1, np.flatnonzero(starts_visit)
        index_in_visit = np.arange(frame_count) - first_rows[visit]
        days = CARD_DAYS * (card // self.station_count + index_in_card[first_rows][visit] / FRAMES_PER_CARD)
        time = START_TIME + (days * 86_400).astype(int) * 1000 + index_in_visit * 2000
        infrared = (time[first_rows][visit].astype(int) // _HOUR_MS + 2) % 24 < 7

        # A scene drifts from card to card, and the hashes of its frames are within a small Hamming distance.
        cycle_count = card[-1] // self.station_count + 1
        drift = self._sample_bit_masks(cycle_count * self.station_count * 2, 4).reshape(
            cycle_count, self.station_count, 2
        )
        scene_hashes = (
            self._sample_hashes(self.station_count * 2).reshape(-1, 2) ^ np.bitwise_xor.accumulate(drift)
        ).reshape(-1, 2)
        abundance = 1 / (np.arange(len(SPECIES)) + 5)
        station = _concatenate_text("Station ", card % self.station_count)
        return pa.table(
            {
                "picture_id": self._sample_ids(frame_count),
                "file": _concatenate_text(
                    station,
                    "/",
                    _concatenate_text("Card ", card),
                    "/IMG_",
                    pc.utf8_lpad(_concatenate_text(index_in_card), 4, "0"),
                    ".JPG",
                ),
                "camera_time": time,
                "camera_serial": _concatenate_text("S", card % self.station_count),
                "infrared": infrared,
                "station": card % self.station_count,
                "visit": visit,
                "index_in_visit": index_in_visit,
                "species": rng.choice(len(SPECIES), len(first_rows), p=abundance / abundance.sum())[visit],
                "label_source": rng.choice(["", "", "review", "table"], len(first_rows))[visit],
                "hash": scene_hashes[card, infrared.astype(int)] ^ self._sample_bit_masks(frame_count, 2),
            }
        )

    def _generate_boxes(self) -> pa.Table:
        rng, frame_count = self._rng, len(self.frames)
        visits, stations, index_in_visit = (
            self.frames[name].to_numpy() for name in ("visit", "station", "index_in_visit")
        )
        quantile = rng.permutation(frame_count) / frame_count
        role_masks = {
            "primary": quantile >= 0.1,
            "secondary": quantile >= 0.9,
            "weak": rng.random(frame_count) < 0.3,
            "person": quantile < 0.005,
        }
        frame_index = np.concatenate([np.flatnonzero(mask) for mask in role_masks.values()])
        order = np.argsort(frame_index, kind="stable")
        frame_index, role = (
            frame_index[order],
            np.repeat(np.arange(4), [mask.sum() for mask in role_masks.values()])[order],
        )
        count, is_primary, kept = len(frame_index), role == 0, role < 2

        # An animal keeps its position during a visit; 30% use a perch. Some secondary boxes are a static object.
        visit_boxes, perches = (
            self._sample_boxes(visits[-1] + 1),
            self._sample_boxes(self.station_count * 4).reshape(-1, 4, 4),
        )
        perch = rng.integers(1, 11, len(visit_boxes))[visits[frame_index]]
        is_static = (role == 1) & (stations[frame_index] % 5 == 0) & (rng.random(count) < 0.1)
        box = np.where(is_primary[:, None], visit_boxes[visits[frame_index]], self._sample_boxes(count))
        box = np.where((is_primary & (perch < 4))[:, None], perches[stations[frame_index], perch % 4], box)
        box = np.where(
            is_static[:, None], perches[stations[frame_index], 0], box + rng.normal(0, 0.008, box.shape)
        ).round(4)
        crop_hashes = np.where(
            is_primary,
            self._sample_hashes(len(visit_boxes))[visits[frame_index]] ^ self._sample_bit_masks(count, 10),
            self._sample_hashes(count),
        )

        # One crop in eight duplicates its visit's initial crop, as for a motionless animal.
        first_box_by_visit = np.full(len(visit_boxes), -1)
        first_box_by_visit[visits[frame_index[is_primary & (index_in_visit[frame_index] == 0)]]] = np.flatnonzero(
            is_primary & (index_in_visit[frame_index] == 0)
        )
        source = first_box_by_visit[visits[frame_index]]
        is_duplicate = is_primary & (index_in_visit[frame_index] > 0) & (source >= 0) & (rng.random(count) < 0.2)
        source = np.where(is_duplicate, source, np.arange(count))
        box, crop_hashes = (
            box[source],
            np.where(is_duplicate, crop_hashes[source] ^ self._sample_bit_masks(count, 2), crop_hashes),
        )

        signatures = np.stack([self.frames["hash"].to_numpy()[frame_index], crop_hashes], axis=1)
        score = np.where(role == 2, rng.uniform(0.03, 0.2, count), rng.uniform(0.25, 0.95, count)).round(3)
        columns = {
            "frame_index": frame_index,
            "crop_id": self._sample_ids(count),
            **dict(zip(Box._fields, box.T, strict=True)),
            "category": pa.array(["animal", "animal", "animal", "person"]).take(role),
            "score": score,
            "status": pa.array(["kept", "kept", "weak", "person"]).take(role),
            "trainable": kept & (score >= 0.3),
            "untrainable_reason": pc.if_else(kept & (score < 0.3), "weak", None),
            "sharpness": pa.array(np.where(is_duplicate, 0.01, 0.05) + rng.random(count).round(4) / 25, mask=~kept),
            "signature": pc.if_else(kept, _to_fixed_binary(signatures.tobytes(), 16).cast(pa.binary()), None),
            "is_primary": is_primary,
            "image_id": np.where(is_static, stations[frame_index], source),
        }
        frames = self.frames.select(["picture_id", "visit", "species", "label_source"]).take(frame_index)
        return pa.table(columns | dict(zip(frames.column_names, frames.columns, strict=True)))

    def _sample_boxes(self, count: int) -> np.ndarray:
        return self._rng.uniform([0.05, 0.05, 0.1, 0.1], [0.65, 0.65, 0.28, 0.28], (count, 4))

    def _sample_ids(self, count: int) -> pa.Array:
        return _to_fixed_binary(self._rng.bytes(10 * count).hex().encode(), 20).cast(pa.binary()).cast(pa.string())

    def _sample_hashes(self, count: int) -> np.ndarray:
        return np.frombuffer(self._rng.bytes(8 * count), np.uint64)

    def _sample_bit_masks(self, count: int, max_bits: int) -> np.ndarray:
        """Return `count` 64-bit masks, each with at most `max_bits` set."""
        masks = np.zeros(count, np.uint64)
        for _ in range(max_bits):
            masks ^= np.uint64(1) << self._rng.integers(64, size=count, dtype=np.uint64)
        return masks


def _to_fixed_binary(data: bytes, width: int) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(width), len(data) // width, [None, pa.py_buffer(data)])


def _concatenate_text(*values: Any) -> pa.Array:
    texts = (pa.array(value).cast(pa.string()) if isinstance(value, np.ndarray) else value for value in values)
    return pc.binary_join_element_wise(*texts, "")
