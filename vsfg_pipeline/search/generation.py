"""One search generation in memory, and views of it that include the decisions made since its build."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.config.ingest import CropSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.models.species_ranking import UnknownCheck
from vsfg_pipeline.models.species_scoring import MAX_CROPS_PER_SPECIES, SpeciesGallery, fit_gallery
from vsfg_pipeline.reader import label_overlay
from vsfg_pipeline.search.catalog import CatalogEntries
from vsfg_pipeline.search.context import ContextIndex
from vsfg_pipeline.search.neighbors import NeighborFinder
from vsfg_pipeline.stages.embedding.features import create_unknown_check, get_features
from vsfg_pipeline.stages.indexing.catalog import DECISIONS_VERSION_COUNT
from vsfg_pipeline.stages.indexing.faiss_index import SegmentedIndex
from vsfg_pipeline.stages.indexing.gallery import load_gallery
from vsfg_pipeline.stages.indexing.vectors import load_embeddings
from vsfg_pipeline.stages.labels.privacy import PrivacyState, read_privacy
from vsfg_pipeline.utils.errors import VsfgError


class SearchGeneration:
    """Loads all files of one catalog manifest together, so that a later run cannot change what it returns."""

    def __init__(self, lake: Lake) -> None:
        manifest = read_manifest(lake.layout, "search_catalog")
        if not manifest:
            raise VsfgError(f"Nothing in {lake.layout.root} is searchable yet. Use `vsfg run FOLDER` first.")
        manifest.require_intact(lake.layout)
        self.lake, self.manifest = lake, manifest
        self.crops = CropSettings(**manifest.facts["crops"])
        self.model = registry.load_model(lake, ModelCard(**manifest.facts["card"]))
        self.index = SegmentedIndex.open(lake.layout, manifest, self._load_full_vectors)
        self.entries = CatalogEntries(manifest.read_table(lake.layout, "entries"))
        positions = self.entries.get_array("position")
        members = np.flatnonzero(positions >= 0)
        gallery = load_gallery(lake.layout, manifest)
        self._published_view = GenerationView(self, self.entries, gallery, members[np.argsort(positions[members])])
        self._view, self._review_version = self._published_view, (-1, -1)
        self._privacy: PrivacyState | None = None
        self._lock = threading.Lock()

    def get_current_view(self) -> "GenerationView":
        """Return the view that includes all decisions. Without a new decision, this costs only a few small reads."""
        with self._lock:
            version, privacy = self.lake.decisions.get_review_version(), read_privacy(self.lake)
            if version != self._review_version or privacy is not self._privacy:
                overlay = label_overlay.get_label_overlay(self.lake, str(self.manifest.counts[DECISIONS_VERSION_COUNT]))
                view = self._published_view.apply_overlay(overlay) if overlay else self._published_view
                self._view = view.apply_privacy(privacy)
                self._review_version, self._privacy = version, privacy
            return self._view

    def get_vectors(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the embeddings of the entries `rows`, from the index if they are in it, else from cached features."""
        ids = self.entries.get_array("id")[rows]
        indexed = iter(self.index.get_vectors(ids[ids >= 0]) if (ids >= 0).any() else ())
        others = iter(self._load_embeddings(np.asarray(rows)[ids < 0]) if (ids < 0).any() else ())
        return np.array([next(indexed if id_ >= 0 else others) for id_ in ids.tolist()], np.float32)

    def read_features(self, rows: Sequence[int] | np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return the backbone features of the entries `rows`, whose embeddings are `vectors`."""
        card = self.model.card
        return get_features(self.lake, card, self.entries.get_values("crop_id", rows))[0] if card.has_head else vectors

    def _load_embeddings(self, rows: np.ndarray) -> np.ndarray:
        return load_embeddings(self.lake, self.model, self.entries.get_values("crop_id", rows))

    def _load_full_vectors(self, ids: np.ndarray) -> np.ndarray:
        return self._load_embeddings(
            self._rows_by_id[np.searchsorted(self.entries.get_array("id"), ids, sorter=self._rows_by_id)]
        )

    @cached_property
    def _rows_by_id(self) -> np.ndarray:
        return np.argsort(self.entries.get_array("id"))


class GenerationView:
    """The entries and gallery under one state of the labels. `members` has the entry row of each gallery crop."""

    def __init__(
        self, generation: SearchGeneration, entries: CatalogEntries, gallery: SpeciesGallery | None, members: np.ndarray
    ) -> None:
        self.generation, self.entries, self.gallery, self.members = generation, entries, gallery, members

    @cached_property
    def finder(self) -> NeighborFinder:
        return NeighborFinder(self.generation.index, self.entries, self.entries.get_array("id"))

    @cached_property
    def unknown_check(self) -> UnknownCheck:
        assert self.gallery
        crop_ids = self.entries.get_values("crop_id", self.members)
        return create_unknown_check(self.generation.lake, self.generation.model, self.gallery, crop_ids)

    @cached_property
    def species_names(self) -> list[str]:
        """The species that can be candidates."""
        return self.gallery.species if self.gallery else []

    @cached_property
    def species(self) -> np.ndarray:
        """Each row's label as an index in `names`, or -1."""
        return (
            pc.index_in(self.entries.table["species"], pa.array(self.species_names, pa.string()))
            .fill_null(-1)
            .to_numpy()
        )

    @cached_property
    def context_index(self) -> ContextIndex:
        return ContextIndex(self.entries, self.species, len(self.species_names))

    @cached_property
    def predictions(self) -> np.ndarray:
        """A lazily filled cache of each row's first candidate and its probability. Unfilled rows are NaN."""
        return np.full((len(self.entries.table), 2), np.nan, np.float32)

    def apply_privacy(self, privacy: PrivacyState) -> "GenerationView":
        entries = self.entries.apply_privacy(privacy)
        return self if entries is self.entries else GenerationView(self.generation, entries, self.gallery, self.members)

    def apply_overlay(self, overlay: label_overlay.LabelOverlay) -> "GenerationView":
        """Return a view whose gallery drops changed crops, adds newly labelled ones and keeps its calibration."""
        entries = self.entries.apply_overlay(overlay)
        before, after = (version.table["species"].fill_null("") for version in (self.entries, entries))
        changed = pc.not_equal(before, after).to_numpy() | ~entries.kept
        retained = ~changed[self.members]
        added = _select_gallery_rows(entries, np.flatnonzero(changed & entries.kept & ~entries.get_array("held_out")))
        if retained.all() and not len(added):
            return GenerationView(self.generation, entries, self.gallery, self.members)
        rows = np.concatenate([self.members[retained], added])
        if not len(rows):
            return GenerationView(self.generation, entries, None, rows)
        vectors = [*(self.gallery.vectors[retained] if self.gallery else ()), *self.generation.get_vectors(added)]
        gallery = fit_gallery(
            np.array(vectors),
            entries.get_values("species", rows),
            entries.get_values("group_id", rows),
            [False] * len(rows),
        )
        gallery = gallery.copy_calibration(self.gallery) if self.gallery else gallery
        return GenerationView(self.generation, entries, gallery, rows[gallery.rows])


def _select_gallery_rows(entries: CatalogEntries, rows: np.ndarray) -> np.ndarray:
    """Return at most `MAX_CROPS_PER_SPECIES` of `rows` per species, and one per duplicate cluster."""
    rows = rows[np.unique(entries.get_array("cluster")[rows], return_index=True)[1]]
    by_species = defaultdict(list)
    for row, species in zip(rows, entries.get_values("species", rows), strict=True):
        by_species[species].append(row)
    return np.array(
        [row for species, members in by_species.items() if species for row in members[:MAX_CROPS_PER_SPECIES]], int
    )
