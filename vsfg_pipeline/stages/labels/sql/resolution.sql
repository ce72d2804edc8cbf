-- Resolves the tables of crop_matching.sql into `crop_labels`, `frame_labels`, `frame_counts` and `review_items`.

-- An aggregate: the group's only distinct value, or null.
CREATE TEMP MACRO get_unanimous(v) AS CASE WHEN min(v) = max(v) THEN min(v) END;

-- Merges a list of {priority, json}. A higher priority overwrites keys.
CREATE TEMP MACRO merge_json_patches(patches) AS list_reduce(
    list_transform(list_sort(patches), lambda patch: patch.json), lambda a, b: json_merge_patch(a, b)::VARCHAR
);

-- One row per `target` of `claim_table`, with each attribute from the highest `priority` that gives it unanimously.
CREATE TEMP MACRO merge_attributes(claim_table) AS TABLE
SELECT target, arg_max(COLUMNS('^(subspecies|sex|age|season|pose|occlusion|individual)$'), priority),
       merge_json_patches(list({'priority': priority, 'json': parts}) FILTER (parts IS NOT NULL)) AS parts,
       merge_json_patches(list({'priority': priority, 'json': extra}) FILTER (extra IS NOT NULL)) AS extra
FROM (
    SELECT target, priority, get_unanimous(COLUMNS('^(subspecies|sex|age|season|pose|occlusion|individual)$')) AS '\1',
           min(parts::VARCHAR) AS parts, min(extra::VARCHAR) AS extra
    FROM query_table(claim_table)
    WHERE coalesce(subspecies, sex, age, season, pose, occlusion, individual, parts::VARCHAR, extra::VARCHAR) NOT NULL
    GROUP BY target, priority
) GROUP BY target;

