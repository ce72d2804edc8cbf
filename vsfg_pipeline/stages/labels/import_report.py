"""Tracks the outcome of each row of an imported file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.taxonomy.lake_names import build_name_resolver
from vsfg_pipeline.taxonomy.names import NameResolver, RawTaxonName, get_rejection_reason
from vsfg_pipeline.taxonomy.parsing import split_qualifiers
from vsfg_pipeline.utils.sheets.cells import DateOrder

NO_LABEL_REASON = "no label"
PREDICTION_REASON = "unverified prediction"
_BENIGN_REASONS = (NO_LABEL_REASON, PREDICTION_REASON)
_MAX_LISTED_ROWS = 10


@dataclass(frozen=True)
class ImportOptions:
    dry_run: bool = False
    batch: str | None = None
    """Restricts path matching to this batch."""
    encoding: str | None = None
    columns: tuple[str, ...] = ()
    """Column mappings for a table, each as FIELD=HEADER."""
    date_order: DateOrder | None = None
    current_files: bool = False
    """A path on a reused card means the picture that is there now, unless the row's time fits an earlier one."""


class SkippedRow(NamedTuple):
    where: str
    """The row's location in its file. It is a field of the JSON report."""
    reason: str
    """A short category by which skipped rows are counted."""
    detail: str
    """The error and the next step."""


class RowKey(NamedTuple):
    """Identifies a row across versions of its file."""

    path: str
    """The picture's path as the file spells it."""
    picture_id: str | None


