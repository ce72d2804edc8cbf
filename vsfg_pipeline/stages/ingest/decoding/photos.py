"""Decodes a photo in any supported format to upright RGB pixels, for batches and queries."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vsfg_pipeline.config.ingest import LimitSettings
from vsfg_pipeline.stages.ingest.decoding.errors import EMPTY_FILE_MESSAGE, RejectedFileError, translate_decoder_errors
from vsfg_pipeline.utils.errors import UnreadableFileError

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `limits.megapixels` replaces Pillow's limit.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # Many trap cameras write malformed EXIF.

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "HEIF", "AVIF")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    image: Image.Image
    """Upright RGB, possibly downscaled."""
    width: int
    height: int
    """Width and height of the upright original."""


def read_photo(source: Path | bytes, long_side: int, limits: LimitSettings) -> DecodedImage:
    """Decode `source` at the smallest scale that keeps `long_side` pixels. Raise UnreadableFileError on failure."""
    with open_photo(source, limits) as photo:
        width, height = get_upright_size(photo)
        return DecodedImage(
            decode_pixels(photo, compute_reduction_factor(max(width, height), long_side)), width, height
        )


@contextmanager
def open_photo(source: Path | bytes, limits: LimitSettings) -> Iterator[ImageFile.ImageFile]:
    """Open `source` and read only its header. Any exception in the block is raised as UnreadableFileError."""
    with translate_decoder_errors(), source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        if not file.read(1):
            raise UnreadableFileError(EMPTY_FILE_MESSAGE)
        try:
            photo = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError as error:
            problem = f"The file is not a photo in a format that vsfg reads ({', '.join(_FORMATS)})."
            raise UnreadableFileError(f"{problem} Copy it again, or convert it.") from error
        check_size(*photo.size, limits)
        yield photo


def check_size(width: int, height: int, limits: LimitSettings) -> None:
    if width * height > limits.megapixels * 1e6:
        raise RejectedFileError(
            f"The image has {width * height / 1e6:.4g} megapixels and the limit is {limits.megapixels:g}. "
            "Raise limits.megapixels, or use a smaller copy."
        )


def read_exif(photo: Image.Image) -> Image.Exif:
    """Return the EXIF tags, or none if they are malformed. PNG's override is bypassed because it decodes pixels."""
    try:
        return Image.Image.getexif(photo)
    except Exception:
        return Image.Exif()


def get_orientation(photo: Image.Image) -> int:
    tag = read_exif(photo).get(ExifTags.Base.Orientation)
    return int(tag) if tag in _TRANSPOSE_BY_ORIENTATION else 1


def get_upright_size(photo: Image.Image) -> tuple[int, int]:
    return photo.size[::-1] if _get_pending_orientation(photo) >= 5 else photo.size


def compute_reduction_factor(length: float, min_length: int) -> int:
    """Return the largest JPEG draft factor (8, 4, 2 or 1) that leaves `length` at least `min_length`."""
    return next((factor for factor in (8, 4, 2) if length / factor >= min_length), 1)


def decode_pixels(photo: Image.Image, reduction_factor: int) -> Image.Image:
    """Return upright RGB pixels, downscaled by `reduction_factor`."""
    transpose, (width, height) = _TRANSPOSE_BY_ORIENTATION.get(_get_pending_orientation(photo)), photo.size
    drafted = photo.draft("RGB", (max(width // reduction_factor, 1), max(height // reduction_factor, 1)))
    photo.load()
    image = _to_rgb(photo)
    if reduction_factor > 1 and not drafted:
        image = image.reduce(reduction_factor)
    image = image.copy() if transpose is None else image.transpose(transpose)
    image.info = {}  # Metadata must not be copied into crops.
    return image


def read_alpha_channel(photo: Image.Image) -> Image.Image | None:
    """Return the upright alpha channel, or None if the photo has none."""
    if photo.mode.startswith("I") or not photo.has_transparency_data:
        return None
    alpha, transpose = (
        photo.convert("RGBA").getchannel("A"),
        _TRANSPOSE_BY_ORIENTATION.get(_get_pending_orientation(photo)),
    )
    return alpha if transpose is None else alpha.transpose(transpose)


def _get_pending_orientation(photo: Image.Image) -> int:
    return 1 if photo.format == "TIFF" else get_orientation(photo)  # Pillow already orients a TIFF.


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white.
        return image.convert("I").point(lambda level: level / 256).convert("RGB")
    if image.has_transparency_data:  # The color of fully transparent pixels is arbitrary, so replace it.
        image = image.convert("RGBA")
        image.paste("white", mask=image.getchannel("A").point(lambda alpha: 255 * (alpha == 0)))
    return image if image.mode == "RGB" else image.convert("RGB")
