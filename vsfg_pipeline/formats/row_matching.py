"""Match an imported file's rows to pictures by path and, where a path has held several pictures, by time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import pyarrow.compute as pc

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.curation.clocks import read_offset_table
from vsfg_pipeline.stages.curation.tables import CAPTURE_OVERRIDE_RECORD
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.stages.labels.path_matching import FileReference, PathMatch, PathMismatch, match_references


def match_rows(
    lake: Lake, references: Iterable[FileReference], source: Path, options: ImportOptions
) -> dict[FileReference, PathMatch | PathMismatch]:
    read_times = partial(_read_corrected_times, lake)
    return match_references(lake, references, source, options.batch, options.current_files, read_times)


def _read_corrected_times(lake: Lake, matches: Sequence[PathMatch]) -> dict[str, set[datetime]]:
    """Return, by picture id, the local times that offsets, imports and the last run have given `matches`."""
    times: dict[str, set[datetime]] = defaultdict(set)
    is_candidate = pc.field("picture_id").isin(list({match.picture_id for match in matches}))
    for row in read_offset_table(lake).filter(is_candidate).to_pylist():
        times[row["picture_id"]].add(datetime.fromisoformat(row["base_time"]) + timedelta(seconds=row["seconds"]))
    for match in matches:
        key = to_canonical_json([match.batch.name, match.file, match.picture_id])
        override = lake.store.get_record(CAPTURE_OVERRIDE_RECORD, key) or {}
        if "taken_at" in override:
            times[match.picture_id].add(datetime.fromisoformat(override["taken_at"]))
    manifest = read_manifest(lake.layout, "visits")
    if manifest and not manifest.find_corruption(lake.layout):
        published = manifest.read_table(lake.layout, "files", ["picture_id", "taken_at"])
        for row in published.filter(is_candidate).drop_null().to_pylist():
            times[row["picture_id"]].add(row["taken_at"])
    return times
