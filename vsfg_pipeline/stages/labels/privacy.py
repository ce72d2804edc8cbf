"""The privacy rule: which pictures are withheld from pages, media, search and exports. It writes nothing.

It reads the stored statements, not the `labels` asset, so the result does not depend on a run or on which label
outranks which. A picture is withheld while any evidence of a person applies to it:

- a person box from the detector, from an earlier detector, or from any imported file;
- a label from any source whose name means person, also on a duplicate of one of its crops;
- a reviewer's confirmation.

Evidence stops applying only when its statement is retracted, when a reviewer replaces their own label on the same
target, or when a reviewer clears the picture. A clearance covers the picture's own labels at that time, and all
boxes and duplicates at any time.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, DecisionRecord
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.models.detection import Detection, filter_detections
from vsfg_pipeline.stages.curation.assets import batch_ledger, duplicates
from vsfg_pipeline.stages.ingest.assets import SUPERSEDED_DETECTION_RECORD
from vsfg_pipeline.stages.ingest.detections import parse_imported_detection
from vsfg_pipeline.stages.labels.annotations import SAME_BOX_IOU
from vsfg_pipeline.stages.labels.keywords import parse_keyword_labels
from vsfg_pipeline.stages.labels.resolution import DISTINCT_KEYWORDS_QUERY, KEYWORD_LABELS_SCHEMA, read_directory_labels
from vsfg_pipeline.taxonomy.names import CHECKLIST_RECORD, NAME_RULE_RECORD, NameResolver, RawTaxonName
from vsfg_pipeline.taxonomy.non_wildlife import get_literal_category
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

WITHHELD_CATEGORIES = ("person",)
"""Each is a box category, a crop status and a taxon."""

_INDIRECT_KEY = "indirect"  # The key of boxes and of labels on duplicates. Every clearance covers it.
_ASSETS = (batch_ledger, duplicates)
_DETECTED_BOXES_QUERY = """
SELECT picture_id, frame_ms, x, y, w, h, status FROM batch_ledger.crops
WHERE list_contains(?, status) ORDER BY coalesce(second_look, score) DESC, crop_id
"""
_IMPLIED_LABELS_QUERY = """
SELECT picture_id, 'folder' AS source, value
FROM directory_labelled_files JOIN directory_labels USING (batch, directory)
UNION SELECT picture_id, 'keyword', value FROM batch_ledger.files JOIN keyword_labels USING (keywords)
ORDER BY ALL
"""
_CLUSTERED_CROPS_QUERY = """
SELECT picture_id, frame_ms, x, y, w, h, coalesce(d.duplicate_of, crop_id) AS cluster
FROM batch_ledger.crops LEFT JOIN duplicates.duplicates d USING (crop_id) WHERE status = 'kept'
WINDOW members AS (PARTITION BY coalesce(d.duplicate_of, crop_id))
QUALIFY count(*) OVER members > 1 AND bool_or(picture_id IN (FROM labelled)) OVER members
"""
_lock = threading.Lock()


class PersonEvidence(NamedTuple):
    picture_id: str
    key: str
    """What a clearance stores to cover this evidence."""
    reason: str
    box: Box | None = None
    frame_ms: int | None = None


class PrivacyState(NamedTuple):
    withheld: Mapping[str, list[PersonEvidence]]
    """The evidence that applies, by picture id."""
    confirmed: frozenset[str]
    """The withheld pictures in which a reviewer confirmed the person."""
    is_complete: bool
    """False when the ledger is absent or damaged, so the detector's boxes are unknown."""

    def list_unreviewed(self) -> list[str]:
        return sorted(self.withheld.keys() - self.confirmed)

    def describe(self, picture_id: str) -> str:
        """Return the first distinct reasons for which the picture is withheld."""
        return ". ".join(list(dict.fromkeys(item.reason for item in self.withheld[picture_id]))[:3])

    def to_table(self) -> pa.Table:
        return build_text_table(zip(sorted(self.withheld)), "picture_id")


def read_privacy(lake: Lake) -> PrivacyState:
    """Apply the rule to the current lake. Return a cached object, in constant time, until an input changes."""
    manifests = (read_manifest(lake.layout, asset.name) for asset in _ASSETS)
    tables_version = tuple(manifest and (manifest.version, manifest.finished) for manifest in manifests)
    store_version = lake.decisions.get_log_version(), lake.store.get_newest_record_id()
    with _lock:
        return _apply_rule(lake, tables_version, store_version)


def create_privacy_view(lake: Lake, snapshot: Snapshot) -> None:
    """Add `pictures_with_people` to `snapshot`."""
    snapshot.connection.from_arrow(read_privacy(lake).to_table()).create_view("pictures_with_people")


