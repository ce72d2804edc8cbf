"""Reads the ground truth of the real data sets: each frame's content, and the boxes of its animals."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from testkit.cub import read_cub
from vsfg_pipeline.utils.geometry import Box

EXTRA_BOXES_PATH = Path(__file__).with_name("trap_card_boxes.csv")
"""Model-labelled boxes for the sources that `trap-cards/boxes.csv` does not cover: gamecam, kgalagadi, orinoquia."""


class LabelledFrame(NamedTuple):
    path: Path
    camera: str = ""
    content: str = ""
    """`animal`, `person` or `empty`."""
    species: str = ""
    animal_count: int = 0
    animal_boxes: tuple[Box, ...] = ()


def read_labelled_frames(dataset_directory: Path, content: str | None = None) -> list[LabelledFrame]:
    """Return the rows of `frames.csv` with `certain=yes`, joined with `boxes.csv` and filtered by `content`.

    `dataset_directory` is `nest-cameras` or `trap-cards`.
    """

    def read_rows(path: Path) -> list[dict[str, str]]:
        with path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    boxes_by_path = defaultdict(list)
    for row in read_rows(dataset_directory / "boxes.csv") + read_rows(EXTRA_BOXES_PATH):
        if row["category"] == "animal":
            boxes_by_path[row["path"]].append(Box(*(float(row[field]) for field in Box._fields)))
    return [
        LabelledFrame(
            path=dataset_directory / row["path"],
            camera="/".join(row["path"].split("/")[:-1][:2]),
            content=row["content"],
            species=row["species"],
            animal_count=int(row["count"] or 0),
            animal_boxes=tuple(boxes_by_path[row["path"]]),
        )
        for row in read_rows(dataset_directory / "frames.csv")
        if row["certain"] == "yes" and content in (None, row["content"])
    ]


def read_owl_frames(data_directory: Path) -> list[LabelledFrame]:
    return read_labelled_frames(data_directory / "nest-cameras", "animal")


def read_empty_frames(data_directory: Path) -> list[LabelledFrame]:
    return read_labelled_frames(data_directory / "trap-cards", "empty")


def read_portraits(data_directory: Path) -> list[LabelledFrame]:
    """Return the photos of `cub-30`, each with its one bird."""
    photos = read_cub(data_directory / "cub-30")
    return [LabelledFrame(photo.path, "", "animal", photo.species, 1, (photo.box,)) for photo in photos]


def sample_frames(frames: Sequence[LabelledFrame], count: int) -> list[LabelledFrame]:
    """Return `count` of `frames`, sampled with a fixed seed."""
    return Random(0).sample(frames, count)
