"""Counts the files of some batches by what was found in them."""

from collections.abc import Collection
from typing import NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.curation.assets import batch_ledger, duplicates, static_objects, visits
from vsfg_pipeline.stages.labels.assets import labels
from vsfg_pipeline.stages.labels.privacy import create_privacy_view

_ASSET_NAMES = [spec.name for spec in (batch_ledger, visits, duplicates, static_objects, labels)]
_COUNTS_QUERY = """
WITH animal_pictures AS (
    SELECT picture_id FROM marked_crops LEFT JOIN labels.crops l USING (crop_id)
    WHERE status = 'kept' AND l.blank IS NOT TRUE AND l.taxon IS DISTINCT FROM 'vehicle'
    UNION SELECT picture_id FROM labels.frames WHERE taxon NOT IN ('person', 'vehicle')
), files AS (
    SELECT taken_at, CASE WHEN status = 'failed' THEN 'unreadable'
                          WHEN picture_id IN (FROM pictures_with_people) THEN 'person'
                          WHEN picture_id IN (FROM animal_pictures) THEN 'animal'
                          ELSE 'empty' END AS content
    FROM media WHERE status != 'missing' AND list_contains(?, batch)
)
SELECT count(*) FILTER (content = 'animal'), count(*) FILTER (content = 'empty'), count(*) FILTER (content = 'person'),
       count(*) FILTER (content = 'unreadable'), count(*) FILTER (content != 'unreadable' AND taken_at IS NULL)
FROM files
"""


class FileCounts(NamedTuple):
    """Each file is in exactly one of the first four counts. A file with a person and an animal counts as `person`."""

    animal: int
    empty: int
    person: int
    unreadable: int
    undated: int
    """The readable files that have no capture time."""


def count_files(lake: Lake, batch_names: Collection[str]) -> FileCounts:
    """Count the files that the directories of `batch_names` held at the last run."""
    snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(_ASSET_NAMES, intact_only=True)
    create_privacy_view(lake, snapshot)
    return FileCounts(*snapshot.connection.execute(_COUNTS_QUERY, [list(batch_names)]).fetchall()[0])
