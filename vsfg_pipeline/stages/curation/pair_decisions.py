"""Applies reviewers' decisions on whether two crops are duplicates. They outrank the pixel comparison."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import FLAG, INTEGER, NUMBER, TEXT, build_table
from vsfg_pipeline.utils.geometry import Box

_ENDPOINTS_SCHEMA = pa.schema(
    {"id": INTEGER, "same": FLAG, "side": INTEGER, "picture_id": TEXT, "frame_ms": INTEGER}
    | dict.fromkeys(Box._fields, NUMBER)
)
# One row per ordered pair of crops with a decision. Each box matches the crop with the highest IoU, so a decision
# survives a change of detector.
_CREATE_ANSWERED_PAIRS = """
CREATE OR REPLACE TEMP TABLE answered AS
WITH matched_endpoints AS (
    SELECT e.id, e.same, e.side, c.crop_id, iou(e, c) AS match_iou
    FROM pair_endpoints e
    JOIN (SELECT crop_id, picture_id, frame_ms, x, y, w, h FROM {crops}) c USING (picture_id, frame_ms)
    QUALIFY row_number() OVER (PARTITION BY e.id, e.side ORDER BY match_iou DESC, c.crop_id) = 1 AND match_iou >= 0.5
)
SELECT a.crop_id, b.crop_id AS other_id, max(id) AS id, arg_max(a.same, id) AS same
FROM matched_endpoints a JOIN matched_endpoints b USING (id) WHERE a.crop_id != b.crop_id GROUP BY ALL
"""


def register_pair_decisions(lake: Lake, snapshot: Snapshot, crops: str) -> None:
    """Create `answered(crop_id, other_id, id, same)`: the latest decision on each pair in the table `crops`."""
    endpoints = []
    for decision_id, decision, _, _ in lake.decisions.list_active("pair"):
        value = decision.value
        endpoints.append((decision_id, value["same"], 0, decision.picture_id, decision.frame_ms, *(decision.box or ())))
        endpoints.append((decision_id, value["same"], 1, value["picture_id"], value["frame_ms"], *value["box"]))
    snapshot.query(_CREATE_ANSWERED_PAIRS.format(crops=crops), pair_endpoints=build_table(endpoints, _ENDPOINTS_SCHEMA))


def apply_pair_decisions(
    kept_by_duplicate: Mapping[int, int], decisions: Sequence[tuple[int, int, bool]]
) -> dict[int, int]:
    """Split and merge clusters by (row, sharper row, is_same) `decisions`, oldest first. The lowest row is kept."""
    kept_by_duplicate = dict(kept_by_duplicate)
    members = defaultdict(set)
    for row, kept_row in kept_by_duplicate.items():
        members[kept_row].add(row)
    for row, other_row, is_same in decisions:
        first, second = sorted((kept_by_duplicate.get(row, row), kept_by_duplicate.get(other_row, other_row)))
        if is_same and first != second:
            members[first] |= (moved := members.pop(second, set()) | {second})
            kept_by_duplicate |= dict.fromkeys(moved, first)
        elif not is_same and first == second:
            members[kept_by_duplicate.pop(row)].remove(row)
    return kept_by_duplicate
