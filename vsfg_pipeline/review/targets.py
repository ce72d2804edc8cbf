"""Resolve a crop id or a path from the command line to an annotation target."""

import os
from pathlib import Path
from typing import NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.labels.annotations import AnnotationTarget
from vsfg_pipeline.stages.labels.path_matching import PathMismatch, match_paths
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box

_BOXES_QUERY = """
SELECT crop_id, picture_id, frame_ms, x, y, w, h, status FROM marked_crops
WHERE (crop_id = $1 OR picture_id = $1) AND category = 'animal' ORDER BY status = 'rejected', score DESC, crop_id
"""


class ResolvedTarget(NamedTuple):
    target: AnnotationTarget
    """The `box` argument, else the crop's box, else the whole picture."""
    kept: list[AnnotationTarget]
    """The kept crops that `target` covers."""
    missed: AnnotationTarget | None
    """`target` if it is a new or dropped box. None for a whole picture, since the user has confirmed no box in it."""


def resolve_target(lake: Lake, crop_or_path: str, box: Box | None, batch: str | None) -> ResolvedTarget:
    """Resolve `crop_or_path`, looking for a path only in `batch` if given. Raise VsfgError if nothing matches."""
    snapshot = StalenessResolver(lake).create_snapshot(["batch_ledger", "duplicates", "static_objects"])

    def list_boxes(crop_or_picture_id: str) -> list[tuple[AnnotationTarget, str]]:
        rows = snapshot.query(_BOXES_QUERY, [crop_or_picture_id]).to_pylist()
        return [
            (AnnotationTarget(row["picture_id"], Box.from_row(row), row["frame_ms"]), row["status"]) for row in rows
        ]

    if boxes := list_boxes(crop_or_path):
        crop, status = boxes[0]
        if box:
            return ResolvedTarget(crop._replace(box=box), [], crop._replace(box=box))
        return ResolvedTarget(crop, [crop], None) if status == "kept" else ResolvedTarget(crop, [], crop)

    if not batch and os.path.isfile(crop_or_path):  # Avoids scanning the directory of every batch.
        path = Path(crop_or_path).resolve()
        batch = next((entry.name for entry in lake.batches.list_all() if path.is_relative_to(entry.directory)), None)
    match = match_paths(lake, [crop_or_path], batch=batch)[crop_or_path]
    if isinstance(match, PathMismatch):
        raise VsfgError(f"{match.detail} No crop has that id either.")
    picture, is_clip = AnnotationTarget(match.picture_id, box), match.facts["kind"] == "clip"
    if box and is_clip:
        raise VsfgError(f"{match.path} is a clip. To put a box on one of its frames, give the id of a crop in it.")
    if box:
        return ResolvedTarget(picture, [], picture)
    return ResolvedTarget(picture, [crop for crop, status in list_boxes(match.picture_id) if status == "kept"], None)
