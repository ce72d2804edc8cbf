"""Settings for training and model promotion."""

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from vsfg_pipeline.config.section import SettingsSection

Proportion = Annotated[float, Field(ge=0, le=1)]
NON_RECIPE_FIELDS = {"distil", "processes", "machines", "coordinator"}
"""Fields of `training` that do not affect the two-stage model, so that changing them causes no retraining."""


class HeadSettings(SettingsSection):
    kind: Literal["gated", "linear", "none"] = "gated"
    """gated: a learned projection for known species, joined to the whitened feature; linear: only the projection."""
    dimensions: int = Field(default=128, ge=8, le=2048)
    """Size of the learned projection."""
    shrinkage: float = Field(default=1.0, gt=0, le=1000)
    """Regularization of the whitening. Higher values keep the feature closer to the pretrained one."""
    species_weight: float = Field(default=1.2, gt=0, le=10)
    """Weight of a gated head's projection. Higher values favor the right species over the identical item."""
    hidden: int = Field(default=0, ge=0, le=8192)
    """Size of a SimCLR-style hidden layer that replaces whitening in a linear head. 0 disables it."""

    @field_validator("hidden")
    @classmethod
    def _validate_hidden(cls, hidden: int, info: ValidationInfo) -> int:
        if hidden and info.data.get("kind") != "linear":
            raise ValueError("a hidden layer needs training.head.kind to be linear")
        return hidden


class AugmentSettings(SettingsSection):
    views: int = Field(default=2, ge=0, le=32)
    """Number of augmented views of each crop when features are cached. 0 disables augmentation in every mode."""
    harsh_share: Proportion = 0.5
    """Fraction of batches with harsh augmentation. The others get a flip, a slight crop and slight lighting changes."""
    background_crop: Proportion = 0.0
    """Probability that the margin around the subject is cropped off."""
    smallest_crop: float = Field(default=0.5, ge=0.05, le=1)
    """Minimum fraction of the area that a harsh view's random crop keeps."""
    light: Proportion = 0.4
    """Maximum change in a harsh view's brightness and contrast."""
    gamma: float = Field(default=0.4, ge=0, le=0.9)
    """Maximum change in a harsh view's gamma."""
    sun_flare: Proportion = 0.15
    """Probability of sun flare in a harsh view."""
    fog: Proportion = 0.2
    """Probability of fog in a harsh view."""
    noise: Proportion = 0.3
    """Probability of sensor noise in a harsh view."""
    motion_blur: Proportion = 0.2
    """Probability of motion blur in a harsh view."""
    rain: Proportion = 0.1
    """Probability of rain in a harsh view."""
    occlusion: Proportion = 0.2
    """Probability that patches of a harsh view are covered."""
    grey: Proportion = 0.2
    """Probability that a harsh view is converted to grayscale, like an infrared frame."""
    low_resolution: Proportion = 0.2
    """Probability that a harsh view is downscaled, like a distant subject."""
    colour_jitter: Proportion = 0.0
    """Maximum change in a harsh view's brightness, contrast and saturation, applied in random order."""
    hue: float = Field(default=0.0, ge=0, le=0.5)
    """Maximum change in a harsh view's hue, as a fraction of the color wheel."""
    gentle_folders: list[str] = Field(default=[])
    """Names of directories or batches in which color distinguishes items, so that color augmentation is reduced."""
    gentle_share: Proportion = 0.25
    """Factor applied to colour_jitter, hue and grey in gentle_folders."""
    erasing: Proportion = 0.0
    """Probability that one rectangle, of up to a fifth of a harsh view, is erased."""
    shadow: Proportion = 0.0
    """Probability that a shadow falls across a harsh view."""
    blur: Proportion = 0.0
    """Probability that a harsh view is out of focus."""
    jpeg: Proportion = 0.0
    """Probability that a harsh view is JPEG-compressed."""
    jpeg_quality: int = Field(default=75, ge=1, le=100)
    """JPEG quality of that compression."""


