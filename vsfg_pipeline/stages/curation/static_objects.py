"""Builds the `static_objects` asset: crops at one position (a spot) whose pixels are unchanged hours later.

A bird on a nest or a perch also repeats its box, but not its exact texture.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import IncrementalScope
from vsfg_pipeline.stages.curation.crop_comparison import CropComparator, compute_texture_correlation
from vsfg_pipeline.stages.curation.queries import (
    SQL_DIRECTORY,
    extract_boxes,
    read_previous_measurements,
    record_changed_crops,
    run_script,
)
from vsfg_pipeline.taxonomy.names import MISSPELLING_KIND, NameResolver, RawTaxonName, get_label_versions
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box, compute_pairwise_iou

_SAME_SPOT_IOU = 0.7
_GRID_STEP = 0.03
_MAX_SPOTS_PER_VIEW = 100
_SAMPLE_SIZE = 8

_CREATE_CANDIDATES = """
-- One row per kept crop with a reliable time. `view` identifies the camera, and day or infrared mode. A large box is
-- excluded, because it is mostly background, which is the same with or without a subject.
CREATE TEMP TABLE candidate_crops AS
WITH timed_files AS (
    SELECT picture_id, batch, file, taken_at,
           hash(station, camera, CASE WHEN station IS NULL THEN (batch, parse_dirpath(file)) END) AS camera
    FROM visits.files WHERE NOT is_copy AND taken_at IS NOT NULL AND time_flag IS DISTINCT FROM 'clock reset'
), repeated_pictures AS (
    SELECT picture_id FROM timed_files GROUP BY ALL HAVING count(*) > 1
), earliest_files AS (
    FROM timed_files ANTI JOIN repeated_pictures USING (picture_id)
    UNION ALL (
        SELECT DISTINCT ON (picture_id) * FROM timed_files SEMI JOIN repeated_pictures USING (picture_id)
        ORDER BY taken_at, batch, file
    )
)
SELECT crop_id, x, y, w, h, width, height, taken_at, hash(camera, infrared) AS view
FROM batch_ledger.crops JOIN batch_ledger.frames USING (picture_id, frame_ms) JOIN earliest_files USING (picture_id)
WHERE status = 'kept' AND w * h < 0.25;

-- One row per view, with a hash of its crops.
CREATE TEMP TABLE view_fingerprints AS
SELECT view, hash(sum(hash(*COLUMNS(*)))) AS fingerprint FROM candidate_crops GROUP BY view;

