"""Resolve label names to taxa, using the checklist, the user's name rules and the names in use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, NamedTuple

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.taxonomy import vocabulary
from vsfg_pipeline.taxonomy.non_wildlife import get_literal_category, get_non_wildlife_category
from vsfg_pipeline.taxonomy.parsing import LIST_PUNCTUATION, split_name_list, split_qualifiers, uninvert_name
from vsfg_pipeline.taxonomy.spelling import clean_name, find_misspellings, normalize_name, select_best_spelling

# Record kinds.
CHECKLIST_RECORD = "checklist"
NAME_RULE_RECORD = "name"
# Manifest inputs.
LABELS_INPUT = "the labels"
CHECKLIST_INPUT = "the checklist"
NAME_RULES_INPUT = "a ruling on a name"

TaxonKind = Literal["species", "other", "unknown", "blank", "near miss", "no name"]
"""Only `species` is trained on. `other` is a higher taxon, a list of names, a person or a vehicle."""
MISSPELLING_KIND: Final = "near miss"
"""Also a stored value of `review.queue`, which the SQL scripts spell out."""
PLACEHOLDER_KIND: Final = "no name"


CategoryGetter = Callable[[str], str | None]


class RawTaxonName(NamedTuple):
    """A name as it appears in a source. Either field may be empty."""

    name: str
    scientific_name: str = ""


class Taxon(NamedTuple):
    kind: TaxonKind
    taxon: str | None = None
    """The display name. For a misspelling, the suggested correction."""
    subspecies: str | None = None
    genus: str | None = None
    family: str | None = None
    scientific_name: str | None = None

    @property
    def species(self) -> str | None:
        return self.taxon if self.kind == "species" else None


class NameResolver:
    def __init__(self, lake: Lake, name_counts: Mapping[RawTaxonName, int]) -> None:
        """`name_counts` holds the number of uses of each name. Its order does not affect the result."""
        self._not_species = {normalize_name(name) for name in lake.settings.labels.not_species}
        # Product names such as "Chair, Oak" and "Hiker Boot" have no qualifiers, index order, lists or person words.
        self._names_are_taxa = lake.settings.labels.names_are_taxa
        self.get_category = get_non_wildlife_category if self._names_are_taxa else get_literal_category
        self._used_keys = {normalize_name(split_qualifiers(raw_name.name)[0]) for raw_name in name_counts}
        self._trusted_taxa = _load_checklist(lake, self.get_category)
        self._synonyms = _infer_synonyms(name_counts)
        rules = lake.store.get_records(NAME_RULE_RECORD)
        for key, rule in rules.items():
            self._synonyms.pop(key, None)
            if normalize_name(rule["means"]) == key:
                checklist_taxon = self._trusted_taxa.get(key, Taxon("species"))
                self._trusted_taxa[key] = checklist_taxon._replace(kind="species", taxon=clean_name(rule["means"]))
            else:
                self._trusted_taxa.pop(key, None)
                self._synonyms[key] = RawTaxonName(rule["means"])

        spellings_by_key: dict[str, list[RawTaxonName]] = defaultdict(list)
        counts: Counter[str] = Counter()
        for raw_name, count in name_counts.items():
            canonical = self._canonicalize(raw_name)
            spellings_by_key[normalize_name(canonical.name)].append(canonical)
            counts[normalize_name(canonical.name)] += count
        self._classified_taxa = {
            key: classify_spellings(spellings, self.get_category) for key, spellings in spellings_by_key.items()
        }
        untrusted_counts = {
            taxon.species: counts[key]
            for key, taxon in self._classified_taxa.items()
            if taxon.species and key not in self._trusted_taxa
        }
        trusted_names = {taxon.species for taxon in self._trusted_taxa.values() if taxon.species}
        trusted_names |= {
            taxon.scientific_name for taxon in self._trusted_taxa.values() if taxon.species and taxon.scientific_name
        }
        rule_names = [self._canonicalize(RawTaxonName(name)).name for rule in rules.values() for name in rule.values()]
        trusted_names |= {
            taxon.species
            for name in rule_names
            if (taxon := self._classified_taxa.get(normalize_name(name))) and taxon.species
        }
        self._corrections = find_misspellings(untrusted_counts, trusted_names)

    def resolve(self, raw_name: RawTaxonName) -> Taxon:
        canonical = self._canonicalize(raw_name)
        key = normalize_name(canonical.name)
        taxon = self._trusted_taxa.get(key) or self._resolve_subspecies(canonical.name)
        taxon = taxon or self._classified_taxa.get(key) or classify_spellings([canonical], self.get_category)
        if taxon.species and key not in self._trusted_taxa and self._is_list(canonical.name):
            return Taxon("other", taxon.taxon)
        if taxon.species in self._corrections:
            return Taxon(MISSPELLING_KIND, self._corrections[taxon.species])
        return taxon._replace(kind="other") if normalize_name(taxon.species or "") in self._not_species else taxon

    def is_known(self, name: str) -> bool:
        """Return whether `name` is on the checklist or in use as a species."""
        key = normalize_name(self._canonicalize(RawTaxonName(name)).name)
        return key in self._trusted_taxa or (
            key in self._classified_taxa and self.resolve(RawTaxonName(name)).kind == "species"
        )

    def split_list(self, raw_name: RawTaxonName) -> list[str]:
        """Return the items of a list such as "Mallard, Coot", or a single item for any other label."""
        key = normalize_name(raw_name.name)
        if (
            not self._names_are_taxa
            or key in self._trusted_taxa
            or normalize_name(self._canonicalize(raw_name).name) in self._trusted_taxa
        ):
            return [raw_name.name]
        if key in self._synonyms or uninvert_name(raw_name.name, self._is_defined_or_used) != raw_name.name:
            return [raw_name.name]
        return split_name_list(raw_name.name, self._is_defined_or_used)

    def _is_list(self, name: str) -> bool:
        return self._names_are_taxa and bool(
            LIST_PUNCTUATION.search(name) or len(split_name_list(name, self._is_defined_or_used)) > 1
        )

    def _is_defined_or_used(self, name: str) -> bool:
        """Return whether `name` is defined or used at all. Unlike `is_known`, this does not call `resolve`."""
        key = normalize_name(name)
        is_defined = key in self._trusted_taxa or key in self._synonyms or key in self._used_keys
        return bool(key) and (is_defined or get_non_wildlife_category(name) is not None)

    def _canonicalize(self, raw_name: RawTaxonName) -> RawTaxonName:
        """Return `raw_name` with synonyms resolved, qualifiers removed and index order reversed."""
        raw_name = self._resolve_synonyms(raw_name)
        if not self._names_are_taxa or normalize_name(raw_name.name) in self._trusted_taxa:
            return raw_name
        name = uninvert_name(split_qualifiers(raw_name.name)[0], self._is_defined_or_used)
        if name == raw_name.name or classify_spellings([RawTaxonName(name)]).kind in (PLACEHOLDER_KIND, "blank"):
            return raw_name
        return self._resolve_synonyms(raw_name._replace(name=name))

    def _resolve_synonyms(self, raw_name: RawTaxonName) -> RawTaxonName:
        if (
            normalize_name(raw_name.name) not in self._trusted_taxa
            and normalize_name(raw_name.scientific_name) in self._trusted_taxa
        ):
            return RawTaxonName(raw_name.scientific_name)
        raw_name = raw_name._replace(name=raw_name.name or raw_name.scientific_name)
        for _ in self._synonyms:  # Follows a chain of rules. The bound ends a cycle.
            key = normalize_name(raw_name.name)
            if key in self._trusted_taxa or key not in self._synonyms:
                break
            raw_name = self._synonyms[key]
        return raw_name

    def _resolve_subspecies(self, name: str) -> Taxon | None:
        """Resolve `Dark-eyed Junco (Oregon)` or `Motacilla alba yarrellii` as a subspecies of a checklist entry."""
        name = clean_name(name)
        species, _, subspecies = name.removesuffix(")").rpartition(" (" if name.endswith(")") else " ")
        checklist_taxon = self._trusted_taxa.get(normalize_name(species))
        if (
            not checklist_taxon
            or not checklist_taxon.species
            or vocabulary.HIGHER_TAXON_PATTERN.search(name)
            or self.get_category(name)
        ):
            return None
        if name.endswith(")") or normalize_name(species) == normalize_name(checklist_taxon.scientific_name or ""):
            return checklist_taxon._replace(
                subspecies=None if vocabulary.parse_attribute_words(subspecies) else subspecies
            )
        return None


def classify_spellings(
    spellings: list[RawTaxonName], get_category: CategoryGetter = get_non_wildlife_category
) -> Taxon:
    """Classify the `spellings` of one name from their text alone, without the checklist."""
    name = min(clean_name(raw_name.name) for raw_name in spellings)
    key = normalize_name(name)
    scientific = max(
        (clean_name(raw_name.scientific_name) for raw_name in spellings), key=lambda text: (len(text), text)
    )
    if key in vocabulary.BLANK_WORDS:
        return Taxon("blank")
    if category := get_category(scientific) or get_category(name):
        return Taxon("other", category)
    if key in vocabulary.UNKNOWN_WORDS or key == "?":
        return Taxon("unknown", "unknown")
    if any(is_placeholder_name(raw_name.name) for raw_name in spellings):
        return Taxon(PLACEHOLDER_KIND)
    if vocabulary.HIGHER_TAXON_PATTERN.search(name) or (scientific.isalpha() and scientific.istitle()):
        return Taxon(
            "other", max(clean_name(raw_name.name) for raw_name in spellings), scientific_name=scientific or None
        )
    return Taxon(
        "species", select_best_spelling(raw_name.name for raw_name in spellings), scientific_name=scientific or None
    )


def is_subject(name: str) -> bool:
    """Return False for blank, person and vehicle labels, whose boxes must not become searchable crops."""
    return normalize_name(name) not in vocabulary.BLANK_WORDS and not get_non_wildlife_category(name)


def is_placeholder_name(text: str) -> bool:
    """Return whether `text` is a camera directory, date, number, spreadsheet error, `NA` or a word like `unsorted`."""
    text = text.strip()
    return bool(
        vocabulary.CAMERA_DIRECTORY_PATTERN.fullmatch(text)
        or (vocabulary.DATE_PATTERN.search(text) and text != "?")
        or vocabulary.GENERIC_DIRECTORY_PATTERN.fullmatch(clean_name(text))
        or text.startswith(("#", "="))
        or normalize_name(text) in ("na", "n/a", "nan", "null")
    )


def _load_checklist(lake: Lake, get_category: CategoryGetter) -> dict[str, Taxon]:
    """Return the checklist's taxa by normalized name. Names override synonyms, and ambiguous synonyms are dropped."""
    higher_taxa, by_common_name, by_scientific_name = {}, {}, {}
    synonyms = defaultdict(set)
    entries = lake.store.get_records(CHECKLIST_RECORD)
    for key, stored_entry in entries.items():
        entry = _link_subspecies_group(stored_entry, entries)
        genus, family, name = entry["genus"], entry["family"], entry["species"]
        kind: TaxonKind = "other" if entry["higher"] else "species"
        by_common_name[key] = taxon = Taxon(kind, name, entry["subspecies"], genus, family, entry["scientific_name"])
        if category := get_category(taxon.scientific_name or name):
            by_common_name[key] = taxon = Taxon("other", category)
        higher_taxa[normalize_name(family or "")] = Taxon("other", family, None, None, family, family)
        higher_taxa[normalize_name(genus or "")] = Taxon("other", genus, None, genus, family, genus)
        if taxon.subspecies:
            higher_taxa[normalize_name(name)] = taxon._replace(subspecies=None, scientific_name=None)
        by_scientific_name[normalize_name(taxon.scientific_name or "")] = taxon
        for synonym in entry["synonyms"]:
            synonyms[normalize_name(synonym)].add(taxon)
    taxa_by_key = (
        higher_taxa
        | {key: next(iter(taxa)) for key, taxa in synonyms.items() if len(taxa) == 1}
        | by_scientific_name
        | by_common_name
    )
    return {key: taxon for key, taxon in taxa_by_key.items() if key}


