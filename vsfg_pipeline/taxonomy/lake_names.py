"""Collect the taxon names that the lake uses, from labels and directory names.

The names are read from the durable store, so they are available before the first run.
"""

from collections import Counter
from collections.abc import Iterable

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.pinned_options import read_pin_versions, read_pinned_options
from vsfg_pipeline.taxonomy.names import NameResolver, RawTaxonName, is_placeholder_name
from vsfg_pipeline.taxonomy.parsing import split_qualifiers
from vsfg_pipeline.taxonomy.vocabulary import parse_attribute_words

# A new name must be this many times more frequent than an existing name for that one to count as the misspelling.
_EXISTING_NAME_WEIGHT = 5


def parse_directory_labels(root_name: str, directories: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the label of each of `directories` that has one. They are relative to the batch's root, which is ''.

    The species is the innermost path component that is not a placeholder, such as a camera directory or a date.
    `root_name` is used only if no subdirectory names a species.
    """
    labels = {directory: _parse_path_label(directory.split("/")) for directory in directories}
    if not any("species" in label for label in labels.values()):
        labels = {directory: _parse_path_label([root_name, *directory.split("/")]) for directory in labels}
    return {directory: label for directory, label in labels.items() if "species" in label}


def _parse_path_label(components: list[str]) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for name in reversed(components):
        if parsed_attributes := parse_attribute_words(name):
            attributes = parsed_attributes | attributes
        elif not is_placeholder_name(name):
            return split_qualifiers(name)[1] | attributes | {"species": name}
    return {}


def build_name_resolver(lake: Lake, new_names: Iterable[RawTaxonName] = ()) -> NameResolver:
    """Return a resolver for the names in the lake together with `new_names`."""
    name_counts = Counter({RawTaxonName(*name): count for name, count in lake.decisions.count_label_names().items()})
    pin_versions = read_pin_versions(lake.store)
    for batch in lake.batches.list_all():
        pinned = read_pinned_options(lake.store, batch.name) if batch.name in pin_versions else {}
        if batch.folder_labels or any(options["folder_labels"] for options in pinned.values()):
            file_counts = Counter(
                file.rpartition("/")[0]
                for file, picture_id in lake.store.fetch_all(
                    "SELECT file, picture_id FROM files WHERE batch = ?", (batch.name,)
                )
                if (pinned[picture_id]["folder_labels"] if picture_id in pinned else batch.folder_labels)
            )
            for directory, label in parse_directory_labels(batch.directory.name, file_counts).items():
                name_counts[RawTaxonName(label["species"])] += file_counts[directory]
    return NameResolver(
        lake, Counter({name: count * _EXISTING_NAME_WEIGHT for name, count in name_counts.items()}) + Counter(new_names)
    )
