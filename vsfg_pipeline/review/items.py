"""The JSON models of queue pages, items and tiles."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from vsfg_pipeline.search.answers import Candidate, ContextAdjustment
from vsfg_pipeline.utils.geometry import Box

QueueName = Literal[
    "recent",
    "earlier",
    "unknowns",
    "conflicts",
    "doubts",
    "unpinned",
    "boxless",
    "spelling",
    "pairs",
    "static",
    "empty",
    "people",
]


class TargetPayload(BaseModel):
    """A box in a picture, or the whole picture. Decisions refer to targets, never to crop ids."""

    picture_id: str
    frame_ms: int | None = None
    box: Box | None = None


class Tile(TargetPayload):
    crop_id: str | None = None
    """None for a whole frame."""
    file: str
    station: str | None = None
    taken_at: datetime | None = None
    label: str | None = None
    suggestion: str | None = None
    """The predicted species, which becomes a label only when an observer confirms it."""
    unknown: bool = False
    """True if `suggestion` is only the nearest species and is unreliable."""
    hint: Box | None = None
    """In an empty frame, the weak box with the highest score. In a withheld frame, the person's box."""


class ReviewItem(BaseModel):
    """The tiles that are decided together."""

    tiles: list[Tile]
    others: list[TargetPayload] = []
    """Targets beyond `review.grid_size`. A decision on all of `tiles` applies to these too."""
    question: str | None = None
    names: list[str] = []
    """The names to offer in addition to `candidates`."""
    candidates: list[Candidate] = []
    context: list[ContextAdjustment] = []
    unknown: bool = False
    evidence_keys: list[str] = []
    """For a withheld picture, the keys of the evidence that a clearance covers."""


class ReviewPage(BaseModel):
    total: int
    offset: int
    items: list[ReviewItem]
