"""Generates a workspace of any size, filled with synthetic rows, that `vsfg run` considers up to date.

python -m benchmarks.large_lake fill SOURCE DIRECTORY [--crops 286000] [--batches 1000] [--dimensions N] [--no-files]
python -m benchmarks.large_lake finish WORKSPACE
python -m benchmarks.large_lake clone WORKSPACE COPY

SOURCE is a workspace that has been run on labelled photos. It provides the settings, the trained head, the crops'
pixels, and the features around which the synthetic ones are sampled. The partitioned tables are written directly, and
the unpartitioned assets are built by the real code. The photos are empty files, so they cannot be detected or cropped.

`fill` creates DIRECTORY/cards and the workspace DIRECTORY/lake. `finish` then builds the stale unpartitioned assets and
marks all batches as fresh, even if the code has changed. It can be interrupted and run again.
"""

import io
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer
from PIL import Image

from benchmarks.large_lake_rows import FRAME_HEIGHT, FRAME_WIDTH, SPECIES, START_TIME, SyntheticCards, sample_features
from vsfg_pipeline.lake.archive import Archive, iter_crop_images
from vsfg_pipeline.lake.batches import BATCH_RECORD, Batch
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.build_spec import BuildSpec, Phase
from vsfg_pipeline.lake.frame_copies import FrameCopies
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import Manifest, publish_manifest
from vsfg_pipeline.lake.store import get_utc_timestamp
from vsfg_pipeline.lake.tables import to_matrix, to_vector_column
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.curation.assets import duplicates
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.utils.hashing import compute_digest

NIGHTLY_SPECS = [
    spec for phase in Phase if phase != Phase.TRAINING for spec in BUILD_SPECS.values() if spec.phase == phase
]
_MTIME_NS = 1_750_000_000 * 10**9
_CANDIDATE_COUNT = 5
_FILES_SQL = f"""
SELECT batch, file, picture_id, 0, {_MTIME_NS}, 1, json_object(
    'camera_model', 'Synthetic', 'camera_serial', camera_serial, 'camera_time', strftime(camera_time, '%xT%X'),
    'camera_utc_offset', NULL, 'height', {FRAME_HEIGHT}, 'keywords', [], 'kind', 'photo', 'sidecar', NULL,
    'width', {FRAME_WIDTH}
) FROM frames ORDER BY ALL
"""
# Labels from review apply to a box. Labels from a sheet apply to the photo, so their box is null.
_LABELS_SQL = """
SELECT picture_id, CASE WHEN label_source = 'review' THEN COLUMNS('^[xywh]$') END,
       json_object('sex', ['female', 'male'][visit % 2 + 1], 'species', $species[species + 1]), label_source,
       CASE WHEN label_source = 'review' THEN '' ELSE 'labels.csv' END, $now, 'observer ' || visit % 3
FROM boxes WHERE is_primary AND label_source != '' ORDER BY frame_index
"""
_PAIRS_SQL = """
SELECT a.crop_id, b.crop_id AS other_id, 0 AS distance,
       CASE WHEN a.image_id = b.image_id THEN 0.1 ELSE 0.58 + hash(a.crop_id, b.crop_id) % 1000 / 250 END AS difference
FROM boxes a JOIN boxes b USING (visit)
WHERE a.is_primary AND b.is_primary AND a.sharpness <= b.sharpness AND a.frame_index != b.frame_index
"""
_KEPT_CROPS_SQL = "SELECT crop_id, sharpness, signature, image_id FROM boxes WHERE status = 'kept' ORDER BY crop_id"

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


@app.command("fill")
def fill_lake(
    source: Path, directory: Path, crops: int = 286_000, batches: int = 1000, dimensions: int = 0, files: bool = True
) -> None:
    """Create the lake. With `dimensions`, vectors are reduced to that length, and photos cannot be added or queried."""
    layout = WorkspaceLayout(directory.resolve() / "lake")
    source_lake = Lake(source)
    shutil.copytree(source_lake.layout.models, layout.models)
    shutil.copytree(source_lake.layout.config.parent, layout.config.parent)
    lake = open_workspace(layout.root)
    # A promotion decision from this week keeps training from being due.
    for kind in (registry.PROMOTION_RECORD, registry.PROMOTION_DECISION_RECORD):
        lake.store.put_records(kind, source_lake.store.get_records(kind))
    writer = _SyntheticLakeWriter(source_lake, lake, SyntheticCards(crops), dimensions)
    names = [f"batch-{index:04}" for index in range(batches)]
    options = {"folder_labels": False, "pattern": "{station}", "role": "both", "station": None}
    cards_directory = directory.resolve() / "cards"
    lake.store.put_records(
        BATCH_RECORD, {name: options | {"name": name, "folder": (cards_directory / name).as_posix()} for name in names}
    )
    writer.write_batches(files)
    writer.write_durable_state(files)


@app.command("finish")
def finish_lake(workspace: Path) -> None:
    """Build the stale unpartitioned assets, and mark the partitioned ones as fresh."""
    lake = Lake(workspace)
    for spec in NIGHTLY_SPECS:
        if spec.is_partitioned:
            mark_fresh(lake, spec)
        elif (result := execute_build(lake, spec, None)).recomputed:
            print(f"{spec.name}: {result.manifest.seconds:.1f} s", flush=True)


