"""Summarize the lake: stale and failed outputs with their reasons, and the counts of items awaiting review."""

from collections import defaultdict
from typing import Any, NamedTuple

from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.planner.failures import read_failure, read_finished_failure
from vsfg_pipeline.planner.graph import iter_outputs
from vsfg_pipeline.planner.journal import RunResult, read_failed_checks, read_last_run_result
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.ingest.drives import is_reachable
from vsfg_pipeline.stages.labels.privacy import read_privacy

_BATCH_COUNTS_QUERY = """
SELECT batch,
       count(*) FILTER (status = 'ok') AS files,
       count(*) FILTER (status = 'failed') AS unreadable,
       count(*) FILTER (status = 'missing') AS missing,
       (SELECT count(*) FROM marked_crops c WHERE c.batch = f.batch AND c.status = 'kept') AS crops
FROM batch_ledger.files f GROUP BY ALL
"""
_REVIEW_COUNTS_QUERY = """
SELECT queue, count(*) FROM (
    SELECT queue FROM review
    UNION ALL SELECT 'withheld for a person' FROM unreviewed SEMI JOIN batch_ledger.frames USING (picture_id)
    UNION ALL SELECT 'near duplicate' FROM duplicates.borderline
    UNION ALL SELECT 'crop without a name' FROM marked_crops ANTI JOIN labels.crops USING (crop_id)
    WHERE status = 'kept' AND duplicate_of IS NULL
) GROUP BY ALL ORDER BY ALL
"""


class StatusMessage(NamedTuple):
    """One message about an asset, with the batches that it applies to."""

    asset: str
    batches: list[str]
    message: str


class LakeStatus(NamedTuple):
    batches: list[dict[str, Any]]
    stale: list[StatusMessage]
    waiting: list[StatusMessage]
    """Stale outputs that are deferred to the weekly run."""
    running: list[StatusMessage]
    failed: list[StatusMessage]
    failed_checks: list[StatusMessage]
    last_run: RunResult | None
    notes: list[StatusMessage]
    unreadable: list[dict[str, str]]
    review: dict[str, int]
    withheld_count: int
    """Pictures that the privacy rule withholds, reviewed or not."""
    model: str | None


def get_status(resolver: StalenessResolver) -> LakeStatus:
    lake = resolver.lake
    batches_by_message: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    last_build_time = 0.0  # The fallback time of the last run, if none is recorded.
    for spec, batch in () if resolver.is_lake_empty else iter_outputs(lake):
        messages = []
        staleness, manifest = resolver.get_staleness(spec, batch), resolver.get_manifest(spec.name, batch)
        if staleness.reasons and not resolver.list_unbuilt_upstream(spec, batch):
            messages.append(("stale" if staleness.is_due else "waiting", " and ".join(staleness.reasons)))
            if read_failure(lake.layout, spec.name, batch):
                failure = read_finished_failure(lake.layout, spec.name, batch)
                messages = [("failed", failure.message) if failure else ("running", "under way")]
        if manifest:
            last_build_time = max(last_build_time, manifest.finished)
            messages += [("notes", note) for note in manifest.notes]
            if manifest.skipped and spec.deferred_inputs and not spec.is_partitioned:
                messages.append(("notes", f"Skipped. {manifest.skipped}"))
        for kind, message in messages:
            batches_by_message[kind][spec.name, message] += [batch] if batch else []

    def list_messages(kind: str) -> list[StatusMessage]:
        return [
            StatusMessage(asset, batches, message) for (asset, message), batches in batches_by_message[kind].items()
        ]

    assets = ("batch_ledger", "duplicates", "static_objects", "labels")
    snapshot = resolver.create_snapshot(assets, intact_only=True)
    counts = {row.pop("batch"): row for row in snapshot.query(_BATCH_COUNTS_QUERY).to_pylist()}
    privacy = read_privacy(lake)
    snapshot.connection.register("unreviewed", build_text_table(zip(privacy.list_unreviewed()), "picture_id"))
    catalog = resolver.get_manifest("search_catalog")
    return LakeStatus(
        batches=[
            {"batch": name, "folder": str(batch.directory), "reachable": is_reachable(lake, batch), "role": batch.role}
            | counts.get(name, {})
            for name, batch in resolver.batches.items()
        ],
        stale=list_messages("stale"),
        waiting=list_messages("waiting"),
        running=list_messages("running"),
        failed=list_messages("failed"),
        failed_checks=[StatusMessage(asset, [], message) for asset, message in read_failed_checks(lake.layout).items()],
        last_run=read_last_run_result(lake.layout)
        or (RunResult.from_timestamp(last_build_time) if last_build_time else None),
        notes=list_messages("notes"),
        unreadable=snapshot.query(
            "SELECT path, batch, problem FROM batch_ledger.files WHERE status = 'failed'"
        ).to_pylist(),
        review=dict(snapshot.connection.execute(_REVIEW_COUNTS_QUERY).fetchall()),
        withheld_count=len(privacy.withheld),
        model=catalog.facts["model"] if catalog else None,
    )
