"""Draws the photos of a synthetic bird station, and returns the ground truth of each."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import count, product
from pathlib import Path
from random import Random

from PIL import ExifTags, Image, ImageDraw, ImageFilter

from vsfg_pipeline.demo.birds import SPECIES, Color, Point2D, draw_bird, mix_colors
from vsfg_pipeline.utils.geometry import Box

STATIONS = ("north-feeder", "pond-edge", "old-orchard")
SEXES = ("male", "female")
STATION_PATTERN = "{station}"
"""The path pattern for the directory that `draw_station` writes."""

_START_TIME = datetime(2025, 5, 12, 6)
_VISITS_PER_DAY = 9

PERCH_HEIGHT = 0.74
"""The branch's y coordinate as a fraction of the image height."""

_SKIES: tuple[Color, ...] = ((196, 222, 236), (238, 226, 200), (208, 226, 214))
_LEAVES: tuple[Color, ...] = ((92, 134, 78), (126, 150, 74), (74, 122, 104), (150, 146, 86))
_BARK: Color = (104, 80, 60)


@lru_cache(maxsize=8)
def draw_scenery(seed: str, size: tuple[int, int], perch: float = PERCH_HEIGHT) -> Image.Image:
    """Draw blurred foliage behind a branch. The result is cached, so callers must copy it before drawing."""
    random = Random(seed)
    sky, leaves = random.choice(_SKIES), random.choice(_LEAVES)
    scenery = _draw_foliage(sky, leaves, random).resize(size, Image.Resampling.BICUBIC)
    _draw_branch(scenery, perch, leaves, random)
    return scenery


def _draw_foliage(sky: Color, leaves: Color, random: Random) -> Image.Image:
    image = Image.new("RGB", (120, 90))
    draw = ImageDraw.Draw(image)
    for row in range(90):
        draw.line((0, row, 120, row), mix_colors(sky, leaves, row / 100))
    for _ in range(46):
        x, y = random.uniform(0, 120), random.uniform(5, 95)
        color = mix_colors(
            sky, mix_colors(leaves, random.choice(_LEAVES), 0.5), min(1, y / 110 + random.uniform(0, 0.5))
        )
        draw.circle((x, y), random.uniform(4, 13), color)
    return image.filter(ImageFilter.GaussianBlur(1.4))


def _draw_branch(scenery: Image.Image, perch: float, leaves: Color, random: Random) -> None:
    width, height = scenery.size
    top, thickness = perch * height, 0.05 * height
    draw = ImageDraw.Draw(scenery)
    for _ in range(9):
        x, y, size = random.uniform(0, width), top + thickness, random.uniform(1.6, 2.6) * thickness
        sway = random.uniform(-0.6, 0.6)
        outline = [(0, 0), (0.2, 0.2), (0.26, 0.5), (0.16, 0.8), (0, 1.1), (-0.16, 0.8), (-0.26, 0.5), (-0.2, 0.2)]
        color = mix_colors(leaves, (30, 70, 36), random.uniform(0.3, 0.7))
        draw.polygon([(x + (a + b * sway) * size, y + b * size) for a, b in outline], color)
    draw.rectangle((0, top, width, top + thickness), _BARK)
    for _ in range(70):
        x, fraction = random.uniform(-0.05, 1) * width, random.uniform(0.05, 0.95)
        color = mix_colors((164, 136, 104), (58, 44, 36), fraction)
        draw.line(
            (x, top + fraction * thickness, x + random.uniform(0.02, 0.1) * width, top + fraction * thickness), color
        )


@dataclass(frozen=True)
class DrawnBird:
    species: str
    sex: str
    box: Box
    parts: dict[str, Point2D]
    """Normalized coordinates of the bill, eye and wing."""


@dataclass(frozen=True)
class DrawnPhoto:
    path: Path
    station: str | None
    taken_at: datetime | None
    birds: tuple[DrawnBird, ...]
    copy_of: Path | None = None
    readable: bool = True


