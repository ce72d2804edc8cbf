"""The detector protocol, its result type and the shared score thresholds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vsfg_pipeline.utils.geometry import Box, Category

if TYPE_CHECKING:
    from PIL.Image import Image

KEEP_SCORE = 0.2
"""The score from which a box is kept."""
CONFIDENT_SCORE = 0.8
"""The score from which a box needs no second pass."""
INFO_BAR_HEIGHT = 0.12
"""The maximum height of a camera's info bar, as a fraction of the frame height."""


class Detection(NamedTuple):
    """One box. The category 'animal' means the subject, whichever classes `detector.classes` names."""

    box: Box
    category: Category
    score: float
    """0..1 on MegaDetector's scale, for every detector. See `KEEP_SCORE` and `CONFIDENT_SCORE`."""
    second_look: float | None = None
    """The second-pass score, which overrides `score`. None if the box had no second pass."""

    @property
    def confidence(self) -> float:
        return self.score if self.second_look is None else self.second_look


class Detector(Protocol):
    @property
    def long_side(self) -> int:
        """The largest frame size that the detector uses, in pixels."""

    def detect(self, frames: Iterable[Image]) -> Iterator[list[Detection]]:
        """Yield the boxes of each upright RGB frame, lazily and in order. They depend only on that frame."""
