"""Asset checks for the lake's invariants. A failed check lists the violations."""

from typing import Any

import dagster as dg

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.planner import checks
from vsfg_pipeline.planner.journal import record_check
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.indexing.recall_check import format_recall_warning

_MAX_LISTED_PROBLEMS = 50


def build_problem_metadata(problems: list[str]) -> dict[str, Any]:
    return {"problems": len(problems), "first": dg.MetadataValue.json(problems[:_MAX_LISTED_PROBLEMS])}


@dg.asset_check(asset="splits", blocking=True)
def no_group_on_both_sides(lake: dg.ResourceParam[Lake]) -> dg.AssetCheckResult:
    """No individual, visit or duplicate cluster is both trained on and held out."""
    problems = checks.find_split_leaks(lake)
    record_check(lake.layout, "splits", problems)
    return dg.AssetCheckResult(passed=not problems, metadata=build_problem_metadata(problems))


@dg.asset_check(asset="faiss_index", blocking=True)
def index_matches_its_table(lake: dg.ResourceParam[Lake]) -> dg.AssetCheckResult:
    """The index holds one vector for each row of its id table, and the table one row for each embedded crop."""
    problems = checks.find_index_mismatches(lake)
    record_check(lake.layout, "faiss_index", problems)
    return dg.AssetCheckResult(passed=not problems, metadata=build_problem_metadata(problems))


@dg.asset_check(asset="faiss_index")
def index_finds_the_nearest(lake: dg.ResourceParam[Lake]) -> dg.AssetCheckResult:
    """The index's recall against exact search, measured when it was built, is at least `index.recall`."""
    manifest = read_manifest(lake.layout, "faiss_index")
    problem = format_recall_warning(manifest.counts, lake.settings.index) if manifest else "There is no index yet."
    return dg.AssetCheckResult(
        passed=not problem,
        severity=dg.AssetCheckSeverity.WARN,
        description=problem,
        metadata=manifest.counts if manifest else None,
    )


@dg.asset_check(asset="batch_ledger")
def no_stale_partitions(lake: dg.ResourceParam[Lake]) -> dg.AssetCheckResult:
    """Every batch is up to date. Dagster alone shows a partition as fresh even when its inputs have changed."""
    problems = checks.find_stale_partitions(StalenessResolver(lake, scan_seconds=2))
    return dg.AssetCheckResult(
        passed=not problems, severity=dg.AssetCheckSeverity.WARN, metadata=build_problem_metadata(problems)
    )


ASSET_CHECKS = [no_group_on_both_sides, index_matches_its_table, index_finds_the_nearest, no_stale_partitions]
