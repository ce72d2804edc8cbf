-- The views that users query. Write each source in full after an upper-case keyword, which `Snapshot` parses
-- to omit the views whose sources it lacks. `stages.labels.privacy` adds pictures_with_people.

-- `a` and `b` are rows or structs with the fields x, y, w and h.
CREATE MACRO intersection_area(a, b) AS
    greatest(least(a.x + a.w, b.x + b.w) - greatest(a.x, b.x), 0)
    * greatest(least(a.y + a.h, b.y + b.h) - greatest(a.y, b.y), 0);

CREATE MACRO iou(a, b) AS intersection_area(a, b) / (a.w * a.h + b.w * b.h - intersection_area(a, b));

CREATE VIEW media AS
SELECT f.path, f.batch, f.status, f.problem, v.taken_at, v.station, v.* EXCLUDE (batch, file, picture_id, taken_at, station),
       f.* EXCLUDE (path, batch, status, problem)
FROM batch_ledger.files f
LEFT JOIN visits.files v USING (batch, file, picture_id);

CREATE VIEW marked_crops AS
SELECT c.* REPLACE (
           CASE WHEN s.crop_id IS NOT NULL THEN 'static' ELSE c.status END AS status,
           c.trainable AND s.crop_id IS NULL AND d.duplicate_of IS NULL AS trainable,
           CASE WHEN s.crop_id IS NOT NULL THEN 'static'
                WHEN c.trainable AND d.duplicate_of IS NOT NULL THEN 'duplicate'
                ELSE c.untrainable_reason END AS untrainable_reason
       ),
       d.duplicate_of
FROM batch_ledger.crops c
LEFT JOIN duplicates.duplicates d USING (crop_id)
LEFT JOIN static_objects.crops s USING (crop_id);

CREATE VIEW crops AS
SELECT c.* REPLACE (
           c.trainable AND l.conflict IS NOT TRUE AS trainable,
           CASE WHEN c.trainable AND l.conflict THEN 'conflicting labels' ELSE c.untrainable_reason END AS untrainable_reason
       )
FROM marked_crops c
LEFT JOIN labels.crops l USING (crop_id);

CREATE VIEW frames AS
SELECT f.*, coalesce(k.kept, 0) AS kept, coalesce(k.kept, 0) = 0 AS empty
FROM batch_ledger.frames f
LEFT JOIN (
    SELECT picture_id, frame_ms, count(*) AS kept FROM marked_crops WHERE status = 'kept' GROUP BY ALL
) k USING (picture_id, frame_ms);

CREATE VIEW labels AS
SELECT * FROM labels.crops;

CREATE VIEW review AS
SELECT * FROM labels.review;

CREATE VIEW splits AS
SELECT * FROM splits.crops;

-- A duplicate has the candidates of its cluster's representative crop.
CREATE VIEW candidates AS
SELECT c.crop_id, i.* EXCLUDE (batch, crop_id)
FROM marked_crops c
JOIN batch_ledger.crops k ON k.crop_id = coalesce(c.duplicate_of, c.crop_id)
JOIN identifications.candidates i ON i.crop_id = k.crop_id AND i.batch = k.batch
WHERE c.status = 'kept';

CREATE VIEW identifications AS
SELECT * EXCLUDE (rank) FROM candidates WHERE rank = 1;

CREATE VIEW deployments AS
SELECT * FROM visits.deployments;

CREATE VIEW observations AS
SELECT * FROM observations.events;

CREATE VIEW rates AS
SELECT * FROM observations.rates;
