"""Records review decisions. Decisions that are stored together are one action, which is undone as a unit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision, DecisionKind
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.store import get_time_and_author
from vsfg_pipeline.taxonomy.lake_names import build_name_resolver
from vsfg_pipeline.taxonomy.names import (
    MISSPELLING_KIND,
    NAME_RULE_RECORD,
    RawTaxonName,
    Taxon,
    classify_spellings,
    get_rejection_reason,
    is_subject,
)
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box

SAME_BOX_IOU = 0.5
NAME_RULE_FIELD = "ruled"
"""A field of a label's value: the key of a name rule from the same action. `undo_action` removes that rule too."""


class AnnotationTarget(NamedTuple):
    """A box in a picture, or the whole picture. Unlike a crop id, it survives a change of detector."""

    picture_id: str
    box: Box | None = None
    frame_ms: int | None = None


class LabelRecord(NamedTuple):
    """An active label decision, with its author and time."""

    target: AnnotationTarget
    value: dict[str, Any]
    author: str
    """The observer, or the imported file."""
    made_at: str
    imported: bool

    def applies_to(self, other: AnnotationTarget) -> bool:
        """Return whether the frames and the boxes match. An absent frame or box matches any."""
        own_target = self.target
        same_frame = None in (own_target.frame_ms, other.frame_ms) or own_target.frame_ms == other.frame_ms
        return same_frame and (
            not own_target.box or not other.box or own_target.box.compute_iou(other.box) >= SAME_BOX_IOU
        )


def label_targets(
    lake: Lake,
    targets: Sequence[AnnotationTarget],
    value: Mapping[str, Any],
    author: str | None = None,
    *,
    missed: Sequence[AnnotationTarget] = (),
    overrule: bool = False,
) -> Taxon | None:
    """Label `targets` with `value`, from `parse_label_value`, and return the taxon that it names.

    `missed` are boxes that contain the subject but have no crop; only those get a keep verdict. A different label from
    another observer causes a conflict, unless `overrule` is true.
    """
    raw_name = RawTaxonName(value.get("species", ""), value.get("scientific_name", ""))
    taxon = validate_names(lake, [raw_name])[raw_name] if any(raw_name) else None
    keep_decisions = build_keep_decisions(missed) if all(map(is_subject, raw_name)) else []
    record_action(lake, build_label_decisions(targets, value, overrule) + keep_decisions, author)
    return taxon


def reject_targets(
    lake: Lake, targets: Sequence[AnnotationTarget], author: str | None = None, overrule: bool = False
) -> int:
    """Reject `targets` as containing no subject. Return the number rejected; the others become conflicts."""
    with lake.store.transaction():
        record_action(lake, decisions := build_reject_decisions(lake, targets, author, overrule), author)
    return sum(decision.kind == "verdict" for decision in decisions)


def set_name_rule(lake: Lake, name: str, means: str | None = None, author: str | None = None) -> bool:
    """Define `name` as a synonym of `means`, or else as a species. Return whether the stored rule changed."""
    if not normalize_name(name) or not normalize_name(means or name):
        raise VsfgError('A name needs letters or digits, as in: vsfg labels name "Fish Crw" --means "Fish Crow".')
    rule = {"means": means or name}
    if normalize_name(means or name) == normalize_name(name):
        # Record the similar name as valid too. Otherwise it would become a misspelling of `name`.
        previous_rule = lake.store.get_record(NAME_RULE_RECORD, normalize_name(name)) or {}
        if distinct_from := find_likely_name(lake, name) or previous_rule.get("unlike"):
            rule["unlike"] = distinct_from
    return bool(lake.store.put_records(NAME_RULE_RECORD, {normalize_name(name): rule}, author))


def find_likely_name(lake: Lake, name: str) -> str | None:
    """Return the name that `name` probably misspells, or None."""
    taxon = build_name_resolver(lake, [RawTaxonName(name)]).resolve(RawTaxonName(name))
    return taxon.taxon if taxon.kind == MISSPELLING_KIND else None


def validate_names(lake: Lake, raw_names: Sequence[RawTaxonName]) -> dict[RawTaxonName, Taxon]:
    """Return the taxon of each of `raw_names`. Raise a VsfgError for a misspelling or a placeholder."""
    resolver = build_name_resolver(lake, raw_names)
    taxa = {name: resolver.resolve(name) for name in raw_names}
    for name, taxon in taxa.items():
        if rejection := get_rejection_reason(name, taxon):
            raise VsfgError(rejection[1])
    return taxa


def build_label_decisions(
    targets: Iterable[AnnotationTarget], value: Mapping[str, Any], overrule: bool = False
) -> list[Decision]:
    return build_review_decisions("label", targets, {**value, "overrules": True} if overrule else dict(value))


