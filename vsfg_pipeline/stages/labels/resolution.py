"""Builds the `labels` asset. Python parses each distinct directory, keyword list and name once; SQL does the rest."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import DUPLICATE_LINKS, MAX_EXPANSION_ROUNDS, IncrementalScope
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import TEXT, build_text_table
from vsfg_pipeline.stages.labels.keywords import parse_keyword_labels
from vsfg_pipeline.taxonomy.lake_names import parse_directory_labels
from vsfg_pipeline.taxonomy.names import LABELS_INPUT, MISSPELLING_KIND, PLACEHOLDER_KIND, NameResolver, RawTaxonName
from vsfg_pipeline.taxonomy.spelling import clean_name

KEYWORD_LABELS_SCHEMA = pa.schema({"keywords": pa.list_(TEXT), "value": TEXT})
DISTINCT_KEYWORDS_QUERY = "SELECT DISTINCT keywords FROM batch_ledger.files WHERE len(keywords) > 0"

_SCRIPTS = {file.stem: file.read_text(encoding="utf-8") for file in Path(__file__).with_name("sql").glob("*.sql")}
_NAME_COLUMNS = ("raw_name", "raw_scientific_name", "taxon_key", "kind", "review_detail", "suggested_name")
_TAXON_COLUMNS = ("taxon", "species", "subspecies", "genus", "family", "scientific_name")

# One row per file whose directory names its species.
_CREATE_DIRECTORY_LABELLED_FILES = """
CREATE TEMP TABLE directory_labelled_files AS
SELECT batch, b.folder AS batch_directory, regexp_replace(f.file, '/?[^/]*$', '') AS directory, f.picture_id, f.status
FROM batch_ledger.files f JOIN batch_ledger.batches b USING (batch) WHERE coalesce(f.folder_labels, b.folder_labels)
"""
# One row per species name that a decision or a directory uses.
_NAME_USES_QUERY = """
SELECT value ->> 'species' AS name, count(*) AS use_count FROM (
    SELECT value FROM label_decisions
    UNION ALL SELECT value FROM directory_labels JOIN directory_labelled_files USING (batch, directory)
) WHERE name IS NOT NULL GROUP BY ALL
"""
# One row per labelled picture, with a hash of its statements, their resolved names and the members of its bursts.
_FINGERPRINTS_QUERY = """
WITH name_hashes AS (
    SELECT raw_name, raw_scientific_name,
           hash(hash(*COLUMNS(*)), sum(hash(*COLUMNS(*))) OVER (PARTITION BY taxon_key)) AS name_hash
    FROM resolved_names
), burst_hashes AS (
    SELECT burst, sum(hash(picture_id, source, author)) AS burst_hash FROM statements WHERE burst NOT NULL GROUP BY ALL
), hash_inputs AS (
    SELECT s.* REPLACE (greatest(id, 0) AS id), name_hash, burst_hash
    FROM statements s LEFT JOIN burst_hashes USING (burst)
    LEFT JOIN name_hashes ON raw_name = coalesce(species, '') AND raw_scientific_name = coalesce(scientific_name, '')
)
SELECT picture_id, hash(sum(hash(hash_inputs))) AS fingerprint FROM hash_inputs GROUP BY ALL
"""
_CHANGED_PICTURES_QUERY = """
SELECT picture_id FROM fingerprints f FULL JOIN previous_fingerprints p USING (picture_id)
WHERE f.fingerprint IS DISTINCT FROM p.fingerprint
"""
_DUPLICATE_PICTURES_QUERY = f"""
WITH cluster_members (picture_id, cluster) AS ({DUPLICATE_LINKS})
SELECT DISTINCT picture_id FROM cluster_members
WHERE cluster IN (SELECT cluster FROM cluster_members SEMI JOIN frontier USING (picture_id))
"""
_OUTDATED_CROPS_QUERY = """
SELECT crop_id FROM batch_ledger.crops
UNION ALL SELECT crop_id FROM last ANTI JOIN batch_ledger.all_crops USING (crop_id)
"""


def build_labels(context: BuildContext) -> None:
    """Resolve the labels of the changed pictures and of those linked to them, and keep the other rows."""
    lake, snapshot = context.lake, context.upstream
    register_statements(lake, snapshot, read_directory_labels(snapshot), lake.decisions.read_labels(), Counter())
    fingerprints = snapshot.query(_FINGERPRINTS_QUERY)
    scope = IncrementalScope(context, handled_inputs=[LABELS_INPUT])
    scope.add_pictures(_CHANGED_PICTURES_QUERY, fingerprints=fingerprints, previous_fingerprints=scope.memo)
    _add_linked_pictures(context, scope)
    scope.restrict_tables("batch_ledger.crops", "visits.files")
    if not scope.full_rebuild:
        snapshot.query("CREATE OR REPLACE TEMP TABLE statements AS FROM statements SEMI JOIN scope USING (picture_id)")
    resolve_labels(snapshot)
    tables = {
        "crops": scope.merge_rows("crops", "crop_labels", "crop_id", _OUTDATED_CROPS_QUERY),
        "frames": scope.merge_rows("frames", "frame_labels"),
        "counts": scope.merge_rows("counts", "frame_counts"),
        "review": scope.merge_rows("review", "review_items"),
    }
    _record_summary(context, tables["crops"], tables["review"])
    scope.write_tables(tables, memo=fingerprints)


def iter_linked_pictures(lake: Lake, snapshot: Snapshot, picture_ids: Iterable[str]) -> Iterator[set[str]]:
    """Yield the other pictures that must be resolved together with `picture_ids`, breadth first, one set per depth.

    A label applies to a crop's duplicates, and depends on the other frames of an imported burst.
    """
    frontier = set(picture_ids)
    visited = set(frontier)
    while frontier:
        duplicates = snapshot.query(_DUPLICATE_PICTURES_QUERY, frontier=build_text_table(zip(frontier), "picture_id"))
        if frontier := lake.decisions.find_burst_members(frontier).union(duplicates[0].to_pylist()) - visited:
            visited |= frontier
            yield frontier


def read_directory_labels(snapshot: Snapshot) -> pa.Table:
    """Create `directory_labelled_files`, and return (batch, directory, value) for each directory that is a label."""
    snapshot.query(_CREATE_DIRECTORY_LABELLED_FILES)
    directories_by_batch = defaultdict(list)
    for row in snapshot.query(
        "SELECT DISTINCT batch, batch_directory, directory FROM directory_labelled_files"
    ).to_pylist():
        directories_by_batch[row["batch"], Path(row["batch_directory"]).name].append(row["directory"])
    rows = (
        (batch, directory, json.dumps(label))
        for (batch, batch_directory_name), directories in directories_by_batch.items()
        for directory, label in parse_directory_labels(batch_directory_name, directories).items()
    )
    return build_text_table(rows, "batch", "directory", "value")


def register_statements(
    lake: Lake,
    snapshot: Snapshot,
    directory_labels: pa.Table,
    label_decisions: pa.Table,
    other_name_uses: Counter[RawTaxonName],
) -> None:
    """Create the tables `statements` and `resolved_names` from directories, keywords and `label_decisions`.

    If `snapshot` is restricted to part of the lake, `other_name_uses` counts the names that the rest of it uses.
    """
    snapshot.query(
        "SET VARIABLE is_southern = ?",
        [lake.settings.labels.hemisphere == "south"],
        label_decisions=label_decisions,
        directory_labels=directory_labels,
    )
    snapshot.query(_SCRIPTS["statements"], keyword_labels=_read_keyword_labels(lake, snapshot, other_name_uses))
    snapshot.connection.register("resolved_names", _resolve_names(lake, snapshot, other_name_uses))


def resolve_labels(snapshot: Snapshot) -> None:
    """Create `crop_labels`, `frame_labels`, `frame_counts` and `review_items`. Call `register_statements` first."""
    snapshot.query(_SCRIPTS["crop_matching"])
    snapshot.query(_SCRIPTS["resolution"])


def _add_linked_pictures(context: BuildContext, scope: IncrementalScope) -> None:
    if scope.full_rebuild:
        return
    changed_ids = context.upstream.query("FROM scope")[0].to_pylist()
    for depth, linked_ids in enumerate(iter_linked_pictures(context.lake, context.upstream, changed_ids), 1):
        scope.add_pictures("FROM linked_pictures", linked_pictures=build_text_table(zip(linked_ids), "picture_id"))
        if scope.full_rebuild or depth >= MAX_EXPANSION_ROUNDS:
            scope.full_rebuild = True
            return


def _read_keyword_labels(lake: Lake, snapshot: Snapshot, other_name_uses: Counter[RawTaxonName]) -> pa.Table:
    """Return one row per distinct keyword list and label that it implies."""
    rows = []
    if keyword_lists := snapshot.query(DISTINCT_KEYWORDS_QUERY)[0].to_pylist():
        name_uses = Counter(
            {RawTaxonName(row["name"]): row["use_count"] for row in snapshot.query(_NAME_USES_QUERY).to_pylist()}
        )
        resolver = NameResolver(lake, other_name_uses + name_uses)
        rows = [
            {"keywords": keywords, "value": json.dumps(label)}
            for keywords in keyword_lists
            for label in parse_keyword_labels(keywords, lake.settings.labels.keyword_roots, resolver)
        ]
    return pa.Table.from_pylist(rows, KEYWORD_LABELS_SCHEMA)


def _resolve_names(lake: Lake, snapshot: Snapshot, other_name_uses: Counter[RawTaxonName]) -> pa.Table:
    """Return one row per distinct name in `statements`, with its taxon. A misspelled name gets a suggestion instead."""
    name_counts = snapshot.connection.execute(
        "SELECT coalesce(species, ''), coalesce(scientific_name, ''), count(*) FROM statements "
        "WHERE coalesce(species, scientific_name) IS NOT NULL GROUP BY ALL"
    ).fetchall()
    name_uses = Counter({RawTaxonName(name, scientific_name): count for name, scientific_name, count in name_counts})
    resolver = NameResolver(lake, name_uses + other_name_uses)
    rows = []
    for raw_name in name_uses:
        taxon = resolver.resolve(raw_name)
        row = {column: getattr(taxon, column) for column in _TAXON_COLUMNS} | {"kind": taxon.kind}
        row |= {"raw_name": raw_name.name, "raw_scientific_name": raw_name.scientific_name}
        row["taxon_key"] = f"{taxon.kind}:{taxon.taxon or ''}"
        if taxon.kind == MISSPELLING_KIND:
            spelling = clean_name(raw_name.name or raw_name.scientific_name)
            row |= {
                "taxon": None,
                "taxon_key": f"{taxon.kind}:{spelling}",
                "review_detail": f"'{spelling}' looks like a slip for '{taxon.taxon}'",  # Stored in `labels.review`.
                "suggested_name": taxon.taxon,
            }
        if taxon.kind != PLACEHOLDER_KIND:
            rows.append(row)
    return pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(_NAME_COLUMNS + _TAXON_COLUMNS, TEXT)))


def _record_summary(context: BuildContext, crop_labels: pa.Table, review_items: pa.Table) -> None:
    """Set `context.counts` and `context.notes` from the complete tables."""

    def fetch_rows(query: str) -> list[tuple[str, int]]:
        return context.upstream.connection.execute(query).fetchall()

    totals = context.upstream.query(
        'SELECT count(species) AS "crops with a species", count(DISTINCT species) AS species FROM all_crop_labels',
        all_crop_labels=crop_labels,
        all_review_items=review_items,
    )
    source_counts = fetch_rows("SELECT source, count(*) FROM all_crop_labels GROUP BY ALL ORDER BY ALL")
    queue_counts = fetch_rows("SELECT queue, count(*) FROM all_review_items GROUP BY ALL ORDER BY ALL")
    context.counts = totals.to_pylist()[0] | {f"from {source}": count for source, count in source_counts}
    context.counts |= {f"to review: {queue}": count for queue, count in queue_counts}
    for detail, count in fetch_rows(
        "SELECT detail, count(*) FROM all_review_items WHERE queue = 'near miss' GROUP BY ALL ORDER BY ALL"
    ):
        context.notes.append(
            f"{detail}, so {count} picture(s) have no {context.settings.words.species}. Correct the name, or define "
            "it with `vsfg labels name NAME [--means NAME]`."
        )
    if conflict_count := dict(queue_counts).get("conflict"):
        context.notes.append(
            f"{conflict_count} label(s) conflict and are excluded from training. List them with "
            '`vsfg sql "FROM review"`, and resolve them with `vsfg labels set`.'
        )
