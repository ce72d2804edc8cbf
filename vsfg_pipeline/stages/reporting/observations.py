"""Builds the `observations` asset: the taxa and counts of each visit, and visits per camera-day."""

from pathlib import Path

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import DUPLICATE_LINKS, IncrementalScope
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.stages.curation.queries import count_rows, read_record_table, run_script
from vsfg_pipeline.stages.curation.tables import IMPORTED_OBSERVATION_RECORD

_SQL_DIRECTORY = Path(__file__).with_name("sql")

MIN_BOX_CONFIDENCE = 0.5
"""A box with a lower confidence shows presence, but does not increase the count."""
MIN_SPECIES_PROBABILITY = 0.8
"""The probability that a first candidate needs to add a further species to a visit."""

# One row per original file in a visit. A file with the role `train` was not observed at the station.
_CREATE_REPORTABLE_FILES = """
CREATE TEMP VIEW reportable_files AS
SELECT f.*, position FROM visits.files f JOIN batch_ledger.batches USING (batch)
ANTI JOIN (FROM batch_ledger.files WHERE role = 'train') USING (batch, file, picture_id)
WHERE visit_id IS NOT NULL AND NOT is_copy;
CREATE TEMP TABLE deployments_with_files AS SELECT DISTINCT deployment_id FROM reportable_files;
"""
_SCIENTIFIC_NAMES_QUERY = """
SELECT taxon AS species, max(scientific_name) AS scientific_name
FROM (SELECT taxon, scientific_name FROM labels.frames UNION ALL SELECT taxon, scientific_name FROM labels.crops)
WHERE taxon NOT NULL AND scientific_name NOT NULL GROUP BY ALL ORDER BY ALL
"""
_OUTDATED_EVENTS_QUERY = """
SELECT observation_id FROM last SEMI JOIN visits.files USING (visit_id)
UNION ALL SELECT observation_id FROM last ANTI JOIN visits.visits USING (visit_id)
UNION ALL SELECT key FROM imported_observations
"""


def build_observations(context: BuildContext) -> None:
    snapshot, scope = context.upstream, IncrementalScope(context)
    snapshot.query(_CREATE_REPORTABLE_FILES)
    scientific_names = snapshot.query(_SCIENTIFIC_NAMES_QUERY)
    scope.full_rebuild = scope.full_rebuild or scientific_names != scope.memo
    _restrict_to_changes(context, scope)
    imported_observations = read_record_table(context.lake.store, IMPORTED_OBSERVATION_RECORD)
    run_script(
        snapshot,
        _SQL_DIRECTORY / "observations.sql",
        imported_observations=imported_observations,
        scientific_names=scientific_names,
        min_box_confidence=MIN_BOX_CONFIDENCE,
        min_species_probability=MIN_SPECIES_PROBABILITY,
    )
    events = scope.merge_rows("events", "events", "observation_id", _OUTDATED_EVENTS_QUERY)
    run_script(snapshot, _SQL_DIRECTORY / "rates.sql", all_events=events)
    _record_summary(context)
    scope.write_tables({"events": events, "rates": snapshot.query("FROM temp.rates")}, memo=scientific_names)


def _restrict_to_changes(context: BuildContext, scope: IncrementalScope) -> None:
    """Scope the build to the visits with a changed or newly identified picture, and those linked by a duplicate."""
    changed_batches = build_text_table(zip(scope.batches), "batch")
    scope.add_pictures(
        "SELECT picture_id FROM batch_ledger.crops SEMI JOIN changed_batches USING (batch)",
        changed_batches=changed_batches,
    )
    scope.expand(f"{DUPLICATE_LINKS} UNION ALL SELECT picture_id, visit_id FROM visits.files")
    scope.restrict_tables("batch_ledger.crops", "visits.files", "labels.frames")
    batches = context.upstream.query("SELECT DISTINCT batch FROM batch_ledger.crops")[0].to_pylist()
    scope.restrict_to_batches(set(batches), "identifications.candidates")


def _record_summary(context: BuildContext) -> None:
    snapshot = context.upstream
    context.counts = {
        "observations": count_rows(snapshot, "all_events"),
        "confirmed": count_rows(snapshot, "all_events WHERE confirmed"),
        "with no species yet": count_rows(snapshot, "all_events WHERE species IS NULL"),
    }
    empty_deployments = snapshot.query(
        "SELECT deployment_id FROM visits.deployments ANTI JOIN active_deployments USING (deployment_id)"
        " WHERE NOT dates_inferred ORDER BY ALL"
    )[0]
    if len(empty_deployments):
        context.notes.append(
            f"{len(empty_deployments)} deployment(s), such as '{empty_deployments[0]}', have no photos and add no "
            "camera-days. Add their cards, or check that station and camera are spelled as in the batches."
        )
