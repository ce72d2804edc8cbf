-- Apply the decisions made since the last run to the tables of published_tables.sql, then build every queue.
-- ReviewSession registers the `overlay_` tables, `rejected_crops`, `queue_answers`, `withheld_pictures` and
-- `flagged_frames` (the frames with evidence of a person, in pictures that await review).
-- `register_pair_decisions` creates `answered`.

CREATE OR REPLACE TEMP VIEW current_frame_labels AS
FROM published_frame_labels ANTI JOIN overlay_pictures USING (picture_id)
UNION ALL
SELECT picture_id, frame_ms, taxon, scientific_name FROM overlay_frame_labels;

CREATE OR REPLACE TEMP VIEW current_review_rows AS
FROM labels.review ANTI JOIN overlay_pictures USING (picture_id) UNION ALL BY NAME FROM overlay_review_rows;

CREATE OR REPLACE TEMP TABLE hidden AS FROM withheld_pictures WHERE NOT getvariable('show_people');

CREATE OR REPLACE TEMP VIEW current_boxes AS
WITH changed_boxes AS (
    SELECT b.* REPLACE (
        CASE WHEN l.blank THEN 'blank' ELSE l.taxon END AS label, coalesce(l.conflict, false) AS conflict,
        CASE WHEN crop_id IN (FROM rejected_crops) THEN 'rejected' ELSE status END AS status
    )
    FROM published_boxes b SEMI JOIN overlay_pictures USING (picture_id) LEFT JOIN overlay_crop_labels l USING (crop_id)
)
FROM published_boxes ANTI JOIN overlay_pictures USING (picture_id) UNION ALL FROM changed_boxes;

CREATE OR REPLACE TEMP TABLE answered_boxes AS
SELECT crop_id, a.queue FROM queue_answers a JOIN published_boxes b USING (picture_id, frame_ms)
WHERE iou(a, b) >= getvariable('same_box_iou');

-- Duplicates are excluded: each inherits the label of the crop in its `duplicate_of`.
CREATE OR REPLACE TEMP TABLE unlabeled_crops AS
FROM current_boxes ANTI JOIN hidden USING (picture_id)
WHERE status = 'kept' AND duplicate_of IS NULL AND label IS NULL AND NOT conflict;

