"""Consistency checks for Dagster's asset checks and `vsfg verify`. Each returns a message for each violation."""

import numpy as np

from vsfg_pipeline.lake.archive import find_archive_corruption, find_missing_crops
from vsfg_pipeline.lake.build_spec import Phase, request_build
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import MANIFEST_FILENAME, REBUILD_HINT, read_manifest
from vsfg_pipeline.planner.graph import BUILD_SPECS, iter_outputs
from vsfg_pipeline.planner.journal import record_check
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.utils.progress import track_progress


def find_split_leaks(lake: Lake) -> list[str]:
    from vsfg_pipeline.stages.training.splits import find_leaking_groups

    leaks = find_leaking_groups(StalenessResolver(lake, scan_seconds=0).create_snapshot(["splits"]))
    return [f"Group {group} is both trained on and held out." for group in leaks]


def find_index_mismatches(lake: Lake) -> list[str]:
    """Compare the index with its id table and, if the index is fresh, that table with the embeddings."""
    from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex

    resolver = StalenessResolver(lake, scan_seconds=0)
    manifest = resolver.get_manifest("faiss_index")
    if not manifest:
        return []
    if problems := manifest.find_corruption(lake.layout):
        return problems
    snapshot = resolver.create_snapshot(["faiss_index", "embeddings"])
    ids, size = snapshot.read_table("faiss_index.ids", ["id"])["id"], SegmentedIndex.open(lake.layout, manifest).size
    if not np.array_equal(ids, np.arange(size)):
        return [f"The index holds {size} vectors, which its id table of {len(ids)} rows does not match."]
    if resolver.get_staleness(BUILD_SPECS["faiss_index"], None).is_due:
        return []
    unmatched = snapshot.query(
        """
        SELECT crop_id, count(i.crop_id) AS entry_count
        FROM (SELECT crop_id FROM faiss_index.ids WHERE live) i
        FULL JOIN (SELECT DISTINCT crop_id FROM embeddings.vectors WHERE batch IN (SELECT unnest(?))) e USING (crop_id)
        GROUP BY ALL HAVING entry_count != 1 OR count(e.crop_id) = 0 ORDER BY ALL
        """,
        [[name for name, batch in resolver.batches.items() if batch.is_searched]],
    )
    return [
        f"Crop {row['crop_id']} is in the index {row['entry_count']} times, which does not match the embeddings."
        for row in unmatched.to_pylist()
    ]


def find_stale_partitions(resolver: StalenessResolver) -> list[str]:
    """Report the first stale asset of each batch, with the reasons."""
    stale: dict[str | None, str] = {}
    specs = [spec for spec in BUILD_SPECS.values() if spec.phase == Phase.BATCHES]
    for spec, batch in iter_outputs(resolver.lake, specs):
        if batch not in stale and (staleness := resolver.get_staleness(spec, batch)).is_due:
            stale[batch] = f"{batch}: {spec.name} is stale because {' and '.join(staleness.reasons)}."
    return list(stale.values())


def verify_lake(lake: Lake) -> list[str]:
    """Return all problems in the lake. Corrupt derived files are deleted, so that the next run rebuilds them."""
    if problems := _verify_durable_files(lake) or _verify_derived_files(lake):
        return problems
    snapshot = StalenessResolver(lake, scan_seconds=0).create_snapshot(["crops"])
    kept_crops = snapshot.query("SELECT crop_id FROM crops.crops WHERE status = 'kept'")
    if missing_ids := find_missing_crops(lake, kept_crops["crop_id"].to_pylist()):
        request_build(lake, ["crops"])
        problems.append(
            f"{lake.layout.archive} lacks {len(missing_ids)} crops. `vsfg run` recreates those whose originals remain."
        )
    if mismatches := find_index_mismatches(lake):
        request_build(lake, ["faiss_index"])
        problems += [f"{problem} {REBUILD_HINT}" for problem in mismatches]
    record_check(lake.layout, "faiss_index", mismatches)
    record_check(lake.layout, "splits", leaks := find_split_leaks(lake))
    return problems + leaks


def _verify_durable_files(lake: Lake) -> list[str]:
    problems = [
        f"{lake.layout.store} is damaged: {problem}. Use `vsfg restore BACKUP`."
        for problem in lake.store.check_integrity()
    ]
    return problems + find_archive_corruption(lake)


def _verify_derived_files(lake: Lake) -> list[str]:
    layout, problems = lake.layout, []
    outputs = list(iter_outputs(lake))
    for spec, batch in track_progress(outputs, "Checking", len(outputs), "output"):
        if manifest := read_manifest(layout, spec.name, batch):
            problems += [f"{problem}. {REBUILD_HINT}" for problem in manifest.delete_corrupt_files(layout)]
        elif (path := layout.get_output_directory(spec.name, batch) / MANIFEST_FILENAME).exists():
            problems.append(f"{path} is damaged. {REBUILD_HINT}")
    return problems
