"""Import a table with one row per photo or box: a user's own, vsfg's CSV export, or Timelapse's.

In a Timelapse table, the path is `RelativePath` plus `File`, and `DateTime` may have been corrected.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vsfg_pipeline.formats.import_entries import (
    Annotation,
    build_decisions,
    get_category,
    mark_prediction,
    mark_verified,
)
from vsfg_pipeline.formats.import_writer import store_import
from vsfg_pipeline.formats.row_matching import match_rows
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride
from vsfg_pipeline.stages.labels.authorship import TableAuthorship, parse_score
from vsfg_pipeline.stages.labels.import_report import NO_LABEL_REASON, PREDICTION_REASON, ImportOptions, ImportReport
from vsfg_pipeline.stages.labels.path_matching import FileReference, PathMatch, PathMismatch
from vsfg_pipeline.stages.labels.values import parse_box, parse_label_value
from vsfg_pipeline.taxonomy.names import is_subject
from vsfg_pipeline.taxonomy.vocabulary import ATTRIBUTES
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.sheets.cells import (
    MAX_FRAME_MS,
    DateOrder,
    infer_date_order,
    is_missing,
    parse_number,
    parse_time,
)
from vsfg_pipeline.utils.sheets.reader import WORKBOOK_SUFFIXES, Sheet, SheetRow, normalize_header, read_sheet

TIMELAPSE_DIRECTORY_HEADER = "relativepath"
TIMELAPSE_TIME_HEADER = "datetime"
COLUMNS: dict[str, tuple[str, ...]] = {
    "path": (
        "file path",
        "image path",
        "file",
        "file name",
        "image",
        "image name",
        "photo",
        "picture",
        "relative path",
    ),
    "folder": (TIMELAPSE_DIRECTORY_HEADER, "directory"),
    "species": ("common name", "species name", "taxon", "label", "category", "classification label", "class"),
    "scientific_name": ("latin name",),
    **dict.fromkeys(ATTRIBUTES, ()),
    "age": ("life stage", "age class"),
    "occlusion": ("occluded",),
    "individual": ("individual id", "ring", "ring number", "band number"),
    "count": ("individual count", "number of individuals", "number of objects"),
    "x": ("bbox x",),
    "y": ("bbox y",),
    "w": ("bbox width", "width"),
    "h": ("bbox height", "height"),
    "frame_ms": (),
    "burst": (),
    "station": (),
    "taken_at": (TIMELAPSE_TIME_HEADER,),
}
_DATA_COLUMNS = {"species", "scientific_name", *ATTRIBUTES, "count", "x", "station", "taken_at"}
_DETECTOR_SCORE_PREFIXES = ("det", "md", "max")
_TIME_HEADERS = ("vsfgtakenat", "timestamp", "datetimeoriginal")
_IGNORED_PREFIXES = ("predicted_", "vsfg_")  # An export's prediction and provenance columns, which are never labels.


def import_sheet(lake: Lake, path: Path, options: ImportOptions) -> ImportReport:
    words = lake.settings.words
    columns = COLUMNS | {name: (getattr(words, name), *COLUMNS[name]) for name in ("species", "station", *ATTRIBUTES)}
    sheet = read_sheet(path, columns, ["path"], options.columns, options.encoding)
    if not _DATA_COLUMNS & set(sheet.columns):
        other_headers = ", ".join(sheet.rows[0].extra) if sheet.rows else ""
        raise VsfgError(
            f"{path} has no column '{words.species}'. Name it with --column species=HEADER. "
            f"Its other columns are: {other_headers}."
        )
    is_timelapse = is_timelapse_sheet(sheet)
    source = "timelapse" if is_timelapse else "excel" if path.suffix.lower() in WORKBOOK_SUFFIXES else "csv"
    report = ImportReport(path, source, options.dry_run)
    references = _read_references(sheet, options)
    _move_unusable_columns(sheet, is_timelapse, options)
    _complete_names(sheet)
    authorship = TableAuthorship(sheet.columns.get("species", ""), (row.extra for row in sheet.rows))
    matches = match_rows(lake, references, path, options)
    date_order = options.date_order or infer_date_order(row.values["taken_at"] for row in sheet.rows)

    overrides = []
    for row, reference in zip(sheet.rows, references, strict=True):
        match = matches[reference]
        if row.values["path"]:
            report.locate_row(
                row.location, _get_path(row), None if isinstance(match, PathMismatch) else match.picture_id
            )
        if row.problem:
            report.skip_row(row.location, "bad row", row.problem)
        elif not row.values["path"]:
            report.skip_row(row.location, "no path", f"The '{sheet.columns['path']}' cell is empty.")
        elif isinstance(match, PathMismatch):
            report.skip_row(row.location, *match)
        else:
            evidence = authorship.explain_row(row.extra) if _get_name(row) or authorship.is_model_output else None
            try:
                override = _parse_override(row, match, date_order)
                if evidence:
                    decisions = build_decisions([_build_prediction(row, match, authorship)], match, report)
                else:
                    decisions = list(_iter_decisions(row, match, report, authorship))
            except VsfgError as error:
                report.skip_row(row.location, "bad value", str(error))
                continue
            overrides += [override] if override else []
            if evidence:
                report.add_prediction(row.location, evidence, *decisions)
            elif decisions or override:
                report.accept_row(row.location, *decisions)
            else:
                report.skip_row(row.location, NO_LABEL_REASON)

    if extra_headers := sorted({header for row in sheet.rows for header in _get_extra(row)}):
        report.notes.append(f"Kept in the labels' `extra`: {', '.join(extra_headers)}.")
    absent_fields = set() if "station" in sheet.columns else {"station"}
    if not _has_usable_times(sheet, is_timelapse, options):
        absent_fields |= {"taken_at", "utc_offset"}
    if not {"species", "scientific_name"} & set(sheet.columns):
        report.notes.append(f"No column names the {words.species}. If one should, pass --column species=HEADER.")
        absent_fields |= {"label", "box", "verdict"}
    store_import(lake, report, options, overrides, absent_fields, "times or stations set")
    if any(row.reason == PREDICTION_REASON for row in report.skipped):
        report.notes.append(
            "Predictions are never labels; those with a box are kept with it. If a person made or checked a row, put "
            "`yes` in a column named `verified`, and import the file again."
        )
    return report


def _read_references(sheet: Sheet, options: ImportOptions) -> list[FileReference]:
    """Return each row's path and time. Any time column identifies a picture, even if it overrides no time."""
    texts = []
    for row in sheet.rows:
        cells = _get_cells(row)
        time_texts = [row.values["taken_at"], *(cells.get(header, "") for header in _TIME_HEADERS)]
        texts.append(next(filter(None, time_texts), f"{cells.get('date', '')} {cells.get('time', '')}".strip()))
    date_order = options.date_order or infer_date_order(texts)
    references = []
    for row, text in zip(sheet.rows, texts, strict=True):
        time = None
        with suppress(VsfgError):
            time = parsed.time if text and (parsed := parse_time(text, date_order)).has_clock else None
        references.append(FileReference.from_row(_get_path(row), time))
    return references


