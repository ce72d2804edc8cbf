-- Matches each row of `statements` to the crops that it applies to. Python provides `resolved_names`, whose
-- `taxon_key` ('kind:taxon') is equal for all names of one taxon.

-- The rows of `claim_table` that name a taxon and are not superseded. Per `target`, an import replaces those of a lower
-- `priority`. Per `target_group`, the highest `source_rank` wins, each observer's latest label counts unless it is
-- overruled, and any name supersedes `unknown`.
CREATE TEMP MACRO select_winning_claims(claim_table) AS TABLE
WITH highest_ranked AS (
    FROM query_table(claim_table) WHERE taxon_key IS NOT NULL
    QUALIFY source_rank = max(source_rank) OVER (PARTITION BY target_group)
        AND (source_rank = 3 OR priority = max(priority) OVER (PARTITION BY target))
), current_claims AS (
    FROM highest_ranked WHERE source_rank < 3
    UNION ALL
    FROM highest_ranked WHERE source_rank = 3
    QUALIFY id = max(id) OVER (PARTITION BY target_group, author)
        AND id >= max(CASE WHEN overrules THEN id ELSE 0 END) OVER (PARTITION BY target_group)
)
FROM current_claims
WHERE kind != 'unknown' OR is_multi_taxon
   OR target_group NOT IN (SELECT target_group FROM current_claims WHERE kind != 'unknown');

-- One row per kept crop. It is primary unless a crop of the same frame has a much higher score, or has a higher score
-- and is much larger or overlaps it almost entirely. `cluster` is equal for a crop and its duplicates.
CREATE TEMP TABLE kept_crops AS
WITH scored_crops AS (
    SELECT crop_id, picture_id, CASE WHEN picture_id IN (FROM clips) THEN frame_ms ELSE -1 END AS frame_key,
           {'x': x, 'y': y, 'w': w, 'h': h} AS box, w * h AS area, coalesce(score, 1) AS score, vouched,
           coalesce(second_look, score, 1) AS confidence,
           coalesce(duplicate_of, crop_id) AS cluster
    FROM marked_crops WHERE status = 'kept'
), secondary_crops AS (
    SELECT a.crop_id FROM scored_crops a JOIN scored_crops b USING (picture_id, frame_key)
    WHERE NOT a.vouched AND a.score < b.score AND (
        a.score < 0.5 * b.score
        OR (a.area < 0.25 * b.area AND a.score < 0.75 * b.score)
        OR (intersection_area(a.box, b.box) > 0.8 * least(a.area, b.area) AND a.score < 0.85 * b.score)
    )
)
SELECT *, crop_id NOT IN (FROM secondary_crops) AS is_primary FROM scored_crops;

-- One row per frame that has a kept crop.
CREATE TEMP TABLE primary_counts AS
SELECT picture_id, frame_key, count(*) FILTER (is_primary) AS primary_count FROM kept_crops GROUP BY ALL;

-- One row per statement, with its name resolved to `taxon_key`, which is null if it gives only attributes.
--   granularity     0 for a burst, 1 for a frame, 2 for a box
--   is_multi_taxon  its source names several taxa in the frame
CREATE TEMP TABLE resolved_statements AS
WITH named_statements AS (
    SELECT s.* EXCLUDE (species, scientific_name, x, y, w, h)
               REPLACE (coalesce(s.subspecies, n.subspecies) AS subspecies),
           n.taxon_key, n.kind, {'x': x, 'y': y, 'w': w, 'h': h} AS box,
           CASE WHEN x IS NOT NULL THEN 2 WHEN burst IS NULL THEN 1 ELSE 0 END AS granularity
    FROM statements s
    LEFT JOIN resolved_names n
        ON n.raw_name = coalesce(s.species, '') AND n.raw_scientific_name = coalesce(s.scientific_name, '')
), total_counts AS (
    -- Rows for two males and one female sum to three. An identical row, as for a copy of a card, adds nothing.
    SELECT picture_id, frame_key, precedence, granularity, taxon_key, sum(count)::BIGINT AS total_count FROM (
        SELECT picture_id, frame_key, precedence, granularity, taxon_key, subspecies, sex, age, individual,
               max(count) AS count
        FROM named_statements WHERE count IS NOT NULL AND granularity < 2 GROUP BY ALL
    ) GROUP BY ALL
), multi_taxon_frames AS (
    -- Two taxa from one file are both present. Two taxa from directories conflict.
    SELECT picture_id, frame_key, precedence, granularity, source, true AS is_multi_taxon FROM named_statements
    WHERE granularity < 2 AND source != 'folder' GROUP BY ALL HAVING min(taxon_key) != max(taxon_key)
)
SELECT s.* REPLACE (coalesce(t.total_count, s.count) AS count), m.is_multi_taxon IS NOT NULL AS is_multi_taxon
FROM named_statements s
LEFT JOIN total_counts t ON (t.picture_id, t.frame_key, t.precedence, t.granularity, t.taxon_key)
    IS NOT DISTINCT FROM (s.picture_id, s.frame_key, s.precedence, s.granularity, s.taxon_key)
