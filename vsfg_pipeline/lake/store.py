"""The durable store of data that cannot be recomputed, with author and time. It accepts writes during a run."""

import getpass
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from vsfg_pipeline.lake.database import Database

SCHEMA = Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")


def get_utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def get_time_and_author(author: str | None = None) -> tuple[str, str]:
    """Return (made_at, made_by) for a new row. `author` defaults to the logged-in user."""
    return get_utc_timestamp(), author or getpass.getuser()


def to_canonical_json(value: object) -> str:
    """Serialize `value` with sorted keys, so that equal values give equal strings."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


class StoreRecord(NamedTuple):
    key: str
    value: Any
    made_at: str
    made_by: str


class Store(Database):
    """Versioned key-value records, grouped by kind. `lake.decisions` and `lake.batches` use the same database."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, SCHEMA)

    def get_records(self, kind: str) -> dict[str, Any]:
        """Return the current values of `kind`, in the order in which their keys were first written."""
        newest = {record.key: record.value for record in self.list_history(kind)}
        return {key: value for key, value in newest.items() if value is not None}

    def get_record(self, kind: str, key: str) -> Any:
        """Return the current value of `key`, or None."""
        rows = self.fetch_all(
            "SELECT value FROM records WHERE kind = ? AND key = ? ORDER BY id DESC LIMIT 1", (kind, key)
        )
        return json.loads(rows[0]["value"] or "null") if rows else None

    def list_history(self, kind: str) -> list[StoreRecord]:
        """Return every record of `kind`, oldest first."""
        rows = self.fetch_all("SELECT key, value, made_at, made_by FROM records WHERE kind = ? ORDER BY id", (kind,))
        return [
            StoreRecord(key, json.loads(value or "null"), made_at, made_by) for key, value, made_at, made_by in rows
        ]

    def put_records(self, kind: str, values: Mapping[str, Any], author: str | None = None) -> int:
        """Write those `values` that differ from the current ones, and return their count. None removes a key."""
        with self.transaction():
            changed = [
                (kind, key, None if value is None else to_canonical_json(value), *get_time_and_author(author))
                for key, value in values.items()
                if to_canonical_json(value) != to_canonical_json(self.get_record(kind, key))
            ]
            self.execute_many(
                "INSERT INTO records (kind, key, value, made_at, made_by) VALUES (?, ?, ?, ?, ?)", changed
            )
        return len(changed)

    def get_newest_record_id(self) -> int:
        """Return a value that changes with any record of any kind, in constant time."""
        return int(self.fetch_all("SELECT coalesce(max(id), 0) FROM records")[0][0])

    def find_overwritten_values(self, id_ranges: Sequence[Sequence[int]]) -> dict[str, dict[str, Any]]:
        """For each key last written within the inclusive `id_ranges`, return its newest value from outside them."""
        keys_by_id = {
            id_: (kind, key)
            for id_range in id_ranges
            for id_, kind, key in self.fetch_all("SELECT id, kind, key FROM records WHERE id BETWEEN ? AND ?", id_range)
        }
        values: dict[str, dict[str, Any]] = {}
        for kind, key in set(keys_by_id.values()):
            rows = self.fetch_all(
                "SELECT id, value FROM records WHERE kind = ? AND key = ? ORDER BY id DESC", (kind, key)
            )
            if rows[0]["id"] in keys_by_id:
                value = next((value for id_, value in rows if id_ not in keys_by_id), None)
                values.setdefault(kind, {})[key] = json.loads(value or "null")
        return values

    def get_version(self, kind: str) -> str:
        """Return a value that changes whenever a record of `kind` does."""
        return str(self.fetch_all("SELECT max(id) FROM records WHERE kind = ?", (kind,))[0][0])
