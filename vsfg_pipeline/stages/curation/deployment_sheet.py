"""Parses a user's table of deployments."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from vsfg_pipeline.stages.curation.deployment_updates import DeploymentUpdate
from vsfg_pipeline.stages.curation.deployments import END_OF_DAY
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import DateOrder, infer_date_order, is_missing, parse_number, parse_time
from vsfg_pipeline.utils.sheets.reader import SheetRow, read_sheet
from vsfg_pipeline.utils.time_zones import parse_time_zone

_CAMTRAPR_OUTAGE_COLUMNS = [(f"problem{number}_from", f"problem{number}_to") for number in range(1, 10)]
COLUMN_ALIASES: dict[str, Sequence[str]] = {
    "deployment_id": ("deployment",),
    "station": ("station name", "station id", "location name", "location id", "site", "site name", "location"),
    "camera": ("camera id", "camera name"),
    "latitude": ("lat", "decimal latitude"),
    "longitude": ("lon", "long", "lng", "decimal longitude"),
    "time_zone": ("zone", "tz", "utc offset"),
    "start": ("deployment start", "start date", "setup date"),
    "end": ("deployment end", "end date", "retrieval date"),
    "outages": ("outage",),
    "sensitive": (),
} | dict.fromkeys((name for pair in _CAMTRAPR_OUTAGE_COLUMNS for name in pair), ())
CLEAR_KEYWORD = "clear"
"""A cell with this word erases the stored value. An empty cell keeps it."""
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "1", "x"), True) | dict.fromkeys(("no", "n", "false", "0"), False)
_RANGE_SEPARATOR = re.compile(r"\s+(?:to|-|\N{EN DASH})\s+|\s*\.\.\s*|/(?=\d{4}-)", re.IGNORECASE)


def read_deployments(
    path: Path, mapping: Sequence[str] = (), encoding: str | None = None, date_order: DateOrder | None = None
) -> tuple[list[DeploymentUpdate], list[str]]:
    """Return the fields that each row states, and the unused headers. One invalid row rejects the file."""
    rows = read_sheet(path, COLUMN_ALIASES, ["station"], mapping, encoding).rows
    date_order = date_order or infer_date_order(text for row in rows for text in _list_date_texts(row))
    updates = []
    for row in filter(_is_data_row, rows):
        try:
            updates.append(DeploymentUpdate(f"{path}, {row.location}", _parse_fields(row, date_order)))
        except (VsfgError, ValueError) as error:
            raise VsfgError(f"{path}, {row.location}: {error}") from error
    return updates, list(dict.fromkeys(header for row in rows for header in row.extra))


def _is_data_row(row: SheetRow) -> bool:
    """Return False for a footnote, which has only a station cell, and for a row of totals without a start."""
    if row.values["station"].casefold() in ("total", "totals") and not row.values["start"]:
        return False
    return any(text for name, text in row.values.items() if name != "station")


def _parse_fields(row: SheetRow, date_order: DateOrder | None) -> dict[str, Any]:
    if row.problem:
        raise ValueError(row.problem)
    if not row.values["station"]:
        raise ValueError("The row has no station. Enter a station in every row.")
    cells = {name: " ".join(text.split()) for name, text in row.values.items() if not is_missing(text)}

    def parse_boundary(text: str, is_end: bool = False) -> datetime:
        """Parse `text`. A date without a time means its first second, or its last if `is_end`."""
        time, has_time_of_day = parse_time(text, date_order)
        return datetime.combine(time, END_OF_DAY) if is_end and not has_time_of_day else time

    parsers: dict[str, Callable[[str], Any]] = {
        "camera": str,
        "latitude": parse_number,
        "longitude": parse_number,
        "time_zone": str,
        "start": parse_boundary,
        "end": lambda text: parse_boundary(text, is_end=True),
    }
    fields = {
        name: None if cells[name].casefold() == CLEAR_KEYWORD else parse(cells[name])
        for name, parse in parsers.items()
        if name in cells
    }
    fields["station"] = " ".join(row.values["station"].split())
    if fields.get("time_zone"):
        parse_time_zone(cells["time_zone"])
    if "deployment_id" in cells:
        fields["deployment_id"] = cells["deployment_id"]
    outages = tuple((parse_boundary(start), parse_boundary(end, is_end=True)) for start, end in _iter_outage_texts(row))
    if outages or cells.get("outages", "").casefold() == CLEAR_KEYWORD:
        fields["outages"] = outages
    if "sensitive" in cells:
        if (sensitive := _BOOLEANS.get(cells["sensitive"].casefold())) is None:
            raise ValueError(f"{cells['sensitive']!r} is not a valid value for `sensitive`. Write yes or no.")
        fields["sensitive"] = sensitive
    return fields


def _iter_outage_texts(row: SheetRow) -> Iterator[tuple[str, str]]:
    for text in re.split("[;|\n]", row.values["outages"]):
        if not is_missing(text) and text.casefold() != CLEAR_KEYWORD:
            start_text, *end_texts = _RANGE_SEPARATOR.split(text.strip(), maxsplit=1)
            yield start_text, end_texts[0] if end_texts else start_text
    for start_column, end_column in _CAMTRAPR_OUTAGE_COLUMNS:
        start_text, end_text = row.values[start_column], row.values[end_column]
        if not is_missing(start_text):
            yield start_text, row.values["end"] if is_missing(end_text) else end_text


def _list_date_texts(row: SheetRow) -> list[str]:
    return [row.values["start"], row.values["end"], *(text for outage in _iter_outage_texts(row) for text in outage)]
