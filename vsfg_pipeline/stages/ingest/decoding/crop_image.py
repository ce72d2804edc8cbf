"""Encodes the stored crop. Training, the gallery and queries all start from these bytes."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from vsfg_pipeline.config.ingest import CropSettings, LimitSettings
from vsfg_pipeline.stages.ingest.decoding import photos
from vsfg_pipeline.utils.geometry import Box

JPEG_QUALITY = 92
MIN_CUT_OUT_FRACTION = 0.03  # Of both transparent and opaque pixels. A screenshot's round corners are below it.
MAX_COMMENT_BYTES = 65_533  # The JPEG format's limit.


def get_crop_region(box: Box, settings: CropSettings) -> Box:
    """Return `box` expanded by `settings.margin` and clipped to the picture."""
    margin_x, margin_y = box.w * settings.margin, box.h * settings.margin
    return Box.from_corners(box.x - margin_x, box.y - margin_y, box.x + box.w + margin_x, box.y + box.h + margin_y)


def encode_crop(image: Image.Image, box: Box, settings: CropSettings) -> bytes:
    """Return the crop region of the upright `image` as a JPEG without metadata, never stretched or upscaled."""
    region = image.crop(get_crop_region(box, settings).to_pixels(*image.size))
    crop = region.convert("RGB")
    if (scale := settings.size / max(crop.size)) < 1:
        size = max(round(crop.width * scale), 1), max(round(crop.height * scale), 1)
        crop = crop.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    crop.info = {}
    jpeg = io.BytesIO()
    crop.save(jpeg, "JPEG", quality=JPEG_QUALITY, comment=_encode_alpha_mask(region, crop.size))
    return jpeg.getvalue()


def _encode_alpha_mask(region: Image.Image, size: tuple[int, int]) -> bytes | None:
    """Return a cut-out's alpha channel as a 1-bit PNG, or None if `region` is not a cut-out.

    JPEG has no alpha channel, so the PNG is stored in the JPEG comment for background removal.
    """
    if region.mode != "RGBA":
        return None
    mask, png = region.getchannel("A").resize(size).convert("1", dither=Image.Dither.NONE), io.BytesIO()
    mask.save(png, "PNG")
    is_cut_out = min(mask.histogram()[::255]) > MIN_CUT_OUT_FRACTION * size[0] * size[1]
    return png.getvalue() if is_cut_out and png.tell() <= MAX_COMMENT_BYTES else None


def crop_photo(
    source: Path | bytes, boxes: Sequence[Box], settings: CropSettings, limits: LimitSettings
) -> list[bytes]:
    """Return the encoded crop of each box. Raise UnreadableFileError if `source` cannot be decoded."""
    images = iter_scaled_images(source, boxes, settings, limits)
    return [encode_crop(image, box, settings) for image, box in zip(images, boxes, strict=True)]


def iter_scaled_images(
    source: Path | bytes, boxes: Sequence[Box], settings: CropSettings, limits: LimitSettings
) -> Iterator[Image.Image]:
    """Yield the photo for each box at the smallest scale that fills its crop, independent of the other boxes."""
    images_by_factor: dict[int, Image.Image] = {}
    for box in boxes:
        with photos.open_photo(source, limits) as photo:
            (width, height), region = photos.get_upright_size(photo), get_crop_region(box, settings)
            reduction_factor = photos.compute_reduction_factor(max(region.w * width, region.h * height), settings.size)
            if reduction_factor not in images_by_factor:
                images_by_factor[reduction_factor] = photos.decode_pixels(photo, reduction_factor)
                if alpha := photos.read_alpha_channel(photo):
                    images_by_factor[reduction_factor].putalpha(alpha.resize(images_by_factor[reduction_factor].size))
        yield images_by_factor[reduction_factor]
