"""Reduced copies of frames, without metadata, so that a card can be reviewed after it is wiped.

They share the budget `keeping.frame_copies_gb`. The eviction order is: labelled frames, frames with a kept box, then
frames that were judged empty or have a hand-drawn box; the oldest of each group first.
"""

import io
import sqlite3
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from vsfg_pipeline.lake.database import CorruptDatabaseError, Database
from vsfg_pipeline.lake.lake import Lake

_SCHEMA = """
-- The JPEG is the last column, so that reading the other columns does not load its pages.
CREATE TABLE IF NOT EXISTS copies (
    id INTEGER PRIMARY KEY, picture_id TEXT NOT NULL, frame_ms INTEGER NOT NULL, has_subject INTEGER NOT NULL,
    crc INTEGER NOT NULL, jpeg BLOB NOT NULL, UNIQUE (picture_id, frame_ms)
);
CREATE TABLE IF NOT EXISTS backfilled_batches (batch TEXT PRIMARY KEY);
"""
_KEY = "picture_id = ? AND frame_ms = ?"


class FrameCopy(NamedTuple):
    picture_id: str
    frame_ms: int
    has_subject: bool
    """Whether the frame has a kept box, and therefore a stored crop."""
    jpeg: bytes


class FrameCopies(Database):
    recovery_hint = "Move its directory away; `vsfg run` copies the unreviewed frames whose originals remain."

    def __init__(self, lake: Lake) -> None:
        super().__init__(lake.layout.frame_copies, _SCHEMA)
        self._lake = lake
        self._budget_bytes = lake.settings.keeping.frame_copies_gb * 1e9
        self._unreviewed_eviction_count = 0

    def read_image(self, picture_id: str, frame_ms: int) -> Image.Image | None:
        """Return the upright RGB copy, or None if it is absent or corrupt."""
        query = f"SELECT crc, jpeg FROM copies WHERE {_KEY}"
        try:
            rows = self.fetch_all(query, (picture_id, frame_ms)) if self.path.exists() else []
        except CorruptDatabaseError:
            return None
        if not rows or zlib.crc32(rows[0]["jpeg"]) != rows[0]["crc"]:
            return None
        return Image.open(io.BytesIO(rows[0]["jpeg"])).convert("RGB")

    def has_copy(self, picture_id: str, frame_ms: int) -> bool:
        return self.path.exists() and bool(self.fetch_all(f"SELECT 1 FROM copies WHERE {_KEY}", (picture_id, frame_ms)))

    def save(self, copies: Sequence[FrameCopy], may_evict: bool) -> bool:
        """Store `copies`. Without `may_evict`, skip those that exceed the budget, and return False if any did."""
        if not copies or not self._budget_bytes:
            return not copies
        self._initialize()
        all_saved = True
        with self.transaction() as connection:
            for picture_id, frame_ms, has_subject, jpeg in copies:
                update = f"UPDATE copies SET has_subject = ? WHERE {_KEY}"
                if connection.execute(update, (has_subject, picture_id, frame_ms)).rowcount:
                    continue
                required_bytes = len(jpeg) + 2 * self._get_pragma("page_size")
                if may_evict or self._get_used_bytes() + required_bytes <= self._budget_bytes:
                    row = picture_id, frame_ms, has_subject, zlib.crc32(jpeg), jpeg
                    connection.execute("INSERT INTO copies VALUES (NULL, ?, ?, ?, ?, ?)", row)
                else:
                    all_saved = False
            self.enforce_budget()
        return all_saved

    def enforce_budget(self) -> None:
        if not self.path.exists() or self._get_used_bytes() <= self._budget_bytes:
            return
        with self.transaction() as connection:
            for copy_id, is_reviewed in self._list_in_eviction_order():
                if self._get_used_bytes() <= self._budget_bytes:
                    break
                connection.execute("DELETE FROM copies WHERE id = ?", (copy_id,))
                self._unreviewed_eviction_count += not is_reviewed

    def describe_evictions(self) -> list[str]:
        """Return a note for the user if this instance evicted unreviewed frames."""
        if not self._unreviewed_eviction_count:
            return []
        return [
            f"The reduced copies of {self._unreviewed_eviction_count:,} unreviewed frame(s) were deleted to stay "
            f"within keeping.frame_copies_gb={self._budget_bytes / 1e9:g}. Only their originals show them now: "
            "review cards before you wipe them, or raise that setting."
        ]

    def list_backfilled_batches(self) -> set[str]:
        rows = self.fetch_all("SELECT batch FROM backfilled_batches") if self.path.exists() else []
        return {batch for (batch,) in rows}

    def mark_backfilled(self, batch: str) -> None:
        self._initialize()
        self.execute_many("INSERT OR IGNORE INTO backfilled_batches VALUES (?)", [(batch,)])

    def _initialize(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        if not self._get_pragma("auto_vacuum"):  # The file must shrink on eviction. Only VACUUM applies the mode.
            self.fetch_all("PRAGMA auto_vacuum = FULL")
            self.fetch_all("VACUUM")

    def _get_pragma(self, name: str) -> int:
        return int(self.fetch_all(f"PRAGMA {name}")[0][0])

    def _get_used_bytes(self) -> int:
        return (self._get_pragma("page_count") - self._get_pragma("freelist_count")) * self._get_pragma("page_size")

    def _list_in_eviction_order(self) -> list[tuple[int, bool]]:
        """Return each copy's id, and whether its frame has a label."""
        rows = self.fetch_all("SELECT id, picture_id, frame_ms, has_subject FROM copies")
        picture_ids, decisions = {row["picture_id"] for row in rows}, self._lake.decisions
        labels = (record.decision for record in decisions.list_for_pictures("label", picture_ids))
        labelled = {(label.picture_id, label.frame_ms) for label in labels}
        verdicts = (record.decision for record in decisions.list_for_pictures("verdict", picture_ids))
        # The crop of a hand-drawn box may not have been extracted yet.
        drawn = {(verdict.picture_id, verdict.frame_ms or 0) for verdict in verdicts if verdict.value["keep"]}

        def is_labelled(row: sqlite3.Row) -> bool:
            return (row["picture_id"], None) in labelled or (row["picture_id"], row["frame_ms"]) in labelled

        def get_priority(row: sqlite3.Row) -> tuple[int, int]:
            if (row["picture_id"], row["frame_ms"]) in drawn:
                return 2, row["id"]
            return 0 if is_labelled(row) else 1 if row["has_subject"] else 2, row["id"]

        return [(row["id"], is_labelled(row)) for row in sorted(rows, key=get_priority)]
