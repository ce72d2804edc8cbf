"""Decodes files and runs the detector on their frames, in this process or on a cluster."""

import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from PIL import Image

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.lake.archive import StoredDetection, StoredFrame
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models.detection import Detection, Detector, get_detector_key, load_detector
from vsfg_pipeline.models.runtime.cluster import map_on_cluster
from vsfg_pipeline.stages.ingest.decoding.errors import DecoderCrashError
from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import map_in_subprocesses
from vsfg_pipeline.stages.ingest.decoding.tasks import SampledFrame, SampleTask, SourceFile, sample_frames
from vsfg_pipeline.stages.ingest.drives import run_decode_tasks
from vsfg_pipeline.utils.errors import UnreadableFileError, VsfgError

IMPORTED_FRAME_SIDE = 128
"""The decode size of a picture with imported boxes, which only needs enough pixels for the infrared test."""
FILES_PER_TASK = {"photo": 16, "clip": 1}


class CopiedFrame(NamedTuple):
    """A frame's reduced copy. It is yielded before its picture's result, so a clip's copies are never all in memory."""

    frame: StoredFrame
    jpeg: bytes


PictureSource = tuple[str, SourceFile]
DetectionResult = tuple[str, CopiedFrame | list[StoredFrame] | UnreadableFileError]
DecodeFunction = Callable[[Iterable[SampleTask]], Iterator[tuple[SampleTask, Any]]]


class _NullDetector:
    """Detects nothing. It replaces the detector for pictures with imported boxes."""

    long_side = IMPORTED_FRAME_SIDE

    def detect(self, frames: Iterable[Image.Image]) -> Iterator[list[Detection]]:
        return ([] for _ in frames)


def detect_pictures(
    lake: Lake, pictures: Sequence[PictureSource], detector_key: str | None
) -> Iterator[DetectionResult]:
    """Yield each picture's frame copies, then its frames or its error. With `detector_key` None, detect no boxes."""
    settings = lake.settings
    detect_locally = partial(_stream_detections, settings, detector_key, partial(run_decode_tasks, lake, sample_frames))
    if not settings.cluster.scheduler:
        yield from detect_locally(pictures) if pictures else ()
        return
    originals, detect_remotely = dict(pictures), partial(_detect_on_worker, settings, detector_key)
    for kind, files_per_task in FILES_PER_TASK.items():
        pictures_of_kind = (picture for picture in pictures if picture[1].entry.kind == kind)
        for host, (picture_id, result) in map_on_cluster(
            settings.cluster, detect_remotely, pictures_of_kind, files_per_task
        ):
            # The error may be specific to the worker, so only a local retry can mark the file as failed.
            if isinstance(result, UnreadableFileError):
                worker_error, original = result, originals[picture_id]
                for _, result in detect_locally([(picture_id, original)]):
                    if isinstance(result, CopiedFrame):
                        yield picture_id, result
                if not isinstance(result, UnreadableFileError) and not isinstance(worker_error, DecoderCrashError):
                    raise VsfgError(
                        f"This computer can read {original.path}, and a Dask worker on {host} cannot: {worker_error} "
                        "Mount the directory at the same path on every worker, and let the worker's user read it."
                    )
            yield picture_id, result


def _detect_on_worker(
    settings: Settings, detector_key: str | None, pictures: Iterable[PictureSource]
) -> Iterator[tuple[str, DetectionResult]]:
    decode = partial(map_in_subprocesses, sample_frames, timeout_seconds=settings.limits.decode_seconds)
    return ((platform.node(), result) for result in _stream_detections(settings, detector_key, decode, pictures))


def _load_verified_detector(settings: Settings, detector_key: str | None) -> Detector:
    if detector_key is None:
        return _NullDetector()
    if get_detector_key(settings.detector) != detector_key:
        raise VsfgError(
            f"{settings.detector.weights} differs from the weights file that the run started with. "
            "Use the same file on every computer."
        )
    return load_detector(settings.detector, settings.runtime)


def _stream_detections(
    settings: Settings, detector_key: str | None, decode: DecodeFunction, pictures: Iterable[PictureSource]
) -> Iterator[DetectionResult]:
    """Run the frames of all `pictures` through the detector as one stream, and regroup the results by picture."""
    detector = _load_verified_detector(settings, detector_key)
    tasks = (SampleTask(*picture, settings.video.every_seconds, detector.long_side) for picture in pictures)
    pending_replies: deque[tuple[str, Any]] = deque()

    def iter_images() -> Iterator[Image.Image]:
        for task, reply in decode(tasks):
            pending_replies.append((task.picture_id, reply))
            if isinstance(reply, SampledFrame):
                yield reply.image

    frames: list[StoredFrame] = []
    # The extra iteration flushes the files that finish after the last frame.
    for detections in chain(detector.detect(iter_images()), [[]]):
        while pending_replies:
            picture_id, reply = pending_replies.popleft()
            if isinstance(reply, SampledFrame):
                frames.append(
                    StoredFrame(*reply[:4], [StoredDetection(*detection, "detector") for detection in detections])
                )
                yield picture_id, CopiedFrame(frames[-1], reply.copy_jpeg)
                break
            yield picture_id, reply or frames
            frames = []
