"""Builds the `raw_media` asset: syncs a batch's file records and writes them as a table."""

from collections import Counter
from datetime import datetime

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.stages.ingest.batch_tables import TableWriter
from vsfg_pipeline.stages.ingest.decoding.errors import UNAVAILABLE_FILES_MESSAGE
from vsfg_pipeline.stages.ingest.file_records import SyncResult, iter_file_records, sync_files
from vsfg_pipeline.utils.errors import format_truncated_list


def build_raw_media(context: BuildContext) -> None:
    sync_result = sync_files(context.lake, context.batch)
    if sync_result is None:
        context.mark_originals_unreachable()
    files_writer, status_counts, bad_sidecars = TableWriter(context, "files"), Counter[str](), []
    for record in iter_file_records(context.lake, context.batch.name):
        facts = record.facts
        status = "failed" if "problem" in facts else "ok" if record.present else "missing"
        status_counts[status] += 1
        camera_time = facts.get("camera_time")
        files_writer.add(
            **facts
            | {
                "camera_time": camera_time and datetime.fromisoformat(camera_time),
                "keywords": facts.get("keywords", []),
            },
            file=record.file,
            picture_id=record.picture_id,
            status=status,
            stage=context.spec.name if status == "failed" else None,
        )
        if record.present and "sidecar_problem" in facts:
            bad_sidecars.append(f"{record.file} ({facts['sidecar_problem']})")
        if sync_result and record.present and facts.get("passing"):
            context.mark_for_retry()
    file_count, sync_result = files_writer.write(), sync_result or SyncResult()

    context.counts = {"found": file_count} | {status: status_counts[status] for status in ("ok", "failed", "missing")}
    context.counts |= {
        "read": sync_result.read_counts.total(),
        "decoded": sync_result.read_counts["clip"],
        "waiting": len(sync_result.growing),
    }
    context.counts |= {"unsupported": len(sync_result.unsupported)}
    files_by_note = {
        "Still being copied, so left for the next run: {names}.": sync_result.growing,
        UNAVAILABLE_FILES_MESSAGE: sync_result.unavailable,
        "{n} RAW or other unsupported files were skipped: {names}. Export them as JPEG.": sync_result.unsupported,
        "These directories could not be opened: {names}. Check their permissions.": sync_result.unlisted,
        "The XMP sidecars of these files could not be read: {names}. Write their tags again.": bad_sidecars,
    }
    context.notes = [
        note.format(n=len(names), names=format_truncated_list(names)) for note, names in files_by_note.items() if names
    ]
    if sync_result.is_new_card and context.batch.station:
        context.notes.append(
            f"Batch '{context.batch.name}' holds a new card, assumed to be from the previous card's station, "
            f"'{context.batch.station}'. To change that, run `vsfg add FOLDER --station NAME` before the card is wiped."
        )
    if sync_result.unlisted or sync_result.unavailable:
        context.mark_for_retry()
