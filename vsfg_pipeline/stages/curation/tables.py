"""Record kinds, columns and table specs of the curation assets."""

import pyarrow as pa

from vsfg_pipeline.lake.tables import (
    BATCH,
    CROP_ID,
    FILE,
    FLAG,
    INTEGER,
    NUMBER,
    PICTURE_ID,
    TEXT,
    TIME,
    ColumnSpec,
    TableSpec,
)

# Record kinds in the durable store. Their values are stored.
DEPLOYMENT_RECORD = "deployment"
SENSITIVE_STATION_RECORD = "sensitive_station"
CAPTURE_OVERRIDE_RECORD = "placement"
CLOCK_OFFSET_RECORD = "clock_offset"
CLOCK_ZONE_RECORD = "clock_zone"
IMPORTED_OBSERVATION_RECORD = "outside_observation"
SPLIT_SETTINGS_RECORD = "split_settings"

STATION = ColumnSpec("station", TEXT, "Null if no option, path pattern or import gives a station")
CAMERA = ColumnSpec("camera", TEXT, "The camera within the station")
DEPLOYMENT_ID = ColumnSpec(
    "deployment_id", TEXT, "Imported, or derived from station and camera; null without a station"
)
VISIT_ID = ColumnSpec("visit_id", TEXT, "Shared by the frames of one station within the visit gap")
UTC_OFFSET = ColumnSpec("utc_offset", INTEGER, "Offset of local time in minutes east of UTC, if known")
TIME_FLAG = ColumnSpec("time_flag", TEXT, "no time, clock reset, or outside its deployment")
DATES_INFERRED = ColumnSpec("dates_inferred", FLAG, "The start or end is inferred from the first or last photo")
CAMERA_DAYS = ColumnSpec("camera_days", NUMBER, "Days between start and end, excluding outages")
TAXON = ColumnSpec("species", TEXT, "The taxon, at any rank; null for an animal that has no candidate yet")
OTHER_ID = ColumnSpec("other_id", TEXT, "The crop that it was compared with")
DIFFERENCE = ColumnSpec("difference", NUMBER, "Largest patch difference, as a fraction of the crops' contrast")
VISIT_COLUMNS = (
    VISIT_ID,
    STATION,
    DEPLOYMENT_ID,
    ColumnSpec("start", TIME, "Local time of the visit's first frame"),
    ColumnSpec("end", TIME, "Local time of its last frame"),
    UTC_OFFSET,
    TIME_FLAG,
)

VISIT_FILES_TABLE = TableSpec(
    "files",
    "One row for each file: where and when it was taken, and its visit.",
    ("batch", "file", "picture_id"),
    [
        BATCH,
        FILE,
        PICTURE_ID,
        STATION,
        CAMERA,
        DEPLOYMENT_ID,
        ColumnSpec("taken_at", TIME, "Local time at the station, after clock corrections"),
        UTC_OFFSET,
        TIME_FLAG,
        VISIT_ID,
        ColumnSpec("is_copy", FLAG, "The same picture with the same time is counted at another path"),
    ],
)
VISITS_TABLE = TableSpec(
    "visits", "One row for each visit, including those with only empty frames.", ("visit_id",), VISIT_COLUMNS
)
DEPLOYMENTS_TABLE = TableSpec(
    "deployments",
    "One row for each period in which a camera was deployed at a station.",
    ("deployment_id",),
    [
        DEPLOYMENT_ID,
        STATION,
        CAMERA,
        ColumnSpec("latitude", NUMBER, "Degrees north"),
        ColumnSpec("longitude", NUMBER, "Degrees east"),
        ColumnSpec("time_zone", TEXT, "IANA name or fixed offset"),
        ColumnSpec("start", TIME, "Local time"),
        ColumnSpec("end", TIME, "Local time"),
        ColumnSpec(
            "planned_end", TIME, "The imported end, if it was in the future and `end` is truncated at the last photo"
        ),
        DATES_INFERRED,
        ColumnSpec("outages", pa.list_(pa.struct({"start": TIME, "end": TIME})), "When the camera was not working"),
        CAMERA_DAYS,
        ColumnSpec("sensitive", FLAG, "Public exports hide the station's name and round its coordinates"),
    ],
)
DUPLICATES_TABLE = TableSpec(
    "duplicates",
    "One row for each crop that duplicates a sharper one.",
    ("crop_id",),
    [CROP_ID, ColumnSpec("duplicate_of", TEXT, "The sharpest crop of its cluster")],
)
BORDERLINE_TABLE = TableSpec(
    "borderline",
    "One row for each crop that is a borderline duplicate of a sharper one, and was not merged.",
    ("crop_id",),
    [CROP_ID, OTHER_ID, DIFFERENCE],
)
PAIRS_TABLE = TableSpec(
    "pairs",
    "One row for each crop and each of the few sharper crops with the nearest hashes.",
    ("crop_id", "other_id"),
    [CROP_ID, OTHER_ID, ColumnSpec("distance", INTEGER, "Hamming distance between the two crops' hashes"), DIFFERENCE],
)
SEARCHED_TABLE = TableSpec(
    "searched",
    "One row for each crop whose pairs are known, so that the next run searches only for new ones.",
    ("fingerprint",),
    [ColumnSpec("fingerprint", pa.uint64(), "Hash of the crop's id, signature and sharpness")],
)
STATIC_CROPS_TABLE = TableSpec(
    "crops",
    "One row for each crop of a static object.",
    ("crop_id",),
    [CROP_ID, ColumnSpec("spot", TEXT, "Id of the first crop at the same position in the same camera view")],
)
COMPARED_TABLE = TableSpec(
    "compared",
    "One row for each compared pair of crops from one spot, taken hours apart.",
    ("crop_id", "other_id"),
    [CROP_ID, OTHER_ID, ColumnSpec("likeness", NUMBER, "Correlation of the two crops' textures")],
)
