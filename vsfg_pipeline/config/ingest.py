"""Settings for reading files, sampling clips, cropping, and assigning roles to directories."""

from typing import Annotated

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection

DirectoryName = Annotated[str, Field(pattern=r"^[^/\\]+$")]


class LimitSettings(SettingsSection):
    """A file that exceeds a limit is reported and skipped when it is first read. The rest of its batch is processed."""

    megapixels: float = Field(default=120, gt=0)
    """Maximum size of a photo or frame. Decoding needs up to 10 MB of memory per megapixel."""
    clip_minutes: float = Field(default=90, gt=0)
    """Maximum duration of a clip."""
    decode_seconds: float = Field(default=60, gt=0, le=86400)
    """Timeout for a decoder that produces no output. The file is retried on the next run."""


class VideoSettings(SettingsSection):
    """How frames are sampled from clips."""

    every_seconds: float = Field(default=1.0, ge=0.001)
    """Interval between sampled frames."""


class CropSettings(SettingsSection):
    """How boxes are cropped and stored."""

    margin: float = Field(default=0.1, ge=0, le=1)
    """Margin added on each side of the box, as a fraction of the box's size."""
    size: int = Field(default=336, ge=32, le=2048)
    """Maximum length of a stored crop's longer side, in pixels."""


class FolderSettings(SettingsSection):
    """Directory names that assign a role. Adding a directory that contains them registers one batch for each."""

    train: DirectoryName | None = None
    """Name of the training directory, labelled by its subdirectories. It is also searched if there is no gallery."""
    gallery: DirectoryName | None = None
    """Name of the directory that is searched and not trained on."""
    query: DirectoryName | None = None
    """Name of the directory that only `vsfg evaluate` uses, labelled by its subdirectories."""
