"""Define the rows of the standard's three tables. Imports are validated with these, so stored rows can be exported."""

import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, model_validator

from vsfg_pipeline.stages.labels.authorship import explain_prediction

FORMAT_NAME = "camtrap-dp"
VERSION = "1.0.2"
MISSING_VALUES = ("", "NA", "NaN", "nan")
_OUTAGE_PATTERN = re.compile(r"outage:(\d{4}-[-+:\dTZ]+)/(\d{4}-[-+:\dTZ]+)")


def _parse_timestamp(text: Any) -> datetime:
    try:
        timestamp = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        timestamp = None
    if timestamp is None or timestamp.tzinfo is None:
        raise ValueError("The timestamp needs a UTC offset for its time zone, as in 2024-05-30T04:57:37+02:00")
    return timestamp


def format_timestamp(timestamp: datetime) -> str:
    return timestamp.isoformat(timespec="seconds").replace("+00:00", "Z")


def is_predicted(row: Mapping[str, Any]) -> bool:
    """Return whether `row` is a machine's prediction.

    A probability below 1 without a method counts as one, because a wrong label does more harm than a missing one.
    """
    is_uncertain = (probability := row.get("classificationProbability")) is not None and float(probability) < 1
    field = "classificationMethod" if row.get("classificationMethod") else "classifiedBy"
    return bool(explain_prediction({field: row.get(field)}, "its probability is below 1" if is_uncertain else None))


def is_person(row: Mapping[str, Any]) -> bool:
    return bool(row["observationType"] == "human" or row.get("scientificName") == "Homo sapiens")


def escape_path(path: str) -> str:
    """Percent-encode what the standard forbids in `path`: `..` anywhere, and `.`, `/` or `~` at the start."""
    return re.sub(r"^[./~]|(?<=\.)\.", lambda match: f"%{ord(match[0]):X}", path)


def unescape_path(path: str) -> str:
    return re.sub("%(2E|2F|7E)", lambda match: chr(int(match[1], 16)), path)


Timestamp = Annotated[datetime, PlainValidator(_parse_timestamp), PlainSerializer(format_timestamp)]
Length = Annotated[Decimal, Field(ge=0)]
Proportion = Annotated[Decimal, Field(ge=0, le=1)]
BoxSide = Annotated[Decimal, Field(gt=0, le=1)]
Angle = Annotated[Decimal, Field(ge=-90, le=90)]


def _list_leaf_types(annotation: Any) -> list[Any]:
    """Return the innermost types and literal values of a type `annotation`."""
    return [leaf for part in get_args(annotation) for leaf in _list_leaf_types(part)] or [annotation]


