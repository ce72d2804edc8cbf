"""Import and export COCO Camera Traps.

Annotations become labels, and their boxes replace the detector's. An annotation with a score is a prediction.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from vsfg_pipeline.formats.import_entries import (
    INVALID_ROW_REASON,
    Annotation,
    BoxCoordinates,
    ImportEntry,
    build_label_value,
    get_category,
    import_entries,
    is_blank,
    mark_prediction,
)
from vsfg_pipeline.formats.json_files import ExtensibleModel, validate_model, write_json
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.labels.authorship import TableAuthorship, explain_prediction
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.taxonomy.vocabulary import ATTRIBUTES, UNKNOWN_WORDS
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import MAX_FRAME_MS, infer_date_order, is_missing, parse_time

_DERIVED_FIELDS = {"id", "area", "seq_num_frames", "frame_num", "estimated_count", "inferred_season"}


class _CocoCategory(ExtensibleModel):
    id: str
    name: str
    scientific_name: str | None = None


class _CocoImage(ExtensibleModel):
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None
    datetime: str | None = None
    location: str | None = None
    seq_id: str | None = None
    frame_ms: int | None = Field(None, ge=0, le=MAX_FRAME_MS)


class _CocoAnnotation(ExtensibleModel):
    image_id: str | None = None
    seq_id: str | None = None
    category_id: str
    bbox: Annotated[BoxCoordinates | None, BeforeValidator(lambda coordinates: coordinates or None)] = None
    bbox_relative: BoxCoordinates | None = None
    sequence_level_annotation: bool | None = None
    count: int | None = Field(None, le=10**9)
    score: float | None = Field(None, ge=0, le=1)
    predicted: bool | None = None


class _CocoDataset(ExtensibleModel):
    categories: list[_CocoCategory]
    images: list[_CocoImage]
    annotations: Sequence[_CocoAnnotation] = ()


def import_coco(lake: Lake, path: Path, options: ImportOptions, document: object) -> ImportReport:
    """Import `document`. A report row is an image with its annotations, or an annotation without an image."""
    dataset = validate_model(_CocoDataset, document, str(path))
    report = ImportReport(path, "coco", options.dry_run)
    categories = _index_by_id(dataset.categories, path, "categories")
    images = _index_by_id(dataset.images, path, "images")
    by_image, by_burst = _group_annotations(dataset.annotations, images, report)
    times = _parse_times(dataset.images, options, report)
    entries = []
    for image in images.values():
        location = f"image {image.id}"
        coco_annotations = by_image[image.id] or by_burst[_get_burst_key(image)]
        if unlisted_ids := [item.category_id for item in coco_annotations if item.category_id not in categories]:
            report.locate_row(location, image.file_name)
            report.skip_row(
                location,
                INVALID_ROW_REASON,
                f"{image.file_name}: category {unlisted_ids[0]} is not in `categories`. Add it.",
            )
            continue
        annotations = [_convert_annotation(item, categories[item.category_id], image) for item in coco_annotations]
        if not any(annotation.label for annotation in annotations) and (extra := _get_extra_fields(image)):
            annotations.append(Annotation(frame_ms=image.frame_ms, label={"extra": extra}))
        size = (image.width, image.height) if image.width and image.height else None
        entries.append(
            ImportEntry(
                location,
                image.file_name,
                annotations,
                size,
                times.get(image.id),
                _parse_optional_text(image.location),
                _parse_optional_text(image.seq_id),
            )
        )
    if prediction_count := sum(map(_is_prediction, dataset.annotations)):
        report.notes.append(f"{prediction_count} annotation(s) are unverified predictions, and are not labels.")
    return import_entries(
        lake, entries, report, options, dataset.extra_fields | {"categories": _dump_categories(categories)}
    )


def _index_by_id(items: Sequence[Any], path: Path, list_name: str) -> dict[str, Any]:
    items_by_id: dict[str, Any] = {}
    for item in items:
        if items_by_id.setdefault(item.id, item) != item:
            raise VsfgError(f"{path}: two {list_name} have the id {item.id}. Make each id unique.")
    return items_by_id


def _dump_categories(categories: dict[str, _CocoCategory]) -> list[dict[str, Any]]:
    """Return the categories as JSON objects, with only the fields that the file sets."""
    return [category.model_dump(exclude_unset=True) for category in categories.values()]


def _parse_optional_text(text: str | None) -> str | None:
    """Return `text` stripped, or None if it denotes a missing or unknown value."""
    return None if text is None or is_missing(text) or text.strip().casefold() in UNKNOWN_WORDS else text.strip()


def _get_burst_key(image: _CocoImage) -> str:
    return f"{image.location or ''}/{_parse_optional_text(image.seq_id) or image.id}"


def _get_extra_fields(row: ExtensibleModel) -> dict[str, Any]:
    """Return the unrecognized fields of `row`, except those that an export derives."""
    return {key: value for key, value in row.extra_fields.items() if key not in _DERIVED_FIELDS}


def _group_annotations(
    annotations: Sequence[_CocoAnnotation], images: dict[str, _CocoImage], report: ImportReport
) -> tuple[dict[str, list[_CocoAnnotation]], dict[str, list[_CocoAnnotation]]]:
    """Return the annotations by image id, and by burst key the ones for images that have none of their own."""
    by_image = defaultdict(list)
    by_burst: dict[str, dict[str, _CocoAnnotation]] = defaultdict(dict)
    image_by_sequence = {image.seq_id: image for image in images.values() if image.seq_id}
    for index, annotation in enumerate(annotations, 1):
        image = (
            images.get(annotation.image_id) if annotation.image_id else image_by_sequence.get(annotation.seq_id or "")
        )
        if image is None:
            detail = f"No image has the id {annotation.image_id or annotation.seq_id}. Add it to `images`."
            report.skip_row(f"annotation {index}", INVALID_ROW_REASON, detail)
            continue
        if annotation.image_id:
            by_image[image.id].append(annotation)
        if annotation.sequence_level_annotation or not annotation.image_id:
            sequence_fields = {"bbox": None, "bbox_relative": None, "sequence_level_annotation": True}
            by_burst[_get_burst_key(image)].setdefault(
                annotation.category_id, annotation.model_copy(update=sequence_fields)
            )
    return by_image, defaultdict(list, {burst: list(by_category.values()) for burst, by_category in by_burst.items()})


def _parse_times(images: Sequence[_CocoImage], options: ImportOptions, report: ImportReport) -> dict[str, datetime]:
    """Return the capture times by image id, and add a note to `report` if any cannot be parsed."""
    texts = {image.id: text for image in images if (text := _parse_optional_text(image.datetime))}
    date_order: Any = options.date_order or infer_date_order(texts.values())
    times, errors = {}, []
    for image_id, text in texts.items():
        try:
            if (parsed := parse_time(text, date_order)).has_clock:
                times[image_id] = parsed.time
        except VsfgError as error:
            errors.append(f"Image {image_id}: {error}")
    if errors:
        report.notes.append(f"{len(errors)} datetime(s) cannot be read, so the camera's times are used. {errors[0]}")
    return times


def _is_prediction(annotation: _CocoAnnotation) -> bool:
    fields = annotation.extra_fields | {"predicted": annotation.predicted}
    cells = {name: str(value) for name, value in fields.items() if value is not None}
    has_score = annotation.score is not None or TableAuthorship("", [cells]).is_model_output
    return bool(explain_prediction(fields, "it has a score" if has_score else None))


def _convert_annotation(annotation: _CocoAnnotation, category: _CocoCategory, image: _CocoImage) -> Annotation:
    is_empty = is_blank(category.name)
    coordinates = None if is_empty else annotation.bbox_relative or annotation.bbox
    geometry = coordinates, not annotation.bbox_relative, image.frame_ms
    extra = _get_extra_fields(image) | _get_extra_fields(annotation)
    detection = {"category": get_category(category.name), "score": 1.0} if coordinates else None
    if _is_prediction(annotation):
        score = 1.0 if annotation.score is None else annotation.score
        detection = detection and detection | {"score": score, "extra": extra | {"predicted_category": category.name}}
        return mark_prediction(Annotation(*geometry, detection={} if is_empty else detection), category.name, score)
    fields = {attribute: extra.pop(attribute, None) for attribute in ATTRIBUTES} | {
        "species": category.name,
        "scientific_name": category.scientific_name,
        "count": annotation.count if not is_empty and (annotation.count or 0) > 0 else None,
        "burst": _get_burst_key(image) if annotation.sequence_level_annotation and not coordinates else None,
    }
    return Annotation(*geometry, detection=detection, label=build_label_value(fields, extra))


_CATEGORIES_SQL = """
CREATE TEMP TABLE images AS
SELECT f.*, frame_ms, width, height, empty,
       CASE WHEN kind = 'clip' THEN file_id || '-' || frame_ms ELSE file_id END AS id,
       frame_ms = min(frame_ms) OVER (PARTITION BY file_id) AS is_first
