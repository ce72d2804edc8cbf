"""Incremental builds of unpartitioned assets: recompute the affected pictures and reuse the other rows.

Each build caches a change set, which lists the pictures whose rows it changed, and downstream builds start from it. A
change set identifies its tables by checksum. If one is missing or refers to other tables, the build is a full rebuild.
"""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.manifests import StoredFile
from vsfg_pipeline.lake.tables import TEXT
from vsfg_pipeline.utils.atomic import replace_atomically
from vsfg_pipeline.utils.hashing import compute_digest

DUPLICATE_LINKS = """
SELECT picture_id, duplicate_of FROM batch_ledger.crops
JOIN (SELECT unnest([crop_id, duplicate_of]) AS crop_id, duplicate_of FROM duplicates.duplicates) USING (crop_id)
"""
"""Links each picture to the duplicate clusters that contain one of its crops."""
MAX_SCOPE_PICTURES = 50_000
"""Above this scope size, an incremental build is hardly faster than a full rebuild."""
MAX_EXPANSION_ROUNDS = 20

_CHANGE_SET_KEY = "note"  # In the Parquet file's metadata.
_DIGEST_KEY = "digest"
_EXPAND_SCOPE = """
INSERT INTO scope SELECT DISTINCT picture_id FROM links ANTI JOIN scope USING (picture_id)
WHERE link_key IN (SELECT link_key FROM links SEMI JOIN scope USING (picture_id))
"""


class _ChangeSet(BaseModel):
    """The field names are stored keys."""

    tables: str
    """The checksums of the output's files."""
    replaced: str | None
    """The checksums of the previous output's files."""
    pictures: list[str] | None
    """The pictures whose rows may differ between `replaced` and `tables`. None means all pictures."""
    read: dict[str, dict[str, str]]
    """The checksums of the inputs, by asset and batch. An unpartitioned asset has the batch ''."""


class IncrementalScope:
    """The pictures that a build must recompute, in the SQL table scope(picture_id), unless `full_rebuild` is set.

    The scope starts as the pictures that upstream builds changed. A build adds those affected by its other inputs
    (`add_pictures`), adds their dependents (`expand`), restricts its input tables, runs the same SQL as a full rebuild,
    and merges the result into the previous rows (`merge_rows`). In a full rebuild those methods have no effect. `memo`
    is the auxiliary table that the previous build passed to `write_tables`.
    """

    def __init__(self, context: BuildContext, handled_inputs: Collection[str] = ()) -> None:
        """`handled_inputs` names the non-asset inputs whose changes the caller tracks. Others force a full rebuild."""
        self._context, self._query = context, context.upstream.query
        self._previous_tables: dict[str, pa.Table] = {}
        self.batches: set[str] = set()
        """The batches for which the output of an upstream asset was added, removed or changed."""
        change_set, self.memo = _read_change_set(context, context.spec.name)
        self._query("CREATE TEMP TABLE scope (picture_id TEXT)")
        tracked_inputs, previous = {*handled_inputs, *context.spec.upstream}, context.previous
        self.full_rebuild = not (
            change_set
            and previous
            and change_set.tables == _join_checksums(previous.files)
            and tracked_inputs.issuperset(name for name, _ in previous.inputs.items() ^ context.inputs.items())
        )
        if change_set and not self.full_rebuild:
            self._add_upstream_changes(change_set.read)

    def add_pictures(self, query: str, **tables: pa.Table) -> None:
        """Add the picture ids that `query` returns."""
        if not self.full_rebuild:
            self._query(f"INSERT INTO scope FROM ({query}) EXCEPT FROM scope", **tables)
            self.full_rebuild = self._count_pictures() > MAX_SCOPE_PICTURES

    def expand(self, links_query: str, **tables: pa.Table) -> None:
        """Add the pictures transitively linked to the scope. `links_query` returns rows of (picture_id, link key)."""
        if self.full_rebuild:
            return
        self._query(f"CREATE TEMP TABLE links AS FROM ({links_query}) AS link_rows(picture_id, link_key)", **tables)
        for _ in range(MAX_EXPANSION_ROUNDS):
            if not self._context.upstream.connection.execute(_EXPAND_SCOPE).fetchall()[0][0]:
                return
            if self._count_pictures() > MAX_SCOPE_PICTURES:
                break
        self.full_rebuild = True

    def restrict_tables(self, *names: str) -> None:
        """Limit the unpartitioned tables `names` to the scope. The full `asset.table` becomes `asset.all_table`."""
        for name in () if self.full_rebuild else names:
            asset, table = name.split(".")
            self._query(
                f"ALTER VIEW {name} RENAME TO all_{table};"
                f"CREATE TABLE {name} AS FROM {asset}.all_{table} SEMI JOIN scope USING (picture_id)"
            )

    def restrict_to_batches(self, batches: Collection[str], *names: str) -> None:
        """Limit the partitioned tables `names` to `batches`, so that no other batch's file is opened."""
        for name in () if self.full_rebuild else names:
            asset, table = name.split(".")
            if manifests := self._context.upstream.list_manifests(asset):
                layout = self._context.lake.layout
                parts = [manifest.read_table(layout, table) for manifest in manifests if manifest.batch in batches]
                batch_rows = pa.concat_tables(parts) if parts else self._query(f"FROM {name} LIMIT 0")
                self._query(f"DROP VIEW {name}; CREATE TABLE {name} AS FROM batch_rows", batch_rows=batch_rows)

    def read_previous(self, name: str) -> pa.Table:
        """Return the table `name` of the previous output."""
        if name not in self._previous_tables:
            self._previous_tables[name] = read_previous_table(self._context, name)
        return self._previous_tables[name]

    def merge_rows(
        self, name: str, relation: str, column: str = "picture_id", outdated: str = "FROM scope"
    ) -> pa.Table:
        """Return the rows of `relation`, plus the previous rows of the table `name` that are still valid.

        The query `outdated` returns the values of `column` whose previous rows are dropped. It may read those as
        `last`.
        """
        schema = self._context.spec.get_table(name).schema
        columns = ", ".join(f'"{column_name}"' for column_name in schema.names)
        new_rows = self._query(f"SELECT {columns} FROM {relation}").cast(schema)
        if self.full_rebuild:
            return new_rows
        previous_rows = self.read_previous(name)
        is_outdated = pc.is_in(previous_rows[column], self._query(outdated, last=previous_rows)[0].combine_chunks())
        return pa.concat_tables(
            [previous_rows.filter(pc.invert(is_outdated)) if pc.any(is_outdated).as_py() else previous_rows, new_rows]
        )

    def write_tables(
        self, tables: Mapping[str, pa.Table], changed: str = "FROM scope", memo: pa.Table | None = None
    ) -> None:
        """Write `tables` and the change set. The query `changed` returns the pictures whose rows may have changed."""
        with ThreadPoolExecutor() as executor:
            list(executor.map(self._context.write_table, tables, tables.values()))
        self._context.counts["pictures worked on"] = "all" if self.full_rebuild else self._count_pictures()
        write_change_set(self._context, None if self.full_rebuild else self._query(changed), memo)

    def _add_upstream_changes(self, previous_inputs: Mapping[str, Mapping[str, str]]) -> None:
        for asset, current in _get_upstream_checksums(self._context).items():
            previous = previous_inputs.get(asset, {})
            if "" not in current:
                self.batches.update(batch for batch, _ in previous.items() ^ current.items())
            elif current != previous:
                change_set, _ = _read_change_set(self._context, asset)
                if (
                    change_set
                    and change_set.pictures is not None
                    and (change_set.replaced, change_set.tables) == (previous.get(""), current[""])
                ):
                    pictures = pa.table({"picture_id": pa.array(change_set.pictures, TEXT)})
                    self.add_pictures("FROM changed_pictures", changed_pictures=pictures)
                else:
                    self.full_rebuild = True

    def _count_pictures(self) -> int:
        return int(self._query("SELECT count(*) FROM scope")[0][0].as_py())


