"""Import and export MegaDetector results, format versions 1.x.

Imported boxes replace the detector's. Only verified ones become labels.
"""

from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import Field

from vsfg_pipeline.formats.import_entries import (
    INVALID_ROW_REASON,
    Annotation,
    BoxCoordinates,
    ImportEntry,
    get_category,
    import_entries,
    is_blank,
    mark_prediction,
    mark_verified,
)
from vsfg_pipeline.formats.json_files import ExtensibleModel, validate_model, write_json
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.detection.types import KEEP_SCORE
from vsfg_pipeline.stages.labels.authorship import explain_prediction
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.utils.errors import VsfgError

CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}


class _MegaDetectorDetection(ExtensibleModel):
    category: str
    conf: float = Field(ge=-1, le=1)
    bbox: BoxCoordinates
    classifications: list[tuple[str, float]] | None = None
    frame_number: int | None = Field(None, ge=0, le=10**8)


class _MegaDetectorImage(ExtensibleModel):
    file: str
    detections: list[_MegaDetectorDetection] | None = None
    failure: str | None = None
    frame_rate: float | None = None


class _MegaDetectorInfo(ExtensibleModel):
    format_version: str = "1.0"


class _MegaDetectorResults(ExtensibleModel):
    info: _MegaDetectorInfo = _MegaDetectorInfo()
    detection_categories: dict[str, str] = CATEGORIES
    classification_categories: dict[str, str] | None = None
    images: list[Any]


def import_megadetector(lake: Lake, path: Path, options: ImportOptions, document: object) -> ImportReport:
    results = validate_model(_MegaDetectorResults, document, str(path))
    if results.info.format_version.split(".")[0] != "1":
        raise VsfgError(f"{path} has format_version {results.info.format_version}, and vsfg reads 1.x. Upgrade vsfg.")
    report = ImportReport(path, "megadetector", options.dry_run)
    entries = []
    for index, raw_image in enumerate(results.images, 1):
        location = f"image {index}"
        try:
            image = validate_model(_MegaDetectorImage, raw_image, f"Image {index}")
        except VsfgError as error:
            report.skip_row(location, INVALID_ROW_REASON, str(error))
            continue
        if image.failure or image.detections is None:
            reason = image.failure or "no detections field"
            report.locate_row(location, image.file)
            report.skip_row(
                location,
                "failed in MegaDetector",
                f"{image.file}: {reason}. vsfg's own detector will process the file.",
            )
        else:
            entries.append(ImportEntry(location, image.file, _build_annotations(image, results)))
    if results.classification_categories:
        report.notes.append("Unverified classifications are predictions: they are kept with the boxes, not as labels.")
    return import_entries(lake, entries, report, options, results.model_dump(exclude={"images"}, exclude_unset=True))


def _build_annotations(image: _MegaDetectorImage, results: _MegaDetectorResults) -> list[Annotation]:
    annotations = []
    for detection in image.detections or ():
        # The format specifies that a category it does not list is no detection.
        name = results.detection_categories.get(detection.category, "empty")
        if is_blank(name) or not all(round(side, 4) for side in detection.bbox[2:]):
            continue
        extra = image.extra_fields | detection.extra_fields | ({} if name == get_category(name) else {"category": name})
        name_score = None
        if detection.classifications:
            class_names = results.classification_categories or {}
            extra["classifications"] = [[class_names.get(id_, id_), conf] for id_, conf in detection.classifications]
        has_frame_time = detection.frame_number is not None and (image.frame_rate or 0) >= 0.001
        frame_ms = round(1000 * (detection.frame_number or 0) / (image.frame_rate or 1)) if has_frame_time else None
        value = {"category": get_category(name), "score": detection.conf} | ({"extra": extra} if extra else {})
        if detection.classifications:
            class_id, name_score = max(detection.classifications, key=itemgetter(1))
            # SpeciesNet's class names end with the common name, after the taxonomy.
            name = (results.classification_categories or {}).get(class_id, name).rpartition(";")[2]
        annotation = Annotation(detection.bbox, frame_ms=frame_ms, detection=value)
        # Verifying an image does not verify its weak boxes, which the reviewer was not shown.
        if _is_verified((image.extra_fields if detection.conf >= KEEP_SCORE else {}) | detection.extra_fields):
            label = None if name in ("animal", "") else {"species": name}
            annotations.append(mark_verified(annotation, name)._replace(label=label))
        else:
            annotations.append(mark_prediction(annotation, name, name_score))
    label = {"species": "blank"} if not image.detections and _is_verified(image.extra_fields) else None
    return annotations or [
        Annotation(detection={"extra": image.extra_fields} if image.extra_fields else {}, label=label)
    ]


