"""Builds the `crops` asset: a row for every box, and the pixels of the kept boxes in the archive."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from vsfg_pipeline.lake.archive import Archive, DetectionSnapshot, StoredCrop, StoredDetection, StoredFrame
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.frame_copies import FrameCopies
from vsfg_pipeline.models.detection import Detection, FilterResult
from vsfg_pipeline.stages.ingest.assets import SUPERSEDED_DETECTION_RECORD
from vsfg_pipeline.stages.ingest.batch_tables import TableWriter, iter_rows, list_pictures, write_failures
from vsfg_pipeline.stages.ingest.box_selection import SelectedBox, select_boxes
from vsfg_pipeline.stages.ingest.decoding import crop_image
from vsfg_pipeline.stages.ingest.decoding.tasks import CropRequest, CropTask, extract_crops
from vsfg_pipeline.stages.ingest.drives import run_decode_tasks
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.progress import iter_timed_chunks, track_progress

NO_ORIGINAL = FilterResult("no_original", False, None)


class PictureCropPlan(NamedTuple):
    """A picture's id, with the detection recipe and the frames to crop."""

    id: str
    recipe: str
    frames: list[StoredFrame]


def build_crops(context: BuildContext) -> None:
    CropBuilder(context).build()


class CropBuilder:
    def __init__(self, context: BuildContext) -> None:
        self.context = context
        self.archive = Archive(context.lake)
        self.frame_copies = FrameCopies(context.lake)
        self.originals, self.unreachable_ids = list_pictures(context)
        self.decisions = _load_verdicts(context)
        self.crop_settings_digest = compute_digest(context.settings.crops.model_dump())
        self.problems: dict[str, UnreadableFileError] = {}
        self.decoded_count = 0

    def build(self) -> None:
        crops_writer, status_counts, picture_count = TableWriter(self.context, "crops"), Counter[str](), 0
        for chunk in iter_timed_chunks(
            track_progress(_iter_crop_plans(self.context), "Cropping", len(self.originals)), max_size=200
        ):
            picture_count += len(chunk)
            for picture_id, selected in self._process_chunk(chunk).items():
                signatures = self.archive.load_crop_signatures(
                    request.crop_id for request in _list_crop_requests(selected)
                )
                for crop_id, (frame_ms, detection, filter_result, vouched) in selected.items():
                    if filter_result.status == "kept" and crop_id not in signatures:
                        filter_result = NO_ORIGINAL
                    sharpness, signature = signatures.get(crop_id, (None, None))
                    status_counts[filter_result.status] += 1
                    crops_writer.add(
                        **detection._asdict() | detection.box._asdict() | filter_result._asdict(),
                        crop_id=crop_id,
                        picture_id=picture_id,
                        frame_ms=frame_ms,
                        vouched=vouched,
                        sharpness=sharpness,
                        signature=signature,
                    )
        write_failures(self.context, self.problems)
        box_count, kept_count = crops_writer.write(), status_counts.pop("kept", 0)
        self.context.counts = {
            "found": box_count,
            "kept": kept_count,
            "dropped": box_count - kept_count,
            "failed": len(self.problems),
        }
        self.context.counts |= {"decoded": self.decoded_count, "reused": picture_count - self.decoded_count}
        self.context.counts |= {f"dropped as {status}": count for status, count in sorted(status_counts.items())}

    def _process_chunk(self, chunk: list[PictureCropPlan]) -> dict[str, dict[str, SelectedBox]]:
        """Select and store the crops of `chunk`, and return the selected boxes by picture id and crop id.

        A picture whose original cannot be read falls back on its detection snapshot.
        """
        selected = {
            plan.id: self._select_boxes_by_crop_id(plan.id, plan.frames, self.crop_settings_digest) for plan in chunk
        }
        self._store_missing_crops([(plan.id, selected[plan.id]) for plan in chunk])
        changed_snapshots = {}
        for plan in chunk:
            previous = self.archive.load_detection_snapshot(self.context.batch.name, plan.id)
            if previous and (previous.frames != plan.frames or plan.id in self.decisions):
                self._record_superseded_detections(plan.id, previous.frames)
            if self.originals.get(plan.id) and plan.id not in self.problems:
                previous_crop_ids = (
                    previous.crop_ids if previous and previous.crop_settings_digest == self.crop_settings_digest else []
                )
                crop_ids = sorted(
                    {*previous_crop_ids, *(request.crop_id for request in _list_crop_requests(selected[plan.id]))}
                )
                snapshot = DetectionSnapshot(plan.recipe, plan.frames, self.crop_settings_digest, crop_ids)
                if snapshot != previous:
                    changed_snapshots[plan.id] = snapshot
            else:
                fallback = self._select_from_snapshot(plan.id, previous) if previous else {}
                if plan.id in self.unreachable_ids and fallback != selected[plan.id]:
                    self.context.mark_originals_unreachable()
                selected[plan.id] = fallback
        self.archive.save_detection_snapshots(self.context.batch.name, changed_snapshots)
        return selected

    def _record_superseded_detections(self, picture_id: str, frames: list[StoredFrame]) -> None:
        """Record the person and vehicle scores in `frames`.

        Another detector, an import or a verdict can remove a person box, and the picture must then stay withheld.
        """
        scores: dict[str, float] = {}
        for _, detection, filter_result, _ in select_boxes(frames, [], self.context.settings.subjects):
            if detection.source == "detector" and filter_result.status == detection.category:
                scores[detection.category] = max(
                    Detection(*detection[:4]).confidence, scores.get(detection.category, 0)
                )
        if scores:
            store = self.context.lake.store
            recorded_scores = store.get_record(SUPERSEDED_DETECTION_RECORD, picture_id) or {}
            max_scores = {category: max(score, recorded_scores.get(category, 0)) for category, score in scores.items()}
            store.put_records(SUPERSEDED_DETECTION_RECORD, {picture_id: recorded_scores | max_scores})

    def _select_boxes_by_crop_id(
        self, picture_id: str, frames: list[StoredFrame], crop_settings_digest: str
    ) -> dict[str, SelectedBox]:
        selected_boxes = select_boxes(frames, self.decisions.get(picture_id, []), self.context.settings.subjects)
        return {
            compute_digest(picture_id, selected.frame_ms, selected.detection.box, crop_settings_digest): selected
            for selected in selected_boxes
        }

    def _select_from_snapshot(self, picture_id: str, snapshot: DetectionSnapshot) -> dict[str, SelectedBox]:
        """Select boxes from `snapshot`. A kept box without a stored crop is cropped from the frame copy, if any."""
        stored, selected = set(snapshot.crop_ids), {}
        candidates = self._select_boxes_by_crop_id(picture_id, snapshot.frames, snapshot.crop_settings_digest)
        for crop_id, selected_box in candidates.items():
            if crop_id in stored or selected_box.filter_result.status != "kept":
                selected[crop_id] = selected_box
            elif copy_crop_id := self._crop_from_frame_copy(picture_id, crop_id, selected_box):
                selected[copy_crop_id] = selected_box
            else:
                selected[crop_id] = selected_box._replace(filter_result=NO_ORIGINAL)
        return selected

    def _crop_from_frame_copy(self, picture_id: str, crop_id: str, selected_box: SelectedBox) -> str | None:
        """Store a crop from the frame's reduced copy and return its id, or None if there is no copy.

        The id differs from `crop_id`, so the crop is replaced when the original becomes available again.
        """
        from vsfg_pipeline.stages.ingest.decoding.crop_signature import create_crop_describer

        copy_crop_id, box = compute_digest(crop_id, "frame copy"), selected_box.detection.box
        if not self.archive.load_crop_signatures([copy_crop_id]):
            if not (image := self.frame_copies.read_image(picture_id, selected_box.frame_ms)):
                return None
            jpeg = crop_image.encode_crop(image, box, self.context.settings.crops)
            self.archive.save_crops([StoredCrop(copy_crop_id, *create_crop_describer(image, None)(box), jpeg)])
        return copy_crop_id

    def _store_missing_crops(self, selections: list[tuple[str, dict[str, SelectedBox]]]) -> None:
        """Extract and store the kept crops that are missing from the archive."""
        stored = self.archive.load_crop_signatures(
            request.crop_id for _, selected in selections for request in _list_crop_requests(selected)
        )
        tasks = []
        for picture_id, selected in selections:
            requests = [request for request in _list_crop_requests(selected) if request.crop_id not in stored]
            if requests and (original := self.originals.get(picture_id)):
                tasks.append(CropTask(picture_id, original, requests, self.context.settings.crops))
        self.decoded_count += len(tasks)
        for replies in iter_timed_chunks(run_decode_tasks(self.context.lake, extract_crops, tasks)):
            self.problems |= {
                task.picture_id: reply for task, reply in replies if isinstance(reply, UnreadableFileError)
            }
            self.archive.save_crops(
                StoredCrop(*crop) for _, reply in replies if isinstance(reply, list) for crop in reply
            )


