"""Bounding boxes: (x, y, w, h) as fractions of the upright picture, with the origin at its top left corner."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np

Category = Literal["animal", "person", "vehicle"]
"""The class of a detection."""


class Box(NamedTuple):
    x: float
    y: float
    w: float
    h: float

    @classmethod
    def from_row(cls, row: Any) -> "Box":
        """Create a box from an Arrow or SQLite row with the columns x, y, w and h."""
        return cls(row["x"], row["y"], row["w"], row["h"])

    @classmethod
    def from_corners(cls, left: float, top: float, right: float, bottom: float) -> "Box":
        """Create a box clipped to 0..1 and rounded to four decimals, so that it is equal in every storage format."""
        left, top, right, bottom = (min(max(float(edge), 0.0), 1.0) for edge in (left, top, right, bottom))
        return cls(round(left, 4), round(top, 4), round(right - left, 4), round(bottom - top, 4))

    @property
    def area(self) -> float:
        return self.w * self.h

    def compute_intersection(self, other: "Box") -> float:
        """Return the area of the intersection with `other`."""
        return float(_compute_intersection(self, other, min, max))

    def compute_iou(self, other: "Box") -> float:
        return float(_compute_iou(self, other, min, max))

    def to_pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return (left, top, right, bottom) in an image of `width` x `height`, enclosing at least one pixel."""
        (left, right), (top, bottom) = _to_pixel_range(self.x, self.w, width), _to_pixel_range(self.y, self.h, height)
        return left, top, right, bottom


FULL_FRAME = Box(0.0, 0.0, 1.0, 1.0)


def compute_pairwise_iou(boxes: "np.ndarray", other_boxes: "np.ndarray") -> "np.ndarray":
    """Return the IoU of corresponding rows of two (n, 4) arrays. An array of shape (4,) is broadcast."""
    import numpy as np  # Keeps numpy out of the command line's start-up.

    return np.asarray(_compute_iou(boxes.T, other_boxes.T, np.minimum, np.maximum))


def _compute_intersection(box: Any, other: Any, minimum: Callable[..., Any], maximum: Callable[..., Any]) -> Any:
    """`box` and `other` hold four floats or four arrays, and `minimum` and `maximum` must accept that type."""
    (x, y, w, h), (other_x, other_y, other_w, other_h) = box, other
    width = minimum(x + w, other_x + other_w) - maximum(x, other_x)
    height = minimum(y + h, other_y + other_h) - maximum(y, other_y)
    return maximum(width, 0) * maximum(height, 0)


def _compute_iou(box: Any, other: Any, minimum: Callable[..., Any], maximum: Callable[..., Any]) -> Any:
    intersection = _compute_intersection(box, other, minimum, maximum)
    return intersection / maximum(box[2] * box[3] + other[2] * other[3] - intersection, 1e-12)


def _to_pixel_range(start: float, length: float, size: int) -> tuple[int, int]:
    first = min(math.floor(start * size + 0.5), size - 1)
    return first, min(max(math.floor((start + length) * size + 0.5), first + 1), size)
