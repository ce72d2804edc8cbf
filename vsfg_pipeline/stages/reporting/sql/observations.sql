-- Builds `events`. Python provides `reportable_files`, `imported_observations`, `scientific_names` and the variables
-- `min_box_confidence` and `min_species_probability`.

-- One row per reportable file. `file_rank` orders files with a time and a station first.
CREATE TEMP TABLE ranked_files AS
SELECT row_number() OVER (ORDER BY taken_at IS NULL, station IS NULL, position, file, picture_id) AS file_rank,
       picture_id, visit_id, taken_at, station
FROM reportable_files;

-- One row per kept crop that is not labelled blank.
CREATE TEMP TABLE kept_crops AS
SELECT crop_id, picture_id, frame_ms, duplicate_of, l.taxon, l.scientific_name,
       vouched OR coalesce(second_look, score, 1) >= getvariable('min_box_confidence') AS is_confident
FROM marked_crops LEFT JOIN labels.crops l USING (crop_id)
WHERE status = 'kept' AND l.blank IS NOT TRUE;

-- One row per picture and visit that it counts in. A re-encoded photo is a duplicate whose time and station are equal
-- to the original's or null. It counts in the original's visit. Any other duplicate counts in its own visit.
CREATE TEMP TABLE picture_visits AS
WITH clustered_files AS (
    SELECT f.*, coalesce(duplicate_of, crop_id) AS cluster
    FROM kept_crops JOIN ranked_files f USING (picture_id)
    WHERE cluster IN (SELECT duplicate_of FROM duplicates.duplicates)
), originals AS (
    SELECT file_rank, min(original_rank) AS original_rank FROM (
        SELECT file_rank, min(file_rank) OVER (PARTITION BY cluster, taken_at, station) AS original_rank
        FROM clustered_files
        UNION ALL
        SELECT file_rank, min(file_rank) OVER (PARTITION BY cluster, taken_at)
        FROM clustered_files QUALIFY station IS NULL
        UNION ALL
        SELECT file_rank, min(file_rank) OVER (PARTITION BY cluster, station)
        FROM clustered_files QUALIFY taken_at IS NULL
        UNION ALL
        SELECT file_rank, min(file_rank) OVER (PARTITION BY cluster)
        FROM clustered_files QUALIFY taken_at IS NULL AND station IS NULL
    ) GROUP BY file_rank
)
SELECT DISTINCT f.picture_id, coalesce(o.visit_id, f.visit_id) AS visit_id
FROM ranked_files f LEFT JOIN originals USING (file_rank) LEFT JOIN ranked_files o ON o.file_rank = original_rank;

-- Up to two rows per frame and labelled taxon: the frame label with its count, and the number of labelled crops.
CREATE TEMP TABLE labelled_frame_taxa AS
SELECT picture_id, frame_ms, taxon, scientific_name, count FROM labels.frames WHERE taxon IS NOT NULL
UNION ALL
SELECT picture_id, frame_ms, taxon, max(scientific_name), count(*) FROM kept_crops WHERE taxon IS NOT NULL GROUP BY ALL;

-- One row per visit and labelled taxon, with its maximum count in any frame.
CREATE TEMP TABLE confirmed_taxa AS
SELECT visit_id, taxon, max(scientific_name) AS scientific_name, max(count) AS count
FROM labelled_frame_taxa JOIN picture_visits USING (picture_id) GROUP BY ALL;

-- One row per visit and crop without a taxon. `frame_taxon` is the frame's one taxon that no crop has. Crops of a
-- blank frame, or of a frame with several such taxa, are excluded.
CREATE TEMP TABLE unlabelled_crops AS
WITH unmatched_frame_taxa AS (
    SELECT crop_id, count(DISTINCT f.taxon) AS taxon_count, max(f.taxon) AS taxon
    FROM kept_crops k
    JOIN labels.frames f ON f.picture_id = k.picture_id AND coalesce(f.frame_ms, k.frame_ms) = k.frame_ms
    WHERE k.taxon IS NULL AND (f.blank OR f.taxon NOT IN ('person', 'vehicle'))
      AND (f.blank OR NOT EXISTS (FROM kept_crops o WHERE o.picture_id = k.picture_id AND o.taxon = f.taxon))
    GROUP BY ALL
)
SELECT visit_id, crop_id, picture_id, frame_ms, is_confident, u.taxon AS frame_taxon
FROM kept_crops k JOIN picture_visits USING (picture_id) LEFT JOIN unmatched_frame_taxa u USING (crop_id)
WHERE k.taxon IS NULL AND coalesce(taxon_count, 1) = 1;

