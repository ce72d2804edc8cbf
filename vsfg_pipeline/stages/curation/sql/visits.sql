-- Computes local times, time flags, copies and visits from the tables of clock_times.sql. Python provides
-- `zone_periods` and the variables `time_zone`, `gap_seconds` and `silence_days`.

-- One row per file that follows a clock reset: a file whose time is over a day before that of the previous file on its
-- card. A directory with more than three such jumps was filled from many cards, and indicates no reset.
CREATE TEMP TABLE clock_resets AS
WITH numbered_files AS (
    SELECT file_id, clock_time, directory,
           hash(batch, station, camera, camera_serial, regexp_replace(directory, '\d{3}\w{5}/$', ''),
                regexp_replace(file[length(directory) + 1:], '\d+\.\w+$', '')) AS card,
           try_cast(regexp_extract(file, '(\d{1,9})\.\w+$', 1) AS BIGINT) AS file_number
    FROM clocked_files
    WHERE clock_time IS NOT NULL AND imported_time IS NULL AND NOT folder_labels AND file_number IS NOT NULL
), backward_jumps AS (
    -- A wiped card repeats file numbers, and a counter that wraps around leaves a gap of 1000 or more.
    SELECT card, directory, file_number,
           CASE WHEN file_number - lag(file_number) OVER card_order < 1000
                THEN lag(min(clock_time)) OVER card_order - INTERVAL 1 DAY END AS min_expected_time,
           CASE WHEN min(clock_time) < min_expected_time THEN min_expected_time END AS jumped_from
    FROM numbered_files GROUP BY card, directory, file_number
    WINDOW card_order AS (PARTITION BY card ORDER BY directory, file_number)
), lower_bounds AS (
    SELECT card, directory, file_number, max(jumped_from) OVER card_order AS min_valid_time,
           count(jumped_from) OVER card_order AS jump_count
    FROM backward_jumps
    WHERE card IN (SELECT card FROM backward_jumps GROUP BY card HAVING count(jumped_from) BETWEEN 1 AND 3)
    WINDOW card_order AS (PARTITION BY card ORDER BY directory, file_number)
)
SELECT file_id, hash(card, jump_count) AS reset_id
FROM numbered_files JOIN lower_bounds USING (card, directory, file_number) WHERE clock_time < min_valid_time;

-- One row per file, with its local time, time flag and deployment id.
CREATE TEMP TABLE timed_files AS
WITH zoned_files AS (
    SELECT f.* REPLACE (coalesce(nearest_station, station) AS station), n.* EXCLUDE (file_id),
           coalesce(nearest_zone, getvariable('time_zone')) AS zone,
           coalesce(
               reset_id, CASE WHEN year(clock_time) <= 2000 AND imported_time IS NULL THEN hash(batch, directory) END
           ) AS reset_id
    FROM clocked_files f LEFT JOIN nearest_deployments n USING (file_id) LEFT JOIN clock_resets USING (file_id)
), utc_files AS (
    -- A clock without a zone or a recorded UTC offset is assumed to show the station's local time.
    SELECT f.*, coalesce(c.offset_minutes, f.recorded_utc_offset, s.offset_minutes) AS clock_utc_offset,
           clock_time - to_minutes(clock_utc_offset) AS utc_time
    FROM zoned_files f
    LEFT JOIN zone_periods c
        ON c.zone = f.clock_zone AND c.year = year(clock_time) AND clock_time >= c.local_from AND clock_time < c.local_to
    LEFT JOIN zone_periods s
        ON s.zone = f.zone AND s.year = year(clock_time) AND clock_time >= s.local_from AND clock_time < s.local_to
)
SELECT f.*, coalesce(z.offset_minutes, clock_utc_offset) AS utc_offset,
       coalesce(utc_time + to_minutes(z.offset_minutes), clock_time) AS taken_at,
       CASE WHEN imported_deployment_id IS NOT NULL OR is_other_camera OR reset_id IS NOT NULL THEN NULL
            WHEN taken_at < nearest_start THEN 'before' WHEN taken_at > nearest_end THEN 'after' END AS out_of_range,
       CASE WHEN clock_time IS NULL THEN 'no time' WHEN reset_id IS NOT NULL THEN 'clock reset'
            WHEN out_of_range IS NOT NULL THEN 'outside its deployment' END AS time_flag,
       CASE WHEN is_other_camera OR nearest_id IS NULL THEN station || coalesce('/' || camera, '')
            ELSE nearest_id END || coalesce(' (' || out_of_range || ')', '') AS candidate_id,
       -- An inferred deployment never has the id of a stored one.
       candidate_id || CASE WHEN (is_other_camera OR nearest_id IS NULL OR out_of_range IS NOT NULL)
                                 AND candidate_id IN (SELECT deployment_id FROM stored_deployments)
                            THEN ' (inferred)' ELSE '' END AS deployment_id
FROM utc_files f
LEFT JOIN zone_periods z
    ON z.zone = f.zone AND z.year = year(clock_time) AND utc_time >= z.utc_from AND utc_time < z.utc_to;

