"""Selects the crops that train and evaluate a model."""

import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.labels.privacy import create_privacy_view

USES = ("train", "validation", "query", "gallery")

# The crops per species and use are capped, and sampled round-robin over groups so that one long visit cannot
# dominate. Labels come only from the `labels` asset, which contains no predictions.
_EXAMPLES_SQL = """
WITH stations AS (
    SELECT picture_id, min(station) AS station FROM visits.files GROUP BY ALL
), kept AS NOT MATERIALIZED (
    SELECT c.crop_id, c.picture_id, c.frame_ms, s.group_id, c.x, c.y, c.w, c.h,
           regexp_replace(c.batch || '/' || c.file, '/[^/]*$', '') AS folder,
           CASE WHEN s.split = 'query' OR c.held_out THEN 'query'
                WHEN s.split = 'validation' THEN 'validation'
                WHEN s.split = 'train' AND c.trainable THEN 'train'
                -- An unlabelled group has no split. Groups held out here are later assigned to validation first.
                WHEN c.for_training AND c.trainable AND l.species IS NULL
                THEN if(('0x' || left(md5(s.group_id), 8))::UINTEGER < $validation_share * 2 ^ 32,
                       'validation', 'train')
                WHEN c.trainable THEN 'gallery' END AS use,
           l.species, l.subspecies, l.sex, l.age, l.season, l.pose, l.occlusion, l.individual, l.parts
    FROM crops c LEFT JOIN labels.crops l USING (crop_id) JOIN splits.crops s USING (crop_id)
    WHERE c.status = 'kept' AND l.conflict IS NOT TRUE AND l.blank IS NOT TRUE
      AND use IS NOT NULL AND (use = 'query' OR c.duplicate_of IS NULL)
), labelled AS (
    FROM kept WHERE species IS NOT NULL
), unlabelled AS (
    -- Crops with an individual rank first, so that the limit keeps them together for pairing.
    SELECT * EXCLUDE (group_rank) FROM (
        SELECT *, if(individual IS NULL, row_number() OVER (PARTITION BY group_id ORDER BY crop_id), 0) AS group_rank
        FROM kept
        WHERE species IS NULL AND use != 'query' AND ($unlabelled OR $individuals AND individual IS NOT NULL)
    )
    QUALIFY row_number() OVER (PARTITION BY use = 'gallery' ORDER BY group_rank, group_id, crop_id) <= $max_unlabelled
), ranked AS (
    SELECT *, row_number() OVER (PARTITION BY use, species, group_id ORDER BY crop_id) AS group_rank FROM labelled
), bounded AS (
    SELECT * EXCLUDE (group_rank) FROM ranked
    QUALIFY use = 'query'
        OR row_number() OVER (PARTITION BY use, species ORDER BY group_rank, crop_id) <= $max_per_species
), frame_queries AS (
    -- A query photo with only a frame label uses its highest-scoring crop. Without a crop it counts as a miss.
    SELECT DISTINCT ON (q.picture_id, l.species)
           c.crop_id, q.picture_id, coalesce(c.frame_ms, l.frame_ms, 0) AS frame_ms, l.species, 'query' AS use,
           coalesce(s.group_id, q.picture_id) AS group_id
    FROM batch_ledger.files q
    JOIN batch_ledger.batches b USING (batch)
    JOIN labels.frames l USING (picture_id)
    LEFT JOIN crops c ON c.picture_id = q.picture_id AND c.status = 'kept'
    LEFT JOIN splits.crops s USING (crop_id)
    WHERE coalesce(q.role, b.role) = 'query' AND l.species IS NOT NULL
      AND NOT EXISTS (SELECT 1 FROM labelled WHERE picture_id = q.picture_id AND species = l.species)
    ORDER BY q.picture_id, l.species, c.score DESC NULLS LAST, c.crop_id
)
SELECT e.* EXCLUDE (frame_ms), p.station, f.infrared, e.picture_id IN (FROM pictures_with_people) AS has_person
FROM (FROM bounded UNION ALL BY NAME FROM unlabelled UNION ALL BY NAME FROM frame_queries) e
LEFT JOIN stations p USING (picture_id)
LEFT JOIN (
    SELECT picture_id, frame_ms, bool_or(infrared) AS infrared FROM batch_ledger.frames GROUP BY ALL
) f USING (picture_id, frame_ms)
ORDER BY picture_id, crop_id, species
"""


def select_examples(snapshot: Snapshot, settings: Settings) -> pa.Table:
    """Return the rows of the `training_set.examples` table."""
    training = settings.training
    parameters = {
        "max_per_species": training.max_crops_per_species,
        "max_unlabelled": training.max_unlabelled_crops,
        "unlabelled": training.is_self_supervised,
        "individuals": training.is_instance_retrieval,
        "validation_share": settings.splits.validation_share,
    }
    return snapshot.connection.sql(_EXAMPLES_SQL, params=parameters).to_arrow_table()


def build_training_set(context: BuildContext) -> None:
    """Write the examples, or skip the build if there are fewer than `training.min_crops` training crops."""
    create_privacy_view(context.lake, context.upstream)
    settings, words = context.settings.training, context.settings.words
    examples = select_examples(context.upstream, context.settings)
    species_by_use = {use: examples.filter(pc.field("use") == use)["species"] for use in USES}
    species_count = pc.count_distinct(species_by_use["train"]).as_py()
    context.counts = {"species": species_count} | {use: len(crops) for use, crops in species_by_use.items()}
    requirement = f"it takes {settings.min_crops} training crops (training.min_crops)"
    if settings.is_self_supervised:
        context.skipped = (
            f"Too few crops to train: {requirement}." if len(species_by_use["train"]) < settings.min_crops else None
        )
    elif len(species_by_use["train"].drop_null()) < settings.min_crops or species_count < 2:
        context.skipped = f"Too few labels to train: {requirement} of at least two {words.species_plural}."
    if not context.skipped:
        context.write_table("examples", examples)
        context.facts = {"encoder": registry.get_pretrained_card(context.lake).base}
