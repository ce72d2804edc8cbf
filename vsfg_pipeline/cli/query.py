"""The `sql` command."""

import re
from typing import Annotated

import typer

from vsfg_pipeline.cli.context import JsonOption, open_lake, print_json, print_table
from vsfg_pipeline.utils.errors import VsfgError

MAX_PRINTED_ROWS = 200
_PREDICTION_VIEWS_PATTERN = re.compile("identifications|candidates|observations|rates", re.IGNORECASE)


def run_sql(query: Annotated[str, typer.Argument(metavar="QUERY")], as_json: JsonOption = False) -> None:
    """Run a DuckDB query over the lake. `SHOW TABLES` lists the views.

    Example: vsfg sql "SELECT species, count(*) FROM labels GROUP BY ALL"
    """
    import duckdb

    from vsfg_pipeline.lake.user_sql import run_user_sql
    from vsfg_pipeline.reader.snapshots import open_snapshot

    lake = open_lake()
    snapshot = open_snapshot(lake, predictions=bool(_PREDICTION_VIEWS_PATTERN.search(query)))
    try:
        table = run_user_sql(lake, snapshot, query)
    except duckdb.Error as error:
        raise VsfgError(f"{error}\n`vsfg sql 'SHOW TABLES'` lists the views.") from error
    if as_json:
        print_json(table.to_pylist())
    else:
        print_table(table.slice(0, MAX_PRINTED_ROWS).to_pylist())
        print(f"({len(table):,} rows{'; --json gives them all' if len(table) > MAX_PRINTED_ROWS else ''})")


def register_commands(app: typer.Typer) -> None:
    app.command("sql")(run_sql)
