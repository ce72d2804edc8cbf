"""Import a checklist, a table with one row per taxon.

The columns of eBird's taxonomy and the IOC list are recognized.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.taxonomy.names import CHECKLIST_RECORD, RawTaxonName, classify_spellings
from vsfg_pipeline.taxonomy.non_wildlife import get_non_wildlife_category
from vsfg_pipeline.taxonomy.spelling import clean_name, normalize_name
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import is_missing
from vsfg_pipeline.utils.sheets.reader import SheetRow, read_sheet

COLUMNS = {
    "species": (),
    "common_name": ("english name", "primary com name", "species (english)", "vernacular name", "name"),
    "scientific_name": ("sci name", "latin name", "species (scientific)"),
    "subspecies": (),
    "genus": (),
    "family": ("family (scientific)", "family sci name"),
    "family_name": ("family (english)", "family com name", "family common name"),
    "order": ("order1", "order (scientific)"),
    "category": (),
    "report_as": (),
    "synonyms": ("synonym", "other names"),
    "code": ("species code", "ebird code"),
    "alpha_code": ("four letter code", "4 letter code", "banding code", "banding codes", "spec"),
    "six_letter_code": ("6 letter code", "spec6"),
}
_RANKS = ("order", "family", "family_name", "genus")
_NAME_COLUMNS = ("species", "common_name", "scientific_name")
# Values of eBird's `category` column.
_CATEGORIES_BELOW_SPECIES = ("issf", "subspecies", "group (monotypic)", "group (polytypic)", "intergrade")
_CATEGORIES_ABOVE_SPECIES = ("spuh", "slash", "hybrid")


def import_checklist(lake: Lake, path: Path, options: ImportOptions) -> ImportReport:
    """Replace the stored checklist with the taxa in `path`."""
    sheet = read_sheet(path, COLUMNS, [], options.columns, options.encoding)
    report = ImportReport(path, "checklist", options.dry_run)
    entries: dict[str, dict[str, Any]] = {}
    for row, entry in _parse_entries(sheet.rows):
        key = normalize_name(f"{entry['species']} {entry['subspecies'] or ''}")
        first_entry = entries.get(key, entry)
        if row.problem:
            report.skip_row(row.location, "bad row", row.problem)
        elif not _is_taxon(entry):
            report.skip_row(row.location, "not a name", f"{entry['species']!r} is not a taxon name.")
        elif any(entry[name] not in (None, first_entry[name]) for name in ("scientific_name", "family")):
            detail = f"An earlier row has another scientific_name or family for {entry['species']!r}."
            report.skip_row(row.location, "listed twice", detail)
        else:
            entries[key] = first_entry | {"synonyms": sorted({*first_entry["synonyms"], *entry["synonyms"]})}
            report.imported += 1
    if not entries:
        raise VsfgError(
            f"{path} lists no species. It needs rows under a column 'species' or 'scientific_name'; "
            "name yours with --column species=HEADER."
        )

    previous = lake.store.get_records(CHECKLIST_RECORD)
    removed = previous.keys() - entries.keys()
    unchanged_count = sum(previous.get(key) == entry for key, entry in entries.items())
    report.changes.update(
        {"added or changed": len(entries) - unchanged_count, "unchanged": unchanged_count, "removed": len(removed)}
    )
    if not options.dry_run:
        lake.store.put_records(CHECKLIST_RECORD, dict.fromkeys(removed) | entries)
    return report


def _is_taxon(entry: dict[str, Any]) -> bool:
    if get_non_wildlife_category(entry["scientific_name"] or entry["species"]):
        return False
    return classify_spellings([RawTaxonName(entry["species"])]).kind in ("species", "other")


def _parse_entries(rows: list[SheetRow]) -> Iterator[tuple[SheetRow, dict[str, Any]]]:
    """Yield each row with its entry. A taxon below species rank becomes a subspecies of its `report_as` species."""
    row_cells = list(_fill_ranks(rows))
    entries = [_build_entry(cells) for cells in row_cells]
    entry_by_code = {cells["code"]: entry for cells, entry in zip(row_cells, entries, strict=True) if cells["code"]}
    for row, cells, entry in zip(rows, row_cells, entries, strict=True):
        name = entry["species"]
        base_name, _, group = name.removesuffix(")").partition(" (")
        parent = entry_by_code.get(cells["report_as"], entry)
        if parent["species"] != name or (group and cells["category"].casefold() in _CATEGORIES_BELOW_SPECIES):
            yield row, entry | {
                "species": base_name if parent is entry else parent["species"],
                "subspecies": entry["subspecies"] or group or name,
                "genus": entry["genus"] or parent["genus"],
                "higher": False,
                "synonyms": sorted({*entry["synonyms"], name}),
            }  # fmt: skip
        else:
            yield row, entry


def _fill_ranks(rows: list[SheetRow]) -> Iterator[dict[str, str]]:
    """Yield each row's cells. A row that has only ranks, as in the IOC list, is a heading for the rows below it."""
    headings: dict[str, str] = {}
    for row in rows:
        cells = {column: "" if is_missing(text) else clean_name(text) for column, text in row.values.items()}
        ranks = [rank for rank in _RANKS if cells[rank]]
        if ranks and not any(cells[column] for column in _NAME_COLUMNS):
            higher_ranks = _RANKS[: _RANKS.index(ranks[0])]
            headings = {rank: headings.get(rank, "") for rank in higher_ranks} | {rank: cells[rank] for rank in ranks}
        yield cells if ranks else cells | headings


def _build_entry(cells: dict[str, str]) -> dict[str, Any]:
    """Convert a row's cells to the value of a checklist record."""
    name, scientific_name, genus = cells["species"], cells["scientific_name"], cells["genus"]
    if cells["common_name"] or (genus and name.islower() and " " not in name):  # The `species` cell is Latin.
        name, scientific_name = cells["common_name"], scientific_name or name
    if genus and scientific_name.islower() and " " not in scientific_name:
        scientific_name = f"{genus} {scientific_name}"
    is_higher_taxon = classify_spellings([RawTaxonName(name or scientific_name, scientific_name)]).kind != "species"
    if scientific_name and get_non_wildlife_category(name):  # Use the scientific name, as for the skipper "Ranger".
        is_higher_taxon = classify_spellings([RawTaxonName(scientific_name)]).kind != "species"
    is_higher_taxon = is_higher_taxon or cells["category"].casefold() in _CATEGORIES_ABOVE_SPECIES
    synonyms = [*re.split(r"[;|,]", cells["synonyms"]), cells["code"], cells["six_letter_code"]]
    synonyms += re.split(r"[;|, ]", cells["alpha_code"])
    family, _, family_name = cells["family"].removesuffix(")").partition(" (")
    optional_ranks = {
        "order": cells["order"].title() if cells["order"].isalpha() else "",  # A numeric `order` is a sort key.
        "family_name": cells["family_name"] or family_name,
    }
    return {rank: value for rank, value in optional_ranks.items() if value} | {
        "species": name or scientific_name,
        "subspecies": cells["subspecies"] or None,
        "scientific_name": scientific_name or None,
        "genus": genus or (scientific_name.split()[0] if scientific_name and not is_higher_taxon else None),
        "family": family or None,
        "higher": is_higher_taxon,
        "synonyms": sorted({synonym.strip() for synonym in synonyms} - {""}),
    }
