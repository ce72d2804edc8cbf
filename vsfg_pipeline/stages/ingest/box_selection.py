"""Selects the boxes of a picture that become crops: the box filter's result, overridden by keep and reject verdicts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vsfg_pipeline.config.models import SubjectSettings
from vsfg_pipeline.lake.archive import StoredDetection, StoredFrame
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.models.detection import Detection, FilterResult, filter_detections
from vsfg_pipeline.stages.ingest.detections import parse_imported_detection
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

SAME_SUBJECT_IOU = 0.5
"""The minimum IoU at which a verdict applies to a detection, so that it survives a change of detector."""
_IDENTICAL_BOX_IOU = 0.99


class SelectedBox(NamedTuple):
    frame_ms: int
    detection: StoredDetection
    filter_result: FilterResult
    vouched: bool
    """A verdict keeps the box."""


def select_boxes(
    frames: Sequence[StoredFrame], verdicts: Sequence[Decision], settings: SubjectSettings
) -> list[SelectedBox]:
    """Return the status of every detected or drawn box. Each of `verdicts` overrides those before it."""
    frames_by_time = {frame.frame_ms: frame for frame in frames}
    for verdict in verdicts if frames else ():
        # The box may have been drawn on a frame that was sampled with another `video.every_seconds`.
        if verdict.box and (frame_ms := verdict.frame_ms or 0) not in frames_by_time:
            frames_by_time[frame_ms] = frames[0]._replace(frame_ms=frame_ms, detections=[])
    return [box for frame in frames_by_time.values() for box in _select_frame_boxes(frame, verdicts, settings)]


def apply_verdicts(
    frame_ms: int, detections: Sequence[StoredDetection], passes_filter: Sequence[bool], verdicts: Iterable[Decision]
) -> tuple[list[StoredDetection], dict[int, str]]:
    """Apply a picture's `verdicts`, in order, to the `detections` of its frame `frame_ms`.

    Return `detections` followed by the boxes that verdicts add, and `kept` or `rejected` for each index that a verdict
    decides. A rejection applies to the identical box, else to the nearest one and to other kept ones that overlap it.
    A rejection without a box applies to every kept box.
    """
    detections = list(detections)
    overrides: dict[int, str] = {}

    def is_kept(index: int) -> bool:
        return overrides[index] == "kept" if index in overrides else passes_filter[index]

    for verdict in verdicts:
        if not _applies_to_frame(verdict, frame_ms):
            continue
        kept = list(filter(is_kept, range(len(detections))))
        if not verdict.value["keep"]:
            matches = _find_matches(detections, verdict.box) if verdict.box else kept
            exact = [
                index
                for index in matches
                if verdict.box and verdict.box.compute_iou(detections[index].box) > _IDENTICAL_BOX_IOU
            ]
            undecided = [index for index in matches if index in kept and index not in overrides]
            overrides |= dict.fromkeys(exact or matches[:1] + undecided, "rejected")
        elif verdict.box or not kept:
            drawn = parse_imported_detection(verdict, verdict.box or FULL_FRAME)
            matches = _find_matches(detections, drawn.box)
            exact = [index for index in matches if detections[index].box == drawn.box]
            if not matches:
                matches = [len(detections)]
                detections.append(drawn)
            overrides[(exact or [index for index in matches if index in kept] or matches)[0]] = "kept"
    return detections, overrides


def _applies_to_frame(verdict: Decision, frame_ms: int) -> bool:
    return (verdict.frame_ms is None and not verdict.box) or (verdict.frame_ms or 0) == frame_ms


def _find_matches(detections: Sequence[StoredDetection], box: Box) -> list[int]:
    """Return the indices that match `box`, by descending IoU. A person or vehicle matches only an identical `box`."""
    overlaps = [
        (box.compute_iou(detection.box), index)
        for index, detection in enumerate(detections)
        if detection.category == "animal" or detection.box == box
    ]
    return [index for iou, index in sorted(overlaps, reverse=True) if iou >= SAME_SUBJECT_IOU]


def _select_frame_boxes(
    frame: StoredFrame, verdicts: Sequence[Decision], settings: SubjectSettings
) -> list[SelectedBox]:
    results = filter_detections(list(map(_to_detection, frame.detections)), frame.width, frame.height, settings)
    passes_filter = [result.status == "kept" for result in results]
    detections, overrides = apply_verdicts(frame.frame_ms, frame.detections, passes_filter, verdicts)
    results += [_filter_vouched_box(drawn, frame, settings) for drawn in detections[len(results) :]]

    selected = []
    for index, (detection, result) in enumerate(zip(detections, results, strict=True)):
        if (status := overrides.get(index)) == "kept" and result.status != "kept":
            result = _filter_vouched_box(detection._replace(category="animal"), frame, settings)
        if status and status != result.status:
            result = FilterResult(status, False, result.status if status == "kept" else None)
        selected.append(SelectedBox(frame.frame_ms, detection, result, vouched=status == "kept"))
    return _deduplicate_boxes(selected)


def _to_detection(stored: StoredDetection) -> Detection:
    return Detection(stored.box, stored.category, stored.score, stored.second_look)


def _filter_vouched_box(detection: StoredDetection, frame: StoredFrame, settings: SubjectSettings) -> FilterResult:
    """Filter `detection` alone and with score 1, so that only its size and position decide whether it is trainable."""
    certain = _to_detection(detection._replace(score=1.0, second_look=None))
    return filter_detections([certain], frame.width, frame.height, settings)[0]


def _deduplicate_boxes(boxes: list[SelectedBox]) -> list[SelectedBox]:
    """Keep one of identical boxes, which would share a crop id: a vouched one, else a person, else a kept one."""

    def get_priority(box: SelectedBox) -> tuple[bool, ...]:
        return box.vouched, box.filter_result.status == "person", box.filter_result.status == "kept"

    return list({box.detection.box: box for box in sorted(boxes, key=get_priority)}.values())
