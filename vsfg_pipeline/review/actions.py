"""Record the review page's decisions. Each public function runs one transaction and returns its action id for undo."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from vsfg_pipeline.config.words import Attribute
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.review.items import QueueName, TargetPayload
from vsfg_pipeline.review.queues import MAX_TILES
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.stages.labels.annotations import NAME_RULE_FIELD, AnnotationTarget, build_review_decisions
from vsfg_pipeline.stages.labels.values import parse_box, parse_label_value
from vsfg_pipeline.taxonomy.names import RawTaxonName, is_subject
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box

ShortText = Annotated[str, Field(max_length=200)]
Coordinate = Annotated[float, Field(ge=0, le=1)]
# In these queues the answer may equal the crop's current label, so only a `checked` decision dequeues the item.
_QUEUES_NEEDING_CHECK = ("doubts", "unknowns")
_FRAMES_QUERY = """
SELECT picture_id, list(frame_ms) AS frames FROM frame_info SEMI JOIN requested_pictures USING (picture_id) GROUP BY ALL
"""
_KEPT_BOXES_QUERY = """
SELECT picture_id, frame_ms, x, y, w, h FROM published_boxes SEMI JOIN requested_pictures USING (picture_id)
WHERE status = 'kept'
"""


class NamedTarget(TargetPayload):
    species: ShortText = ""
    """A taxon, `unknown`, or `blank`, which rejects a box. If empty, a box that is not a crop is kept as one."""


class LabelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    targets: list[NamedTarget] = Field(min_length=1, max_length=MAX_TILES)
    attributes: dict[Attribute, ShortText] = {}
    count: int | None = Field(default=None, ge=1, le=999_999)
    """The number of individuals in the frame."""
    parts: dict[ShortText, tuple[Coordinate, Coordinate] | None] = Field(default={}, max_length=50)
    """Part locations, normalized to 0..1 of the picture. Null removes a location."""
    queue: QueueName | Literal["lookalikes"] | None = None
    """The queue that showed the targets. In `conflicts`, the label overrules the others."""
    new_name: bool = False
    """Accept the name as a distinct species even if it looks like a misspelling of another."""


def submit_labels(session: ReviewSession, request: LabelRequest, author: str | None) -> int:
    """Label, keep or reject each of `request.targets`. One invalid target or value rejects the whole request."""
    lake, overrule = session.lake, request.queue == "conflicts"
    details = parse_label_value(dict([*request.attributes.items(), ("count", str(request.count or ""))]))
    details |= {"parts": request.parts} if request.parts else {}
    targets = _validate_targets(session, request.targets)
    kept_rows = session.fetch_rows(_KEPT_BOXES_QUERY, requested_pictures=_build_picture_table(targets))
    kept_targets = {AnnotationTarget(row["picture_id"], Box.from_row(row), row["frame_ms"]) for row in kept_rows}
    targets_by_name = defaultdict(list)
    for target, payload in zip(targets, request.targets, strict=True):
        targets_by_name[payload.species.strip()].append(target)

    raw_names = [RawTaxonName(name) for name in targets_by_name if name]
    with lake.store.transaction():
        new_names = [name for name in targets_by_name if request.new_name and annotations.find_likely_name(lake, name)]
        for name in new_names:
            annotations.set_name_rule(lake, name, author=author)
        taxa = annotations.validate_names(lake, raw_names) if raw_names else {}
        decisions: list[Decision] = []
        for name, group in targets_by_name.items():
            box_targets = [target for target in group if target.box]
            if name and taxa[RawTaxonName(name)].kind == "blank":
                frame_targets = [target for target in group if not target.box]
                decisions += annotations.build_reject_decisions(lake, box_targets, author, overrule)
                decisions += annotations.build_label_decisions(frame_targets, {"species": "blank"}, overrule)
                continue
            value = (
                details
                | ({"species": name} if name else {})
                | ({NAME_RULE_FIELD: normalize_name(name)} if name in new_names else {})
            )
            if value:
                decisions += annotations.build_label_decisions(group, value, overrule and bool(name))
            if is_subject(name):
                decisions += annotations.build_keep_decisions(
                    target for target in box_targets if not _is_kept(lake, target, kept_targets)
                )
        if not decisions:
            raise VsfgError("Nothing to save. Give a name, an attribute, a count, a part or a new box.")
        if request.queue in _QUEUES_NEEDING_CHECK:
            decisions += build_review_decisions("checked", targets, {"queue": request.queue})
        return annotations.record_action(lake, decisions, author)


def mark_checked(
    session: ReviewSession, queue: QueueName, payloads: Sequence[TargetPayload], author: str | None
) -> int:
    """Remove the targets in `payloads` from `queue` without changing their labels or status."""
    decisions = build_review_decisions("checked", _validate_targets(session, payloads), {"queue": queue})
    return annotations.record_action(session.lake, decisions, author)


def submit_pair_decision(
    session: ReviewSession, first: TargetPayload, second: TargetPayload, is_same: bool, author: str | None
) -> int:
    """Record whether two crops are duplicates. The next run merges or splits their clusters."""
    first_target, second_target = (
        target._replace(frame_ms=target.frame_ms or 0) for target in _validate_targets(session, [first, second])
    )
    if not first_target.box or not second_target.box or first_target == second_target:
        raise VsfgError("`first` and `second` must be two different crops, each with its box.")
    decisions = build_review_decisions("pair", [first_target], {"same": is_same, **second_target._asdict()})
    return annotations.record_action(session.lake, decisions, author)


def submit_spelling_rule(session: ReviewSession, raw_name: str, intended_name: str, author: str | None) -> int:
    """Store the name rule that `raw_name` means `intended_name`.

    A label decision is added to each picture with that name, so that the overlay applies the rule before the next run.
    """
    with session.lock_current():
        rows = session.fetch_rows(
            "SELECT DISTINCT picture_id FROM current_review_rows WHERE queue = 'near miss' AND names[1] = ?", raw_name
        )
    if not rows:
        raise VsfgError(f"{raw_name!r} is not in the spelling queue. Another observer may have resolved it.")
    with session.lake.store.transaction():
        annotations.set_name_rule(session.lake, raw_name, intended_name, author)
        annotations.validate_names(session.lake, [RawTaxonName(intended_name)])
        decisions = annotations.build_label_decisions(
            [AnnotationTarget(row["picture_id"]) for row in rows], {NAME_RULE_FIELD: normalize_name(raw_name)}
        )
        return annotations.record_action(session.lake, decisions, author)


def _validate_targets(session: ReviewSession, payloads: Sequence[TargetPayload]) -> list[AnnotationTarget]:
    """Convert `payloads` to targets. Raise VsfgError for a frame that the lake does not have."""
    rows = session.fetch_rows(_FRAMES_QUERY, requested_pictures=_build_picture_table(payloads))
    frames_by_picture = {row["picture_id"]: row["frames"] for row in rows}
    targets = []
    for payload in payloads:
        picture_id = payload.picture_id
        frame_ms = (payload.frame_ms or 0) if payload.box else payload.frame_ms
        if picture_id not in frames_by_picture or frame_ms not in (None, *frames_by_picture[picture_id]):
            raise VsfgError(f"The lake has no such frame of the picture {picture_id[:40]!r}. Reload the page.")
        targets.append(AnnotationTarget(picture_id, _clip_box(payload.box) if payload.box else None, frame_ms))
    return targets


def _clip_box(box: Box) -> Box:
    """Clip `box` to the frame. A box already inside is returned unrounded, so that it still equals its crop's box."""
    clipped = parse_box([f"{coordinate:.6f}" for coordinate in box])
    return box if all(abs(a - b) < 1e-3 for a, b in zip(box, clipped, strict=True)) else clipped


def _is_kept(lake: Lake, target: AnnotationTarget, kept_targets: set[AnnotationTarget]) -> bool:
    """Return the latest verdict on `target`'s box or, without one, whether it is in `kept_targets`."""
    for _, verdict, *_ in reversed(lake.decisions.list_for_pictures("verdict", [target.picture_id])):
        if (verdict.frame_ms or 0, verdict.box) == (target.frame_ms, target.box):
            return bool(verdict.value["keep"])
    return target in kept_targets


def _build_picture_table(targets: Sequence[TargetPayload | AnnotationTarget]) -> pa.Table:
    return pa.table({"picture_id": [target.picture_id for target in targets]})
