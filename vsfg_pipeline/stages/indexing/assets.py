"""Asset definitions for the search indexes, the species gallery and the search catalog."""

from collections.abc import Mapping
from importlib.util import find_spec

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import (
    BATCH,
    BOX_COLUMNS,
    CROP_ID,
    FLAG,
    FRAME_MS,
    GROUP_ID,
    INTEGER,
    PICTURE_ID,
    TEXT,
    TIME,
    VECTOR,
    ColumnSpec,
    TableSpec,
)
from vsfg_pipeline.stages.curation.assets import HAS_PERSON, PATH, batch_ledger, duplicates, static_objects, visits
from vsfg_pipeline.stages.curation.tables import STATION, VISIT_ID
from vsfg_pipeline.stages.embedding.assets import embeddings
from vsfg_pipeline.stages.ingest.assets import crops
from vsfg_pipeline.stages.labels.assets import CROP_LABELS_TABLE, labels
from vsfg_pipeline.stages.training.assets import splits
from vsfg_pipeline.utils.hashing import compute_digest

# Manifest inputs. The values are stored, so changing one makes existing outputs stale.
SEARCHED_BATCHES_INPUT = "the searched batches"
DESCRIPTION_SEARCH_INPUT = "search by description"
INDEX_SETTINGS_INPUT = "the setting 'index'"
BATCH_SEARCHED_INPUT = "whether the batch is searched"

POSITION = ColumnSpec("position", INTEGER, "Row in the species gallery; null for a crop that is not in it")
_CATALOG_LABEL_COLUMNS = (
    "taxon",
    "species",
    "subspecies",
    "scientific_name",
    "sex",
    "age",
    "season",
    "individual",
    "source",
    "blank",
    "parts",
)
INDEX_IDS_TABLE = TableSpec(
    "ids",
    "One row for each vector in the index.",
    ("id",),
    [
        ColumnSpec("id", INTEGER, "Position in the index, numbered across its segments"),
        CROP_ID,
        ColumnSpec("live", FLAG, "False if the crop was removed from the lake; the next rebuild drops the vector"),
    ],
)
GALLERY_MEMBERS_TABLE = TableSpec(
    "members",
    "One row for each labelled crop that is eligible for the species gallery.",
    ("crop_id",),
    [CROP_ID, ColumnSpec("species", TEXT, "The crop's label"), GROUP_ID, POSITION],
)
CATALOG_ENTRIES_TABLE = TableSpec(
    "entries",
    "One row for each kept crop, with every column that search filters on or returns.",
    ("crop_id",),
    [
        CROP_ID,
        ColumnSpec("id", INTEGER, "Position in the index; null for a crop that is not searched"),
        POSITION,
        ColumnSpec("cluster", INTEGER, "Zero-based row of the sharpest crop in its duplicate cluster"),
        GROUP_ID,
        ColumnSpec("held_out", FLAG, "A query crop, which is excluded from the species gallery"),
        PATH,
        PICTURE_ID,
        FRAME_MS,
        *BOX_COLUMNS,
        STATION,
        ColumnSpec("taken_at", TIME, "Local time at the station"),
        VISIT_ID,
        HAS_PERSON,
        *(column for column in CROP_LABELS_TABLE.columns if column.name in _CATALOG_LABEL_COLUMNS),
    ],
)
DESCRIPTION_VECTORS_TABLE = TableSpec(
    "vectors",
    "One row for each kept crop.",
    ("crop_id",),
    [BATCH, CROP_ID, ColumnSpec("vector", VECTOR, "Unit length")],
)


def get_description_unavailable_reason(lake: Lake) -> str | None:
    """Return why search by description is unavailable and how to enable it, or None if it is available."""
    missing = None if find_spec("open_clip") else "needs an extra: in vsfg's folder, `pip install -e '.[text]'`"
    disabled = (
        None if lake.settings.search.description.enabled else "is off: `vsfg config search.description.enabled=true`"
    )
    problems = ". It also ".join(filter(None, (disabled, missing)))
    return f"Search by description {problems}, then `vsfg run`." if problems else None


def get_searched_batches_version(lake: Lake) -> Mapping[str, str]:
    names = [batch.name for batch in lake.batches.list_all() if batch.is_searched]
    return {SEARCHED_BATCHES_INPUT: compute_digest(names)}


def get_description_search_version(lake: Lake) -> Mapping[str, str]:
    return {DESCRIPTION_SEARCH_INPUT: "off" if get_description_unavailable_reason(lake) else "on"}


def get_batch_searched_version(lake: Lake, batch: Batch) -> Mapping[str, str]:
    return {BATCH_SEARCHED_INPUT: str(batch.is_searched)}


def get_description_index_versions(lake: Lake) -> Mapping[str, str]:
    """Include the searched batches and index settings only if the asset is not skipped."""
    index_versions = {
        **get_searched_batches_version(lake),
        INDEX_SETTINGS_INPUT: compute_digest(lake.settings.index.model_dump()),
    }
    return {
        **get_description_search_version(lake),
        **({} if get_description_unavailable_reason(lake) else index_versions),
    }


@lake_asset(
    phase=Phase.LAKE,
    group="search",
    deps=[embeddings],
    settings=["index"],
    external_versions=get_searched_batches_version,
    tables=[INDEX_IDS_TABLE],
    code_version=3,
)
def faiss_index(context: BuildContext) -> None:
    """The Faiss index of the searched embeddings. Appended to on each run; rebuilt weekly or when recall drops."""
    from vsfg_pipeline.stages.indexing.index_build import build_faiss_index

    build_faiss_index(context)


@lake_asset(
    phase=Phase.LAKE,
    group="search",
    deps=[embeddings, batch_ledger, duplicates, static_objects, labels, splits],
    tables=[GALLERY_MEMBERS_TABLE],
    code_version=4,
)
def species_gallery(context: BuildContext) -> None:
    """The labelled crops that species candidates are scored against, with the calibration of their probabilities."""
    from vsfg_pipeline.stages.indexing.gallery import build_gallery

    build_gallery(context)


@lake_asset(
    phase=Phase.LAKE,
    group="search",
    deps=[faiss_index, species_gallery, batch_ledger, visits, duplicates, static_objects, labels, splits],
    settings=["crops"],
    tables=[CATALOG_ENTRIES_TABLE],
    code_version=4,
)
def search_catalog(context: BuildContext) -> None:
    """One search generation: a model, its preprocessing, its index and gallery, and each crop's result fields."""
    from vsfg_pipeline.stages.indexing.catalog import build_catalog

    build_catalog(context)


@lake_asset(
    phase=Phase.IDENTIFY,
    group="search",
    deps=[crops],
    external_versions=get_description_search_version,
    batch_versions=get_batch_searched_version,
    tables=[DESCRIPTION_VECTORS_TABLE],
)
def description_vectors(context: BuildContext) -> None:
    """The SigLIP embedding of each kept crop. Skipped unless `search.description.enabled` is set."""
    from vsfg_pipeline.stages.indexing.descriptions import build_description_vectors

    build_description_vectors(context)


@lake_asset(
    phase=Phase.REPORT,
    group="search",
    deps=[description_vectors],
    external_versions=get_description_index_versions,
    tables=[INDEX_IDS_TABLE],
    code_version=2,
)
def description_index(context: BuildContext) -> None:
    """The Faiss index of the SigLIP embeddings. Skipped unless `search.description.enabled` is set."""
    from vsfg_pipeline.stages.indexing.descriptions import build_description_index

    build_description_index(context)
