-- Normalizes the labels of every source. Python provides `label_decisions`, `directory_labels` and `keyword_labels`.

-- One row per picture that is a clip.
CREATE TEMP TABLE clips AS SELECT DISTINCT picture_id FROM batch_ledger.files WHERE kind = 'clip';

-- One row per label statement: a decision, or a label that a directory name or an XMP keyword implies (`id` < 0).
--   author       the observer or the imported file
--   frame_key    the frame of a clip in milliseconds, or -1 for a photo or a whole clip
--   source_rank  1 for a directory or keyword, 2 for an import, 3 for review
--   precedence   orders by `source_rank`, then by time. It is equal for all statements of one file on one picture.
CREATE TEMP TABLE statements AS
WITH implied_labels AS (
    -- The missing files of a picture count only if none of its files is present.
    SELECT picture_id, value, source FROM (
        SELECT f.picture_id, f.status, l.value, 'folder' AS source
        FROM directory_labelled_files f LEFT JOIN directory_labels l USING (batch, directory)
        UNION ALL
        SELECT f.picture_id, f.status, l.value, 'xmp'
        FROM batch_ledger.files f LEFT JOIN keyword_labels l USING (keywords)
        WHERE f.picture_id IN (SELECT picture_id FROM batch_ledger.files WHERE len(keywords) > 0)
    )
    QUALIFY value IS NOT NULL
        AND (status = 'missing') = bool_and(status = 'missing') OVER (PARTITION BY picture_id, source)
), all_labels AS (
    SELECT * FROM label_decisions WHERE picture_id IN (SELECT picture_id FROM batch_ledger.files)
    UNION ALL BY NAME
    SELECT -row_number() OVER () AS id, * FROM (SELECT DISTINCT * FROM implied_labels)
)
SELECT id, picture_id, source, author, x, y, w, h,
       CASE WHEN picture_id IN (FROM clips) THEN coalesce(frame_ms, -1) ELSE -1 END AS frame_key,
       CASE WHEN id < 0 THEN 1 WHEN source = 'review' THEN 3 ELSE 2 END AS source_rank,
       CASE source_rank
           WHEN 1 THEN 0
           WHEN 2 THEN max(id) OVER (PARTITION BY picture_id, source, author)
           ELSE id + (1::BIGINT << 40)
       END AS precedence,
       unnest(from_json(value, '{
           "species": "VARCHAR", "scientific_name": "VARCHAR", "subspecies": "VARCHAR", "sex": "VARCHAR",
           "age": "VARCHAR", "season": "VARCHAR", "pose": "VARCHAR", "occlusion": "VARCHAR", "individual": "VARCHAR",
           "count": "BIGINT", "burst": "VARCHAR", "overrules": "BOOLEAN", "parts": "JSON", "extra": "JSON"
       }'))
FROM all_labels;
