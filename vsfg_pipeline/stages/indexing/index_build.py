"""Updates the index from the embeddings: appends a segment where possible, and otherwise rebuilds it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.embedding.features import get_common_embeddings
from vsfg_pipeline.stages.indexing.assets import SEARCHED_BATCHES_INPUT
from vsfg_pipeline.stages.indexing.faiss_index import (
    FULL_VECTORS_FILENAME,
    SEGMENT_SUFFIX,
    SHORTLIST_FACT,
    SegmentedIndex,
    build_exact_segment,
    is_quantized,
    list_index_files,
    write_segment,
)
from vsfg_pipeline.stages.indexing.index_tuning import (
    DRIFT_QUERIES,
    create_index,
    get_factory_string,
    measure_recall,
    sample_indices,
    tune_index,
)
from vsfg_pipeline.stages.indexing.recall_check import APPENDED_RECALL_COUNT, RECALL_COUNT, format_recall_warning
from vsfg_pipeline.stages.indexing.vectors import load_embeddings, spool_vectors

MAX_APPENDS = 30  # Forces a rebuild when no weekly schedule runs.
MAX_REMOVED_FRACTION = 0.2
RECALL_DRIFT_TOLERANCE = 0.01  # Exceeds the sampling error of the recall over DRIFT_QUERIES.

# Keys of the manifest's facts and counts. The values are stored.
_BASE_SIZE_FACT = "built with"
_PROBES_COUNT = "lists probed"
_DRIFT_QUERIES_COUNT = "new crops tried"
_REMOVED_COUNT = "left the lake"
_REBUILD_REASON_COUNT = "rebuilt because"

_BATCHES_FILENAME = "batches.parquet"  # Each batch's ids, so that an unchanged batch is not read.
_BATCHES_SCHEMA = pa.schema([("batch", pa.string()), ("version", pa.string()), ("ids", pa.list_(pa.int64()))])

CropVectorLookup = Callable[[list[str]], np.ndarray]
"""Returns the vectors of the given crop ids."""


class _IndexContents(NamedTuple):
    """The crops that the updated index contains."""

    crop_ids: pa.Array
    """Ordered by index id."""
    live: np.ndarray
    batches: pa.Table
    new_rows: list[tuple[Manifest, np.ndarray]]
    """Each batch that has vectors to add, with their row indices."""
    added_count: int


def build_faiss_index(context: BuildContext) -> None:
    model, manifests = get_common_embeddings(context)
    embedding_model = registry.load_model(context.lake, registry.get_card(context.lake, model))
    index_vectors(context, model, manifests, partial(load_embeddings, context.lake, embedding_model))


def index_vectors(
    context: BuildContext, model: str, manifests: Sequence[Manifest], load_vectors: CropVectorLookup
) -> None:
    """Index the `vectors` table of each searched batch's manifest."""
    searched = {batch.name for batch in context.lake.batches.list_all() if batch.is_searched}
    manifests = [manifest for manifest in manifests if manifest.batch in searched]
    reason = None
    if previous := _get_appendable_manifest(context, model):
        contents = _plan_contents(context, manifests, previous)
        reason = _get_rebuild_reason(context, previous, contents) or _try_append(
            context, previous, contents, load_vectors
        )
    if reason or not previous:
        contents = _plan_contents(context, manifests, None)
        _rebuild_index(context, contents)
    if reason:
        context.counts[_REBUILD_REASON_COUNT] = reason

    crop_ids, live = contents.crop_ids, contents.live
    context.write_table("ids", pa.table({"id": np.arange(len(crop_ids)), "crop_id": crop_ids, "live": live}))
    with context.create_file(_BATCHES_FILENAME) as path, path.open("wb") as file:
        pq.write_table(contents.batches, file, compression="zstd", use_dictionary=False, write_page_checksum=True)
    context.facts["model"] = model
    context.counts |= {
        "vectors": int(live.sum()),
        "added": contents.added_count,
        _REMOVED_COUNT: int((~live).sum()),
        "kind": context.facts["kind"] or "empty",
        "model": model,
    }
    if warning := format_recall_warning(context.counts, context.settings.index):
        context.notes.append(warning)


def _get_appendable_manifest(context: BuildContext, model: str) -> Manifest | None:
    """Return the previous manifest if the set of crops is the only input that has changed."""
    previous = context.previous
    if not previous or not previous.facts["kind"] or previous.facts["model"] != model:
        return None
    crop_inputs = (*context.spec.upstream, SEARCHED_BATCHES_INPUT)
    is_unchanged = all(
        previous.inputs.get(name) == version for name, version in context.inputs.items() if name not in crop_inputs
    )
    return previous if is_unchanged else None


