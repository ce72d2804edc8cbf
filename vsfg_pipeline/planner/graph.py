"""The asset graph: every `lake_asset` in a stage's `assets.py`, in topological order."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

from vsfg_pipeline.lake.build_spec import BuildSpec
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.curation import assets as curation
from vsfg_pipeline.stages.embedding import assets as embedding
from vsfg_pipeline.stages.indexing import assets as indexing
from vsfg_pipeline.stages.ingest import assets as ingest
from vsfg_pipeline.stages.labels import assets as labels
from vsfg_pipeline.stages.reporting import assets as reporting
from vsfg_pipeline.stages.training import assets as training

_STAGES = (ingest, embedding, curation, labels, training, indexing, reporting)
_SPECS_BY_NAME = {spec.name: spec for stage in _STAGES for spec in vars(stage).values() if isinstance(spec, BuildSpec)}


def list_lineage_parents(spec: BuildSpec) -> list[str]:
    """Return the names of the assets that `spec` reads, then of those that declare it in `precedes`."""
    return [*spec.upstream, *(name for name, other in _SPECS_BY_NAME.items() if spec.name in other.precedes)]


_PARENTS = {name: list_lineage_parents(spec) for name, spec in _SPECS_BY_NAME.items()}
BUILD_SPECS = {name: _SPECS_BY_NAME[name] for name in TopologicalSorter(_PARENTS).static_order()}


def iter_outputs(
    lake: Lake, specs: Iterable[BuildSpec] = BUILD_SPECS.values()
) -> Iterator[tuple[BuildSpec, str | None]]:
    """Yield (spec, batch name) for each output of `specs`. The batch name is None for an unpartitioned asset."""
    batch_names = [batch.name for batch in lake.batches.list_all()]
    for spec in specs:
        yield from ((spec, name) for name in batch_names) if spec.is_partitioned else [(spec, None)]
