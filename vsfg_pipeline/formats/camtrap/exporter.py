"""Build a package's tables: the lake's visits as event-level observations, plus the rows of imported packages."""

from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from math import ceil
from typing import Any

import pyarrow as pa

from vsfg_pipeline.formats.camtrap.imported_rows import ImportedRows
from vsfg_pipeline.formats.camtrap.rows import ROW_MODELS, escape_path, format_timestamp
from vsfg_pipeline.formats.camtrap.stored_packages import Cells
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.time_zones import parse_time_zone

_HALF_DIAGONAL_METERS = 78_720  # Half the diagonal of a one-degree cell at the equator, where cells are largest.
_DEPLOYMENT_IMPORT_HINT = (
    "Run `vsfg deployments import FILE` with a table of station, latitude, longitude and time_zone, then `vsfg run`."
)
_DEPLOYMENTS_SQL = """
CREATE TEMP MACRO format_timestamp(local, minutes) AS
    strftime(local, '%Y-%m-%dT%H:%M:%S') || format_utc_offset(minutes);
-- The standard reads these ids as missing values.
CREATE TEMP MACRO escape_id(id) AS CASE WHEN id IN ('NA', 'NaN', 'nan') THEN 'deployment ' || id ELSE id END;
CREATE TEMP TABLE deployed_files AS
FROM public_files WHERE NOT is_copy AND status != 'failed' AND deployment_id NOT NULL AND taken_at NOT NULL;

SELECT d.*, escape_id(d.deployment_id) AS id, f.* EXCLUDE (deployment_id)
FROM public_deployments d LEFT JOIN (
    SELECT deployment_id, arg_min(utc_offset, taken_at) AS first_offset, arg_max(utc_offset, taken_at) AS last_offset,
           bool_or(utc_offset IS NULL) AS lacks_utc_offset, bool_or(time_flag NOT NULL) AS has_time_flags
    FROM deployed_files GROUP BY deployment_id
) f USING (deployment_id)
ORDER BY id
"""
_MEDIA_SQL = """
SELECT file_id AS mediaID, escape_id(deployment_id) AS deploymentID,
       format_timestamp(taken_at, utc_offset) AS timestamp,
       name AS filePath, 'false' AS filePublic,
       regexp_extract(name, '[^/]*$') AS fileName,
       CASE WHEN kind = 'clip' THEN 'video/' ELSE 'image/' END || CASE get_suffix(name)
           WHEN '.jpg' THEN 'jpeg' WHEN '.tif' THEN 'tiff' WHEN '.mov' THEN 'quicktime' WHEN '.avi' THEN 'x-msvideo'
           WHEN '.mkv' THEN 'x-matroska' WHEN '.m4v' THEN 'mp4' WHEN '.mpg' THEN 'mpeg'
           ELSE get_suffix(name)[2:] END AS fileMediatype
FROM deployed_files ANTI JOIN imported_media USING (real_deployment_id, real_picture_id)
ORDER BY deploymentID, taken_at, name
"""
# An observation has an attribute only if all labelled subjects of that taxon in the visit share it.
# `classificationMethod` covers the whole row, so a human row has an estimated count only as a tag. Media without an
# observation imply an absence, so a visit with unexported content gets an `unclassified` row.
_OBSERVATIONS_SQL = """
WITH attributes AS (
    SELECT visit_id, taxon AS species,
           CASE WHEN count(DISTINCT COLUMNS('^(sex|age|season|pose|occlusion|individual|subspecies)$')) = 1
                THEN min(COLUMNS('^(sex|age|season|pose|occlusion|individual|subspecies)$')) END AS "common_\\1",
           CASE WHEN count(DISTINCT inferred_season) = 1 THEN min(inferred_season) END AS inferred_season,
           count(COLUMNS('^(sex|age|individual)$')) = count(*) AS "all_\\1"
    FROM public_subjects JOIN deployed_files USING (file_id) WHERE taxon NOT NULL GROUP BY visit_id, taxon
), spans AS (
    SELECT visit_id, min(deployment_id) AS deployment_id, min(taken_at) AS start, max(taken_at) AS "end",
           arg_min(utc_offset, taken_at) AS first_offset, arg_max(utc_offset, taken_at) AS last_offset,
           bool_and(file_id IN (SELECT file_id FROM public_subjects WHERE blank AND crop_id IS NULL))
               AND NOT bool_or(real_visit_id IN (SELECT visit_id FROM media SEMI JOIN people USING (picture_id)))
               AS blank,
           bool_or(real_visit_id IN (FROM imported_unclassified)) AS has_imported_row
    FROM deployed_files ANTI JOIN imported_visits USING (real_visit_id) GROUP BY visit_id
), events AS (
    SELECT e.* REPLACE (coalesce(e.deployment_id, s.deployment_id) AS deployment_id), first_offset, last_offset
    FROM public_events e JOIN spans s USING (visit_id) WHERE confirmed OR getvariable('predictions')
    UNION ALL BY NAME
    SELECT * EXCLUDE (blank), visit_id || '-blank' AS observation_id, 'blank' AS species, true AS confirmed
    FROM spans ANTI JOIN public_events USING (visit_id) WHERE blank
    UNION ALL BY NAME
    SELECT s.* EXCLUDE (blank), visit_id || '-unclassified' AS observation_id, 'unclassified' AS species
    FROM spans s LEFT JOIN (
        SELECT visit_id, bool_and(confirmed OR getvariable('predictions')) AS exported FROM public_events GROUP BY ALL
    ) USING (visit_id)
    WHERE NOT has_imported_row AND NOT coalesce(exported, blank)
), typed AS (
    SELECT *, CASE WHEN species IN ('unknown', 'blank') OR confirmed IS NULL THEN species ELSE 'animal' END AS type,
           CASE WHEN count = 1 OR all_age THEN common_age END AS age
    FROM events LEFT JOIN attributes USING (visit_id, species)
)
SELECT observation_id AS observationID, escape_id(deployment_id) AS deploymentID, visit_id AS eventID,
       format_timestamp(start, first_offset) AS eventStart, format_timestamp("end", last_offset) AS eventEnd,
       'event' AS observationLevel, type AS observationType,
       CASE WHEN type = 'animal'
            THEN coalesce(scientific_name, CASE WHEN getvariable('scientific') THEN nullif(species, 'animal') END)
       END AS scientificName,
       CASE WHEN NOT (confirmed AND count_estimated) THEN nullif(count, 0) END AS count,
       CASE WHEN age IN ('adult', 'subadult', 'juvenile') THEN age END AS lifeStage,
       CASE WHEN count = 1 OR all_sex THEN common_sex END AS sex,
       CASE WHEN count = 1 THEN common_individual END AS individualID,
       CASE WHEN confirmed THEN 'human' WHEN NOT confirmed THEN 'machine' END AS classificationMethod,
       CASE WHEN NOT confirmed THEN concat_ws(' ', 'vsfg', model) END AS classifiedBy,
       round(probability, 4) AS classificationProbability,
       nullif(array_to_string(list_transform([
           'taxon:' || CASE WHEN type = 'animal' AND species IS DISTINCT FROM scientificName THEN species END,
           'subspecies:' || common_subspecies, 'age:' || CASE WHEN lifeStage IS NULL THEN age END,
           'season:' || common_season, 'pose:' || common_pose, 'occlusion:' || common_occlusion,
           'inferredSeason:' || CASE WHEN common_season IS NULL THEN inferred_season END,
           'estimatedCount:' || CASE WHEN count_estimated THEN typed.count END
       ], lambda tag: replace(tag, '|', '/')), ' | '), '') AS observationTags
FROM typed ORDER BY deploymentID, start, observationID
"""
_UNCONFIRMED_COUNT_SQL = """
SELECT count(*) FROM public_events SEMI JOIN deployed_files USING (visit_id)
ANTI JOIN imported_visits USING (real_visit_id)
WHERE NOT confirmed
"""