-- One row per tile. Tiles with the same `item` are decided together, and items are ordered by their lowest `sort_key`.
CREATE OR REPLACE TEMP TABLE queue_tiles AS
WITH visit_certainty AS (
    SELECT visit_id, bool_or(is_recent) AS is_recent, max(support) / sum(crop_count) AS certainty FROM (
        SELECT visit_id, bool_or(is_recent) AS is_recent, coalesce(sum(probability), 0) AS support,
               count(*) AS crop_count
        FROM unlabeled_crops GROUP BY visit_id, predicted_species
    ) GROUP BY ALL
), unknown_crops AS (
    FROM unlabeled_crops WHERE is_unknown
    UNION ALL
    FROM current_boxes WHERE label = 'unknown' AND status = 'kept' AND duplicate_of IS NULL
        AND crop_id NOT IN (SELECT crop_id FROM answered_boxes WHERE queue = 'unknowns')
), undecided_pairs AS (
    SELECT p.* FROM duplicates.borderline p ANTI JOIN answered USING (crop_id, other_id)
    SEMI JOIN (FROM current_boxes ANTI JOIN hidden USING (picture_id) WHERE status = 'kept') a
        ON a.crop_id = p.crop_id
    SEMI JOIN (FROM current_boxes ANTI JOIN hidden USING (picture_id) WHERE status = 'kept') b
        ON b.crop_id = p.other_id
), unchecked_static_crops AS (
    FROM static_objects.crops
    QUALIFY NOT bool_or(crop_id IN (SELECT crop_id FROM answered_boxes WHERE queue = 'static')) OVER (PARTITION BY spot)
), all_tiles AS (
    SELECT CASE WHEN c.is_recent THEN 'recent' ELSE 'earlier' END AS queue, visit_id AS item, certainty AS sort_key,
           crop_id, picture_id, frame_ms
    FROM unlabeled_crops JOIN visit_certainty c USING (visit_id)
    UNION ALL BY NAME
    SELECT 'unknowns' AS queue, visit_id AS item, -coalesce(epoch(taken_at), 0) AS sort_key,
           crop_id, picture_id, frame_ms
    FROM unknown_crops
    UNION ALL BY NAME
    SELECT 'doubts' AS queue, visit_id || label AS item, -probability AS sort_key, crop_id, picture_id, frame_ms
    FROM current_boxes JOIN doubtful_labels USING (crop_id, label)
    WHERE status = 'kept' AND crop_id NOT IN (SELECT crop_id FROM answered_boxes WHERE queue = 'doubts')
    UNION ALL BY NAME
    SELECT 'pairs' AS queue, p.crop_id AS item, difference AS sort_key, b.crop_id, picture_id, frame_ms
    FROM (SELECT *, unnest([crop_id, other_id]) AS member_id FROM undecided_pairs) p
    JOIN published_boxes b ON b.crop_id = p.member_id
    UNION ALL BY NAME
    SELECT 'static' AS queue, spot AS item, -count(*) OVER (PARTITION BY spot) AS sort_key,
           crop_id, picture_id, frame_ms
    FROM unchecked_static_crops JOIN published_boxes USING (crop_id)
    WHERE crop_id NOT IN (SELECT crop_id FROM answered_boxes WHERE queue = 'kept')
    UNION ALL BY NAME
    SELECT 'empty' AS queue, picture_id, frame_ms, (row_index // getvariable('frames_per_item'))::VARCHAR AS item,
           row_index AS sort_key
    FROM (
        SELECT *, row_number() OVER (
            ORDER BY is_recent DESC, score DESC, taken_at DESC, picture_id, frame_ms
        ) - 1 AS row_index
        FROM frames_without_crops f ANTI JOIN hidden USING (picture_id)
        WHERE picture_id NOT IN (SELECT picture_id FROM queue_answers WHERE queue = 'kept')
          AND picture_id NOT IN (SELECT picture_id FROM current_review_rows)
          AND NOT EXISTS (
              FROM current_frame_labels l
              WHERE l.picture_id = f.picture_id AND coalesce(l.frame_ms, f.frame_ms) = f.frame_ms
          )
    )
    UNION ALL BY NAME
    SELECT CASE r.queue WHEN 'conflict' THEN 'conflicts' WHEN 'unpinned label' THEN 'unpinned'
                        WHEN 'near miss' THEN 'spelling' ELSE 'boxless' END AS queue,
           CASE WHEN r.queue = 'near miss' THEN detail
                WHEN r.queue = 'conflict' AND crop_id NOT NULL THEN visit_id || detail
                ELSE concat(r.picture_id, r.frame_ms, detail) END AS item,
           -coalesce(epoch(b.taken_at), 0) AS sort_key, crop_id, r.picture_id,
           coalesce(b.frame_ms, r.frame_ms) AS frame_ms, detail, names
    FROM current_review_rows r LEFT JOIN published_boxes b USING (crop_id)
    WHERE r.queue != 'label without a box'
       OR r.picture_id NOT IN (SELECT picture_id FROM queue_answers WHERE queue IN ('kept', 'boxless'))
)
FROM all_tiles ANTI JOIN hidden USING (picture_id)
UNION ALL BY NAME
-- Newest first. Within a clip, the frames with evidence come first.
SELECT 'people' AS queue, i.picture_id AS item, i.picture_id, i.frame_ms,
       -coalesce(epoch(i.taken_at), 0) + CASE WHEN f.picture_id IS NULL THEN 0.5 ELSE 0 END AS sort_key
FROM (FROM frame_info SEMI JOIN flagged_frames USING (picture_id)) i
LEFT JOIN flagged_frames f ON f.picture_id = i.picture_id AND f.frame_ms = i.frame_ms;
