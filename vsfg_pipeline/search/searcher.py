"""The search entry point, which the CLI, the web service and the Python API share."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.search.answers import Answer, ErrorKind, PartPoint, Parts, SearchResult
from vsfg_pipeline.search.candidates import SpeciesRanker, round_similarity
from vsfg_pipeline.search.catalog import FACETS
from vsfg_pipeline.search.context import CaptureContext
from vsfg_pipeline.search.descriptions import DescriptionSearcher, DescriptionSearchUnavailableError
from vsfg_pipeline.search.generation import GenerationView, SearchGeneration
from vsfg_pipeline.search.neighbors import NeighborFinder, SearchHit
from vsfg_pipeline.search.queries import Filters, Query
from vsfg_pipeline.search.subjects import (
    QuerySubject,
    extract_subjects,
    locate_part_points,
    to_crop_points,
    to_picture_points,
)
from vsfg_pipeline.stages.ingest.decoding.crop_image import get_crop_region
from vsfg_pipeline.utils.errors import UnreadableFileError, VsfgError
from vsfg_pipeline.utils.geometry import FULL_FRAME

PHOTO_BATCH_SIZE = 32


class CropNotFoundError(VsfgError):
    """No crop that is visible to the query has the requested id."""


_ERROR_KINDS: dict[type, ErrorKind] = {
    UnreadableFileError: "unreadable",
    CropNotFoundError: "not found",
    DescriptionSearchUnavailableError: "unavailable",
}


class _EncodedQuery(NamedTuple):
    subject: QuerySubject
    vector: np.ndarray
    feature: np.ndarray


class Searcher:
    """Searches one generation, including the decisions made since its build. It is thread-safe and writes no asset."""

    def __init__(self, lake: Lake) -> None:
        self._lake, self._settings = lake, lake.settings.search
        self._generation = SearchGeneration(lake)
        self._descriptions = DescriptionSearcher(lake, self._generation.entries)
        self.generation = self._generation.manifest.version
        self.model = self._generation.model.card.id

    @property
    def size(self) -> int:
        """The number of crops that a search can return."""
        return self._generation.get_current_view().finder.size

    @property
    def species(self) -> list[str]:
        """The species that can be candidates."""
        return self._generation.get_current_view().species_names

    @property
    def supports_descriptions(self) -> bool:
        """Whether search by description is ready."""
        return self._descriptions.unavailable_reason is None

    def is_superseded(self) -> bool:
        """Return whether a run has published a newer generation. This searcher remains usable."""
        latest = read_manifest(self._lake.layout, "search_catalog")
        return bool(latest and latest.version != self.generation) or self._descriptions.is_superseded()

    def warm_up(self) -> None:
        """Load the models and fill the caches, so that the first query does not wait for them."""
        photo = io.BytesIO()
        Image.new("RGB", (640, 480), "grey").save(photo, "JPEG")
        self.search([Query(photo=photo.getvalue(), filters=Filters(people=people)) for people in (True, False)])

    def search(self, queries: Sequence[Query]) -> list[Answer]:
        """Return one answer per query, in order. A failed query's answer has only its error."""
        view, answers = self._generation.get_current_view(), []
        for start in range(0, len(queries), PHOTO_BATCH_SIZE):
            chunk = queries[start : start + PHOTO_BATCH_SIZE]
            encoded = iter(self._encode_queries([query for query in chunk if query.photo is not None]))
            answers += [
                self._answer_query(view, query, None if query.photo is None else next(encoded)) for query in chunk
            ]
        return answers

    def list_filter_choices(self) -> dict[str, list[str]]:
        """Return the available values of each filter."""
        entries = self._generation.get_current_view().entries
        return {facet: entries.list_choices(facet) for facet in FACETS}

    def get_parts(self, query: Query) -> Parts:
        """Return the crop and body parts of the query's subject. Raise `VsfgError` if the query fails."""
        if query.crop_id is not None:
            view = self._generation.get_current_view()
            return self._get_stored_parts(view, _require_row(view, query.crop_id, query.filters.people))
        if query.photo is None:
            raise VsfgError("Parts cannot be located for a text query. Pass a photo or a crop id.")
        if isinstance(subject := self._extract_subjects([query])[0], UnreadableFileError):
            raise subject
        return self._locate_parts(subject.crop, {})

    def _get_stored_parts(self, view: GenerationView, row: int) -> Parts:
        (crop,) = view.entries.describe_rows([row])
        marked = to_crop_points(
            view.entries.get_value("parts", row), get_crop_region(crop["box"], self._generation.crops)
        )
        return self._locate_parts(next(iter_crop_images(self._lake, [crop["crop_id"]])), marked)

    def _locate_parts(self, crop: bytes, marked: dict[str, PartPoint]) -> Parts:
        return Parts(
            crop=crop,
            points=locate_part_points(self._generation.model, crop, marked, self._lake.settings.training.parts),
        )

    def _extract_subjects(self, queries: Sequence[Query]) -> list[QuerySubject | UnreadableFileError]:
        photos = [query.photo for query in queries if query.photo is not None]
        return extract_subjects(photos, self._lake.settings, self._generation.crops, [query.box for query in queries])

    def _encode_queries(self, queries: Sequence[Query]) -> list[_EncodedQuery | UnreadableFileError]:
        """Detect and encode the photos of `queries` as one batch, which uses all cores."""
        if not queries:
            return []
        model, subjects = self._generation.model, self._extract_subjects(queries)
        features = iter(list(model.extract_features(item.crop for item in subjects if isinstance(item, QuerySubject))))

        def embed_subject(subject: QuerySubject) -> _EncodedQuery:
            feature = next(features)
            return _EncodedQuery(subject, model.embed(feature[None])[0], feature)

        return [embed_subject(item) if isinstance(item, QuerySubject) else item for item in subjects]

    def _answer_query(
        self, view: GenerationView, query: Query, encoded: _EncodedQuery | UnreadableFileError | None
    ) -> Answer:
        answer = Answer(query=query.title, model=self.model, generation=self.generation)
        try:
            if isinstance(encoded, UnreadableFileError):
                raise encoded
            if query.text is not None:
                finder = self._descriptions.get_finder(view.entries)
                hits = self._find_ranked_hits(view, finder, query, self._descriptions.encode_text(query.text))
            else:
                hits = self._search_by_image(view, query, encoded, answer)
            answer.results = self._build_results(view, hits)
        except VsfgError as error:
            kind: ErrorKind = next(
                (kind for cause, kind in _ERROR_KINDS.items() if isinstance(error, cause)), "invalid"
            )
            return Answer(
                **answer.model_dump(include={"query", "model", "generation"}), error=str(error), error_kind=kind
            )
        return answer

    def _search_by_image(
        self, view: GenerationView, query: Query, encoded: _EncodedQuery | None, answer: Answer
    ) -> list[SearchHit]:
        if encoded:
            vector, capture = encoded.vector, self._find_capture_context(view, query)
            answer.boxes = [] if query.box or encoded.subject.boxes == [FULL_FRAME] else encoded.subject.boxes
            answer.box = query.box or next(iter(answer.boxes), None)
        else:
            row = _require_row(view, str(query.crop_id), query.filters.people)
            vector, capture = self._generation.get_vectors([row])[0], view.context_index.get_row_context(row)
            answer.box = view.entries.describe_rows([row])[0]["box"]
        if query.parts:
            parts = self._locate_parts(encoded.subject.crop, {}) if encoded else self._get_stored_parts(view, row)
            answer.parts = to_picture_points(
                parts.points, get_crop_region(answer.box or FULL_FRAME, self._generation.crops)
            )
        if view.gallery:
            feature = encoded.feature if encoded else self._generation.read_features([row], vector[None])[0]
            SpeciesRanker(view, view.gallery, self._settings).add_candidates(answer, query, vector, feature, capture)
        preferred_species = answer.candidates[0].species if answer.candidates and not answer.unknown else None
        min_similarity = self._settings.min_similarity
        return self._find_ranked_hits(
            view,
            view.finder,
            query,
            vector,
            -math.inf if min_similarity is None else min_similarity,
            preferred_species,
            capture.row,
        )

    def _find_capture_context(self, view: GenerationView, query: Query) -> CaptureContext:
        station = view.entries.find_code("station", query.station) if query.station else None
        gap = self._lake.settings.visits.gap_seconds
        return view.context_index.find_context(-1 if station is None else station, query.taken_at, gap)

    def _find_ranked_hits(
        self,
        view: GenerationView,
        finder: NeighborFinder,
        query: Query,
        vector: np.ndarray,
        min_similarity: float = -math.inf,
        preferred_species: str | None = None,
        excluded_row: int | None = None,
    ) -> list[SearchHit]:
        settings, k, known = self._settings, query.k, query.known
        if not k:
            return []
        if known.species and (code := view.entries.find_code("species", known.species)) is not None:
            preferred_species = view.entries.get_dictionary_column("species").values[code].as_py()
        preferred_species = preferred_species if settings.rerank_margin else None
        needs_reranking = preferred_species or known.sex or known.age or known.season

        def fetch_hits(count: int, per_visit: int) -> list[SearchHit]:
            hits = finder.find_nearest(vector, count, query.filters, per_visit, excluded_row)
            return [hit for hit in hits if hit.similarity >= min_similarity]

        hits = fetch_hits(
            max(k, settings.rerank_depth) if needs_reranking else k, min(settings.per_visit, math.ceil(k / 2))
        )
        if len(hits) < k:
            hits += [hit for hit in fetch_hits(k, k) if hit not in hits][: k - len(hits)]
        rows = np.array([hit.row for hit in hits], int)
        scores = np.array([hit.similarity for hit in hits])
        scores -= settings.known_margin * view.entries.count_contradictions(known, rows)
        if preferred_species:
            is_preferred = [
                preferred_species in (result.species, result.predicted_species)
                for result in self._build_results(view, hits)
            ]
            scores += settings.rerank_margin * np.array(is_preferred)
        return [hits[index] for index in np.argsort(-scores, kind="stable")[:k]]

    def _build_results(self, view: GenerationView, hits: Sequence[SearchHit]) -> list[SearchResult]:
        results = [
            SearchResult(
                **crop, similarity=round_similarity(hit.similarity), confirmed=crop["taxon"] not in (None, "unknown")
            )
            for hit, crop in zip(hits, view.entries.describe_rows([hit.row for hit in hits]), strict=True)
        ]
        unconfirmed = [(hit.row, result) for hit, result in zip(hits, results, strict=True) if not result.confirmed]
        if view.gallery and unconfirmed:
            predictions = SpeciesRanker(view, view.gallery, self._settings).predict_species(
                [row for row, _ in unconfirmed]
            )
            for (_, result), prediction in zip(unconfirmed, predictions, strict=True):
                result.predicted_species, result.predicted_probability = prediction or (None, None)
        return results


def _require_row(view: GenerationView, crop_id: str, people: bool) -> int:
    row = view.entries.find_row(crop_id)
    if row is None or (not people and view.entries.get_array("has_person")[row]):
        raise CropNotFoundError(
            f"No searchable crop has the id '{crop_id}'. A newly drawn box gets its crop id at the next `vsfg run`."
        )
    return row
