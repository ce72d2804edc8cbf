"""The `lake_asset` decorator, which declares an asset's inputs, output tables and build function."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.store import get_utc_timestamp
from vsfg_pipeline.lake.tables import TableSpec

if TYPE_CHECKING:
    from vsfg_pipeline.lake.build_context import BuildContext

BUILD_REQUEST_RECORD = "request"  # Record kind: the time at which each asset's build was last requested.
CODE_INPUT = "the code"  # Manifest input: `BuildSpec.code_version`.

BuildFunction = Callable[["BuildContext"], None]


class Phase(StrEnum):
    """The planner builds phases in this order. One Dagster run holds assets of one phase."""

    BATCHES = "batches"
    LAKE = "lake"
    IDENTIFY = "identify"
    REPORT = "report"
    TRAINING = "training"


@dataclass(frozen=True)
class BuildSpec:
    """The declaration of an asset. `lake_asset` creates one and documents the fields."""

    name: str
    description: str
    build: BuildFunction
    phase: Phase
    group: str
    upstream: tuple[str, ...]
    precedes: tuple[str, ...]
    deferred_inputs: tuple[str, ...]
    settings: tuple[str, ...]
    external_versions: Callable[[Lake], Mapping[str, str]] | None
    batch_versions: Callable[[Lake, Batch], Mapping[str, str]] | None
    is_dormant: Callable[[Lake], bool] | None
    tables: tuple[TableSpec, ...]
    code_version: int

    @property
    def is_partitioned(self) -> bool:
        """Whether the asset has one output for each batch."""
        return self.phase in (Phase.BATCHES, Phase.IDENTIFY)

    def get_table(self, name: str) -> TableSpec:
        return next(table for table in self.tables if table.name == name)


def lake_asset(
    *,
    phase: Phase,
    group: str,
    deps: Sequence[BuildSpec] = (),
    deferred_deps: Sequence[BuildSpec] = (),
    precedes: Sequence[BuildSpec] = (),
    settings: Sequence[str] = (),
    external_versions: Callable[[Lake], Mapping[str, str]] | None = None,
    batch_versions: Callable[[Lake, Batch], Mapping[str, str]] | None = None,
    is_dormant: Callable[[Lake], bool] | None = None,
    tables: Sequence[TableSpec] = (),
    code_version: int = 1,
) -> Callable[[BuildFunction], BuildSpec]:
    """Declare the decorated function as an asset. Its name and docstring become the asset's name and description.

    The function imports its implementation when it is called, so that loading the definitions imports no model library.

    Args:
        phase: When the planner builds the asset. `BATCHES` and `IDENTIFY` assets are partitioned by batch.
        group: The asset's group in Dagster's lineage graph.
        deps: The assets that it reads. It is stale when their content changes.
        deferred_deps: Those of `deps` whose changes wait for the weekly run, unless the last build was skipped.
        precedes: Assets of earlier stages that read this asset's result through their `external_versions`. The edge
            appears in the lineage and does not affect staleness.
        settings: The sections or dotted keys of the settings that affect the output.
        external_versions: Returns the versions of all other inputs. Each key is stored in the manifest and completes
            the message "stale because KEY changed".
        batch_versions: Like `external_versions`, for inputs that differ between batches.
        is_dormant: Returns True when a missing output needs no build, because the durable store holds its result.
        tables: The tables that the function writes.
        code_version: Increment it when equal inputs would produce a different output.
    """

    def create_spec(build: BuildFunction) -> BuildSpec:
        return BuildSpec(
            name=build.__name__,
            description=inspect.getdoc(build) or "",
            build=build,
            phase=phase,
            group=group,
            upstream=tuple(spec.name for spec in deps),
            precedes=tuple(spec.name for spec in precedes),
            deferred_inputs=tuple(spec.name for spec in deferred_deps),
            settings=tuple(settings),
            external_versions=external_versions,
            batch_versions=batch_versions,
            is_dormant=is_dormant,
            tables=tuple(tables),
            code_version=code_version,
        )

    return create_spec


def request_build(lake: Lake, assets: Iterable[str]) -> None:
    """Make `assets` due, whether or not their inputs have changed."""
    lake.store.put_records(BUILD_REQUEST_RECORD, dict.fromkeys(assets, get_utc_timestamp()))
