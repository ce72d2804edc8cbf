-- Lists what links pictures into split groups. Python provides the variable `split_by`.

-- One row per kept crop. `species` is null unless the crop may be trained on.
CREATE TEMP TABLE kept_crops AS
SELECT crop_id, picture_id, duplicate_of, for_training, held_out, individual,
       CASE WHEN conflict IS NOT TRUE AND for_training THEN species END AS species
FROM marked_crops LEFT JOIN labels.crops USING (crop_id)
WHERE status = 'kept';

-- One row per picture and `link_key`: a hash of the picture itself, or of a duplicate's picture, an individual, a
-- visit or a station. Pictures that share a key are in one group.
CREATE TEMP VIEW picture_links AS
SELECT picture_id, hash('picture', picture_id) AS link_key FROM kept_crops
UNION ALL
SELECT k.picture_id, hash('picture', o.picture_id)
FROM kept_crops k JOIN batch_ledger.crops o ON o.crop_id = k.duplicate_of
UNION ALL
SELECT picture_id, hash('individual', lower(individual))
FROM (SELECT picture_id, individual FROM kept_crops UNION SELECT picture_id, individual FROM labels.frames)
WHERE individual IS NOT NULL
UNION ALL
SELECT picture_id, hash('visit', visit_id) FROM visits.files WHERE visit_id IS NOT NULL
UNION ALL
SELECT picture_id, hash('station', station) FROM visits.files
WHERE station IS NOT NULL AND visit_id IS NOT NULL AND getvariable('split_by') = 'station';