def _link_subspecies_group(entry: dict[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """Make the entry "Peregrine Falcon (North American)" a subspecies if `entries` lists "Peregrine Falcon"."""
    if entry["subspecies"] or entry["higher"] or not entry["species"].endswith(")"):
        return entry
    species, _, group = entry["species"].removesuffix(")").partition(" (")
    parent = entries.get(normalize_name(species))
    return entry | {"species": parent["species"], "subspecies": group} if parent and group else entry


def _infer_synonyms(name_counts: Mapping[RawTaxonName, int]) -> dict[str, RawTaxonName]:
    """Map each scientific name to its common name, if the sources that give both agree on one."""
    names_by_scientific_key = defaultdict(list)
    for raw_name in name_counts:
        if (
            raw_name.name
            and raw_name.scientific_name
            and normalize_name(raw_name.name) != normalize_name(raw_name.scientific_name)
        ):
            names_by_scientific_key[normalize_name(raw_name.scientific_name)].append(raw_name)
    return {
        key: min(pairs)
        for key, pairs in names_by_scientific_key.items()
        if len({normalize_name(raw_name.name) for raw_name in pairs}) == 1
    }


def get_label_versions(lake: Lake) -> Mapping[str, str]:
    """Return the versions of the labels, the checklist and the name rules, as manifest inputs."""
    return {
        LABELS_INPUT: lake.decisions.get_version("label"),
        CHECKLIST_INPUT: lake.store.get_version(CHECKLIST_RECORD),
        NAME_RULES_INPUT: lake.store.get_version(NAME_RULE_RECORD),
    }


def get_rejection_reason(raw_name: RawTaxonName, taxon: Taxon) -> tuple[str, str] | None:
    """Return (reason, message) if a label with `raw_name` must be rejected, and otherwise None."""
    name = raw_name.name or raw_name.scientific_name
    hint = "To accept this spelling, run `vsfg labels name`, followed by the name."
    if taxon.kind == MISSPELLING_KIND:
        return MISSPELLING_KIND, f"{name!r} looks like a slip for {taxon.taxon!r}. Correct it. {hint}"
    if taxon.kind == PLACEHOLDER_KIND:
        return "not a name", f"{name!r} is a placeholder, not the name of a subject. {hint}"
    return None