def _plan_contents(context: BuildContext, manifests: Sequence[Manifest], previous: Manifest | None) -> _IndexContents:
    """Assign index ids. An indexed crop keeps its id; a new crop gets the next one, even if several batches hold it."""
    layout, versions = context.lake.layout, {manifest.batch: manifest.version for manifest in manifests}
    indexed_ids, unchanged = pa.chunked_array([], pa.string()), _BATCHES_SCHEMA.empty_table()
    if previous:
        indexed_ids = previous.read_table(layout, "ids", ["crop_id"])["crop_id"]
        previous_batches = previous.read_table(layout, "batches")
        previous_versions = zip(
            previous_batches["batch"].to_pylist(), previous_batches["version"].to_pylist(), strict=True
        )
        unchanged = previous_batches.filter(
            pa.array([versions.get(batch) == version for batch, version in previous_versions], pa.bool_())
        )
    unchanged_names = set(unchanged["batch"].to_pylist())
    changed = [
        (manifest, manifest.read_table(layout, "vectors", ["crop_id"])["crop_id"])
        for manifest in manifests
        if manifest.batch not in unchanged_names
    ]

    all_ids = pa.chunked_array(
        [*indexed_ids.chunks, *(chunk for _, ids in changed for chunk in ids.chunks)], pa.string()
    )
    encoded = all_ids.combine_chunks().dictionary_encode()  # Assigns ids in order of first appearance.
    _, *ids_of_changed, _ = np.split(
        encoded.indices.to_numpy(), np.cumsum([len(indexed_ids), *(len(ids) for _, ids in changed)])
    )
    rows, new_rows, next_id = [], [], len(indexed_ids)
    for (manifest, _), ids in zip(changed, ids_of_changed, strict=True):
        rows.append({"batch": manifest.batch, "version": manifest.version, "ids": ids})
        if len(new := np.flatnonzero(ids >= next_id)):
            new_rows.append((manifest, new))
            next_id += len(new)
    batches = pa.concat_tables([unchanged, pa.Table.from_pylist(rows, _BATCHES_SCHEMA)]).sort_by("batch")
    live = np.zeros(next_id, bool)
    live[pc.list_flatten(batches["ids"]).to_numpy()] = True
    return _IndexContents(encoded.dictionary, live, batches, new_rows, next_id - len(indexed_ids))


def _get_rebuild_reason(context: BuildContext, previous: Manifest, contents: _IndexContents) -> str | None:
    """Return why the index of `previous` must be rebuilt for `contents`, or None if an append suffices."""
    settings, live = context.settings.index, contents.live
    if previous.facts["kind"] == "Flat":
        if get_factory_string(int(live.sum()), 1, settings) != "Flat":
            return "there are too many vectors for exact search"
    elif len(live) - previous.facts[_BASE_SIZE_FACT] > settings.exact_up_to:
        return "too many vectors were appended"  # Appended vectors are searched exhaustively.
    elif 1 - live.mean() > MAX_REMOVED_FRACTION:
        return "too many vectors were removed"
    return "it has changed many times" if previous.facts["appended"] >= MAX_APPENDS else None


def _try_append(
    context: BuildContext, previous: Manifest, contents: _IndexContents, load_vectors: CropVectorLookup
) -> str | None:
    """Append the new vectors and return None, or return a rebuild reason if the recall for new vectors has dropped."""
    counts = {
        name: previous.counts[name]
        for name in (RECALL_COUNT, _PROBES_COUNT, APPENDED_RECALL_COUNT, _DRIFT_QUERIES_COUNT)
        if name in previous.counts
    }
    context.files = list_index_files(previous)
    if contents.added_count:
        with spool_vectors(context.lake.layout, contents.new_rows) as vectors:
            segment = build_exact_segment(vectors)
        if previous.facts["kind"] != "Flat":
            index = SegmentedIndex.open(
                context.lake.layout, previous, lambda ids: load_vectors(contents.crop_ids.take(ids).to_pylist())
            )
            query_ids = index.size + sample_indices(contents.added_count, DRIFT_QUERIES)
            recall = measure_recall(index.append_segment(segment), query_ids, contents.live)
            previous_count = int(counts.get(_DRIFT_QUERIES_COUNT, 0))
            total = recall * len(query_ids) + float(counts.get(APPENDED_RECALL_COUNT, 0)) * previous_count
            recall = round(total / (len(query_ids) + previous_count), 4)
            counts |= {APPENDED_RECALL_COUNT: recall, _DRIFT_QUERIES_COUNT: len(query_ids) + previous_count}
            expected = min(float(counts[RECALL_COUNT]), context.settings.index.recall)
            if len(query_ids) + previous_count >= DRIFT_QUERIES and recall < expected - RECALL_DRIFT_TOLERANCE:
                return f"its recall for new crops fell to {recall:.1%}"
        with context.create_file(
            f"{sum(name.endswith(SEGMENT_SUFFIX) for name in context.files):03}{SEGMENT_SUFFIX}"
        ) as path:
            write_segment(segment, path)
    removed = (~contents.live).sum() > int(previous.counts[_REMOVED_COUNT])
    context.facts = previous.facts | {"appended": previous.facts["appended"] + bool(contents.added_count or removed)}
    context.counts = {"work": "append", **counts}
    return None


def _rebuild_index(context: BuildContext, contents: _IndexContents) -> None:
    settings = context.settings.index
    context.files, context.counts = {}, {"work": "rebuild", RECALL_COUNT: 1.0}
    context.facts = {"kind": None, "appended": 0, _BASE_SIZE_FACT: contents.added_count}
    if not contents.added_count:
        return
    with spool_vectors(context.lake.layout, contents.new_rows) as vectors:
        context.facts["kind"] = kind = get_factory_string(len(vectors), vectors.shape[1], settings)
        index = create_index(vectors, kind)
        (segment,) = index.segments
        if kind != "Flat":
            context.counts |= {
                RECALL_COUNT: round(tune_index(index, vectors, settings), 4),
                _PROBES_COUNT: segment.nprobe,
            }
        if is_quantized(segment):
            context.facts[SHORTLIST_FACT] = index.shortlist
        if is_quantized(segment) and settings.kind == "auto":
            with context.create_file(FULL_VECTORS_FILENAME) as path:
                path.write_bytes(vectors.data)
    with context.create_file(f"000{SEGMENT_SUFFIX}") as path:
        write_segment(segment, path)