class _PackageRow(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _normalize_cells(cls, cells: dict[str, str]) -> dict[str, str]:
        """Undo a spreadsheet's decimal commas and its capitalization of enumerated values."""
        normalized = dict(cells)
        for column, (enum_values, is_decimal) in cls._get_column_formats().items():
            if text := cells.get(column):
                normalized[column] = text.replace(",", ".") if is_decimal else enum_values.get(text.casefold(), text)
        return normalized

    @classmethod
    @cache
    def _get_column_formats(cls) -> dict[str, tuple[dict[str, str], bool]]:
        """Return, by column, the enumerated values by case-folded spelling, and whether the column is a decimal."""
        allowed = {column: _list_leaf_types(field.annotation) for column, field in cls.model_fields.items()}
        enum_values = {column: [leaf for leaf in leaves if isinstance(leaf, str)] for column, leaves in allowed.items()}
        return {
            column: ({value.casefold(): value for value in enum_values[column]}, Decimal in leaves)
            for column, leaves in allowed.items()
            if enum_values[column] or Decimal in leaves
        }


class DeploymentRow(_PackageRow):
    deploymentID: str
    locationID: str | None = None
    locationName: str | None = None
    latitude: Angle
    longitude: Decimal = Field(ge=-180, le=180)
    coordinateUncertainty: int | None = Field(None, ge=1)
    deploymentStart: Timestamp
    deploymentEnd: Timestamp
    setupBy: str | None = None
    cameraID: str | None = None
    cameraModel: str | None = None
    cameraDelay: int | None = Field(None, ge=0)
    cameraHeight: Length | None = None
    cameraDepth: Length | None = None
    cameraTilt: int | None = Field(None, ge=-90, le=90)
    cameraHeading: int | None = Field(None, ge=0, le=360)
    detectionDistance: Length | None = None
    timestampIssues: bool | None = None
    baitUse: bool | None = None
    featureType: (
        Literal[
            "roadPaved", "roadDirt", "trailHiking", "trailGame", "roadUnderpass", "roadOverpass", "roadBridge",
            "culvert", "burrow", "nestSite", "carcass", "waterSource", "fruitingTree",
        ]
        | None
    ) = None  # fmt: skip
    habitat: str | None = None
    deploymentGroups: str | None = None
    deploymentTags: str | None = None
    deploymentComments: str | None = None

    @property
    def station(self) -> str:
        return self.locationName or self.locationID or self.deploymentID

    @property
    def outages(self) -> list[tuple[datetime, datetime]]:
        """The outages in `deploymentTags`, where vsfg writes them because the standard has no such column."""
        return [
            (_parse_timestamp(start), _parse_timestamp(end))
            for start, end in _OUTAGE_PATTERN.findall(self.deploymentTags or "")
        ]

    @model_validator(mode="after")
    def _check_time_order(self) -> "DeploymentRow":
        for start, end in [(self.deploymentStart, self.deploymentEnd), *self.outages]:
            if end < start:
                raise ValueError(f"The end {format_timestamp(end)} is before the start {format_timestamp(start)}")
        return self


class MediaRow(_PackageRow):
    mediaID: str
    deploymentID: str
    captureMethod: Literal["activityDetection", "timeLapse"] | None = None
    timestamp: Timestamp
    filePath: str
    filePublic: bool = False
    fileName: str | None = None
    fileMediatype: str = Field(pattern="^(image|video|audio)/")
    exifData: str | None = None
    favorite: bool | None = None
    mediaComments: str | None = None


class ObservationRow(_PackageRow):
    observationID: str
    deploymentID: str
    mediaID: str | None = None
    eventID: str | None = None
    eventStart: Timestamp
    eventEnd: Timestamp
    observationLevel: Literal["media", "event"]
    observationType: Literal["animal", "human", "vehicle", "blank", "unknown", "unclassified"]
    cameraSetupType: Literal["setup", "calibration"] | None = None
    scientificName: str | None = None
    count: int | None = Field(None, ge=1, le=10**9)
    lifeStage: Literal["adult", "subadult", "juvenile"] | None = None
    sex: Literal["female", "male"] | None = None
    behavior: str | None = None
    individualID: str | None = None
    individualPositionRadius: Length | None = None
    individualPositionAngle: Angle | None = None
    individualSpeed: Length | None = None
    bboxX: Proportion | None = None
    bboxY: Proportion | None = None
    bboxWidth: BoxSide | None = None
    bboxHeight: BoxSide | None = None
    classificationMethod: Literal["human", "machine"] | None = None
    classifiedBy: str | None = None
    classificationTimestamp: Timestamp | None = None
    classificationProbability: Proportion | None = None
    observationTags: str | None = None
    observationComments: str | None = None

    @property
    def is_predicted(self) -> bool:
        return is_predicted(vars(self))

    @property
    def is_person(self) -> bool:
        return is_person(vars(self))

    @property
    def event(self) -> str:
        return self.eventID or format_timestamp(self.eventStart)

    @property
    def coordinates(self) -> tuple[float, float, float, float] | None:
        if self.bboxX is None or self.bboxY is None or self.bboxWidth is None or self.bboxHeight is None:
            return None
        return float(self.bboxX), float(self.bboxY), float(self.bboxWidth), float(self.bboxHeight)

    @property
    def tags(self) -> dict[str, str]:
        pairs = (tag.partition(":") for tag in (self.observationTags or "").split("|"))
        return {key.strip(): value.strip() for key, _, value in pairs if value.strip()}

    @property
    def taxon(self) -> str | None:
        """The `taxon` tag, which vsfg writes in its own packages, or else the scientific name."""
        return self.tags.get("taxon") or self.scientificName


ROW_MODELS: dict[str, type[BaseModel]] = {
    "deployments": DeploymentRow,
    "media": MediaRow,
    "observations": ObservationRow,
}
