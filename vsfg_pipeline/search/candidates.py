"""Ranks candidate species for a subject's embedding, and adjusts them by its visit and station history."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from vsfg_pipeline.config.search import SearchSettings
from vsfg_pipeline.models.species_scoring import SpeciesGallery
from vsfg_pipeline.search.answers import Answer, Candidate, ContextAdjustment, SupportingCrop
from vsfg_pipeline.search.context import CaptureContext, apply_history_prior, apply_visit_context, select_candidates
from vsfg_pipeline.search.generation import GenerationView
from vsfg_pipeline.search.queries import Query

MIN_REPORTED_CHANGE = 0.005  # Smaller probability changes are not reported.
_SUBSPECIES_NEIGHBORS = 5


class SpeciesPrediction(NamedTuple):
    species: str
    probability: float


class SpeciesRanker:
    """Scores species against one view's gallery."""

    def __init__(self, view: GenerationView, gallery: SpeciesGallery, settings: SearchSettings) -> None:
        self._view, self._gallery, self._settings = view, gallery, settings
        self._entries = view.entries

    def add_candidates(
        self, answer: Answer, query: Query, vector: np.ndarray, feature: np.ndarray, capture: CaptureContext
    ) -> None:
        """Set the candidates of `answer`. A labelled crop of the lake is not compared with its own group."""
        gallery, row = self._gallery, capture.row
        labelled = row is not None and self._view.species[row] >= 0
        groups = self._entries.get_values("group_id", np.array([row])) if labelled else None
        similarities = gallery.compute_similarities(vector[None], groups)
        scores = gallery.aggregate_scores(similarities)
        result = self._view.unknown_check.evaluate(scores, feature[None], groups)
        answer.unknown = bool(result.unknown[0])
        penalties = self._settings.known_margin * self._entries.count_contradictions(query.known, self._view.members)
        if penalties.any():
            scores = gallery.aggregate_scores(similarities - penalties)
        visual = final = result.scale_probabilities(gallery.compute_probabilities(scores))[0]
        seasonal, all_time = self._view.context_index.count_station_visits(capture, self._settings.context.history_days)
        if query.context and not answer.unknown and len(gallery.species) > 1:  # Context renormalizes to a sum of 1.
            final = self._apply_history(answer, self._apply_visit(answer, visual, capture), seasonal)

        # The threshold was calibrated without context, so context can prevent acceptance but not cause it.
        best = final.argmax()
        answer.accepted = bool(not answer.unknown and min(visual[best], final[best]) >= gallery.accept_above)
        for species in select_candidates(final, visual, self._settings.candidates):
            candidate = Candidate(
                species=gallery.species[species],
                probability=round(float(final[species]), 4),
                without_context=round(float(visual[species]), 4),
                first_record=bool(not answer.unknown and all_time.any() and not all_time[species]),
            )
            self._add_supporting_crops(candidate, species, similarities[0], penalties, query.filters.people)
            answer.candidates.append(candidate)

    def predict_species(self, rows: Sequence[int]) -> list[SpeciesPrediction | None]:
        """Return each row's first candidate without context, or None if the crop matches no labelled species."""
        cache, indices = self._view.predictions, np.array(rows, int)
        if len(missing := indices[np.isnan(cache[indices]).any(axis=1)]):
            vectors = self._view.generation.get_vectors(missing)
            scores, features = (
                self._gallery.predict_scores(vectors),
                self._view.generation.read_features(missing, vectors),
            )
            result = self._view.unknown_check.evaluate(scores, features)
            probabilities = result.scale_probabilities(self._gallery.compute_probabilities(scores))
            species_indices = np.where(result.unknown, -1, scores.argmax(axis=1))
            cache[missing] = np.stack([species_indices, probabilities.max(axis=1)], axis=1)
        return [
            SpeciesPrediction(self._gallery.species[int(species)], round(probability, 4)) if species >= 0 else None
            for species, probability in cache[indices].tolist()
        ]

    def _apply_visit(self, answer: Answer, probabilities: np.ndarray, capture: CaptureContext) -> np.ndarray:
        weight = self._settings.context.visit_weight
        if not weight or not len(rows := self._view.context_index.find_visit_rows(capture)):
            return probabilities
        labels = self._view.species[rows]
        others = (labels[:, None] == np.arange(len(probabilities))).astype(np.float32)
        if (labels < 0).any():
            others[labels < 0] = self._gallery.predict_probabilities(
                self._view.generation.get_vectors(rows[labels < 0])
            )
        adjusted = apply_visit_context(probabilities, others, weight)
        cause = f"{len(rows)} other frame{'s' * (len(rows) > 1)} of this visit"
        self._record_adjustment(answer, "visit", len(rows), cause, probabilities, adjusted)
        return adjusted

    def _apply_history(self, answer: Answer, probabilities: np.ndarray, visits: np.ndarray) -> np.ndarray:
        adjusted, count = (
            apply_history_prior(probabilities, visits, self._settings.context.history_limit),
            int(visits.sum()),
        )
        cause = f"{count} confirmed visit{'s' * (count > 1)} to this station at this time of year"
        self._record_adjustment(answer, "history", count, cause, probabilities, adjusted)
        return adjusted

    def _record_adjustment(
        self,
        answer: Answer,
        kind: Literal["visit", "history"],
        evidence: int,
        cause: str,
        before: np.ndarray,
        after: np.ndarray,
    ) -> None:
        old_first, new_first = before.argmax(), after.argmax()
        if old_first == new_first and abs(after - before).max() < MIN_REPORTED_CHANGE:
            return
        names, changed = self._gallery.species, new_first if old_first != new_first else abs(after - before).argmax()
        message = f"{cause} moved {names[changed]} from {before[changed]:.0%} to {after[changed]:.0%}"
        message += f", ahead of {names[old_first]}." if old_first != new_first else "."
        answer.context.append(
            ContextAdjustment(kind=kind, evidence=evidence, changed_first=bool(old_first != new_first), message=message)
        )

    def _add_supporting_crops(
        self, candidate: Candidate, species: int, similarities: np.ndarray, penalties: np.ndarray, people: bool
    ) -> None:
        """Set the candidate's nearest labelled crops, preferring distinct groups, and its subspecies by their vote."""
        ends, members = self._gallery.ends, self._view.members
        positions = np.arange(ends[species - 1] if species else 0, ends[species])
        candidate.scientific_name = self._entries.get_value("scientific_name", members[positions[0]])
        positions = positions[np.isfinite(similarities[positions])]
        positions = positions[np.argsort(penalties[positions] - similarities[positions], kind="stable")]

        votes: dict[str, float] = defaultdict(float)
        for rank, position in enumerate(positions[:_SUBSPECIES_NEIGHBORS], 1):
            if subspecies := self._entries.get_value("subspecies", members[position]):
                votes[subspecies] += 1 / rank
        candidate.subspecies = max(votes, key=votes.__getitem__, default=None)

        positions = positions if people else positions[~self._entries.get_array("has_person")[members[positions]]]
        is_repeated_group = np.ones(len(positions), bool)
        is_repeated_group[np.unique(self._gallery.groups[positions], return_index=True)[1]] = False
        candidate.examples = [
            SupportingCrop(
                crop_id=self._entries.get_value("crop_id", members[position]),
                similarity=round_similarity(similarities[position]),
            )
            for position in positions[np.sort(np.argsort(is_repeated_group, kind="stable")[: self._settings.examples])]
        ]


def round_similarity(similarity: float) -> float:
    """Round to four decimals and clip at 1, which float16 rounding error can exceed."""
    return round(min(float(similarity), 1), 4)
