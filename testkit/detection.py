"""Runs a detector on labelled frames, and compares its boxes with the ground truth."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageOps

from testkit.labelled_frames import LabelledFrame
from vsfg_pipeline.config.ingest import LimitSettings
from vsfg_pipeline.config.models import SubjectSettings
from vsfg_pipeline.models.detection import Detection, Detector, FilterResult, filter_detections, select_subjects
from vsfg_pipeline.stages.ingest.decoding.photos import read_photo
from vsfg_pipeline.utils.geometry import Box

MIN_MATCH_IOU = 0.4
DEFAULT_SETTINGS = SubjectSettings()

FrameTransform = Callable[[Image.Image, Sequence[Box]], tuple[Image.Image, Sequence[Box]]]


def is_match(box: Box, expected_boxes: Iterable[Box]) -> bool:
    return any(box.compute_iou(expected) >= MIN_MATCH_IOU for expected in expected_boxes)


class DetectedFrame(NamedTuple):
    truth: LabelledFrame
    detections: Sequence[Detection]
    size: tuple[int, int]
    """The original's width and height in pixels."""

    def apply_filter(self, settings: SubjectSettings = DEFAULT_SETTINGS) -> list[FilterResult]:
        return filter_detections(self.detections, *self.size, settings)

    def get_kept_boxes(self, settings: SubjectSettings = DEFAULT_SETTINGS) -> list[Box]:
        pairs = zip(self.detections, self.apply_filter(settings), strict=True)
        return [detection.box for detection, result in pairs if result.status == "kept"]

    def has_matching_crop(self, settings: SubjectSettings = DEFAULT_SETTINGS) -> bool:
        """Return whether any kept box matches any ground-truth box."""
        return any(is_match(box, self.truth.animal_boxes) for box in self.get_kept_boxes(settings))

    def has_matching_subject(self) -> bool:
        """Return whether the box that search would use matches a ground-truth box."""
        return is_match(select_subjects(self.detections, *self.size, DEFAULT_SETTINGS)[0], self.truth.animal_boxes)

    def has_trainable_crop(self) -> bool:
        return any(result.trainable for result in self.apply_filter())

    def has_person(self) -> bool:
        return any(result.status == "person" for result in self.apply_filter())


def detect_frames(
    detector: Detector, frames: Iterable[LabelledFrame], transform: FrameTransform | None = None
) -> list[DetectedFrame]:
    """Decode `frames` lazily, apply `transform` to each image and its ground truth, and run `detector`."""
    decoded = []

    def decode_frame(frame: LabelledFrame) -> Image.Image:
        photo = read_photo(frame.path, detector.long_side, LimitSettings())
        image, boxes = transform(photo.image, frame.animal_boxes) if transform else (photo.image, frame.animal_boxes)
        decoded.append((frame._replace(animal_boxes=tuple(boxes)), (photo.width, photo.height)))
        return image

    results = list(detector.detect(map(decode_frame, frames)))
    return [DetectedFrame(frame, result, size) for (frame, size), result in zip(decoded, results, strict=True)]


def mirror_frame(image: Image.Image, boxes: Sequence[Box]) -> tuple[Image.Image, Sequence[Box]]:
    return ImageOps.mirror(image), [box._replace(x=1 - box.x - box.w) for box in boxes]


def upscale_frame(image: Image.Image, boxes: Sequence[Box]) -> tuple[Image.Image, Sequence[Box]]:
    """Double the resolution, to approximate a photo that has not been downscaled."""
    return image.resize((2 * image.width, 2 * image.height)), boxes


def shrink_scene(image: Image.Image, boxes: Sequence[Box]) -> tuple[Image.Image, Sequence[Box]]:
    """Center the image at a third of its size on a gray canvas, to approximate smaller animals."""
    canvas = Image.new("RGB", image.size, "gray")
    canvas.paste(image.reduce(3), (image.width // 3, image.height // 3))
    return canvas, [Box((box.x + 1) / 3, (box.y + 1) / 3, box.w / 3, box.h / 3) for box in boxes]
