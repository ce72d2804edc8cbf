"""Table and column declarations, shared by Parquet, SQL, Dagster's UI and the documentation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

TEXT = pa.string()
INTEGER = pa.int64()
NUMBER = pa.float64()
FLAG = pa.bool_()
TIME = pa.timestamp("ms")
VECTOR = pa.list_(pa.float16())


class ColumnSpec(NamedTuple):
    name: str
    type: pa.DataType
    description: str


@dataclass(frozen=True)
class TableSpec:
    name: str
    description: str
    """What one row represents."""
    order: tuple[str, ...]
    """The unique sort key. Rows are stored in this order, so that equal tables have equal versions."""
    columns: Sequence[ColumnSpec]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(column.name, column.type) for column in self.columns])


BATCH = ColumnSpec("batch", TEXT, "The batch's name")
FILE = ColumnSpec("file", TEXT, "Path within the batch's directory, with forward slashes")
PICTURE_ID = ColumnSpec("picture_id", TEXT, "Digest of the photo or clip without its metadata; copies share it")
FRAME_MS = ColumnSpec("frame_ms", INTEGER, "Time of the frame within its clip; 0 for a photo")
CROP_ID = ColumnSpec("crop_id", TEXT, "Digest of the picture, frame, box and crop settings")
GROUP_ID = ColumnSpec("group_id", TEXT, "The crop's split group")
BOX_COLUMNS = (
    ColumnSpec("x", NUMBER, "Left edge, 0..1 of the upright picture's width"),
    ColumnSpec("y", NUMBER, "Top edge, 0..1 of the upright picture's height"),
    ColumnSpec("w", NUMBER, "Width, 0..1"),
    ColumnSpec("h", NUMBER, "Height, 0..1"),
)


def build_table(rows: Iterable[Iterable[Any]], schema: pa.Schema) -> pa.Table:
    """Build a table from `rows` of values in `schema` order, converting them in chunks to limit memory use."""
    rows, parts = iter(rows), [schema.empty_table()]
    while chunk := list(islice(rows, 2000)):
        parts.append(pa.table(list(zip(*chunk, strict=True)), schema))
    return pa.concat_tables(parts).combine_chunks()


def build_text_table(rows: Iterable[Iterable[str | None]], *names: str) -> pa.Table:
    return build_table(rows, pa.schema(dict.fromkeys(names, TEXT)))


def to_vector_column(matrix: np.ndarray) -> pa.Array:
    """Return a VECTOR column with the rows of `matrix`."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * (matrix.shape[1] if len(matrix) else 0)
    return pa.ListArray.from_arrays(offsets, matrix.astype(np.float16).ravel())


def to_matrix(vectors: pa.ChunkedArray) -> np.ndarray:
    """Return the VECTOR column `vectors` as a float32 matrix."""
    if not len(vectors):
        return np.empty((0, 0), np.float32)
    parts = [chunk.flatten().to_numpy() for chunk in vectors.chunks]
    return np.concatenate(parts, dtype=np.float32).reshape(len(vectors), -1)