-- One row per comparison, and a row of nulls that records a view as processed. The memo stores this table.
CREATE TEMP TABLE view_results (fingerprint UBIGINT, crop_id TEXT, other_id TEXT, spot_id TEXT, likeness DOUBLE);
"""
# Views are independent, so a view with an unchanged fingerprint keeps its comparisons.
_INSERT_CACHED_RESULTS = "INSERT INTO view_results FROM memo SEMI JOIN view_fingerprints USING (fingerprint)"
# One row per crop of a view that has no cached results.
_CREATE_PENDING_CROPS = """
CREATE TEMP TABLE pending_crops AS
SELECT row_number() OVER (ORDER BY view, taken_at, crop_id) - 1 AS row, *
FROM candidate_crops JOIN (FROM view_fingerprints ANTI JOIN view_results USING (fingerprint)) USING (view)
"""
_INSERT_NEW_RESULTS = """
INSERT INTO view_results
SELECT DISTINCT fingerprint, m.crop_id, other_id, spot_id, likeness
FROM pending_crops LEFT JOIN measured_pairs m USING (row);
CREATE TEMP VIEW comparisons AS FROM view_results WHERE crop_id NOT NULL;
"""
# One row per unchanged crop of a spot in which at least `min_frames` ($2) crops, and half of all, are unchanged.
_STATIC_CROPS_QUERY = """
SELECT DISTINCT crop_id, picture_id, frame_ms, x, y, w, h, spot_id AS spot
FROM batch_ledger.crops JOIN (
    SELECT crop_id, spot_id, max(likeness) >= $1 AS is_unchanged FROM comparisons GROUP BY crop_id, spot_id
    QUALIFY sum(is_unchanged::INT) OVER (PARTITION BY spot_id) >= greatest($2, count(*) OVER (PARTITION BY spot_id) / 2)
) USING (crop_id)
WHERE is_unchanged AND NOT vouched
"""


def build_static_objects(context: BuildContext) -> None:
    snapshot, settings = context.upstream, context.settings.static
    snapshot.query(_CREATE_CANDIDATES)
    if not (scope := IncrementalScope(context, handled_inputs=get_label_versions(context.lake))).full_rebuild:
        snapshot.query(_INSERT_CACHED_RESULTS, memo=scope.memo)
    snapshot.query(_CREATE_PENDING_CROPS)
    snapshot.query(_INSERT_NEW_RESULTS, measured_pairs=_compare_spot_crops(context))
    static_crops = _exclude_labelled_crops(
        context, snapshot.query(_STATIC_CROPS_QUERY, (settings.min_likeness, settings.min_frames))
    )
    context.write_table("crops", static_crops)
    context.write_table("compared", snapshot.query("FROM comparisons"))
    record_changed_crops(context, "crops", static_crops, memo=snapshot.query("FROM view_results"))

    object_count = len(static_crops["spot"].unique())
    context.counts = {"static crops": len(static_crops), "static objects": object_count}
    if object_count:
        context.notes.append(
            f"{len(static_crops)} crops of {object_count} unmoving object(s) are excluded from training and search. "
            "List them with `vsfg sql \"SELECT path FROM crops WHERE status = 'static'\"`."
        )


def _compare_spot_crops(context: BuildContext) -> pa.Table:
    """Find the spots among `pending_crops`, and return the measured pairs of their crops."""
    snapshot, settings = context.upstream, context.settings.static
    crops = snapshot.query("FROM pending_crops ORDER BY row")
    spots = find_spots(crops["view"].to_numpy(), extract_boxes(crops), settings.min_frames)
    run_script(
        snapshot,
        SQL_DIRECTORY / "static_comparisons.sql",
        crop_spots=pa.table({"row": np.arange(len(crops)), "spot": spots}),
        previous_comparisons=read_previous_measurements(context, "compared"),
        min_hours=settings.min_hours,
    )

    # Most spots are perches. A sample of each spot shows that, so its other crops are never decoded.
    comparator = CropComparator(context.lake, crops)
    sample = _measure_pairs(
        comparator,
        snapshot.query("FROM planned_comparisons WHERE sample_rank <= ? ORDER BY other_row", (_SAMPLE_SIZE,)),
    )
    remaining = snapshot.query(
        "FROM planned_comparisons WHERE sample_rank > ? AND spot_id IN ("
        "  SELECT spot_id FROM sample WHERE likeness >= ? GROUP BY ALL HAVING count(DISTINCT row) >= 2"
        ") ORDER BY row",
        (_SAMPLE_SIZE, settings.min_likeness),
        sample=sample,
    )
    return pa.concat_tables([sample, _measure_pairs(comparator, remaining)])


def find_spots(views: np.ndarray, boxes: np.ndarray, min_frames: int) -> np.ndarray:
    """For rows sorted by view, return the first row of each row's spot, or -1 if it has under `min_frames` rows."""
    spots = np.full(len(views), -1)
    for rows in np.split(np.arange(len(views)), np.flatnonzero(views[1:] != views[:-1]) + 1):
        if len(rows) < min_frames:
            continue
        view_boxes = np.asfortranarray(boxes[rows])
        cells = np.round(view_boxes / _GRID_STEP) @ 64.0 ** np.arange(4)
        _, cell_indices, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        is_unassigned = np.ones(len(rows), bool)
        # The most populated cells of a coarse grid seed the spots. A jittering box spans several cells.
        for cell in np.argsort(-sizes, kind="stable")[: min((sizes >= min_frames / 8).sum(), _MAX_SPOTS_PER_VIEW)]:
            if (seeds := rows[is_unassigned & (cell_indices == cell)]).size:
                is_near = is_unassigned & (
                    compute_pairwise_iou(view_boxes, np.median(boxes[seeds], axis=0)) >= _SAME_SPOT_IOU
                )
                if is_near.sum() >= min_frames:
                    spots[rows[is_near]] = rows[is_near][0]
                    is_unassigned &= ~is_near
    return spots


def _measure_pairs(comparator: CropComparator, pairs: pa.Table) -> pa.Table:
    """Return `pairs` with every null `likeness` measured."""
    rows, other_rows, values = (pairs[name].to_numpy().copy() for name in ("row", "other_row", "likeness"))
    is_new = np.isnan(values)
    values[is_new] = comparator.compare(
        compute_texture_correlation, np.column_stack([rows, other_rows])[is_new], "Looking for static objects"
    )
    return pairs.drop_columns("likeness").append_column("likeness", pa.array(values))


def _exclude_labelled_crops(context: BuildContext, static_crops: pa.Table) -> pa.Table:
    """Exclude the crops that a label's box matches. A label on a frame matches only a crop of the whole frame."""
    labels = context.lake.decisions.list_for_pictures("label", static_crops["picture_id"].unique().to_pylist())
    resolver = NameResolver(context.lake, {})
    labels_by_picture = defaultdict(list)
    for _, label, *_ in labels:
        value = label.value
        taxon = resolver.resolve(RawTaxonName(value.get("species", ""), value.get("scientific_name", "")))
        if taxon.kind in ("species", "other", MISSPELLING_KIND) and "burst" not in value:
            labels_by_picture[label.picture_id].append(label)

    def is_labelled(crop: dict[str, Any]) -> bool:
        return any(
            Box.from_row(crop) == FULL_FRAME if label.box is None else label.box.compute_iou(Box.from_row(crop)) >= 0.5
            for label in labels_by_picture[crop["picture_id"]]
            if label.frame_ms in (None, crop["frame_ms"])
        )

    return (
        static_crops.filter(pa.array([not is_labelled(crop) for crop in static_crops.to_pylist()], pa.bool_()))
        if labels_by_picture
        else static_crops
    )