def _is_verified(fields: dict[str, Any]) -> bool:
    return not explain_prediction(fields, "it is a detector's output")


_FRAME_RATES_SQL = """
SELECT picture_id, max(json_extract(facts, '$.fps')) FROM files
WHERE json_extract(facts, '$.kind') = 'clip' GROUP BY picture_id
"""
_CLASSES_SQL = """
CREATE TEMP TABLE classes AS
SELECT name, (row_number() OVER (ORDER BY name) - 1)::TEXT AS id
FROM (SELECT DISTINCT coalesce(taxon, predicted_species) AS name FROM public_subjects WHERE crop_id NOT NULL)
WHERE name NOT NULL;
SELECT id, name FROM classes ORDER BY name
"""
# Merging into an empty object drops the null fields.
_IMAGES_SQL = """
WITH files AS (
    FROM public_files LEFT JOIN frame_rates USING (real_picture_id)
), boxes AS (
    SELECT file_id, list(json_merge_patch('{}', json_object(
        'category', CASE category WHEN 'person' THEN '2' WHEN 'vehicle' THEN '3' ELSE '1' END,
        'conf', round(CASE WHEN box_status IN ('kept', 'weak', 'overlap', 'person', 'vehicle') THEN score
                           ELSE -abs(score) END, 4),
        'bbox', [x, y, w, h],
        'frame_number', round(frame_ms * fps / 1000)::BIGINT,
        'classifications', CASE WHEN c.id NOT NULL THEN [json_array(c.id, round(coalesce(probability, 1), 4))] END,
        'predicted', CASE WHEN c.id NOT NULL THEN taxon IS NULL END,
        'unknown', CASE WHEN unknown THEN true END
    )) ORDER BY frame_ms, score DESC, x, y) AS detections
    FROM public_subjects JOIN files USING (file_id)
    LEFT JOIN classes c ON c.name = coalesce(taxon, predicted_species)
    WHERE crop_id NOT NULL GROUP BY file_id
), sampled AS (
    SELECT file_id, list(round(frame_ms * fps / 1000)::BIGINT ORDER BY frame_ms) FILTER (fps NOT NULL) AS frame_numbers
    FROM public_frames JOIN files USING (file_id) GROUP BY file_id
)
SELECT json_merge_patch('{}', json_object(
    'file', name,
    'failure', CASE WHEN sampled.file_id IS NULL THEN 'Failure image access' END,
    'frame_rate', fps,
    'frames_processed', frame_numbers,
    'detections', CASE WHEN sampled.file_id NOT NULL THEN coalesce(detections, []) END
))::TEXT
FROM files LEFT JOIN boxes USING (file_id) LEFT JOIN sampled USING (file_id) ORDER BY name
"""


def write_megadetector(snapshot: RedactedSnapshot, path: Path) -> int:
    """Write every box, including weak ones, and return the file count.

    A box that vsfg or a person discarded has a negative confidence, like a repeat detection in MegaDetector's tools.
    """
    rates = dict(map(tuple, snapshot.lake.store.fetch_all(_FRAME_RATES_SQL)))
    frame_rates = pa.table(
        {"real_picture_id": pa.array(rates, pa.string()), "fps": pa.array(rates.values(), pa.float64())}
    )
    classes = snapshot.query(_CLASSES_SQL)
    images = snapshot.query(_IMAGES_SQL, frame_rates=frame_rates)[0]
    provenance, settings = snapshot.get_provenance(), snapshot.lake.settings
    header = {
        "info": {
            "format_version": "1.6",
            "vsfg": provenance,
            "detector": "vsfg",
            "detector_metadata": {"typical_detection_threshold": settings.subjects.min_score},
            "classifier": f"vsfg {provenance['model']}",
        },
        "detection_categories": CATEGORIES,
        "classification_categories": dict(zip(classes["id"].to_pylist(), classes["name"].to_pylist(), strict=True)),
    }
    write_json(path, header, {"images": images})
    return len(images)