def _has_usable_times(sheet: Sheet, is_timelapse: bool, options: ImportOptions) -> bool:
    """Return whether `taken_at` overrides the camera's time: in a Timelapse table, or if --column names it."""
    is_requested = any(normalize_header(option.partition("=")[0]) == "takenat" for option in options.columns)
    return "taken_at" in sheet.columns and (is_timelapse or is_requested)


def _move_unusable_columns(sheet: Sheet, is_timelapse: bool, options: ImportOptions) -> None:
    """Move unusable box and time columns to each row's `extra`.

    A box needs all four columns, and `bbox_` columns in pixels cannot be normalized without the image size.
    """
    unusable = set() if set(Box._fields) <= set(sheet.columns) else set(Box._fields)
    if normalize_header(sheet.columns.get("w", "")) == "bboxwidth" and any(_is_in_pixels(row) for row in sheet.rows):
        unusable = set(Box._fields)
    if not _has_usable_times(sheet, is_timelapse, options):
        unusable.add("taken_at")
    for row in sheet.rows:
        for column in unusable & set(sheet.columns):
            if row.values[column]:
                row.extra[sheet.columns[column]] = row.values[column]
            row.values[column] = ""


def _is_in_pixels(row: SheetRow) -> bool:
    with suppress(VsfgError):
        return parse_number(row.values["w"]) >= 2
    return False


def _complete_names(sheet: Sheet) -> None:
    """Fill in `species` and `scientific_name` from the columns of other tools.

    Wildlife Insights puts the epithet in `species`. AddaxAI leaves `common_name` empty for a non-taxon class.
    """
    for row in sheet.rows:
        cells, values = _get_cells(row), row.values
        if cells.get("commonname") and (not values["species"] or ("genus" in cells and values["species"].islower())):
            if values["species"] and not values["scientific_name"]:
                values["scientific_name"] = f"{cells['genus']} {values['species']}"
            values["species"] = re.sub(r"(?<=\w) (Family|Order)$", "", cells["commonname"])
        if not _get_name(row):
            category = cells.get("detectioncategory", "")
            values["species"] = cells.get("classificationlabel") or ("" if is_subject(category) else category)


def _get_cells(row: SheetRow) -> dict[str, str]:
    """Return the cells of unrecognized columns by normalized header."""
    return {normalize_header(header): text for header, text in row.extra.items() if not is_missing(text)}


def _get_name(row: SheetRow) -> str:
    return next((row.values[name] for name in ("species", "scientific_name") if not is_missing(row.values[name])), "")


def _get_path(row: SheetRow) -> str:
    directory, path = row.values["folder"], row.values["path"]
    return f"{directory}/{path}" if directory not in ("", path) and "/" not in path and "\\" not in path else path


