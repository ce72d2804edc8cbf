"""Builds the `detections` asset: each picture's frames and boxes, from the detector or from an import."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from vsfg_pipeline.lake.archive import Archive, StoredDetection, StoredFrame
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.models.detection import Detection, filter_detections, get_detector_key
from vsfg_pipeline.stages.ingest.batch_tables import TableWriter, list_pictures, write_failures
from vsfg_pipeline.stages.ingest.decoding.errors import RejectedFileError, TransientDecodeError
from vsfg_pipeline.stages.ingest.detector_runner import detect_pictures
from vsfg_pipeline.stages.ingest.frame_copy_writer import FrameCopyWriter
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.progress import iter_timed_chunks, track_progress


def build_detections(context: BuildContext) -> None:
    archive, imported = Archive(context.lake), _load_imported_boxes(context)
    originals, unreachable_ids = list_pictures(context)
    detector_key = get_detector_key(context.settings.detector)

    def compute_recipe(picture_id: str) -> str:
        """Return a digest of the settings that affect the picture's stored frames. Sampling affects only clips."""
        sampling = context.settings.video.every_seconds if picture_id in clip_ids else None
        return compute_digest(None if picture_id in imported else detector_key, sampling)

    def has_subject(picture_id: str, frame: StoredFrame) -> bool:
        frame_copy = frame._replace(detections=[*frame.detections])
        merged = _merge_imported_boxes([frame_copy], imported.get(picture_id, []), picture_id in clip_ids)[0]
        boxes = [Detection(*detection[:4]) for detection in merged.detections]
        filter_results = filter_detections(boxes, frame.width, frame.height, context.settings.subjects)
        return any(result.status == "kept" for result in filter_results)

    clip_ids = set(_iter_clip_ids(context))
    writer = FrameCopyWriter(
        context.lake,
        has_subject,
        lambda picture_id: not archive.load_detection_snapshot(context.batch.name, picture_id),
    )
    pending = [
        (picture_id, file)
        for picture_id, file in originals.items()
        if file and not archive.has_detections(picture_id, compute_recipe(picture_id))
    ]
    results = chain(
        detect_pictures(context.lake, [picture for picture in pending if picture[0] in imported], None),
        detect_pictures(context.lake, [picture for picture in pending if picture[0] not in imported], detector_key),
    )
    problems: dict[str, UnreadableFileError] = {}
    for chunk in iter_timed_chunks(track_progress(writer.collect_copies(results), "Detecting", len(pending))):
        writer.flush()
        problems |= {
            picture_id: result
            for picture_id, result in chunk
            if isinstance(result, TransientDecodeError | RejectedFileError)
        }
        archive.save_detections(
            (picture_id, compute_recipe(picture_id), str(result) if isinstance(result, UnreadableFileError) else result)
            for picture_id, result in chunk
            if picture_id not in problems
        )

    frames_writer, boxes_writer, outdated_count = TableWriter(context, "frames"), TableWriter(context, "boxes"), 0
    for picture_id, original in originals.items():
        expected_recipe = compute_digest(compute_recipe(picture_id), imported.get(picture_id))
        is_unreachable = picture_id in unreachable_ids
        is_cache_valid = original or (is_unreachable and archive.has_always_failed(picture_id))
        stored = archive.load_detections(picture_id, compute_recipe(picture_id)) if is_cache_valid else None
        if isinstance(stored, list):
            actual_recipe = expected_recipe
            picture_frames = _merge_imported_boxes(stored, imported.get(picture_id, []), picture_id in clip_ids)
        else:
            snapshot = archive.load_detection_snapshot(context.batch.name, picture_id)
            actual_recipe, picture_frames = (snapshot.recipe, snapshot.frames) if snapshot else ("", [])
            if stored:
                problems[picture_id] = UnreadableFileError(stored)
        is_outdated = actual_recipe != expected_recipe
        outdated_count += is_outdated and bool(picture_frames)
        if is_outdated and is_unreachable and not stored:
            context.mark_originals_unreachable()
        for frame in picture_frames:
            frames_writer.add(**frame._asdict(), picture_id=picture_id, outdated=is_outdated, recipe=actual_recipe)
            for detection in frame.detections:
                boxes_writer.add(
                    **detection._asdict(), **detection.box._asdict(), picture_id=picture_id, frame_ms=frame.frame_ms
                )

    write_failures(context, problems)
    context.notes += writer.copies.describe_evictions()
    context.counts = {
        "frames": frames_writer.write(),
        "found": boxes_writer.write(),
        "failed": len(problems),
        "decoded": len(pending),
    }
    context.counts |= {"reused": len(originals) - len(pending), "imported": len(imported), "outdated": outdated_count}


def _iter_clip_ids(context: BuildContext) -> Iterator[str]:
    files = context.upstream.read_table("raw_media.files", ["picture_id", "kind"]).to_pydict()
    return (picture_id for picture_id, kind in zip(*files.values(), strict=True) if kind == "clip")


def _load_imported_boxes(context: BuildContext) -> dict[str, list[Decision]]:
    """Return each picture's box decisions from the most recent import file that mentions it."""
    by_origin: dict[tuple[str, str, str], list[Decision]] = defaultdict(list)
    latest = {}
    for record in context.lake.decisions.list_active("box", context.batch.name):
        decision = record.decision
        latest[decision.picture_id] = by_origin[decision.picture_id, decision.source, decision.origin]
        latest[decision.picture_id].append(decision)
    return latest


def _merge_imported_boxes(frames: list[StoredFrame], imported: Sequence[Decision], is_clip: bool) -> list[StoredFrame]:
    """Add the `imported` boxes to `frames`. A frame that was not sampled copies the nearest frame's properties."""
    frames_by_time = {frame.frame_ms: frame for frame in frames}
    for decision in imported:
        if decision.box:
            frame_ms = (decision.frame_ms or 0) if is_clip else 0
            if frame_ms not in frames_by_time:
                nearest = min(frames, key=lambda frame: abs(frame.frame_ms - frame_ms))
                frames_by_time[frame_ms] = nearest._replace(frame_ms=frame_ms, detections=[])
            frames_by_time[frame_ms].detections.append(parse_imported_detection(decision, decision.box))
    return [frame._replace(detections=_deduplicate_detections(frame.detections)) for frame in frames_by_time.values()]


def parse_imported_detection(decision: Decision, box: Box) -> StoredDetection:
    score = decision.value.get("score")
    clipped = Box.from_corners(box.x, box.y, box.x + box.w, box.y + box.h)
    return StoredDetection(
        clipped, decision.value.get("category", "animal"), 1.0 if score is None else score, None, decision.source
    )


def _deduplicate_detections(detections: list[StoredDetection]) -> list[StoredDetection]:
    """Keep the highest-scoring detection for each box and category, and drop boxes with zero area."""
    by_box_and_category = {
        (detection.box, detection.category): detection
        for detection in sorted(detections, key=lambda detection: detection.score)
        if detection.box.area > 0
    }
    return list(by_box_and_category.values())
