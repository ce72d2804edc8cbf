"""Plan the builds that are due. The command line, the sensor and the schedules all execute these requests."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vsfg_pipeline.lake.build_context import MARKER_VALUE, RETRY_INPUT
from vsfg_pipeline.lake.build_spec import BuildSpec, Phase, request_build
from vsfg_pipeline.lake.integrity import scrub_files
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import delete_unreferenced_files, read_manifest
from vsfg_pipeline.planner.failures import MAX_BACKOFF_SECONDS, read_failure, read_finished_failure
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.retention import prune_expired_files
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.utils.hashing import compute_digest

SkipPredicate = Callable[[BuildSpec, str | None, dict[str, str]], bool]
"""Takes (spec, batch, input versions) of a due output, and returns whether to skip it for now."""


class BuildRequest(NamedTuple):
    phase: Phase
    assets: tuple[str, ...]
    batches: tuple[str, ...]
    """Empty for unpartitioned assets."""


def plan_next_phase(resolver: StalenessResolver, should_skip: SkipPredicate) -> list[BuildRequest]:
    """Return the requests of the first phase with due work. Later phases depend on its results, so call this again."""
    requests_by_phase = (_plan_phase(resolver, phase, resolver.batches, should_skip) for phase in Phase)
    return next(filter(None, requests_by_phase), [])


def _plan_phase(
    resolver: StalenessResolver, phase: Phase, batches: Iterable[str], should_skip: SkipPredicate
) -> list[BuildRequest]:
    if resolver.is_lake_empty:
        return []
    specs = [spec for spec in BUILD_SPECS.values() if spec.phase == phase]
    batches_by_assets: dict[tuple[str, ...], list[str | None]] = defaultdict(list)
    for batch in batches if specs[0].is_partitioned else [None]:
        if assets := _select_assets(resolver, specs, batch, should_skip):
            batches_by_assets[assets].append(batch)
    return [BuildRequest(phase, assets, tuple(filter(None, names))) for assets, names in batches_by_assets.items()]


def _select_assets(
    resolver: StalenessResolver, specs: list[BuildSpec], batch: str | None, should_skip: SkipPredicate
) -> tuple[str, ...]:
    """Return the due assets and their descendants in `specs`. The executor skips a descendant with unchanged inputs."""
    selected: list[str] = []
    for spec in specs:
        if not set(selected).issuperset(resolver.list_unbuilt_upstream(spec, batch)):
            continue
        has_selected_parent = any(asset in selected for asset in spec.upstream)
        if has_selected_parent or (
            resolver.get_staleness(spec, batch).is_due
            and not should_skip(spec, batch, resolver.get_input_versions(spec, batch))
        ):
            selected.append(spec.name)
    return tuple(selected)


def create_backoff_predicate(lake: Lake) -> SkipPredicate:
    """Return a predicate that keeps the daemon from retrying a failed build at every tick."""

    def should_skip(spec: BuildSpec, batch: str | None, inputs: dict[str, str]) -> bool:
        if failure := read_failure(lake.layout, spec.name, batch):
            return failure.is_backing_off(inputs)
        manifest = read_manifest(lake.layout, spec.name, batch)
        if manifest and manifest.inputs == inputs | {RETRY_INPUT: MARKER_VALUE}:
            return time.time() < manifest.finished + MAX_BACKOFF_SECONDS
        return False

    return should_skip


def iter_build_requests(lake: Lake) -> Iterator[BuildRequest]:
    """Yield requests until nothing is due. The caller executes each request before it takes the next.

    Directories are scanned once and each output is attempted once for the same inputs, so the loop ends even if a card
    is still being copied or a build fails.
    """
    attempts: set[str] = set()

    def should_skip(spec: BuildSpec, batch: str | None, inputs: dict[str, str]) -> bool:
        failure = read_finished_failure(lake.layout, spec.name, batch)
        just_failed = (
            failure is not None and failure.at >= start_time and (failure.inputs == inputs or not spec.upstream)
        )
        attempt = compute_digest(spec.name, batch, inputs)
        is_repeat = attempt in attempts
        attempts.add(attempt)
        return is_repeat or just_failed

    start_time = time.time()
    resolver, made_progress = StalenessResolver(lake), True
    while made_progress:  # A later phase can make an earlier one stale, as a promotion does.
        made_progress = False
        for phase in Phase:
            batches: Iterable[str] = resolver.batches
            while requests := _plan_phase(resolver, phase, batches, should_skip):
                yield from requests
                resolver, made_progress = StalenessResolver(lake, scan_seconds=0), True
                batches = [name for request in requests for name in request.batches if name in resolver.batches]
        if not made_progress and collect_garbage(lake):
            resolver, made_progress = StalenessResolver(lake, scan_seconds=0), True


def request_weekly_work(lake: Lake) -> None:
    """Request the builds that are deferred to the weekly run, if there are any."""
    resolver = StalenessResolver(lake, scan_seconds=0)
    deferred_assets = {
        spec.name
        for spec, batch in iter_outputs(lake, [spec for spec in BUILD_SPECS.values() if spec.deferred_inputs])
        if resolver.get_manifest(spec.name, batch) and resolver.get_staleness(spec, batch).reasons
    }
    if (index := resolver.get_manifest("faiss_index")) and index.facts["appended"]:
        deferred_assets.add(index.asset)
    request_build(lake, deferred_assets)


def request_training(lake: Lake) -> None:
    request_build(lake, [spec.name for spec in BUILD_SPECS.values() if spec.phase == Phase.TRAINING])


def collect_garbage(lake: Lake) -> bool:
    """Delete unreferenced, expired and corrupt files. Return whether any was corrupt, which makes a rebuild due."""
    layout, outputs = lake.layout, [(spec.name, batch) for spec, batch in iter_outputs(lake)]
    delete_unreferenced_files(layout, outputs)
    prune_expired_files(lake)
    manifests = filter(None, (read_manifest(layout, *output) for output in outputs))
    return scrub_files(
        layout,
        ((file.get_path_string(layout), file.checksum) for manifest in manifests for file in manifest.files.values()),
    )