def _list_crop_requests(selected: dict[str, SelectedBox]) -> list[CropRequest]:
    return [
        CropRequest(selected_box.frame_ms, selected_box.detection.box, crop_id)
        for crop_id, selected_box in selected.items()
        if selected_box.filter_result.status == "kept"
    ]


def _load_verdicts(context: BuildContext) -> dict[str, list[Decision]]:
    """Return each picture's verdicts in ascending precedence: imported before review, then older before newer."""
    verdicts_by_picture = defaultdict(list)
    records = context.lake.decisions.list_active("verdict", context.batch.name)
    for record in sorted(records, key=lambda record: (record.decision.source == REVIEW_SOURCE, record.id)):
        verdicts_by_picture[record.decision.picture_id].append(record.decision)
    return verdicts_by_picture


def _iter_crop_plans(context: BuildContext) -> Iterator[PictureCropPlan]:
    """Yield each picture's frames and boxes, by a merge join of two tables sorted by picture id and frame time."""
    box_rows = iter_rows(context.upstream.read_table("detections.boxes"))
    box_row = next(box_rows, None)
    for (picture_id, recipe), frame_rows in groupby(
        iter_rows(context.upstream.read_table("detections.frames")), itemgetter("picture_id", "recipe")
    ):
        frames = [
            StoredFrame(frame_row["frame_ms"], frame_row["width"], frame_row["height"], frame_row["infrared"], [])
            for frame_row in frame_rows
        ]
        for frame in frames:
            while box_row and (box_row["picture_id"], box_row["frame_ms"]) == (picture_id, frame.frame_ms):
                frame.detections.append(
                    StoredDetection(
                        Box.from_row(box_row),
                        box_row["category"],
                        box_row["score"],
                        box_row["second_look"],
                        box_row["source"],
                    )
                )
                box_row = next(box_rows, None)
        yield PictureCropPlan(picture_id, recipe, frames)
