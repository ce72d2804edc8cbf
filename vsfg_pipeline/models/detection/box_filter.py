"""Decides which boxes become crops and which crops are trainable, for detected and imported boxes alike."""

from collections.abc import Sequence
from typing import NamedTuple

from vsfg_pipeline.config.models import SubjectSettings
from vsfg_pipeline.models.detection.types import CONFIDENT_SCORE, INFO_BAR_HEIGHT, Detection
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

DUPLICATE_IOU = 0.6
NESTED_FRACTION = 0.8
EDGE_MARGIN = 0.01


class FilterResult(NamedTuple):
    status: str
    """'kept', or the reason for dropping the box: 'weak', 'overlap', 'info_bar', 'person' or 'vehicle'."""
    trainable: bool
    untrainable_reason: str | None
    """For a kept box that is not trainable: 'tiny', 'cut_off', 'hidden' or 'unclear'."""


def filter_detections(
    detections: Sequence[Detection], width: int, height: int, settings: SubjectSettings
) -> list[FilterResult]:
    """Return one result per detection, in input order. `width` and `height` are the original's size in pixels."""
    statuses: dict[int, str] = {}
    accepted: list[Detection] = []
    for index in sorted(range(len(detections)), key=lambda index: _get_sort_key(detections[index])):
        detection = detections[index]
        rejection = _get_rejection_reason(detection, accepted, settings)
        statuses[index] = rejection or ("kept" if detection.category == "animal" else detection.category)
        if not rejection:
            accepted.append(detection)

    kept = {index: detections[index] for index, status in statuses.items() if status == "kept"}
    results = []
    for index, detection in enumerate(detections):
        if index in kept:
            other_boxes = [other.box for other_index, other in kept.items() if other_index != index]
            reason = _get_untrainable_reason(detection, other_boxes, width, height, settings)
            results.append(FilterResult("kept", reason is None, reason))
        else:
            results.append(FilterResult(statuses[index], False, None))
    return results


def select_subjects(detections: Sequence[Detection], width: int, height: int, settings: SubjectSettings) -> list[Box]:
    """Return a query's kept boxes, most prominent first, or the full frame if no box is kept."""
    results = filter_detections(detections, width, height, settings)
    kept = [detection for detection, result in zip(detections, results, strict=True) if result.status == "kept"]
    return [detection.box for detection in sorted(kept, key=_compute_prominence, reverse=True)] or [FULL_FRAME]


def is_nested(box: Box, other: Box) -> bool:
    """Return whether more than `NESTED_FRACTION` of the smaller box lies inside the larger one."""
    return box.compute_intersection(other) > NESTED_FRACTION * min(box.area, other.area)


def _get_sort_key(detection: Detection) -> tuple[float, bool, float, Box]:
    """Sort by descending confidence. Ties prefer a person, then use geometry, so input order has no effect."""
    return -detection.confidence, detection.category != "person", -detection.box.area, detection.box


def _compute_prominence(detection: Detection) -> tuple[float, Box]:
    """Weight confidence by size: of two similarly confident subjects, the larger is the likelier target."""
    return detection.confidence * detection.box.area**0.25, detection.box


def _get_rejection_reason(detection: Detection, accepted: Sequence[Detection], settings: SubjectSettings) -> str | None:
    min_score = settings.min_person_score if detection.category == "person" else settings.min_score
    if detection.confidence < min_score or detection.box.area <= 0:
        return "weak"
    if detection.box.w > 0.5 and (
        detection.box.y + detection.box.h < INFO_BAR_HEIGHT or detection.box.y > 1 - INFO_BAR_HEIGHT
    ):
        return "info_bar"
    return "overlap" if any(_is_duplicate(detection, other) for other in accepted) else None


def _is_duplicate(detection: Detection, stronger: Detection) -> bool:
    """Return whether `detection` is a duplicate of `stronger`, a part of it, or a loose box around it."""
    if detection.category == "person" and (stronger.category == "vehicle" or detection.confidence >= CONFIDENT_SCORE):
        return False
    if detection.category == "animal" and stronger.category == "person":
        return False  # The animal may be held by the person, and the frame is withheld in either case.
    if detection.box.compute_iou(stronger.box) > DUPLICATE_IOU:
        return True
    # Two confident nested boxes are two subjects, such as a chick in front of its parent.
    return (
        is_nested(detection.box, stronger.box)
        and detection.category == stronger.category == "animal"
        and detection.confidence < CONFIDENT_SCORE
    )


def _get_untrainable_reason(
    detection: Detection, other_boxes: Sequence[Box], width: int, height: int, settings: SubjectSettings
) -> str | None:
    box = detection.box
    if max(box.w * width, box.h * height) < settings.min_training_side:
        return "tiny"
    for start, depth in ((box.x, box.w), (box.y, box.h)):
        if (start < EDGE_MARGIN or start + depth > 1 - EDGE_MARGIN) and depth < settings.min_edge_depth:
            return "cut_off"
    if any(box.compute_intersection(other) > settings.max_hidden * box.area for other in other_boxes):
        return "hidden"
    return "unclear" if detection.confidence < settings.min_training_score else None