def build_package_tables(snapshot: RedactedSnapshot, predictions: bool) -> tuple[dict[str, pa.Table], ImportedRows]:
    """Return the three tables, with the standard's columns as strings, and the imported rows that they include."""
    settings = snapshot.lake.settings.export
    snapshot.query(
        f"SET VARIABLE predictions = {predictions}; SET VARIABLE scientific = {settings.names_are_scientific}"
    )
    deployment_rows = snapshot.query(_DEPLOYMENTS_SQL).to_pylist()
    imported_rows = ImportedRows(snapshot, {row["real_deployment_id"]: row for row in deployment_rows}, predictions)
    dated_rows = [row for row in deployment_rows if row["start"] and row["end"]]
    _check_deployments(dated_rows)
    deployments = [
        _build_deployment(row, imported_rows.get_deployment(row["real_deployment_id"]), snapshot) for row in dated_rows
    ]
    if not deployments:
        raise VsfgError(
            "Camtrap DP needs at least one deployment, but no photo has both a station and a time. "
            f"Name the station with `vsfg add FOLDER --station NAME`. {_DEPLOYMENT_IMPORT_HINT}"
        )
    media = snapshot.query(_MEDIA_SQL, imported_media=imported_rows.pictures)
    paths = pa.array(map(escape_path, media["filePath"].to_pylist()), pa.string())
    media = media.drop_columns("filePath").append_column("filePath", paths)
    observations = snapshot.query(
        _OBSERVATIONS_SQL, imported_visits=imported_rows.visits, imported_unclassified=imported_rows.unclassified_visits
    )
    _note_omissions(snapshot, observations, len(deployment_rows) - len(dated_rows), predictions)
    parts = {
        "deployments": (deployments, None),
        "media": (imported_rows.media, media),
        "observations": (imported_rows.observations, observations),
    }
    return {name: _build_standard_table(name, *rows) for name, rows in parts.items()}, imported_rows


