"""Detects and crops a query photo's subject with the same code as ingestion, and locates its body parts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from vsfg_pipeline.config.ingest import CropSettings
from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.models.detection import load_detector, select_subjects
from vsfg_pipeline.models.model import EmbeddingModel
from vsfg_pipeline.search.answers import PartPoint
from vsfg_pipeline.stages.ingest.decoding.crop_image import crop_photo
from vsfg_pipeline.stages.ingest.decoding.photos import read_photo
from vsfg_pipeline.taxonomy.vocabulary import parse_part_name
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.geometry import Box

Photo = Path | bytes


class QuerySubject(NamedTuple):
    boxes: list[Box]
    """Every subject in the photo, best first, or the full frame if none is detected."""
    crop: bytes
    """The crop of `boxes[0]`, encoded as the lake would store it."""


def extract_subjects(
    photos: Sequence[Photo], settings: Settings, crops: CropSettings, drawn_boxes: Sequence[Box | None] = ()
) -> list[QuerySubject | UnreadableFileError]:
    """Return one result per photo, in order. A photo with a box in `drawn_boxes` skips the detector."""
    detector = load_detector(settings.detector, settings.runtime)
    results: dict[int, QuerySubject | UnreadableFileError] = {}
    sizes: list[tuple[int, int, int]] = []

    def crop_subject(index: int, boxes: list[Box]) -> None:
        try:
            results[index] = QuerySubject(boxes, crop_photo(photos[index], boxes[:1], crops, settings.limits)[0])
        except UnreadableFileError as error:
            results[index] = error

    def iter_frames() -> Iterator[Image]:
        for index, photo in enumerate(photos):
            if drawn_boxes and (box := drawn_boxes[index]):
                crop_subject(index, [box])
                continue
            try:
                decoded = read_photo(photo, detector.long_side, settings.limits)
            except UnreadableFileError as error:
                results[index] = error
            else:
                sizes.append((index, decoded.width, decoded.height))
                yield decoded.image

    for frame_index, detections in enumerate(detector.detect(iter_frames())):
        index, width, height = sizes[frame_index]
        crop_subject(index, select_subjects(detections, width, height, settings.subjects))
    return [results[index] for index in range(len(photos))]


def to_crop_points(parts_json: str | None, region: Box) -> dict[str, PartPoint]:
    """Convert a label's `parts` from picture coordinates to those of the crop `region`, omitting points outside it."""
    points: dict[str, PartPoint] = {}
    for name, (x, y) in json.loads(parts_json or "{}").items():
        x, y = round((x - region.x) / region.w, 4), round((y - region.y) / region.h, 4)
        if 0 <= x <= 1 and 0 <= y <= 1:
            points[name] = PartPoint(x=x, y=y, marked=True)
    return points


def to_picture_points(points: dict[str, PartPoint], region: Box) -> dict[str, PartPoint]:
    return {
        part: PartPoint(
            x=round(region.x + point.x * region.w, 4), y=round(region.y + point.y * region.h, 4), marked=point.marked
        )
        for part, point in points.items()
    }


def locate_part_points(
    model: EmbeddingModel, crop: bytes, marked: dict[str, PartPoint], part_names: list[str]
) -> dict[str, PartPoint]:
    """Return the `marked` points of `part_names`, plus the model's predictions for the unmarked parts."""
    # Sorted so that a point with the part's exact name overrides its left or right variant.
    names = sorted(marked, key=lambda name: name in part_names)
    points = {part: marked[name] for name in names if (part := parse_part_name(name, part_names)[0]) in part_names}
    if not set(model.card.parts) <= set(points):
        points = {part: PartPoint(x=x, y=y, marked=False) for part, (x, y) in model.locate_parts(crop).items()} | points
    return points
