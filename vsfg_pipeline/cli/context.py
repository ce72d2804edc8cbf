"""Options and helpers that the commands share: opening the workspace and printing results."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from vsfg_pipeline.lake.lake import Lake

JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Report the changes without storing them.")]
ColumnsOption = Annotated[
    list[str] | None, typer.Option("--column", metavar="OURS=THEIRS", help="Your header for one of vsfg's columns.")
]
EncodingOption = Annotated[str | None, typer.Option("--encoding", help="The encoding if not UTF-8, such as cp1252.")]
DateOrderOption = Annotated[Literal["dmy", "mdy"] | None, typer.Option("--date-order", help="How to read 01/02/2024.")]
RUN_HINT = "`vsfg run` brings the tables up to date."


def open_lake(assignments: Sequence[str] = ()) -> "Lake":
    """Open the workspace given by `-w`, VSFG_WORKSPACE or the current directory, and apply `assignments`."""
    from vsfg_pipeline.lake.workspace import find_workspace_root, open_workspace

    return open_workspace(find_workspace_root(), assignments)


def print_json(value: object) -> None:
    """Print `value` as strict JSON, with non-finite numbers as null."""
    print(json.dumps(json.loads(json.dumps(value, default=_to_json_value), parse_constant=lambda _: None)))


def _to_json_value(value: object) -> object:
    if isinstance(value, Decimal):  # DuckDB returns integer sums as Decimal.
        return int(value) if value == int(value) else float(value)
    return value.hex() if isinstance(value, bytes) else value.isoformat() if isinstance(value, date) else str(value)


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    from tabulate import tabulate

    cells = [{name: round(cell, 4) if isinstance(cell, float) else cell for name, cell in row.items()} for row in rows]
    print(tabulate(cells, headers="keys", disable_numparse=True))


def quote_argument(argument: object) -> str:
    """Quote `argument` for this system's shell, for use in a suggested command."""
    return f'"{argument}"' if os.name == "nt" else shlex.quote(str(argument))
