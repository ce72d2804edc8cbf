"""The argument of an asset's build function: its input snapshot, and methods that write its output."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vsfg_pipeline.lake.batches import Batch
from vsfg_pipeline.lake.build_spec import BuildSpec
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, StoredFile
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import VECTOR
from vsfg_pipeline.utils.atomic import commit_file, create_temporary_path
from vsfg_pipeline.utils.hashing import compute_file_digest

# Manifest inputs that keep an output stale, and their value.
UNREACHABLE_INPUT = "the unreachable folder"
RETRY_INPUT = "files to try again"
MARKER_VALUE = "yes"


class BuildContext:
    """Output is published only after the build function returns. A declared table that is not written is empty."""

    def __init__(
        self,
        lake: Lake,
        spec: BuildSpec,
        batch: Batch | None,
        upstream: Snapshot,
        inputs: dict[str, str],
        previous: Manifest | None,
    ) -> None:
        self.lake = lake
        self.settings = lake.settings
        self.spec = spec
        self._batch = batch
        self.upstream = upstream
        """The inputs, limited to `batch` for a partitioned asset. Superseded files remain for `GRACE_SECONDS`."""
        self.inputs = inputs
        """The input versions for the manifest. A build that modifies one of its own inputs updates them."""
        self.previous = previous
        """The previous output, if it is intact. It may be used to save work, but must not affect the result."""
        self.files: dict[str, StoredFile] = {}
        self.facts: dict[str, Any] = {}
        """Small JSON values for downstream assets. They are part of the version, so they must hold no timestamps."""
        self.counts: dict[str, int | float | str] = {}
        """Shown in Dagster's UI."""
        self.notes: list[str] = []
        """Messages for the user, shown by `vsfg run` and `vsfg status`."""
        self.skipped: str | None = None
        """The reason why the build was skipped."""
        self.preview: str | None = None
        """Markdown for Dagster's UI. By default, the UI shows the first rows of the first table."""

    @property
    def batch(self) -> Batch:
        if self._batch is None:
            raise TypeError(f"{self.spec.name} is not partitioned by batch")
        return self._batch

    def write_table(self, name: str, rows: pa.Table | Sequence[Mapping[str, Any]]) -> None:
        """Sort `rows` and write them as the declared table `name`."""
        table_spec = self.spec.get_table(name)
        if isinstance(rows, pa.Table):
            table = rows.select(table_spec.schema.names).cast(table_spec.schema)
        else:
            table = pa.Table.from_pylist(list(rows), table_spec.schema)
        self.write_table_chunks(
            name, [table.sort_by([(column, "ascending") for column in table_spec.order]).combine_chunks()]
        )

    def write_table_chunks(self, name: str, chunks: Iterable[pa.Table]) -> None:
        """Write a table that does not fit in memory. `chunks` must have its declared schema and order."""
        schema = self.spec.get_table(name).schema
        options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
        if VECTOR in schema.types:  # Compression saves only 10% on vectors and doubles the write and read time.
            options |= {"compression": "none", "write_statistics": False}
        with (
            self.create_file(f"{name}.parquet") as path,
            path.open("wb") as file,
            pq.ParquetWriter(file, schema, **options) as writer,
        ):
            for chunk in chunks:
                writer.write_table(chunk, row_group_size=65_536)  # DuckDB parallelizes by row group.

    @contextmanager
    def create_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, and on exit add the file there to the output as `name`."""
        layout = self.lake.layout
        directory = layout.get_output_directory(self.spec.name, self._batch.name if self._batch else None)
        with create_temporary_path(directory, Path(name).suffix) as temporary_path:
            yield temporary_path
            checksum, size = compute_file_digest(temporary_path), temporary_path.stat().st_size
            path = (directory / name).with_stem(f"{Path(name).stem}-{checksum}")
            try:
                commit_file(temporary_path, path)
            except PermissionError:  # Windows cannot replace an index that a search has memory-mapped.
                if not path.exists() or compute_file_digest(path) != checksum:
                    raise
                path.touch()
        self.files[name] = StoredFile(path=path.relative_to(layout.derived).as_posix(), size=size, checksum=checksum)

    def mark_originals_unreachable(self) -> None:
        """Record that stored data replaced an unreachable batch directory, to rebuild when it is reachable."""
        self.inputs[UNREACHABLE_INPUT] = MARKER_VALUE

    def mark_for_retry(self) -> None:
        """Record that a file had a transient failure. The output is published but remains stale."""
        self.inputs[RETRY_INPUT] = MARKER_VALUE
