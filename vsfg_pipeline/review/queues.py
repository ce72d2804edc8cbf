"""Count the items in each review queue, and read one page of a queue."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

import pyarrow as pa

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.lake.tables import TEXT
from vsfg_pipeline.review.items import QueueName, ReviewItem, ReviewPage, TargetPayload, Tile
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.search.answers import Answer, Candidate
from vsfg_pipeline.search.queries import Filters, Query
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.labels.privacy import PrivacyState
from vsfg_pipeline.utils.geometry import Box

MAX_TILES = 5000
_VISIT_QUEUES = ("recent", "earlier")
_QUEUES_WITH_CANDIDATES = (*_VISIT_QUEUES, "unknowns", "doubts", "conflicts", "unpinned")

_COUNTS_QUERY = """
SELECT queue, CASE queue WHEN 'empty' THEN count(*) ELSE count(DISTINCT item) END AS item_count
FROM queue_tiles GROUP BY queue
UNION ALL SELECT 'lookalikes', count(*) FROM unlabeled_crops
"""
_TOTAL_QUERY = "SELECT count(DISTINCT item) AS total FROM queue_tiles WHERE queue = ?"
_ITEMS_QUERY = (
    "SELECT item FROM queue_tiles WHERE queue = ? GROUP BY item ORDER BY min(sort_key), item LIMIT ? OFFSET ?"
)
# Minority predictions and low probabilities sort first, so they are shown when an item has more tiles than fit.
_TILES_QUERY = """
WITH page_tiles AS MATERIALIZED (FROM queue_tiles SEMI JOIN requested_items USING (item) WHERE queue = $1),
page_boxes AS MATERIALIZED (FROM current_boxes SEMI JOIN page_tiles USING (picture_id))
SELECT t.*, b.x, b.y, b.w, b.h, b.label, b.predicted_species AS suggestion, b.is_unknown IS TRUE AS unknown,
       f.file, f.station, f.taken_at, (
    SELECT arg_max([x, y, w, h], score) FROM page_boxes p
    WHERE t.crop_id IS NULL AND p.picture_id = t.picture_id AND p.frame_ms = f.frame_ms AND status = 'weak'
) AS hint
FROM page_tiles t
LEFT JOIN page_boxes b USING (crop_id)
JOIN frame_info f ON f.picture_id = t.picture_id AND f.frame_ms = coalesce(t.frame_ms, f.frame_ms)
QUALIFY t.frame_ms NOT NULL OR f.frame_ms = min(f.frame_ms) OVER (PARTITION BY t.picture_id)
ORDER BY count(*) OVER (PARTITION BY item, b.predicted_species), CASE WHEN $1 != 'static' THEN b.probability END,
         t.sort_key, t.crop_id, t.picture_id
