"""Reads the store's `files` table, which lists every picture a batch has held, and syncs it with the directory."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from filelock import FileLock

from vsfg_pipeline.lake.archive import Archive
from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.scan import ScanEntry, scan_directory
from vsfg_pipeline.lake.store import get_utc_timestamp, to_canonical_json
from vsfg_pipeline.stages.ingest.decoding.errors import (
    READER_VERSION,
    FileUnavailableError,
    RejectedFileError,
    TransientDecodeError,
)
from vsfg_pipeline.stages.ingest.decoding.tasks import FileIdentity, IdentifyTask, SourceFile, identify_file
from vsfg_pipeline.stages.ingest.drives import is_on_unmounted_drive, is_reachable, record_mounts, run_decode_tasks
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.progress import iter_timed_chunks, track_progress

SETTLE_SECONDS = 1.5
"""A file whose format has no end marker is accepted after this long without a write."""

ARRIVAL_TIME_FACT = "arrival"
"""The key in `FileRecord.facts` for the time of the sync that first found the picture in this batch."""

_ROW_CONDITION = "batch = ? AND file = ? AND picture_id = ?"


class FileRecord(NamedTuple):
    file: str
    picture_id: str
    size: int
    mtime_ns: int
    present: bool
    facts: dict[str, Any]
    """kind, width, height, camera_time, keywords, etc. A failed file has kind, problem and a placeholder id."""


@dataclass
class SyncResult:
    read_counts: Counter[str] = field(default_factory=Counter)
    """The number of files that were opened, by kind."""
    growing: list[str] = field(default_factory=list)
    """Files that are still being written."""
    unavailable: list[str] = field(default_factory=list)
    """Files whose drive is unavailable. Their rows are unchanged."""
    unsupported: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    is_new_card: bool = False
    """Whether new pictures were found and none of the earlier ones is still present."""


def iter_file_records(lake: Lake, batch: str) -> Iterator[FileRecord]:
    """Yield the records of `batch` in path order, fetching one page at a time."""
    query = (
        "SELECT file, picture_id, size, mtime_ns, present, facts FROM files"
        " WHERE batch = ? AND (file, picture_id) > (?, ?) ORDER BY file, picture_id LIMIT 2000"
    )
    last_key = ("", "")
    while rows := lake.store.fetch_all(query, (batch, *last_key)):
        for file, picture_id, size, mtime_ns, present, facts in rows:
            yield FileRecord(file, picture_id, size, mtime_ns, bool(present), json.loads(facts))
        last_key = rows[-1][:2]


def sync_files(lake: Lake, batch: Batch) -> SyncResult | None:
    """Read new and changed files, and mark removed ones as missing. Return None if the directory is unreachable."""
    with FileLock(lake.layout.get_lock_path("files", batch.name)):
        sync_result = SyncResult()
        pending_tasks = list_identify_tasks(lake, batch, sync_result)
        # Checked after the listing, so that a drive unplugged during it changes nothing.
        if not is_reachable(lake, batch):
            return None
        record_mounts(lake, batch, pending_tasks)
        removed_files, unlisted_prefixes = [], tuple(sync_result.unlisted)
        arrival_time, previous_count, listed_count = get_utc_timestamp(), 0, len(pending_tasks)
        for record in iter_file_records(lake, batch.name):
            previous_count += 1
            if not record.present:
                continue
            if record.file not in pending_tasks and (
                record.file.startswith(unlisted_prefixes) or is_on_unmounted_drive(lake, batch, record.file)
            ):
                sync_result.unavailable.append(record.file)
            elif record.file in pending_tasks and _is_current(record, pending_tasks[record.file]):
                del pending_tasks[record.file]
            else:
                removed_files.append((record.file, record.picture_id, "problem" in record.facts))
        _mark_missing(lake, batch, removed_files)
        has_earlier_files, new_count = len(pending_tasks) < listed_count, 0
        for chunk in iter_timed_chunks(
            _iter_stable_records(_identify_files(lake, list(pending_tasks.values()), sync_result), sync_result)
        ):
            with lake.store.transaction():
                for record in chunk:
                    is_new = _insert_record(lake, batch, record, arrival_time)
                    new_count += is_new and "problem" not in record.facts
                    has_earlier_files |= not is_new
        sync_result.is_new_card = bool(previous_count and new_count) and not has_earlier_files
        if not pending_tasks.keys().isdisjoint(sync_result.unavailable):
            _mark_present(lake, batch, removed_files)
        return sync_result if is_reachable(lake, batch) else None


def list_identify_tasks(lake: Lake, batch: Batch, sync_result: SyncResult) -> dict[str, IdentifyTask]:
    """Return a task per photo and clip, by path, with its sidecar: IMG.JPG.xmp (digiKam) or IMG.xmp (Lightroom)."""
    entries = list(scan_directory(batch.directory))
    sidecars = {entry.file[:-4].lower(): entry for entry in entries if entry.kind == "sidecar"}
    sync_result.unsupported = [_to_storable_path(entry.file) for entry in entries if entry.kind == "unsupported"]
    sync_result.unlisted = [_to_storable_path(entry.file) for entry in entries if entry.kind == "unlisted"]
    return {
        _to_storable_path(entry.file): IdentifyTask(
            SourceFile(batch.directory, entry),
            sidecars.get(entry.file.lower()) or sidecars.get(entry.file.lower().rpartition(".")[0]),
            lake.settings.limits,
        )
        for entry in entries
        if entry.kind in ("photo", "clip")
    }


def _to_storable_path(file: str) -> str:
    """Return `file` as valid UTF-8 text that does not depend on the locale."""
    return os.fsencode(file).decode(errors="backslashreplace")


def get_sidecar_signature(sidecar: ScanEntry | None) -> list[int] | None:
    return [sidecar.size, sidecar.mtime_ns] if sidecar else None


def _is_current(record: FileRecord, task: IdentifyTask) -> bool:
    """Return whether `record` is still valid: the file and sidecar are unchanged, and any failure is permanent."""
    entry, facts = task.original.entry, record.facts
    stored_signature = record.size, record.mtime_ns, facts.get("sidecar")
    is_unchanged = stored_signature == (entry.size, entry.mtime_ns, get_sidecar_signature(task.sidecar))
    is_permanent = not facts.get("passing") and not facts.get("refused") and facts.get("reader") == READER_VERSION
    return is_unchanged and ("problem" not in facts or is_permanent)


def _identify_files(
    lake: Lake, tasks: list[IdentifyTask], sync_result: SyncResult
) -> Iterator[tuple[SourceFile, FileRecord, bool]]:
    """Identify each file, and yield its source, its record and whether its format shows that it is complete."""
    replies = run_decode_tasks(lake, identify_file, tasks)
    for task, reply in track_progress(((task, reply) for task, reply in replies if reply), "Reading files", len(tasks)):
        entry = task.original.entry
        file = _to_storable_path(entry.file)
        if isinstance(reply, FileUnavailableError):
            _defer_file(task.original, file, sync_result)
            continue
        if file.encode() != os.fsencode(entry.file):
            reply = UnreadableFileError("The file name is not valid UTF-8. Rename it.")
        if isinstance(reply, UnreadableFileError):
            retry_facts = {
                "passing": isinstance(reply, TransientDecodeError),
                "refused": isinstance(reply, RejectedFileError),
                "reader": READER_VERSION,
            }
            reply = FileIdentity(
                compute_digest("unreadable", file), {"problem": str(reply), **retry_facts}, is_intact=False
            )
        sync_result.read_counts[entry.kind] += 1
        facts = reply.facts | {"kind": entry.kind, "sidecar": get_sidecar_signature(task.sidecar)}
        record = FileRecord(file, reply.picture_id, entry.size, entry.mtime_ns, True, facts)
        yield task.original, record, reply.is_intact


def _iter_stable_records(
    identified_files: Iterable[tuple[SourceFile, FileRecord, bool]], sync_result: SyncResult
) -> Iterator[FileRecord]:
    """Yield the records of files that have stopped changing. Wait only for recent files that may be incomplete."""

    def iter_after_waiting() -> Iterator[tuple[SourceFile, FileRecord]]:
        recent_files = []
        for original, record, is_intact in identified_files:
            if is_intact or abs(_get_age_seconds(record)) > SETTLE_SECONDS:
                yield original, record
            else:
                recent_files.append((original, record))
        if recent_files:
            time.sleep(max(SETTLE_SECONDS - min(_get_age_seconds(record) for _, record in recent_files), 0))
        yield from recent_files

    for original, record in iter_after_waiting():
        if original.is_unchanged():
            yield record
        else:
            _defer_file(original, record.file, sync_result)


def _defer_file(original: SourceFile, file: str, sync_result: SyncResult) -> None:
    is_growing = os.path.exists(original.path) and not original.is_unchanged()
    (sync_result.growing if is_growing else sync_result.unavailable).append(file)


def _get_age_seconds(record: FileRecord) -> float:
    return time.time() - record.mtime_ns / 1e9


def _mark_missing(lake: Lake, batch: Batch, removed_files: list[tuple[str, str, bool]]) -> None:
    """Mark the rows of `removed_files` as missing. Delete the row of a file that was never decoded."""
    archive = Archive(lake)
    for chunk in iter_timed_chunks(removed_files):
        with lake.store.transaction() as store:
            for file, picture_id, has_failed in chunk:
                should_delete = has_failed or archive.has_always_failed(picture_id)
                statement = "DELETE FROM files" if should_delete else "UPDATE files SET present = 0"
                store.execute(f"{statement} WHERE {_ROW_CONDITION}", (batch.name, file, picture_id))


def _mark_present(lake: Lake, batch: Batch, removed_files: list[tuple[str, str, bool]]) -> None:
    """Mark `removed_files` as present until a complete sync: an unread file may be one of them, moved or tagged."""
    lake.store.execute_many(
        "UPDATE files SET present = 1 WHERE batch = ?1 AND file = ?2 AND picture_id = ?3"
        " AND NOT EXISTS (SELECT 1 FROM files WHERE batch = ?1 AND file = ?2 AND present)",
        ((batch.name, file, picture_id) for file, picture_id, _ in removed_files),
    )


def _insert_record(lake: Lake, batch: Batch, record: FileRecord, arrival_time: str) -> bool:
    """Insert `record`, and return whether its picture is new to the batch.

    A missing row of the same picture, at this path or with the same capture time, means it was restored or moved.
    """
    with lake.store.transaction() as store:
        missing_row = store.execute(
            "SELECT file, facts FROM files INDEXED BY files_by_picture"
            " WHERE picture_id = ?1 AND batch = ?2 AND NOT present"
            " AND (file = ?3 OR json_extract(facts, '$.camera_time') IS ?4) ORDER BY file != ?3, file LIMIT 1",
            (record.picture_id, batch.name, record.file, record.facts.get("camera_time")),
        ).fetchone()
        if missing_row:
            store.execute(
                f"DELETE FROM files WHERE {_ROW_CONDITION}", (batch.name, missing_row["file"], record.picture_id)
            )
        facts = record.facts | {
            ARRIVAL_TIME_FACT: json.loads(missing_row["facts"]).get(ARRIVAL_TIME_FACT, "")
            if missing_row
            else arrival_time
        }
        store.execute(
            "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", (batch.name, *record[:-1], to_canonical_json(facts))
        )
    return not missing_row
