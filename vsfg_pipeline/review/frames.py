"""Describe one frame for the frame editor: its boxes, their labels, and the authors of those labels."""

import json
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.stages.labels.annotations import SAME_BOX_IOU, AnnotationTarget, LabelRecord, list_label_records
from vsfg_pipeline.taxonomy.vocabulary import ATTRIBUTES
from vsfg_pipeline.utils.geometry import Box

_MAX_DROPPED_BOXES = 5
_FRAME_QUERY = "FROM frame_info ANTI JOIN hidden USING (picture_id) WHERE picture_id = ? AND frame_ms = ?"
_BOXES_QUERY = """
FROM current_boxes WHERE picture_id = ? AND frame_ms = ? AND status IN ('kept', 'weak', 'static', 'rejected')
ORDER BY status != 'kept', score DESC, crop_id
"""
_CROP_LABELS_QUERY = """
FROM (FROM labels.crops WHERE $1 NOT IN (FROM overlay_pictures) UNION ALL BY NAME FROM overlay_crop_labels)
WHERE crop_id IN (SELECT crop_id FROM published_boxes WHERE picture_id = $1)
"""
_CONFIRMED_BOXES_QUERY = """
SELECT x, y, w, h FROM queue_answers WHERE queue = 'kept' AND picture_id = ? AND frame_ms = ? AND x NOT NULL
"""


class LabelStatement(BaseModel):
    by: str
    at: str
    imported: bool
    value: dict[str, Any]


class FrameSubject(BaseModel):
    box: Box | None
    """None for the frame as a whole."""
    status: str
    """The box's crop status, or `frame`. A box that was drawn or kept since the last run has the status `kept`."""
    label: str | None = None
    attributes: dict[str, str] = {}
    count: int | None = None
    parts: dict[str, tuple[float, float]] = {}
    statements: list[LabelStatement] = []


class FrameDetails(BaseModel):
    file: str
    station: str | None
    taken_at: datetime | None
    subjects: list[FrameSubject]
    """The kept boxes, then the dropped ones, and last the frame itself."""


def get_frame_details(session: ReviewSession, picture_id: str, frame_ms: int) -> FrameDetails | None:
    """Return the frame's details, or None if the frame does not exist or its picture is withheld."""
    with session.lock_current():
        frame_rows = session.fetch_rows(_FRAME_QUERY, picture_id, frame_ms)
        box_rows = session.fetch_rows(_BOXES_QUERY, picture_id, frame_ms)
        labels_by_crop = {row["crop_id"]: row for row in session.fetch_rows(_CROP_LABELS_QUERY, picture_id)}
        confirmed_rows = session.fetch_rows(_CONFIRMED_BOXES_QUERY, picture_id, frame_ms)
    if not frame_rows:
        return None
    records = list_label_records(session.lake, picture_id)
    detections = [(Box.from_row(row), row) for row in box_rows]
    crops = [(box, row) for box, row in detections if row["status"] == "kept"]
    crop_boxes = [box for box, _ in crops]
    drawn_boxes = [box for box in map(Box.from_row, confirmed_rows) if _is_distinct(box, crop_boxes)]
    dropped = [(box, row) for box, row in detections if _is_distinct(box, crop_boxes + drawn_boxes)]

    def select_records(box: Box | None) -> list[LabelRecord]:
        target = AnnotationTarget(picture_id, box, frame_ms)
        return [record for record in records if record.applies_to(target) and (box or not record.target.box)]

    subjects = []
    for box, row in crops:
        resolved_label = labels_by_crop.get(row["crop_id"], {}) | {"species": row["label"]}
        subjects.append(_build_subject(box, "kept", select_records(box), resolved_label))
    subjects += [_build_subject(box, "kept", select_records(box)) for box in drawn_boxes]
    subjects += [
        _build_subject(box, row["status"], select_records(box), {}) for box, row in dropped[:_MAX_DROPPED_BOXES]
    ]
    subjects.append(_build_subject(None, "frame", select_records(None)))
    for subject in subjects:
        subject.count = _get_latest_count(subject, subjects)
    return FrameDetails(**frame_rows[0], subjects=subjects)


def _is_distinct(box: Box, other_boxes: list[Box]) -> bool:
    return all(box.compute_iou(other) < SAME_BOX_IOU for other in other_boxes)


def _get_latest_count(subject: FrameSubject, subjects: list[FrameSubject]) -> int | None:
    """Return the latest count for `subject`'s taxon, preferring review decisions to imports.

    A count applies to the frame, so every box of one taxon gets the same value.
    """
    kept = [other for other in subjects if other.status == "kept"]
    has_one_taxon = len({other.label for other in kept} - {None}) <= 1
    peers = [subject, *(other for other in kept if has_one_taxon or other.label == subject.label)]
    statements = [statement for peer in peers for statement in peer.statements if "count" in statement.value]
    statements.sort(key=lambda statement: (not statement.imported, statement.at))
    return statements[-1].value["count"] if statements else None


def _build_subject(
    box: Box | None, status: str, records: list[LabelRecord], resolved_label: dict[str, Any] | None = None
) -> FrameSubject:
    """Build a subject from `resolved_label` or, if that is None, from the latest value of each field in `records`."""
    label: dict[str, Any] = {}
    if resolved_label is None:
        for record in records:
            label |= record.value | {"parts": label.get("parts", {}) | record.value.get("parts", {})}
    else:
        label = resolved_label | {"parts": json.loads(resolved_label.get("parts") or "{}")}
    return FrameSubject(
        box=box,
        status=status,
        label=label.get("species"),
        attributes={name: label[name] for name in ATTRIBUTES if label.get(name)},
        parts={name: point for name, point in label.get("parts", {}).items() if point},
        statements=[
            LabelStatement(by=record.author, at=record.made_at, imported=record.imported, value=record.value)
            for record in records
        ],
    )
