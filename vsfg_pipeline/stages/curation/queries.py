"""SQL and incremental-build helpers that the whole-lake assets share."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.incremental import read_previous_table, write_change_set
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.store import Store
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.utils.geometry import Box

SQL_DIRECTORY = Path(__file__).with_name("sql")

_CHANGED_PICTURES_QUERY = """
SELECT DISTINCT picture_id FROM batch_ledger.crops
WHERE crop_id IN (SELECT unnest([*COLUMNS(*)]) FROM (
    (FROM previous_rows EXCEPT FROM current_rows) UNION ALL (FROM current_rows EXCEPT FROM previous_rows)
))
"""


def run_script(snapshot: Snapshot, script: Path, **parameters: pa.Table | float | str | None) -> None:
    """Run the SQL file `script`. Register tables in `parameters` by name, and set other values as SQL variables."""
    for name, value in parameters.items():
        if isinstance(value, pa.Table):
            snapshot.connection.register(name, value)
        else:
            snapshot.connection.execute(f"SET VARIABLE {name} = ?", [value])
    snapshot.connection.execute(script.read_text(encoding="utf-8"))


def count_rows(snapshot: Snapshot, from_clause: str) -> int:
    """Return the number of rows of `from_clause`."""
    return int(snapshot.connection.execute(f"SELECT count(*) FROM {from_clause}").fetchall()[0][0])


def read_previous_measurements(context: BuildContext, name: str) -> pa.Table:
    """Return the previous output's table `name`, or an empty table if another `code_version` measured it."""
    context.facts["method"] = context.spec.code_version
    is_same_method = context.previous and context.previous.facts.get("method") == context.spec.code_version
    return read_previous_table(context, name) if is_same_method else context.spec.get_table(name).schema.empty_table()


def extract_boxes(crops: pa.Table) -> np.ndarray:
    """Return the boxes of `crops` as an N x 4 array."""
    return np.stack([crops[field].to_numpy() for field in Box._fields], axis=1)


def record_changed_crops(context: BuildContext, name: str, rows: pa.Table, memo: pa.Table | None = None) -> None:
    """Write the change set: the pictures of the crop ids, in any column, of rows added to or removed from `name`."""
    previous_rows = read_previous_table(context, name)
    write_change_set(
        context,
        context.upstream.query(
            _CHANGED_PICTURES_QUERY, previous_rows=previous_rows, current_rows=rows.select(previous_rows.column_names)
        ),
        memo,
    )


def read_record_table(store: Store, kind: str) -> pa.Table:
    """Return each key of `kind` with its latest value as JSON text. SQL parses it, as there may be one per file."""
    rows = store.fetch_all("SELECT key, value, max(id) FROM records WHERE kind = ? GROUP BY key", (kind,))
    return build_text_table((row[:2] for row in rows), "key", "value")
