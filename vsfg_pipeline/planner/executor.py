"""Build one output if it is stale. A file lock ensures that concurrent requests build it once."""

import time
from typing import NamedTuple

from filelock import FileLock

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import BuildSpec
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, publish_manifest
from vsfg_pipeline.planner.failures import FailureRecord, clear_failure, read_failure, write_failure
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.utils.errors import INTERRUPTED_MESSAGE, VsfgError, format_error, is_disk_full, is_interrupt
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.progress import track_progress


class BuildResult(NamedTuple):
    manifest: Manifest
    recomputed: bool


def execute_build(lake: Lake, spec: BuildSpec, batch: str | None, run_id: str | None = None) -> BuildResult:
    layout = lake.layout
    with FileLock(layout.get_lock_path(spec.name, batch)):
        resolver = StalenessResolver(lake)
        if batch:
            resolver.batches = {batch: lake.batches.get(batch)}
        if unbuilt := resolver.list_unbuilt_upstream(spec, batch):
            raise VsfgError(f"{spec.name} needs {' and '.join(unbuilt)} first. Materialize that, or use `vsfg run`.")
        previous = resolver.get_manifest(spec.name, batch)
        if previous and not resolver.get_staleness(spec, batch).reasons:
            clear_failure(layout, spec.name, batch)
            return BuildResult(previous, recomputed=False)

        # Written before the build, so that a killed process also counts as a failed attempt.
        inputs = resolver.get_input_versions(spec, batch)
        last_failure = read_failure(layout, spec.name, batch)
        attempts = last_failure.attempts + 1 if last_failure else 1
        failure = FailureRecord(message=INTERRUPTED_MESSAGE, inputs=inputs, attempts=attempts, at=time.time())
        write_failure(layout, spec.name, batch, failure)
        context = BuildContext(
            lake,
            spec,
            resolver.batches[batch] if batch else None,
            resolver.create_snapshot(spec.upstream, batch),
            dict(inputs),
            previous if previous and not previous.find_corruption(layout) else None,
        )
        input_manifests = [
            input_manifest for asset in spec.upstream for input_manifest in context.upstream.list_manifests(asset)
        ]
        try:
            for input_manifest in input_manifests:
                input_manifest.require_intact(layout)
            publish_manifest(layout, manifest := _run_build(context, batch, run_id))
        except Exception as error:
            if is_interrupt(error):
                raise KeyboardInterrupt from error
            failure.message, failure.at = format_error(error), time.time()
            write_failure(layout, spec.name, batch, failure)
            if not isinstance(error, VsfgError) and not is_disk_full(error):
                # The cause may be corruption that no scrub has found yet.
                for input_manifest in filter(None, [*input_manifests, context.previous]):
                    input_manifest.delete_corrupt_files(layout)
            raise
        clear_failure(layout, spec.name, batch)
    return BuildResult(manifest, recomputed=True)


def _run_build(context: BuildContext, batch: str | None, run_id: str | None) -> Manifest:
    start_time = time.time()
    context.spec.build(context)
    for table in context.spec.tables:
        if f"{table.name}.parquet" not in context.files:
            context.write_table(table.name, [])
    return Manifest(
        asset=context.spec.name,
        batch=batch,
        version=compute_digest(
            {name: file.checksum for name, file in context.files.items()}, context.facts, context.skipped
        ),
        inputs=context.inputs,
        files=context.files,
        facts=context.facts,
        counts=context.counts,
        notes=context.notes,
        skipped=context.skipped,
        preview=context.preview,
        run_id=run_id,
        finished=time.time(),
        seconds=time.time() - start_time,
    )


def refresh_identifications(lake: Lake) -> None:
    """Rebuild the identifications that are deferred to the weekly run, because a reader needs them now."""
    resolver = StalenessResolver(lake, scan_seconds=0)
    deferred_outputs = [
        (spec, batch)
        for spec, batch in iter_outputs(lake, [BUILD_SPECS["identifications"]])
        if (staleness := resolver.get_staleness(spec, batch)).reasons and not staleness.is_due
    ]
    for spec, batch in track_progress(deferred_outputs, "Identifying old batches with the latest labels", unit="batch"):
        execute_build(lake, spec, batch)
    if deferred_outputs and resolver.get_manifest("observations"):
        execute_build(lake, BUILD_SPECS["observations"], None)
