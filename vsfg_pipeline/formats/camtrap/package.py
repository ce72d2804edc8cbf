"""Read a package from its datapackage.json or a zip file, without fetching URLs or extracting files to disk."""

import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from vsfg_pipeline.formats.camtrap.rows import MISSING_VALUES, ROW_MODELS, DeploymentRow, MediaRow, ObservationRow
from vsfg_pipeline.formats.import_entries import INVALID_ROW_REASON
from vsfg_pipeline.formats.json_files import ExtensibleModel, check_size, parse_json, read_bytes, validate_model
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import check_year
from vsfg_pipeline.utils.sheets.reader import read_sheet

DESCRIPTOR_FILENAME = "datapackage.json"
_NOTES_COLUMNS = {"deployments": "deploymentTags", "media": "mediaComments", "observations": "observationTags"}
RowT = TypeVar("RowT", bound=BaseModel)


class _Resource(ExtensibleModel):
    name: str
    path: str | list[str] | None = None
    encoding: str | None = None


class _Project(ExtensibleModel):
    samplingDesign: str | None = None


class _PackageTaxon(ExtensibleModel):
    scientificName: str | None = None


class _Descriptor(ExtensibleModel):
    """The descriptor fields that an export reuses, and that must therefore have the standard's structure."""

    resources: list[_Resource]
    project: _Project | None = None
    contributors: list[dict[str, Any]] | None = None
    licenses: list[dict[str, Any]] | None = None
    taxonomic: list[_PackageTaxon] | None = None


@dataclass
class CamtrapPackage:
    """A package's descriptor, and the valid rows of each table by their location in the file."""

    descriptor: dict[str, Any]
    deployments: dict[str, DeploymentRow]
    media: dict[str, MediaRow]
    observations: dict[str, ObservationRow]


def read_package(path: Path, options: ImportOptions, report: ImportReport) -> CamtrapPackage:
    """Read the package at `path`. Rows that violate the standard are recorded as skipped in `report`."""
    if path.suffix.lower() != ".zip":
        reader = _PackageReader(path, lambda name: read_bytes(path.parent / name), options, report)
        return reader.read_package(path.name)
    try:
        with zipfile.ZipFile(path) as archive:
            descriptor_names = [name for name in archive.namelist() if posixpath.basename(name) == DESCRIPTOR_FILENAME]
            if len(descriptor_names) != 1:
                raise VsfgError(
                    f"{path} contains {len(descriptor_names)} files named {DESCRIPTOR_FILENAME}. "
                    "Give a zip of one package."
                )

            def read_member(name: str) -> bytes:
                info = archive.getinfo(posixpath.normpath(posixpath.join(posixpath.dirname(descriptor_names[0]), name)))
                check_size(path / name, info.file_size)
                return archive.read(info)

            reader = _PackageReader(path / DESCRIPTOR_FILENAME, read_member, options, report)
            return reader.read_package(DESCRIPTOR_FILENAME)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, RuntimeError, EOFError, ValueError) as error:
        raise VsfgError(f"{path} cannot be read: {error}. Download or zip the package again.") from error


class _PackageReader:
    def __init__(
        self, path: Path, read_file: Callable[[str], bytes], options: ImportOptions, report: ImportReport
    ) -> None:
        self._path = path
        self._read_file = read_file
        self._options = options
        self._report = report

    def read_package(self, name: str) -> CamtrapPackage:
        document = parse_json(self._read_file(name), self._path, self._options.encoding)
        resources = {
            resource.name: resource for resource in validate_model(_Descriptor, document, str(self._path)).resources
        }
        for table in ROW_MODELS:
            if table not in resources or not resources[table].path:
                raise VsfgError(f"{self._path} names no file for '{table}', so it is not Camtrap DP. Export it again.")
        other_resources = [resource for resource in document["resources"] if resource["name"] not in ROW_MODELS]
        if unread_names := [str(resource["name"]) for resource in other_resources if "data" not in resource]:
            self._report.notes.append(f"These other resources were not read: {', '.join(unread_names)}.")

        deployments = self._read_table(resources["deployments"], DeploymentRow, {})
        valid_ids = {"deploymentID": {row.deploymentID for row in deployments.values()}}
        media = self._read_table(resources["media"], MediaRow, valid_ids)
        valid_ids["mediaID"] = {row.mediaID for row in media.values()}
        observations = self._read_table(resources["observations"], ObservationRow, valid_ids)
        descriptor = document | {"resources": [resource for resource in other_resources if "data" in resource]}
        return CamtrapPackage(descriptor, deployments, media, observations)

    def _read_table(self, resource: _Resource, model: type[RowT], valid_ids: dict[str, set[str]]) -> dict[str, RowT]:
        """Return the valid rows of `resource`. `valid_ids` maps each foreign key column to its allowed values."""
        key = next(iter(model.model_fields))
        rows: dict[str, RowT] = {}
        seen_ids = set()
        for location, cells, problem in self._iter_cells(resource, model):
            try:
                if problem:
                    raise VsfgError(problem)
                row = validate_model(model, cells, "The row")
                for value in (*vars(row).values(), *chain.from_iterable(getattr(row, "outages", ()))):
                    if isinstance(value, datetime):
                        check_year(value)
                for column, ids in valid_ids.items():
                    if column in cells and cells[column] not in ids:
                        raise VsfgError(f"No valid row has the {column} {cells[column]}. Add or correct that row.")
                if cells[key] in seen_ids:
                    raise VsfgError(f"An earlier row has the {key} {cells[key]}. Make each id unique.")
            except VsfgError as error:
                self._report.skip_row(location, INVALID_ROW_REASON, str(error))
            else:
                seen_ids.add(cells[key])
                rows[location] = row
        return rows

    def _iter_cells(
        self, resource: _Resource, model: type[BaseModel]
    ) -> Iterator[tuple[str, dict[str, str], str | None]]:
        """Yield each row's location, cells and problem. Non-standard columns are appended to its tags or comments."""
        required = [name for name, field in model.model_fields.items() if field.is_required()]
        notes_column = _NOTES_COLUMNS[resource.name]
        for file in [resource.path] if isinstance(resource.path, str) else resource.path or ():
            if ":" in file or file.startswith(("/", "\\")) or ".." in file:
                raise VsfgError(
                    f"{self._path}: '{resource.name}' is at {file}, outside the package, and vsfg fetches nothing. "
                    f"Put the table beside {DESCRIPTOR_FILENAME}, and give its name as the path."
                )
            encoding = self._options.encoding or resource.encoding
            columns = dict.fromkeys(model.model_fields, ())
            sheet = read_sheet(self._path.parent / file, columns, required, (), encoding, self._read_file(file))
            for row in sheet.rows:
                cells = {name: text for name, text in row.values.items() if text not in MISSING_VALUES}
                if extra := [f"{header}:{text}" for header, text in row.extra.items() if text not in MISSING_VALUES]:
                    cells[notes_column] = " | ".join(filter(None, [cells.get(notes_column), *extra]))
                yield f"{file}, {row.location}", cells, row.problem
