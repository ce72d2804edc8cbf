"""Reads stored vectors with bounded memory and I/O."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.manifests import Manifest
from vsfg_pipeline.models.model import EmbeddingModel
from vsfg_pipeline.models.runtime.backends import map_in_threads
from vsfg_pipeline.stages.embedding.features import get_features

RowSelection = tuple[Manifest, np.ndarray]
"""A batch's manifest and ascending row indices in its `vectors` table."""


class _VectorPage(NamedTuple):
    path: Path
    metadata: pq.FileMetaData
    row_group: int
    rows: np.ndarray

    def read(self) -> np.ndarray:
        with pq.ParquetFile(self.path, metadata=self.metadata, page_checksum_verification=True) as file:
            vectors = file.read_row_group(self.row_group, ["vector"], use_threads=False)["vector"].combine_chunks()
        return vectors.flatten().to_numpy().reshape(len(vectors), -1)[self.rows]


def load_embeddings(lake: Lake, model: EmbeddingModel, crop_ids: Sequence[str]) -> np.ndarray:
    """Compute the embeddings from the cached features, which support random access, unlike a batch's table."""
    return model.embed(get_features(lake, model.card, crop_ids)[0].astype(np.float32))


def iter_vector_chunks(layout: WorkspaceLayout, selections: Sequence[RowSelection]) -> Iterator[np.ndarray]:
    """Yield the float16 vectors of `selections` in order, one Parquet row group at a time."""

    def iter_pages() -> Iterator[_VectorPage]:
        for manifest, rows in selections:
            path = manifest.get_path(layout, "vectors.parquet")
            metadata, start = pq.read_metadata(path), 0
            for row_group in range(metadata.num_row_groups):
                end = start + metadata.row_group(row_group).num_rows
                if len(page_rows := rows[(rows >= start) & (rows < end)]):
                    yield _VectorPage(path, metadata, row_group, page_rows - start)
                start = end

    return map_in_threads(_VectorPage.read, iter_pages())


@contextmanager
def spool_vectors(layout: WorkspaceLayout, selections: Sequence[RowSelection]) -> Iterator[np.ndarray]:
    """Yield the vectors as one float16 matrix, memory-mapped from a temporary file. `selections` must not be empty."""
    layout.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=layout.cache) as file:
        file.writelines(vectors.data for vectors in iter_vector_chunks(layout, selections))
        file.flush()
        yield np.asarray(np.memmap(file, np.float16, "r")).reshape(sum(len(rows) for _, rows in selections), -1)
