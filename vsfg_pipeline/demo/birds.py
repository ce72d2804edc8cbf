"""Draws synthetic birds. The species form similar pairs that differ by one or two field marks."""

import math
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

Color = tuple[int, int, int]
Point2D = tuple[float, float]

_BLACK: Color = (38, 34, 36)
_WHITE: Color = (246, 243, 232)
_OVERSAMPLING = 2  # Pillow draws without antialiasing.


class Plumage(NamedTuple):
    back: Color
    breast: Color
    cap: Color
    wing: Color
    bill: float
    """Bill length as a fraction of the body length."""
    tail: float
    marks: tuple[str, ...] = ()


SPECIES = {
    "Amber Pipwick": Plumage((150, 132, 62), (244, 196, 70), (214, 112, 36), (96, 88, 52), 0.08, 0.24),
    "Barred Pipwick": Plumage((138, 134, 66), (238, 208, 92), (52, 50, 44), (62, 60, 48), 0.08, 0.24, ("bars", "bib")),
    "Blue Tindle": Plumage((96, 132, 178), (232, 230, 222), (44, 92, 196), (52, 84, 150), 0.06, 0.32, ("bars",)),
    "Masked Tindle": Plumage((116, 136, 164), (236, 214, 190), (176, 184, 196), (54, 62, 84), 0.07, 0.32, ("mask",)),
    "Rosy Fenwhistle": Plumage((146, 100, 76), (226, 122, 122), (186, 48, 66), (104, 68, 54), 0.13, 0.17),
    "Crested Fenwhistle": Plumage(
        (150, 108, 76), (232, 190, 160), (112, 66, 44), (100, 72, 52), 0.13, 0.17, ("crest", "streaks")
    ),
}


class Sprite(NamedTuple):
    image: Image.Image
    """RGBA, cropped to the bird, with the feet on the bottom edge."""
    parts: dict[str, Point2D]
    """Pixel coordinates of the bill, eye and wing in `image`."""


def mix_colors(first: Color, second: Color, weight: float) -> Color:
    red, green, blue = (round(a + (b - a) * weight) for a, b in zip(first, second, strict=True))
    return red, green, blue


class _BirdCanvas:
    """Draws in units of body length from the body center, rotated by `lean` radians and mirrored by `facing`."""

    def __init__(self, length: float, lean: float, facing: int) -> None:
        self._length = length
        self._rotation = complex(math.cos(lean), math.sin(lean))
        self._facing = facing
        self.image = Image.new("RGBA", (round(length * 1.6), round(length * 1.2)))
        self._draw = ImageDraw.Draw(self.image)

    def to_pixels(self, x: float, y: float) -> Point2D:
        point = complex(x, y) * self._rotation * self._length
        return self.image.width / 2 + point.real * self._facing, self.image.height / 2 + point.imag

    def draw_polygon(self, color: Color, *corners: Point2D) -> None:
        self._draw.polygon([self.to_pixels(*corner) for corner in corners], color)

    def draw_ellipse(self, color: Color, x: float, y: float, rx: float, ry: float, arc: Point2D = (0, 360)) -> None:
        angles = (math.radians(arc[0] + (arc[1] - arc[0]) * step / 32) for step in range(33))
        self.draw_polygon(color, *((x + rx * math.cos(angle), y + ry * math.sin(angle)) for angle in angles))

    def draw_line(self, color: Color, width: float, *points: Point2D) -> None:
        self._draw.line([self.to_pixels(*point) for point in points], color, max(1, round(width * self._length)))

    def draw_leg(self, x: float, y: float) -> None:
        """Draw a vertical leg, independent of the rotation."""
        (left, top), ground, unit = (
            self.to_pixels(x, y),
            self.image.height / 2 + 0.34 * self._length,
            0.04 * self._length,
        )
        width = max(1, round(unit / 3))
        self._draw.line(
            [(left, top), (left - self._facing * unit / 2, ground - unit * 2), (left, ground)], _BLACK, width
        )
        self._draw.line([(left - unit, ground), (left + unit, ground)], _BLACK, width)


def draw_bird(species: str, sex: str, length: float, random: Random) -> Sprite:
    """Draw a bird about `length` pixels long with a random pose and speckles. Females have duller colors."""
    plumage = _vary_plumage(SPECIES[species], sex, random)
    canvas = _BirdCanvas(length * _OVERSAMPLING, random.uniform(-0.55, 0.05), random.choice((-1, 1)))
    _draw_body(canvas, plumage, random)
    parts = {"wing": _draw_wing(canvas, plumage, random), **_draw_head(canvas, plumage, random)}
    left, top, right, bottom = canvas.image.getbbox() or (0, 0, *canvas.image.size)
    return Sprite(
        canvas.image.crop((left, top, right, bottom)).reduce(_OVERSAMPLING),
        {name: ((x - left) / _OVERSAMPLING, (y - top) / _OVERSAMPLING) for name, (x, y) in parts.items()},
    )


