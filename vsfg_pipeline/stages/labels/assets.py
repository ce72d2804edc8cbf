"""The asset that resolves every source of labels."""

import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.lake.tables import CROP_ID, FLAG, FRAME_MS, INTEGER, PICTURE_ID, TEXT, ColumnSpec, TableSpec
from vsfg_pipeline.stages.curation.assets import batch_ledger, duplicates, static_objects, visits
from vsfg_pipeline.taxonomy.names import LABELS_INPUT, get_label_versions

SOURCE = ColumnSpec("source", TEXT, "Where the taxon comes from: folder, xmp, review, or an imported format")
TAXON = (
    ColumnSpec("taxon", TEXT, "The labelled taxon, at any rank; null for blank, a conflict or a misspelling"),
    ColumnSpec("species", TEXT, "Null unless the taxon is a species that may be trained on"),
    ColumnSpec("subspecies", TEXT, "Within the species"),
    ColumnSpec("genus", TEXT, "From the checklist"),
    ColumnSpec("family", TEXT, "From the checklist"),
    ColumnSpec("scientific_name", TEXT, "From the checklist or the import"),
)
ATTRIBUTES = (
    ColumnSpec("sex", TEXT, "female or male"),
    ColumnSpec("age", TEXT, "adult, subadult, juvenile or the user's own word"),
    ColumnSpec("season", TEXT, "Given, or from the date and hemisphere"),
    ColumnSpec("pose", TEXT, "The user's own word"),
    ColumnSpec("occlusion", TEXT, "none, partial or heavy"),
    ColumnSpec("individual", TEXT, "A ring number or name"),
)
SEASON_INFERRED = ColumnSpec("season_inferred", FLAG, "The season follows from the date; no source gave it")
BLANK = ColumnSpec("blank", FLAG, "Labelled as containing no subject")
EXTRA = ColumnSpec("extra", TEXT, "JSON of the unrecognized imported columns")

CROP_LABELS_TABLE = TableSpec(
    "crops",
    "One row for each kept crop that has a label.",
    ("crop_id",),
    [
        CROP_ID,
        *TAXON,
        *ATTRIBUTES,
        ColumnSpec("parts", TEXT, "JSON of part name to [x, y] in 0..1 of the upright picture"),
        BLANK,
        SOURCE,
        ColumnSpec("conflict", FLAG, "Sources of equal rank disagree, on this crop or within its duplicate cluster"),
        EXTRA,
        SEASON_INFERRED,
    ],
)
FRAME_LABELS_TABLE = TableSpec(
    "frames",
    "One row for each taxon labelled in a photo or clip, with or without a matching crop.",
    ("picture_id", "frame_ms", "taxon"),
    [
        PICTURE_ID,
        FRAME_MS._replace(description="Null for a photo or a whole clip"),
        *TAXON,
        *ATTRIBUTES,
        ColumnSpec("count", INTEGER, "The latest stated count, else the number of boxes with this label, else 1"),
        ColumnSpec("counted", FLAG, "A source gave the count; otherwise it is an estimate"),
        BLANK,
        SOURCE,
        EXTRA,
        SEASON_INFERRED,
    ],
)
FRAME_COUNTS_TABLE = TableSpec(
    "counts",
    "One row for each count that a source gave for a frame, including those that a later one replaces.",
    ("picture_id", "frame_ms", "taxon", "precedence"),
    [
        PICTURE_ID,
        FRAME_MS._replace(description="Null for a photo or a whole clip"),
        ColumnSpec("taxon", TEXT, "The counted taxon; null if the frame has no label, or several"),
        ColumnSpec("count", INTEGER, "Number of individuals in the frame"),
        ColumnSpec(
            "precedence", INTEGER, "The highest applies: review over imports over folders, then later over earlier"
        ),
        ColumnSpec("of_burst", FLAG, "The count applies to a whole imported burst"),
        SOURCE._replace(description="Where the count comes from: folder, xmp, review, or an imported format"),
    ],
)
REVIEW_TABLE = TableSpec(
    "review",
    "One row for each item that awaits review.",
    ("queue", "picture_id", "crop_id", "frame_ms", "detail"),
    [
        ColumnSpec("queue", TEXT, "conflict, unpinned label, label without a box, or near miss"),
        PICTURE_ID,
        CROP_ID,
        ColumnSpec("detail", TEXT, "Description of the item for the reviewer"),
        ColumnSpec(
            "names", pa.list_(TEXT), "The names involved; for a near miss, the misspelling and then its correction"
        ),
        FRAME_MS._replace(description="The frame of a clip, for a conflict about that frame and no crop"),
    ],
)


def get_decisions_version(labels: Manifest) -> str:
    """Return the version of the label decisions that an output of the `labels` asset includes."""
    return labels.inputs[LABELS_INPUT]


@lake_asset(
    phase=Phase.LAKE,
    group="curation",
    deps=[batch_ledger, visits, duplicates, static_objects],
    settings=["labels"],
    external_versions=get_label_versions,
    code_version=4,
    tables=[CROP_LABELS_TABLE, FRAME_LABELS_TABLE, FRAME_COUNTS_TABLE, REVIEW_TABLE],
)
def labels(context: BuildContext) -> None:
    """The taxon and attributes of each crop and frame, from the highest-ranking source that labels it."""
    from vsfg_pipeline.stages.labels.resolution import build_labels

    build_labels(context)
