"""The tasks that a decoder process runs on a file: identify it, sample its frames and extract its crops."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

from PIL import Image, ImageChops

from vsfg_pipeline.config.ingest import CropSettings, LimitSettings
from vsfg_pipeline.lake.scan import ScanEntry
from vsfg_pipeline.stages.ingest.decoding import crop_image, metadata, photos
from vsfg_pipeline.stages.ingest.decoding.errors import TransientDecodeError
from vsfg_pipeline.stages.ingest.decoding.picture_id import SELF_TERMINATING_FORMATS, compute_photo_id
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.hashing import compute_digest

# Limits are enforced only when a file is first identified.
_NO_LIMITS = LimitSettings(megapixels=1e9)
COPY_SIDE = 1024
"""The long side of a frame's reduced copy, in pixels."""
MIN_COPY_SIDE = 800
"""A photo that was decoded for the detector at this size or more is not decoded larger for its copy."""
COPY_QUALITY = 80


class SourceFile(NamedTuple):
    directory: Path
    entry: ScanEntry

    @property
    def path(self) -> Path:
        return self.directory / self.entry.file

    def is_unchanged(self) -> bool:
        try:
            stat = self.path.stat()
        except OSError:
            return False
        return (stat.st_size, stat.st_mtime_ns) == (self.entry.size, self.entry.mtime_ns)


class IdentifyTask(NamedTuple):
    original: SourceFile
    sidecar: ScanEntry | None
    limits: LimitSettings


class FileIdentity(NamedTuple):
    picture_id: str
    facts: dict[str, Any]
    is_intact: bool
    """Whether the file's format shows that it is completely written."""


def identify_file(task: IdentifyTask) -> Iterator[FileIdentity]:
    path = task.original.path
    if task.original.entry.kind == "clip":
        from vsfg_pipeline.stages.ingest.decoding import clips

        with clips.open_clip(path) as clip:
            facts = clips.read_clip_header(clip, task.limits) | metadata.read_clip_tags(
                clips.get_video_stream(clip).metadata | clip.metadata
            )
        with clips.open_clip(path) as clip:
            stream_digest = clips.compute_stream_digest(clip, [clips.get_video_stream(clip)])
        picture_id, is_intact = compute_digest(stream_digest, facts["rotation"]), False
    else:
        with photos.open_photo(path, task.limits) as photo:
            width, height = photos.get_upright_size(photo)
            facts = {"width": width, "height": height} | metadata.read_photo_tags(photo)
            picture_id, is_intact = compute_photo_id(path, photo), photo.format in SELF_TERMINATING_FORMATS
    if task.sidecar:
        try:
            xmp = (task.original.directory / task.sidecar.file).read_bytes()
            facts["keywords"] = metadata.parse_xmp_keywords(xmp) or facts["keywords"]
        except (OSError, ParseError, ValueError, LookupError) as error:
            facts |= {"sidecar_problem": getattr(error, "strerror", str(error)), "passing": isinstance(error, OSError)}
    yield FileIdentity(picture_id, facts, is_intact)


class SampleTask(NamedTuple):
    picture_id: str
    original: SourceFile
    every_seconds: float
    long_side: int


class SampledFrame(NamedTuple):
    frame_ms: int
    width: int
    height: int
    infrared: bool
    image: Image.Image
    copy_jpeg: bytes
    """The frame's reduced copy."""


def sample_frames(task: SampleTask) -> Iterator[SampledFrame]:
    with _require_unchanged(task.original) as path:
        frames: Iterable[tuple[int, list[photos.DecodedImage]]]
        if task.original.entry.kind == "clip":
            from vsfg_pipeline.stages.ingest.decoding import clips

            frames = clips.iter_sampled_frames(path, task.every_seconds, (task.long_side, COPY_SIDE))
        else:
            frames = [(0, _decode_photo(path, task.long_side))]
        for frame_ms, ((image, width, height), copy_source) in frames:
            yield SampledFrame(frame_ms, width, height, is_infrared(image), image, _encode_copy(copy_source.image))