def _get_extra(row: SheetRow) -> dict[str, str]:
    return {header: text for header, text in row.extra.items() if not header.casefold().startswith(_IGNORED_PREFIXES)}


def _parse_target(row: SheetRow, match: PathMatch) -> tuple[Box | None, int | None]:
    """Return the row's box and, for a clip, its frame_ms."""
    coordinates = [row.values[column] for column in Box._fields]
    box = None if all(map(is_missing, coordinates)) else parse_box(coordinates)
    if match.facts.get("kind") != "clip":
        return box, None
    frame, frame_ms = row.values["frame_ms"], None
    if not is_missing(frame):
        frame_ms = parse_number(frame)
    elif match.facts.get("fps") and (frame := _get_cells(row).get("framenumber", "")):
        frame_ms = 1000 * parse_number(frame) / match.facts["fps"]
    if not 0 <= (frame_ms or 0) <= MAX_FRAME_MS:
        raise VsfgError(f"{frame!r} is not a time within a clip. Give milliseconds from its start.")
    return box, None if frame_ms is None else round(frame_ms)


def _get_scores(row: SheetRow, authorship: TableAuthorship) -> tuple[float, float | None]:
    """Return the detector's and the classifier's score. A single score serves as both."""
    scores = {normalize_header(name): parse_score(row.extra.get(name, "")) for name in authorship.score_headers}
    detector = [
        score for key, score in scores.items() if score is not None and key.startswith(_DETECTOR_SCORE_PREFIXES)
    ]
    classifier = [
        score for key, score in scores.items() if score is not None and not key.startswith(_DETECTOR_SCORE_PREFIXES)
    ]
    return [*detector, *classifier, 1.0][0], next(iter(classifier), None)


def _build_prediction(row: SheetRow, match: PathMatch, authorship: TableAuthorship) -> Annotation:
    """Return the row's prediction. One without a usable box is still applied, because it may be of a person."""
    cells, name = _get_cells(row), _get_name(row)
    score, name_score = _get_scores(row, authorship)
    annotation = Annotation()
    with suppress(VsfgError):
        box, frame_ms = _parse_target(row, match)
        if box and (frame_ms is not None or match.facts.get("kind") != "clip"):
            extra = _get_extra(row) | ({"classifications": [[name, name_score]]} if name else {})
            detection = {"category": get_category(cells.get("detectioncategory", "")), "score": score, "extra": extra}
            annotation = Annotation(box, frame_ms=frame_ms, detection=detection)
    names = [
        name,
        row.values["scientific_name"],
        cells.get("classificationlabel", ""),
        cells.get("detectioncategory", ""),
    ]
    if "person" in map(get_category, names):  # The table's author has already applied a threshold to its rows.
        return mark_prediction(
            annotation._replace(detection=annotation.detection and annotation.detection | {"score": 1.0}), "person"
        )
    return mark_prediction(annotation, name, name_score)


def _iter_decisions(
    row: SheetRow, match: PathMatch, report: ImportReport, authorship: TableAuthorship
) -> Iterator[Decision]:
    """Yield the row's decisions. A labelled box is also kept, so that it gets a crop whatever the detector finds."""
    box, frame_ms = _parse_target(row, match)
    source, origin = report.format, report.file.name
    try:
        value = parse_label_value(row.values)
    except VsfgError:
        if get_category(_get_name(row)) != "person":
            raise
        # A count such as "many" must not skip the row, because the picture would then be public.
        value = parse_label_value({name: row.values[name] for name in ("species", "scientific_name")})
    if value:
        value |= {name: item for name, item in [("burst", row.values["burst"]), ("extra", _get_extra(row))] if item}
        yield Decision("label", match.picture_id, value, source, origin, box, frame_ms)
    if box and authorship.is_model_output and (frame_ms is not None or match.facts.get("kind") != "clip"):
        detection = Annotation(box, frame_ms=frame_ms, detection={"score": _get_scores(row, authorship)[0]})
        yield from build_decisions([mark_verified(detection, _get_name(row))], match, report)
    elif value and box and is_subject(_get_name(row)):
        yield Decision("verdict", match.picture_id, {"keep": True}, source, origin, box, frame_ms)


def _parse_override(row: SheetRow, match: PathMatch, date_order: DateOrder | None) -> CaptureOverride | None:
    station, time_text = row.values["station"], row.values["taken_at"]
    parsed = None if is_missing(time_text) else parse_time(time_text, date_order)
    taken_at = parsed.time if parsed and parsed.has_clock else None
    if is_missing(station) and not taken_at:
        return None
    return CaptureOverride(
        match.batch.name, match.file, match.picture_id, taken_at, station=None if is_missing(station) else station
    )


def is_timelapse_sheet(sheet: Sheet) -> bool:
    headers = {column: normalize_header(header) for column, header in sheet.columns.items()}
    return headers["path"] == "file" and headers.get("folder") == TIMELAPSE_DIRECTORY_HEADER
