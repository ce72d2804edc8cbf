"""Write the CSV exports: one row per subject in each picture, or one row per visit and taxon."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.utils.sheets.writer import write_csv

# Predictions are never written to `species`, nor estimates to `count` or `season`, so importing this file cannot turn
# them into labels.
_CROPS_SQL = """
SELECT f.name AS path, coalesce(s.species, s.taxon) AS species, s.subspecies, s.scientific_name, s.count,
       s.sex, s.age, s.season, s.pose, s.occlusion, s.individual,
       s.predicted_species, round(s.probability, 4) AS predicted_probability, s.unknown AS predicted_unknown,
       s.estimated_count AS vsfg_estimated_count, s.inferred_season AS vsfg_inferred_season,
       CASE WHEN f.kind = 'clip' THEN s.frame_ms END AS frame_ms, s.x, s.y, s.w, s.h,
       f.station AS vsfg_station, f.camera AS vsfg_camera,
       d.latitude AS vsfg_latitude, d.longitude AS vsfg_longitude,
       strftime(f.taken_at, '%Y-%m-%d %H:%M:%S') AS vsfg_taken_at, f.utc_offset AS vsfg_utc_offset,
       f.time_flag AS vsfg_time_flag, f.visit_id AS vsfg_visit_id, s.crop_id AS vsfg_crop_id,
       CASE WHEN s.taxon IS NOT NULL THEN 'confirmed'
            WHEN s.predicted_species IS NOT NULL THEN 'predicted'
            WHEN s.crop_id IS NOT NULL THEN 'unidentified'
            WHEN f.status = 'failed' THEN 'unreadable'
            ELSE 'no animal found' END AS vsfg_status,
       s.source AS vsfg_label_source, f.full_path AS vsfg_full_path, s.extra
FROM public_files f
LEFT JOIN (FROM public_subjects WHERE coalesce(box_status, 'kept') = 'kept') s USING (file_id)
LEFT JOIN public_deployments d USING (deployment_id)
WHERE NOT f.is_copy
ORDER BY f.name, s.frame_ms, s.x, s.y, s.taxon
"""
_OBSERVATIONS_SQL = """
SELECT o.observation_id, o.visit_id, o.station, o.deployment_id, d.latitude, d.longitude,
       strftime(o.start, '%Y-%m-%d %H:%M:%S') AS start, strftime(o."end", '%Y-%m-%d %H:%M:%S') AS "end",
       o.utc_offset, o.time_flag, o.species, o.scientific_name, o.count, o.confirmed,
       round(o.probability, 4) AS probability, o.count_estimated
FROM public_events o LEFT JOIN public_deployments d USING (deployment_id)
ORDER BY o.station, o.start, o.species, o.observation_id
"""


def write_crops(snapshot: RedactedSnapshot, path: Path) -> int:
    """Write one row per subject, with a column for each imported extra field. Return the row count."""
    rows = snapshot.query(_CROPS_SQL)
    table = rows.drop_columns(["extra"] if snapshot.private else ["extra", "vsfg_full_path"])
    extras = snapshot.query("FROM public_extras")
    for key in sorted(pc.unique(extras["key"]).to_pylist()):
        cells = extras.filter(pc.field("key") == key)
        name = f"imported_{key}" if key.casefold() in map(str.casefold, table.column_names) else key
        table = table.append_column(name, cells["text"].take(pc.index_in(rows["extra"], cells["extra"])))
    return _write_with_provenance(snapshot, table, path)


def write_observations(snapshot: RedactedSnapshot, path: Path) -> int:
    """Write one row per visit and taxon. Return the row count."""
    return _write_with_provenance(snapshot, snapshot.query(_OBSERVATIONS_SQL), path)


def _write_with_provenance(snapshot: RedactedSnapshot, table: pa.Table, path: Path) -> int:
    provenance = snapshot.get_provenance()
    for name in ("model", "decisions", "up_to_date"):
        table = table.append_column(f"vsfg_{name}", pa.repeat(provenance[name], len(table)))
    write_csv(table, path)
    return len(table)