-- One row per readable file. Of the files with one picture and one time, the one with the best metadata is the
-- original, and the others are copies. `capture_key` is equal for an original and its copies.
CREATE TEMP TABLE originals AS
WITH ranked_files AS (
    SELECT file_id, picture_id, camera_time, imported_time,
           row_number() OVER (
               PARTITION BY picture_id, camera_time
               ORDER BY role = 'train', imported_time IS NULL, station IS NULL, status != 'ok', position, file
           ) AS file_rank
    FROM timed_files WHERE status != 'failed'
)
SELECT file_id, arg_min(file_id, file_rank) OVER same_imported_time AS best_id_by_imported_time,
       arg_min(file_id, file_rank) OVER same_camera_time AS best_id,
       CASE WHEN imported_time IS NULL THEN best_id ELSE best_id_by_imported_time END AS original_id,
       concat(picture_id, camera_time, CASE WHEN original_id != best_id THEN imported_time END) AS capture_key
FROM ranked_files
WINDOW same_camera_time AS (PARTITION BY picture_id, camera_time),
       same_imported_time AS (PARTITION BY picture_id, camera_time, imported_time);

-- One row per original, with its visit. The visit's id derives from its first file.
CREATE TEMP TABLE visit_members AS
WITH original_files AS (
    -- Gaps are measured in UTC where that is known, so a daylight saving change splits no visit.
    SELECT file_id, capture_key, sequence, taken_at + to_milliseconds(duration_ms) AS local_end, duration_ms,
           CASE WHEN zone IS NULL THEN taken_at ELSE coalesce(utc_time, taken_at) END AS instant,
           hash(station, reset_id, CASE WHEN station IS NULL THEN (batch, directory, camera, camera_serial) END)
               AS timeline
    FROM timed_files JOIN originals USING (file_id) WHERE file_id = original_id
), intervals AS (
    -- A clip or an imported sequence is one interval, from its first frame to its last.
    SELECT file_id, capture_key, instant, local_end, timeline, coalesce(sequence, capture_key) AS interval_key,
           min(instant) OVER same_interval AS interval_start,
           max(instant + to_milliseconds(duration_ms)) OVER same_interval AS interval_end
    FROM original_files WINDOW same_interval AS (PARTITION BY timeline, coalesce(sequence, capture_key))
), gaps AS (
    SELECT *, coalesce(epoch(interval_start - max(interval_end) OVER earlier_rows) > getvariable('gap_seconds'), true)
               AS follows_gap
    FROM intervals
    WINDOW earlier_rows AS (
        PARTITION BY timeline ORDER BY interval_start, capture_key ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
), keyed_files AS (
    SELECT *, CASE WHEN interval_start IS NULL THEN interval_key
                   ELSE (sum(follows_gap::INT) OVER (PARTITION BY timeline ORDER BY interval_start, capture_key))::TEXT
              END AS visit_key
    FROM gaps
), visit_bounds AS (
    SELECT timeline, visit_key, arg_min((file_id, capture_key), (instant, capture_key)) AS first_file,
           max(local_end) AS visit_end
    FROM keyed_files GROUP BY ALL
)
SELECT file_id AS original_id, first_file[1] = file_id AS is_first, md5(first_file[2])[:20] AS visit_id, visit_end
FROM keyed_files JOIN visit_bounds USING (timeline, visit_key);

-- One row per file. Published as `visits.files`.
CREATE TEMP VIEW visit_files AS
SELECT f.*, visit_id, coalesce(file_id != original_id, false) AS is_copy
FROM timed_files f LEFT JOIN originals USING (file_id) LEFT JOIN visit_members USING (original_id);

-- One row per visit. Published as `visits.visits`.
CREATE TEMP VIEW visit_periods AS
SELECT f.*, visit_id, taken_at AS start, visit_end AS "end"
FROM visit_members JOIN timed_files f ON file_id = original_id WHERE is_first;

-- One row per deployment that has files: its first and last time, and the gaps longer than `silence_days`. Copies and
-- times after a clock reset are ignored. The memo stores these columns, and is read by position.
CREATE TEMP VIEW deployment_activity AS
WITH consecutive_files AS (
    SELECT deployment_id, station, camera, nearest_id, is_copy, duration_ms,
           CASE WHEN reset_id IS NULL THEN taken_at END AS reliable_time,
           lag(reliable_time) OVER (PARTITION BY deployment_id, is_copy ORDER BY reliable_time) AS previous_time
    FROM visit_files WHERE deployment_id IS NOT NULL
)
SELECT deployment_id, min(station) AS station, min(nearest_id) AS nearest_id,
       CASE WHEN count(DISTINCT camera) = 1 THEN min(camera) END AS camera,
       min(reliable_time) FILTER (NOT is_copy) AS first_time,
       max(reliable_time + to_milliseconds(duration_ms)) FILTER (NOT is_copy) AS last_time,
       list([previous_time, reliable_time])
           FILTER (NOT is_copy AND epoch(reliable_time - previous_time) > 86400 * getvariable('silence_days'))
           AS long_gaps
FROM consecutive_files GROUP BY deployment_id;
