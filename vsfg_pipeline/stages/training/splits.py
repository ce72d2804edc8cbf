"""Builds the `splits` asset: groups the crops that may show one individual, and assigns each group a stable split."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vsfg_pipeline.config.curation import SplitSettings
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.store import get_utc_timestamp
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.stages.curation.queries import run_script
from vsfg_pipeline.stages.curation.tables import SPLIT_SETTINGS_RECORD

_SQL_DIRECTORY = Path(__file__).with_name("sql")

TRAIN, VALIDATION = "train", "validation"

# Groups with a rare species are assigned first, because that species has the fewest candidates for validation.
_NEW_GROUPS_QUERY = """
SELECT group_id, species, g.crop_count FROM group_species g JOIN species_counts USING (species)
WHERE existing_split IS NULL ORDER BY min(group_count) OVER (PARTITION BY group_id), md5(group_id), species
"""
# One row per group that has a species and is no query group.
_CREATE_GROUP_SPLITS = """
CREATE TEMP TABLE group_splits AS
SELECT DISTINCT group_id, existing_split AS group_split FROM group_species WHERE existing_split IS NOT NULL
UNION ALL FROM new_splits
"""
_CHANGED_ASSIGNMENTS_QUERY = """
SELECT DISTINCT picture_id, group_split FROM group_members JOIN group_splits USING (group_id)
WHERE stored_split IS DISTINCT FROM group_split
"""
_CROP_SPLITS_QUERY = """
SELECT crop_id, group_id, held_out,
       CASE WHEN is_query THEN 'query' WHEN for_training THEN coalesce(group_split, 'none') ELSE 'none' END AS split