"""


def count_queue_items(session: ReviewSession) -> dict[str, int]:
    """Return the item count of each queue. For `empty` it counts frames, and for `lookalikes` crops."""
    with session.lock_current():
        rows = session.fetch_rows(_COUNTS_QUERY)
    return dict.fromkeys(get_args(QueueName), 0) | {row["queue"]: row["item_count"] for row in rows}


def get_queue_page(
    session: ReviewSession, queue: QueueName, offset: int = 0, limit: int = 1, searcher: Searcher | None = None
) -> ReviewPage:
    """Return up to `limit` items of `queue`. An `offset` past the end wraps to 0, where the skipped items are.

    Without a `searcher`, the items have no candidates.
    """
    with session.lock_current():
        total = session.fetch_rows(_TOTAL_QUERY, queue)[0]["total"]
        offset = offset if offset < total else 0
        rows_by_item: dict[str, list[dict[str, Any]]] = {
            row["item"]: [] for row in session.fetch_rows(_ITEMS_QUERY, queue, limit, offset)
        }
        requested_items = pa.table({"item": pa.array(rows_by_item, TEXT)})
        for row in session.fetch_rows(_TILES_QUERY, queue, requested_items=requested_items):
            rows_by_item[row["item"]].append(row)
        privacy = session.privacy
    items = [_build_item(queue, rows[:MAX_TILES], session.lake.settings, searcher) for rows in rows_by_item.values()]
    if queue == "people":
        for item in items:
            _add_evidence(item, privacy)
    return ReviewPage(total=total, offset=offset, items=items)


def build_tile(row: dict[str, Any]) -> Tile:
    return Tile(**row, box=None if row["x"] is None else Box.from_row(row))


def _build_item(
    queue: QueueName, rows: list[dict[str, Any]], settings: Settings, searcher: Searcher | None
) -> ReviewItem:
    tiles, grid_size = [build_tile(row) for row in rows], settings.review.grid_size
    visible, overflow = (tiles, []) if queue == "empty" else (tiles[:grid_size], tiles[grid_size:])
    item = ReviewItem(tiles=visible, question=rows[0]["detail"], names=rows[0]["names"] or [])
    if queue != "empty":
        item.tiles.sort(key=lambda tile: (str(tile.taken_at), tile.file, tile.frame_ms))
    if searcher and queue in _QUEUES_WITH_CANDIDATES:
        _add_candidates(item, searcher, Filters(people=settings.service.show_people))
    if queue in _VISIT_QUEUES:
        overflow = [tile for tile in overflow if item.candidates and tile.suggestion == item.candidates[0].species]
        overflow = [tile for tile in overflow if item.unknown or not tile.unknown]
    if queue in (*_VISIT_QUEUES, "static", "spelling"):
        item.others = [
            TargetPayload(picture_id=tile.picture_id, frame_ms=tile.frame_ms, box=tile.box) for tile in overflow
        ]
    return item


def _add_evidence(item: ReviewItem, privacy: PrivacyState) -> None:
    """Set why `item`'s picture is withheld, and each tile's person box."""
    picture_id = item.tiles[0].picture_id
    evidence = privacy.withheld[picture_id]
    item.question, item.evidence_keys = privacy.describe(picture_id), sorted({entry.key for entry in evidence})
    for tile in item.tiles:
        boxes = (entry.box for entry in evidence if entry.box and (entry.frame_ms or 0) == tile.frame_ms)
        tile.hint = next(boxes, None)


def _add_candidates(item: ReviewItem, searcher: Searcher, filters: Filters) -> None:
    """Set `item`'s candidates from a live search, which unlike `identifications` has current labels and context."""
    tiles = [tile for tile in item.tiles if tile.crop_id]
    answers = searcher.search([Query(crop_id=tile.crop_id, k=0, filters=filters) for tile in tiles])
    for tile, answer in zip(tiles, answers, strict=True):
        if answer.candidates:
            tile.suggestion, tile.unknown = answer.candidates[0].species, answer.unknown
    if answers := [answer for answer in answers if answer.candidates]:
        answers = _select_dominant_answers(answers)
        item.unknown = 2 * sum(answer.unknown for answer in answers) > len(answers)
        item.candidates = _average_candidates([answer for answer in answers if answer.unknown == item.unknown])
        item.context = max(
            (answer.context for answer in answers),
            key=lambda adjustments: (any(adjustment.changed_first for adjustment in adjustments), len(adjustments)),
        )


def _select_dominant_answers(answers: Sequence[Answer]) -> list[Answer]:
    """Return the `answers` whose first candidate is the species with the highest total probability.

    The other crops of a mixed visit stay in the queue, and are shown once these are labeled.
    """
    answers_by_species = defaultdict(list)
    for answer in answers:
        answers_by_species[answer.candidates[0].species].append(answer)
    return max(answers_by_species.values(), key=lambda group: sum(answer.candidates[0].probability for answer in group))


def _average_candidates(answers: Sequence[Answer]) -> list[Candidate]:
    """Average each species' probabilities over `answers`, keeping the examples of the answer where it is highest."""
    candidates_by_species = defaultdict(list)
    for answer in answers:
        for candidate in answer.candidates:
            candidates_by_species[candidate.species].append(candidate)
    averaged = [
        max(candidates, key=lambda candidate: candidate.probability).model_copy(
            update={
                field: round(sum(getattr(candidate, field) for candidate in candidates) / len(answers), 4)
                for field in ("probability", "without_context")
            }
        )
        for candidates in candidates_by_species.values()
    ]
    return sorted(averaged, key=lambda candidate: -candidate.probability)[: len(answers[0].candidates)]
