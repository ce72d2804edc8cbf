"""Maintain the frames' reduced copies after a run: enforce the size budget, and backfill batches without copies."""

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.frame_copies import FrameCopies
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.utils.progress import track_progress

_EMPTY_FRAMES_SQL = """
SELECT picture_id, frame_ms FROM detections.frames
WHERE picture_id NOT IN (SELECT picture_id FROM crops.crops WHERE status = 'kept')
"""


def maintain_frame_copies(lake: Lake) -> list[str]:
    """Evict and backfill copies, and return notes for the user.

    Each batch is backfilled once, newest first, when its directory is reachable.
    """
    from vsfg_pipeline.stages.ingest.drives import is_reachable

    copies = FrameCopies(lake)
    copies.enforce_budget()
    notes, backfilled = copies.describe_evictions(), copies.list_backfilled_batches()
    for batch in reversed(lake.batches.list_all()) if lake.settings.keeping.frame_copies_gb else ():
        if batch.name not in backfilled and is_reachable(lake, batch):
            notes += _backfill_batch(lake, batch, copies)
    return notes


def _backfill_batch(lake: Lake, batch: Batch, copies: FrameCopies) -> list[str]:
    """Copy the unlabelled frames that have no kept crop. No detector runs, and nothing is evicted."""
    from vsfg_pipeline.stages.ingest.batch_tables import iter_rows, list_pictures
    from vsfg_pipeline.stages.ingest.detector_runner import detect_pictures
    from vsfg_pipeline.stages.ingest.frame_copy_writer import FrameCopyWriter

    assets = ("raw_media", "detections", "crops")
    snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(assets, batch.name, intact_only=True)
    if not all(map(snapshot.list_manifests, assets)):
        return []
    missing_ids = {
        row["picture_id"] for row in iter_rows(snapshot.query(_EMPTY_FRAMES_SQL)) if not copies.has_copy(**row)
    }
    missing_ids -= {record.decision.picture_id for record in lake.decisions.list_for_pictures("label", missing_ids)}
    originals = (
        list_pictures(BuildContext(lake, BUILD_SPECS["crops"], batch, snapshot, {}, None))[0] if missing_ids else {}
    )
    pending = [(picture_id, file) for picture_id, file in originals.items() if file and picture_id in missing_ids]
    writer = FrameCopyWriter(lake, has_subject=lambda *_: False, is_new=lambda _: False)
    for _ in track_progress(
        writer.collect_copies(detect_pictures(lake, pending, None)), "Copying unreviewed frames", len(pending)
    ):
        writer.flush()
        if writer.is_full:
            break
    copies.mark_backfilled(batch.name)
    if not writer.is_full:
        return []
    return [
        f"Some unreviewed frames of the batch '{batch.name}' have no reduced copy, because keeping.frame_copies_gb is "
        "used up. Review them before you wipe the card."
    ]