-- One row per unlabelled crop and candidate species. A crop flagged `unknown` is excluded, and so is every crop of a
-- visit in which most are flagged.
CREATE TEMP TABLE predictions AS
SELECT visit_id, crop_id, picture_id, frame_ms, is_confident, rank, species AS taxon, model,
       probability::DECIMAL(9, 6) AS probability  -- A sum of floats would depend on the order of the rows.
FROM unlabelled_crops JOIN candidates USING (crop_id) WHERE frame_taxon IS NULL
QUALIFY unknown IS NOT TRUE AND avg((unknown IS TRUE)::INTEGER) OVER (PARTITION BY visit_id) <= 0.5;

-- One row per visit and taxon that is present. First candidates vary between the frames of one animal, so a visit
-- without a label has the taxon with the highest sum of probabilities (`support`). A further taxon needs a confident
-- prediction in two frames, or in one frame that also has another taxon.
CREATE TEMP TABLE visit_taxa AS
WITH taxon_support AS (
    SELECT visit_id, taxon, sum(probability) AS support FROM predictions GROUP BY ALL
), confident_predictions AS (
    SELECT visit_id, picture_id, frame_ms, taxon FROM predictions
    WHERE rank = 1 AND is_confident AND probability >= getvariable('min_species_probability')
), multi_taxon_frames AS (
    SELECT picture_id, frame_ms FROM (
        SELECT picture_id, frame_ms, taxon FROM confident_predictions
        UNION ALL SELECT picture_id, frame_ms, taxon FROM kept_crops
    ) GROUP BY ALL HAVING count(DISTINCT taxon) > 1
), confirmed_wildlife AS (
    SELECT visit_id, taxon FROM confirmed_taxa WHERE taxon NOT IN ('person', 'vehicle')
)
SELECT visit_id, taxon, coalesce(support, 0) AS support FROM (
    FROM confirmed_wildlife
    UNION
    SELECT visit_id, arg_min(taxon, (-support, taxon))
    FROM taxon_support ANTI JOIN confirmed_wildlife USING (visit_id) GROUP BY ALL
    UNION
    SELECT visit_id, taxon FROM confident_predictions GROUP BY ALL HAVING count(DISTINCT (picture_id, frame_ms)) > 1
    UNION
    SELECT visit_id, taxon FROM confident_predictions SEMI JOIN multi_taxon_frames USING (picture_id, frame_ms)
) LEFT JOIN taxon_support USING (visit_id, taxon);

-- One row per visit and taxon that has crops. An unlabelled crop is assigned to the most probable taxon of its visit,
-- or to null if there is none. A crop flagged `unknown` adds to a taxon only through its frame's label. In a frame with
-- a predicted crop, it counts as another, unidentified animal unless that taxon is confirmed.
CREATE TEMP TABLE visit_box_counts AS
WITH best_taxa AS (
    SELECT u.visit_id, u.picture_id, u.frame_ms, u.is_confident, u.crop_id,
           coalesce(frame_taxon, arg_min(t.taxon, (-coalesce(probability, 0), -support, t.taxon))) AS taxon,
           coalesce(max(probability), 0) AS probability, max(model) AS model
    FROM unlabelled_crops u
    LEFT JOIN visit_taxa t USING (visit_id)
    LEFT JOIN predictions p ON p.visit_id = u.visit_id AND p.crop_id = u.crop_id AND p.taxon = t.taxon
    GROUP BY u.visit_id, u.picture_id, u.frame_ms, u.is_confident, u.crop_id, frame_taxon
), unknown_crops AS (
    FROM best_taxa SEMI JOIN (FROM unlabelled_crops WHERE frame_taxon IS NULL) USING (visit_id, crop_id)
    WHERE taxon IS NOT NULL AND crop_id IN (SELECT crop_id FROM candidates WHERE unknown)
), assigned_crops AS (
    FROM best_taxa ANTI JOIN unknown_crops USING (visit_id, crop_id)
    UNION ALL
    SELECT * REPLACE (NULL AS taxon)
    FROM unknown_crops ANTI JOIN confirmed_taxa USING (visit_id, taxon)
    SEMI JOIN predictions USING (visit_id, picture_id, frame_ms) WHERE is_confident
), frame_box_counts AS (
    SELECT visit_id, picture_id, frame_ms, taxon, count(*) FILTER (is_confident) AS confident_count,
           count(*) AS crop_count, sum(probability) AS probability, max(model) AS model
    FROM (
        FROM assigned_crops
        UNION ALL BY NAME
        SELECT visit_id, picture_id, frame_ms, taxon, true AS is_confident
        FROM kept_crops JOIN picture_visits USING (picture_id) WHERE taxon IS NOT NULL
    ) GROUP BY ALL
)
SELECT visit_id, taxon, max(confident_count) AS max_box_count,
       round(sum(probability)::DOUBLE / sum(crop_count), 4) AS probability, max(model) AS model