def build_keep_decisions(targets: Iterable[AnnotationTarget]) -> list[Decision]:
    """Return verdicts that make crops of boxes which the filter dropped or the detector missed."""
    return build_review_decisions("verdict", targets, {"keep": True})


def build_reject_decisions(
    lake: Lake, targets: Sequence[AnnotationTarget], author: str | None, overrule: bool
) -> list[Decision]:
    """Return a `blank` label for each target, and a reject verdict unless another observer named it.

    The label makes a rejection conflict with another observer's name, whether earlier or later.
    """
    _, observer = get_time_and_author(author)
    undisputed = [target for target in targets if overrule or not _is_named_by_other_observer(lake, target, observer)]
    return build_label_decisions(targets, {"species": "blank"}, overrule) + build_review_decisions(
        "verdict", undisputed, {"keep": False}
    )


def build_review_decisions(
    kind: DecisionKind, targets: Iterable[AnnotationTarget], value: dict[str, Any]
) -> list[Decision]:
    return [
        Decision(kind, target.picture_id, value, REVIEW_SOURCE, box=target.box, frame_ms=target.frame_ms)
        for target in targets
    ]


def record_action(lake: Lake, decisions: Sequence[Decision], author: str | None = None) -> int:
    """Store `decisions` as one action, and return the action's id, which is that of its last decision."""
    return lake.decisions.add(decisions, author)


def undo_action(lake: Lake, author: str | None = None, action: int | None = None) -> int:
    """Retract `author`'s `action`, or their latest active one, and return its number of decisions."""
    _, observer = get_time_and_author(author)
    with lake.store.transaction():
        records = lake.decisions.list_action(observer, action)
        if not records:
            raise VsfgError(f"{observer} has no decision to undo. For someone else's, pass --by NAME.")
        lake.decisions.retract([record.id for record in records], author)
        rule_keys = {
            record.decision.value[NAME_RULE_FIELD] for record in records if NAME_RULE_FIELD in record.decision.value
        }
        lake.store.put_records(NAME_RULE_RECORD, dict.fromkeys(rule_keys), author)
    return len(records)


def list_label_records(lake: Lake, picture_id: str) -> list[LabelRecord]:
    """Return the active label decisions on `picture_id`, oldest first."""
    return [
        LabelRecord(
            AnnotationTarget(picture_id, decision.box, decision.frame_ms),
            decision.value,
            decision.origin or made_by,
            made_at,
            decision.source != REVIEW_SOURCE,
        )
        for _, decision, made_at, made_by in lake.decisions.list_for_pictures("label", [picture_id])
    ]


def is_rejected(lake: Lake, target: AnnotationTarget) -> bool:
    """Return whether the latest review verdict on exactly `target` rejects it."""
    verdicts = [
        verdict.value["keep"]
        for _, verdict, *_ in lake.decisions.list_for_pictures("verdict", [target.picture_id])
        if verdict.source == REVIEW_SOURCE
        and (verdict.box, verdict.frame_ms or 0) == (target.box, target.frame_ms or 0)
    ]
    return bool(verdicts) and not verdicts[-1]


def list_dissenting_observers(lake: Lake, target: AnnotationTarget, taxon: Taxon) -> list[str]:
    """Return the observers whose latest name for `target` is neither `taxon` nor `unknown`, and is not overruled."""
    latest_names: dict[str, RawTaxonName] = {}
    for record in list_label_records(lake, target.picture_id):
        is_same_target = bool(record.target.box) == bool(target.box) and record.applies_to(target)
        if not record.imported and is_same_target and "species" in record.value:
            latest_names = ({} if record.value.get("overrules") else latest_names) | {
                record.author: RawTaxonName(record.value["species"])
            }
    if len(latest_names) < 2:
        return []
    resolver = build_name_resolver(lake)
    taxa = {observer: resolver.resolve(raw_name) for observer, raw_name in latest_names.items()}
    return [observer for observer, other in taxa.items() if other.kind != "unknown" and other[:2] != taxon[:2]]


def _is_named_by_other_observer(lake: Lake, target: AnnotationTarget, observer: str) -> bool:
    """Return whether another observer named the box. A frame label is ignored, as it may mean another subject."""
    latest_names: dict[str, str] = {}
    for record in list_label_records(lake, target.picture_id):
        if not record.imported and record.target.box and record.applies_to(target) and "species" in record.value:
            latest_names = ({} if record.value.get("overrules") else latest_names) | {
                record.author: record.value["species"]
            }
    return any(
        author != observer and classify_spellings([RawTaxonName(name)]).kind not in ("blank", "unknown")
        for author, name in latest_names.items()
    )