def draw_photo(
    path: Path,
    species: str | Sequence[str],
    seed: object,
    *,
    taken_at: datetime | None = None,
    size: tuple[int, int] = (320, 240),
    close_up: bool = True,
    sex: str = "male",
    station: str | None = None,
) -> DrawnPhoto:
    """Save a photo with one bird for each name in `species`. Different seeds give different photos.

    With `close_up`, the bird fills the frame. Photos with the same `station` share one background.
    """
    names = [species] if isinstance(species, str) else species
    random = Random(f"{seed} {names}")
    perch = 0.92 if close_up else PERCH_HEIGHT
    image = draw_scenery(station or f"{seed} {names}", size, perch).copy()
    birds = []
    for index, name in enumerate(names):
        slot_width = image.width / len(names)
        max_length = (
            min(slot_width * 0.86, image.height * 1.1) if close_up else min(slot_width * 0.7, image.height * 0.56)
        )
        sprite = draw_bird(name, sex, max_length * random.uniform(0.82, 1), random)
        left = round(slot_width * index + random.uniform(0.15, 0.85) * (slot_width - sprite.image.width))
        top = round(perch * image.height) + 1 - sprite.image.height
        image.paste(sprite.image, (left, top), sprite.image)
        right, bottom = left + sprite.image.width, top + sprite.image.height
        box = Box.from_corners(left / image.width, top / image.height, right / image.width, bottom / image.height)
        parts = {
            part: (round((left + x) / image.width, 4), round((top + y) / image.height, 4))
            for part, (x, y) in sprite.parts.items()
        }
        birds.append(DrawnBird(name, sex, box, parts))
    _save_jpeg(image, path, taken_at)
    return DrawnPhoto(path, station, taken_at, tuple(birds))


def draw_station(
    directory: Path,
    seed: int = 0,
    *,
    species: Sequence[str] = tuple(SPECIES),
    visits: int = 6,
    burst: int = 3,
    size: tuple[int, int] = (480, 360),
    close_up: bool = False,
    unreadable: bool = False,
) -> list[DrawnPhoto]:
    """Write one subdirectory for each station, with `visits` bursts of each species in total.

    Each station also has an empty frame. The first also has a frame with two birds, and a `copies` directory with one
    exact and one downscaled copy.
    """
    random = Random(seed)
    paths = {station: _iter_card_paths(directory / station) for station in STATIONS}
    bursts: list[tuple[str, Sequence[str], str, int]] = [
        (STATIONS[(visit + number) % len(STATIONS)], [name], SEXES[visit % 2], burst)
        for visit, (number, name) in product(range(visits), enumerate(species))
    ]
    bursts += [(STATIONS[0], [species[0]] * 2, "male", 1), *((station, [], "male", 1) for station in STATIONS)]
    photos = []
    for number, (station, names, sex, frames) in enumerate(bursts):
        day, hour = divmod(number, _VISITS_PER_DAY)
        start = _START_TIME + timedelta(days=day + 14 * (seed % 1000), hours=hour, seconds=random.randrange(1500))
        photos += [
            draw_photo(
                next(paths[station]),
                names,
                (seed, number, frame),
                taken_at=start + timedelta(seconds=2 * frame),
                size=size,
                close_up=close_up,
                sex=sex,
                station=station,
            )
            for frame in range(frames)
        ]
    photos += _write_copies(photos, directory / STATIONS[0] / "copies")
    if unreadable:
        corrupt_path = next(paths[STATIONS[0]])
        corrupt_path.write_bytes(b"The card was pulled out while this was being written.")
        photos.append(DrawnPhoto(corrupt_path, STATIONS[0], None, (), readable=False))
    return photos


def _iter_card_paths(directory: Path) -> Iterator[Path]:
    return (directory / f"IMG_{number:04}.JPG" for number in count(1))


def _write_copies(photos: Sequence[DrawnPhoto], directory: Path) -> list[DrawnPhoto]:
    first, *_, last = (photo for photo in photos if photo.station == STATIONS[0] and photo.birds)
    exact, smaller = directory / "exact.jpg", directory / "smaller.jpg"
    with Image.open(first.path) as image:
        _save_jpeg(image.resize((image.width * 3 // 4, image.height * 3 // 4)), smaller, first.taken_at, quality=70)
    shutil.copyfile(last.path, exact)
    return [replace(last, path=exact, copy_of=last.path), replace(first, path=smaller, copy_of=first.path)]


def _save_jpeg(image: Image.Image, path: Path, taken_at: datetime | None, quality: int = 90) -> None:
    exif = Image.Exif()
    if taken_at:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{taken_at:%Y:%m:%d %H:%M:%S}"
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=quality, exif=exif)
