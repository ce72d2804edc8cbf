"""Build grids of similar crops. They come from a bounded pool, so the cost of a grid does not grow with the lake."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.tables import TEXT, to_matrix
from vsfg_pipeline.review.items import ReviewItem, ReviewPage
from vsfg_pipeline.review.lookalikes import UNLABELED, LookalikeSelector
from vsfg_pipeline.review.queues import build_tile
from vsfg_pipeline.review.session import ReviewSession

MAX_UNLABELED_IN_POOL = 3000
MAX_LABELED_IN_POOL = 3000
MAX_SUGGESTED_NAMES = 3
_UNKNOWN_LABEL = "unknown"

# The newest unlabeled crops, and labeled crops sampled round-robin across species.
_FILL_POOL_QUERY = """
CREATE OR REPLACE TEMP TABLE pool AS
(SELECT crop_id, batch, visit_id FROM unlabeled_crops SEMI JOIN embedded_batches USING (batch)
 ORDER BY is_recent DESC, taken_at DESC, crop_id LIMIT $1)
UNION ALL
(SELECT crop_id, batch, visit_id FROM current_boxes SEMI JOIN embedded_batches USING (batch)
 WHERE status = 'kept' AND label NOT NULL AND duplicate_of IS NULL
 ORDER BY row_number() OVER (PARTITION BY label ORDER BY crop_id), crop_id LIMIT $2)
"""
_POOL_VECTORS_QUERY = """
SELECT crop_id, hash(visit_id) AS visit_hash, vector FROM pool JOIN embeddings.vectors USING (crop_id, batch)
ORDER BY crop_id
"""
_UNLABELED_COUNTS_QUERY = """
SELECT count(*) AS total, count(*) FILTER (crop_id IN (SELECT crop_id FROM pool)) AS in_pool
FROM unlabeled_crops SEMI JOIN embedded_batches USING (batch)
"""
_POOL_LABELS_QUERY = """
SELECT CASE WHEN status = 'rejected' THEN 'blank' WHEN conflict OR label = 'person' THEN 'unknown' ELSE label END
       AS name, crop_id IN (SELECT crop_id FROM unlabeled_crops) AS is_pending
FROM pool_members JOIN current_boxes USING (crop_id) ORDER BY crop_id
"""
_TILES_QUERY = """
SELECT crop_id, picture_id, frame_ms, x, y, w, h, file, station, f.taken_at
FROM unlabeled_crops SEMI JOIN requested_crops USING (crop_id) JOIN frame_info f USING (picture_id, frame_ms)
"""


class GridBuilder:
    """Holds the pool of one session, and refills it as its unlabeled crops run out."""

    def __init__(self, session: ReviewSession) -> None:
        self._session = session
        self._crop_ids: list[str] = []
        self._selector: LookalikeSelector | None = None
        # During a model change, batches have vectors of different models. Only the most common model's are used.
        manifests = session.snapshot.list_manifests("embeddings")
        models = Counter(manifest.facts["model"] for manifest in manifests)
        batches = [manifest.batch for manifest in manifests if manifest.facts["model"] == models.most_common(1)[0][0]]
        embedded_batches = pa.table({"batch": pa.array(batches, TEXT)})
        session.fetch_rows("CREATE TEMP TABLE pool (crop_id TEXT)", embedded_batches=embedded_batches)

    def build_next_page(self, skipped: Mapping[str, Sequence[str]]) -> ReviewPage:
        """Return a page with the next grid. `skipped` maps the crop ids to show last to their excluded species."""
        with self._session.lock_current():
            (counts,) = self._session.fetch_rows(_UNLABELED_COUNTS_QUERY)
            if counts["in_pool"] < min(counts["total"], MAX_UNLABELED_IN_POOL // 2):
                self._fill_pool()
            items = [self._build_item(self._selector, skipped)] if self._selector and counts["total"] else []
        return ReviewPage(total=counts["total"], offset=0, items=[item for item in items if item.tiles])

    def _fill_pool(self) -> None:
        self._session.fetch_rows(_FILL_POOL_QUERY, MAX_UNLABELED_IN_POOL, MAX_LABELED_IN_POOL)
        pool = self._session.snapshot.query(_POOL_VECTORS_QUERY)
        self._crop_ids = pool["crop_id"].to_pylist()
        self._session.snapshot.connection.register("pool_members", pool.select(["crop_id"]))
        self._selector = LookalikeSelector(to_matrix(pool["vector"]), pool["visit_hash"].to_numpy()) if pool else None

    def _build_item(self, selector: LookalikeSelector, skipped: Mapping[str, Sequence[str]]) -> ReviewItem:
        pool_labels = self._session.snapshot.query(_POOL_LABELS_QUERY)
        is_pending, labels = pool_labels["is_pending"].to_numpy(), pool_labels["name"].to_pylist()
        if not is_pending.any():
            return ReviewItem(tiles=[])
        class_names = sorted({*labels, _UNKNOWN_LABEL} - {None})
        class_ids = {name: index for index, name in enumerate(class_names)}
        proposal = selector.propose_grid(
            np.array([class_ids.get(label, UNLABELED) for label in labels]),
            is_pending,
            class_ids[_UNKNOWN_LABEL],
            {
                row: [class_ids.get(name, UNLABELED) for name in skipped[crop_id]]
                for row, crop_id in enumerate(self._crop_ids)
                if crop_id in skipped
            },
            self._session.lake.settings.review.grid_size,
        )
        crop_ids = [self._crop_ids[row] for row in proposal.rows]
        rows = self._session.fetch_rows(_TILES_QUERY, requested_crops=pa.table({"crop_id": crop_ids}))
        tiles_by_crop = {row["crop_id"]: build_tile(row) for row in rows}
        tiles = [tiles_by_crop[crop_id] for crop_id in crop_ids]
        ranked_names = [class_names[class_id] for class_id in proposal.ranked_classes]
        if proposal.predictions is not None:
            for tile, class_id in zip(tiles, proposal.predictions, strict=True):
                tile.suggestion = class_names[class_id]
            tiles.sort(key=lambda tile: ranked_names.index(tile.suggestion))
        return ReviewItem(tiles=tiles, names=ranked_names[:MAX_SUGGESTED_NAMES], unknown=proposal.predictions is None)
