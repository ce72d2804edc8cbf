"""Writes the demo's input: a synthetic card, its boxes in MegaDetector's format, and a label sheet."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import STATIONS, DrawnPhoto, draw_photo, draw_station

UNLABELLED_DAYS = 2  # Photos of the last days stay unlabelled, so that the demo has crops to identify.


class DemoFiles(NamedTuple):
    card: Path
    boxes: Path
    labels: Path
    query: DrawnPhoto


def write_demo_files(directory: Path) -> DemoFiles:
    """Write the demo into `directory`. The output is deterministic."""
    query = draw_photo(
        directory / "visitor.jpg", next(iter(SPECIES)), "visitor", size=(480, 360), close_up=False, station=STATIONS[0]
    )
    demo = DemoFiles(directory / "card", directory / "boxes.json", directory / "labels.csv", query)
    photos = [photo for photo in draw_station(demo.card, visits=12, burst=2, unreadable=True) if photo.readable]
    _write_boxes(demo.boxes, photos, directory)
    _write_labels(demo.labels, photos, directory)
    return demo


def _write_boxes(path: Path, photos: Sequence[DrawnPhoto], directory: Path) -> None:
    images = [
        {
            "file": photo.path.relative_to(directory).as_posix(),
            "detections": [{"category": "1", "conf": 1.0, "bbox": bird.box} for bird in photo.birds],
        }
        for photo in photos
    ]
    content = {"info": {"format_version": "1.6"}, "detection_categories": {"1": "animal"}, "images": images}
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _write_labels(path: Path, photos: Sequence[DrawnPhoto], directory: Path) -> None:
    days = sorted({photo.taken_at.date() for photo in photos if photo.taken_at and photo.birds})
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "species", "sex"])
        for photo in photos:
            if len(photo.birds) == 1 and photo.taken_at and photo.taken_at.date() in days[:-UNLABELLED_DAYS]:
                writer.writerow(
                    [photo.path.relative_to(directory).as_posix(), photo.birds[0].species, photo.birds[0].sex]
                )
