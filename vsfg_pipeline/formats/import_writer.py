"""Store an import, and retract what an earlier import of the same path stated and this one does not."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME
from vsfg_pipeline.formats.import_provenance import (
    IMPORTED_FILE_RECORD,
    ImportProvenance,
    load_all_provenance,
    load_provenance,
    save_provenance,
)
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.curation.capture_overrides import (
    CaptureOverride,
    merge_capture_overrides,
    store_capture_overrides,
)
from vsfg_pipeline.stages.curation.tables import CAPTURE_OVERRIDE_RECORD
from vsfg_pipeline.stages.labels.authorship import explain_prediction
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport, RowKey
from vsfg_pipeline.taxonomy.names import is_subject

OVERRIDES_SET_COUNTER = "times and places"
OVERRIDES_WITHDRAWN_COUNTER = "times and places withdrawn"
_LOCATIONS_SQL = "SELECT picture_id, batch, present FROM files WHERE picture_id IN (SELECT value FROM json_each(?))"


def store_import(
    lake: Lake,
    report: ImportReport,
    options: ImportOptions,
    overrides: Sequence[CaptureOverride],
    absent_fields: Collection[str] = (),
    counter_name: str = OVERRIDES_SET_COUNTER,
) -> None:
    """Store the rows of `report` in one transaction, and count the changes in `report.changes`.

    `absent_fields` are the decision kinds and override fields for which the file has no column; they are never
    retracted. `counter_name` is the key under which the stored `overrides` are counted.
    """
    with lake.store.transaction():
        provenance = load_provenance(lake, report.file)
        if report.format != FORMAT_NAME:
            report.assign_origins(_select_origins(lake, report, provenance))
        decisions = _drop_overruled_rejections(lake, report.validate_rows(lake))
        rows = report.list_row_keys()
        deleted_ids, provenance.row_sets = _compare_rows(lake, report, options, rows, provenance.row_sets)
        revised_ids = (_get_picture_ids(rows) | deleted_ids) - report.list_failed_pictures()
        stated_rows = {decision.to_row() for decision in decisions}
        obsolete_ids = {
            id_
            for id_, decision, *_ in lake.decisions.list_by_ids(provenance.decision_ids)
            if decision.picture_id in revised_ids
            and decision.kind not in absent_fields
            and decision.to_row() not in stated_rows
        }
        provenance.decision_ids = [id_ for id_ in provenance.decision_ids if id_ not in obsolete_ids]
        if obsolete_ids:
            obsolete_ids -= find_shared_decisions(lake, report.file)
        obsolete_ids.update(_find_imported_predictions(lake, report))
        report.changes.update(lake.decisions.apply_import(decisions, options.dry_run, obsolete_ids)._asdict())

        stated = merge_capture_overrides(overrides)
        obsolete = {
            key: {name: value[name] for name in value.keys() - stated.get(key, {}).keys() - set(absent_fields)}
            for key, value in provenance.placements.items()
            if json.loads(key)[2] in revised_ids
        }
        if overrides:
            report.changes[counter_name] += store_capture_overrides(lake, overrides, options.dry_run)
        if withdrawn_count := withdraw_capture_overrides(lake, report.file, obsolete, options.dry_run):
            report.changes[OVERRIDES_WITHDRAWN_COUNTER] = withdrawn_count
        # A package is identified by its name, so an unchanged copy at another path is not another source.
        is_unchanged = not any(count for name, count in report.changes.items() if name != "unchanged")
        if options.dry_run or (report.format == FORMAT_NAME and is_unchanged and not provenance.decision_ids):
            return
        for key in obsolete.keys() | stated.keys():
            fields = provenance.placements.pop(key, {}) | stated.get(key, {})
            if remaining := {name: value for name, value in fields.items() if name not in obsolete.get(key, ())}:
                provenance.placements[key] = remaining
        active = lake.decisions.list_by_ids(provenance.decision_ids) + lake.decisions.list_restated(decisions)
        provenance.decision_ids = sorted({record.id for record in active})
        save_provenance(lake, report.file, provenance)


@contextmanager
def track_records(lake: Lake, file: Path) -> Iterator[None]:
    """Open a transaction, and attribute the records written in it to `file`, so that `labels undo` reverts them."""
    with lake.store.transaction():
        first_id = lake.store.get_newest_record_id() + 1
        yield
        id_range = [first_id, lake.store.get_newest_record_id()]
        if find_original_records(lake, [id_range]):
            provenance = load_provenance(lake, file)
            provenance.record_ranges.append(id_range)
            save_provenance(lake, file, provenance)


def find_original_records(lake: Lake, id_ranges: Sequence[Sequence[int]]) -> dict[str, dict[str, Any]]:
    """Return, by kind and key, the values that undo the writes in `id_ranges`, except for capture overrides.

    Those are retracted field by field, in `withdraw_capture_overrides`.
    """
    originals = lake.store.find_overwritten_values(id_ranges)
    return {
        kind: values
        for kind, values in originals.items()
        if kind not in (IMPORTED_FILE_RECORD, CAPTURE_OVERRIDE_RECORD)
    }


def withdraw_capture_overrides(lake: Lake, file: Path, obsolete: Mapping[str, Mapping[str, Any]], dry_run: bool) -> int:
    """Replace the `obsolete` fields that `file` set with another file's values or none. Count the changed records."""
    if not any(obsolete.values()):
        return 0
    others = [other.placements for path, other in load_all_provenance(lake).items() if path != file.resolve()]
    changed = {}
    for key, fields in obsolete.items():
        stored = lake.store.get_record(CAPTURE_OVERRIDE_RECORD, key) or {}
        names = {name for name, value in fields.items() if name in stored and stored[name] == value}
        if "taken_at" not in names:
            names.discard("utc_offset")
        restored = {name: value for name, value in stored.items() if name not in names}
        restored |= {name: value for other in others for name, value in other.get(key, {}).items() if name in names}
        if restored != stored:
            changed[key] = restored or None
    if not dry_run:
        lake.store.put_records(CAPTURE_OVERRIDE_RECORD, changed)
    return len(changed)


