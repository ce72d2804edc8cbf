"""Assets that merge all batches into the ledger, and derive visits, duplicates and static objects from it."""

from dataclasses import replace

from vsfg_pipeline.lake.batches import BATCH_RECORD
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.pinned_options import PINNED_OPTIONS_RECORD
from vsfg_pipeline.lake.scan import is_directory_readable
from vsfg_pipeline.lake.tables import BATCH, FILE, FLAG, INTEGER, TEXT, ColumnSpec, TableSpec
from vsfg_pipeline.stages.curation.tables import (
    BORDERLINE_TABLE,
    CAPTURE_OVERRIDE_RECORD,
    CLOCK_OFFSET_RECORD,
    CLOCK_ZONE_RECORD,
    COMPARED_TABLE,
    DEPLOYMENT_RECORD,
    DEPLOYMENTS_TABLE,
    DUPLICATES_TABLE,
    IMPORTED_OBSERVATION_RECORD,
    PAIRS_TABLE,
    SEARCHED_TABLE,
    SENSITIVE_STATION_RECORD,
    STATIC_CROPS_TABLE,
    VISIT_FILES_TABLE,
    VISITS_TABLE,
)
from vsfg_pipeline.stages.ingest.assets import CROPS_TABLE, FILES_TABLE, FRAMES_TABLE, crops, detections, raw_media
from vsfg_pipeline.taxonomy.names import get_label_versions
from vsfg_pipeline.utils.hashing import compute_digest

# Keys of `Manifest.inputs`. Their values are stored.
BATCH_LIST_INPUT = "the list of batches"
BATCH_DIRECTORIES_INPUT = "the batches' places"
CARD_OPTIONS_INPUT = "the options of earlier cards and the clock zones"
MOVED_BATCHES_INPUT = "the folders that have moved"
PAIR_DECISIONS_INPUT = "people's answers on pairs"
IMPORTED_OBSERVATIONS_INPUT = "imported observations"
_VISIT_RECORDS_BY_INPUT = {
    "the deployments": DEPLOYMENT_RECORD,
    "the sensitive stations": SENSITIVE_STATION_RECORD,
    IMPORTED_OBSERVATIONS_INPUT: IMPORTED_OBSERVATION_RECORD,
    "imported times and places": CAPTURE_OVERRIDE_RECORD,
    "the clock offsets": CLOCK_OFFSET_RECORD,
}

_VERSIONED_ASSETS = ("raw_media", "detections", "crops")
_PRESENT_IN_OTHER_BATCH_QUERY = """
SELECT 1 FROM files INDEXED BY files_by_picture WHERE present AND batch != ?1
AND picture_id IN (SELECT picture_id FROM files WHERE batch = ?1 AND present ORDER BY file LIMIT 10) LIMIT 1
"""

PATH = ColumnSpec("path", TEXT, "Absolute path of the original")
HAS_PERSON = ColumnSpec("has_person", FLAG, "A person is in the frame")
PATTERN = ColumnSpec("pattern", TEXT, "Reads station and camera from a file's path")
FOLDER_LABELS = ColumnSpec("folder_labels", FLAG, "A photo's directory name is its species label")
ROLE = ColumnSpec("role", TEXT, "both, train, gallery or query")

LEDGER_BATCHES_TABLE = TableSpec(
    "batches",
    "One row for each batch, with the input versions that the whole-lake tables were built from.",
    ("position",),
    [
        BATCH,
        ColumnSpec("position", INTEGER, "Order of registration"),
        ColumnSpec("folder", TEXT, "Absolute path"),
        ColumnSpec("station", TEXT, "The batch's `--station` option"),
        PATTERN,
        FOLDER_LABELS,
        ROLE,
        ColumnSpec("options_version", TEXT, "Version of its clock zones and of its earlier cards' options"),
        *(ColumnSpec(f"{asset}_version", TEXT, f"Version of its {asset}") for asset in _VERSIONED_ASSETS),
    ],
)
LEDGER_FILES_TABLE = replace(
    FILES_TABLE,
    columns=[
        PATH,
        *FILES_TABLE.columns,
        ColumnSpec("card_station", TEXT, "The `--station` option of the file's card"),
        PATTERN,
        FOLDER_LABELS,
        ROLE,
        ColumnSpec("clock_zone", TEXT, "Time zone of the camera's clock, from `vsfg clock --zone`"),
    ],
)
LEDGER_FRAMES_TABLE = replace(FRAMES_TABLE, columns=[PATH, FILE, *FRAMES_TABLE.columns, HAS_PERSON])
LEDGER_CROPS_TABLE = replace(
    CROPS_TABLE,
    columns=[
        CROPS_TABLE.columns[0],
        PATH,
        FILE,
        *CROPS_TABLE.columns[1:],
        HAS_PERSON,
        ColumnSpec("searched", FLAG, "At least one batch with this picture is searched"),
        ColumnSpec("for_training", FLAG, "The picture is in a training batch, and in no query batch"),
        ColumnSpec("held_out", FLAG, "The picture is in a query batch"),
    ],
)


