"""Parse the syntax of a label name: sex and age qualifiers, index order ("Owl, Great Grey") and lists."""

import re
from collections.abc import Callable

from vsfg_pipeline.taxonomy.spelling import clean_name, split_words
from vsfg_pipeline.taxonomy.vocabulary import ANIMAL_NOUNS, NAME_MODIFIERS, QUALIFIERS

_QUALIFIER = rf"(?:{'|'.join(sorted(QUALIFIERS, key=len, reverse=True))})\.?"
_QUALIFIER_RUN = rf"{_QUALIFIER}(?:[ ,]+{_QUALIFIER})*"
_QUALIFIED_NAME = re.compile(
    rf"(?:(?P<prefix>{_QUALIFIER_RUN}) )?(?P<name>.*?\w.*?)(?:[ ,(\[-]+(?P<suffix>{_QUALIFIER_RUN})[)\]]?)?",
    re.IGNORECASE,
)
_MAX_NAME_LENGTH = 200  # Bounds the backtracking of `_QUALIFIED_NAME`.
# A separator inside parentheses, or before the year of a taxonomic authority, is part of the name.
LIST_PUNCTUATION = re.compile(r"[,;+|](?![^(]*\))(?! ?\d{4}$)(?= ?\w)")
_LIST_SEPARATOR = re.compile(rf"{LIST_PUNCTUATION.pattern}(?: and )?| (?:and|&) ", re.IGNORECASE)
_ADJECTIVE = re.compile(r"(?:\w{3}ed|'s|s')$")


def split_qualifiers(name: str) -> tuple[str, dict[str, str]]:
    """Split "Mallard (adult male)" into "Mallard" and {"age": "adult", "sex": "male"}."""
    match = _QUALIFIED_NAME.fullmatch(clean_name(name)) if len(name) <= _MAX_NAME_LENGTH else None
    if not match or not (match["prefix"] or match["suffix"]) or match["name"].count("(") != match["name"].count(")"):
        return name, {}
    qualifiers = re.findall(r"[^ ,.]+", f"{match['prefix'] or ''} {match['suffix'] or ''}".casefold())
    pairs = {QUALIFIERS[word] for word in qualifiers if word in QUALIFIERS}
    attributes = [attribute for attribute, _ in pairs]
    return match["name"], {attribute: value for attribute, value in pairs if attributes.count(attribute) == 1}


def uninvert_name(name: str, is_known: Callable[[str], bool]) -> str:
    """Return "Great Grey Owl" for "Owl, Great Grey", and `name` itself if it is not in index order."""
    head, _, modifiers = (part.strip() for part in clean_name(name).partition(","))
    if not head or not modifiers or LIST_PUNCTUATION.search(modifiers):
        return name
    natural_order = f"{modifiers} {head}"
    is_adjective = split_words(modifiers)[-1] in NAME_MODIFIERS or _ADJECTIVE.search(modifiers.casefold())
    is_inverted = is_known(natural_order) or (_ends_in_animal_noun(head) and is_adjective and not is_known(modifiers))
    return natural_order if is_inverted else name


def split_name_list(name: str, is_known: Callable[[str], bool]) -> list[str]:
    """Return the items of "Mallard, Coot", or `[name]` unless every item is recognized as a name."""
    items = [item.strip() for item in _LIST_SEPARATOR.split(clean_name(name))]
    base_names = (split_qualifiers(item)[0] for item in items)
    is_list = len(items) > 1 and all(is_known(base) or _ends_in_animal_noun(base) for base in base_names)
    return items if is_list else [name]


def _ends_in_animal_noun(name: str) -> bool:
    last_word = split_words(name)[-1]
    return last_word in ANIMAL_NOUNS or last_word.removesuffix("s") in ANIMAL_NOUNS