def _build_standard_table(name: str, rows: list[Cells], lake_rows: pa.Table | None) -> pa.Table:
    """Concatenate `rows` and `lake_rows` into a string table with the standard's columns for the table `name`."""
    schema = pa.schema(dict.fromkeys(ROW_MODELS[name].model_fields, pa.string()))
    table = pa.Table.from_pylist(rows, schema)
    if lake_rows is None:
        return table
    as_text = lake_rows.cast(pa.schema(dict.fromkeys(lake_rows.column_names, pa.string())))
    return pa.concat_tables([table, as_text], promote_options="default")


def _check_deployments(deployments: list[dict[str, Any]]) -> None:
    """Raise a VsfgError if any of `deployments` has no coordinates or no time zone."""

    def raise_if_any(deployment_ids: list[str], requirement: str, hint: str) -> None:
        if deployment_ids:
            raise VsfgError(
                f"Camtrap DP needs {requirement} for every deployment, and {len(deployment_ids)} have none: "
                f"{', '.join(deployment_ids[:5])}. {hint}"
            )

    raise_if_any(
        [row["real_deployment_id"] for row in deployments if None in (row["latitude"], row["longitude"])],
        "coordinates",
        _DEPLOYMENT_IMPORT_HINT,
    )
    raise_if_any(
        [
            row["real_deployment_id"]
            for row in deployments
            if row["lacks_utc_offset"] or (row["time_zone"] is None and row["first_offset"] is None)
        ],
        "a time zone",
        "Give one for all with `vsfg config visits.time_zone=Europe/Brussels`, or a time_zone column to "
        "`vsfg deployments import`, then run `vsfg run`.",
    )


def _build_deployment(row: Mapping[str, Any], imported: Cells, snapshot: RedactedSnapshot) -> Cells:
    """Return a deployment's cells: the `imported` ones, overridden by the lake's current values in `row`."""

    def localize(local: datetime, offset_minutes: int | None) -> datetime:
        return local.replace(
            tzinfo=parse_time_zone(row["time_zone"])
            if row["time_zone"]
            else timezone(timedelta(minutes=offset_minutes or 0))
        )

    cells = {
        "deploymentID": row["id"],
        "locationName": row["station"],
        "cameraID": row["camera"],
        "latitude": f"{row['latitude']:.10g}",
        "longitude": f"{row['longitude']:.10g}",
    }
    for column, timestamp in (
        ("deploymentStart", localize(row["start"], row["first_offset"])),
        ("deploymentEnd", localize(row["end"], row["last_offset"])),
    ):
        if column not in imported or datetime.fromisoformat(imported[column]) != timestamp:
            cells[column] = format_timestamp(timestamp)
    if row["has_time_flags"] and not imported:
        cells["timestampIssues"] = "true"
    tags = [
        tag.strip() for tag in imported.get("deploymentTags", "").split("|") if not tag.strip().startswith("outage:")
    ]
    for outage in row["outages"] or ():
        tags.append(
            "outage:"
            + "/".join(format_timestamp(localize(timestamp, row["first_offset"])) for timestamp in outage.values())
        )
    tags += ["datesInferred:true"] * row["dates_inferred"]
    cells["deploymentTags"] = " | ".join(filter(None, tags))
    if row["hidden"]:
        meters = ceil(snapshot.lake.settings.export.sensitive_degrees * _HALF_DIAGONAL_METERS)
        cells["coordinateUncertainty"] = str(meters + int(imported.get("coordinateUncertainty", 0)))
        cells["deploymentComments"] = (
            "Coordinates are rounded and names withheld to protect a sensitive species or site."
        )
    return {column: text for column, text in (imported | cells).items() if text}


def _note_omissions(snapshot: RedactedSnapshot, observations: pa.Table, undated_count: int, predictions: bool) -> None:
    """Add a note to `snapshot.notes` for each kind of data that the package omits."""
    notes = snapshot.notes
    if omitted_count := snapshot.query_scalar(
        "SELECT count(*) FROM public_files ANTI JOIN deployed_files USING (file_id) "
        "WHERE NOT is_copy AND status != 'failed'"
    ):
        notes.append(
            f"Left out {omitted_count} file(s) without a station or time, and their observations. Give a station with "
            "`vsfg add FOLDER --station NAME`, and times in a taken_at column to `vsfg labels import`."
        )
    if undated_count:
        notes.append(f"Left out {undated_count} deployment(s) that have neither dates nor dated photos.")
    unnamed_count_sql = (
        "SELECT count(*) FROM exported_rows WHERE scientificName IS NULL AND observationTags LIKE 'taxon:%'"
    )
    if count := snapshot.query(unnamed_count_sql, exported_rows=observations)[0][0].as_py():
        notes.append(
            f"{count} observation(s) have no scientific name, which GBIF needs; their label is in observationTags. "
            "Give the names with `vsfg labels checklist FILE` or, if your labels are scientific names, "
            "`vsfg config export.names_are_scientific=true`."
        )
    if not predictions and (count := snapshot.query_scalar(_UNCONFIRMED_COUNT_SQL)):
        notes.append(
            f"Left out {count} observation(s) that no person has confirmed; their visits are `unclassified`. "
            "--predictions adds them."
        )
