"""Run a user's SQL. It may read any file, and writes only with a top-level COPY to one checked file.

DuckDB's `allowed_paths` cannot grant reading without writing, so its settings are locked and statements are checked.
"""

import json
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.output_paths import check_output_path
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.utils.errors import VsfgError

_CONFIGURATION = """
SET allow_persistent_secrets = false;
SET allowed_configs = ['TimeZone', 'Calendar', 'threads', 'memory_limit', 'search_path', 'schema'];
SET lock_configuration = true
"""
# With no file attached, these change only the in-memory database.
_QUERY_TYPES = {"SELECT", "CREATE", "CREATE_FUNC", "INSERT", "UPDATE", "DELETE", "MERGE_INTO", "ALTER", "DROP", "COPY"}
_SESSION_TYPES = {"SET", "VARIABLE_SET", "TRANSACTION", "CALL"}
# These can contain or expand to a statement of another type.
_WRAPPER_TYPES = {"EXPLAIN", "PRAGMA", "MULTI"}
_FILE_COMMANDS = {"attach", "export", "import", "import_database", "install", "load", "update"}
_DYNAMIC_SQL_FUNCTIONS = {"query", "json_execute_serialized_sql"}
_HINT = "SQL can write only with COPY (QUERY) TO 'FILE', as a statement of its own, outside the lake and its batches."


class _Token(NamedTuple):
    offset: int
    """In bytes of UTF-8."""
    text: str
    """Lower case. Only the first character of an operator or a string."""


def run_user_sql(lake: Lake, snapshot: Snapshot, query: str) -> pa.Table:
    """Return the result of the last statement of `query`. This locks the configuration of `snapshot`."""
    snapshot.query(_CONFIGURATION)
    result = pa.table({})
    for statement in snapshot.connection.extract_statements(query):
        tokens = _tokenize(statement.query)
        _check_statement(statement.type.name, [token.text for token in tokens])
        if target_clause := _find_copy_target(statement.query, tokens):
            check_output_path(lake, _resolve_copy_target(snapshot, target_clause))
        result = snapshot.query(statement.query)
    return result


def _tokenize(statement: str) -> list[_Token]:
    encoded, pattern = statement.encode(), re.compile(rb'"[^"]*"|\w+|.', re.DOTALL)
    matches = (pattern.match(encoded, offset) for offset, _ in duckdb.tokenize(statement))
    return [_Token(match.start(), match[0].decode(errors="replace").lower()) for match in matches if match]


def _check_statement(statement_type: str, tokens: list[str]) -> None:
    if statement_type not in _QUERY_TYPES | _SESSION_TYPES | _WRAPPER_TYPES:
        raise VsfgError(f"{statement_type} statements are not allowed. {_HINT}")
    if "copy" in tokens[1:]:  # DuckDB also runs COPY inside WITH and EXPLAIN ANALYZE.
        raise VsfgError(f'A nested COPY is not allowed; write a column of that name as "copy". {_HINT}')
    called_functions = {token.strip('"') for token, next_token in pairwise(tokens) if next_token == "("}
    forbidden = called_functions & _DYNAMIC_SQL_FUNCTIONS
    if statement_type in _WRAPPER_TYPES:
        forbidden |= {token.strip('"') for token in tokens} & _FILE_COMMANDS
    if forbidden:
        raise VsfgError(f"{min(forbidden).upper()} is not allowed. {_HINT}")


def _find_copy_target(statement: str, tokens: list[_Token]) -> str | None:
    """Return the text of a COPY statement from its TO onwards, or None for any other statement."""
    depth = 0
    for token in tokens if tokens and tokens[0].text == "copy" else ():
        depth += (token.text == "(") - (token.text == ")")
        if depth == 0 and token.text == "to":
            return statement.encode()[token.offset :].decode()
    return None


def _resolve_copy_target(snapshot: Snapshot, target_clause: str) -> Path:
    """Let DuckDB bind the file name and options. The source is a constant, since a file scan cannot be serialized."""
    serialized = snapshot.query("SELECT json_serialize_plan(?)", [f"COPY (SELECT 1) {target_clause}"])
    response = json.loads(serialized[0][0].as_py())
    if response["error"]:
        raise VsfgError(f"COPY options must be valid and name no column: {response['error_message']}\n{_HINT}")
    plan = response["plans"][0]
    file_path = plan["file_path"]
    if plan["per_thread_output"] or plan["partition_output"] or plan["rotate"] or re.match(r"\w\w+:/", file_path):
        raise VsfgError(f"COPY to '{file_path}' must write a single local file. {_HINT}")
    return Path(os.path.expanduser(file_path))
