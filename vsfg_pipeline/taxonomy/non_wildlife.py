"""Recognize label names that denote a person or a vehicle."""

import re
from functools import lru_cache

from vsfg_pipeline.taxonomy.spelling import normalize_name, split_words
from vsfg_pipeline.taxonomy.vocabulary import NON_WILDLIFE_CATEGORIES, QUALIFIERS


def _pluralize_words(words: str) -> frozenset[str]:
    return frozenset(word + suffix for word in words.split() for suffix in ("", "s"))


# These are in no species name, so they denote a person wherever they occur in a label.
_UNAMBIGUOUS_NOUNS = _pluralize_words("""
human person people hiker researcher cyclist bicyclist motorcyclist pedestrian tourist technician volunteer staff
personnel scientist biologist ecologist surveyor photographer birder birdwatcher backpacker skier villager trespasser
fieldworker dogwalker setup takedown homo sapien employee contractor intern naturalist trekker hillwalker bushwalker
kayaker snowmobiler neighbor neighbour
""")
# These also occur in species names (Caterpillar Hunter, Road Runner), so every other word must be a modifier.
_AMBIGUOUS_NOUNS = _pluralize_words("""
hunter ranger walker runner rider biker trapper poacher farmer herder shepherd logger worker warden keeper gamekeeper
guard guide visitor observer student crew team camper climber rambler angler fisherman fishermen equestrian
landowner ringer bander man woman child children boy girl pickup retrieval maintenance service servicing installation
""") | {"jogger"}
# Alone, these are product categories or ordinary words.
_MODIFIED_NOUNS = frozenset(["men", "women", "kids", "joggers", "resident", "check", "checking", "change"])
_MODIFIERS = _pluralize_words("""
a an the of on in at by one two three several group unknown unidentified other local park forest game field research
project camera cam trap card battery sd site trail mountain bike bicycle horse horseback foot dog member
""") | frozenset(QUALIFIERS)
_COMPOUNDS = re.compile(r"\b(set|pick|take) (up|down)\b")
_NOT_A_PERSON = re.compile(r"\b(?:no|non|not|not a|without) \w+|\bhuman (?:bot ?fly|flea|louse)\b")
_CLAUSE_SEPARATOR = re.compile(r"[,;:+&/|?!]|\s(?:and|with|or|-)\s", re.IGNORECASE)


@lru_cache(maxsize=2**16)
def get_non_wildlife_category(name: str) -> str | None:
    """Return "person" or "vehicle" if `name` denotes one. A list that includes a person is "person"."""
    clauses = _CLAUSE_SEPARATOR.split(name.replace("_", " ").replace("[", "(").replace("]", ")"))
    if any(_is_person_clause(clause) or _is_person_clause(clause.partition("(")[0]) for clause in clauses):
        return "person"
    return get_literal_category(name)


def get_literal_category(name: str) -> str | None:
    """Return "person" or "vehicle" only if all of `name` is a key of `NON_WILDLIFE_CATEGORIES`, such as "human"."""
    return NON_WILDLIFE_CATEGORIES.get(normalize_name(name))


def _is_person_clause(clause: str) -> bool:
    text = _COMPOUNDS.sub(r"\1\2", _NOT_A_PERSON.sub("", " ".join(split_words(clause))))
    words = {word for word in text.split() if not word.isdecimal() and word != "x"}
    if words & _UNAMBIGUOUS_NOUNS:
        return True
    nouns = words - _MODIFIERS
    if not nouns or not nouns <= _AMBIGUOUS_NOUNS | _MODIFIED_NOUNS:
        return False
    # "German Shepherd" has a word that is no modifier; "shepherd dog" and "guard dog" end in the animal.
    return not text.endswith(("dog", "dogs")) and bool(nouns & _AMBIGUOUS_NOUNS or len(text.split()) > 1)
