"""Determine staleness by comparing each output's recorded input versions with the current ones."""

import math
import random
import time
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from pydantic_core import to_jsonable_python

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_context import RETRY_INPUT, UNREACHABLE_INPUT
from vsfg_pipeline.lake.build_spec import BUILD_REQUEST_RECORD, CODE_INPUT, BuildSpec
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, read_manifest
from vsfg_pipeline.lake.scan import compute_listing_version
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.stages.curation.tables import DEPLOYMENT_RECORD
from vsfg_pipeline.stages.ingest.drives import is_reachable
from vsfg_pipeline.utils.hashing import compute_digest

WEEK_SECONDS = 7 * 24 * 3600
# Manifest inputs.
LISTING_INPUT = "the files"
REQUEST_INPUT = "requested"
_SETTING_INPUT = "the setting '{key}'"

_REASONS_BY_INPUT = {
    REQUEST_INPUT: "a build was requested",
    UNREACHABLE_INPUT: "its directory is reachable again",
    RETRY_INPUT: "some files need a retry",
}


class Staleness(NamedTuple):
    reasons: list[str]
    """Why the output is stale. Empty if it is fresh."""
    is_due: bool
    """False if the output is fresh, or if every change is deferred to the weekly run."""


class StalenessResolver:
    """Caches all that it reads, so create a new instance after a build."""

    def __init__(self, lake: Lake, scan_seconds: float = math.inf) -> None:
        """Scan batch directories for at most `scan_seconds` in total, and assume that the others are unchanged."""
        self.lake = lake
        self._scan_seconds = scan_seconds
        self._manifests: dict[tuple[str, str | None], Manifest | None] = {}
        self._shared_inputs: dict[str, dict[str, str]] = {}
        self._listings: dict[str, str] = {}
        self._versions: dict[tuple[str, str | None], str] = {}
        self._staleness_cache: dict[tuple[str, str | None], Staleness] = {}

    @cached_property
    def batches(self) -> dict[str, Batch]:
        return {batch.name: batch for batch in self.lake.batches.list_all()}

    @property
    def is_lake_empty(self) -> bool:
        """Whether nothing was ever added. An imported package may add deployments without any batch."""
        return not (self.batches or self.get_manifest("batch_ledger") or self.lake.store.get_records(DEPLOYMENT_RECORD))

    def get_manifest(self, asset: str, batch: str | None = None) -> Manifest | None:
        if (asset, batch) not in self._manifests:
            self._manifests[asset, batch] = read_manifest(self.lake.layout, asset, batch)
        return self._manifests[asset, batch]

    def list_manifests(self, asset: str, batch: str | None = None) -> list[Manifest]:
        """Return the manifests of `asset`. If it is partitioned, `batch` selects one partition and None selects all."""
        batches: Iterable[str | None] = (
            ([batch] if batch else self.batches) if BUILD_SPECS[asset].is_partitioned else [None]
        )
        return [manifest for name in batches if (manifest := self.get_manifest(asset, name))]

    def create_snapshot(
        self, assets: Iterable[str] = BUILD_SPECS, batch: str | None = None, intact_only: bool = False
    ) -> Snapshot:
        """Return a snapshot of `assets`. With `intact_only`, an output with a corrupt file is read as empty."""
        manifests = {
            asset: [
                manifest
                for manifest in self.list_manifests(asset, batch)
                if not (intact_only and manifest.find_corruption(self.lake.layout))
            ]
            for asset in assets
        }
        return Snapshot(self.lake.layout, [BUILD_SPECS[asset] for asset in manifests], manifests)

    def list_unbuilt_upstream(self, spec: BuildSpec, batch: str | None) -> list[str]:
        """Return the missing prerequisites of `spec`. An unpartitioned asset does not wait for unbuilt partitions."""
        required = (asset for asset in spec.upstream if batch or not BUILD_SPECS[asset].is_partitioned)
        return [asset for asset in required if not self.list_manifests(asset, batch)]

    def get_input_versions(self, spec: BuildSpec, batch: str | None) -> dict[str, str]:
        """Return the current version of each input of the output."""
        inputs = dict(self._get_shared_inputs(spec))
        for asset in spec.upstream:
            inputs[asset] = self._get_asset_version(asset, batch if BUILD_SPECS[asset].is_partitioned else None)
        if batch and spec.batch_versions:
            inputs |= spec.batch_versions(self.lake, self.batches[batch])
        if batch and not spec.upstream:
            inputs[LISTING_INPUT] = self._get_listing_version(spec, batch)
        return inputs

    def get_staleness(self, spec: BuildSpec, batch: str | None) -> Staleness:
        if (spec.name, batch) not in self._staleness_cache:
            self._staleness_cache[spec.name, batch] = self._compute_staleness(spec, batch)
        return self._staleness_cache[spec.name, batch]

    def _get_asset_version(self, asset: str, batch: str | None) -> str:
        if (asset, batch) not in self._versions:
            self._versions[asset, batch] = compute_digest(
                [(manifest.batch, manifest.version) for manifest in self.list_manifests(asset, batch)]
            )
        return self._versions[asset, batch]

    def _compute_staleness(self, spec: BuildSpec, batch: str | None) -> Staleness:
        manifest = self.get_manifest(spec.name, batch)
        if manifest is None:
            return Staleness(["it has not been built"], is_due=not (spec.is_dormant and spec.is_dormant(self.lake)))
        if problems := manifest.find_corruption(self.lake.layout):
            return Staleness(problems, is_due=True)
        inputs, recorded_inputs = self.get_input_versions(spec, batch), dict(manifest.inputs)
        if batch and UNREACHABLE_INPUT in recorded_inputs and not is_reachable(self.lake, self.batches[batch]):
            del recorded_inputs[UNREACHABLE_INPUT]
        changed = [name for name in inputs | recorded_inputs if inputs.get(name) != recorded_inputs.get(name)]
        can_defer = not manifest.skipped and time.time() - manifest.finished < WEEK_SECONDS
        return Staleness(
            [_REASONS_BY_INPUT.get(name, f"{name} changed") for name in changed],
            is_due=any(not (can_defer and name in spec.deferred_inputs) for name in changed),
        )

    def _get_shared_inputs(self, spec: BuildSpec) -> dict[str, str]:
        if spec.name not in self._shared_inputs:
            inputs = {CODE_INPUT: str(spec.code_version)}
            for key in spec.settings:
                value = to_jsonable_python(attrgetter(key)(self.lake.settings))
                inputs[_SETTING_INPUT.format(key=key)] = compute_digest(value)
            if spec.external_versions:
                inputs |= spec.external_versions(self.lake)
            if requested := self.lake.store.get_record(BUILD_REQUEST_RECORD, spec.name):
                inputs[REQUEST_INPUT] = requested
            self._shared_inputs[spec.name] = inputs
        return self._shared_inputs[spec.name]

    def _get_listing_version(self, spec: BuildSpec, batch: str) -> str:
        if batch not in self._listings:
            manifest = self.get_manifest(spec.name, batch)
            recorded_version = manifest.inputs.get(LISTING_INPUT, "") if manifest else ""
            if self._scan_seconds == math.inf:
                self._listings[batch] = self._scan_batch(batch) or recorded_version
            else:
                self._listings[batch] = self._time_limited_listings.get(batch) or recorded_version
        return self._listings[batch]

    @cached_property
    def _time_limited_listings(self) -> dict[str, str | None]:
        """The listings scanned within `scan_seconds`. The random order lets repeated checks cover every batch."""
        deadline = time.monotonic() + self._scan_seconds
        order = random.sample(list(self.batches), len(self.batches))
        return {batch: self._scan_batch(batch) for batch in order if time.monotonic() < deadline}

    def _scan_batch(self, batch_name: str) -> str | None:
        """Return the listing version of `batch_name`, or None if its directory is unreachable."""
        batch = self.batches[batch_name]
        return compute_listing_version(batch.directory) if is_reachable(self.lake, batch) else None
