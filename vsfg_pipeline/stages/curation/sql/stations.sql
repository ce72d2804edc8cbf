-- Assigns stations and cameras to files. Python provides `path_stations` and `stored_deployments`.

-- One row per batch and picture that was added with a path pattern.
CREATE TEMP TABLE pictures_with_pattern AS
SELECT DISTINCT batch, picture_id FROM batch_ledger.files WHERE pattern NOT NULL;

-- One row per file. An imported deployment outranks an imported station, which outranks the path and the card.
CREATE TEMP VIEW file_stations AS
SELECT batch, file, picture_id, coalesce(d.station, o.station, p.station) AS station,
       coalesce(d.camera, p.camera) AS camera, d.deployment_id AS imported_deployment_id, o.sequence, o.taken_at,
       o.utc_offset
FROM path_stations p
LEFT JOIN capture_overrides o USING (batch, file, picture_id)
LEFT JOIN stored_deployments d ON d.deployment_id = o.deployment_id;

-- Files with different location keys affect each other only as copies. The station `a/b` has the key of the station
-- `a`, because it shares a deployment id with that station's camera `b`.
CREATE TEMP MACRO hash_location(station, batch) AS
    hash(split_part(lower(station), '/', 1), CASE WHEN station IS NULL THEN batch END);
