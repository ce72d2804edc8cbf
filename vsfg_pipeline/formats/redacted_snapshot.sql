-- Creates the `public_` tables. Exporters read only these, so all redaction happens here. `RedactedSnapshot._redact`
-- sets the variables.

CREATE TEMP MACRO pseudonymize(kind, value) AS
    kind || '-' || left(sha256(getvariable('secret') || kind || value), 16);
CREATE TEMP MACRO pseudonymize_if(hidden, kind, value) AS
    CASE WHEN hidden THEN pseudonymize(kind, value) ELSE value END;
CREATE TEMP MACRO nullify_if(hidden, value) AS CASE WHEN NOT hidden THEN value END;
CREATE TEMP MACRO round_coordinate_if(hidden, angle, bound) AS CASE
    WHEN hidden AND angle IS NOT NULL
    THEN least(greatest(round(round(angle / getvariable('degrees')) * getvariable('degrees'), 6), -bound), bound)
    ELSE angle END;
CREATE TEMP MACRO format_utc_offset(minutes) AS
    printf('%s%02d:%02d', CASE WHEN minutes < 0 THEN '-' ELSE '+' END, abs(minutes) // 60, abs(minutes) % 60);
CREATE TEMP MACRO get_suffix(file) AS lower(regexp_extract(file, '\.[A-Za-z0-9]{1,5}$'));
CREATE TEMP MACRO is_hidden(key) AS coalesce(list_contains(getvariable('hidden_locations')::TEXT[], key), false);

CREATE TEMP TABLE people AS
FROM pictures_with_people WHERE NOT getvariable('private');

-- Columns with the prefix `real_` are for joins, and are never exported.
CREATE TEMP TABLE public_files AS
WITH flagged_files AS (
    SELECT *, is_hidden(get_location_key(station, batch)) AS at_hidden_location,
           at_hidden_location
               OR (station IS NULL AND bool_or(at_hidden_location) OVER (PARTITION BY picture_id)) AS hidden,
           row_number() OVER (PARTITION BY batch, file ORDER BY status = 'missing', picture_id) > 1 AS overwritten
    FROM media ANTI JOIN people USING (picture_id)
)
SELECT picture_id AS real_picture_id, visit_id AS real_visit_id, batch AS real_batch, file AS real_file,
       deployment_id AS real_deployment_id, hidden,
       pseudonymize('file', json_array(batch, file, picture_id)) AS file_id,
       CASE WHEN hidden OR regexp_matches(batch || '/' || file, getvariable('hidden_names'))
            THEN 'hidden/' || file_id || get_suffix(file)
            -- A reused card now has another picture at this path, and importers must not confuse the two.
            WHEN overwritten THEN 'overwritten/' || file_id || get_suffix(file)
            ELSE batch || '/' || file END AS name,
       CASE WHEN getvariable('private') THEN path END AS full_path,
       pseudonymize_if(hidden, 'station', station) AS station,
       nullify_if(hidden, camera) AS camera,
       pseudonymize_if(hidden, 'deployment', deployment_id) AS deployment_id,
       pseudonymize_if(hidden, 'visit', visit_id) AS visit_id,
       kind, status, taken_at, utc_offset, time_flag, coalesce(is_copy, false) AS is_copy
FROM flagged_files;

CREATE TEMP TABLE public_deployments AS
SELECT d.deployment_id AS real_deployment_id, is_hidden(get_location_key(d.station, NULL)) AS hidden,
       pseudonymize_if(hidden, 'deployment', d.deployment_id) AS deployment_id,
       pseudonymize_if(hidden, 'station', d.station) AS station,
       nullify_if(hidden, d.camera) AS camera,
       round_coordinate_if(hidden, d.latitude, 90) AS latitude,
       round_coordinate_if(hidden, d.longitude, 180) AS longitude,
       time_zone, start, "end", dates_inferred, outages
FROM deployments d;

CREATE TEMP TABLE public_events AS
SELECT o.visit_id AS real_visit_id,
       h.real_visit_id NOT NULL OR is_hidden(get_location_key(o.station, NULL)) AS hidden,
       pseudonymize_if(hidden, 'observation', o.observation_id) AS observation_id,
       pseudonymize_if(hidden, 'visit', o.visit_id) AS visit_id,
       pseudonymize_if(hidden, 'station', o.station) AS station,
       pseudonymize_if(hidden, 'deployment', o.deployment_id) AS deployment_id,
       start, "end", utc_offset, time_flag, species, scientific_name, count, confirmed, probability, model,
       coalesce(count_estimated, count IS NOT NULL) AS count_estimated
FROM observations o
LEFT JOIN (SELECT DISTINCT real_visit_id FROM public_files WHERE hidden) h ON h.real_visit_id = o.visit_id;

-- Every box, kept or not, and every label that no box covers. Predicted, estimated and inferred values have separate
-- columns, so that no importer reads them as labels. A crop flagged `unknown` has no prediction. A frame's count is on
-- the first box of its taxon, or on a separate row if it exceeds the number of boxes. A count above the visit's was
-- corrected on another frame, so the frame is exported as not counted.
CREATE TEMP VIEW subjects AS
WITH boxed AS (
    SELECT c.picture_id, c.frame_ms, c.crop_id, c.x, c.y, c.w, c.h, c.category, c.status AS box_status,
           coalesce(c.second_look, c.score, 1) AS score,
           CASE WHEN l.blank THEN 'blank' ELSE l.taxon END AS taxon,
           l.species, l.subspecies, l.scientific_name, l.sex, l.age, l.season, l.pose, l.occlusion,
           l.individual, l.source, l.extra, l.blank, l.season_inferred,
           CASE WHEN i.unknown IS NOT TRUE THEN i.species END AS predicted_species,
           CASE WHEN i.unknown IS NOT TRUE THEN i.probability END AS probability, i.unknown,
           CASE WHEN c.picture_id IN (SELECT picture_id FROM media WHERE kind = 'clip') THEN c.frame_ms ELSE -1 END
               AS frame_key,
           row_number() OVER (PARTITION BY c.picture_id, c.frame_ms, l.taxon ORDER BY c.x, c.y, c.crop_id) = 1 AS is_first
    FROM marked_crops c
    LEFT JOIN labels l USING (crop_id)
    LEFT JOIN predictions i USING (crop_id)
), box_counts AS (
    SELECT picture_id, frame_key, taxon, count(*) AS box_count FROM boxed GROUP BY ALL
), visit_counts AS (
    SELECT picture_id, species AS taxon, max(count) AS visit_count
    FROM observations JOIN visits.files USING (visit_id) WHERE NOT count_estimated GROUP BY ALL
), frame_labels AS (
    SELECT *, count <= coalesce(box_count, 0) AS is_boxed FROM (
        SELECT * REPLACE (
                   CASE WHEN count > visit_count THEN coalesce(box_count, 1) ELSE count END AS count,
                   counted AND (count > visit_count) IS NOT TRUE AS counted
               )
        FROM (SELECT *, coalesce(frame_ms, -1) AS frame_key FROM labels.frames)
        LEFT JOIN box_counts USING (picture_id, frame_key, taxon)
        LEFT JOIN visit_counts USING (picture_id, taxon)
    )
), combined AS (
    SELECT b.* EXCLUDE (frame_key, is_first, season, season_inferred),
           CASE WHEN b.season_inferred AND NOT f.season_inferred THEN f.season ELSE b.season END AS season,
           b.season_inferred AND f.season_inferred IS NOT FALSE AS season_inferred,
           CASE WHEN is_first AND is_boxed THEN f.count END AS count, f.counted
    FROM boxed b LEFT JOIN frame_labels f USING (picture_id, frame_key, taxon)
    UNION ALL BY NAME
    SELECT picture_id, frame_ms, CASE WHEN blank THEN 'blank' ELSE taxon END AS taxon, species, subspecies,
           scientific_name, sex, age, season, season_inferred, pose, occlusion, individual, source, extra, blank,
           CASE WHEN NOT blank THEN count END AS count, counted
    FROM frame_labels f
    WHERE blank OR (taxon IS NOT NULL AND NOT is_boxed AND (
        counted OR frame_key != -1 OR box_count IS NOT NULL
        OR NOT EXISTS (FROM box_counts b WHERE b.picture_id = f.picture_id AND b.taxon = f.taxon)
    ))
)
SELECT * EXCLUDE (counted, season_inferred) REPLACE (
           CASE WHEN counted THEN count END AS count, CASE WHEN season_inferred IS NOT TRUE THEN season END AS season
       ),
       CASE WHEN NOT counted THEN count END AS estimated_count,
       CASE WHEN season_inferred THEN season END AS inferred_season
FROM combined;

CREATE TEMP TABLE public_subjects AS
SELECT f.file_id,
       s.* EXCLUDE (picture_id) REPLACE (
           pseudonymize_if(hidden, 'crop', crop_id) AS crop_id,
           nullify_if(hidden, pose) AS pose,
           nullify_if(hidden, individual) AS individual,
           nullify_if(hidden, extra) AS extra,
           coalesce(blank, false) AS blank
       )
FROM subjects s JOIN public_files f ON f.real_picture_id = s.picture_id;

-- Unrecognized imported columns, in which users may have entered paths and location names.
CREATE TEMP TABLE public_extras AS
SELECT extra, key, text
FROM (
    SELECT s.extra, field.key, field.value ->> '$' AS text
    FROM (SELECT DISTINCT extra FROM public_subjects WHERE extra IS NOT NULL) s, json_each(s.extra) field
)
WHERE getvariable('private') OR NOT regexp_matches(key || ' ' || text, getvariable('unpublishable'));

CREATE TEMP VIEW public_frames AS
SELECT f.file_id, frame_ms, width, height, empty
FROM frames JOIN public_files f ON f.real_picture_id = frames.picture_id;