def _compare_rows(
    lake: Lake, report: ImportReport, options: ImportOptions, rows: set[RowKey], row_sets: list[set[RowKey]]
) -> tuple[set[str], list[set[RowKey]]]:
    """Return the pictures whose rows were deleted from the file, and the new `row_sets`.

    The file is a revision of an earlier row set only if they share a picture, or if the file is now empty.
    """
    picture_ids = _get_picture_ids(rows)
    revised = [earlier for earlier in row_sets if picture_ids & _get_picture_ids(earlier)] if rows else row_sets[-1:]
    unrelated = [earlier for earlier in row_sets if earlier not in revised]
    if not revised:
        if unrelated and picture_ids:
            report.notes.append(f"Earlier imports of {report.file.name} were about other pictures, and are unchanged.")
        return set(), [*unrelated, rows] if picture_ids else unrelated

    earlier_rows = set[RowKey]().union(*revised)
    paths, earlier_paths = {row.path for row in rows}, {row.path for row in earlier_rows}
    unmatched_paths = {row.path for row in rows if row.picture_id is None}
    absent = {row for row in earlier_rows if row.picture_id and row.picture_id not in picture_ids}
    retained = {row for row in absent if row.path in unmatched_paths}
    deleted = {row for row in absent if row.path not in paths}
    if not deleted:
        return set(), [*unrelated, rows | retained]

    earlier_ids = _get_picture_ids(earlier_rows)
    locations = lake.store.fetch_all(_LOCATIONS_SQL, (to_canonical_json(list(earlier_ids | picture_ids)),))
    earlier_cards = {(batch, present) for picture_id, batch, present in locations if picture_id in earlier_ids}
    has_new_card = any((batch, present) not in earlier_cards for _, batch, present in locations)
    if has_new_card and len(picture_ids & earlier_ids) < len(absent):  # A reused sheet with a few old rows.
        report.notes.append(
            f"{report.file.name} is now mostly about another card, so {len(absent)} picture(s) that it no longer "
            "lists are unchanged."
        )
        return set(), [*unrelated, absent, rows]
    if new_paths := unmatched_paths - earlier_paths:  # Any of these may be a deleted row with a mistyped path.
        report.notes.append(
            f"{len(deleted)} earlier row(s) are not in the file. They are not withdrawn, because {len(new_paths)} new "
            "row(s) match no picture. Correct or delete those, and import the file again."
        )
        return set(), [*unrelated, {row for row in rows if row.path not in new_paths} | retained | deleted]
    if options.batch:
        batch_name = lake.batches.get(options.batch).name
        batch_picture_ids = {picture_id for picture_id, batch, _ in locations if batch == batch_name}
        retained |= {row for row in deleted if row.picture_id not in batch_picture_ids}
    return _get_picture_ids(deleted) - _get_picture_ids(retained), [*unrelated, rows | retained]