FROM public_files f JOIN public_frames USING (file_id) WHERE NOT is_copy;

-- A clip-level label becomes a sequence-level annotation of the clip's first frame.
CREATE TEMP TABLE annotations AS
WITH subject_annotations AS (
    SELECT i.id AS image_id, width, height, i.kind = 'clip' AND s.frame_ms IS NULL AS is_sequence_level, s.*,
           CASE WHEN blank THEN 'empty' ELSE coalesce(taxon, predicted_species, category) END AS name
    FROM public_subjects s JOIN images i ON i.file_id = s.file_id
    WHERE coalesce(s.frame_ms = i.frame_ms, is_first) AND coalesce(box_status, 'kept') IN ('kept', 'person', 'vehicle')
)
FROM subject_annotations
UNION ALL BY NAME
SELECT id AS image_id, 'empty' AS name FROM images ANTI JOIN subject_annotations ON id = image_id;

CREATE TEMP TABLE categories AS
SELECT name, max(scientific_name) FILTER (subspecies IS NULL) AS scientific_name,
       row_number() OVER (ORDER BY name != 'empty', name) - 1 AS id
FROM (FROM annotations UNION ALL BY NAME SELECT 'empty' AS name) GROUP BY name;

SELECT json_merge_patch('{}', json_object('id', id, 'name', name, 'scientific_name', scientific_name))::TEXT
FROM categories ORDER BY id
"""
_IMAGES_SQL = """
SELECT json_merge_patch('{}', json_object(
    'id', id, 'file_name', name, 'width', width, 'height', height,
    'datetime', strftime(taken_at, '%Y-%m-%d %H:%M:%S') || coalesce(format_utc_offset(utc_offset), ''),
    'location', station,
    'seq_id', visit_id,
    'seq_num_frames', CASE WHEN visit_id NOT NULL THEN count(*) OVER (PARTITION BY visit_id) END,
    'frame_num', CASE WHEN visit_id NOT NULL
                      THEN row_number() OVER (PARTITION BY visit_id ORDER BY taken_at, name, frame_ms) - 1 END,
    'frame_ms', CASE WHEN kind = 'clip' THEN frame_ms END
))::TEXT
FROM images ORDER BY name, frame_ms
"""
_ANNOTATIONS_SQL = """
SELECT json_merge_patch('{}', coalesce(fields, '{}'), json_object(
    'id', image_id || '-' || row_number() OVER (PARTITION BY image_id ORDER BY x, y, w, h, name, sex, age),
    'image_id', image_id,
    'category_id', c.id,
    'bbox', CASE WHEN x NOT NULL
                 THEN [round(x * width, 2), round(y * height, 2), round(w * width, 2), round(h * height, 2)] END,
    'area', round(w * width * h * height, 2),
    'predicted', taxon IS NULL,
    'score', CASE WHEN taxon IS NULL THEN round(score, 4) END,
    'probability', round(probability, 4),
    'sequence_level_annotation', coalesce(is_sequence_level, false),
    'unknown', CASE WHEN unknown THEN true END,
    'estimated_count', estimated_count, 'inferred_season', inferred_season,
    'count', count, 'subspecies', subspecies, 'sex', sex, 'age', age, 'season', season, 'pose', pose,
    'occlusion', occlusion, 'individual', individual
))::TEXT
FROM annotations JOIN (SELECT name, id FROM categories) c USING (name)
LEFT JOIN (
    SELECT extra, json_group_object(key, text) AS fields
    FROM (FROM public_extras WHERE key != 'bbox_relative' ORDER BY ALL) GROUP BY extra
) USING (extra)
ORDER BY image_id, x, y, w, h, name, sex, age
"""


def write_coco(snapshot: RedactedSnapshot, path: Path) -> int:
    """Write one image per photo and per sampled clip frame, and return the count. Each annotation has `predicted`."""
    arrays = {
        name: snapshot.query(query)[0]
        for name, query in (("categories", _CATEGORIES_SQL), ("images", _IMAGES_SQL), ("annotations", _ANNOTATIONS_SQL))
    }
    provenance = snapshot.get_provenance()
    description = "Exported by vsfg. An annotation whose `predicted` is true is a model's, not a person's."
    write_json(
        path, {"info": {"version": provenance["decisions"], "vsfg": provenance, "description": description}}, arrays
    )
    return len(arrays["images"])
