"""Search by text description."""

import threading

import numpy as np
import pyarrow.compute as pc

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, read_manifest
from vsfg_pipeline.models import siglip
from vsfg_pipeline.search.catalog import CatalogEntries
from vsfg_pipeline.search.neighbors import NeighborFinder
from vsfg_pipeline.stages.indexing.assets import get_description_unavailable_reason
from vsfg_pipeline.stages.indexing.descriptions import load_description_vectors
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex
from vsfg_pipeline.utils.errors import VsfgError


class DescriptionSearchUnavailableError(VsfgError):
    """Search by description is disabled, not installed or not built."""


class DescriptionSearcher:
    """Opens the description index lazily, so that queries by photo never wait for it."""

    def __init__(self, lake: Lake, entries: CatalogEntries) -> None:
        self._lake, self._crop_ids = lake, entries.table["crop_id"]
        self._manifest = self._read_published_manifest()
        self._lock = threading.Lock()
        self._index_and_ids: tuple[SegmentedIndex, np.ndarray] | None = None
        self._cached_finder: tuple[CatalogEntries, NeighborFinder] | None = None

    @property
    def unavailable_reason(self) -> str | None:
        unbuilt = None if self._manifest else "The crops are not yet encoded for search by description. Use `vsfg run`."
        return get_description_unavailable_reason(self._lake) or unbuilt

    def is_superseded(self) -> bool:
        latest = self._read_published_manifest()
        return bool(latest and (not self._manifest or latest.version != self._manifest.version))

    def encode_text(self, text: str) -> np.ndarray:
        if not any(map(str.isalnum, text)):
            raise VsfgError("The description has no words. Try 'small songbird, white belly, black wings'.")
        settings = self._lake.settings
        return siglip.load_siglip(settings.runtime).encode_text(
            settings.search.description.template.replace("{}", text)
        )

    def get_finder(self, entries: CatalogEntries) -> NeighborFinder:
        if self.unavailable_reason or not self._manifest:
            raise DescriptionSearchUnavailableError(self.unavailable_reason)
        with self._lock:
            self._index_and_ids = self._index_and_ids or self._open_index(self._manifest)
            if not self._cached_finder or self._cached_finder[0] is not entries:
                self._cached_finder = entries, NeighborFinder(self._index_and_ids[0], entries, self._index_and_ids[1])
            return self._cached_finder[1]

    def _open_index(self, manifest: Manifest) -> tuple[SegmentedIndex, np.ndarray]:
        layout = self._lake.layout
        manifest.require_intact(layout, DescriptionSearchUnavailableError)
        table = manifest.read_table(layout, "ids")
        ids = table.filter(pc.field("live"))
        row_ids = ids["id"].take(pc.index_in(self._crop_ids, ids["crop_id"]))
        index = SegmentedIndex.open(
            layout,
            manifest,
            lambda index_ids: load_description_vectors(self._lake, table["crop_id"].take(index_ids).to_pylist()),
        )
        return index, row_ids.fill_null(-1).to_numpy()

    def _read_published_manifest(self) -> Manifest | None:
        manifest = read_manifest(self._lake.layout, "description_index")
        return None if not manifest or manifest.skipped else manifest
