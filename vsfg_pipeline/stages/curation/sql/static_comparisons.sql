-- Selects the crop pairs to compare within each spot: a set of boxes at one position in one camera view. Python
-- provides `pending_crops`, `crop_spots`, `previous_comparisons` and the variable `min_hours`.

-- One row per crop of a spot whose crops span at least `min_hours`. `spot` is the spot's first row. `farthest_row` is
-- its first or last row, whichever is more distant in time.
CREATE TEMP TABLE spot_members AS
SELECT row, spot, crop_id, taken_at, to_minutes((greatest(getvariable('min_hours'), 23.5) * 60)::INT) AS min_interval,
       arg_min(crop_id, row) OVER same_spot AS spot_id,
       CASE WHEN max(taken_at) OVER same_spot - taken_at > taken_at - min(taken_at) OVER same_spot
            THEN max(row) OVER same_spot ELSE spot END AS farthest_row,
       row_number() OVER (same_spot ORDER BY crop_id) AS sample_rank
FROM pending_crops JOIN crop_spots USING (row)
WHERE spot >= 0
WINDOW same_spot AS (PARTITION BY spot)
QUALIFY epoch(max(taken_at) OVER same_spot - min(taken_at) OVER same_spot) >= getvariable('min_hours') * 3600;

-- One row per pair. Each crop is paired with one from a day earlier and one from a day later, when the lighting is
-- most similar. `farthest_row` replaces either if it does not exist. `likeness` is null unless measured before.
CREATE TEMP TABLE planned_comparisons AS
WITH spot_times AS (
    SELECT spot, taken_at, min(row) AS row FROM spot_members GROUP BY ALL
), pairs AS (
    SELECT m.row, m.crop_id, m.spot_id, m.sample_rank,
           unnest(list_distinct([coalesce(earlier.row, m.farthest_row), coalesce(later.row, m.farthest_row)]))
               AS other_row
    FROM spot_members m
    ASOF LEFT JOIN spot_times earlier ON earlier.spot = m.spot AND m.taken_at - m.min_interval >= earlier.taken_at
    ASOF LEFT JOIN spot_times later ON later.spot = m.spot AND m.taken_at + m.min_interval <= later.taken_at
)
SELECT p.*, o.crop_id AS other_id, c.likeness
FROM pairs p
JOIN spot_members o ON o.row = p.other_row
LEFT JOIN previous_comparisons c ON c.crop_id = p.crop_id AND c.other_id = o.crop_id;
