"""Applies the review decisions made since the `labels` asset was built, for readers that cannot wait for a run.

It runs the assets' own code on the affected pictures, so the result equals that of the next run. It writes nothing.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from vsfg_pipeline.lake.archive import StoredDetection
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.ingest.box_selection import SAME_SUBJECT_IOU, apply_verdicts
from vsfg_pipeline.stages.labels.assets import CROP_LABELS_TABLE, FRAME_LABELS_TABLE, REVIEW_TABLE, labels
from vsfg_pipeline.stages.labels.resolution import (
    iter_linked_pictures,
    read_directory_labels,
    register_statements,
    resolve_labels,
)
from vsfg_pipeline.taxonomy.names import RawTaxonName
from vsfg_pipeline.utils.geometry import Box

_ASSETS = (*labels.upstream, labels.name)
_OUTPUT_SCHEMAS = {
    "crop_labels": CROP_LABELS_TABLE.schema,
    "frame_labels": FRAME_LABELS_TABLE.schema,
    "review_items": REVIEW_TABLE.schema,
}

# One row per crop that a verdict overlaps. `is_applied` is true if the ledger agrees with every verdict on the crop's
# picture. Only the other pictures need `apply_verdicts`.
_CREATE_REVIEWED_CROPS = f"""
CREATE TEMP TABLE reviewed_crops AS
SELECT DISTINCT crop_id, picture_id, status,
       bool_and((keep = 0) = (status = 'rejected')) OVER (PARTITION BY picture_id) AS is_applied