@lru_cache(maxsize=2)
def _apply_rule(lake: Lake, tables_version: object, _store_version: object) -> PrivacyState:
    names_version = lake.store.get_version(CHECKLIST_RECORD), lake.store.get_version(NAME_RULE_RECORD)
    detected, implied, is_complete = _read_ledger_evidence(lake, tables_version, names_version)
    boxes = [*detected, *_read_imported_boxes(lake, lake.decisions.get_import_version()), *_iter_superseded_boxes(lake)]

    cleared: set[tuple[str, str]] = set()
    confirmations = []
    for decision_id, decision, _, author in lake.decisions.list_active("privacy"):
        if decision.value["withhold"]:
            confirmations.append(
                PersonEvidence(decision.picture_id, f"decision:{decision_id}", f"{author} confirmed a person")
            )
        else:
            cleared.update((decision.picture_id, key) for key in (_INDIRECT_KEY, *decision.value["covers"]))

    def drop_cleared(evidence: Iterable[PersonEvidence]) -> list[PersonEvidence]:
        return [item for item in evidence if (item.picture_id, item.key) not in cleared]

    labels = drop_cleared([*_iter_label_evidence(lake, names_version), *implied])
    confirmations = drop_cleared(confirmations)
    withheld = defaultdict(list)
    for item in confirmations + labels + drop_cleared([*boxes, *_iter_duplicates(lake, tables_version, labels)]):
        withheld[item.picture_id].append(item)
    return PrivacyState(dict(withheld), frozenset(item.picture_id for item in confirmations), is_complete)


@lru_cache(maxsize=2)
def _load_names(lake: Lake, _names_version: object) -> NameResolver:
    return NameResolver(lake, {})


@lru_cache(maxsize=2)
def _select_withheld_names(lake: Lake, names_version: object, used_names: frozenset[RawTaxonName]) -> set[RawTaxonName]:
    """Return the `used_names` that mean a person. Either part suffices, and an implied synonym can only add names."""
    base_resolver, contextual_resolver = (
        _load_names(lake, names_version),
        NameResolver(lake, dict.fromkeys(used_names, 1)),
    )
    return {
        raw_name
        for raw_name in used_names
        if contextual_resolver.resolve(raw_name).taxon in WITHHELD_CATEGORIES
        or any(_is_withheld_name(base_resolver, part) for part in raw_name)
    }


def _is_withheld_name(names: NameResolver, name: str) -> bool:
    """Return whether `name` means a person.

    A name rule or a checklist can make a species of a word such as "Ranger". Renaming "Human" releases nothing.
    """
    if not name:
        return False
    spelled_category = get_literal_category(name) if names.is_known(name) else names.get_category(name)
    taxa = {names.resolve(RawTaxonName(part)).taxon for part in (name, *names.split_list(RawTaxonName(name)))}
    return not {spelled_category, *taxa}.isdisjoint(WITHHELD_CATEGORIES)


def _iter_label_evidence(lake: Lake, names_version: object) -> Iterator[PersonEvidence]:
    used_names = frozenset(RawTaxonName(*name) for name in lake.decisions.list_label_names())
    labels = lake.decisions.list_labels_named(_select_withheld_names(lake, names_version, used_names))
    reviewed = {label.decision.picture_id for label in labels if label.decision.source == REVIEW_SOURCE}
    history = defaultdict(list)
    for label in lake.decisions.list_for_pictures("label", reviewed):
        history[label.decision.picture_id].append(label)
    for label in labels:
        decision = label.decision
        if not any(_is_correction(other, label) for other in history[decision.picture_id]):
            reason = f"Labelled '{_get_name(label)}' by {decision.origin or label.made_by}"
            yield PersonEvidence(decision.picture_id, f"decision:{label.id}", reason, decision.box, decision.frame_ms)


def _get_name(label: DecisionRecord) -> str | None:
    return label.decision.value.get("species") or label.decision.value.get("scientific_name")


def _is_correction(later: DecisionRecord, label: DecisionRecord) -> bool:
    """Return whether `label`'s author renamed the same target in `later`. A box label never corrects the frame's."""
    new, old = later.decision, label.decision
    if not (new.source == old.source == REVIEW_SOURCE and later.made_by == label.made_by and _get_name(later)):
        return False
    if later.id < label.id or later.made_at == label.made_at:
        return False
    if new.box and old.box:
        return (new.frame_ms or 0) == (old.frame_ms or 0) and new.box.compute_iou(old.box) >= SAME_BOX_IOU
    return not new.box and not old.box and new.frame_ms in (None, old.frame_ms)


