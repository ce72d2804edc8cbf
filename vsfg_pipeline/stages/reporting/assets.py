"""Assets that identify crops and aggregate them into observations."""

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import BATCH, CROP_ID, FLAG, INTEGER, NUMBER, TEXT, ColumnSpec, TableSpec
from vsfg_pipeline.stages.curation.assets import (
    IMPORTED_OBSERVATIONS_INPUT,
    batch_ledger,
    duplicates,
    static_objects,
    visits,
)
from vsfg_pipeline.stages.curation.tables import (
    CAMERA_DAYS,
    DATES_INFERRED,
    IMPORTED_OBSERVATION_RECORD,
    STATION,
    TAXON,
    VISIT_COLUMNS,
)
from vsfg_pipeline.stages.embedding.assets import embeddings, features
from vsfg_pipeline.stages.indexing.assets import species_gallery
from vsfg_pipeline.stages.labels.assets import labels

CANDIDATES_TABLE = TableSpec(
    "candidates",
    "One row for each crop and candidate. A labelled crop is not compared with its own group.",
    ("crop_id", "rank"),
    [
        CROP_ID,
        BATCH,
        ColumnSpec("rank", INTEGER, "1 is the most likely"),
        ColumnSpec("species", TEXT, "A species that has labelled crops"),
        ColumnSpec("probability", NUMBER, "Calibrated on the labelled crops; at most 0.1 when unknown"),
        ColumnSpec("familiarity", NUMBER, "0..1; low suggests a species that has no labelled crops"),
        ColumnSpec("unknown", FLAG, "Too dissimilar to the labelled crops for a reliable first candidate"),
        ColumnSpec("accepted", FLAG, "The probability reaches the threshold for 98% precision on labelled crops"),
        ColumnSpec("model", TEXT, "The model that made the prediction"),
    ],
)
EVENTS_TABLE = TableSpec(
    "events",
    "One row for each visit and taxon.",
    ("visit_id", "species", "observation_id"),
    [
        ColumnSpec("observation_id", TEXT, "Stable while the visit id and the taxon are unchanged"),
        *VISIT_COLUMNS,
        TAXON,
        ColumnSpec("scientific_name", TEXT, "From the checklist or an import"),
        ColumnSpec("count", INTEGER, "Maximum count in one frame: stated, or else estimated from the boxes"),
        ColumnSpec("confirmed", FLAG, "From a label, not a prediction"),
        ColumnSpec("probability", NUMBER, "Mean over the visit's crops of this taxon; null when confirmed"),
        ColumnSpec("model", TEXT, "The model that made the prediction"),
        ColumnSpec("count_estimated", FLAG, "No source states the count; independent of `confirmed`"),
    ],
)
RATES_TABLE = TableSpec(
    "rates",
    "One row for each station and taxon, with a zero where a working camera did not see it.",
    ("station", "species"),
    [
        STATION,
        TAXON,
        ColumnSpec("visits", INTEGER, "Visits while a camera was working, confirmed or predicted"),
        ColumnSpec("confirmed_visits", INTEGER, "The number of those visits that have a label"),
        CAMERA_DAYS,
        DATES_INFERRED,
        ColumnSpec("visits_per_day", NUMBER, "Visits for each camera-day; null below one camera-day"),
    ],
)


def _get_observation_input_versions(lake: Lake) -> dict[str, str]:
    return {IMPORTED_OBSERVATIONS_INPUT: lake.store.get_version(IMPORTED_OBSERVATION_RECORD)}


@lake_asset(
    phase=Phase.IDENTIFY,
    group="results",
    deps=[features, embeddings, species_gallery],
    settings=["search.candidates"],
    deferred_deps=[species_gallery],
    tables=[CANDIDATES_TABLE],
    code_version=2,
)
def identifications(context: BuildContext) -> None:
    """Ranked candidate species for each kept crop. Old batches are refreshed weekly, and when they are read."""
    from vsfg_pipeline.stages.reporting.identifications import build_identifications

    build_identifications(context)


@lake_asset(
    phase=Phase.REPORT,
    group="results",
    deps=[batch_ledger, visits, duplicates, static_objects, labels, identifications],
    external_versions=_get_observation_input_versions,
    tables=[EVENTS_TABLE, RATES_TABLE],
    code_version=3,
)
def observations(context: BuildContext) -> None:
    """The taxa and counts of each visit, and each station's visits per camera-day."""
    from vsfg_pipeline.stages.reporting.observations import build_observations

    build_observations(context)