FROM review_verdicts v
JOIN (SELECT crop_id, picture_id, frame_ms, x, y, w, h, status FROM batch_ledger.crops) c USING (picture_id)
WHERE coalesce(v.frame_ms, c.frame_ms) = c.frame_ms AND (v.x IS NULL OR iou(v, c) >= {SAME_SUBJECT_IOU})
"""
_PENDING_CROPS_QUERY = """
SELECT crop_id, picture_id, frame_ms, x, y, w, h, category, score, second_look, source, status FROM batch_ledger.crops
WHERE picture_id IN (SELECT picture_id FROM reviewed_crops WHERE NOT is_applied) ORDER BY crop_id
"""
_RESTRICT_TO_SCOPE = """
CREATE TEMP TABLE scoped_crops AS
SELECT * REPLACE (CASE WHEN crop_id IN (FROM newly_rejected_crops) THEN 'rejected' ELSE status END AS status)
FROM batch_ledger.crops SEMI JOIN scope USING (picture_id);
CREATE TEMP TABLE scoped_files AS FROM batch_ledger.files SEMI JOIN scope USING (picture_id);
CREATE TEMP TABLE scoped_visit_files AS FROM visits.files SEMI JOIN scope USING (picture_id);
CREATE OR REPLACE VIEW batch_ledger.crops AS FROM scoped_crops;
CREATE OR REPLACE VIEW batch_ledger.files AS FROM scoped_files;
DELETE FROM directory_labelled_files WHERE picture_id NOT IN (FROM scope);
CREATE OR REPLACE VIEW visits.files AS FROM scoped_visit_files;
"""
_NAME_USES_QUERY = """
SELECT taxon, coalesce(scientific_name, ''), count(*) FROM labels.frames WHERE taxon NOT NULL GROUP BY ALL
"""


class LabelOverlay(NamedTuple):
    """The rows that replace the published rows of `pictures` in `labels.crops`, `labels.frames` and `labels.review`."""

    pictures: list[str]
    crop_ids: list[str]
    """Every crop of `pictures`. A crop that is absent from `crops` now has no label."""
    crops: pa.Table
    frames: pa.Table
    review: pa.Table
    rejected: list[str]
    """The id of every crop that a review verdict rejects, whether or not a run has applied the verdict."""


class _RejectedCrop(NamedTuple):
    crop_id: str
    picture_id: str
    ledger_status: str


def get_label_overlay(lake: Lake, since: str) -> LabelOverlay | None:
    """Return the overlay for the labels whose `get_decisions_version` is `since`, or None if it would be empty."""
    resolver = StalenessResolver(lake, scan_seconds=0)
    asset_versions = tuple(manifest.version for asset in _ASSETS for manifest in resolver.list_manifests(asset))
    return _compute_overlay(lake, since, lake.decisions.get_review_version(), asset_versions)


@lru_cache(maxsize=2)
def _compute_overlay(lake: Lake, since: str, *_versions: object) -> LabelOverlay | None:
    """Compute the overlay. It is cached by `_versions`, because search and review both need it after each decision."""
    picture_ids = lake.decisions.find_relabelled_pictures(since)
    verdicts = lake.decisions.read_review_verdicts()
    if not picture_ids and all(verdicts["keep"].to_pylist()):
        return None
    snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(_ASSETS, intact_only=True)
    snapshot.query(_CREATE_REVIEWED_CROPS, review_verdicts=verdicts)
    pending = _find_pending_rejections(lake, snapshot)
    rejected_ids = _fetch_column(
        snapshot, "SELECT crop_id FROM reviewed_crops WHERE is_applied AND status = 'rejected'"
    )
    rejected_ids += [crop.crop_id for crop in pending]
    picture_ids.update(crop.picture_id for crop in pending if crop.ledger_status == "kept")
    if not picture_ids:
        crops, frames, review = (schema.empty_table() for schema in _OUTPUT_SCHEMAS.values())
        return LabelOverlay([], [], crops, frames, review, rejected_ids)

    scope = sorted(picture_ids.union(*iter_linked_pictures(lake, snapshot, picture_ids)))
    directory_labels = read_directory_labels(snapshot)  # Needs all directories of a batch, so it is not restricted.
    snapshot.query(
        _RESTRICT_TO_SCOPE,
        scope=build_text_table(zip(scope), "picture_id"),
        newly_rejected_crops=build_text_table(((crop.crop_id,) for crop in pending), "crop_id"),
    )
    name_counts = snapshot.connection.execute(_NAME_USES_QUERY).fetchall()
    name_uses = Counter({RawTaxonName(*name): count for *name, count in name_counts})
    register_statements(lake, snapshot, directory_labels, lake.decisions.read_labels(scope), name_uses)
    resolve_labels(snapshot)
    crops, frames, review = (
        snapshot.query(f"FROM {name}").select(schema.names).cast(schema) for name, schema in _OUTPUT_SCHEMAS.items()
    )
    crop_ids = _fetch_column(snapshot, "SELECT crop_id FROM scoped_crops")
    return LabelOverlay(scope, crop_ids, crops, frames, review, rejected_ids)


def _find_pending_rejections(lake: Lake, snapshot: Snapshot) -> list[_RejectedCrop]:
    """Return the crops that review verdicts reject, in the pictures whose ledger rows may predate a verdict."""
    if not _fetch_column(snapshot, "SELECT crop_id FROM reviewed_crops WHERE NOT is_applied LIMIT 1"):
        return []
    rows_by_frame = defaultdict(list)
    for row in snapshot.query(_PENDING_CROPS_QUERY).to_pylist():
        rows_by_frame[row["picture_id"], row["frame_ms"]].append(row)
    verdicts_by_picture = defaultdict(list)
    for record in lake.decisions.list_for_pictures("verdict", {picture_id for picture_id, _ in rows_by_frame}):
        if record.decision.source == REVIEW_SOURCE:
            verdicts_by_picture[record.decision.picture_id].append(record.decision)

    rejected = []
    for (picture_id, frame_ms), rows in rows_by_frame.items():
        detections = [
            StoredDetection(Box.from_row(row), row["category"], row["score"], row["second_look"], row["source"])
            for row in rows
        ]
        passes_filter = [row["status"] in ("kept", "rejected", "no_original") for row in rows]
        _, overrides = apply_verdicts(frame_ms, detections, passes_filter, verdicts_by_picture[picture_id])
        rejected += [
            _RejectedCrop(row["crop_id"], picture_id, row["status"])
            for index, row in enumerate(rows)
            if overrides.get(index) == "rejected"
        ]
    return rejected


def _fetch_column(snapshot: Snapshot, query: str) -> list[str]:
    return [value for (value,) in snapshot.connection.execute(query).fetchall()]
