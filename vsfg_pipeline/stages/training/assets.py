"""Asset definitions for splits, training, evaluation and model promotion."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from vsfg_pipeline.config.training import NON_RECIPE_FIELDS, TrainingSettings
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import BUILD_REQUEST_RECORD, Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import (
    BOX_COLUMNS,
    CROP_ID,
    FLAG,
    GROUP_ID,
    INTEGER,
    NUMBER,
    PICTURE_ID,
    TEXT,
    ColumnSpec,
    TableSpec,
)
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.curation.assets import batch_ledger, duplicates, static_objects, visits
from vsfg_pipeline.stages.embedding.assets import SERVING_MODEL_INPUT, embeddings, features
from vsfg_pipeline.stages.labels.assets import labels

# Manifest inputs. The values are stored, so changing one makes existing outputs stale.
ENCODER_INPUT = "the encoder"
IMPORTED_SPLIT_INPUT = "a data set's own split"

_RECIPE_SETTINGS = tuple(f"training.{name}" for name in TrainingSettings.model_fields if name not in NON_RECIPE_FIELDS)
_SELECTION_FIELDS = ("min_crops", "max_crops_per_species", "max_unlabelled_crops", "stage1.loss", "stage2.pair_by")
_TRAINING_SET_SETTINGS = ("crops", "splits.validation_share", *(f"training.{name}" for name in _SELECTION_FIELDS))
_LABEL_COLUMNS = ("species", "subspecies", "sex", "age", "season", "pose", "occlusion", "individual")

SPLITS_TABLE = TableSpec(
    "crops",
    "One row for each kept crop.",
    ("crop_id",),
    [
        CROP_ID,
        ColumnSpec("group_id", TEXT, "Links the crops that share an individual, visit, duplicate cluster or picture"),
        ColumnSpec("split", TEXT, "train, validation, query, or none for a search-only crop or an unlabelled group"),
        ColumnSpec("held_out", FLAG, "Added as a query; the rest of its group is only excluded from training"),
    ],
)
EXAMPLES_TABLE = TableSpec(
    "examples",
    "One row for each crop that trains or tests a model, and for each query photo without a crop.",
    ("picture_id", "crop_id", "species"),
    [
        CROP_ID,
        PICTURE_ID,
        GROUP_ID,
        ColumnSpec("use", TEXT, "train, validation, query, or gallery for a crop that is only a retrieval target"),
        *(ColumnSpec(name, TEXT, "The crop's label") for name in _LABEL_COLUMNS),
        ColumnSpec("parts", TEXT, "JSON of part name to [x, y] in 0..1 of the upright picture"),
        *BOX_COLUMNS,
        ColumnSpec("folder", TEXT, "The batch name, then the directory within the batch"),
        ColumnSpec("station", TEXT, "The station where the picture was taken"),
        ColumnSpec("infrared", FLAG, "A greyscale frame, as taken with infrared light"),
        ColumnSpec("has_person", FLAG, "The frame contains a person, so the report omits the crop"),
    ],
)
SCORES_TABLE = TableSpec(
    "scores",
    "One row for each set of queries, stratum and measure.",
    ("queries", "stratum", "measure"),
    [
        ColumnSpec("queries", TEXT, "validation; field, the batches added as queries; or views of validation crops"),
        ColumnSpec("stratum", TEXT, "all, or a rarity, station or kind of light"),
        ColumnSpec("measure", TEXT, "Recall@K, MAP@R, candidate accuracy, or same_item for views"),
        ColumnSpec("count", INTEGER, "Queries in the stratum"),
        ColumnSpec("value", NUMBER, "0..1"),
        ColumnSpec("low", NUMBER, "Lower end of the 95% interval"),
        ColumnSpec("high", NUMBER, "Upper end of the 95% interval"),
    ],
)


def get_serving_version(lake: Lake) -> Mapping[str, str]:
    return {SERVING_MODEL_INPUT: registry.get_serving_model(lake).id}


def has_recent_promotion_decision(lake: Lake) -> bool:
    """Return whether a model of this encoder was assessed in the last week, after the last training request.

    If so, deleting the derived directory does not trigger training.
    """
    week_ago = (datetime.now(UTC) - timedelta(weeks=1)).isoformat()
    since = max(week_ago, lake.store.get_record(BUILD_REQUEST_RECORD, "training_set") or "")
    base = registry.get_pretrained_card(lake).base
    return any(
        record.value["base"] == base and record.made_at > since
        for record in lake.store.list_history(registry.PROMOTION_DECISION_RECORD)
    )


def get_imported_split_version(lake: Lake) -> Mapping[str, str]:
    return {IMPORTED_SPLIT_INPUT: lake.decisions.get_version("split")}


def get_encoder_version(lake: Lake) -> Mapping[str, str]:
    return {ENCODER_INPUT: registry.get_pretrained_card(lake).base}


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[batch_ledger, visits, duplicates, static_objects, labels],
    settings=["splits"],
    external_versions=get_imported_split_version,
    tables=[SPLITS_TABLE],
)
def splits(context: BuildContext) -> None:
    """Assigns each group of related crops to a split, so that no individual is in both training and validation."""
    from vsfg_pipeline.stages.training.splits import build_splits

    build_splits(context)


_TRAINING_SET_DEPS = [batch_ledger, visits, duplicates, static_objects, labels, splits, features]


@lake_asset(
    phase=Phase.TRAINING,
    group="training",
    deps=_TRAINING_SET_DEPS,
    settings=_TRAINING_SET_SETTINGS,
    external_versions=get_encoder_version,
    deferred_deps=_TRAINING_SET_DEPS,
    is_dormant=has_recent_promotion_decision,
    tables=[EXAMPLES_TABLE],
    code_version=2,
)
def training_set(context: BuildContext) -> None:
    """A snapshot of the crops to train and evaluate on, taken when training begins."""
    from vsfg_pipeline.stages.training.examples import build_training_set

    build_training_set(context)


@lake_asset(phase=Phase.TRAINING, group="training", deps=[training_set], settings=_RECIPE_SETTINGS)
def stage1_model(context: BuildContext) -> None:
    """Stage 1 weights, trained by species classification or, without labels, by SimCLR."""
    from vsfg_pipeline.stages.training.builds import build_stage1

    build_stage1(context)


@lake_asset(phase=Phase.TRAINING, group="training", deps=[training_set, stage1_model], settings=_RECIPE_SETTINGS)
def stage2_model(context: BuildContext) -> None:
    """The model after metric learning on labelled pairs, if there are any, stored with its model card."""
    from vsfg_pipeline.stages.training.builds import build_stage2

    build_stage2(context)


@lake_asset(phase=Phase.TRAINING, group="training", deps=[training_set, stage2_model], tables=[SCORES_TABLE])
def evaluation(context: BuildContext) -> None:
    """The trained model's scores on validation and field queries, by stratum, and its HTML report."""
    from vsfg_pipeline.stages.training.builds import build_evaluation

    build_evaluation(context)


@lake_asset(
    phase=Phase.TRAINING,
    group="training",
    deps=[training_set, evaluation],
    settings=["promotion"],
    external_versions=get_serving_version,
    precedes=[embeddings],
)
def promoted_model(context: BuildContext) -> None:
    """The serving model: the pretrained encoder until a trained model outperforms it on held-out crops."""
    from vsfg_pipeline.stages.training.builds import build_promotion

    build_promotion(context)


@lake_asset(phase=Phase.TRAINING, group="training", deps=[training_set, stage2_model], settings=["training.distil"])
def student_model(context: BuildContext) -> None:
    """An optional small model distilled from the trained model. It can be promoted like any other."""
    from vsfg_pipeline.stages.training.builds import build_student

    build_student(context)