@dataclass
class ImportReport:
    """Each row is accepted or skipped exactly once. `formats.import_writer` stores the accepted decisions."""

    file: Path
    format: str
    dry_run: bool
    imported: int = 0
    skipped: list[SkippedRow] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    """How many decisions are `added`, `unchanged`, `replaced` and `withdrawn`, and any other count of changes."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._accepted_rows: list[tuple[str, tuple[Decision, ...]]] = []
        self._row_keys: dict[str, set[RowKey]] = defaultdict(set)
        self._predictions: dict[str, str] = {}

    def locate_row(self, location: str, path: str, picture_id: str | None = None) -> None:
        """Record the picture of a row, whether accepted or skipped. `picture_id` is None if no picture matches."""
        self._row_keys[location].add(RowKey(path, picture_id))

    def add_prediction(self, location: str, evidence: str, *decisions: Decision) -> None:
        """Store a prediction's boxes. The row counts as skipped, because it gives no label."""
        self._predictions[location] = f"Not a label, because {evidence}."
        self.accept_row(location, *decisions)

    def accept_row(self, location: str, *decisions: Decision) -> None:
        self._accepted_rows.append((location, decisions))

    def skip_row(self, location: str, reason: str, detail: str = "") -> None:
        self.skipped.append(SkippedRow(location, reason, detail))

    def list_decisions(self) -> list[Decision]:
        """Return the decisions of the accepted rows, before `validate_rows` has checked their names."""
        return [decision for _, decisions in self._accepted_rows for decision in decisions]

    def assign_origins(self, origins: Mapping[str, str]) -> None:
        """Replace the `origin` of each decision whose picture id is a key of `origins`."""
        self._accepted_rows = [
            (location, tuple(item._replace(origin=origins.get(item.picture_id, item.origin)) for item in decisions))
            for location, decisions in self._accepted_rows
        ]

    def validate_rows(self, lake: Lake) -> list[Decision]:
        """Return the decisions to store. Skip each row whose name is a misspelling or a placeholder.

        A picture with a failed row keeps its earlier decisions, so its other rows may add to them but replace none.
        """
        raw_names = [name for _, decisions in self._accepted_rows for name in map(_get_raw_name, decisions) if name]
        resolver = build_name_resolver(lake, raw_names)
        if self._split_name_lists(resolver, set(raw_names)):
            return self.validate_rows(lake)
        rejections = {
            name: rejection
            for name in set(raw_names)
            if (rejection := get_rejection_reason(name, resolver.resolve(name)))
        }
        rows = []
        for location, decisions in self._accepted_rows:
            if row_rejections := [rejections[name] for name in map(_get_raw_name, decisions) if name in rejections]:
                self.skip_row(location, *row_rejections[0])
            rows.append(
                (
                    location,
                    bool(row_rejections),
                    [decision for decision in decisions if _get_raw_name(decision) not in rejections],
                )
            )

        failed_ids = self.list_failed_pictures()
        failed_picture_decisions = [
            decision for *_, decisions in rows for decision in decisions if decision.picture_id in failed_ids
        ]
        stated_rows = {decision.to_row() for decision in failed_picture_decisions}
        stored = {
            record.decision.to_row(): record.decision
            for record in lake.decisions.list_restated(failed_picture_decisions)
        }
        frozen_ids = {decision.picture_id for row, decision in stored.items() if row not in stated_rows}
        accepted = []
        for location, is_rejected, valid in rows:
            accepted += [decision for decision in valid if decision.picture_id not in frozen_ids]
            if is_rejected:
                continue
            if any(decision.picture_id in frozen_ids and decision.to_row() not in stored for decision in valid):
                detail = "Another row for this picture failed, so its earlier labels are unchanged. Correct that row."
                self.skip_row(location, "picture has a failed row", detail)
            elif location in self._predictions:
                self.skip_row(location, PREDICTION_REASON, self._predictions[location])
            else:
                self.imported += 1
        return accepted

    def _split_name_lists(self, resolver: NameResolver, raw_names: set[RawTaxonName]) -> bool:
        """Replace each label such as "Mallard, Coot" by one label per name, and return whether there was any."""
        name_lists = {name: items for name in raw_names if len(items := resolver.split_list(name)) > 1}
        if not name_lists:
            return False

        def split_label(decision: Decision) -> list[Decision]:
            name = _get_raw_name(decision)
            if name is None or name not in name_lists:
                return [decision]
            shared_fields = {key: decision.value[key] for key in ("burst", "extra") if key in decision.value}
            return [
                decision._replace(
                    value=shared_fields | split_qualifiers(item)[1] | {"species": item, "written": name.name}
                )
                for item in name_lists[name]
            ]

        self._accepted_rows = [
            (location, tuple(part for decision in decisions for part in split_label(decision)))
            for location, decisions in self._accepted_rows
        ]
        self.notes.append(
            f"Cells with several names, such as {min(name_lists).name!r}, gave one label for each name, without the "
            "row's count and attributes. To import those, write one row for each species."
        )
        return True

    def list_row_keys(self) -> set[RowKey]:
        """Return the keys of all rows. A failed row without a path is keyed by its ordinal among such rows."""
        pathless_count = sum(row.where not in self._row_keys for row in self.problems)
        keys = {RowKey(f"#{index}", None) for index in range(pathless_count)}
        return keys.union(*self._row_keys.values())

    def list_failed_pictures(self) -> set[str]:
        return self._list_pictures(row.where for row in self.problems)

    def list_predicted_pictures(self) -> set[str]:
        return self._list_pictures(self._predictions)

    def _list_pictures(self, locations: Iterable[str]) -> set[str]:
        return {key.picture_id for location in locations for key in self._row_keys.get(location, ()) if key.picture_id}

    @property
    def problems(self) -> list[SkippedRow]:
        return [row for row in self.skipped if row.reason not in _BENIGN_REASONS]

    @property
    def has_failed(self) -> bool:
        has_effect = self.imported or self._predictions or any(self.changes[name] for name in ("added", "withdrawn"))
        return bool(self.problems) and not has_effect

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "file": str(self.file),
            "rows": self.imported + len(self.skipped),
            "skipped": [row._asdict() for row in self.skipped],
            "changes": dict(self.changes),
        }

    def __str__(self) -> str:
        changes = ", ".join(f"{count} {change}" for change, count in self.changes.items()) or "none"
        lines = [
            f"{self.file.name} ({self.format}): {self.imported} of {self.imported + len(self.skipped)} rows "
            f"{'would be ' if self.dry_run else ''}imported. Changes: {changes}."
        ]
        for reason, count in Counter(row.reason for row in self.skipped).most_common():
            lines.append(f"{count} skipped, {reason}")
            if reason != NO_LABEL_REASON:
                lines += [f"  {row.where}: {row.detail}" for row in self.skipped if row.reason == reason][
                    :_MAX_LISTED_ROWS
                ]
                lines += [f"  and {count - _MAX_LISTED_ROWS} more; --json lists them all"] * (count > _MAX_LISTED_ROWS)
        return "\n".join([*lines, *self.notes, *["Dry run: nothing was stored."] * self.dry_run])


def _get_raw_name(decision: Decision) -> RawTaxonName | None:
    """Return the name in a label decision, or None."""
    name = RawTaxonName(decision.value.get("species") or "", decision.value.get("scientific_name") or "")
    return name if decision.kind == "label" and any(name) else None
