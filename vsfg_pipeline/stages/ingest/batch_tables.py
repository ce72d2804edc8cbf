"""Helpers shared by the ingest assets: listing a batch's pictures, and writing tables and failures."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.scan import ScanEntry
from vsfg_pipeline.stages.ingest.decoding.errors import (
    UNAVAILABLE_FILES_MESSAGE,
    FileUnavailableError,
    TransientDecodeError,
)
from vsfg_pipeline.stages.ingest.decoding.tasks import SourceFile
from vsfg_pipeline.stages.ingest.drives import is_reachable
from vsfg_pipeline.stages.ingest.file_records import iter_file_records
from vsfg_pipeline.utils.errors import UnreadableFileError, format_truncated_list

_ROWS_PER_CHUNK = 5000


class TableWriter:
    """Accumulates the rows of one output table in Arrow chunks, which take a tenth of the memory of dicts."""

    def __init__(self, context: BuildContext, name: str) -> None:
        self._context, self._name = context, name
        self._chunks: list[pa.Table] = []
        self._pending_rows: list[Mapping[str, Any]] = []

    def add(self, **row: Any) -> None:
        self._pending_rows.append(row | {"batch": self._context.batch.name})
        if len(self._pending_rows) >= _ROWS_PER_CHUNK:
            self._flush_pending_rows()

    def write(self) -> int:
        """Write the table, and return its row count."""
        self._flush_pending_rows()
        self._context.write_table(self._name, table := pa.concat_tables(self._chunks))
        return len(table)

    def _flush_pending_rows(self) -> None:
        self._chunks.append(pa.Table.from_pylist(self._pending_rows, self._context.spec.get_table(self._name).schema))
        self._pending_rows = []


def iter_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for chunk in table.to_batches(_ROWS_PER_CHUNK):
        yield from chunk.to_pylist()


def list_pictures(context: BuildContext) -> tuple[dict[str, SourceFile | None], set[str]]:
    """Return each picture's readable source file or None, by id, and the ids that are unreachable.

    A picture is unreachable if it lacks a file only because the batch directory cannot be opened. Pictures are ordered
    by aspect ratio, because each change of input shape slows the detector, and then by file path.
    """
    files_table = context.upstream.read_table("raw_media.files", ["picture_id", "status"])
    originals: dict[str, SourceFile | None] = {}
    present_ids = set()
    for row in iter_rows(files_table):
        if row["status"] != "failed":
            originals[row["picture_id"]] = None
        if row["status"] == "ok":
            present_ids.add(row["picture_id"])
    if not is_reachable(context.lake, context.batch):
        return originals, present_ids
    aspect_ratios = {}
    for record in iter_file_records(context.lake, context.batch.name):
        if record.present and record.picture_id in present_ids and not originals[record.picture_id]:
            entry = ScanEntry(os.fsdecode(record.file.encode()), record.facts["kind"], record.size, record.mtime_ns)
            originals[record.picture_id] = SourceFile(context.batch.directory, entry)
            aspect_ratios[record.picture_id] = record.facts["width"] / record.facts["height"]
    return {
        picture_id: originals[picture_id]
        for picture_id in sorted(originals, key=lambda picture_id: aspect_ratios.get(picture_id, 0))
    }, set()


def write_failures(context: BuildContext, problems: Mapping[str, UnreadableFileError]) -> None:
    """Write the failures table, and mark the build as unreachable or for retry if any problem is transient."""
    failures, unavailable_files = TableWriter(context, "failures"), []
    for picture_id, problem in problems.items():
        if isinstance(problem, FileUnavailableError):
            unavailable_files.append(str(problem))
        else:
            failures.add(picture_id=picture_id, stage=context.spec.name, problem=str(problem))
    failures.write()
    if unavailable_files and not is_reachable(context.lake, context.batch):
        context.mark_originals_unreachable()
    elif any(isinstance(problem, TransientDecodeError) for problem in problems.values()):
        context.mark_for_retry()
        context.notes += (
            [UNAVAILABLE_FILES_MESSAGE.format(names=format_truncated_list(unavailable_files))]
            if unavailable_files
            else []
        )