LEFT JOIN multi_taxon_frames m ON m.picture_id = s.picture_id AND m.frame_key = s.frame_key
    AND m.precedence = s.precedence AND m.granularity = s.granularity AND m.source = s.source;
DROP TABLE statements;

-- One row per statement without a box, with the frame as its target.
CREATE TEMP VIEW frame_claims AS
SELECT id, picture_id, frame_key, precedence, granularity, source_rank, author, source, overrules, taxon_key, kind,
       is_multi_taxon, precedence AS priority, (picture_id, frame_key) AS target,
       (picture_id, frame_key) AS target_group
FROM resolved_statements WHERE granularity < 2;

-- One row per winning statement on a frame. A burst's label does not apply to a frame that the same file labels blank.
CREATE TEMP TABLE frame_statements AS
SELECT * EXCLUDE (priority, target, target_group),
       NOT is_multi_taxon AND min(taxon_key) OVER peers != max(taxon_key) OVER peers AS is_disputed
FROM select_winning_claims(frame_claims)
WINDOW peers AS (PARTITION BY picture_id, frame_key, granularity)
QUALIFY granularity = 1 OR NOT bool_or(granularity = 1 AND kind = 'blank') OVER (PARTITION BY picture_id, frame_key);

-- One row per statement on a box that is not rejected. `taxon_key` is null if later statements on the frame omit the
-- taxon. Only `blank` supersedes a box from review in that way.
CREATE TEMP TABLE box_statements AS
WITH superseded_boxes AS (
    SELECT s.id FROM resolved_statements s JOIN frame_statements f USING (picture_id)
    WHERE s.granularity = 2 AND f.frame_key IN (-1, s.frame_key) AND f.precedence > s.precedence
      AND (s.source_rank < 3 OR f.kind = 'blank')
    GROUP BY ALL HAVING NOT bool_or(f.taxon_key = s.taxon_key)
), rejected_boxes AS (
    SELECT s.id FROM resolved_statements s JOIN marked_crops c USING (picture_id)
    WHERE s.granularity = 2 AND c.status = 'rejected' AND s.frame_key IN (-1, c.frame_ms) AND iou(s.box, c) >= 0.5
)
SELECT id, picture_id, frame_key, box, precedence,
       CASE WHEN id NOT IN (FROM superseded_boxes) THEN taxon_key END AS taxon_key
FROM resolved_statements WHERE granularity = 2 AND id NOT IN (FROM rejected_boxes);

-- One row per box statement that matches a crop: the crop with the highest IoU. A match below IoU 0.5, as after a
-- change of detector, needs twice the IoU of the next crop, and yields to a different box that matches the crop
-- better. `blank` needs IoU 0.5.
CREATE TEMP TABLE box_matches AS
WITH best_matches AS (
    SELECT s.id, c.crop_id, s.box, iou(s.box, c.box) AS match_iou,
           intersection_area(s.box, c.box) / least(s.box.w * s.box.h, c.area) AS containment
    FROM box_statements s JOIN kept_crops c USING (picture_id) WHERE s.frame_key IN (-1, c.frame_key)
    WINDOW by_iou AS (PARTITION BY s.id ORDER BY iou(s.box, c.box) DESC, c.crop_id)
    QUALIFY row_number() OVER by_iou = 1 AND (match_iou >= 0.5 OR (
        s.taxon_key IS DISTINCT FROM 'blank:' AND containment >= 0.3
        AND match_iou >= 2 * lead(match_iou, 1, 0) OVER by_iou
    ))
)
SELECT id, crop_id FROM best_matches
QUALIFY match_iou >= 0.5 OR iou(box, first(box) OVER (PARTITION BY crop_id ORDER BY match_iou DESC, id)) >= 0.5;