class StageSettings(SettingsSection):
    epochs: float = Field(default=20, ge=0, le=10_000)
    """Passes over the training set, reduced if necessary to fit the time budget. 0 skips the stage."""
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    """AdamW's peak learning rate for the head."""
    backbone_learning_rate: float = Field(default=2e-5, gt=0, le=1)
    """AdamW's peak learning rate for the backbone, where it is tuned."""


class FirstStageSettings(StageSettings):
    loss: Literal["classification", "simclr"] = "classification"
    """classification learns the species. simclr needs no labels: it learns to match two views of one crop."""
    temperature: float = Field(default=0.1, ge=0.01, le=10)
    """SimCLR's temperature."""
    batch_size: int = Field(default=128, ge=2, le=8192)
    """Number of crops in each training step."""


class MetricSettings(StageSettings):
    loss: Literal["circle", "triplet"] = "circle"
    """The metric learning loss: circle or triplet."""
    pair_by: Literal["species", "individual"] = "species"
    """The label that defines a positive pair. individual falls back to species until two individuals are labelled."""
    circle_margin: float = Field(default=0.25, gt=0, lt=0.5)
    """Circle loss's margin."""
    circle_scale: float = Field(default=80, ge=1, le=1024)
    """Circle loss's scale. Values near 1 give almost no learning."""
    triplet_margin: float = Field(default=1.0, gt=0, le=2)
    """Triplet loss's margin, as a distance between unit vectors."""
    species_per_batch: int = Field(default=32, ge=2, le=1024)
    """Number of species in each training batch (P in P x K sampling)."""
    crops_per_species: int = Field(default=4, ge=2, le=64)
    """Number of crops of each species in a training batch (K in P x K sampling)."""
    confused_share: Proportion = 0.5
    """Probability that the next species sampled for a batch is one that stage 1 confuses with the previous one."""
    attribute_pairing: bool = True
    """Exclude positive pairs whose subspecies, sex, age or season labels differ."""


class DistilSettings(SettingsSection):
    enabled: bool = False
    """Also distil the trained model into a small student model, which `vsfg models promote` can activate."""
    encoder: str = Field(default="deit_tiny_patch16_224.fb_in1k", min_length=1)
    """The student's timm model."""
    image_size: int = Field(default=224, ge=32, le=1024)
    """The student's input size."""
    epochs: float = Field(default=40, gt=0, le=10_000)
    """Passes over the training set, reduced if necessary to fit the student's time budget."""
    batch_size: int = Field(default=32, ge=2, le=8192)
    """Number of crops in each training step."""
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    """AdamW's peak learning rate for the student's backbone."""
    minutes: float = Field(default=30, gt=0, le=100_000)
    """The student's time budget."""


