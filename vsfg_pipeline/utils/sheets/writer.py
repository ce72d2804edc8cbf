"""Write CSV files in which spreadsheet programs interpret no cell as a formula."""

import codecs
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# Text with leading apostrophes is escaped too, so that a reader can always remove exactly one.
_FORMULA = r"^('*[=+\-@\t\r])"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?([eE][-+]?\d+)?$"


def write_csv(table: pa.Table, path: Path, mark_ascii: bool = True) -> None:
    """Write `table` with the byte-order mark that Excel needs for UTF-8. `mark_ascii=False` omits it for ASCII data."""
    names = _escape_formulas(pa.array(table.column_names)).to_pylist()
    columns = [_escape_formulas(column) if _is_text(column) else column for column in table.columns]
    is_ascii = all(pc.all(pc.string_is_ascii(column), min_count=0).as_py() for column in columns if _is_text(column))
    with path.open("wb") as file:
        if mark_ascii or not is_ascii:
            file.write(codecs.BOM_UTF8)
        pyarrow.csv.write_csv(pa.table(columns, names), file)


def _is_text(column: pa.ChunkedArray) -> bool:
    return bool(column.type == pa.string())


def _escape_formulas(text: pa.ChunkedArray) -> pa.ChunkedArray:
    escaped = pc.replace_substring_regex(text, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(text, _NEGATIVE_NUMBER), text, escaped)
