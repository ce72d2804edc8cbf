-- Summarizes the split groups. Python provides `components`, `stored_assignments` and `official_splits`.

-- One row per kept crop, with its group and the split that is stored for its picture.
CREATE TEMP TABLE group_members AS
WITH stored_splits AS (
    SELECT unnest(string_split(picture_ids, ',')) AS picture_id, stored_split FROM stored_assignments
)
SELECT k.* REPLACE (held_out OR o.split IS NOT DISTINCT FROM 'test' AS held_out), stored_split,
       min(picture_id) OVER (PARTITION BY component) AS group_id
FROM kept_crops k
JOIN components USING (picture_id)
LEFT JOIN stored_splits USING (picture_id)
LEFT JOIN official_splits o USING (picture_id);

-- One row per group. `existing_split` is null for a new group. If a new batch has linked pictures of both splits, it
-- is `train`, because a model may have been trained on those crops.
CREATE TEMP TABLE split_groups AS
SELECT group_id, bool_or(held_out) AS is_query,
       CASE WHEN bool_or(stored_split = 'train') THEN 'train' ELSE max(stored_split) END AS existing_split
FROM group_members GROUP BY ALL;

-- One row per group and species, except for query groups. A duplicate cluster counts as one crop.
CREATE TEMP TABLE group_species AS
SELECT group_id, existing_split, species, count(DISTINCT coalesce(duplicate_of, crop_id)) AS crop_count
FROM group_members JOIN split_groups USING (group_id) WHERE species IS NOT NULL AND NOT is_query GROUP BY ALL;

-- One row per species, with the fields of `SpeciesCounts`.
CREATE TEMP TABLE species_counts AS
SELECT species, sum(crop_count)::BIGINT AS crop_count, count(*) AS group_count,
       coalesce(sum(crop_count) FILTER (existing_split = 'validation'), 0)::BIGINT AS validation_crop_count,
       count(*) FILTER (existing_split = 'validation') AS validation_group_count
FROM group_species GROUP BY ALL;
