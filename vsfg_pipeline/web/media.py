"""Routes that serve crops and frames by id.

No file path is taken from a request, and every image is re-encoded, which strips its metadata.
"""

import io
import json
import threading
from functools import lru_cache
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc
from fastapi import APIRouter, HTTPException, Query, Response
from PIL import Image

from vsfg_pipeline.lake.archive import find_missing_crops, iter_crop_images
from vsfg_pipeline.lake.frame_copies import FrameCopies
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.ingest.decoding.clips import read_frames_at
from vsfg_pipeline.stages.ingest.decoding.crop_image import encode_crop, get_crop_region
from vsfg_pipeline.stages.ingest.decoding.photos import read_photo
from vsfg_pipeline.stages.labels.privacy import read_privacy
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.web.service import CurrentService, Service

router = APIRouter(prefix="/media", tags=["media"], default_response_class=Response)
_index_lock = threading.Lock()
_decode_slots = threading.Semaphore(CPU_COUNT)  # Bounds memory: a page requests dozens of full-size frames at once.
JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"image/jpeg": {}}}}


class MediaIndex:
    """The published crop and frame tables, cached in memory because each page requests many images."""

    def __init__(self, service: Service) -> None:
        with service.lock_snapshot() as snapshot:
            self.crops = snapshot.read_table("batch_ledger.crops", ["crop_id", "picture_id", "frame_ms", *Box._fields])
            self.frames = snapshot.read_table("batch_ledger.frames", ["picture_id", "frame_ms", "width", "height"])


def _get_media_index(service: Service) -> MediaIndex:
    with _index_lock:
        return _load_media_index(service, service.get_version("batch_ledger"))


@lru_cache(maxsize=1)
def _load_media_index(service: Service, version: object) -> MediaIndex:
    """Load the index. `version` is only the cache key."""
    return MediaIndex(service)


@router.get("/crops/{crop_id}", responses=JPEG_RESPONSES)
def get_crop_image(crop_id: str, service: CurrentService) -> Response:
    """Return the stored crop. A box that was not kept is cropped from the original or from its reduced copy."""
    return Response(_read_crop_jpeg(service, crop_id), media_type="image/jpeg")


@router.get("/frames/{picture_id}", responses=JPEG_RESPONSES)
def get_frame_image(
    picture_id: str,
    service: CurrentService,
    frame_ms: int = 0,
    size: Annotated[int, Query(ge=32, le=4096, description="The maximum length of the longer side, in pixels.")] = 1280,
) -> Response:
    """Return a photo, or one frame of a clip.

    If the original is unreachable, return its reduced copy, or else its crops on a gray background. The header
    `X-Made-From` is `original`, `copy` or `crops`.
    """
    if _find_rows(_get_media_index(service).frames, "picture_id", picture_id):
        _require_not_withheld(service, picture_id)
    return render_frame(service, picture_id, frame_ms, size)


def render_frame(service: Service, picture_id: str, frame_ms: int, size: int) -> Response:
    """Encode a frame without applying the privacy rule."""
    frames = _find_rows(_get_media_index(service).frames, "picture_id", picture_id)
    rows = [row for row in frames if row["frame_ms"] == frame_ms]
    if not rows:
        raise HTTPException(404, f"The lake has no frame at {frame_ms} ms of the picture {picture_id[:40]!r}.")
    with _decode_slots:
        original = _read_original(service.lake, picture_id, frame_ms, size)
        image = original or FrameCopies(service.lake).read_image(picture_id, frame_ms)
        jpeg = encode_jpeg(image or _compose_from_crops(service, rows[0], size), size)
    return Response(jpeg, 200, {"X-Made-From": "original" if original else "copy" if image else "crops"}, "image/jpeg")


def encode_jpeg(image: Image.Image, long_side: int) -> bytes:
    image.thumbnail((long_side, long_side))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return jpeg.getvalue()


def get_crop_row(service: Service, crop_id: str) -> dict[str, Any]:
    """Return the crop's row. Raise 404 if it does not exist, and 403 if its picture is withheld."""
    rows = _find_rows(_get_media_index(service).crops, "crop_id", crop_id)
    if not rows:
        raise HTTPException(404, f"The lake has no crop {crop_id[:40]!r}.")
    _require_not_withheld(service, rows[0]["picture_id"])
    return rows[0]


def _read_crop_jpeg(service: Service, crop_id: str) -> bytes:
    row, lake = get_crop_row(service, crop_id), service.lake
    try:
        return next(iter_crop_images(lake, [crop_id]))
    except VsfgError:
        box = Box.from_row(row)
    with _decode_slots:
        long_side = round(lake.settings.crops.size / max(box.w, box.h, 0.01))
        frame_key = row["picture_id"], row["frame_ms"]
        if image := _read_original(lake, *frame_key, long_side) or FrameCopies(lake).read_image(*frame_key):
            return encode_crop(image, box, lake.settings.crops)
    raise HTTPException(404, "This crop is not stored, and its original cannot be reached.")


def _find_rows(table: pa.Table, column: str, value: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = table.filter(pc.equal(table[column], value)).to_pylist()
    return rows


def _require_not_withheld(service: Service, picture_id: str) -> None:
    if service.lake.settings.service.show_people:
        return
    privacy = read_privacy(service.lake)
    if picture_id in privacy.withheld or not privacy.is_complete:
        raise HTTPException(403, "A person is in this picture, so it is not shown. See service.show_people.")


def _read_original(lake: Lake, picture_id: str, frame_ms: int, long_side: int) -> Image.Image | None:
    """Decode the frame from any file of the picture whose size and mtime are unchanged, or return None.

    The check matters because a reused card has a different picture at the same path.
    """
    query = "SELECT batch, file, size, mtime_ns, facts FROM files WHERE picture_id = ? AND present"
    for batch, file, size, mtime_ns, facts in lake.store.fetch_all(query, [picture_id]):
        try:
            path = lake.batches.get(batch).directory / file
            if ((stat := path.stat()).st_size, stat.st_mtime_ns) == (size, mtime_ns):
                if json.loads(facts)["kind"] == "clip":
                    return dict(read_frames_at(path, [frame_ms]))[frame_ms]
                return read_photo(path, long_side, lake.settings.limits).image
        except (OSError, VsfgError):
            continue
    return None


def _compose_from_crops(service: Service, frame: dict[str, Any], long_side: int) -> Image.Image:
    """Paste the frame's stored crops at their positions on a gray canvas, so that box coordinates stay valid."""
    lake = service.lake
    rows = _find_rows(_get_media_index(service).crops, "picture_id", frame["picture_id"])
    boxes = {row["crop_id"]: Box.from_row(row) for row in rows if row["frame_ms"] == frame["frame_ms"]}
    stored_ids = sorted(boxes.keys() - find_missing_crops(lake, list(boxes)), key=lambda crop_id: -boxes[crop_id].area)
    if not stored_ids:
        raise HTTPException(404, "The original cannot be reached, and no crop of it is stored.")
    scale = min(long_side / max(frame["width"], frame["height"]), 1)
    width, height = max(round(frame["width"] * scale), 1), max(round(frame["height"] * scale), 1)
    canvas = Image.new("RGB", (width, height), "#d9dcd6")
    for crop_id, jpeg in zip(stored_ids, iter_crop_images(lake, stored_ids), strict=True):
        region = get_crop_region(boxes[crop_id], lake.settings.crops)
        size = max(round(region.w * width), 1), max(round(region.h * height), 1)
        canvas.paste(Image.open(io.BytesIO(jpeg)).resize(size), (round(region.x * width), round(region.y * height)))
    return canvas