def _vary_plumage(plumage: Plumage, sex: str, random: Random) -> Plumage:
    light, strength = random.choice((_BLACK, _WHITE)), random.uniform(0, 0.1)
    back, breast, cap, wing = (
        mix_colors(mix_colors(color, (160, 146, 124), 0.3 if sex == "female" else 0), light, strength)
        for color in (plumage.back, plumage.breast, plumage.cap, plumage.wing)
    )
    return plumage._replace(back=back, breast=breast, cap=cap, wing=wing)


def _draw_body(canvas: _BirdCanvas, plumage: Plumage, random: Random) -> None:
    girth, lift, tip = random.uniform(0.18, 0.22), random.uniform(-0.12, 0.06), -0.27 - plumage.tail
    canvas.draw_leg(-0.03, 0.12)
    canvas.draw_leg(0.06, 0.12)
    canvas.draw_polygon(
        plumage.wing, (-0.18, -0.08), (tip, lift - 0.05), (tip + 0.03, lift), (tip, lift + 0.05), (-0.18, 0.08)
    )
    canvas.draw_line(mix_colors(plumage.wing, _WHITE, 0.3), 0.008, (-0.2, 0), (tip + 0.03, lift))
    canvas.draw_ellipse(plumage.back, 0, 0, 0.29, girth)
    canvas.draw_ellipse(plumage.breast, 0, 0, 0.29, girth, (-50, 165))
    canvas.draw_ellipse(mix_colors(plumage.breast, _WHITE, 0.45), -0.01, girth * 0.6, 0.17, girth * 0.36)
    streaked = "streaks" in plumage.marks
    for _ in range(26):
        angle, radius = random.uniform(-0.4, 2.3), random.uniform(0.45, 0.86)
        x, y = 0.29 * radius * math.cos(angle), girth * radius * math.sin(angle)
        canvas.draw_ellipse(
            mix_colors(plumage.breast, _BLACK, 0.6 if streaked else 0.14), x, y, 0.02 if streaked else 0.012, 0.008
        )


def _draw_wing(canvas: _BirdCanvas, plumage: Plumage, random: Random) -> Point2D:
    tip = (-0.35, random.uniform(-0.03, 0.07))
    canvas.draw_ellipse(plumage.wing, -0.02, -0.025, 0.14, 0.1)
    canvas.draw_polygon(plumage.wing, (-0.06, -0.12), tip, (-0.04, 0.075))
    for y in (-0.07, -0.02, 0.03):
        canvas.draw_line(mix_colors(plumage.wing, _WHITE, 0.25), 0.007, (-0.06, y), tip)
    if "bars" in plumage.marks:
        for x in (0.04, -0.04):
            canvas.draw_line(_WHITE, 0.028, (x + 0.01, -0.1), (x - 0.012, -0.025), (x, 0.055))
    return canvas.to_pixels(-0.12, -0.015)


def _draw_head(canvas: _BirdCanvas, plumage: Plumage, random: Random) -> dict[str, Point2D]:
    x, y = random.uniform(0.2, 0.26), random.uniform(-0.19, -0.12)
    bill, eye = (x + 0.125 + plumage.bill, y + random.uniform(0, 0.06)), (x + 0.055, y - 0.01)
    canvas.draw_polygon((70, 58, 50), (x + 0.11, y - 0.02), bill, (x + 0.11, y + 0.04))
    if "crest" in plumage.marks:
        canvas.draw_polygon(plumage.cap, (x - 0.12, y - 0.04), (x - 0.17, y - 0.25), (x + 0.07, y - 0.11))
    canvas.draw_ellipse(plumage.back, x, y, 0.135, 0.13)
    canvas.draw_ellipse(plumage.breast, x, y, 0.135, 0.13, (-15, 135))
    canvas.draw_ellipse(plumage.cap, x, y, 0.137, 0.132, (175, 340))
    if "mask" in plumage.marks:
        canvas.draw_ellipse(_BLACK, x + 0.02, y, 0.115, 0.042)
    if "bib" in plumage.marks:
        canvas.draw_ellipse(_BLACK, x + 0.05, y + 0.095, 0.058, 0.052)
    canvas.draw_ellipse(_WHITE, *eye, 0.026, 0.026)
    canvas.draw_ellipse(_BLACK, *eye, 0.02, 0.02)
    canvas.draw_ellipse(_WHITE, eye[0] + 0.006, eye[1] - 0.007, 0.006, 0.006)
    return {
        "bill": canvas.to_pixels(bill[0] - plumage.bill / 2, (bill[1] + y + 0.01) / 2),
        "eye": canvas.to_pixels(*eye),
    }
