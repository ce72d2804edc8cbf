"""A snapshot of one run's tables, overlaid with every decision made since, from which the queues are read."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import INTEGER, TEXT, build_table
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.reader import label_overlay
from vsfg_pipeline.stages.curation.pair_decisions import register_pair_decisions
from vsfg_pipeline.stages.labels.annotations import SAME_BOX_IOU
from vsfg_pipeline.stages.labels.assets import (
    CROP_LABELS_TABLE,
    FRAME_LABELS_TABLE,
    REVIEW_TABLE,
    get_decisions_version,
)
from vsfg_pipeline.stages.labels.privacy import PrivacyState, read_privacy

WATCHED_ASSETS = ("batch_ledger", "visits", "duplicates", "static_objects", "labels", "species_gallery", "observations")
"""A session is outdated once one of these is published. The per-batch assets that it reads are upstream of them."""
FRAMES_PER_ITEM = 8
"""How many frames of the queue `empty` are decided together."""

_SQL = {file.stem: file.read_text(encoding="utf-8") for file in Path(__file__).with_name("sql").glob("*.sql")}
_PARTITIONED_ASSETS = ("raw_media", "embeddings", "identifications")
_EMPTY_OVERLAY = label_overlay.LabelOverlay(
    [],
    [],
    CROP_LABELS_TABLE.schema.empty_table(),
    FRAME_LABELS_TABLE.schema.empty_table(),
    REVIEW_TABLE.schema.empty_table(),
    [],
)


class ReviewSession:
    """A DuckDB connection with the tables of sql/published_tables.sql and, within `lock_current`, sql/queues.sql."""

    def __init__(self, lake: Lake) -> None:
        self.lake = lake
        self.snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(
            [*WATCHED_ASSETS, *_PARTITIONED_ASSETS], intact_only=True
        )
        self._lock = threading.RLock()
        self._decisions_version: object = None
        self.privacy = PrivacyState({}, frozenset(), False)
        """The privacy state at the latest `lock_current` call."""
        variables = {
            "doubt_above": lake.settings.review.doubt_above,
            "show_people": lake.settings.service.show_people,
            "frames_per_item": FRAMES_PER_ITEM,
            "same_box_iou": SAME_BOX_IOU,
        }
        for name, value in variables.items():
            self.snapshot.query(f"SET VARIABLE {name} = ?", [value])
        recent_batches = pa.table({"batch": pa.array(self._list_recent_batches(), TEXT)})
        self.snapshot.query(_SQL["published_tables"], recent_batches=recent_batches)

    @contextmanager
    def lock_current(self) -> Iterator[None]:
        """Lock the session, and rebuild its queues if any process has recorded a decision since they were built."""
        with self._lock:
            version, privacy = self.lake.decisions.get_review_version(), read_privacy(self.lake)
            if version != self._decisions_version or privacy is not self.privacy:
                self._decisions_version, self.privacy = None, privacy  # None forces a retry if the rebuild fails.
                self._rebuild_queues()
                self._decisions_version = version
            yield

    def fetch_rows(self, query: str, *values: object, **tables: pa.Table) -> list[dict[str, Any]]:
        """Run `query` with the parameters `values`, after registering each of `tables` under its keyword."""
        with self._lock:
            rows: list[dict[str, Any]] = self.snapshot.query(query, values, **tables).to_pylist()
        return rows

    def _list_recent_batches(self) -> Sequence[str | None]:
        """Return the batches ingested within `review.recent_hours` of the newest one."""
        manifests = self.snapshot.list_manifests("raw_media")
        newest = max((manifest.finished for manifest in manifests), default=0)
        cutoff = newest - 3600 * self.lake.settings.review.recent_hours
        return [manifest.batch for manifest in manifests if manifest.finished >= cutoff]

    def _rebuild_queues(self) -> None:
        manifests = self.snapshot.list_manifests("labels")
        overlay = label_overlay.get_label_overlay(self.lake, get_decisions_version(manifests[0])) if manifests else None
        overlay = overlay or _EMPTY_OVERLAY
        register_pair_decisions(self.lake, self.snapshot, "published_boxes")
        flagged_frames = {
            (picture_id, evidence.frame_ms)
            for picture_id in self.privacy.list_unreviewed()
            for evidence in self.privacy.withheld[picture_id]
        }
        self.snapshot.query(
            _SQL["queues"],
            withheld_pictures=self.privacy.to_table(),
            flagged_frames=build_table(flagged_frames, pa.schema({"picture_id": TEXT, "frame_ms": INTEGER})),
            rejected_crops=pa.table({"crop_id": pa.array(overlay.rejected, TEXT)}),
            overlay_pictures=pa.table({"picture_id": pa.array(overlay.pictures, TEXT)}),
            overlay_crop_labels=overlay.crops,
            overlay_frame_labels=overlay.frames,
            overlay_review_rows=overlay.review,
            queue_answers=self.lake.decisions.read_queue_answers(),
        )