def _decode_photo(path: Path, long_side: int) -> list[photos.DecodedImage]:
    """Decode once, and return the photo at the scale for `long_side` and at the scale for its reduced copy."""
    with photos.open_photo(path, _NO_LIMITS) as photo:
        size = photos.get_upright_size(photo)
        detector_factor = copy_factor = photos.compute_reduction_factor(max(size), long_side)
        if long_side < MIN_COPY_SIDE:
            copy_factor = photos.compute_reduction_factor(max(size), COPY_SIDE)
        image = photos.decode_pixels(photo, copy_factor)
    reduced = image.reduce(detector_factor // copy_factor) if detector_factor > copy_factor else image
    return [photos.DecodedImage(reduced, *size), photos.DecodedImage(image, *size)]


def _encode_copy(image: Image.Image) -> bytes:
    if (scale := COPY_SIDE / max(image.size)) < 1:
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        image = image.resize(size, Image.Resampling.HAMMING)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=COPY_QUALITY)
    return jpeg.getvalue()


def is_infrared(image: Image.Image) -> bool:
    """Return whether 99% of `image` is gray, ignoring the top and bottom where info bars are. The 1% allows a logo."""
    samples = image.resize(
        (48, 32), Image.Resampling.NEAREST, (0, image.height * 0.15, image.width, image.height * 0.85)
    )
    red, green, blue = samples.split()
    chroma = ImageChops.lighter(ImageChops.difference(red, green), ImageChops.difference(blue, green))
    return sum(chroma.histogram()[:4]) >= 0.99 * samples.width * samples.height


class CropRequest(NamedTuple):
    frame_ms: int
    box: Box
    crop_id: str


class CropTask(NamedTuple):
    picture_id: str
    original: SourceFile
    requests: list[CropRequest]
    settings: CropSettings


def extract_crops(task: CropTask) -> Iterator[list[tuple[str, float, bytes, bytes]]]:
    """Yield one list per frame with the id, sharpness, signature and JPEG of each requested crop."""
    from vsfg_pipeline.stages.ingest.decoding.crop_signature import create_crop_describer

    def iter_crops(
        pairs: Iterable[tuple[Image.Image, CropRequest]], quantization: list[int] | None
    ) -> Iterator[tuple[str, float, bytes, bytes]]:
        describers_by_size = {}
        for image, request in pairs:
            if image.size not in describers_by_size:
                describers_by_size[image.size] = create_crop_describer(image, quantization)
            yield (
                request.crop_id,
                *describers_by_size[image.size](request.box),
                crop_image.encode_crop(image, request.box, task.settings),
            )

    with _require_unchanged(task.original) as path:
        if task.original.entry.kind == "clip":
            from vsfg_pipeline.stages.ingest.decoding import clips

            for frame_ms, image in clips.read_frames_at(path, {request.frame_ms for request in task.requests}):
                yield list(
                    iter_crops(((image, request) for request in task.requests if request.frame_ms == frame_ms), None)
                )
        else:
            with photos.open_photo(path, _NO_LIMITS) as photo:
                quantization = getattr(photo, "quantization", {}).get(0)
            images = crop_image.iter_scaled_images(
                path, [request.box for request in task.requests], task.settings, _NO_LIMITS
            )
            yield list(iter_crops(zip(images, task.requests, strict=True), quantization))


@contextmanager
def _require_unchanged(original: SourceFile) -> Iterator[Path]:
    """Yield the path, and raise TransientDecodeError if the file differs from its scan entry before or after.

    Results are stored permanently under the picture id, so the file must still be that picture.
    """

    def check_unchanged() -> None:
        if not original.is_unchanged():
            raise TransientDecodeError("The file changed or was removed while the batch was being read.")

    check_unchanged()
    try:
        yield original.path
    finally:
        check_unchanged()
