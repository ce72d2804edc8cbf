"""Builds and loads the species gallery, which contains only labelled crops."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from safetensors.numpy import load, save

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.species_scoring import CALIBRATION_CROPS, MAX_CROPS_PER_SPECIES, SpeciesGallery, fit_gallery
from vsfg_pipeline.stages.embedding.features import get_common_embeddings
from vsfg_pipeline.stages.indexing.vectors import iter_vector_chunks
from vsfg_pipeline.utils.hashing import compute_digest

GALLERY_FILENAME = "gallery.safetensors"
_FIT_DIGEST_FACT = "fitted on"
_FIT_VECTORS_FILENAME = "drawn_from.safetensors"  # Cached, so that the next build reads only new vectors.

# Query crops are excluded. A crop that is not trainable is used only if its species has no trainable crop.
_MEMBERS_SQL = """
CREATE TEMP TABLE members AS
SELECT c.crop_id, c.batch, l.species, coalesce(s.group_id, c.crop_id) AS group_id,
       c.picture_id NOT IN (FROM trained_on) AS unseen
FROM marked_crops c
JOIN labels.crops l USING (crop_id)
SEMI JOIN embedded USING (batch)
LEFT JOIN splits.crops s USING (crop_id)
WHERE c.status = 'kept' AND l.species IS NOT NULL AND NOT c.held_out AND s.split IS DISTINCT FROM 'query'
QUALIFY (c.trainable OR NOT bool_or(c.trainable) OVER (PARTITION BY l.species))
    AND row_number() OVER (
        PARTITION BY coalesce(c.duplicate_of, c.crop_id) ORDER BY c.duplicate_of IS NOT NULL, c.crop_id
    ) = 1
"""
# Vectors are read only for the crops within the per-species limit and for the calibration crops.
_SELECTED_SQL = f"""
WITH ranked AS (
    SELECT *, row_number() OVER (PARTITION BY species, group_id ORDER BY crop_id) AS group_rank FROM members
), selected AS (
    FROM ranked
    QUALIFY row_number() OVER (PARTITION BY species ORDER BY group_rank, crop_id) <= {MAX_CROPS_PER_SPECIES}
        OR (unseen AND row_number() OVER (PARTITION BY unseen ORDER BY group_rank, crop_id) <= {CALIBRATION_CROPS})
)
SELECT crop_id, batch, species, group_id, unseen FROM selected ORDER BY crop_id
"""


def load_gallery(layout: WorkspaceLayout, manifest: Manifest) -> SpeciesGallery | None:
    """Return the gallery of `manifest`, or None if no crop is labelled."""
    if GALLERY_FILENAME not in manifest.files:
        return None
    return _read_gallery(manifest.get_path(layout, GALLERY_FILENAME), tuple(manifest.facts["species"]))


@lru_cache(maxsize=1)
def _read_gallery(path: Path, species: tuple[str, ...]) -> SpeciesGallery:
    """Read a gallery once for all batches of a run. `path` is content-addressed, so the cache cannot be stale."""
    return SpeciesGallery.from_arrays(species, load(path.read_bytes()))


def _load_vectors(context: BuildContext, selected: pa.Table, previous: Manifest | None) -> tuple[pa.Table, np.ndarray]:
    """Return the rows of `selected` that have embeddings, and their vectors. Batches are read only for new crops."""
    layout, parts, missing = context.lake.layout, [], selected
    crop_ids: list[str] = []
    if previous:
        cached = load(previous.get_path(layout, _FIT_VECTORS_FILENAME).read_bytes())
        crop_ids, parts = cached["crop_ids"].tobytes().decode().split(), [cached["vectors"]]
        missing = selected.filter(~pc.field("crop_id").isin(crop_ids))
    by_batch, selections = missing.group_by("batch").aggregate([("crop_id", "list")]).to_pydict(), []
    missing_by_batch = dict(zip(by_batch["batch"], by_batch["crop_id_list"], strict=True))
    for manifest in context.upstream.list_manifests("embeddings"):
        if manifest.batch in missing_by_batch:
            batch_crop_ids = manifest.read_table(layout, "vectors", ["crop_id"])["crop_id"]
            rows = np.flatnonzero(pc.is_in(batch_crop_ids, pa.array(missing_by_batch[manifest.batch])))
            selections.append((manifest, rows))
            crop_ids += batch_crop_ids.take(rows).to_pylist()
    vectors = np.concatenate([*parts, *iter_vector_chunks(layout, selections)] or [np.empty((0, 0), np.float16)])
    indices = pc.index_in(selected["crop_id"], pa.array(crop_ids, pa.string()))
    return selected.filter(indices.is_valid()), vectors[indices.drop_null().to_numpy()]


def _write_gallery(context: BuildContext, selected: pa.Table, previous: Manifest | None) -> pa.ChunkedArray:
    """Write the gallery and return its crop ids in order. Reuse the files of `previous` if the inputs are equal."""
    selected, vectors = _load_vectors(context, selected, previous)
    if not selected:
        return selected["crop_id"]
    columns = selected.drop_columns("batch").to_pydict()
    context.facts[_FIT_DIGEST_FACT] = compute_digest(columns, context.spec.code_version)
    if previous and previous.facts[_FIT_DIGEST_FACT] == context.facts[_FIT_DIGEST_FACT]:
        context.files = {name: previous.files[name] for name in (GALLERY_FILENAME, _FIT_VECTORS_FILENAME)}
        gallery = _read_gallery(
            previous.get_path(context.lake.layout, GALLERY_FILENAME), tuple(previous.facts["species"])
        )
    else:
        gallery = fit_gallery(vectors.astype(np.float32), columns["species"], columns["group_id"], columns["unseen"])
        fit_vectors = {"crop_ids": np.frombuffer(" ".join(columns["crop_id"]).encode(), np.uint8), "vectors": vectors}
        for name, arrays in ((GALLERY_FILENAME, gallery.to_arrays()), (_FIT_VECTORS_FILENAME, fit_vectors)):
            with context.create_file(name) as path:
                path.write_bytes(save(arrays))
    context.facts["species"] = gallery.species
    return selected["crop_id"].take(gallery.rows)


def build_gallery(context: BuildContext) -> None:
    model, manifests = get_common_embeddings(context)
    card = registry.get_card(context.lake, model)
    trained_on = pa.array(registry.load_training_picture_ids(context.lake, card), pa.string())
    embedded = pa.table({"batch": pa.array([manifest.batch for manifest in manifests], pa.string())})
    context.upstream.query(_MEMBERS_SQL, trained_on=pa.table({"picture_id": trained_on}), embedded=embedded)
    context.facts = {"model": model, "card": card.dump_for_loading(), "species": []}
    previous = context.previous
    reusable = previous and previous.facts["model"] == model and _FIT_VECTORS_FILENAME in previous.files
    crop_ids = _write_gallery(context, context.upstream.query(_SELECTED_SQL), previous if reusable else None)
    positions = pa.table({"crop_id": crop_ids, "position": np.arange(len(crop_ids))})
    context.write_table(
        "members",
        members := context.upstream.query("FROM members LEFT JOIN positions USING (crop_id)", positions=positions),
    )
    context.counts = {"labelled crops": len(members), "species": len(context.facts["species"]), "model": model}
