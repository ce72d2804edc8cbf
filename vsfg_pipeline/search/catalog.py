"""The search catalog in memory, with the columns that queries filter on cached as numeric arrays."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.reader.label_overlay import LabelOverlay
from vsfg_pipeline.search.answers import CropInfo
from vsfg_pipeline.search.queries import Filters, Known
from vsfg_pipeline.stages.labels.privacy import PrivacyState
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.taxonomy.vocabulary import list_attribute_values, parse_attribute
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion
from vsfg_pipeline.utils.geometry import Box

ATTRIBUTES = ("sex", "age", "season")
FACETS = ("species", "station", *ATTRIBUTES)
_CROP_INFO_COLUMNS = [*(name for name in CropInfo.model_fields if name != "box"), *Box._fields]


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded text column. `codes` has each row's index in `values`, or -1 for null."""

    codes: np.ndarray
    values: pa.Array


class CatalogEntries:
    """The catalog's `entries` table, sorted by crop id. It is immutable and thread-safe."""

    def __init__(self, table: pa.Table, rejected: np.ndarray | None = None) -> None:
        self.table = table.combine_chunks()
        self._crop_info = self.table.select([name for name in _CROP_INFO_COLUMNS if name in table.column_names])
        self.kept = np.ones(len(table), bool) if rejected is None else ~rejected
        self._dictionary_columns: dict[str, DictionaryColumn] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def apply_overlay(self, overlay: LabelOverlay) -> "CatalogEntries":
        """Return a copy with the labels and rejections of `overlay`, as the next run will publish them."""
        ids, table = self.table["crop_id"], self.table
        changed = pc.is_in(ids, pa.array(overlay.crop_ids, pa.string()))
        labels = overlay.crops.take(pc.index_in(ids, overlay.crops["crop_id"]))
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name in set(labels.column_names) & set(columns) - {"crop_id"}:
            columns[name] = pc.if_else(changed, labels[name], table[name])
        return CatalogEntries(pa.table(columns), pc.is_in(ids, pa.array(overlay.rejected, pa.string())).to_numpy())

    def apply_privacy(self, privacy: PrivacyState) -> "CatalogEntries":
        """Return the entries with `has_person` from the privacy rule. The catalog's column covers only detections."""
        has_person = pc.is_in(self.table["picture_id"], privacy.to_table()["picture_id"].combine_chunks())
        if not privacy.is_complete:
            has_person = pc.or_(has_person, self.table["has_person"])
        if has_person.equals(self.table["has_person"]):
            return self
        index = self.table.column_names.index("has_person")
        return CatalogEntries(self.table.set_column(index, "has_person", has_person), ~self.kept)

    def find_row(self, crop_id: str) -> int | None:
        ids = self.table["crop_id"]
        row = bisect_left(ids, crop_id, key=pa.StringScalar.as_py)
        return row if row < len(ids) and ids[row].as_py() == crop_id else None

    def get_value(self, column: str, row: int) -> Any:
        return self.table[column][row].as_py()

    def get_values(self, column: str, rows: Sequence[int] | np.ndarray) -> list[Any]:
        return self.table[column].take(pa.array(rows, pa.int64())).to_pylist()

    def describe_rows(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Return the `CropInfo` fields of each row."""
        records = self._crop_info.take(pa.array(rows, pa.int64())).to_pylist()
        return [crop | {"box": Box(*(crop.pop(side) for side in Box._fields))} for crop in records]

    def get_array(self, column: str) -> np.ndarray:
        """Return a numeric, boolean or time column as an array. Null becomes -1 for integers and False for booleans."""
        if column not in self._arrays:
            values = self.table[column]
            missing = {pa.int64(): -1, pa.bool_(): False}.get(values.type)
            self._arrays[column] = (values if missing is None else values.fill_null(missing)).to_numpy()
        return self._arrays[column]

    def get_dictionary_column(self, column: str) -> DictionaryColumn:
        if column not in self._dictionary_columns:
            encoded = self.table[column].combine_chunks().dictionary_encode()
            self._dictionary_columns[column] = DictionaryColumn(
                encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary
            )
        return self._dictionary_columns[column]

    def list_choices(self, facet: str) -> list[str]:
        """Return the values of `facet` among the searched crops. Any other value would match nothing."""
        codes, values = self.get_dictionary_column(facet)
        return sorted(values.take(np.unique(codes[(codes >= 0) & (self.get_array("id") >= 0)])).to_pylist())

    def find_code(self, facet: str, text: str) -> int | None:
        """Return the code of `text` in any spelling, or None for a standard value that no crop has.

        Raise `VsfgError` for any other value.
        """
        values = self.get_dictionary_column(facet).values.to_pylist()
        target = parse_attribute(facet, text) if facet in ATTRIBUTES else text
        if target in values:
            return values.index(target)
        matches = [code for code, value in enumerate(values) if normalize_name(value) == normalize_name(target or "")]
        if len(matches) == 1:
            return matches[0]
        standard = list_attribute_values(facet)
        if target not in standard:
            raise VsfgError(
                f"No crop has the {facet} '{text}'. {format_suggestion(text.title(), {*values, *standard})}"
            )
        return None

    def count_contradictions(self, known: Known, rows: np.ndarray) -> np.ndarray:
        """Return how many of each row's sex, age and season contradict `known`. A missing label does not."""
        count = np.zeros(len(rows), np.float32)
        for name in ATTRIBUTES:
            if (text := getattr(known, name)) and parse_attribute(name, text):
                codes = self.get_dictionary_column(name).codes[rows]
                count += (codes >= 0) & (codes != self.find_code(name, text))
        return count

    @cached_property
    def is_subject(self) -> np.ndarray:
        """Mask of the rows that are neither rejected nor labelled blank."""
        return self.kept & ~self.get_array("blank")

    def filter_rows(self, filters: Filters) -> np.ndarray | None:
        """Return the mask of the rows that match `filters`, or None if no filter is set."""
        masks = [] if filters.people else [~self.get_array("has_person")]
        for facet in FACETS:
            if text := getattr(filters, facet):
                codes = [code for value in text if (code := self.find_code(facet, value)) is not None]
                masks.append(np.isin(self.get_dictionary_column(facet).codes, codes, kind="sort"))
        if filters.since or filters.until:
            first, last = filters.since or date.min, filters.until or date.max
            if first > last:
                raise VsfgError(f"The date `since` ({first}) is after `until` ({last}). Swap them.")
            times = self.get_array("taken_at")
            masks.append((times >= np.datetime64(first)) & (times < np.datetime64(last) + 1))
        return np.logical_and.reduce(masks) if masks else None
