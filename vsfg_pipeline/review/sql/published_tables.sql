-- Temporary tables derived from the published outputs, created once per ReviewSession.
-- ReviewSession registers `recent_batches`.

CREATE TEMP TABLE frame_info AS
SELECT picture_id, frame_ms, batch, file, coalesce(v.visit_id, picture_id) AS visit_id, w.station, v.taken_at,
       batch IN (FROM recent_batches) AS is_recent
FROM batch_ledger.frames f LEFT JOIN visits.files v USING (batch, file, picture_id)
LEFT JOIN visits.visits w USING (visit_id);

CREATE TEMP TABLE published_boxes AS
SELECT crop_id, c.picture_id, c.frame_ms, c.batch, x, y, w, h, c.status, c.score, c.duplicate_of,
       f.visit_id, f.taken_at, f.is_recent,
       i.species AS predicted_species, i.probability, coalesce(i.unknown, false) AS is_unknown,
       CASE WHEN l.blank THEN 'blank' ELSE l.taxon END AS label, coalesce(l.conflict, false) AS conflict
FROM marked_crops c
JOIN frame_info f USING (picture_id, frame_ms, batch)
LEFT JOIN labels.crops l USING (crop_id)
LEFT JOIN (FROM identifications.candidates WHERE rank = 1) i USING (crop_id, batch)
WHERE c.category = 'animal' OR c.status = 'kept';

-- Labels that a confident prediction contradicts. A prediction excludes the crop's own group, so a species with fewer
-- than three groups has too little support to be predicted, and its labels are not flagged.
CREATE TEMP TABLE doubtful_labels AS
SELECT crop_id, label FROM published_boxes
WHERE status = 'kept' AND duplicate_of IS NULL AND predicted_species != label AND NOT is_unknown
  AND probability >= getvariable('doubt_above')
  AND label IN (SELECT species FROM species_gallery.members GROUP BY ALL HAVING count(DISTINCT group_id) >= 3);

-- The frames of pictures without a kept crop, each with the highest score among its weak boxes.
CREATE TEMP TABLE frames_without_crops AS
SELECT f.picture_id, f.frame_ms, f.is_recent, f.taken_at, coalesce(b.score, 0) AS score
FROM frame_info f LEFT JOIN (
    SELECT picture_id, frame_ms, max(score) AS score FROM published_boxes WHERE status = 'weak' GROUP BY ALL
) b USING (picture_id, frame_ms)
WHERE picture_id NOT IN (SELECT picture_id FROM published_boxes WHERE status = 'kept');

CREATE TEMP TABLE published_frame_labels AS SELECT picture_id, frame_ms, taxon, scientific_name FROM labels.frames;
