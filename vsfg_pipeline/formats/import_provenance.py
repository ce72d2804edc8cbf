"""Record what each imported path has stored, so that a reimport or `labels undo` can retract it."""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.labels.import_report import RowKey

IMPORTED_FILE_RECORD = "imported file"
_URI_SCHEME = re.compile(r"^file:(///(?=\w:)|//(?=/))?")  # Stripping it leaves E:/cards, /mnt/cards or //server/share.


@dataclass
class ImportProvenance:
    """The state that imports of one path have stored. The field names are the keys of the stored record."""

    decision_ids: list[int] = field(default_factory=list)
    row_sets: list[set[RowKey]] = field(default_factory=list)
    """One set of rows per unrelated content of the path, oldest first. A sheet may be reused for each card."""
    placements: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The capture override fields that the path set, by the key of the override record."""
    record_ranges: list[list[int]] = field(default_factory=list)
    """The first and last ids of the other records that each import wrote."""

    def merge(self, other: "ImportProvenance") -> "ImportProvenance":
        return ImportProvenance(
            sorted({*self.decision_ids, *other.decision_ids}),
            self.row_sets + [rows for rows in other.row_sets if rows not in self.row_sets],
            self.placements | other.placements,
            self.record_ranges + [ids for ids in other.record_ranges if ids not in self.record_ranges],
        )


def load_provenance(lake: Lake, file: Path) -> ImportProvenance:
    return _parse_record(lake, file, lake.store.get_record(IMPORTED_FILE_RECORD, _encode_path(lake, file)) or {})


def load_all_provenance(lake: Lake) -> dict[Path, ImportProvenance]:
    """Return the provenance of every imported path, whichever operating system it was imported on."""
    files: dict[Path, ImportProvenance] = {}
    for key, value in lake.store.get_records(IMPORTED_FILE_RECORD).items():
        path = lake.layout.resolve_stored_path(os.fsdecode(unquote_to_bytes(_URI_SCHEME.sub("", key))))
        files[path] = files.get(path, ImportProvenance()).merge(_parse_record(lake, path, value))
    return files


def save_provenance(lake: Lake, file: Path, provenance: ImportProvenance) -> None:
    value = asdict(provenance) | {"row_sets": [sorted(rows, key=to_canonical_json) for rows in provenance.row_sets]}
    lake.store.put_records(IMPORTED_FILE_RECORD, {_encode_path(lake, file): value if any(value.values()) else None})


def _parse_record(lake: Lake, file: Path, value: dict[str, Any] | list[str]) -> ImportProvenance:
    if isinstance(value, list):
        return _infer_provenance(lake, file, value)
    provenance = ImportProvenance(**value)
    provenance.row_sets = [{RowKey(*row) for row in rows} for rows in provenance.row_sets]
    return provenance


def _infer_provenance(lake: Lake, file: Path, picture_ids: Iterable[str]) -> ImportProvenance:
    """Reconstruct the provenance from a record of an older lake, which lists only `picture_ids`.

    The decisions of one import share a timestamp.
    """
    is_package = file.suffix.lower() == ".zip" or file.name == "datapackage.json" or file.is_dir()
    provenance = ImportProvenance()
    rows_by_time: dict[str, set[RowKey]] = {}
    for id_, decision, made_at, _ in lake.decisions.list_imported_for_pictures(list(picture_ids)):
        if decision.origin == file.name or (is_package and decision.source == FORMAT_NAME):
            provenance.decision_ids.append(id_)
            rows_by_time.setdefault(made_at, set()).add(RowKey(decision.picture_id, decision.picture_id))
    provenance.row_sets = list(rows_by_time.values())
    return provenance


def _encode_path(lake: Lake, file: Path) -> str:
    """Return a URI, which is relative for a file in the workspace."""
    file = file.resolve()
    return (
        quote(os.fsencode(lake.layout.to_stored_path(file))) if file.is_relative_to(lake.layout.root) else file.as_uri()
    )
