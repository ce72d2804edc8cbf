"""Calibration of COCO models for trap frames. See "Detector" in docs/reference/models.md."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vsfg_pipeline.models.detection.preprocess import equalize_contrast, stretch_levels
from vsfg_pipeline.models.detection.types import CONFIDENT_SCORE, KEEP_SCORE
from vsfg_pipeline.utils.geometry import Box, Category

SMALL_BOX_SIDE = 0.12
"""A box is small when the square root of its area is below this. Most small boxes are false positives on leaves."""


@dataclass(frozen=True)
class DetectorCalibration:
    """Input sizes and score thresholds of one model family. The thresholds are raw network scores."""

    side: int
    """The long side of the network input for a full-resolution pass, in pixels."""
    coarse_side: int
    """The long side of the network input for a low-resolution pass, in pixels."""
    enhance: Callable[[np.ndarray], np.ndarray]
    min_score: float
    """Boxes with a lower score are discarded."""
    keep_score: float
    """The animal score that corresponds to MegaDetector's 0.2."""
    keep_person_score: float
    confident_score: float
    """The score that corresponds to MegaDetector's 0.8."""
    small_weight: float
    """The score multiplier for the smallest boxes. It does not apply at or above `confident_score`."""
    zoom_weight: float
    """The weight of a repeat detection in a mirrored close-up. It is 0 for DETR, which repeats its false positives."""

    def calibrate(self, score: float, category: Category) -> float:
        """Map a raw network `score` to MegaDetector's scale."""
        keep_score = self.keep_person_score if category == "person" else self.keep_score
        return round(
            float(np.interp(score, (0, keep_score, self.confident_score, 1), (0, KEEP_SCORE, CONFIDENT_SCORE, 1))), 3
        )

    def calibrate_evidence(self, evidence: float) -> float:
        """Map second-pass `evidence` to MegaDetector's scale. The result stays below `CONFIDENT_SCORE`."""
        return round(
            float(
                np.interp(evidence, (0, self.keep_score, self.keep_score + 1), (0, KEEP_SCORE, CONFIDENT_SCORE - 0.01))
            ),
            3,
        )

    def compute_size_weight(self, box: Box) -> float:
        return min(max(box.area**0.5 / SMALL_BOX_SIDE, self.small_weight), 1)


YOLO = DetectorCalibration(
    side=800,
    coarse_side=416,
    enhance=equalize_contrast,
    min_score=0.03,
    keep_score=0.25,
    keep_person_score=0.5,
    confident_score=0.65,
    small_weight=0.5,
    zoom_weight=0.4,
)
DETR = DetectorCalibration(
    side=640,
    coarse_side=320,
    enhance=stretch_levels,
    min_score=0.1,
    keep_score=0.7,
    keep_person_score=0.94,
    confident_score=0.96,
    small_weight=0.7,
    zoom_weight=0,
)