def find_moved_batches(lake: Lake) -> list[str]:
    """Return the names of the batches whose directory is unreadable and whose pictures another batch has.

    That happens when a renamed directory is added again. Only the first ten files of a batch are checked, so the cost
    is low when a drive with a thousand batches is unmounted.
    """
    unreadable = (batch.name for batch in lake.batches.list_all() if not is_directory_readable(batch.directory))
    return [name for name in unreadable if lake.store.fetch_all(_PRESENT_IN_OTHER_BATCH_QUERY, (name,))]


def _get_ledger_input_versions(lake: Lake) -> dict[str, str]:
    return {
        BATCH_LIST_INPUT: lake.store.get_version(BATCH_RECORD),
        CARD_OPTIONS_INPUT: ".".join(map(lake.store.get_version, (PINNED_OPTIONS_RECORD, CLOCK_ZONE_RECORD))),
        MOVED_BATCHES_INPUT: ", ".join(find_moved_batches(lake)),
        BATCH_DIRECTORIES_INPUT: compute_digest([batch.directory for batch in lake.batches.list_all()]),
    }


def _get_visit_input_versions(lake: Lake) -> dict[str, str]:
    return {name: lake.store.get_version(kind) for name, kind in _VISIT_RECORDS_BY_INPUT.items()}


def _get_duplicate_input_versions(lake: Lake) -> dict[str, str]:
    return {PAIR_DECISIONS_INPUT: lake.decisions.get_version("pair")}


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[raw_media, detections, crops],
    external_versions=_get_ledger_input_versions,
    code_version=2,
    tables=[LEDGER_BATCHES_TABLE, LEDGER_FILES_TABLE, LEDGER_FRAMES_TABLE, LEDGER_CROPS_TABLE],
)
def batch_ledger(context: BuildContext) -> None:
    """Every batch's files, frames and crops in one set of tables, with each batch's version. Copies count once."""
    from vsfg_pipeline.stages.curation.ledger import build_ledger

    build_ledger(context)


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[batch_ledger],
    settings=["visits"],
    external_versions=_get_visit_input_versions,
    tables=[VISIT_FILES_TABLE, VISITS_TABLE, DEPLOYMENTS_TABLE],
    code_version=2,
)
def visits(context: BuildContext) -> None:
    """Each file's station, corrected time and visit, and the cameras' deployments."""
    from vsfg_pipeline.stages.curation.visits import build_visits

    build_visits(context)


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[batch_ledger],
    settings=["duplicates", "crops"],
    external_versions=_get_duplicate_input_versions,
    tables=[DUPLICATES_TABLE, BORDERLINE_TABLE, PAIRS_TABLE, SEARCHED_TABLE],
)
def duplicates(context: BuildContext) -> None:
    """Crops that duplicate another, by perceptual hash and pixel comparison. Each cluster keeps its sharpest crop."""
    from vsfg_pipeline.stages.curation.duplicates import build_duplicates

    build_duplicates(context)


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[batch_ledger, visits],
    settings=["static", "crops"],
    external_versions=get_label_versions,
    tables=[STATIC_CROPS_TABLE, COMPARED_TABLE],
    code_version=2,
)
def static_objects(context: BuildContext) -> None:
    """Crops of objects such as stumps and rocks, which are detected repeatedly at one position and never change."""
    from vsfg_pipeline.stages.curation.static_objects import build_static_objects

    build_static_objects(context)
