"""Import the CUB-200-2011 layout: text files of space-separated values, joined on the image id."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vsfg_pipeline.formats.import_entries import (
    INVALID_ROW_REASON,
    Annotation,
    ImportEntry,
    build_label_value,
    import_entries,
)
from vsfg_pipeline.formats.json_files import decode_text, read_bytes
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import parse_number


class _CubDataset:
    def __init__(self, root: Path, encoding: str | None) -> None:
        self._root = root
        self._encoding = encoding

    def read_names(self, file: str) -> dict[str, str]:
        """Map each id in `file` to the rest of its line, which may contain spaces."""
        names: dict[str, str] = {}
        for location, line in self._iter_lines(file):
            id_, *rest = line.split(maxsplit=1)
            if not id_.isdecimal() or not rest:
                raise VsfgError(f"{location}: {line[:80]!r} is not a number, a space and a value. Correct the line.")
            if names.setdefault(id_, rest[0]) != rest[0]:
                raise VsfgError(f"{location}: the id {id_} is used twice. Make each id unique.")
        return names

    def read_numbers(self, file: str, fields: str) -> dict[str, list[list[float]]]:
        """Map each image id to its rows of numbers, one per comma-separated `fields` entry. `file` is optional."""
        rows_by_id = defaultdict(list)
        for location, line in self._iter_lines(file) if (self._root / file).exists() else ():
            id_, *cells = line.split()
            try:
                if len(cells) != len(fields.split(",")):
                    raise VsfgError(f"{line[:80]!r} is not an image id, then {fields}. Correct the line.")
                rows_by_id[id_].append([parse_number(cell) for cell in cells])
            except VsfgError as error:
                raise VsfgError(f"{location}: {error}") from error
        return rows_by_id

    def _iter_lines(self, file: str) -> Iterator[tuple[str, str]]:
        """Yield the location and text of each non-empty line."""
        path = self._root / file
        for line_number, line in enumerate(decode_text(read_bytes(path), path, self._encoding).splitlines(), 1):
            if line.strip():
                yield f"{path}, line {line_number}", line.strip()


def import_cub(lake: Lake, root: Path, options: ImportOptions) -> ImportReport:
    """Import the data set in `root`. A report row is an image with its class, box, parts and split."""
    dataset = _CubDataset(root, options.encoding)
    report = ImportReport(root, "cub", options.dry_run)
    images, classes, labels = map(dataset.read_names, ("images.txt", "classes.txt", "image_class_labels.txt"))
    boxes = dataset.read_numbers("bounding_boxes.txt", "x, y, width, height")
    splits = dataset.read_numbers("train_test_split.txt", "1 for training or 0 for test")
    points = dataset.read_numbers("parts/part_locs.txt", "a part id, x, y, 1 if it is visible")
    part_names = dataset.read_names("parts/parts.txt") if points else {}
    for id_ in sorted({*labels, *boxes, *splits, *points} - images.keys()):
        report.skip_row(f"image {id_}", INVALID_ROW_REASON, f"The id {id_} is not in images.txt. Add its path there.")

    entries = []
    for id_, file in images.items():
        location = f"image {id_}"
        if labels.get(id_) not in classes:
            report.skip_row(
                location, INVALID_ROW_REASON, f"{file} has no class in image_class_labels.txt that classes.txt lists."
            )
        elif len(boxes[id_]) > 1 or splits[id_] not in ([], [[0]], [[1]]):
            report.skip_row(
                location, INVALID_ROW_REASON, f"{file} must have at most one box, and one split that is 0 or 1."
            )
        else:
            parts = {
                part_names.get(f"{part:g}", f"{part:g}"): (x, y) for part, x, y, is_visible in points[id_] if is_visible
            }
            split = ("train" if splits[id_] == [[1]] else "test") if splits[id_] else None
            path = f"images/{file}" if (root / "images").is_dir() else file
            entries.append(
                ImportEntry(location, path, [_build_annotation(classes[labels[id_]], boxes[id_], parts)], split=split)
            )
    return import_entries(lake, entries, report, options, {})


def _build_annotation(species: str, boxes: list[list[float]], parts: dict[str, tuple[float, float]]) -> Annotation:
    label = build_label_value({"species": species, "parts": parts}, {})
    if not boxes:
        return Annotation(label=label)
    ((x, y, width, height),) = boxes
    return Annotation(
        (x, y, width, height), is_in_pixels=True, detection={"category": "animal", "score": 1.0}, label=label
    )