def read_previous_table(context: BuildContext, name: str) -> pa.Table:
    """Return the table `name` of the previous output, or an empty table if there is no previous output."""
    return (
        context.previous.read_table(context.lake.layout, name)
        if context.previous
        else context.spec.get_table(name).schema.empty_table()
    )


def write_change_set(context: BuildContext, pictures: pa.Table | None, memo: pa.Table | None = None) -> None:
    """Record that only the rows of `pictures` differ from the previous output. Call it after writing all tables."""
    change_set = _ChangeSet(
        tables=_join_checksums(context.files),
        replaced=_join_checksums(context.previous.files) if context.previous else None,
        pictures=None if pictures is None or len(pictures) > MAX_SCOPE_PICTURES else pictures[0].to_pylist(),
        read=_get_upstream_checksums(context),
    ).model_dump_json()
    memo = (pa.table({}) if memo is None else memo).replace_schema_metadata(
        {_CHANGE_SET_KEY: change_set, _DIGEST_KEY: compute_digest(change_set)}
    )
    with replace_atomically(_get_change_set_path(context, context.spec.name)) as path, path.open("wb") as file:
        pq.write_table(memo, file, use_dictionary=False, write_page_checksum=True)


def _read_change_set(context: BuildContext, asset: str) -> tuple[_ChangeSet | None, pa.Table]:
    try:
        with pq.ParquetFile(_get_change_set_path(context, asset), page_checksum_verification=True) as file:
            memo = file.read(None if asset == context.spec.name else [])
            metadata = file.metadata.metadata
            change_set, checksum = (metadata[key.encode()].decode() for key in (_CHANGE_SET_KEY, _DIGEST_KEY))
        return _ChangeSet.model_validate_json(change_set) if compute_digest(change_set) == checksum else None, memo
    except (OSError, ValueError, KeyError):
        return None, pa.table({})


def _get_change_set_path(context: BuildContext, asset: str) -> Path:
    return context.lake.layout.cache / "changes" / f"{asset}.parquet"


def _get_upstream_checksums(context: BuildContext) -> dict[str, dict[str, str]]:
    list_manifests = context.upstream.list_manifests
    return {
        asset: {manifest.batch or "": _join_checksums(manifest.files) for manifest in list_manifests(asset)}
        for asset in context.spec.upstream
    }


def _join_checksums(files: Mapping[str, StoredFile]) -> str:
    return " ".join(files[name].checksum for name in sorted(files))
