"""Autocomplete species names, and suggest corrections so that a typo does not become a class."""

import difflib
from functools import lru_cache
from typing import Literal, NamedTuple

from pydantic import BaseModel

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.taxonomy.names import CHECKLIST_RECORD
from vsfg_pipeline.taxonomy.spelling import clean_name, normalize_name

MAX_COMPLETIONS = 8
_MIN_TYPO_SIMILARITY = 0.8
_NAMES_IN_USE_QUERY = """
SELECT taxon, count(*) AS uses, min(scientific_name) AS scientific_name FROM current_frame_labels
WHERE taxon NOT NULL GROUP BY ALL ORDER BY uses DESC, taxon
"""

MatchKind = Literal["exact", "start", "slip"]
"""The JSON values for an exact match, a match by word prefixes, and a likely typo."""


class NameCompletion(BaseModel):
    name: str
    scientific_name: str | None
    uses: int
    match: MatchKind


class _IndexedName(NamedTuple):
    """One spelling (common name, scientific name or synonym) of the species `name`."""

    name: str
    scientific_name: str | None
    key: str
    words: str
    """The spelling with a space before each word, so that a word prefix is found by one substring search."""


def complete_name(session: ReviewSession, text: str) -> list[NameCompletion]:
    """Return the names that match `text` exactly or by word prefixes or, if there are none, approximately.

    Within each kind of match, names in use come first, by descending frequency, and then the checklist's.
    """
    with session.lock_current():
        rows = session.fetch_rows(_NAMES_IN_USE_QUERY)
    use_counts = {row["taxon"]: row["uses"] for row in rows}
    entries = [entry for row in rows for entry in _index_spellings(row["taxon"], row["scientific_name"], [])]
    entries += _index_checklist(session.lake, session.lake.store.get_version(CHECKLIST_RECORD))

    key, prefixes = normalize_name(text), [f" {word}" for word in _normalize_words(text).split()]
    matches: list[tuple[_IndexedName, MatchKind]] = [(entry, "exact") for entry in entries if entry.key == key]
    matches += [(entry, "start") for entry in entries if all(prefix in entry.words for prefix in prefixes)]
    if not matches:
        entries_by_key = {entry.key: entry for entry in entries if abs(len(entry.key) - len(key)) <= 2}
        close_keys = difflib.get_close_matches(key, entries_by_key, MAX_COMPLETIONS, _MIN_TYPO_SIMILARITY)
        matches = [(entries_by_key[close_key], "slip") for close_key in close_keys]
    completions: dict[str, NameCompletion] = {}
    for (name, scientific_name, _, _), match in matches:
        if name not in completions and len(completions) < MAX_COMPLETIONS:
            completions[name] = NameCompletion(
                name=name, scientific_name=scientific_name, uses=use_counts.get(name, 0), match=match
            )
    return list(completions.values())


@lru_cache(maxsize=1)
def _index_checklist(lake: Lake, version: str) -> list[_IndexedName]:
    """Index the checklist's species. `version` is only the cache key."""
    return [
        entry
        for record in lake.store.get_records(CHECKLIST_RECORD).values()
        if not record["subspecies"]
        for entry in _index_spellings(record["species"], record["scientific_name"], record["synonyms"])
    ]


def _index_spellings(name: str, scientific_name: str | None, synonyms: list[str]) -> list[_IndexedName]:
    return [
        _IndexedName(name, scientific_name, normalize_name(spelling), _normalize_words(spelling))
        for spelling in (name, scientific_name, *synonyms)
        if spelling
    ]


def _normalize_words(text: str) -> str:
    return " " + clean_name(text).casefold().replace("-", " ").replace("'", "")
