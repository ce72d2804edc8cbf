"""Builds the `batch_ledger` asset: all batches' tables in one set, so that later assets read one version."""

from collections.abc import Collection, Mapping
from dataclasses import asdict

import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import IncrementalScope
from vsfg_pipeline.lake.pinned_options import BatchOptions, read_pin_versions, read_pinned_options
from vsfg_pipeline.lake.tables import FLAG, TEXT, build_text_table
from vsfg_pipeline.stages.curation.assets import (
    BATCH_DIRECTORIES_INPUT,
    BATCH_LIST_INPUT,
    CARD_OPTIONS_INPUT,
    LEDGER_BATCHES_TABLE,
    find_moved_batches,
)
from vsfg_pipeline.stages.curation.card_options import list_zones, read_batch_options
from vsfg_pipeline.utils.hashing import compute_digest

_BATCH_TABLES = ("raw_media.files", "detections.frames", "detections.failures", "crops.crops", "crops.failures")
_OPTIONS_SCHEMA = pa.schema(
    dict.fromkeys(("batch", "card", "station", "pattern", "role"), TEXT)
    | {"folder_labels": FLAG, "zones": pa.list_(pa.struct({"prefix": TEXT, "name": TEXT}))}
)
_CHANGED_BATCHES_QUERY = """
WITH current_batches AS (SELECT * EXCLUDE (prefix) FROM registry)
SELECT batch FROM (
    (FROM current_batches EXCEPT FROM previous_batches) UNION ALL (FROM previous_batches EXCEPT FROM current_batches)
)
"""
_CREATE_FILE_TABLES = """
-- One row per file, with the options of its card and its failure in any later stage.
CREATE TEMP TABLE ledger_files AS
SELECT f.* REPLACE (
           CASE WHEN f.status = 'ok' AND x.problem IS NOT NULL THEN 'failed' ELSE f.status END AS status,
           coalesce(f.stage, x.stage) AS stage,
           coalesce(f.problem, x.problem) AS problem
       ),
       b.prefix || replace(f.file, '/', b.prefix[-1]) AS path, b.position,
       o.station AS card_station, o.pattern, o.folder_labels, o.role,
       list_filter(o.zones, lambda entry: starts_with(f.file, entry.prefix))[1].name AS clock_zone
FROM raw_media.files f
JOIN registry b USING (batch)
LEFT JOIN pins USING (batch, picture_id)
JOIN card_options o ON o.batch = f.batch AND o.card = coalesce(pins.card, '')
LEFT JOIN (
    SELECT DISTINCT ON (batch, picture_id) *
    FROM (FROM detections.failures UNION ALL FROM crops.failures) ORDER BY stage DESC
) x ON x.batch = f.batch AND x.picture_id = f.picture_id;

-- One row per picture: the one of its files that provides its frames, crops and path.
CREATE TEMP TABLE primary_files AS
SELECT picture_id, batch, file, path,
       bool_or(role IN ('both', 'gallery')) OVER copies AS searched,
       bool_or(role IN ('both', 'train')) OVER copies AND NOT bool_or(role = 'query') OVER copies AS for_training,
       bool_or(role = 'query') OVER copies AS held_out
FROM ledger_files
JOIN (SELECT batch, picture_id, bool_or(outdated) AS outdated FROM detections.frames GROUP BY ALL)
    USING (batch, picture_id)
JOIN (SELECT batch, crops_version FROM registry) USING (batch)
WHERE crops_version IS NOT NULL
WINDOW copies AS (PARTITION BY picture_id)
QUALIFY row_number() OVER (
    copies ORDER BY status != 'ok', outdated, role NOT IN ('both', 'gallery'), batch IN (FROM moved_batches),
        position, file
) = 1;
"""
# One row per box of each primary file.
_CROPS_QUERY = """
SELECT c.*, pf.* EXCLUDE (batch, picture_id), bool_or(status = 'person') OVER frame AS has_person
FROM crops.crops c JOIN primary_files pf USING (batch, picture_id)
WINDOW frame AS (PARTITION BY picture_id, frame_ms)
"""
# One row per frame of each primary file.
_FRAMES_QUERY = """
SELECT f.*, pf.file, pf.path, p.picture_id IS NOT NULL AS has_person
FROM detections.frames f
JOIN primary_files pf USING (batch, picture_id)
LEFT JOIN (SELECT DISTINCT batch, picture_id, frame_ms FROM crops.crops WHERE status = 'person') p
    ON (p.batch, p.picture_id, p.frame_ms) = (f.batch, f.picture_id, f.frame_ms)
"""


