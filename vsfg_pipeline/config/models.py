"""Settings for the inference runtime, the detector, the box filter, the encoder and the Dask cluster."""

from typing import Literal

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection

Pooling = Literal["own", "joined", "gem"]
Background = Literal["keep", "black", "trim"]


class RuntimeSettings(SettingsSection):
    """The inference runtime. A change makes nothing stale."""

    backend: Literal["auto", "openvino", "cuda", "torch"] = "auto"
    """auto selects cuda if there is a GPU, openvino on other x86 machines, and torch elsewhere."""

    int8: bool = True
    """Above 500 crops, encode in 8-bit integers if that is faster on this CPU and passes a check on your crops."""


class DetectorSettings(SettingsSection):
    """The object detector. A change reruns detection and keeps all labels."""

    weights: str = Field(default="yolo11n.pt", min_length=1)
    """An ultralytics name, megadetector, a .pt file, a DETR model on the hub, or none for photos that are crops."""

    classes: tuple[str, ...] = ()
    """The detector's classes that count as subjects. Empty: a COCO model's animals, or all but person and vehicle."""

    long_side: int | None = Field(default=None, ge=128, le=2560)
    """Detector input size in pixels; null uses the model's default. Raise it for birds under a tenth of the frame."""

    ask_classifier: bool = True
    """Check a COCO model's low-confidence boxes for birds with a small ImageNet classifier from the hub."""


class SubjectSettings(SettingsSection):
    """Which boxes become crops, and which crops are used for training. A change does not rerun detection."""

    min_score: float = Field(default=0.2, ge=0, le=1)
    """Minimum score of a kept box. Every detector's scores are calibrated to MegaDetector's scale."""

    min_person_score: float = Field(default=0.2, ge=0, le=1)
    """Minimum score at which a person detection causes the frame to be withheld."""

    min_training_score: float = Field(default=0.3, ge=0, le=1)
    """Minimum score of a training crop. Lower scores indicate an occluded, dark or blurred subject."""

    min_training_side: int = Field(default=48, ge=0, le=10_000)
    """Minimum length of the longer side of a training crop's box, in pixels."""

    max_hidden: float = Field(default=0.6, ge=0, le=1)
    """Maximum fraction of a training crop's box that another subject may cover."""

    min_edge_depth: float = Field(default=0.25, ge=0, le=1)
    """A subject at the frame's edge is excluded from training as cut off unless it extends this far into the frame."""


class EncoderSettings(SettingsSection):
    """The model that computes a feature vector for each crop."""

    name: str = Field(default="vit_small_patch14_dinov2.lvd142m", min_length=1)
    """Any timm model. Its pretrained weights are used until a model trained from it is promoted."""
    weights: str | None = None
    """Path of a local checkpoint of that architecture; null downloads the weights from the hub."""
    image_size: int = Field(default=252, ge=32, le=1024)
    """Side of the square input in pixels. Crops are padded, not distorted. Encoding time grows with its square."""
    pooling: Pooling = "own"
    """own: the model's classifier input; joined: that plus the mean local feature; gem: generalized mean pooling."""
    background: Background = "keep"
    """keep: unchanged; black: masked black; trim: masked gray and cropped to the subject. Applies to all images."""


class ClusterSettings(SettingsSection):
    """A Dask cluster for detection and embedding. A change makes nothing stale."""

    scheduler: str | None = Field(default=None, min_length=1)
    """The scheduler's address, such as tls://head:8786; null runs everything on this computer."""
    wait_seconds: float = Field(default=30, ge=1, le=86400)
    """Timeout for connecting to the scheduler, and for a worker to join when there is none."""
