"""Convert the entries that importers parse, one per picture, to decisions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from vsfg_pipeline.formats.import_writer import store_import, track_records
from vsfg_pipeline.formats.row_matching import match_rows
from vsfg_pipeline.lake.decisions import Decision, DecisionKind
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride
from vsfg_pipeline.stages.labels.import_report import NO_LABEL_REASON, ImportOptions, ImportReport
from vsfg_pipeline.stages.labels.path_matching import FileReference, PathMatch, PathMismatch
from vsfg_pipeline.taxonomy import vocabulary
from vsfg_pipeline.taxonomy.non_wildlife import get_non_wildlife_category
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box
from vsfg_pipeline.utils.sheets.cells import is_missing

IMPORTED_HEADER_RECORD = "imported_header"  # Record kind: an imported file's fields outside its rows.
INVALID_ROW_REASON = "not valid"
_MAX_OVERHANG = 0.25  # Boxes often extend slightly past the edge. A larger overhang indicates wrong units.
_MIN_BLANK_SCORE = 0.5  # A `blank` prediction with a lower score rejects no box.

BoxCoordinates = tuple[float, float, float, float]


class Annotation(NamedTuple):
    """A box, a label, or a label on a box, in one picture."""

    coordinates: BoxCoordinates | None = None
    """x, y, width and height."""
    is_in_pixels: bool = False
    """Whether `coordinates` are in pixels. A label's `parts` always are."""
    frame_ms: int | None = None
    detection: dict[str, Any] | None = None
    """The value of a `box` decision. Without `coordinates`, it states that the picture is empty."""
    label: dict[str, Any] | None = None
    verdict: dict[str, Any] | None = None


@dataclass
class ImportEntry:
    """Everything that an imported file states about the picture at `path`. `location` names it in the report."""

    location: str
    path: str
    annotations: list[Annotation] = field(default_factory=list)
    size: tuple[float, float] | None = None
    """The image size that pixel coordinates refer to, if the file states it."""
    taken_at: datetime | None = None
    station: str | None = None
    sequence: str | None = None
    split: str | None = None


def get_category(name: str) -> str:
    """Return the detection category of the taxon `name`."""
    return get_non_wildlife_category(name) or "animal"


def is_blank(name: str) -> bool:
    return normalize_name(name) in vocabulary.BLANK_WORDS


def mark_prediction(annotation: Annotation, name: str, name_score: float | None = None) -> Annotation:
    """Apply a model's class `name` to `annotation`, which has both `coordinates` and `detection`, or neither.

    The result has no label. A person or a vehicle sets the box's category, and a blank rejects the box.
    """
    category = get_category(name)
    if not annotation.coordinates or not annotation.detection:
        if category != "person":
            return annotation
        return Annotation(FULL_FRAME, frame_ms=annotation.frame_ms or 0, detection={"category": category, "score": 1.0})
    name_score = 1.0 if name_score is None else name_score
    if annotation.detection["category"] == "person":
        return annotation
    if category == "person":
        return annotation._replace(
            detection=annotation.detection
            | {"category": category, "score": max(annotation.detection["score"], name_score)}
        )
    if category == "vehicle":
        return annotation._replace(detection=annotation.detection | {"category": category})
    if is_blank(name) and name_score >= _MIN_BLANK_SCORE:
        return annotation._replace(verdict={"keep": False, "predicted": True})
    return annotation


def mark_verified(annotation: Annotation, name: str) -> Annotation:
    """Apply a person's verification of `annotation` as `name`. It overrides the detector's score."""
    category = get_category(name)
    return annotation._replace(
        detection=(annotation.detection or {})
        | {"category": category}
        | ({} if category == "animal" else {"score": 1.0}),
        verdict={"keep": not is_blank(name)} if category == "animal" else None,
    )


