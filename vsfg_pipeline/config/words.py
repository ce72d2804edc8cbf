"""The terms shown on the pages and in messages, configurable so that another domain needs no code change."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection

Term = Annotated[str, Field(min_length=1, max_length=80)]
PageName = Literal["review", "search", "overview"]
Attribute = Literal["subspecies", "sex", "age", "season", "pose", "occlusion", "individual"]
ExportFormat = Literal["observations", "csv", "camtrap-dp", "megadetector", "coco"]
QueueKey = Literal[
    "recent", "earlier", "lookalikes", "unknowns", "conflicts", "doubts", "unpinned", "boxless", "spelling", "pairs",
    "static", "empty",
]  # fmt: skip


class WordSettings(SettingsSection):
    """The terms that pages, messages and reports use. Write them as they appear in the middle of a sentence."""

    title: Term = "vsfg"
    """The name at the top of every page, such as your station's."""
    pages: tuple[PageName, ...] = Field(default=get_args(PageName), min_length=1)
    """The enabled pages. The first is the home page."""
    attributes: tuple[Attribute, ...] = get_args(Attribute)
    """The label fields that the pages show and ask for."""
    exports: tuple[ExportFormat, ...] = get_args(ExportFormat)
    """The export buttons of the overview."""
    queues: tuple[QueueKey, ...] = Field(default=get_args(QueueKey), min_length=1)
    """The queues of the review page."""
    times: bool = True
    """Show capture times, with their filter and chart."""
    close_ups: bool = True
    """Show close-ups of parts when two photos are compared."""
    question: Term | None = None
    """The heading of the search page. With null, it asks which subject this is."""
    recent: Term = "last night"
    """The name of the review queue of the newest batches."""
    subject: Term = "bird"
    """The term for what a crop shows."""
    subjects: Term = "birds"
    """The plural of subject."""
    species: Term = "species"
    """The term for the predicted class. A label sheet may use it, and the field names below, as column headers."""
    species_plural: Term = "species"
    """The plural of species."""
    station: Term = "station"
    """The term for the location of a photo."""
    stations: Term = "stations"
    """The plural of station."""
    visit: Term = "visit"
    """The term for photos of one subject that were taken together."""
    visits: Term = "visits"
    """The plural of visit."""
    observer: Term = "observer"
    """The term for a user of the pages."""
    subspecies: Term = "subspecies"
    """The display name of this label field."""
    sex: Term = "sex"
    """The display name of this label field."""
    age: Term = "age"
    """The display name of this label field."""
    season: Term = "season"
    """The display name of this label field."""
    pose: Term = "pose"
    """The display name of this label field."""
    occlusion: Term = "occlusion"
    """The display name of this label field."""
    individual: Term = "individual"
    """The display name of this label field."""
    description: Term = "small songbird, white belly, black wings"
    """The placeholder text of the field for searching by description."""
