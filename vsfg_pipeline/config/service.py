"""Settings for the web service, the review page and exports."""

from typing import Literal

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection


class ServiceSettings(SettingsSection):
    """Limits of `vsfg serve`. Changes apply without a restart."""

    upload_megabytes: float = Field(default=40, gt=0, le=1000)
    """Maximum file size of an uploaded photo."""
    upload_megapixels: float = Field(default=64, gt=0)
    """Maximum resolution of an uploaded photo. `limits.megapixels` also applies."""
    queue: int = Field(default=32, ge=1, le=1000)
    """Maximum number of searches that wait for the model. Further requests get HTTP status 429."""
    job_photos: int = Field(default=100, ge=1, le=1000)
    """Maximum number of photos in one search job."""
    job_megabytes: float = Field(default=400, gt=0)
    """Maximum total upload size of one search job."""
    job_minutes: float = Field(default=30, gt=0, le=1440)
    """Minutes for which a finished job's results are kept."""
    show_people: bool = False
    """Serve the frames and crops of photos and clips that show a person."""
    usage_days: int = Field(default=365, ge=0, le=3650)
    """Days for which the local log of shown, clicked and accepted results is kept. 0 disables the log."""


class ReviewSettings(SettingsSection):
    """The queues of the review page."""

    recent_hours: float = Field(default=12, gt=0, le=8760)
    """The "last night" queue covers the batches whose files changed within this many hours of the latest change."""
    grid_size: int = Field(default=30, ge=2, le=100)
    """Maximum number of crops in a grid of look-alikes."""
    doubt_above: float = Field(default=0.8, gt=0, le=1)
    """Flag a label as likely wrong if the other labelled crops give another species at least this probability."""


class ExportSettings(SettingsSection):
    """Redaction and metadata of exports."""

    sensitive_species: tuple[str, ...] = ()
    """Species, genera or families. Exports hide every station where one is labelled or predicted."""
    sensitive_stations: tuple[str, ...] = ()
    """Stations to hide, in addition to those that the deployments table marks as sensitive."""
    sensitive_degrees: float = Field(default=0.1, ge=0.01, le=10)
    """A hidden station's latitude and longitude are rounded to a multiple of this. 0.1 is about 11 km."""
    names_are_scientific: bool = False
    """Set to true if your labels are scientific names. Camtrap DP then needs no checklist for scientificName."""
    title: str | None = None
    """The project's title in a Camtrap DP package."""
    contributors: tuple[str, ...] = ()
    """The people and organisations that a Camtrap DP package credits."""
    sampling_design: (
        Literal["simpleRandom", "systematicRandom", "clusteredRandom", "experimental", "targeted", "opportunistic"]
        | None
    ) = None
    """Camtrap DP's samplingDesign: how the camera sites were chosen. null is exported as opportunistic."""
    time_lapse: bool = False
    """Set to true if the cameras are triggered by a timer instead of by motion."""
    data_licence: str | None = None
    """The licence of a Camtrap DP package's tables, such as CC0-1.0. It is written when both licences are set."""
    media_licence: str | None = None
    """The licence of the photos and clips that the package lists, such as CC-BY-4.0."""
