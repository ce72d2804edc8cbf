"""The content-addressed archive of detections and crops. It avoids repeated decoding and outlives the originals.

A `recipe` is the key of one detector together with one frame sampling configuration.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vsfg_pipeline.lake.database import Database
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box, Category

_SCHEMA = """
CREATE TABLE IF NOT EXISTS identity (id TEXT NOT NULL);

-- The detection result for a picture and recipe: its frames as JSON, or the decoding error.
CREATE TABLE IF NOT EXISTS detections (
    picture_id TEXT NOT NULL, recipe TEXT NOT NULL, frames TEXT, problem TEXT, PRIMARY KEY (picture_id, recipe)
);

-- The JPEG is the last column, so that reading the other columns does not load its pages.
CREATE TABLE IF NOT EXISTS crops (
    crop_id TEXT PRIMARY KEY, sharpness REAL NOT NULL, signature BLOB NOT NULL, crc INTEGER NOT NULL, jpeg BLOB NOT NULL
);

-- Detection snapshots: each batch's last result for a picture while its file was available.
CREATE TABLE IF NOT EXISTS keepsakes (
    batch TEXT NOT NULL, picture_id TEXT NOT NULL, recipe TEXT NOT NULL, frames TEXT NOT NULL,
    cut TEXT NOT NULL, crop_ids TEXT NOT NULL, PRIMARY KEY (batch, picture_id)
);