def build_label_value(fields: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return a label value without the empty `fields`. An unrecognized attribute value moves to `extra`."""
    value = {key: item for key, item in fields.items() if item not in (None, "", {})}
    extra = {key: item for key, item in extra.items() if item not in (None, "")}
    for attribute in value.keys() & set(vocabulary.ATTRIBUTES):
        text = str(value.pop(attribute))
        try:
            if not is_missing(text) and (parsed := vocabulary.parse_attribute(attribute, text)):
                value[attribute] = parsed
        except VsfgError:
            extra[attribute] = text
    return value | ({"extra": extra} if extra else {})


def build_decisions(
    annotations: Iterable[Annotation], match: PathMatch, report: ImportReport, size: tuple[float, float] | None = None
) -> list[Decision]:
    """Convert `annotations` to decisions about `match`. Raise a VsfgError if a box does not fit the picture."""
    decisions = []
    for annotation in annotations:
        box, label = None, annotation.label
        frame_ms = annotation.frame_ms if match.facts["kind"] == "clip" else None
        if annotation.coordinates:
            if match.facts["kind"] == "clip" and frame_ms is None:
                raise VsfgError(
                    f"{match.file} is a clip, and the box {list(annotation.coordinates)} specifies no frame."
                )
            box = _normalize_box(
                annotation.coordinates, _get_reference_size(size, match) if annotation.is_in_pixels else None
            )
        if label and "parts" in label:
            width, height = _get_reference_size(size, match)
            parts = {name: [round(x / width, 4), round(y / height, 4)] for name, (x, y) in label["parts"].items()}
            label = label | {"parts": parts}
        values: dict[DecisionKind, dict[str, Any] | None] = {
            "box": annotation.detection,
            "label": label,
            "verdict": annotation.verdict,
        }
        decisions += [
            Decision(kind, match.picture_id, value, report.format, report.file.name, box, frame_ms)
            for kind, value in values.items()
            if value is not None
        ]
    return decisions


def import_entries(
    lake: Lake, entries: Sequence[ImportEntry], report: ImportReport, options: ImportOptions, header: Mapping[str, Any]
) -> ImportReport:
    """Match each entry to its picture, and store the decisions and capture overrides in one transaction."""
    references = [FileReference.from_row(entry.path, entry.taken_at) for entry in entries]
    matches = match_rows(lake, references, report.file, options)
    overrides = []
    for entry, reference in zip(entries, references, strict=True):
        match = matches[reference]
        report.locate_row(entry.location, entry.path, None if isinstance(match, PathMismatch) else match.picture_id)
        if isinstance(match, PathMismatch):
            report.skip_row(entry.location, *match)
            continue
        try:
            decisions = build_decisions(entry.annotations, match, report, entry.size)
        except VsfgError as error:
            report.skip_row(entry.location, "bad box", f"{entry.path}: {error}")
            continue
        if entry.split:
            decisions.append(
                Decision("split", match.picture_id, {"split": entry.split}, report.format, report.file.name)
            )
        if has_override := entry.taken_at or entry.station or entry.sequence:
            file_key = match.batch.name, match.file, match.picture_id
            overrides.append(CaptureOverride(*file_key, entry.taken_at, station=entry.station, sequence=entry.sequence))
        if decisions or has_override:
            report.accept_row(entry.location, *decisions)
        else:
            report.skip_row(entry.location, NO_LABEL_REASON)
    with track_records(lake, report.file):
        store_import(lake, report, options, overrides)
        if header and report.imported and not options.dry_run:
            lake.store.put_records(IMPORTED_HEADER_RECORD, {report.file.name: header})
    return report


def _get_reference_size(size: tuple[float, float] | None, match: PathMatch) -> tuple[float, float]:
    """Return the image size that pixel coordinates refer to: `size` if it is stated, else the picture's."""
    width, height = match.facts["width"], match.facts["height"]
    if size and abs(size[0] / size[1] * height / width - 1) > 0.1:
        raise VsfgError(
            f"The boxes of {match.file} refer to {size[0]:g} x {size[1]:g} pixels, but the upright picture is "
            f"{width} x {height}. Give boxes for the upright picture."
        )
    return size or (width, height)


def _normalize_box(coordinates: BoxCoordinates, pixel_size: tuple[float, float] | None) -> Box:
    """Return `coordinates` as a box in 0..1. They are in pixels if `pixel_size` is given."""
    x, y, w, h = (coordinate / side for coordinate, side in zip(coordinates, (pixel_size or (1, 1)) * 2, strict=True))
    box = Box.from_corners(x, y, x + w, y + h)
    is_outside = min(x, y) < -_MAX_OVERHANG or max(x + w, y + h) > 1 + _MAX_OVERHANG
    if is_outside or box.w <= 0 or box.h <= 0 or (pixel_size and max(coordinates) <= 1):
        unit = "pixels" if pixel_size else "0..1"
        raise VsfgError(f"The box {list(coordinates)} is not on the picture. Give x, y, width and height in {unit}.")
    return box
