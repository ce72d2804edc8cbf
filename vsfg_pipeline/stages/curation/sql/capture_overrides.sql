-- Matches imported times and stations to files. Python provides `override_records`.

-- One row per file that has a capture override. An override also applies to the file's copies, and follows the file
-- when it is renamed or added again. The file's own override has priority.
CREATE TEMP TABLE capture_overrides AS
WITH parsed_records AS (
    SELECT key_parts[1] AS batch, key_parts[2] AS file, key_parts[3] AS picture_id, fields
    FROM (
        SELECT from_json(key, '["text"]') AS key_parts,
               from_json(value, '{"taken_at": "timestamp", "utc_offset": "int", "deployment_id": "text",
                                  "station": "text", "sequence": "text"}') AS fields
        FROM override_records
    )
), located_records AS (
    SELECT r.*, f.camera_time, f.file IS NULL AS is_orphaned
    FROM parsed_records r LEFT JOIN batch_ledger.files f USING (batch, file, picture_id)
)
SELECT f.batch, f.file, picture_id, f.camera_time, unnest(arg_min(
           r.fields, ((r.batch, r.file) != (f.batch, f.file), is_orphaned, r.batch != f.batch, r.batch, r.file)
       ))
FROM batch_ledger.files f JOIN located_records r USING (picture_id)
WHERE is_orphaned OR r.camera_time IS NOT DISTINCT FROM f.camera_time
GROUP BY f.batch, f.file, picture_id, f.camera_time;

-- An imported time that equals `camera_time` is no override, so the camera's clock offset and zone still apply.
UPDATE capture_overrides SET taken_at = NULL WHERE taken_at = date_trunc('second', camera_time) AND utc_offset IS NULL;
