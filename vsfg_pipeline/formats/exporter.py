"""Write an export atomically, without overwriting a user's file."""

import json
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from vsfg_pipeline.formats.camtrap.descriptor import build_descriptor
from vsfg_pipeline.formats.camtrap.exporter import build_package_tables
from vsfg_pipeline.formats.camtrap.package import DESCRIPTOR_FILENAME
from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME as CAMTRAP_FORMAT
from vsfg_pipeline.formats.camtrap.rows import ROW_MODELS
from vsfg_pipeline.formats.coco import write_coco
from vsfg_pipeline.formats.csv_export import write_crops, write_observations
from vsfg_pipeline.formats.megadetector import write_megadetector
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.mounts import find_unmounted_directory, record_mount_point
from vsfg_pipeline.lake.output_paths import check_output_path
from vsfg_pipeline.utils.atomic import create_temporary_path, replace_atomically
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion
from vsfg_pipeline.utils.hashing import compute_file_digest
from vsfg_pipeline.utils.sheets.writer import write_csv

EXPORTED_FILE_RECORD = "export_written"  # Record kind: the digest of each exported file, by path.


class _FileFormat(NamedTuple):
    write: Callable[[RedactedSnapshot, Path], int]
    default_filename: str
    count_name: str


_FILE_FORMATS = {
    "csv": _FileFormat(write_crops, "crops.csv", "rows"),
    "observations": _FileFormat(write_observations, "visits.csv", "observations"),
    "megadetector": _FileFormat(write_megadetector, "megadetector.json", "files"),
    "coco": _FileFormat(write_coco, "coco.json", "images"),
}


class ExportResult(NamedTuple):
    path: Path
    counts: dict[str, int]
    notes: list[str]


def export_lake(
    lake: Lake,
    format_: str,
    path: Path,
    *,
    predictions: bool = False,
    private: bool = False,
    overwrite: bool = False,
    refresh_predictions: bool = True,
) -> ExportResult:
    """Export `lake` to `path` in `format_`.

    `predictions` applies only to Camtrap DP; the other formats always include predictions, marked as such. If
    `refresh_predictions` is false, old batches keep their published candidates and no table changes.
    """
    if format_ not in (*_FILE_FORMATS, CAMTRAP_FORMAT):
        raise VsfgError(
            f"'{format_}' is not an export format. {format_suggestion(format_, [*_FILE_FORMATS, CAMTRAP_FORMAT])}"
        )
    if format_ != CAMTRAP_FORMAT and path.is_dir():
        path = path / _FILE_FORMATS[format_].default_filename
    is_directory = format_ == CAMTRAP_FORMAT and path.suffix.lower() != ".zip"
    files = (
        [path / name for name in (*(f"{table}.csv" for table in ROW_MODELS), DESCRIPTOR_FILENAME)]
        if is_directory
        else [path]
    )
    try:
        for file in files:
            _check_destination(lake, file, overwrite)
        snapshot = RedactedSnapshot(lake, private, refresh_predictions)
        if format_ == CAMTRAP_FORMAT:
            counts = _write_package(snapshot, path, predictions, is_directory)
        else:
            file_format = _FILE_FORMATS[format_]
            with replace_atomically(path) as temporary_path:
                counts = {file_format.count_name: file_format.write(snapshot, temporary_path)}
    except OSError as error:
        raise VsfgError(
            f"{path} cannot be written: {error.strerror}. Close it in other programs, or export to another path."
        ) from error
    lake.store.put_records(EXPORTED_FILE_RECORD, {str(file.resolve()): compute_file_digest(file) for file in files})
    record_mount_point(lake, path.resolve())
    return ExportResult(path, counts, snapshot.notes)


def _check_destination(lake: Lake, path: Path, overwrite: bool) -> None:
    """Raise a VsfgError if `path` must not be written.

    Without `overwrite`, an earlier export is replaced only if unmodified, because a user may have entered labels in it.
    """
    check_output_path(lake, path)
    path = path.resolve()
    if directory := find_unmounted_directory(lake, path):
        raise VsfgError(
            f"{path} was not written, because no drive is mounted on {directory}. Mount it and try again. "
            "If it is an ordinary directory, create a subdirectory in it first."
        )
    if (
        not overwrite
        and path.exists()
        and compute_file_digest(path) != lake.store.get_record(EXPORTED_FILE_RECORD, str(path))
    ):
        raise VsfgError(
            f"{path} exists, and is not an unchanged export of this workspace. "
            "Give another name, or add --overwrite to replace it."
        )


def _write_package(snapshot: RedactedSnapshot, path: Path, predictions: bool, is_directory: bool) -> dict[str, int]:
    """Write a Camtrap DP package to a directory or a zip file, and return each table's row count.

    In a directory, all files are complete before the first is renamed, and datapackage.json is renamed last.
    """
    tables, imported_rows = build_package_tables(snapshot, predictions)
    descriptor_json = json.dumps(build_descriptor(snapshot, tables, imported_rows), indent=2, ensure_ascii=False) + "\n"
    with ExitStack() as stack:
        files = {
            name: stack.enter_context(
                replace_atomically(path / name) if is_directory else create_temporary_path(path.parent)
            )
            for name in (DESCRIPTOR_FILENAME, *(f"{table}.csv" for table in tables))
        }
        files[DESCRIPTOR_FILENAME].write_text(descriptor_json, encoding="utf-8")
        for name, table in tables.items():
            write_csv(table, files[f"{name}.csv"], mark_ascii=False)
        if is_directory:
            (path / DESCRIPTOR_FILENAME).unlink(missing_ok=True)
        else:
            with (
                replace_atomically(path) as temporary_path,
                zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
            ):
                for name, file in files.items():
                    archive.write(file, name)
    return {name: len(table) for name, table in tables.items()}
