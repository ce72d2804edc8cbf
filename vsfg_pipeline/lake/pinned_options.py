"""Per-picture batch options, for pictures whose batch directory has since been reused for another card."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from vsfg_pipeline.lake.store import Store, to_canonical_json

PINNED_OPTIONS_RECORD = "pinned_options"
BATCH_OPTIONS = ("station", "pattern", "folder_labels", "role")
ZONE_PREFIX = "zone:"

BatchOptions = dict[str, Any]
"""The `BATCH_OPTIONS`, and a clock zone under `ZONE_PREFIX` plus each path prefix that has one."""


def read_pinned_options(store: Store, batch_name: str) -> dict[str, BatchOptions]:
    """Return the options by picture id, in the order in which they were pinned."""
    pinned: dict[str, BatchOptions] = {}
    query = "SELECT value FROM records WHERE kind = ? AND key = ? ORDER BY id"
    for (value,) in store.fetch_all(query, (PINNED_OPTIONS_RECORD, batch_name)):
        for options, picture_ids in json.loads(value):
            for picture_id in picture_ids:
                pinned.pop(picture_id, None)
                if options:
                    pinned[picture_id] = options
    return pinned


def read_pin_versions(store: Store) -> dict[str, int]:
    """Return, for each batch with pinned options, a number that changes whenever they do."""
    return dict(
        map(
            tuple,
            store.fetch_all("SELECT key, max(id) FROM records WHERE kind = ? GROUP BY key", (PINNED_OPTIONS_RECORD,)),
        )
    )


def pin_options(store: Store, batch_name: str, changes: Mapping[str, BatchOptions | None]) -> None:
    """Append `changes`, keyed by picture id, to the batch's log. None makes a picture follow its batch again."""
    groups = defaultdict(list)
    for picture_id, options in sorted(changes.items()):
        groups[to_canonical_json(options)].append(picture_id)
    if groups:
        store.put_records(
            PINNED_OPTIONS_RECORD, {batch_name: [[json.loads(options), ids] for options, ids in groups.items()]}
        )
