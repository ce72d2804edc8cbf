"""Object detection: a detector proposes boxes, and `filter_detections` decides which of them become crops."""

from vsfg_pipeline.models.detection.box_filter import FilterResult, filter_detections, select_subjects
from vsfg_pipeline.models.detection.loader import get_detector_key, load_detector
from vsfg_pipeline.models.detection.types import Detection, Detector

__all__ = [
    "Detection",
    "Detector",
    "FilterResult",
    "filter_detections",
    "get_detector_key",
    "load_detector",
    "select_subjects",
]
