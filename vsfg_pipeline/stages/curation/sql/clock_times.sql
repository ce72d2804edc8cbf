-- Applies clock offsets, and finds each file's nearest stored deployment. Python provides `clock_offsets`.

-- One row per file. `clock_time` is the imported or camera time plus its offset, before any change of zone. An offset
-- applies to the imported time that it was set on. A different time that is imported later outranks it.
CREATE TEMP TABLE clocked_files AS
SELECT row_number() OVER () AS file_id, f.batch, f.file, f.picture_id, f.status, f.camera_time, f.camera_serial,
       b.position, f.role, f.folder_labels, regexp_replace(f.file, '[^/]*$', '') AS directory,
       s.station, s.camera, s.imported_deployment_id, s.sequence, s.taken_at AS imported_time,
       CASE WHEN s.taken_at IS NULL OR s.taken_at IN (f.camera_time, o.base_time::TIMESTAMP) THEN o.seconds END
           AS offset_seconds,
       coalesce(s.taken_at, f.camera_time) + to_milliseconds((1000 * coalesce(offset_seconds, 0))::BIGINT)
           AS clock_time,
       CASE WHEN s.taken_at IS NULL THEN f.clock_zone END AS clock_zone,
       CASE WHEN s.taken_at IS NULL THEN f.camera_utc_offset ELSE s.utc_offset END AS recorded_utc_offset,
       coalesce(clip.duration_ms, 0) AS duration_ms
FROM batch_ledger.files f
JOIN batch_ledger.batches b USING (batch)
JOIN file_stations s USING (batch, file, picture_id)
LEFT JOIN clock_offsets o ON o.picture_id = f.picture_id AND o.camera_time::TIMESTAMP IS NOT DISTINCT FROM f.camera_time
LEFT JOIN (
    SELECT picture_id, max(frame_ms) AS duration_ms FROM batch_ledger.frames WHERE frame_ms > 0 GROUP BY ALL
) clip ON clip.picture_id = f.picture_id;

-- One row per file whose station has a stored deployment: the nearest in time, preferring those that are not of a
-- camera with another name. Names are compared without case.
CREATE TEMP TABLE nearest_deployments AS
SELECT file_id, unnest(arg_min(
           {'nearest_id': d.deployment_id, 'nearest_station': d.station, 'nearest_zone': d.time_zone,
            'nearest_start': d.start, 'nearest_end': d."end", 'is_other_camera': is_other_camera},
           (is_other_camera, coalesce(greatest(epoch(d.start - f.clock_time), epoch(f.clock_time - d."end"), 0), 0),
            d.camera IS DISTINCT FROM f.camera, -coalesce(epoch(d.start), 0), d.deployment_id)
       ))
FROM clocked_files f
JOIN stored_deployments d ON lower(d.station) = lower(f.station),
LATERAL (SELECT coalesce(lower(d.camera) != lower(f.camera), false) AS is_other_camera)
WHERE f.imported_deployment_id IS NULL OR f.imported_deployment_id = d.deployment_id
GROUP BY file_id;
