"""Detects boxes in frames. A clear frame costs one pass, and only uncertain boxes get a second pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
from PIL.Image import Image

from vsfg_pipeline.config import weights
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.models.detection.box_filter import is_nested
from vsfg_pipeline.models.detection.calibration import DETR, YOLO
from vsfg_pipeline.models.detection.classifier import BirdClassifier
from vsfg_pipeline.models.detection.network import DetectionNetwork, load_detection_network
from vsfg_pipeline.models.detection.postprocess import (
    BoxProposal,
    apply_nms,
    decode_proposals,
    group_class_ids,
    is_coco_model,
)
from vsfg_pipeline.models.detection.preprocess import crop_context, find_scene_bounds, mask_boxes
from vsfg_pipeline.models.detection.types import CONFIDENT_SCORE, KEEP_SCORE, Detection, Detector
from vsfg_pipeline.models.runtime.backends import map_in_threads
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box, Category

SMALL_PHOTO_SIDE = 640
"""Photos up to this long side are often portraits. No photo is upscaled beyond it."""
PORTRAIT_AREA = 0.15
SMALL_PORTRAIT_AREA = 0.04
"""The area fraction above which a confident animal makes a photo, or a small photo, a portrait."""
PORTRAIT_SECONDARY_WEIGHT = 0.6
"""The score multiplier for a portrait's other, uncertain animals, which are nearly all twigs and feeders."""
MAX_SECOND_PASS_BOXES = 6
ZOOM_SIDE = 320
MAX_ZOOM_AREA = 0.25
CLASSIFIER_WEIGHT = 0.6


def create_detector(settings: DetectorSettings, runtime: RuntimeSettings) -> Detector:
    if weights.classify_weights(settings.weights) == "none":
        return FullFrameDetector()
    network = load_detection_network(settings.weights, runtime)
    if is_coco_model(network.names) and not network.square:
        return TwoPassDetector(network, settings, runtime)
    return SinglePassDetector(network, settings)


class FullFrameDetector:
    """Returns one full-frame box, for photos that are already cropped."""

    long_side = 32

    def detect(self, frames: Iterable[Image]) -> Iterator[list[Detection]]:
        return ([Detection(FULL_FRAME, "animal", 1.0)] for _ in frames)


class NetworkDetector(ABC):
    def __init__(self, network: DetectionNetwork, settings: DetectorSettings, side: int) -> None:
        self.long_side = settings.long_side or side
        self._network = network
        self._class_ids = group_class_ids(network.names, settings.classes)

    def detect(self, frames: Iterable[Image]) -> Iterator[list[Detection]]:
        return map_in_threads(lambda frame: self._detect_frame(np.asarray(frame)), frames)

    @abstractmethod
    def _detect_frame(self, pixels: np.ndarray) -> list[Detection]:
        """Return the detections in one uint8 HWC RGB frame."""

    def _resize_frame(self, pixels: np.ndarray) -> np.ndarray:
        return self._network.resize_input(pixels, min(self.long_side, max(*pixels.shape, SMALL_PHOTO_SIDE)))


class SinglePassDetector(NetworkDetector):
    """Runs purpose-trained weights, such as MegaDetector's, once at their training size."""

    def __init__(self, network: DetectionNetwork, settings: DetectorSettings) -> None:
        super().__init__(network, settings, network.side)
        is_megadetector = settings.weights in weights.MEGADETECTOR_FILES
        self._animal_threshold = weights.MEGADETECTOR_THRESHOLD if is_megadetector else KEEP_SCORE

    def _calibrate_score(self, score: float, category: Category) -> float:
        """Map the model's threshold to `KEEP_SCORE`. A person's score is never lowered, so privacy fails closed."""
        if category != "animal" or self._animal_threshold == KEEP_SCORE:
            return score
        return float(
            np.interp(score, (0, self._animal_threshold, CONFIDENT_SCORE, 1), (0, KEEP_SCORE, CONFIDENT_SCORE, 1))
        )

    def _detect_frame(self, pixels: np.ndarray) -> list[Detection]:
        proposals = decode_proposals(
            self._network.runner.run(self._resize_frame(pixels)), self._class_ids, 0.05, sum_classes=False
        )
        return [
            Detection(box, category, round(self._calibrate_score(score, category), 3))
            for box, category, score in _drop_info_bar_boxes(proposals, pixels)
        ]