-- One row per picture that has a capture time in any of its files, with its meteorological season.
CREATE TEMP TABLE seasons AS
SELECT picture_id, min(['winter', 'spring', 'summer', 'autumn'][
    (month(taken_at) // 3 + CASE WHEN coalesce(d.latitude < 0, getvariable('is_southern')) THEN 2 ELSE 0 END) % 4 + 1
]) AS season
FROM visits.files LEFT JOIN visits.deployments d USING (deployment_id)
WHERE taken_at IS NOT NULL GROUP BY ALL;

-- One row per `taxon_key`.
CREATE TEMP TABLE taxa AS
SELECT DISTINCT ON (taxon_key)
       taxon_key, kind, taxon, species, genus, family, scientific_name, review_detail, suggested_name
FROM resolved_names WHERE taxon_key IS NOT NULL ORDER BY taxon_key, subspecies NULLS FIRST, scientific_name;

-- One row per claim on a crop that is not superseded within the crop's duplicate cluster.
CREATE TEMP TABLE winning_crop_claims AS
SELECT target, target_group, taxon_key, precedence, source, author, source_rank FROM select_winning_claims(crop_claims);

-- One row per crop whose cluster has a winning claim. A cluster has one taxon, or else a conflict.
-- `is_taxon_conflict` is true if two taxa conflict, and not only a taxon and `blank`.
CREATE TEMP TABLE crop_taxa AS
SELECT c.crop_id, c.picture_id, c.frame_key, c.is_primary, c.cluster, t.* EXCLUDE (cluster),
       t.taxon_key IS NULL AS conflict
FROM kept_crops c JOIN (
    SELECT target_group AS cluster, get_unanimous(taxon_key) AS taxon_key, max(precedence) AS precedence,
           min(source) AS source, max(source_rank) AS source_rank,
           min(nullif(taxon_key, 'blank:')) < max(nullif(taxon_key, 'blank:')) AS is_taxon_conflict
    FROM winning_crop_claims GROUP BY ALL
) t USING (cluster);

-- One row per crop and claim that gives it attributes. A claim for another taxon still gives `sex` and the like, but
-- not `subspecies` or `individual`. A crop without claims inherits from its duplicates.
CREATE TEMP TABLE crop_attributes AS
WITH applicable_claims AS (
    SELECT c.target, c.target_group, c.priority, c.source, sex, age, season, pose, occlusion, parts, extra,
           CASE WHEN c.original_taxon_key IS NULL OR c.original_taxon_key = t.taxon_key
                THEN COLUMNS('^(subspecies|individual)$') END AS '\1'
    FROM crop_claims c LEFT JOIN crop_taxa t ON t.crop_id = c.target
    WHERE NOT c.is_multi_taxon OR c.original_taxon_key = t.taxon_key
)
FROM applicable_claims
UNION ALL BY NAME
SELECT k.crop_id AS target, a.* EXCLUDE (target, season, parts, extra)
FROM kept_crops k JOIN applicable_claims a ON a.target_group = k.cluster
WHERE k.crop_id NOT IN (SELECT target FROM crop_claims);
DROP TABLE crop_claims;

-- One row per crop that has a taxon, a conflict or attributes. Published as `labels.crops`.
CREATE TEMP TABLE crop_labels AS
WITH attribute_sources AS (
    SELECT target AS crop_id, arg_max(source, (priority, source)) AS source FROM crop_attributes
    WHERE target NOT IN (SELECT crop_id FROM crop_taxa) GROUP BY ALL
), labelled_crops AS (
    SELECT crop_id, taxon_key, source, conflict FROM crop_taxa
    UNION ALL
    SELECT crop_id, NULL, source, false FROM attribute_sources
)
SELECT l.*, c.picture_id, c.frame_key, t.* EXCLUDE (taxon_key), coalesce(t.kind = 'blank', false) AS blank,
       a.* EXCLUDE (target) REPLACE (coalesce(a.season, s.season) AS season),
       a.season IS NULL AND s.season IS NOT NULL AS season_inferred
FROM labelled_crops l
JOIN kept_crops c USING (crop_id)
LEFT JOIN taxa t USING (taxon_key)
LEFT JOIN merge_attributes(crop_attributes) a ON a.target = l.crop_id
LEFT JOIN seasons s USING (picture_id);
DROP TABLE crop_attributes;

-- One row per frame statement that box labels have not corrected. It is corrected when every primary crop has a later
-- label and none has its taxon. The detector may miss subjects, so a blank crop corrects nothing, and a crop with one
-- of a file's several taxa confirms all of them. A conflict between taxa counts as a correction, unless an imported
-- file recorded the statement as an observation. `primary_count` is null for a frame without kept crops.
CREATE TEMP TABLE uncorrected_frame_statements AS
WITH box_labels AS (
    SELECT picture_id, frame_key, taxon_key, precedence, conflict, is_primary, source_rank, is_taxon_conflict
    FROM crop_taxa
    UNION ALL
    SELECT picture_id, frame_key, taxon_key, precedence, false, true, NULL, NULL FROM unmatched_boxes
), corrections AS (
    SELECT f.id, bool_or(b.taxon_key = f.taxon_key) AS is_confirmed, count(*) FILTER (b.is_primary AND CASE
               WHEN b.conflict THEN b.is_taxon_conflict
                   AND (b.source_rank > f.source_rank OR (f.source_rank != 2 AND NOT f.is_multi_taxon))
               ELSE b.precedence > f.precedence AND b.taxon_key != 'blank:'
           END) AS correction_count
    FROM frame_statements f JOIN box_labels b USING (picture_id) WHERE f.frame_key IN (-1, b.frame_key) GROUP BY ALL
), primary_totals AS (
    SELECT f.id, sum(c.primary_count) AS primary_count FROM frame_statements f JOIN primary_counts c USING (picture_id)
    WHERE f.frame_key IN (-1, c.frame_key) GROUP BY ALL
), confirmed_frames AS (
    SELECT DISTINCT picture_id, frame_key FROM frame_statements JOIN corrections USING (id)
    WHERE is_multi_taxon AND is_confirmed
)
SELECT f.*, t.primary_count
FROM frame_statements f LEFT JOIN corrections c USING (id) LEFT JOIN primary_totals t USING (id)
WHERE coalesce(c.correction_count, 0) < coalesce(t.primary_count, 1) OR c.is_confirmed
   OR (f.is_multi_taxon AND (f.picture_id, f.frame_key) IN (SELECT (picture_id, frame_key) FROM confirmed_frames));

-- One row (`target`) per frame and taxon, from frame statements, labelled crops and unmatched boxes.
CREATE TEMP TABLE frame_taxa AS
WITH occurrences AS (
    SELECT picture_id, frame_key, taxon_key, source, precedence, 0 AS box_count
    FROM uncorrected_frame_statements WHERE NOT is_disputed
    UNION ALL
    SELECT picture_id, frame_key, taxon_key, source, precedence, 1 FROM crop_taxa WHERE taxon_key != 'blank:'
    UNION ALL
    SELECT u.picture_id, u.frame_key, u.taxon_key, s.source, u.precedence, 1
    FROM unmatched_boxes u JOIN resolved_statements s USING (id)
)
SELECT row_number() OVER () AS target, *, count(*) OVER (PARTITION BY picture_id, frame_key) = 1 AS is_only_taxon FROM (
    SELECT picture_id, frame_key, taxon_key, arg_max(source, (precedence, source != 'xmp', source)) AS source,
           sum(box_count) AS box_count
    FROM occurrences GROUP BY ALL
);

-- One row per row of `frame_taxa` and statement that gives it attributes. A frame statement applies to the taxon that
-- it names, or to the frame's only taxon.
CREATE TEMP VIEW frame_attributes AS
SELECT t.target, s.precedence AS priority, sex, age, season, pose, occlusion, NULL AS parts, extra,
       CASE WHEN s.taxon_key IS NULL OR s.taxon_key = t.taxon_key THEN COLUMNS('^(subspecies|individual)$') END AS '\1'
FROM frame_taxa t JOIN resolved_statements s USING (picture_id, frame_key)
WHERE (s.granularity < 2 AND (s.taxon_key = t.taxon_key OR (t.is_only_taxon AND NOT s.is_multi_taxon)))
   OR (s.taxon_key = t.taxon_key AND s.id IN (SELECT id FROM unmatched_boxes));

-- One row per frame, taxon and precedence that has a count. A count is for the whole frame, even if given on a box. It
-- applies to the taxon of that box, else to the taxon that it names, else to the frame's only taxon; otherwise
-- `taxon_key` is null. Within one imported file, the frame's count outranks those of its boxes, and boxes with the
-- count 1 are summed.
CREATE TEMP TABLE stated_counts AS
WITH attributed_counts AS (
    SELECT s.picture_id, s.frame_key, s.precedence, s.granularity, s.source, s.count, s.box,
           coalesce(c.taxon_key, named_taxon.taxon_key, only_taxon.taxon_key) AS taxon_key
    FROM resolved_statements s
    LEFT JOIN box_matches m USING (id)
    LEFT JOIN crop_taxa c ON c.crop_id = m.crop_id
    LEFT JOIN frame_taxa named_taxon ON named_taxon.picture_id = s.picture_id AND named_taxon.frame_key = s.frame_key
        AND named_taxon.taxon_key = s.taxon_key
    LEFT JOIN (FROM frame_taxa WHERE is_only_taxon) only_taxon
        ON only_taxon.picture_id = s.picture_id AND only_taxon.frame_key = s.frame_key
    WHERE s.count IS NOT NULL AND (s.granularity < 2 OR s.id IN (SELECT id FROM box_statements))
      AND (named_taxon.taxon_key IS NOT NULL OR NOT s.is_multi_taxon)
)
SELECT picture_id, frame_key, taxon_key, precedence, min(source) AS source, bool_or(granularity = 0) AS of_burst,
       coalesce(max(count) FILTER (granularity < 2), greatest(max(count), count(DISTINCT box))) AS count
FROM attributed_counts WHERE taxon_key IS DISTINCT FROM 'blank:' GROUP BY picture_id, frame_key, taxon_key, precedence;

-- One row per stated count, except those for a misspelled name. Published as `labels.counts`.
CREATE TEMP VIEW frame_counts AS
SELECT c.*, nullif(frame_key, -1) AS frame_ms, taxon FROM stated_counts c LEFT JOIN taxa USING (taxon_key)
WHERE kind IS DISTINCT FROM 'near miss';

-- One row per frame and taxon, with its attributes and count. Published as `labels.frames`.
CREATE TEMP TABLE frame_labels AS
WITH unanimous_crop_attributes AS (
    SELECT picture_id, frame_key, taxon_key, min(extra) AS extra,
           get_unanimous(CASE WHEN NOT season_inferred THEN season END) AS season,
           get_unanimous(COLUMNS('^(subspecies|sex|age|pose|occlusion|individual)$')) AS '\1'
    FROM crop_labels GROUP BY picture_id, frame_key, taxon_key
), latest_counts AS (
    SELECT picture_id, frame_key, taxon_key, arg_max(count, precedence) AS count FROM stated_counts GROUP BY ALL
)
SELECT ft.picture_id, nullif(ft.frame_key, -1) AS frame_ms, t.* EXCLUDE (taxon_key), t.kind = 'blank' AS blank,
       ft.source, coalesce(c.subspecies, f.subspecies) AS subspecies, coalesce(c.sex, f.sex) AS sex,
       coalesce(c.age, f.age) AS age, coalesce(c.pose, f.pose) AS pose, coalesce(c.occlusion, f.occlusion) AS occlusion,
       coalesce(c.individual, f.individual) AS individual, coalesce(c.season, f.season, s.season) AS season,
       coalesce(f.extra, c.extra) AS extra, n.count IS NOT NULL AS counted,
       coalesce(c.season, f.season) IS NULL AND s.season IS NOT NULL AS season_inferred,
       CASE WHEN t.kind = 'blank' THEN 0 ELSE coalesce(n.count, greatest(ft.box_count, 1)) END AS count
FROM frame_taxa ft
JOIN taxa t USING (taxon_key)
LEFT JOIN unanimous_crop_attributes c USING (picture_id, frame_key, taxon_key)
LEFT JOIN latest_counts n USING (picture_id, frame_key, taxon_key)
LEFT JOIN merge_attributes(frame_attributes) f USING (target)
LEFT JOIN seasons s USING (picture_id)
WHERE t.kind != 'near miss';

-- One row per item of a review queue. Published as `labels.review`.
CREATE TEMP TABLE review_items AS
WITH named_frame_statements AS (
    SELECT s.*, t.taxon, t.species FROM uncorrected_frame_statements s JOIN taxa t USING (taxon_key)
), conflicting_clusters AS (
    SELECT target_group AS cluster,
           list(DISTINCT coalesce(taxon, kind) || ' (' || CASE WHEN source_rank = 1 THEN source ELSE author END || ')')
               AS attributions,
           list_sort(list(DISTINCT coalesce(taxon, kind))) AS names
    FROM winning_crop_claims JOIN taxa USING (taxon_key)
    WHERE target_group IN (SELECT cluster FROM crop_taxa WHERE conflict) GROUP BY ALL
)
SELECT 'conflict' AS queue, picture_id, crop_id,
       'Labelled ' || array_to_string(list_sort(attributions), ' and ') AS detail, names, NULL::BIGINT AS frame_ms
FROM crop_taxa JOIN conflicting_clusters USING (cluster)
UNION ALL
SELECT 'conflict', picture_id, NULL,
       'Labelled ' || array_to_string(list_sort(list(DISTINCT coalesce(taxon, kind))), ' and '),
       list_sort(list(DISTINCT coalesce(taxon, kind))), nullif(frame_key, -1)
FROM named_frame_statements WHERE is_disputed AND primary_count IS NULL GROUP BY picture_id, frame_key
UNION ALL
SELECT 'unpinned label', picture_id, crop_id,
       'The frame is labelled ' || array_to_string(list_sort(list(DISTINCT taxon)), ' and ') || '. Is this one?',
       list_sort(list(DISTINCT taxon)), NULL
FROM kept_crops c JOIN (
    SELECT picture_id, frame_key, taxon FROM named_frame_statements
    UNION ALL
    SELECT picture_id, frame_key, taxon FROM unmatched_boxes JOIN taxa USING (taxon_key)
) s USING (picture_id)
WHERE s.frame_key IN (-1, c.frame_key) AND taxon IS NOT NULL AND crop_id NOT IN (SELECT crop_id FROM crop_taxa)
GROUP BY picture_id, crop_id
UNION ALL
SELECT DISTINCT 'label without a box', picture_id, NULL, 'Labelled ' || species || ', but no box was found',
       [species], NULL
FROM (
    SELECT picture_id, species FROM named_frame_statements
    WHERE primary_count IS NULL AND granularity = 1 AND NOT is_disputed
    UNION ALL
    SELECT picture_id, species FROM unmatched_boxes JOIN taxa USING (taxon_key)
) WHERE species IS NOT NULL
UNION ALL
SELECT DISTINCT 'near miss', picture_id, NULL, review_detail, [replace(taxon_key, 'near miss:', ''), suggested_name],
       NULL
FROM frame_taxa JOIN taxa USING (taxon_key) WHERE kind = 'near miss';
