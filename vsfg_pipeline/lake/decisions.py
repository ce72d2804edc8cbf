"""The log of reviewed and imported decisions. Each refers to a picture and a box, never to a path or a crop.

| kind | meaning | value |
|---|---|---|
| label | the content of the box, or of the frame if there is no box | species, sex, count, parts, extra... |
| box | an imported detection; without a box, an empty frame | category, score |
| verdict | the box is kept or rejected, overriding the filters | keep; predicted, if a model rejects it |
| split | the picture's split in an imported data set | split |
| pair | whether this box and another are duplicates | same, picture_id, frame_ms, box |
| privacy | a reviewer confirms a person in the picture, or none despite the listed evidence | withhold, covers |
| checked | the target was checked in a review queue; no asset reads this | queue |

This is the only module that runs SQL on the `decisions` table.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import pyarrow as pa

from vsfg_pipeline.lake.store import Store, get_time_and_author, to_canonical_json
from vsfg_pipeline.lake.tables import INTEGER, NUMBER, TEXT, build_table
from vsfg_pipeline.utils.geometry import Box

DecisionKind = Literal["label", "box", "verdict", "split", "pair", "privacy", "checked"]
REVIEW_SOURCE = "review"  # The source of decisions made in vsfg itself. They take precedence over all imports.

_IN_BATCH = " AND picture_id IN (SELECT picture_id FROM files WHERE batch = ?)"
_IN_JSON_LIST = "IN (SELECT value FROM json_each(?))"
_BURST = "json_extract(value, '$.burst')"
_NAME = "coalesce(json_extract(value, '$.species'), ''), coalesce(json_extract(value, '$.scientific_name'), '')"
_ACTIVE_LABEL = "+kind = 'label' AND +retracted_at IS NULL"  # The unary plus matches the partial index, and no other.
_LATEST_RETRACTION = "(SELECT max(retracted_at) FROM decisions WHERE retracted_at IS NOT NULL)"
_PAGE_SIZE = 2000
_TARGET_FIELDS = {"picture_id": TEXT, "frame_ms": INTEGER} | dict.fromkeys("xywh", NUMBER)

# Backups compare these sequences to decide whether one store contains another.
ADDITIONS_QUERY = "SELECT id, made_at FROM decisions"
RETRACTIONS_QUERY = "SELECT id, retracted_at FROM decisions WHERE retracted_at IS NOT NULL"


class Decision(NamedTuple):
    kind: DecisionKind
    picture_id: str
    value: dict[str, Any]
    source: str
    """`review`, or the format that was imported."""
    origin: str = ""
    """The name of the imported file."""
    box: Box | None = None
    frame_ms: int | None = None
    """The time of a frame within a clip. None denotes a photo or the entire clip."""

    def to_row(self) -> tuple[Any, ...]:
        """Return the column values. Unlike the decision, they are hashable and equal after a round trip."""
        box = self.box or (None,) * 4
        return self.kind, self.picture_id, self.frame_ms, *box, to_canonical_json(self.value), self.source, self.origin


class DecisionRecord(NamedTuple):
    id: int
    decision: Decision
    made_at: str
    made_by: str


class ImportChanges(NamedTuple):
    added: int
    unchanged: int
    replaced: int
    withdrawn: int


class DecisionLog:
    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, decisions: Iterable[Decision], author: str | None = None) -> int:
        """Append `decisions` with one timestamp and return the id of the newest row."""
        time_and_author = get_time_and_author(author)
        with self._store.transaction():
            self._store.execute_many(
                "INSERT INTO decisions (kind, picture_id, frame_ms, x, y, w, h, value, source, origin, made_at,"
                " made_by) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                ((*decision.to_row(), *time_and_author) for decision in decisions),
            )
            return int(self._store.fetch_all("SELECT coalesce(max(id), 0) FROM decisions")[0][0])

    def retract(self, ids: Iterable[int], author: str | None = None) -> None:
        time_and_author = get_time_and_author(author)
        self._store.execute_many(
            "UPDATE decisions SET retracted_at = ?, retracted_by = ? WHERE id = ? AND retracted_at IS NULL",
            ((*time_and_author, id_) for id_ in ids),
        )

    def apply_import(
        self, decisions: Sequence[Decision], dry_run: bool = False, obsolete_ids: Collection[int] = ()
    ) -> ImportChanges:
        """Replace their file's earlier decisions about the same pictures with `decisions`. This is idempotent.

        `obsolete_ids` are also retracted, unless `decisions` repeat them.
        """
        decisions_by_row = {decision.to_row(): decision for decision in decisions}
        with self._store.transaction():
            earlier = {
                record.id: record.decision for record in self.list_restated(decisions) + self.list_by_ids(obsolete_ids)
            }
            earlier_rows = {decision.to_row() for decision in earlier.values()}
            new = [decision for row, decision in decisions_by_row.items() if row not in earlier_rows]
            outdated = {id_: decision for id_, decision in earlier.items() if decision.to_row() not in decisions_by_row}
            if not dry_run:
                self.retract(outdated)
                self.add(new)
        added = Counter((decision.kind, decision.picture_id) for decision in new)
        removed = Counter((decision.kind, decision.picture_id) for decision in outdated.values())
        replaced_count = (added & removed).total()
        return ImportChanges(len(new), len(decisions_by_row) - len(new), replaced_count, len(outdated) - replaced_count)

    def list_restated(self, decisions: Sequence[Decision]) -> list[DecisionRecord]:
        """Return the active decisions with the same kind, picture, source and origin as any of `decisions`."""
        keys = {(decision.kind, decision.picture_id, decision.source, decision.origin) for decision in decisions}
        where = "kind = ? AND picture_id = ? AND source = ? AND origin = ?"
        return [record for key in keys for record in self._select_active(where, key)]

    def list_by_ids(self, ids: Collection[int]) -> list[DecisionRecord]:
        """Return those of the decisions `ids` that are active."""
        return self._select_active(f"id {_IN_JSON_LIST}", (to_canonical_json(list(ids)),))

    def list_imported_for_pictures(self, picture_ids: Collection[str]) -> list[DecisionRecord]:
        """Return the active imported decisions of every kind about `picture_ids`, oldest first."""
        where = f"kind {_IN_JSON_LIST} AND picture_id {_IN_JSON_LIST} AND origin != ''"
        return self._select_active(
            where, (to_canonical_json(get_args(DecisionKind)), to_canonical_json(list(picture_ids)))
        )

    def list_active(self, kind: DecisionKind, batch: str | None = None) -> list[DecisionRecord]:
        """Return the unretracted decisions of `kind`, oldest first, optionally limited to the pictures of `batch`."""
        return self._select_active(*_build_kind_filter(kind, batch))

    def get_version(self, kind: DecisionKind, batch: str | None = None) -> str:
        """Return a value that changes whenever the result of `list_active` does."""
        where, values = _build_kind_filter(kind, batch)
        query = f"SELECT count(*), count(retracted_at), max(id) FROM decisions WHERE {where}"
        return ".".join(map(str, self._store.fetch_all(query, values)[0]))

    def list_for_pictures(self, kind: DecisionKind, picture_ids: Collection[str]) -> list[DecisionRecord]:
        """Return the active decisions of `kind` about `picture_ids`, oldest first."""
        return self._select_active(
            f"kind = ? AND picture_id {_IN_JSON_LIST}", (kind, to_canonical_json(list(picture_ids)))
        )

    def list_imported(self, origin: str) -> list[DecisionRecord]:
        """Return the active decisions imported from files named `origin`."""
        return self._select_active("origin = ? AND origin != ''", (origin,))

    def list_origins(self) -> list[str]:
        """Return the names of the imported files that have active decisions."""
        query = "SELECT DISTINCT origin FROM decisions WHERE origin != '' AND retracted_at IS NULL"
        return [origin for (origin,) in self._store.fetch_all(query)]

    def list_action(self, author: str, action_id: int | None = None) -> list[DecisionRecord]:
        """Return the active decisions of `author`'s review action `action_id`, or of their latest action."""
        by_author = "source = ?1 AND made_by = ?2"
        return self._select_active(
            f"{by_author} AND made_at = (SELECT made_at FROM decisions WHERE {by_author} AND retracted_at IS NULL"
            " AND id = coalesce(?3, id) ORDER BY id DESC LIMIT 1)",
            (REVIEW_SOURCE, author, action_id),
        )

    def get_review_version(self) -> tuple[int, int]:
        """Return a value that changes with every new decision and every undo. It is cheap enough for each request."""
        newest_id, undo_count = self._store.fetch_all(
            "SELECT (SELECT max(id) FROM decisions), count(*) FROM decisions"
            " WHERE source = 'review' AND retracted_at IS NOT NULL"
        )[0]
        return newest_id or 0, undo_count

    def get_log_version(self) -> tuple[object, ...]:
        """Like `get_review_version`, but it also changes when an imported decision is retracted."""
        return *self.get_review_version(), self._store.fetch_all(f"SELECT {_LATEST_RETRACTION}")[0][0]

    def get_import_version(self) -> tuple[object, ...]:
        """Return a value that changes with every imported decision and every retraction, but with no new review."""
        newest_id = "(SELECT id FROM decisions WHERE source != 'review' ORDER BY id DESC LIMIT 1)"
        return tuple(self._store.fetch_all(f"SELECT {newest_id}, {_LATEST_RETRACTION}")[0])

    def list_label_names(self) -> list[tuple[str, str]]:
        """Return each distinct (species, scientific_name) of the active labels, from the index `labels_by_name`."""
        return [
            tuple(row) for row in self._store.fetch_all(f"SELECT DISTINCT {_NAME} FROM decisions WHERE {_ACTIVE_LABEL}")
        ]

    def list_labels_named(self, names: Iterable[tuple[str, str]]) -> list[DecisionRecord]:
        """Return the active labels whose (species, scientific_name) is in `names`."""
        where = f"{_ACTIVE_LABEL} AND ({_NAME}) = (?, ?)"
        return [label for name in sorted(names) for label in self._select_active(where, name)]

    def find_pictures_with_boxes(self, categories: Collection[str]) -> set[str]:
        """Return the pictures with an active box of `categories`, other than `animal`, from `boxes_by_category`."""
        category = "json_extract(value, '$.category')"
        rows = self._store.fetch_all(
            "SELECT picture_id FROM decisions WHERE +kind = 'box' AND +retracted_at IS NULL"
            f" AND {category} != 'animal' AND {category} {_IN_JSON_LIST}",
            (to_canonical_json(list(categories)),),
        )
        return {picture_id for (picture_id,) in rows}

    def find_relabelled_pictures(self, since: str) -> set[str]:
        """Return the pictures whose review labels changed after `since`, a result of `get_version("label")`."""
        _, retraction_count, newest_id = (int(number) if number.isdigit() else 0 for number in since.split("."))
        rows = self._store.fetch_all(
            """
            SELECT picture_id FROM decisions WHERE id > ?2 AND +kind = 'label' AND source = 'review'
            UNION
            SELECT picture_id FROM (
                SELECT picture_id, source FROM decisions WHERE kind = 'label' AND retracted_at IS NOT NULL
                ORDER BY retracted_at DESC LIMIT (SELECT count(retracted_at) - ?1 FROM decisions WHERE kind = 'label')
            ) WHERE source = 'review'
            """,
            (retraction_count, newest_id),
        )
        return {picture_id for (picture_id,) in rows}

    def find_burst_members(self, picture_ids: Collection[str]) -> set[str]:
        """Return the pictures that share an imported burst with any of `picture_ids`."""
        labels = "FROM decisions WHERE kind = 'label'"
        rows = self._store.fetch_all(
            f"SELECT DISTINCT {_BURST} {labels} AND picture_id {_IN_JSON_LIST} AND {_BURST} IS NOT NULL",
            (to_canonical_json(list(picture_ids)),),
        )
        if not rows:
            return set()
        bursts = to_canonical_json([burst for (burst,) in rows])
        return {
            row[0]
            for row in self._store.fetch_all(f"SELECT picture_id {labels} AND {_BURST} {_IN_JSON_LIST}", (bursts,))
        }

    def count_label_names(self) -> dict[tuple[str, str], int]:
        """Count the active labels by (species, scientific_name). An absent name is the empty string."""
        query = f"SELECT {_NAME}, count(*) FROM decisions WHERE kind = 'label' AND retracted_at IS NULL GROUP BY 1, 2"
        return {(name, scientific_name): count for name, scientific_name, count in self._store.fetch_all(query)}

    def list_predicted_classes(self) -> list[tuple[str, str]]:
        """Return (picture_id, class name) for the best class that an imported model gave each active box."""
        rows = self._store.fetch_all(
            """
            SELECT DISTINCT picture_id, coalesce(
                (SELECT json_extract(class.value, '$[0]') FROM json_each(box.value, '$.extra.classifications') class
                 WHERE class.type = 'array' ORDER BY json_extract(class.value, '$[1]') DESC LIMIT 1),
                json_extract(value, '$.extra.predicted_category'), json_extract(value, '$.extra.category')
            ) AS name
            FROM decisions box WHERE kind = 'box' AND retracted_at IS NULL AND name IS NOT NULL
            """
        )
        return [(picture_id, str(name)) for picture_id, name in rows]

    def read_labels(self, picture_ids: Collection[str] | None = None) -> pa.Table:
        """Return the active labels of `picture_ids`, or of all pictures. `author` is the observer or the file."""
        select = (
            "SELECT id, picture_id, frame_ms, x, y, w, h, value, source,"
            " CASE source WHEN 'review' THEN made_by ELSE origin END FROM decisions WHERE retracted_at IS NULL"
        )
        schema = pa.schema({"id": INTEGER} | _TARGET_FIELDS | dict.fromkeys(("value", "source", "author"), TEXT))
        if picture_ids is not None:
            query = f"{select} AND kind = 'label' AND picture_id {_IN_JSON_LIST}"
            return build_table(self._store.fetch_all(query, (to_canonical_json(list(picture_ids)),)), schema)
        # The unary plus disables the index on `kind`, which would read the table's pages in random order.
        return build_table(self._iter_pages(f"{select} AND +kind = 'label'"), schema)

    def read_review_verdicts(self) -> pa.Table:
        """Return the active keep (1) and reject (0) verdicts made in review."""
        rows = self._store.fetch_all(
            "SELECT id, picture_id, frame_ms, x, y, w, h, json_extract(value, '$.keep')"
            " FROM decisions WHERE kind = 'verdict' AND source = 'review' AND retracted_at IS NULL"
        )
        return build_table(rows, pa.schema({"id": INTEGER} | _TARGET_FIELDS | {"keep": INTEGER}))

    def read_queue_answers(self) -> pa.Table:
        """Return the targets checked in each queue and, as the queue `kept`, boxes whose last verdict is keep."""
        rows = self._store.fetch_all(
            """
            SELECT picture_id, frame_ms, x, y, w, h, json_extract(value, '$.queue')
            FROM decisions WHERE kind = 'checked' AND retracted_at IS NULL
            UNION ALL
            SELECT picture_id, coalesce(frame_ms, 0), x, y, w, h, 'kept' FROM (
                SELECT *, max(id) FROM decisions WHERE kind = 'verdict' AND retracted_at IS NULL
                GROUP BY picture_id, coalesce(frame_ms, 0), x, y, w, h
            ) WHERE json_extract(value, '$.keep')
            """
        )
        return build_table(rows, pa.schema(_TARGET_FIELDS | {"queue": TEXT}))

    def _iter_pages(self, query: str) -> Iterator[sqlite3.Row]:
        last_id = 0
        while rows := self._store.fetch_all(f"{query} AND id > ? ORDER BY id LIMIT {_PAGE_SIZE}", (last_id,)):
            yield from rows
            last_id = rows[-1]["id"]

    def _select_active(self, where: str, values: Sequence[object]) -> list[DecisionRecord]:
        rows = self._store.fetch_all(
            f"SELECT * FROM decisions WHERE {where} AND retracted_at IS NULL ORDER BY id", values
        )
        return [
            DecisionRecord(
                row["id"],
                Decision(
                    row["kind"],
                    row["picture_id"],
                    json.loads(row["value"]),
                    row["source"],
                    row["origin"],
                    None if row["x"] is None else Box.from_row(row),
                    row["frame_ms"],
                ),
                row["made_at"],
                row["made_by"],
            )
            for row in rows
        ]


def _build_kind_filter(kind: DecisionKind, batch: str | None) -> tuple[str, tuple[str, ...]]:
    return ("kind = ?" + _IN_BATCH, (kind, batch)) if batch else ("kind = ?", (kind,))
