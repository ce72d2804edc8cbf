"""The multipart search forms, and validation of uploads against the size limits."""

from datetime import date, datetime
from pathlib import Path
from typing import Any

import fastapi
from fastapi import HTTPException, UploadFile
from pydantic import BaseModel, ConfigDict, Field, model_validator

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.search.queries import MAX_RESULTS, Filters, Known
from vsfg_pipeline.stages.ingest.decoding.errors import RejectedFileError
from vsfg_pipeline.stages.ingest.decoding.photos import open_photo
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.web.middleware import MEGABYTE

MULTIPART = fastapi.Form(media_type="multipart/form-data")
_NUMBER_PATTERN = r"\s*(\d+\.?\d*|\.\d+)(e-\d+)?\s*"


def _set_blank_examples(schema: dict[str, Any]) -> None:
    """Give optional fields an empty example; otherwise Swagger UI fills them with placeholders and submits those."""
    for field in schema["properties"].values():
        if "anyOf" in field:
            field["examples"] = [""]


class BaseForm(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, json_schema_extra=_set_blank_examples)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Treat empty fields as absent, since browsers submit them."""
        return {name: value for name, value in fields.items() if value not in ("", [""])}


class SubjectForm(BaseForm):
    image: UploadFile | None = None
    """The photo to search with."""
    crop_id: str | None = None
    """The id of a crop in the lake, instead of `image`."""
    box: str | None = Field(None, pattern=rf"^({_NUMBER_PATTERN},){{3}}{_NUMBER_PATTERN}$", max_length=200)
    """The subject's x,y,w,h, normalized to 0..1 of the upright photo. Defaults to the best detection."""


class SearchOptionsForm(BaseForm):
    k: int = Field(5, ge=0, le=MAX_RESULTS)
    """The number of similar photos to return."""
    species: list[str] = []
    """Keep only results with one of these labels. `station`, `sex`, `age`, `season`, `since` and `until` filter too."""
    station: list[str] = []
    sex: list[str] = []
    age: list[str] = []
    season: list[str] = []
    since: date | None = None
    until: date | None = None
    people: bool = True
    """False excludes withheld pictures even when `service.show_people` is set. Otherwise they are always excluded."""
    known_sex: str | None = None
    """Each `known_` field boosts the candidates and results that agree with its value."""
    known_age: str | None = None
    known_season: str | None = None
    known_species: str | None = None
    taken_at: datetime | None = None
    """The capture time, in the station's local time."""
    taken_at_station: str | None = None
    """The station where the photo was taken. Its history may then reorder candidates with close probabilities."""
    context: bool = True
    """Let the visit's other frames and the station's history adjust the candidates."""

    def to_query_fields(self, settings: Settings) -> dict[str, Any]:
        """Return these options as keyword arguments for `build_query`."""
        return {
            "k": self.k,
            "filters": {name: getattr(self, name) for name in Filters.model_fields}
            | {"people": self.people and settings.service.show_people},
            "known": {name: getattr(self, f"known_{name}") for name in Known.model_fields},
            "station": self.taken_at_station,
            "taken_at": self.taken_at,
            "context": self.context,
        }


def get_upload_name(upload: UploadFile) -> str:
    return (upload.filename or "image")[:255]


def validate_upload(upload: UploadFile, photo: Path | bytes, settings: Settings) -> str | None:
    """Raise 413 if `photo` exceeds a size limit. Return an error message if it is unreadable, else None.

    Only the image header is read.
    """
    megabytes = settings.service.upload_megabytes
    if (upload.size or 0) > megabytes * MEGABYTE:
        advice = "Send a smaller copy, or raise service.upload_megabytes."
        raise HTTPException(413, f"{get_upload_name(upload)} is larger than {megabytes:g} MB. {advice}")
    megapixels = min(settings.service.upload_megapixels, settings.limits.megapixels)
    try:
        with open_photo(photo, settings.limits.model_copy(update={"megapixels": megapixels})):
            return None
    except RejectedFileError as error:
        setting = "limits.megapixels" if megapixels == settings.limits.megapixels else "service.upload_megapixels"
        advice = f"Send a smaller copy, or raise {setting}."
        raise HTTPException(
            413, f"{get_upload_name(upload)} has more than {megapixels:g} megapixels. {advice}"
        ) from error
    except UnreadableFileError as error:
        return f"{get_upload_name(upload)}: {error}"


def read_upload(upload: UploadFile, settings: Settings) -> bytes:
    """Return the upload's content. Raise 413 if it exceeds a size limit, and 415 if it is not a photo."""
    photo = upload.file.read()
    if problem := validate_upload(upload, photo, settings):
        raise HTTPException(415, problem)
    return photo