def _select_origins(lake: Lake, report: ImportReport, provenance: ImportProvenance) -> dict[str, str]:
    """Return the `origin` by picture id, for pictures that have decisions from a file with this name.

    An import replaces earlier decisions with its origin. If another existing file uses that origin for different
    decisions about the picture, parent directories are prepended until it is unique, as in `south/labels.csv`.
    """
    stated = defaultdict(list)
    for decision in report.list_decisions():
        stated[decision.picture_id].append(decision)
    own_ids, own_origins = set(provenance.decision_ids), {}
    stored: dict[tuple[str, str], dict[int, tuple[Any, ...]]] = defaultdict(dict)
    for id_, decision, *_ in lake.decisions.list_imported_for_pictures(stated):
        if decision.source == report.format and decision.origin.rpartition("/")[2] == report.file.name:
            stored[decision.picture_id, decision.origin][id_] = decision.to_row()
            if id_ in own_ids:
                own_origins[decision.picture_id] = decision.origin
    get_other_ids = cache(partial(find_shared_decisions, lake, report.file))  # Reads every import's provenance.

    def is_available(picture_id: str, origin: str) -> bool:
        rows_by_id = stored.get((picture_id, origin), {})
        stated_rows = {decision._replace(origin=origin).to_row() for decision in stated[picture_id]}
        return set(rows_by_id.values()) in (set(), stated_rows) or get_other_ids().isdisjoint(rows_by_id)

    parts = [os.fsencode(part).decode(errors="replace") for part in report.file.resolve().parent.parts]
    suffixes = ["/".join([*parts[index:], report.file.name]) for index in range(len(parts), -1, -1)]
    return {
        picture_id: next(
            filter(partial(is_available, picture_id), [own_origins.get(picture_id, suffixes[0]), *suffixes]),
            suffixes[-1],
        )
        for picture_id, _ in stored
    }


def find_shared_decisions(lake: Lake, file: Path) -> set[int]:
    """Return the decisions of other existing files with this name. Equal decisions of such files share one row."""
    return {
        id_
        for path, other in load_all_provenance(lake).items()
        if path.name == file.name and path != file.resolve() and path.exists()
        for id_ in other.decision_ids
    }


def _get_picture_ids(rows: Collection[RowKey]) -> set[str]:
    return {row.picture_id for row in rows if row.picture_id}


def _drop_overruled_rejections(lake: Lake, decisions: list[Decision]) -> list[Decision]:
    """Drop a model's `blank` rejections on pictures in which another source has labelled a subject."""
    origins = {decision.picture_id: decision.origin for decision in decisions if decision.value.get("predicted")}
    labeled_ids = {
        label.picture_id
        for _, label, *_ in lake.decisions.list_for_pictures("label", origins)
        if label.origin != origins[label.picture_id] and is_subject(label.value.get("species", ""))
    }
    return [
        decision
        for decision in decisions
        if not (decision.value.get("predicted") and decision.picture_id in labeled_ids)
    ]


def _find_imported_predictions(lake: Lake, report: ImportReport) -> list[int]:
    """Return the labels that older versions made of this file's predictions, even if the file has moved since."""
    return [
        id_
        for id_, label, *_ in lake.decisions.list_for_pictures("label", report.list_predicted_pictures())
        if label.origin == report.file.name and explain_prediction(label.value.get("extra", {}))
    ]