class TwoPassDetector(NetworkDetector):
    """Runs COCO weights, which score many birds and stones on trap frames alike, and rescores uncertain boxes."""

    def __init__(self, network: DetectionNetwork, settings: DetectorSettings, runtime: RuntimeSettings) -> None:
        self._calibration = DETR if weights.classify_weights(settings.weights) == "hub" else YOLO
        super().__init__(network, settings, self._calibration.side)
        detects_birds = any(network.names[index].lower() == "bird" for index in self._class_ids["animal"])
        self._classifier = BirdClassifier(runtime) if settings.ask_classifier and detects_birds else None

    def _detect_frame(self, pixels: np.ndarray) -> list[Detection]:
        is_small = max(pixels.shape) <= SMALL_PHOTO_SIDE
        coarse_proposals = self._run_coarse_pass(pixels) if is_small else []
        if self._has_confident_animal(coarse_proposals, SMALL_PORTRAIT_AREA):
            return self._merge_portrait_proposals(coarse_proposals, [])

        network_input = self._calibration.enhance(self._resize_frame(pixels))
        proposals = _drop_info_bar_boxes(apply_nms(coarse_proposals + self._run_network(network_input)), pixels)
        if not is_small and any(
            proposal.category == "animal" and proposal.box.area > PORTRAIT_AREA for proposal in proposals
        ):
            # At full resolution, a frame-filling bird splits into several boxes.
            coarse_proposals = self._run_coarse_pass(pixels)
            if self._has_confident_animal(coarse_proposals, PORTRAIT_AREA):
                return self._merge_portrait_proposals(coarse_proposals, proposals)

        uncertain = [proposal for proposal in proposals if self._needs_second_pass(proposal, proposals)]
        second_pass_scores = {
            proposal: self._run_second_pass(proposal, proposals, network_input)
            for proposal in uncertain[:MAX_SECOND_PASS_BOXES]
        }
        detections = [self._to_detection(proposal, second_pass_scores.get(proposal)) for proposal in proposals]
        if is_small and not any(
            detection.category == "animal" and detection.confidence >= KEEP_SCORE for detection in detections
        ):
            detections += self._classify_as_fallback(pixels, proposals)
        return detections

    def _run_coarse_pass(self, pixels: np.ndarray) -> list[BoxProposal]:
        network_input = self._network.resize_input(pixels, self._calibration.coarse_side)
        return _drop_info_bar_boxes(self._run_network(network_input), pixels)

    def _has_confident_animal(self, proposals: list[BoxProposal], min_area: float) -> bool:
        return any(self._is_confident_animal(proposal) and proposal.box.area > min_area for proposal in proposals)

    def _merge_portrait_proposals(
        self, coarse_proposals: list[BoxProposal], fine_proposals: list[BoxProposal]
    ) -> list[Detection]:
        """Return `coarse_proposals`, plus the people, vehicles and other animals that only `fine_proposals` has."""
        animal_boxes = [proposal.box for proposal in coarse_proposals if self._is_confident_animal(proposal)]
        extra_proposals = [
            proposal
            for proposal in fine_proposals
            if proposal.category != "animal" or not any(is_nested(proposal.box, box) for box in animal_boxes)
        ]
        detections = []
        for proposal in apply_nms(coarse_proposals + extra_proposals):
            if proposal.category == "animal" and not self._is_confident_animal(proposal):
                proposal = proposal._replace(score=proposal.score * PORTRAIT_SECONDARY_WEIGHT)
            detections.append(self._to_detection(proposal))
        return detections

    def _to_detection(self, proposal: BoxProposal, second_look: float | None = None) -> Detection:
        score = self._calibration.calibrate(self._compute_weighted_score(proposal), proposal.category)
        return Detection(proposal.box, proposal.category, score, second_look)

    def _run_network(self, network_input: np.ndarray) -> list[BoxProposal]:
        return decode_proposals(
            self._network.runner.run(network_input), self._class_ids, self._calibration.min_score, sum_classes=True
        )

    def _is_confident_animal(self, proposal: BoxProposal) -> bool:
        return proposal.category == "animal" and proposal.score >= self._calibration.confident_score

    def _compute_weighted_score(self, proposal: BoxProposal) -> float:
        if proposal.score >= self._calibration.confident_score:
            return proposal.score
        return proposal.score * self._calibration.compute_size_weight(proposal.box)

    def _needs_second_pass(self, proposal: BoxProposal, proposals: list[BoxProposal]) -> bool:
        if proposal.score >= self._calibration.confident_score or proposal.category != "animal":
            return False
        other_animals = [other for other in proposals if other is not proposal and other.category == "animal"]
        nested_animals = [other for other in other_animals if is_nested(proposal.box, other.box)]
        if any(map(self._is_confident_animal, nested_animals)):
            return False  # The box is a part of the confident animal, regardless of any second pass.
        # The second pass also decides between a loose box and a tight box.
        return bool(nested_animals) or self._compute_weighted_score(proposal) < self._calibration.keep_score

    def _run_second_pass(self, proposal: BoxProposal, proposals: list[BoxProposal], network_input: np.ndarray) -> float:
        """Return the calibrated score of `proposal` after adding evidence from the classifier and a close-up."""
        evidence = self._compute_weighted_score(proposal)
        if self._classifier:
            # Mask stronger boxes, or the classifier would respond to a bird beside this box or inside a loose one.
            stronger_boxes = [
                other.box
                for other in proposals
                if other.category == "animal" and other.score > max(proposal.score, self._calibration.keep_score)
            ]
            masked_boxes = [
                box for box in stronger_boxes if box.compute_intersection(proposal.box) < proposal.box.area / 2
            ]
            probability = self._classifier.predict_bird_probability(
                crop_context(mask_boxes(network_input, masked_boxes), proposal.box, 1.15)[0]
            )
            evidence += CLASSIFIER_WEIGHT * probability
        weight = self._calibration.zoom_weight * self._calibration.compute_size_weight(proposal.box)
        if evidence < self._calibration.keep_score < evidence + weight and proposal.box.area < MAX_ZOOM_AREA:
            evidence += weight * self._score_mirrored_zoom(proposal, network_input)
        return self._calibration.calibrate_evidence(evidence)

    def _score_mirrored_zoom(self, proposal: BoxProposal, network_input: np.ndarray) -> float:
        """Return the score of the matching animal box in a mirrored close-up of `proposal`, or 0."""
        pixels, region = crop_context(network_input, proposal.box, 1.5)
        x, y, w, h = proposal.box
        mirrored = Box(1 - (x + w - region.x) / region.w, (y - region.y) / region.h, w / region.w, h / region.h)
        zoom_proposals = self._run_network(self._network.resize_input(pixels[:, ::-1], ZOOM_SIDE))
        return max(
            (
                other.score
                for other in zoom_proposals
                if other.category == "animal" and other.box.compute_iou(mirrored) > 0.4
            ),
            default=0.0,
        )

    def _classify_as_fallback(self, pixels: np.ndarray, proposals: list[BoxProposal]) -> list[Detection]:
        """Fall back on the classifier: in a tight crop or a close-up, detectors find nothing or a person."""
        if not self._classifier:
            return []
        person_boxes = [
            proposal.box
            for proposal in proposals
            if proposal.category == "person" and proposal.score >= self._calibration.keep_person_score
        ]
        for box in [*person_boxes[:1], FULL_FRAME]:
            if (probability := self._classifier.predict_bird_probability(crop_context(pixels, box, 1.15)[0])) > 0.5:
                return [Detection(box, "animal", 0.0, round(probability / 2, 3))]
        return []


def _drop_info_bar_boxes(proposals: list[BoxProposal], pixels: np.ndarray) -> list[BoxProposal]:
    """Drop the proposals that lie mostly on the camera's info bar."""
    scene_bounds = find_scene_bounds(pixels)
    return [
        proposal for proposal in proposals if proposal.box.compute_intersection(scene_bounds) > proposal.box.area / 2
    ]
