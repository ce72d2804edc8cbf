"""The query models, which the CLI, the web service and the Python API share."""

from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

MAX_RESULTS = 1000
MAX_TEXT_LENGTH = 1000

OneOrMore = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Filters(_StrictModel):
    """Restricts the results. A crop must match every field that is set, and any one of that field's values."""

    species: OneOrMore = ()
    """Confirmed labels; a prediction matches no filter."""
    station: OneOrMore = ()
    sex: OneOrMore = ()
    age: OneOrMore = ()
    season: OneOrMore = ()
    since: date | None = None
    until: date | None = None
    """`since` and `until` are inclusive."""
    people: bool = False
    """True includes the pictures that the privacy rule withholds in results, examples and queries."""


class Known(_StrictModel):
    """The subject's known attributes. Matching crops rank higher; no crop is excluded."""

    sex: str | None = None
    age: str | None = None
    season: str | None = None
    species: str | None = None
    """Replaces the predicted species when results are reranked."""


class Query(_StrictModel):
    """One search request. Exactly one of `photo`, `crop_id` and `text` must be set."""

    photo: Path | bytes | None = Field(default=None, repr=False)
    crop_id: str | None = None
    text: str | None = Field(default=None, max_length=MAX_TEXT_LENGTH)
    name: str | None = None
    """The value of `Answer.query`. Defaults to the path, the crop id or the text."""
    box: Box | None = None
    """The subject's box within the photo. Defaults to the best detection."""
    k: int = Field(default=5, ge=0, le=MAX_RESULTS)
    """The number of results. 0 returns only candidates."""
    filters: Filters = Filters()
    known: Known = Known()
    station: str | None = None
    taken_at: datetime | None = None
    """`station` and `taken_at` (station-local time) give a photo's context. A crop of the lake has its own."""
    context: bool = True
    """Whether the visit's other frames and the station's history adjust the candidates."""
    parts: bool = False
    """Whether to locate the subject's body parts, which costs a second encoder pass."""

    @model_validator(mode="after")
    def _validate_subject(self) -> Self:
        if sum(value is not None for value in (self.photo, self.crop_id, self.text)) != 1:
            raise ValueError("specify exactly one of photo, crop_id and text")
        if self.box and self.photo is None:
            raise ValueError("box requires photo")
        if self.box and (min(self.box) < 0 or self.box.compute_intersection(FULL_FRAME) <= 0 or max(self.box) > 1):
            raise ValueError("box is left, top, width and height as fractions of the photo, e.g. 0.25,0.1,0.5,0.4")
        return self

    @property
    def title(self) -> str:
        path = self.photo if isinstance(self.photo, Path) else None
        return self.name or str(path or self.crop_id or self.text or "")
