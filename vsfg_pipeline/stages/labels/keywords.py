"""Parses labels from XMP keywords, which may also name locations, people and other topics."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vsfg_pipeline.stages.labels.authorship import is_model_name
from vsfg_pipeline.taxonomy.names import NameResolver
from vsfg_pipeline.taxonomy.non_wildlife import get_non_wildlife_category
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.taxonomy.vocabulary import ATTRIBUTES, parse_attribute, parse_attribute_words
from vsfg_pipeline.utils.errors import VsfgError

_NON_SPECIES_ROOTS = {"people", "persons", "places", "location", "locations"}


def parse_keyword_labels(keywords: Sequence[str], roots: Sequence[str], names: NameResolver) -> list[dict[str, Any]]:
    """Return one label value per species keyword: a keyword below one of `roots`, or one that `names` knows.

    Attribute keywords such as `Sex|female` or `Count|2` apply unless there are several species. A keyword below a
    model's name, such as `AI|Red Fox`, is a prediction and is ignored, unless it names a person.
    """
    paths = {tuple(level.strip() for level in keyword.split("|")) for keyword in keywords}
    # Photo managers also write each level and each prefix of a hierarchical keyword as a separate keyword.
    levels = {level for path in paths if len(path) > 1 for level in path}
    prefixes = {path[:end] for path in paths for end in range(1, len(path))}
    root_keys = set(map(normalize_name, roots))
    labels_by_species: dict[str, dict[str, Any]] = {}
    attributes: dict[str, set[Any]] = {}
    for path in sorted(paths - prefixes - {(level,) for level in levels}):
        leaf_attributes = (
            parse_attribute_words(path[-1]) if len(path) > 2 and normalize_name(path[-2]) not in ATTRIBUTES else {}
        )
        *parents, leaf = path[:-1] if leaf_attributes else path
        parent_keys = [normalize_name(parent) for parent in parents]
        if any(map(is_model_name, parents)) and get_non_wildlife_category(leaf) != "person":
            continue
        if parent_keys and parent_keys[-1] in (*ATTRIBUTES, "count"):
            attributes.setdefault(parent_keys[-1], set()).add(_parse_keyword_value(parent_keys[-1], leaf))
        elif root_keys.intersection(parent_keys) or (
            names.is_known(leaf) and _NON_SPECIES_ROOTS.isdisjoint(parent_keys)
        ):
            labels_by_species[f"{normalize_name(leaf)} {leaf_attributes}"] = leaf_attributes | {"species": leaf}
    unanimous = {name: values.pop() for name, values in attributes.items() if len(values) == 1 and None not in values}
    if len(labels_by_species) > 1:
        return list(labels_by_species.values())
    return [unanimous | next(iter(labels_by_species.values()), {})] if labels_by_species or unanimous else []


def _parse_keyword_value(attribute: str, text: str) -> str | int | None:
    if attribute == "count":
        return int(text) if text.isdecimal() and len(text) < 7 and int(text) else None
    with suppress(VsfgError):
        return parse_attribute(attribute, text)
    return None
