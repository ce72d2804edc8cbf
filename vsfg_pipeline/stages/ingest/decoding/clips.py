"""Decodes video clips frame by frame."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.video.reformatter import Interpolation
from PIL import Image

from vsfg_pipeline.config.ingest import LimitSettings
from vsfg_pipeline.stages.ingest.decoding.errors import EMPTY_FILE_MESSAGE, RejectedFileError, translate_decoder_errors
from vsfg_pipeline.stages.ingest.decoding.photos import DecodedImage, check_size
from vsfg_pipeline.stages.ingest.decoding.subprocess_pool import send_heartbeat
from vsfg_pipeline.utils.errors import UnreadableFileError

# FFmpeg detects the format from the content, and would follow a playlist named .mp4 to other files or URLs.
_FFMPEG_OPTIONS = {
    "format_whitelist": "mov,avi,matroska,mpegts,mpeg,asf",
    "protocol_whitelist": "file",
    "export_xmp": "1",
}
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_TRUNCATED_MESSAGE = "The clip is truncated. Copy it from the card again."


@contextmanager
def open_clip(path: Path) -> Iterator[InputContainer]:
    with translate_decoder_errors():
        if not path.stat().st_size:
            raise UnreadableFileError(EMPTY_FILE_MESSAGE)
        try:
            clip = av.open(str(path), options=_FFMPEG_OPTIONS)
        except (ValueError, EOFError) as error:
            raise UnreadableFileError(
                "The file is not a clip in a supported format, or is truncated. Copy it again."
            ) from error
        with clip:
            if not clip.streams.video:
                raise UnreadableFileError("The file has no video stream.")
            if not all(stream.cctx for stream in clip.streams.video):
                raise UnreadableFileError("The clip's video codec is not supported. Convert it to H.264.")
            yield clip


def compute_stream_digest(clip: InputContainer, streams: Iterable[av.VideoStream]) -> str:
    """Return a digest of the encoded packets of `streams`, without decoding them. Metadata is excluded."""
    hasher = hashlib.sha256()
    for packet in clip.demux(*streams):
        if packet.is_corrupt:
            raise UnreadableFileError(_TRUNCATED_MESSAGE)
        hasher.update(packet)
        send_heartbeat()
    return hasher.hexdigest()


def read_clip_header(clip: InputContainer, limits: LimitSettings) -> dict[str, Any]:
    """Return the clip's upright size, rotation and frame rate. Raise RejectedFileError if it exceeds `limits`.

    The first frame is decoded, because the rotation is available only on a frame.
    """
    stream = get_video_stream(clip)
    minutes = (clip.duration or 0) / av.time_base / 60
    if minutes > limits.clip_minutes:
        raise RejectedFileError(
            f"The clip lasts {minutes:.4g} minutes and the limit is {limits.clip_minutes:g}. "
            "Raise limits.clip_minutes, or split it."
        )
    check_size(stream.cctx.width, stream.cctx.height, limits)
    _, first_frame = next(_iter_timed_frames(clip))
    width, height = _get_upright_size(clip, first_frame)
    return {"width": width, "height": height, "rotation": first_frame.rotation, "fps": float(stream.guessed_rate or 0)}


def get_video_stream(clip: InputContainer) -> av.VideoStream:
    """Return the video stream with the highest resolution. Some cameras add a preview stream."""
    return max(clip.streams.video, key=lambda stream: stream.cctx.width * stream.cctx.height)


def iter_sampled_frames(
    path: Path, every_seconds: float, long_sides: Sequence[int]
) -> Iterator[tuple[int, list[DecodedImage]]]:
    """Yield the time in milliseconds and first frame of each interval, downscaled to each of `long_sides`."""
    every_ms, last_interval = round(every_seconds * 1000), -1
    with open_clip(path) as clip:
        for frame_ms, frame in _iter_timed_frames(clip):
            if frame_ms // every_ms > last_interval:
                last_interval = frame_ms // every_ms
                yield frame_ms, [_to_upright_image(clip, frame, long_side) for long_side in long_sides]


def read_frames_at(path: Path, times: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
    """Yield each of `times` (milliseconds) in ascending order, with the nearest frame at full size."""
    with open_clip(path) as clip:
        frames = _iter_timed_frames(clip)
        before = after = next(frames)
        for target_ms in sorted(times):
            while after[0] < target_ms and (next_frame := next(frames, None)):
                before, after = after, next_frame
            _, nearest = min(after, before, key=lambda timed_frame: abs(timed_frame[0] - target_ms))
            yield target_ms, _to_upright_image(clip, nearest).image


def _iter_timed_frames(clip: InputContainer) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield each frame with its milliseconds since the first. Times increase even if the clip's timestamps do not."""
    stream = get_video_stream(clip)
    stream.cctx.thread_type = "SLICE"  # Frame threading would suppress the errors of a corrupt clip.
    interval = 1 / float(stream.guessed_rate or 25)
    start, seconds = None, -interval
    for frame in clip.decode(stream):
        if start is None:
            start = frame.time or 0.0
        timestamp = frame.time - start if frame.time is not None else -interval
        seconds = timestamp if timestamp > max(seconds, -1e-9) else seconds + interval
        send_heartbeat()
        yield round(seconds * 1000), frame
    if start is None:
        raise UnreadableFileError("The clip has no frames.")


def _get_upright_size(clip: InputContainer, frame: av.VideoFrame) -> tuple[int, int]:
    width = round(frame.width * (get_video_stream(clip).sample_aspect_ratio or 1))
    return (frame.height, width) if _count_quarter_turns(frame) % 2 else (width, frame.height)


def _count_quarter_turns(frame: av.VideoFrame) -> int:
    return round(frame.rotation / 90) % 4


def _to_upright_image(clip: InputContainer, frame: av.VideoFrame, long_side: int | None = None) -> DecodedImage:
    """Convert `frame` to upright RGB using its own format, range and size, which can change within a clip."""
    size, turns = _get_upright_size(clip, frame), _count_quarter_turns(frame)
    scale = min((long_side or max(size)) / max(size), 1)
    width, height = (max(round(side * scale), 1) for side in (size[::-1] if turns % 2 else size))
    rgb = frame.reformat(width, height, "rgb24", interpolation=_SCALING, threads=1)
    return DecodedImage(rgb.to_image().rotate(90 * turns, expand=True), *size)
