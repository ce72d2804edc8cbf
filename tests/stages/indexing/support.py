from pathlib import Path

import pyarrow.parquet as pq


def track_embedding_reads(monkeypatch):
    """Return a set that collects the output directory of each batch whose embeddings are opened from now on."""
    directories, open_parquet = set(), pq.ParquetFile

    def open_and_record(path, **options):
        if (directory := Path(str(path)).parent).parent.name == "embeddings":
            directories.add(directory)
        return open_parquet(path, **options)

    monkeypatch.setattr(pq, "ParquetFile", open_and_record)
    return directories