-- One row per box statement that names a taxon and matches no crop. Of those that overlap, only the latest is listed.
CREATE TEMP TABLE unmatched_boxes AS
FROM box_statements s
WHERE taxon_key != 'blank:' AND id NOT IN (SELECT id FROM box_matches) AND NOT EXISTS (
    FROM box_statements o
    WHERE o.picture_id = s.picture_id AND o.frame_key = s.frame_key AND o.taxon_key IS NOT NULL
      AND (o.precedence, o.id) > (s.precedence, s.id) AND iou(o.box, s.box) >= 0.5
);

-- One row per frame whose primary crops are certain to be subjects: each was kept or labelled by a person, or has a
-- sufficient confidence and no credible competitor elsewhere in the frame. A large area suffices for a portrait.
CREATE TEMP TABLE unambiguous_frames AS
WITH contested_crops AS (
    SELECT a.crop_id FROM kept_crops a JOIN kept_crops b USING (picture_id, frame_key)
    WHERE NOT b.is_primary AND intersection_area(a.box, b.box) <= 0.8 * least(a.area, b.area)
      AND (a.confidence < 0.8 OR b.confidence >= 0.5) AND (a.area < 0.15 OR b.area >= 0.25 * a.area)
), box_labelled_crops AS (
    SELECT crop_id FROM box_matches JOIN box_statements USING (id) WHERE taxon_key != 'blank:'
)
SELECT picture_id, frame_key FROM kept_crops JOIN primary_counts USING (picture_id, frame_key)
WHERE is_primary GROUP BY ALL
HAVING bool_and(vouched OR crop_id IN (FROM box_labelled_crops) OR (crop_id NOT IN (FROM contested_crops) AND CASE
    WHEN primary_count > 1 THEN confidence >= 0.8 ELSE confidence >= 0.4 OR area >= 0.15
END));

-- One row per statement without a box and crop that it applies to. In an unambiguous frame it applies to the only
-- primary crop, or to all of them if the latest count equals their number. A burst or a clip uses its maximum
-- `primary_count`. `blank` applies to every crop.
CREATE TEMP TABLE frame_matches AS
WITH superseded_counts AS (
    SELECT s.id FROM resolved_statements s JOIN resolved_statements later USING (picture_id, frame_key)
    WHERE later.precedence > s.precedence AND later.count != s.count
), boxless_statements AS (
    SELECT s.id, s.picture_id, s.frame_key, s.precedence, s.taxon_key, s.kind, s.is_multi_taxon,
           CASE WHEN s.id NOT IN (FROM superseded_counts) THEN s.count END AS count,
           max(c.primary_count) OVER (PARTITION BY s.source, s.author, coalesce(s.burst, s.id::VARCHAR), s.granularity)
               AS primary_count
    FROM resolved_statements s JOIN primary_counts c USING (picture_id)
    WHERE s.granularity < 2 AND s.frame_key IN (-1, c.frame_key)
)
SELECT DISTINCT s.id, c.crop_id, s.primary_count > 1 AS is_shared
FROM boxless_statements s JOIN kept_crops c USING (picture_id)
WHERE s.frame_key IN (-1, c.frame_key)
  AND (s.kind = 'blank' OR (
      c.is_primary AND (c.picture_id, c.frame_key) IN (SELECT (picture_id, frame_key) FROM unambiguous_frames)
      AND (s.primary_count = 1 OR (s.count = s.primary_count AND NOT s.is_multi_taxon))
  ))
  AND s.id NOT IN (
      SELECT s.id FROM boxless_statements s JOIN unmatched_boxes u USING (picture_id)
      WHERE u.precedence > s.precedence AND u.taxon_key != s.taxon_key
  );

-- One row per statement and matched crop (`target`). `taxon_key` is null where the statement only adds attributes,
-- also when its `original_taxon_key` is superseded.
CREATE TEMP TABLE crop_claims AS
WITH all_matches AS (
    SELECT m.id, m.crop_id, false AS is_shared, s.taxon_key FROM box_matches m JOIN box_statements s USING (id)
    UNION ALL
    SELECT m.id, m.crop_id, m.is_shared, s.taxon_key FROM frame_matches m LEFT JOIN frame_statements s USING (id)
)
SELECT m.crop_id AS target, c.cluster AS target_group, s.precedence * 3 + s.granularity AS priority,
       s.taxon_key AS original_taxon_key,
       s.* EXCLUDE (box, burst) REPLACE (
           m.taxon_key AS taxon_key,
           CASE WHEN NOT m.is_shared THEN s.individual END AS individual,
           CASE WHEN NOT m.is_shared THEN s.parts END AS parts
       )
FROM all_matches m JOIN resolved_statements s USING (id) JOIN kept_crops c USING (crop_id);