-- Files that have crashed or hung a decoder, each as a digest of its name, size and mtime.
CREATE TABLE IF NOT EXISTS crashes (file TEXT PRIMARY KEY);
"""
_IN_JSON_LIST = "IN (SELECT value FROM json_each(?))"


class StoredDetection(NamedTuple):
    box: Box
    category: Category
    score: float
    second_look: float | None
    source: str


class StoredFrame(NamedTuple):
    frame_ms: int
    width: int
    height: int
    infrared: bool
    detections: list[StoredDetection]


class StoredCrop(NamedTuple):
    crop_id: str
    sharpness: float
    signature: bytes
    jpeg: bytes


class DetectionSnapshot(NamedTuple):
    """The stored result that is used for a picture whose file is unavailable."""

    recipe: str
    frames: list[StoredFrame]
    crop_settings_digest: str
    crop_ids: list[str]
    """Every crop that was extracted from the picture with those crop settings."""


class Archive(Database):
    def __init__(self, lake: Lake) -> None:
        super().__init__(lake.layout.archive, _SCHEMA)

    def get_identity(self) -> str:
        """Return a random id that changes when the archive is recreated, which makes the crops stale."""
        if not self.fetch_all("SELECT id FROM identity"):
            self.execute_many(
                "INSERT INTO identity SELECT hex(randomblob(8)) WHERE NOT EXISTS (SELECT 1 FROM identity)", [()]
            )
        return str(self.fetch_all("SELECT id FROM identity")[0][0])

    def has_detections(self, picture_id: str, recipe: str) -> bool:
        return bool(
            self.fetch_all("SELECT 1 FROM detections WHERE picture_id = ? AND recipe = ?", (picture_id, recipe))
        )

    def load_detections(self, picture_id: str, recipe: str) -> list[StoredFrame] | str | None:
        """Return the frames, the decoding error message, or None if `recipe` has not been run on the picture."""
        query = "SELECT frames, problem FROM detections WHERE picture_id = ? AND recipe = ?"
        rows = self.fetch_all(query, (picture_id, recipe))
        return (rows[0]["problem"] or _parse_frames(rows[0]["frames"])) if rows else None

    def save_detections(self, results: Iterable[tuple[str, str, list[StoredFrame] | str]]) -> None:
        """Store (picture_id, recipe, frames or error message) tuples. An existing result is never overwritten."""
        self.execute_many(
            "INSERT OR IGNORE INTO detections VALUES (?, ?, ?, ?)",
            (
                (*key, None, result) if isinstance(result, str) else (*key, json.dumps(result), None)
                for *key, result in results
            ),
        )

    def has_always_failed(self, picture_id: str) -> bool:
        """Return whether the picture has at least one result, and all its results are errors."""
        query = "SELECT count(*) > 0 AND count(frames) = 0 FROM detections WHERE picture_id = ?"
        return bool(self.fetch_all(query, (picture_id,))[0][0])

    def record_crash(self, file_digest: str) -> bool:
        """Record that the file crashed a decoder, and return whether it had done so before."""
        with self.transaction() as connection:
            return connection.execute("INSERT OR IGNORE INTO crashes VALUES (?)", (file_digest,)).rowcount == 0

    def load_crop_signatures(self, crop_ids: Iterable[str]) -> dict[str, tuple[float, bytes]]:
        """Return (sharpness, signature) for each of `crop_ids` that is stored."""
        query = f"SELECT crop_id, sharpness, signature FROM crops WHERE crop_id {_IN_JSON_LIST}"
        return {row[0]: (row[1], row[2]) for row in self.fetch_all(query, (json.dumps(list(crop_ids)),))}

    def save_crops(self, crops: Iterable[StoredCrop]) -> None:
        self.execute_many(
            "INSERT OR IGNORE INTO crops VALUES (?, ?, ?, ?, ?)",
            ((crop.crop_id, crop.sharpness, crop.signature, zlib.crc32(crop.jpeg), crop.jpeg) for crop in crops),
        )

    def load_detection_snapshot(self, batch: str, picture_id: str) -> DetectionSnapshot | None:
        query = "SELECT recipe, frames, cut, crop_ids FROM keepsakes WHERE batch = ? AND picture_id = ?"
        for recipe, frames, settings_digest, crop_ids in self.fetch_all(query, (batch, picture_id)):
            return DetectionSnapshot(recipe, _parse_frames(frames), settings_digest, json.loads(crop_ids))
        return None

    def save_detection_snapshots(self, batch: str, snapshots: Mapping[str, DetectionSnapshot]) -> None:
        self.execute_many(
            "INSERT OR REPLACE INTO keepsakes VALUES (?, ?, ?, ?, ?, ?)",
            (
                (batch, picture_id, recipe, json.dumps(frames), settings_digest, json.dumps(crop_ids))
                for picture_id, (recipe, frames, settings_digest, crop_ids) in snapshots.items()
            ),
        )


def _parse_frames(text: str) -> list[StoredFrame]:
    frames: list[Any] = json.loads(text)
    return [
        StoredFrame(
            frame_ms, width, height, infrared, [StoredDetection(Box(*box), *fields) for box, *fields in detections]
        )
        for frame_ms, width, height, infrared, detections in frames
    ]


def iter_crop_images(lake: Lake, crop_ids: Iterable[str]) -> Iterator[bytes]:
    """Yield the JPEG of each of `crop_ids` in order. The iterator may be advanced from any thread."""
    archive = Archive(lake)
    for crop_id in crop_ids:
        rows = archive.fetch_all("SELECT crc, jpeg FROM crops WHERE crop_id = ?", (crop_id,))
        if not rows or zlib.crc32(rows[0]["jpeg"]) != rows[0]["crc"]:
            raise VsfgError(f"{archive.path} has no intact copy of crop {crop_id}. Run `vsfg verify`.")
        yield rows[0]["jpeg"]


def find_missing_crops(lake: Lake, crop_ids: Sequence[str]) -> list[str]:
    query = "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT crop_id FROM crops)"
    return [row[0] for row in Archive(lake).fetch_all(query, (json.dumps(list(crop_ids)),))]


def find_archive_corruption(lake: Lake) -> list[str]:
    """Read the entire archive and return a message for each problem."""
    archive = Archive(lake)
    try:
        problems, last_rowid = archive.check_integrity(), 0
        while rows := archive.fetch_all(
            "SELECT rowid, * FROM crops WHERE rowid > ? ORDER BY rowid LIMIT 500", (last_rowid,)
        ):
            problems += [
                f"crop {row['crop_id']} has a wrong checksum" for row in rows if zlib.crc32(row["jpeg"]) != row["crc"]
            ]
            last_rowid = rows[-1]["rowid"]
    except sqlite3.DatabaseError as error:
        problems = [str(error)]
    return [
        f"{archive.path} is damaged: {problem}. Use `vsfg restore BACKUP`; "
        "or move it away, and `vsfg run` recreates the crops from the originals that remain."
        for problem in problems
    ]
