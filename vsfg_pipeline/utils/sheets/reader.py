"""Read tables from CSV files and workbooks. Values remain strings, so `F`, `NA` and `007` are not converted."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_MEGABYTES = 250
MAX_HEADER_ROW = 50  # Title and note rows may precede the header.
_ESCAPED_FORMULA = re.compile(r"'+[=+\-@\t\r]")  # `write_csv` prefixes an apostrophe to text that looks like a formula.

HeaderAliases = Mapping[str, Sequence[str]]
NumberedRows = Iterable[tuple[int, list[str]]]


class SheetRow(NamedTuple):
    location: str
    """For example `row 7`, numbered as in a spreadsheet program."""
    values: dict[str, str]
    """The value of each requested column, by canonical name. It is '' if the cell is empty or the column is absent."""
    extra: dict[str, str]
    """The non-empty cells of all other columns, by header."""
    problem: str | None
    """An error message if the cells may be misaligned with the headers."""


@dataclass(frozen=True)
class Sheet:
    columns: dict[str, str]
    """The header in the file for each canonical column name that is present."""
    rows: list[SheetRow]
    """The non-blank rows."""


def read_sheet(
    path: Path,
    columns: HeaderAliases,
    required: Sequence[str],
    mapping: Sequence[str] = (),
    encoding: str | None = None,
    content: bytes | None = None,
) -> Sheet:
    """Read the rows of every worksheet whose header contains the `required` columns.

    `columns` maps each canonical column name to its aliases, in order of preference. Matching ignores case, spaces and
    punctuation. `mapping` holds the `--column OURS=THEIRS` options. `content`, if given, is read instead of `path`, for
    a member of an archive.
    """
    overrides = _parse_mapping(mapping, columns)
    overridden_keys = {normalize_header(source_header) for source_header in overrides.values()}
    keys_by_column = {
        column: [normalize_header(overrides[column])]
        if column in overrides
        else [key for key in map(normalize_header, (column, *aliases)) if key not in overridden_keys]
        for column, aliases in columns.items()
    }
    content = _read_bytes(path) if content is None else content
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        worksheets = _read_worksheets(path, content)
    else:
        worksheets = {"": _parse_delimited_text(path, _decode(path, content, encoding), keys_by_column)}

    required_columns = list(dict.fromkeys([*required, *overrides]))
    headers = {
        title: _find_header(numbered_rows, keys_by_column)
        for title, numbered_rows in worksheets.items()
        if numbered_rows
    }
    if not headers:
        raise VsfgError(f"{path} is empty. Save or export it again.")
    complete_headers = {
        title: header for title, header in headers.items() if set(required_columns) <= set(header.column_indices)
    }
    if not complete_headers:
        best_header = max(headers.values(), key=lambda header: len(header.column_indices))
        column = next(name for name in required_columns if name not in best_header.column_indices)
        raise VsfgError(
            f"{path} has no column '{overrides.get(column, column)}'. "
            f"The header appears to be row {best_header.row_number}: "
            f"{', '.join(filter(None, best_header.cells))[:300]!r}. "
            f"Name the right column with --column {column}=HEADER."
        )
    sheet = Sheet({}, [])
    for title, header in complete_headers.items():
        prefix = f"sheet '{title}', " if len(worksheets) > 1 else ""
        for column, index in header.column_indices.items():
            text = header.cells[index]
            if [normalize_header(cell) for cell in header.cells].count(normalize_header(text)) > 1:
                raise VsfgError(f"{path}, {prefix}row {header.row_number}: two columns are '{text}'. Rename one.")
            sheet.columns[column] = text
        sheet.rows.extend(_iter_sheet_rows(worksheets[title], header, columns, prefix))
    return sheet


class _Header(NamedTuple):
    row_number: int
    cells: list[str]
    column_indices: dict[str, int]


def _find_header(numbered_rows: NumberedRows, keys_by_column: HeaderAliases) -> _Header:
    """Return the first of the leading rows with the most recognized columns, or else with the most non-empty cells."""
    headers = []
    for row_number, cells in islice(numbered_rows, MAX_HEADER_ROW):
        keys = [normalize_header(cell) for cell in cells]
        indices_by_column = {
            column: [keys.index(name) for name in alias_keys if name in keys]
            for column, alias_keys in keys_by_column.items()
        }
        headers.append(
            _Header(row_number, cells, {column: indices[0] for column, indices in indices_by_column.items() if indices})
        )
    max_column_count = max((len(header.column_indices) for header in headers), default=0)
    if max_column_count > 1:
        return next(header for header in headers if len(header.column_indices) == max_column_count)
    return max(
        headers,
        key=lambda header: (len(header.column_indices), sum(map(bool, header.cells))),
        default=_Header(0, [], {}),
    )


def _iter_sheet_rows(
    numbered_rows: NumberedRows, header: _Header, columns: HeaderAliases, prefix: str
) -> Iterator[SheetRow]:
    extra_indices: dict[str, int] = {}
    for index, title in enumerate(header.cells):
        if index not in header.column_indices.values():
            extra_indices[title if title and title not in extra_indices else f"{title or 'column'} {index + 1}"] = index
    width = len(header.cells)
    for row_number, cells in numbered_rows:
        if row_number > header.row_number and cells != header.cells:
            cells = cells + [""] * (width - len(cells))
            yield SheetRow(
                f"{prefix}row {row_number}",
                dict.fromkeys(columns, "") | {column: cells[index] for column, index in header.column_indices.items()},
                {title: cells[index] for title, index in extra_indices.items() if cells[index]},
                "The row has more cells than the header. Quote any value that contains the separator."
                if any(cells[width:])
                else None,
            )


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_MEGABYTES * 1e6:
            raise VsfgError(f"{path} is over {MAX_MEGABYTES} MB. Split it into smaller files.")
        return path.read_bytes()
    except OSError as error:
        raise VsfgError(f"{path} cannot be read: {error.strerror}. Give a CSV or Excel file.") from error


def _decode(path: Path, content: bytes, encoding: str | None) -> str:
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise VsfgError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as 'CSV UTF-8', or name its encoding with "
            "--encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (LookupError, ValueError) as error:
        raise VsfgError(f"{path}: {encoding} is not an encoding. Try --encoding cp1252, utf-16 or gbk.") from error


def _parse_delimited_text(path: Path, text: str, keys_by_column: HeaderAliases) -> list[tuple[int, list[str]]]:
    def score_separator(separator: str) -> tuple[int, int]:
        leading_lines = text[:100_000].splitlines()[:MAX_HEADER_ROW]
        header = _find_header(enumerate((line.split(separator) for line in leading_lines), 1), keys_by_column)
        return len(header.column_indices), len(header.cells)

    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t|", key=score_separator), skipinitialspace=True, strict=True
    )
    rows: list[list[str]] = []
    try:
        for cells in reader:
            rows.append(cells)
    except csv.Error as error:
        raise VsfgError(f"{path}, row {len(rows) + 1}: {error}. Look for a stray quotation mark there.") from error
    return _number_nonblank_rows(rows)


def _read_worksheets(path: Path, content: bytes) -> dict[str, list[tuple[int, list[str]]]]:
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            return {
                title: _number_nonblank_rows(
                    workbook.get_sheet_by_name(title, load_merged_cells=False).to_python(skip_empty_area=False)
                )
                for title in workbook.sheet_names
            }
    except CalamineError as error:
        raise VsfgError(f"{path} cannot be read as a workbook: {error}. Save it again as .xlsx or CSV.") from error


def _number_nonblank_rows(rows: Iterable[Sequence[object]]) -> list[tuple[int, list[str]]]:
    numbered = ((row_number, [_format_cell(cell) for cell in cells]) for row_number, cells in enumerate(rows, 1))
    return [(row_number, cells) for row_number, cells in numbered if any(cells)]


def _format_cell(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = unicodedata.normalize("NFC", str(cell)).replace("\0", "")
    return (text[1:] if _ESCAPED_FORMULA.match(text) else text).strip()


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold()) or header.strip()


def _parse_mapping(mapping: Sequence[str], columns: HeaderAliases) -> dict[str, str]:
    columns_by_key = {normalize_header(column): column for column in columns}
    overrides = {}
    for option in mapping:
        column, _, source_header = option.partition("=")
        if not source_header.strip():
            raise VsfgError(
                f"--column {option} needs the form OURS=THEIRS, such as --column {next(iter(columns))}=Name."
            )
        if normalize_header(column) not in columns_by_key:
            raise VsfgError(f"--column {option}: vsfg has no column '{column}'. {format_suggestion(column, columns)}")
        overrides[columns_by_key[normalize_header(column)]] = source_header.strip()
    return overrides
