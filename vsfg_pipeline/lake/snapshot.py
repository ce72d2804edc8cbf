"""Read a fixed version of the published outputs, as Arrow tables or through DuckDB."""

import glob
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from vsfg_pipeline.lake.build_spec import CODE_INPUT, BuildSpec
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.lake.tables import VECTOR, TableSpec

_SQL_VECTOR = pa.list_(pa.float32())  # DuckDB widens float16 from Parquet, and rejects it from Arrow.
_VIEWS_SQL = Path(__file__).with_name("views.sql").read_text(encoding="utf-8")
_VIEW_STATEMENTS = [view for view in _VIEWS_SQL.split(";") if view.strip()]


class Snapshot:
    """In SQL, each table is named `asset.table`. A view of views.sql exists if the snapshot has all its sources."""

    def __init__(
        self, layout: WorkspaceLayout, specs: Sequence[BuildSpec], manifests: Mapping[str, Sequence[Manifest]]
    ) -> None:
        self._layout = layout
        self._specs = {spec.name: spec for spec in specs}
        self._manifests = manifests

    def list_manifests(self, asset: str) -> Sequence[Manifest]:
        """Return the manifests of `asset`: one for each built partition, or at most one if it is unpartitioned."""
        return self._manifests[asset]

    def get_manifest(self, asset: str) -> Manifest:
        (manifest,) = self._manifests[asset]
        return manifest

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Return the table `name`, of the form `asset.table`, concatenated across batches."""
        asset, table = name.split(".")
        empty = self._specs[asset].get_table(table).schema.empty_table()
        empty = empty.select(columns or empty.column_names)
        parts = [
            manifest.read_table(self._layout, table, columns).cast(empty.schema) for manifest in self._manifests[asset]
        ]
        return pa.concat_tables([empty, *parts])

    def query(self, query: str, values: Sequence[Any] = (), **tables: pa.Table) -> pa.Table:
        """Run `query` with the parameters `values`. Each of `tables` is registered under its keyword."""
        for name, table in tables.items():
            self.connection.register(name, table)
        result = self.connection.sql(query, params=values or None)
        return pa.table({}) if result is None else result.to_arrow_table()

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """An in-memory DuckDB database with views over the Parquet files."""
        connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": str(self._layout.cache / "spill"),
            }
        )
        connection.execute("SET enable_progress_bar = false")
        relations = set()
        for spec in self._specs.values():
            connection.execute(f"CREATE SCHEMA {spec.name}")
            for table in spec.tables:
                self._create_relation(connection, spec, table)
                relations.add(f"{spec.name}.{table.name}")
        for view in _VIEW_STATEMENTS:
            if relations.issuperset(re.findall(r"(?:FROM|JOIN) ([\w.]+)", view)):
                connection.execute(view)
                relations.update(re.findall(r"CREATE VIEW (\w+)", view))
        return connection

    def _create_relation(self, connection: duckdb.DuckDBPyConnection, spec: BuildSpec, table: TableSpec) -> None:
        """Create `asset.table`. For an earlier `code_version`, missing tables are empty and missing columns null."""
        name, file_name = f"{spec.name}.{table.name}", f"{table.name}.parquet"
        manifests = [manifest for manifest in self._manifests[spec.name] if file_name in manifest.files]
        fields = [(column.name, _SQL_VECTOR if column.type == VECTOR else column.type) for column in table.columns]
        empty_table = pa.schema(fields).empty_table()
        if not manifests:
            connection.from_arrow(empty_table).create(name)
            return
        paths = (
            glob.escape(str(manifest.get_path(self._layout, file_name))).replace("'", "''") for manifest in manifests
        )
        path_list = ", ".join(f"'{path}'" for path in paths)
        is_outdated = any(manifest.inputs.get(CODE_INPUT) != str(spec.code_version) for manifest in manifests)
        query = f"FROM read_parquet([{path_list}], hive_partitioning = false, union_by_name = {is_outdated})"
        if is_outdated:
            stored_columns, declared = connection.sql(query).columns, connection.from_arrow(empty_table)
            columns = ", ".join(
                f'"{column}"' if column in stored_columns else f'NULL::{column_type} AS "{column}"'
                for column, column_type in zip(declared.columns, declared.types, strict=True)
            )
            query = f"SELECT {columns} {query}"
        connection.execute(f"CREATE VIEW {name} AS {query}")
