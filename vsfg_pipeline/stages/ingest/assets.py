"""Defines the assets that turn a batch's files into stored crops. Their bodies import the decoders lazily."""

from collections.abc import Mapping

import pyarrow as pa

from vsfg_pipeline.lake.archive import Archive
from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import Phase, lake_asset
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.tables import (
    BATCH,
    BOX_COLUMNS,
    CROP_ID,
    FILE,
    FLAG,
    FRAME_MS,
    INTEGER,
    NUMBER,
    PICTURE_ID,
    TEXT,
    TIME,
    ColumnSpec,
    TableSpec,
)
from vsfg_pipeline.models.detection import get_detector_key
from vsfg_pipeline.stages.ingest.decoding.errors import READER_VERSION

# Stored as input keys in manifests, so the values must not change.
DETECTOR_INPUT = "the detector"
ARCHIVE_INPUT = "the archive"
IMPORTED_BOXES_INPUT = "imported boxes"
VERDICTS_INPUT = "people's verdicts"

SUPERSEDED_DETECTION_RECORD = "superseded_detection"
"""Record kind: the highest person and vehicle scores that earlier runs detected, by picture id."""

STAGE_COLUMN = ColumnSpec("stage", TEXT, "The asset that could not read the file")
PROBLEM_COLUMN = ColumnSpec("problem", TEXT, "Why the file could not be read, and what to do")
DETECTION_COLUMNS = (
    ColumnSpec("category", TEXT, "animal, person or vehicle"),
    ColumnSpec("score", NUMBER, "The detector's confidence"),
    ColumnSpec("second_look", NUMBER, "Confidence after the detector's second pass over an uncertain box"),
    ColumnSpec("source", TEXT, "detector, review, or the format that the box was imported from"),
)

FILES_TABLE = TableSpec(
    "files",
    "One row for each photo or clip that the batch's directory contains or once contained.",
    ("batch", "file", "picture_id"),
    [
        BATCH,
        FILE,
        PICTURE_ID,
        ColumnSpec("kind", TEXT, "photo or clip"),
        ColumnSpec("status", TEXT, "ok, failed or missing"),
        STAGE_COLUMN,
        PROBLEM_COLUMN,
        ColumnSpec("camera_time", TIME, "Capture time by the camera's own clock; null when the file has none"),
        ColumnSpec("camera_utc_offset", INTEGER, "Minutes east of UTC, if the file's metadata has an offset"),
        ColumnSpec("camera_model", TEXT, "Make and model"),
        ColumnSpec("camera_serial", TEXT, "Serial number"),
        ColumnSpec("keywords", pa.list_(TEXT), "XMP keywords, embedded or in a sidecar, with | between levels"),
    ],
)
FAILURES_TABLE = TableSpec(
    "failures",
    "One row for each picture that could not be decoded.",
    ("picture_id",),
    [BATCH, PICTURE_ID, STAGE_COLUMN, PROBLEM_COLUMN],
)
FRAMES_TABLE = TableSpec(
    "frames",
    "One row for each photo and each frame sampled from a clip, including empty ones.",
    ("picture_id", "frame_ms"),
    [
        BATCH,
        PICTURE_ID,
        FRAME_MS,
        ColumnSpec("width", INTEGER, "Pixels, upright"),
        ColumnSpec("height", INTEGER, "Pixels, upright"),
        ColumnSpec("infrared", FLAG, "A greyscale frame, as taken with infrared light"),
        ColumnSpec("outdated", FLAG, "The file is missing, so its boxes are from an earlier detector"),
        ColumnSpec("recipe", TEXT, "Digest of the detector or import, and of the frame sampling settings"),
    ],
)
BOXES_TABLE = TableSpec(
    "boxes",
    "One row for each detected or imported box.",
    ("picture_id", "frame_ms", "x", "y", "w", "h", "category"),
    [BATCH, PICTURE_ID, FRAME_MS, *BOX_COLUMNS, *DETECTION_COLUMNS],
)
CROPS_TABLE = TableSpec(
    "crops",
    "One row for each box, kept or not. The pixels of kept ones are in the archive.",
    ("crop_id",),
    [
        CROP_ID,
        BATCH,
        PICTURE_ID,
        FRAME_MS,
        *BOX_COLUMNS,
        *DETECTION_COLUMNS,
        ColumnSpec("status", TEXT, "kept, or the reason for dropping the box"),
        ColumnSpec("vouched", FLAG, "A person drew or kept this box, so no filter drops it"),
        ColumnSpec("trainable", FLAG, "Kept, and large and clear enough to train on"),
        ColumnSpec("untrainable_reason", TEXT, "Why a kept crop is not trained on"),
        ColumnSpec("sharpness", NUMBER, "Higher is sharper"),
        ColumnSpec("signature", pa.binary(), "Two perceptual hashes, for finding duplicates"),
    ],
)


def _get_detector_version(lake: Lake) -> Mapping[str, str]:
    return {DETECTOR_INPUT: get_detector_key(lake.settings.detector)}


def _get_archive_version(lake: Lake) -> Mapping[str, str]:
    return {ARCHIVE_INPUT: Archive(lake).get_identity()}


def _get_imported_boxes_version(lake: Lake, batch: Batch) -> Mapping[str, str]:
    return {IMPORTED_BOXES_INPUT: lake.decisions.get_version("box", batch.name)}


def _get_verdicts_version(lake: Lake, batch: Batch) -> Mapping[str, str]:
    return {VERDICTS_INPUT: lake.decisions.get_version("verdict", batch.name)}


@lake_asset(phase=Phase.BATCHES, group="intake", settings=["limits"], tables=[FILES_TABLE], code_version=READER_VERSION)
def raw_media(context: BuildContext) -> None:
    """The photos and clips in a batch's directory, identified by content, with their capture times."""
    from vsfg_pipeline.stages.ingest.raw_media import build_raw_media

    build_raw_media(context)


@lake_asset(
    phase=Phase.BATCHES,
    group="intake",
    deps=[raw_media],
    settings=["video", "limits.decode_seconds"],
    external_versions=_get_detector_version,
    batch_versions=_get_imported_boxes_version,
    tables=[BOXES_TABLE, FRAMES_TABLE, FAILURES_TABLE],
)
def detections(context: BuildContext) -> None:
    """The frames of each picture and their detected or imported boxes. A file is decoded once per detector."""
    from vsfg_pipeline.stages.ingest.detections import build_detections

    build_detections(context)


@lake_asset(
    phase=Phase.BATCHES,
    group="intake",
    deps=[raw_media, detections],
    settings=["subjects", "crops"],
    external_versions=_get_archive_version,
    batch_versions=_get_verdicts_version,
    tables=[CROPS_TABLE, FAILURES_TABLE],
)
def crops(context: BuildContext) -> None:
    """Every detected or drawn box with its filter status. The pixels of kept boxes are stored in the archive."""
    from vsfg_pipeline.stages.ingest.crops import build_crops

    build_crops(context)
