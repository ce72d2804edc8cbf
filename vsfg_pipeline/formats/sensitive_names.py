"""Expand `export.sensitive_species` to every name that denotes one of those taxa or a taxon within it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.taxonomy.names import CHECKLIST_RECORD, NAME_RULE_RECORD, RawTaxonName, classify_spellings
from vsfg_pipeline.taxonomy.parsing import split_qualifiers
from vsfg_pipeline.taxonomy.spelling import normalize_name, split_words
from vsfg_pipeline.taxonomy.text_matching import NameMatcher
from vsfg_pipeline.taxonomy.vocabulary import KNOWN_WORDS

_BINOMIAL = re.compile(r"([A-Z])[a-z]+ ([a-z]{4,})")
_RANK_WORDS = re.compile(r"\b(?:spp?|species|genus|family|order|all)\b\.?", re.IGNORECASE)
# Letters that a bird banding code takes from each word of a name, by the name's word count.
_BANDING_CODE_LETTERS = {2: (2, 2), 3: (1, 1, 2), 4: (1, 1, 1, 1)}


class NameLink(NamedTuple):
    """If any of `sources` is sensitive, then all of `targets` are."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]


def build_sensitive_matcher(lake: Lake, name_pairs: Iterable[RawTaxonName]) -> NameMatcher:
    """Return a matcher whose tags are the entries of `export.sensitive_species`.

    `name_pairs` are the common and scientific names that labels and packages give together. Links only add names, so
    no checklist, name rule or label can make a name less sensitive.
    """
    links = {*_iter_checklist_links(lake), *_iter_name_rule_links(lake), *_iter_pair_links(name_pairs)}
    matcher = NameMatcher()
    pending: list[tuple[str, str]] = []
    for listed_name in lake.settings.export.sensitive_species:
        for name in _expand_listed_name(listed_name):
            matcher.add_name(name, listed_name)
            pending.append((name, listed_name))
            if code := _derive_banding_code(name):
                matcher.add_code(code, listed_name)

    targets_by_source: dict[str, set[str]] = defaultdict(set)
    for link in links:
        for source in link.sources:
            targets_by_source[source].update(link.targets)
    targets_by_key: dict[str, set[str]] = defaultdict(set)
    for source, targets in targets_by_source.items():
        targets_by_key[normalize_name(source)] |= targets
        # Only a listed name matches loosely. Derived names link by equality, so that the set does not drift.
        pending += [(target, listed_name) for listed_name in matcher.find_tags(source) for target in targets]

    visited = set()
    while pending:
        name, listed_name = item = pending.pop()
        if item not in visited:
            visited.add(item)
            matcher.add_name(name, listed_name)
            if binomial := _BINOMIAL.fullmatch(name):
                matcher.add_name(" ".join(binomial.groups()), listed_name)
            pending += [(target, listed_name) for target in targets_by_key.get(normalize_name(name), ())]
    return matcher


def _expand_listed_name(listed_name: str) -> set[str]:
    """Return the names that `listed_name` covers.

    Labels rarely state the subspecies or the age, so a listed subspecies or age class covers its species.
    """
    name, _, parenthesis = listed_name.removesuffix(")").partition("(")
    name = split_qualifiers(_RANK_WORDS.sub("", name).strip())[0]
    forms = {listed_name, name if len(name) > 2 else listed_name}
    for text in (name, parenthesis):
        if re.fullmatch(r"[A-Z][a-z]+( [a-z]{4,}){1,2}", text) and KNOWN_WORDS.isdisjoint(split_words(text)):
            forms.add(" ".join(text.split()[:2]))
    return forms


def _derive_banding_code(name: str) -> str | None:
    words = split_words(name)
    lengths = _BANDING_CODE_LETTERS.get(len(words))
    return "".join(word[:length] for word, length in zip(words, lengths, strict=True)).upper() if lengths else None


def _iter_checklist_links(lake: Lake) -> Iterator[NameLink]:
    """Yield the links of every checklist version. A later version that omits a link does not remove it."""
    for record in lake.store.list_history(CHECKLIST_RECORD):
        if record.value:
            yield from _iter_entry_links(record.value)


def _iter_entry_links(entry: Mapping[str, Any]) -> Iterator[NameLink]:
    names = _drop_empty(entry["species"], entry["scientific_name"], *entry["synonyms"])
    family = _drop_empty(entry["family"])
    genus = _drop_empty(entry["genus"])
    # An entry such as "large falcon sp., Falco" must not make its whole genus sensitive through its common name.
    own_names = tuple(name for name in names if not entry["higher"] or " " in name or name != entry["scientific_name"])
    yield NameLink((*names, *genus, *_list_parent_names(entry["scientific_name"] or "")), own_names)
    yield NameLink(family, (*genus, *own_names))
    yield NameLink(_drop_empty(entry.get("order")), (*family, *genus, *own_names))
    # The words in "Hawks, Eagles, and Kites" are not family names, so a listed "Eagle" does not cover the family.
    if family_name := entry.get("family_name"):
        yield NameLink((normalize_name(family_name),) if " " in family_name else (family_name,), family)


def _iter_name_rule_links(lake: Lake) -> Iterator[NameLink]:
    """Yield the links of the name rules. Their keys are normalized names, which the matcher finds as joined words."""
    for key, rule in lake.store.get_records(NAME_RULE_RECORD).items():
        yield NameLink((rule["means"],), (key,))
        if classify_spellings([RawTaxonName(rule["means"])]).kind == "species":
            yield NameLink((key,), (rule["means"],))


def _iter_pair_links(name_pairs: Iterable[RawTaxonName]) -> Iterator[NameLink]:
    for name, scientific_name in name_pairs:
        if (
            name
            and " " in scientific_name
            and classify_spellings([RawTaxonName(name, scientific_name)]).kind == "species"
        ):
            names = (split_qualifiers(name)[0], scientific_name)
            yield NameLink((*names, *_list_parent_names(scientific_name)), names)


def _list_parent_names(scientific_name: str) -> tuple[str, ...]:
    """Return the genus and the binomial that `scientific_name` starts with."""
    words = scientific_name.split()
    return _drop_empty(" ".join(words[:1]), " ".join(words[:2]))


def _drop_empty(*names: str | None) -> tuple[str, ...]:
    return tuple(name for name in names if name)