FROM frame_box_counts GROUP BY ALL;

-- One row per visit and wildlife taxon, confirmed or predicted, with its estimated count.
CREATE TEMP TABLE estimated_events AS
SELECT coalesce(c.visit_id, b.visit_id) AS visit_id, coalesce(c.taxon, b.taxon) AS species, scientific_name,
       greatest(count, max_box_count, 1) AS estimate, c.taxon IS NOT NULL AS confirmed,
       CASE WHEN NOT confirmed AND model IS NOT NULL THEN probability END AS probability,
       CASE WHEN NOT confirmed THEN model END AS model
FROM confirmed_taxa c FULL JOIN visit_box_counts b ON b.visit_id = c.visit_id AND b.taxon = c.taxon
WHERE coalesce(c.taxon, b.taxon, '') NOT IN ('person', 'vehicle');

-- One row per visit and taxon with a stated count: the maximum over the latest count of each frame. One count is often
-- given for all frames of a visit, so a reviewer's correction on one frame applies to every frame that had that count.
-- A count without a taxon applies to the visit's only taxon. `taxon` is '' for an unidentified animal.
CREATE TEMP TABLE visit_counts AS
WITH only_taxa AS (
    SELECT visit_id, coalesce(min(species), '') AS taxon FROM estimated_events GROUP BY ALL HAVING count(species) <= 1
), stated_counts AS (
    SELECT visit_id, c.* REPLACE (coalesce(c.taxon, only_taxa.taxon) AS taxon)
    FROM labels.counts c JOIN picture_visits USING (picture_id) LEFT JOIN only_taxa USING (visit_id)
), superseded_counts AS (
    SELECT visit_id, taxon, picture_id, old.precedence, old.count, later.precedence AS later_precedence,
           later.count != old.count AND (later.source = 'review' OR old.of_burst) AS applies_to_visit
    FROM stated_counts old JOIN stated_counts later USING (visit_id, taxon, picture_id)
    WHERE later.precedence > old.precedence AND coalesce(later.frame_ms = old.frame_ms, true)
)
SELECT visit_id, taxon, max(count) AS count FROM stated_counts c
ANTI JOIN superseded_counts USING (visit_id, taxon, picture_id, precedence, count)
WHERE NOT EXISTS (
    FROM superseded_counts s WHERE s.visit_id = c.visit_id AND s.taxon = c.taxon AND s.count = c.count
    AND s.applies_to_visit AND s.later_precedence > c.precedence
)
GROUP BY ALL;

-- One row per visit and taxon, and one per imported observation. Published as `observations.events`.
CREATE TEMP TABLE events AS
WITH counted_events AS (
    SELECT e.* EXCLUDE (estimate), coalesce(c.count, estimate) AS count, c.count IS NULL AS count_estimated
    FROM estimated_events e LEFT JOIN visit_counts c ON c.visit_id = e.visit_id AND c.taxon = coalesce(e.species, '')
), imported_events AS (
    SELECT key, unnest(from_json(value, '{"deployment_id": "text", "event_id": "text", "start": "timestamp",
        "end": "timestamp", "taxon": "text", "scientific_name": "text", "count": "int", "confirmed": "boolean"}'))
    FROM imported_observations WHERE value IS NOT NULL
)
SELECT md5(concat(visit_id, ' ', species))[:20] AS observation_id, v.*, e.* EXCLUDE (visit_id, scientific_name),
       coalesce(e.scientific_name, n.scientific_name) AS scientific_name
FROM counted_events e JOIN visits.visits v USING (visit_id) LEFT JOIN scientific_names n USING (species)
UNION ALL BY NAME
SELECT key AS observation_id, event_id AS visit_id, d.station, deployment_id, i.start, i."end", taxon AS species,
       scientific_name, count, confirmed, count IS NOT NULL AND NOT confirmed AS count_estimated
FROM imported_events i LEFT JOIN visits.deployments d USING (deployment_id);
