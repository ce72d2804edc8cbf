"""Converts raw network output to one box per object: groups classes into categories, then applies NMS."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vsfg_pipeline.utils.errors import VsfgError, format_suggestion
from vsfg_pipeline.utils.geometry import Box, Category

MAX_NMS_CANDIDATES = 1000
MAX_BOXES = 100
"""The limit per category and frame."""
NMS_IOU = 0.5
COCO_ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
PEOPLE = {"person", "human"}
VEHICLES = {"vehicle", "car", "truck", "bus", "motorcycle", "bicycle"}


class BoxProposal(NamedTuple):
    box: Box
    category: Category
    score: float
    """The raw network score."""


def decode_proposals(
    output: np.ndarray, class_ids_by_category: dict[Category, list[int]], min_score: float, sum_classes: bool
) -> list[BoxProposal]:
    """Return the boxes in `output` that score at least `min_score` and survive NMS.

    With `sum_classes`, a category's score is the sum of its class scores instead of their maximum: an owl that scores a
    third each as cat, dog and bear is a confident animal.
    """
    proposals: list[BoxProposal] = []
    for category, class_ids in class_ids_by_category.items():
        class_scores = output[4:][class_ids]
        scores = class_scores.sum(0).clip(max=1) if sum_classes else class_scores.max(0, initial=0)
        indices = np.flatnonzero(scores >= min_score)
        indices = indices[np.argsort(-scores[indices], kind="stable")[:MAX_NMS_CANDIDATES]]
        centers, sizes = output[:2, indices].T, output[2:4, indices].T
        corners = np.hstack([centers - sizes / 2, centers + sizes / 2]).tolist()
        proposals += apply_nms(
            BoxProposal(Box.from_corners(*edges), category, score)
            for edges, score in zip(corners, scores[indices].tolist(), strict=True)
        )
    return proposals


def apply_nms(proposals: Iterable[BoxProposal]) -> list[BoxProposal]:
    """Apply non-maximum suppression within each category, in descending order of score."""
    kept_by_category: dict[Category, list[BoxProposal]] = {}
    for proposal in sorted(proposals, key=lambda proposal: -proposal.score):
        kept = kept_by_category.setdefault(proposal.category, [])
        if (
            len(kept) < MAX_BOXES
            and proposal.box.area
            and all(proposal.box.compute_iou(other.box) < NMS_IOU for other in kept)
        ):
            kept.append(proposal)
    return [proposal for kept in kept_by_category.values() for proposal in kept]


def is_coco_model(names: Sequence[str]) -> bool:
    """Return whether the class `names` are those of a general-purpose model, not a trap or custom-species model."""
    return {*COCO_ANIMALS, "person", "chair"} <= {name.lower() for name in names}


def group_class_ids(names: Sequence[str], subject_names: Sequence[str]) -> dict[Category, list[int]]:
    """Return the class ids of each category. `subject_names` overrides the default animal classes.

    The default includes all COCO animals, because COCO models classify many birds as cat, sheep or bear.
    """
    class_names = [name.lower() for name in names]
    for name in subject_names:
        if name.lower() not in class_names:
            raise VsfgError(
                f"detector.classes has '{name}', which is not a class of the detector. "
                f"{format_suggestion(name, set(class_names))}"
            )
    subjects = {name.lower() for name in subject_names} or (
        COCO_ANIMALS if is_coco_model(names) else set(class_names) - PEOPLE - VEHICLES
    )
    groups: dict[Category, set[str]] = {"animal": subjects, "person": PEOPLE - subjects, "vehicle": VEHICLES - subjects}
    return {
        category: [class_id for class_id, name in enumerate(class_names) if name in group]
        for category, group in groups.items()
    }