@app.command("clone")
def clone_workspace(workspace: Path, copy: Path) -> None:
    """Copy a workspace. Derived files are immutable, so they are hard-linked. The cards are shared."""
    shutil.copytree(workspace, copy, ignore=shutil.ignore_patterns("derived"))
    shutil.copytree(WorkspaceLayout(workspace).derived, WorkspaceLayout(copy).derived, copy_function=os.link)


def mark_fresh(lake: Lake, spec: BuildSpec) -> None:
    """Rewrite each manifest of `spec` with the current input versions."""
    resolver = StalenessResolver(lake)
    for manifest in resolver.list_manifests(spec.name):
        if (inputs := resolver.get_input_versions(spec, manifest.batch)) != manifest.inputs:
            publish_manifest(lake.layout, manifest.model_copy(update={"inputs": inputs}))


class _SyntheticLakeWriter:
    def __init__(self, source_lake: Lake, lake: Lake, cards: SyntheticCards, dimensions: int) -> None:
        self._source_lake, self._lake, self._cards, self._dimensions = source_lake, lake, cards, dimensions
        self._source_resolver = StalenessResolver(source_lake, scan_seconds=0)
        self._rng = np.random.default_rng(1)
        self._model = registry.load_model(lake, registry.get_serving_model(lake))
        self._examples = self._source_resolver.create_snapshot().query(
            "SELECT crop_id, dense_rank() OVER (ORDER BY species) - 1 AS species, vector"
            " FROM features.vectors JOIN labels.crops USING (crop_id) WHERE species IS NOT NULL ORDER BY crop_id"
        )
        self._features = to_matrix(self._examples["vector"])
        if dimensions:
            self._features = self._features @ np.linalg.svd(self._features, full_matrices=False)[2][:dimensions].T
        self._batch_frames: list[pa.Table] = []

    def write_batches(self, create_files: bool) -> None:
        batches, all_frames, all_boxes = self._lake.batches.list_all(), self._cards.frames, self._cards.boxes
        frame_offsets = np.linspace(0, len(all_frames), len(batches) + 1).astype(int)
        box_offsets = np.searchsorted(all_boxes["frame_index"].to_numpy(), frame_offsets)
        frame_copies = FrameCopies(self._lake)
        for index, batch in enumerate(batches):
            frames = _add_constants(all_frames[frame_offsets[index] : frame_offsets[index + 1]], batch=batch.name)
            self._batch_frames.append(frames)
            if create_files:
                _create_empty_files(batch.directory, frames["file"].to_pylist())
            boxes = all_boxes[box_offsets[index] : box_offsets[index + 1]]
            for asset, tables, counts in self._iter_batch_outputs(frames, boxes):
                self._publish_output(asset, batch, tables, counts)
            frame_copies.mark_backfilled(batch.name)  # Otherwise `vsfg run` would try to decode the empty files.

    def write_durable_state(self, create_files: bool) -> None:
        lake, cards, connection = self._lake, self._cards, duckdb.connect()
        connection.register("frames", pa.concat_tables(self._batch_frames))
        connection.register("boxes", cards.boxes)
        if create_files:
            file_rows = _iter_rows(connection.execute(_FILES_SQL))
            lake.store.execute_many("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", file_rows)
        lake.store.execute_many(
            "INSERT INTO decisions (kind, picture_id, x, y, w, h, value, source, origin, made_at, made_by)"
            " VALUES ('label', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            _iter_rows(connection.execute(_LABELS_SQL, {"species": SPECIES, "now": get_utc_timestamp()})),
        )
        start, end = START_TIME.item(), pc.max(cards.frames["camera_time"]).as_py()
        store_deployments(
            lake,
            (
                Deployment(f"D{index}", f"Station {index}", None, 50 + index / 1000, 4.5, "Europe/Brussels", start, end)
                for index in range(cards.station_count)
            ),
        )
        jpegs = map(_create_thumbnail, iter_crop_images(self._source_lake, self._examples["crop_id"].to_pylist()))
        images = [(zlib.crc32(jpeg), jpeg) for jpeg in jpegs]
        kept_crops = _iter_rows(connection.execute(_KEPT_CROPS_SQL))
        Archive(lake).execute_many(
            "INSERT INTO crops VALUES (?, ?, ?, ?, ?)",
            ((*columns, *images[image_id % len(images)]) for *columns, image_id in kept_crops),
        )
        # Publish pixel differences for the pairs within each visit. `duplicates` reuses them instead of measuring.
        pairs = connection.sql(_PAIRS_SQL).to_arrow_table()
        self._publish_output(duplicates.name, None, {"pairs": pairs}, {}, {"method": duplicates.code_version})

    def _iter_batch_outputs(
        self, frames: pa.Table, boxes: pa.Table
    ) -> Iterator[tuple[str, dict[str, pa.Table], dict[str, int]]]:
        """Yield the name, tables and counts of each partitioned asset."""
        photo_count, kept = len(frames), boxes.filter(pc.field("status") == "kept")
        frames = _add_constants(
            frames,
            kind="photo",
            status="ok",
            camera_model="Synthetic",
            frame_ms=0,
            recipe="synthetic",
            width=FRAME_WIDTH,
            height=FRAME_HEIGHT,
            outdated=False,
            keywords=pa.scalar([], pa.list_(pa.utf8())),
        )
        boxes = _add_constants(boxes, frame_ms=0, source="detector", vouched=False)
        yield "raw_media", {"files": frames}, {"found": photo_count, "ok": photo_count}
        yield "detections", {"frames": frames, "boxes": boxes}, {"frames": photo_count, "found": len(boxes)}
        yield "crops", {"crops": boxes}, {"found": len(boxes), "kept": len(kept), "dropped": len(boxes) - len(kept)}

        species, visits = kept["species"].to_numpy(), kept["visit"].to_numpy()
        features = sample_features(self._features, self._examples["species"].to_numpy(), species, visits, self._rng)
        if self._dimensions:
            embeddings = l2_normalize(features)
        else:
            embeddings = self._model.embed(features)
            # Training and the `unknown` test read the feature cache. A miss there would encode the thumbnails.
            cache_name = self._model.card.backbone.key
            get_cached_features(self._lake, cache_name, kept["crop_id"].to_pylist(), lambda _: features)
        for asset, vectors in (("features", features), ("embeddings", embeddings)):
            table = pa.table({"crop_id": kept["crop_id"], "vector": to_vector_column(vectors)})
            yield asset, {"vectors": table}, {"crops": len(kept), "dimensions": vectors.shape[1]}
        candidates = self._build_candidates(kept)
        yield "identifications", {"candidates": candidates}, {"crops": len(kept), "identified": len(kept)}
        yield "description_vectors", {}, {}

    def _build_candidates(self, crops: pa.Table) -> pa.Table:
        """Return `_CANDIDATE_COUNT` candidates per crop. The first is correct with probability 0.9."""
        rng, ranks, crop_rows = self._rng, np.arange(_CANDIDATE_COUNT), np.arange(len(crops)).repeat(_CANDIDATE_COUNT)
        top_species = crops["species"].to_numpy() + (rng.random(len(crops)) < 0.1)
        probabilities = -np.sort(-rng.dirichlet([3, 0.3, 0.1, 0.1, 0.1], len(crops))).round(4)
        familiarity = rng.random(len(crops)).round(4)[crop_rows]
        columns = {
            "crop_id": crops["crop_id"].take(crop_rows),
            "rank": np.tile(ranks + 1, len(crops)),
            "species": pa.array(SPECIES).take((top_species[:, None] + ranks).ravel() % len(SPECIES)),
            "probability": probabilities.ravel(),
            "familiarity": familiarity,
            "unknown": familiarity < 0.05,
            "accepted": (familiarity >= 0.05) & (probabilities[crop_rows, 0] >= 0.9),
        }
        return _add_constants(pa.table(columns), model=self._model.card.id)

    def _publish_output(
        self,
        asset: str,
        batch: Batch | None,
        tables: Mapping[str, pa.Table],
        counts: Mapping[str, int],
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        """Write `tables`, with nulls in missing columns. Other manifest fields are copied from the source lake."""
        spec, batch_name = BUILD_SPECS[asset], batch.name if batch else None
        template = self._source_resolver.list_manifests(asset)[0]
        context = BuildContext(self._lake, spec, batch, self._source_resolver.create_snapshot([]), {}, None)
        for table_spec in spec.tables:
            table = tables.get(table_spec.name, table_spec.schema.empty_table())
            defaults = {column.name: pa.scalar(None, column.type) for column in table_spec.columns}
            defaults["batch"] = batch_name
            missing = {name: value for name, value in defaults.items() if name not in table.schema.names}
            context.write_table(table_spec.name, _add_constants(table, **missing))
        overrides = {
            "batch": batch_name,
            "version": compute_digest([file.checksum for file in context.files.values()]),
            "inputs": {},
            "files": context.files,
            "facts": facts or template.facts,
            "counts": dict.fromkeys(template.counts, 0) | dict(counts),
            "finished": time.time(),
        }
        publish_manifest(self._lake.layout, Manifest.model_validate(template.model_dump() | overrides))


def _add_constants(table: pa.Table, **constants: Any) -> pa.Table:
    for name, value in constants.items():
        table = table.append_column(name, pa.repeat(value, len(table)))
    return table


def _iter_rows(result: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
    while rows := result.fetchmany(10_000):
        yield from rows


def _create_empty_files(directory: Path, files: Iterable[str]) -> None:
    paths = [directory / file for file in files]
    for parent in {path.parent for path in paths}:
        parent.mkdir(parents=True)
    for path in paths:
        os.close(os.open(path, os.O_CREAT))
        os.utime(path, ns=(_MTIME_NS, _MTIME_NS))


def _create_thumbnail(jpeg: bytes) -> bytes:
    buffer = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize((24, 24)).save(buffer, "JPEG", optimize=True)
    return buffer.getvalue()


if __name__ == "__main__":
    app()
