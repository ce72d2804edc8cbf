"""Settings for visits, duplicates, static objects, splits and labels."""

from typing import Literal

from pydantic import Field, field_validator

from vsfg_pipeline.config.section import SettingsSection
from vsfg_pipeline.utils.time_zones import parse_time_zone


class VisitSettings(SettingsSection):
    """How frames are grouped into visits, and how camera effort is inferred."""

    gap_seconds: float = Field(default=300, ge=0, le=86_400)
    """Consecutive frames of a station belong to one visit if they are at most this many seconds apart."""

    time_zone: str | None = None
    """The time zone of stations whose deployment specifies none, such as Europe/Brussels."""

    silence_days: float = Field(default=45, gt=0, le=36_500)
    """For deployments with inferred dates, a gap of more than this many days between photos counts as an outage."""

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, name: str | None) -> str | None:
        if name is not None:
            parse_time_zone(name)
        return name


class DuplicateSettings(SettingsSection):
    """Thresholds for treating two crops as duplicates."""

    max_difference: float = Field(default=0.35, ge=0, le=2)
    """Crops are duplicates if their most different patch differs by at most this fraction of their contrast."""

    borderline_difference: float = Field(default=0.6, ge=0, le=2)
    """Pairs that differ by more than max_difference and at most this are listed for review instead of being merged."""


class StaticSettings(SettingsSection):
    """Thresholds for treating a repeated box as a static object, such as a stump or a rock."""

    min_frames: int = Field(default=15, ge=2)
    """Minimum number of frames in which a camera shows the same pixels in the same box."""

    min_hours: float = Field(default=18, gt=0, le=8760)
    """Minimum time that those frames span. It should exceed the time for which a bird sleeps."""

    min_likeness: float = Field(default=0.7, ge=0, le=1)
    """Minimum texture correlation between those crops. A bird that shifts on its nest falls below it."""


class SplitSettings(SettingsSection):
    """How groups are divided between training and validation. A change reassigns every group."""

    by: Literal["visit", "station"] = "visit"
    """The unit that is kept within one split. Use station to measure accuracy at a new site."""

    validation_share: float = Field(default=0.2, ge=0, le=0.5)
    """Fraction of each species' labelled crops that is used for validation."""

    min_groups: int = Field(default=3, ge=2)
    """A species with fewer groups is used for training only. Two are enough when splitting by station."""


class LabelSettings(SettingsSection):
    """How labels are interpreted."""

    hemisphere: Literal["north", "south"] = "north"
    """Determines the season of a date when the deployment has no latitude."""
    keyword_roots: tuple[str, ...] = ("Species", "Taxon", "Taxa", "Taxonomy")
    """XMP keywords under these roots are species. Other keywords must be in the checklist or in another label."""
    names_are_taxa: bool = True
    """Parse sex, age, index order, lists and words such as hiker in label names. Set false for product names."""
    not_species: tuple[str, ...] = ()
    """Names that are reported but never trained on, in addition to higher taxa, unknown, person and vehicle."""