class TrainingSettings(SettingsSection):
    """How the embedding model is trained on your crops."""

    tune: Literal["auto", "head", "blocks", "backbone"] = "auto"
    """The layers to train. auto: the head on a CPU; on a GPU also the last blocks, with stabilizing defaults."""
    blocks: int = Field(default=2, ge=0, le=64)
    """Number of final backbone blocks that `tune: blocks` trains. 0 trains only the head and GeM's exponent."""
    minutes: float = Field(default=10, gt=0, le=100_000)
    """Time budget of both stages. It is converted to a step count once, so a resumed run gives the same model."""
    processes: int = Field(default=1, ge=1, le=64)
    """Number of data-parallel processes on each machine when the backbone is tuned. Use one for each GPU."""
    coordinator: str | None = Field(default=None, pattern=r"^\S+:\d{1,5}$")
    """For several machines: the HOST:PORT at which the others reach the machine that runs the pipeline."""
    machines: int = Field(default=1, ge=1, le=1024)
    """Number of training machines. Run `vsfg models assist` on each, except the one that runs the pipeline."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Random seed. The same seed, data and step counts give the same model."""
    min_crops: int = Field(default=40, ge=4)
    """Training is skipped with fewer crops. Classification counts only labelled crops, and needs two species."""
    max_crops_per_species: int = Field(default=200, ge=2)
    """Maximum number of training crops of one species, sampled across its groups."""
    max_unlabelled_crops: int = Field(default=20_000, ge=0)
    """Maximum number of crops without a species for training and validation, with simclr or pairing by individual."""
    warmup_steps: int = Field(default=0, ge=0)
    """Number of learning rate warm-up steps, capped at a tenth of a stage."""
    gradient_norm: float = Field(default=0.0, ge=0)
    """Gradients are clipped to this norm. 0 disables clipping."""
    weight_average: float = Field(default=0.0, ge=0, lt=1)
    """Decay of the weights' moving average, lowered to span a fifth of a short stage. 0 disables averaging."""
    mixed_precision: bool = True
    """Tune the backbone in bfloat16 if the hardware supports it."""
    parts: list[str] = Field(default=["bill", "eye", "wing"])
    """Annotated body parts that the model learns to locate. Left and right are merged, and beak counts as bill."""
    part_loss: float = Field(default=0.3, ge=0, le=100)
    """Weight of the part localization loss when the backbone is tuned."""
    pose_weights: dict[str, Proportion] = Field(default={"flying": 0.8, "back": 0.6})
    """Loss weight of a crop by its pose label. Other poses have weight 1."""
    occlusion_weights: dict[str, Proportion] = Field(default={"partial": 0.7, "heavy": 0.3})
    """Loss weight of a crop by its occlusion label. Other values have weight 1."""
    head: HeadSettings = HeadSettings()
    """The layers that map the backbone's feature to the embedding."""
    augment: AugmentSettings = AugmentSettings()
    """Data augmentation of training crops."""
    stage1: FirstStageSettings = FirstStageSettings()
    """Stage 1: species classification, or SimCLR without labels."""
    stage2: MetricSettings = MetricSettings()
    """Stage 2: metric learning on pairs. It is skipped if there are no labels."""
    distil: DistilSettings = DistilSettings()
    """Optional distillation into a small student model."""

    @field_validator("head")
    @classmethod
    def _validate_head(cls, head: HeadSettings, info: ValidationInfo) -> HeadSettings:
        if head.kind == "none" and info.data.get("tune") in ("auto", "head"):
            raise ValueError("with no head there is nothing to train unless training.tune is blocks or backbone")
        return head

    @field_validator("machines")
    @classmethod
    def _validate_machines(cls, machines: int, info: ValidationInfo) -> int:
        if machines > 1 and not info.data.get("coordinator"):
            raise ValueError("several machines need training.coordinator, the HOST:PORT at which they meet")
        return machines

    @field_validator("stage1")
    @classmethod
    def _validate_stage1(cls, stage: FirstStageSettings, info: ValidationInfo) -> FirstStageSettings:
        if stage.loss == "simclr" and "augment" in info.data and not info.data["augment"].views:
            raise ValueError("simclr matches augmented views, so training.augment.views must be at least 1")
        return stage

    @property
    def is_self_supervised(self) -> bool:
        return self.stage1.loss == "simclr"

    @property
    def is_instance_retrieval(self) -> bool:
        """Whether the model is trained to retrieve the identical item, and not only its species."""
        return self.is_self_supervised or self.stage2.pair_by == "individual"


class PromotionSettings(SettingsSection):
    """When a newly trained model replaces the serving model."""

    automatic: bool = True
    """Promote a newly trained model if it meets the criteria below. With false, use `vsfg models promote`."""
    margin: Proportion = 0.01
    """Minimum gain in MAP@R (0 to 1) over the serving model, by species or, where it is measured, by item."""
    min_groups: int = Field(default=20, ge=1)
    """Minimum number of validation groups that neither model was trained on."""
    rare_tolerance: Proportion = 0.02
    """Maximum loss in MAP@R for rare species, and for either of the species and item scores when the other improves."""