@lru_cache(maxsize=2)
def _read_ledger_evidence(
    lake: Lake, _tables_version: object, names_version: object
) -> tuple[list[PersonEvidence], list[PersonEvidence], bool]:
    """Return the evidence from boxes, that from directories and keywords, and whether the ledger is readable."""
    snapshot = _open_snapshot(lake)
    detected = [
        PersonEvidence(
            row["picture_id"], _INDIRECT_KEY, f"A {row['status']} was detected", Box.from_row(row), row["frame_ms"]
        )
        for row in snapshot.query(_DETECTED_BOXES_QUERY, [list(WITHHELD_CATEGORIES)]).to_pylist()
    ]
    names = _load_names(lake, names_version)
    is_withheld = lru_cache(maxsize=None)(lambda name: _is_withheld_name(names, name))
    directory_labels = read_directory_labels(snapshot)
    mask = [is_withheld(json.loads(value).get("species", "")) for value in directory_labels["value"].to_pylist()]
    keyword_labels = [
        {"keywords": keywords, "value": json.dumps(label)}
        for keywords in snapshot.query(DISTINCT_KEYWORDS_QUERY)[0].to_pylist()
        for label in parse_keyword_labels(keywords, lake.settings.labels.keyword_roots, names)
        if is_withheld(label.get("species", ""))
    ]
    rows = snapshot.query(
        _IMPLIED_LABELS_QUERY,
        directory_labels=directory_labels.filter(pa.array(mask, pa.bool_())),
        keyword_labels=pa.Table.from_pylist(keyword_labels, KEYWORD_LABELS_SCHEMA),
    )
    implied = []
    for row in rows.to_pylist():
        source, name = row["source"], json.loads(row["value"])["species"]
        implied.append(PersonEvidence(row["picture_id"], f"{source}:{name}", f"Labelled '{name}' by its {source}"))
    return detected, implied, bool(snapshot.list_manifests("batch_ledger"))


@lru_cache(maxsize=2)
def _read_imported_boxes(lake: Lake, _import_version: object) -> list[PersonEvidence]:
    """Filter each file's boxes as the `crops` asset does. That asset sees only the latest file, after a run."""
    frames = defaultdict(list)
    picture_ids = lake.decisions.find_pictures_with_boxes(WITHHELD_CATEGORIES)
    for _, decision, *_ in lake.decisions.list_for_pictures("box", picture_ids):
        if decision.box:
            detection = Detection(*parse_imported_detection(decision, decision.box)[:4])
            frames[decision.picture_id, decision.frame_ms or 0, decision.origin or decision.source].append(detection)
    return [
        PersonEvidence(picture_id, _INDIRECT_KEY, f"{origin} has a {detection.category} box", detection.box, frame_ms)
        for (picture_id, frame_ms, origin), detections in frames.items()
        for detection in _filter_detections(lake, detections)
    ]


def _iter_superseded_boxes(lake: Lake) -> Iterator[PersonEvidence]:
    for picture_id, scores in lake.store.get_records(SUPERSEDED_DETECTION_RECORD).items():
        for category, score in scores.items():
            if _filter_detections(lake, [Detection(FULL_FRAME, category, score)]):
                yield PersonEvidence(picture_id, _INDIRECT_KEY, f"A {category} was detected in an earlier run")


def _filter_detections(lake: Lake, detections: list[Detection]) -> list[Detection]:
    results = filter_detections(detections, 1, 1, lake.settings.subjects)  # The frame size affects only `trainable`.
    return [item for item, result in zip(detections, results, strict=True) if result.status in WITHHELD_CATEGORIES]


def _iter_duplicates(lake: Lake, tables_version: object, labels: list[PersonEvidence]) -> Iterator[PersonEvidence]:
    """Yield evidence for the duplicates of every crop that one of `labels` could match."""
    if not labels:
        return
    labels_by_picture = defaultdict(list)
    for label in labels:
        labels_by_picture[label.picture_id].append(label)
    crops = _read_clustered_crops(lake, tables_version, frozenset(labels_by_picture))
    reasons = {
        crop["cluster"]: f"{label.reason} on a duplicate"
        for crop in crops
        for label in labels_by_picture.get(crop["picture_id"], ())
        if label.frame_ms in (None, crop["frame_ms"])
        and (not label.box or label.box.compute_intersection(Box.from_row(crop)) > 0)
    }
    for crop in crops:
        if crop["cluster"] in reasons and crop["picture_id"] not in labels_by_picture:
            yield PersonEvidence(
                crop["picture_id"], _INDIRECT_KEY, reasons[crop["cluster"]], Box.from_row(crop), crop["frame_ms"]
            )


@lru_cache(maxsize=2)
def _read_clustered_crops(lake: Lake, _tables_version: object, picture_ids: frozenset[str]) -> list[dict[str, Any]]:
    """Return the crops of every duplicate cluster that has a crop in `picture_ids`."""
    labelled = build_text_table(zip(picture_ids), "picture_id")
    return list(_open_snapshot(lake).query(_CLUSTERED_CROPS_QUERY, labelled=labelled).to_pylist())


def _open_snapshot(lake: Lake) -> Snapshot:
    """Open the ledger and the duplicates. An asset that is unbuilt or has a corrupt file reads as empty."""
    manifests = {asset.name: read_manifest(lake.layout, asset.name) for asset in _ASSETS}
    intact = {
        name: [manifest] if manifest and not manifest.find_corruption(lake.layout) else []
        for name, manifest in manifests.items()
    }
    return Snapshot(lake.layout, _ASSETS, intact)