def build_ledger(context: BuildContext) -> None:
    versions = {
        f"{asset}_version": {manifest.batch: manifest.version for manifest in context.upstream.list_manifests(asset)}
        for asset in context.spec.upstream
    }
    options = read_batch_options(context.lake, context.lake.batches.list_all())
    pin_versions = read_pin_versions(context.lake.store)
    batches = [
        asdict(batch)
        | {"batch": batch.name, "position": position, "folder": str(batch.directory)}
        | {"prefix": str(batch.directory / "_")[:-1]}
        | {"options_version": compute_digest(list_zones(options[batch.name]), pin_versions.get(batch.name))}
        | {column: by_batch.get(batch.name) for column, by_batch in versions.items()}
        for position, batch in enumerate(context.lake.batches.list_all())
    ]
    registry = pa.Table.from_pylist(batches, LEDGER_BATCHES_TABLE.schema.append(pa.field("prefix", pa.string())))
    scope = IncrementalScope(context, handled_inputs=(BATCH_LIST_INPUT, CARD_OPTIONS_INPUT, BATCH_DIRECTORIES_INPUT))
    batch_names = _restrict_to_changes(context, scope, registry) or options.keys()
    moved = build_text_table(zip(find_moved_batches(context.lake)), "batch")
    context.upstream.query(
        _CREATE_FILE_TABLES,
        registry=registry,
        moved_batches=moved,
        **_build_option_tables(context, options, pin_versions.keys() & batch_names),
    )
    queries = {"files": "ledger_files", "frames": f"({_FRAMES_QUERY})", "crops": f"({_CROPS_QUERY})"}
    tables = {name: scope.merge_rows(name, query) for name, query in queries.items()}

    status_counts = tables["files"]["status"].value_counts().to_pylist()
    context.counts = {"batches": len(batches), "boxes": len(tables["crops"])}
    context.counts |= {f"files {entry['values']}": entry["counts"] for entry in status_counts}
    scope.write_tables(tables | {"batches": registry})


def _build_option_tables(
    context: BuildContext, options: Mapping[str, BatchOptions], pinned_batches: Collection[str]
) -> dict[str, pa.Table]:
    """Return `card_options`, where the card '' has a batch's own options, and `pins`, the other pictures' cards."""
    cards = {(batch_name, ""): batch_options for batch_name, batch_options in options.items()}
    pins = []
    for batch_name in pinned_batches:
        for picture_id, pinned in read_pinned_options(context.lake.store, batch_name).items():
            card = str(id(pinned))  # Pictures that were pinned together share one object.
            cards[batch_name, card] = pinned
            pins.append((batch_name, picture_id, card))
    rows = [
        row | {"batch": batch_name, "card": card, "zones": list_zones(row)} for (batch_name, card), row in cards.items()
    ]
    return {
        "card_options": pa.Table.from_pylist(rows, _OPTIONS_SCHEMA),
        "pins": build_text_table(pins, "batch", "picture_id", "card"),
    }


def _restrict_to_changes(context: BuildContext, scope: IncrementalScope, registry: pa.Table) -> set[str] | None:
    """Scope the build to the current and former pictures of the changed batches, and to the batches that have them.

    Return the names of those batches, or None for a full rebuild.
    """
    if scope.full_rebuild:
        return None
    run_query, previous_files = context.upstream.query, scope.read_previous("files")
    changed_batches = set(
        run_query(_CHANGED_BATCHES_QUERY, registry=registry, previous_batches=scope.read_previous("batches"))[
            0
        ].to_pylist()
    )
    picture_ids = [
        previous_files.filter(pc.field("batch").isin(pa.array(changed_batches, TEXT))).select(["picture_id"])
    ]
    manifests = (
        manifest for manifest in context.upstream.list_manifests("raw_media") if manifest.batch in changed_batches
    )
    picture_ids += (manifest.read_table(context.lake.layout, "files", ["picture_id"]) for manifest in manifests)
    scope.add_pictures("FROM changed_pictures", changed_pictures=pa.concat_tables(picture_ids))
    containing_batches = run_query(
        "SELECT DISTINCT batch FROM previous_files SEMI JOIN scope USING (picture_id)", previous_files=previous_files
    )[0].to_pylist()
    scope.restrict_to_batches(changed_batches.union(containing_batches), *_BATCH_TABLES)
    if scope.full_rebuild:
        return None
    run_query("DELETE FROM raw_media.files WHERE picture_id NOT IN (FROM scope)")
    return changed_batches.union(containing_batches)
