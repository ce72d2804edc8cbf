"""The result models of a search. `vsfg search --json` prints them as JSON."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from vsfg_pipeline.utils.geometry import Box

ErrorKind = Literal["unreadable", "not found", "invalid", "unavailable"]


class CropInfo(BaseModel):
    """A crop in the lake, with its current labels."""

    crop_id: str
    path: str
    picture_id: str
    frame_ms: int
    box: Box
    species: str | None
    """The confirmed label, never a prediction."""
    taxon: str | None
    """The label at any taxonomic rank, such as `gull sp.`."""
    subspecies: str | None
    scientific_name: str | None
    sex: str | None
    age: str | None
    season: str | None
    individual: str | None = None
    """A ring, a name or an item number."""
    source: str | None
    """The label's source: folder, xmp, review or an imported format."""
    station: str | None
    taken_at: datetime | None
    visit_id: str | None
    has_person: bool


class SearchResult(CropInfo):
    similarity: float
    confirmed: bool
    """Whether a person or an imported file labelled the crop."""
    predicted_species: str | None = None
    """The first candidate of an unconfirmed crop. None if the crop matches no labelled species."""
    predicted_probability: float | None = None


class SupportingCrop(BaseModel):
    """A labelled crop that supports a candidate."""

    crop_id: str
    similarity: float


class Candidate(BaseModel):
    species: str
    probability: float
    without_context: float
    """The probability before the visit and station history adjustments."""
    subspecies: str | None = None
    """The most likely subspecies, if the species' nearest labelled crops have one."""
    scientific_name: str | None = None
    first_record: bool = False
    """Whether the station has confirmed records, but none of this species."""
    examples: list[SupportingCrop] = []


class ContextAdjustment(BaseModel):
    """One adjustment that context made to the candidates' probabilities."""

    kind: Literal["visit", "history"]
    evidence: int
    """The number of other frames for `visit`, or of confirmed visits for `history`."""
    changed_first: bool
    message: str
    """A sentence for the observer."""


class PartPoint(BaseModel):
    """The location of a body part."""

    x: float
    y: float
    marked: bool
    """True if a person marked the point, False if the model predicted it."""


class Answer(BaseModel):
    """The results and species candidates for one query."""

    query: str
    results: list[SearchResult] = []
    candidates: list[Candidate] = []
    box: Box | None = None
    """The box of the query's subject. None if nothing was detected and the full photo was used."""
    boxes: list[Box] = []
    """Every subject detected in the photo, best first. Empty if the query specifies `box`."""
    unknown: bool = False
    """Whether the first candidate is unreliable. If so, no probability exceeds 0.1 and context is not applied."""
    accepted: bool = False
    """Whether the first candidate reaches the probability that gave 98% precision on the labelled crops."""
    context: list[ContextAdjustment] = []
    parts: dict[str, PartPoint] = {}
    """Set if `Query.parts` is true. Coordinates are normalized to the full photo, like the boxes."""
    model: str
    generation: str
    error: str | None = None
    error_kind: ErrorKind | None = None


class Parts(BaseModel):
    """A subject's crop and the locations of its body parts."""

    crop: bytes
    """The JPEG that the points refer to."""
    points: dict[str, PartPoint]
    """Normalized to the crop. Empty if the crop has no marked points and the model was not trained on parts."""