FROM group_members JOIN split_groups USING (group_id) LEFT JOIN group_splits USING (group_id)
"""
_UNVALIDATED_SPECIES_QUERY = """
SELECT species FROM group_species JOIN group_splits USING (group_id)
GROUP BY ALL HAVING bool_and(group_split = 'train') ORDER BY ALL
"""


class SpeciesCounts(NamedTuple):
    """The labelled crops and groups of one species, in total and already in validation."""

    species: str
    crop_count: int
    group_count: int
    validation_crop_count: int
    validation_group_count: int


def build_splits(context: BuildContext) -> None:
    snapshot, store, settings = context.upstream, context.lake.store, context.settings.splits
    run_script(snapshot, _SQL_DIRECTORY / "picture_links.sql", split_by=settings.by)
    components = _label_components(snapshot.query("FROM picture_links"))
    with store.transaction() as connection:
        if store.put_records(SPLIT_SETTINGS_RECORD, {"settings": settings.model_dump()}):
            connection.execute("DELETE FROM split_assignments")
        stored = store.fetch_all("SELECT split, group_concat(picture_id) FROM split_assignments GROUP BY split")
        run_script(
            snapshot,
            _SQL_DIRECTORY / "groups.sql",
            components=components,
            stored_assignments=build_text_table(stored, "stored_split", "picture_ids"),
            official_splits=build_text_table(_list_official_splits(context), "picture_id", "split"),
        )
        species_counts = [SpeciesCounts(**row) for row in snapshot.query("FROM species_counts").to_pylist()]
        new_splits = assign_splits(snapshot.connection.execute(_NEW_GROUPS_QUERY).fetchall(), species_counts, settings)
        snapshot.query(_CREATE_GROUP_SPLITS, new_splits=build_text_table(new_splits.items(), "group_id", "group_split"))
        made_at = get_utc_timestamp()
        changed = ((*row, made_at) for row in snapshot.connection.execute(_CHANGED_ASSIGNMENTS_QUERY).fetchall())
        store.execute_many("INSERT OR REPLACE INTO split_assignments VALUES (?, ?, ?)", changed)

    context.write_table("crops", splits := snapshot.query(_CROP_SPLITS_QUERY))
    sizes = {row["values"]: row["counts"] for row in splits["split"].value_counts().to_pylist()}
    context.counts = {"groups": len(splits["group_id"].unique())} | {split: sizes[split] for split in sorted(sizes)}
    rare_species = snapshot.query(_UNVALIDATED_SPECIES_QUERY)[0].to_pylist()
    if rare_species and settings.validation_share:
        context.counts["species too rare to validate"] = len(rare_species)
        words = context.settings.words
        group_word = words.stations if settings.by == "station" else words.visits
        context.notes.append(
            f"{len(rare_species)} {words.species_plural} have too few separate {group_word} to validate, and "
            f"are only trained on: {', '.join(rare_species[:20])}{' and more' if rare_species[20:] else ''}."
        )


def find_leaking_groups(snapshot: Snapshot) -> list[str]:
    """Return the ids of the groups that have crops in more than one split. A correct output has none."""
    query = (
        "SELECT group_id FROM splits.crops WHERE split != 'none'"
        " GROUP BY ALL HAVING count(DISTINCT split) > 1 ORDER BY ALL"
    )
    return list(snapshot.query(query)[0].to_pylist())


def assign_splits(
    group_species: Iterable[tuple[str, str, int]], species_counts: Iterable[SpeciesCounts], settings: SplitSettings
) -> dict[str, str]:
    """Assign each new group a split, greedily, so that each species approaches `settings.validation_share`.

    `group_species` has (group id, species, crop count) rows, with those of one group adjacent.
    """
    totals_by_species = {totals.species: totals for totals in species_counts}
    validation_crops = Counter({species: totals.validation_crop_count for species, totals in totals_by_species.items()})
    validation_groups = Counter(
        {species: totals.validation_group_count for species, totals in totals_by_species.items()}
    )
    min_groups = 2 if settings.by == "station" else settings.min_groups
    splits_by_group = {}
    for group, rows in groupby(group_species, key=lambda row: row[0]):
        group_rows = [(species, crop_count, totals_by_species[species]) for _, species, crop_count in rows]
        is_allowed = all(
            totals.group_count >= max(min_groups, validation_groups[species] + 2) for species, _, totals in group_rows
        )
        is_allowed &= (
            sum(
                2 * (validation_crops[species] + crop_count) - totals.crop_count
                for species, crop_count, totals in group_rows
            )
            <= 0
        )
        gain = 0.0
        for species, crop_count, totals in group_rows:
            shortfall = settings.validation_share - validation_crops[species] / totals.crop_count
            gain += (
                abs(shortfall) - abs(shortfall - crop_count / totals.crop_count)
                if validation_groups[species]
                else np.inf
            )
        splits_by_group[group] = VALIDATION if is_allowed and gain > 0 and settings.validation_share else TRAIN
        if splits_by_group[group] == VALIDATION:
            for species, crop_count, _ in group_rows:
                validation_crops[species] += crop_count
                validation_groups[species] += 1
    return splits_by_group


def _label_components(links: pa.Table) -> pa.Table:
    """Return each picture's connected component in the bipartite graph of pictures and link keys."""
    pictures = links["picture_id"].combine_chunks().dictionary_encode()
    link_keys = links["link_key"].combine_chunks().dictionary_encode()
    picture_count, node_count = len(pictures.dictionary), len(pictures.dictionary) + len(link_keys.dictionary)
    edges = pictures.indices.to_numpy(), picture_count + link_keys.indices.to_numpy()
    _, component_ids = connected_components(
        coo_array((np.ones(len(links), bool), edges), (node_count, node_count)), directed=False
    )
    return pa.table({"picture_id": pictures.dictionary, "component": component_ids[:picture_count]})


def _list_official_splits(context: BuildContext) -> list[tuple[str, str]]:
    """Return (picture_id, split) from the latest imported split decision of each picture."""
    decisions = (record.decision for record in context.lake.decisions.list_active("split"))
    return list({decision.picture_id: decision.value["split"] for decision in decisions}.items())
