"""Find the locations at which any label, path, free text or prediction mentions a sensitive taxon."""

from collections.abc import Iterator

from vsfg_pipeline.formats.camtrap.stored_packages import PACKAGE_DEPLOYMENT_RECORD, load_stored_descriptors
from vsfg_pipeline.formats.sensitive_names import build_sensitive_matcher
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.tables import build_text_table
from vsfg_pipeline.taxonomy.names import RawTaxonName
from vsfg_pipeline.taxonomy.text_matching import NameMatcher

SENSITIVE_PREDICTION_RECORD = "sensitive_prediction"
"""Record kind: predictions that hid a location in an export. A label overrides them, but a later model does not."""

# `label_decisions` holds disputed and outranked labels too, which are in no published table and may still be correct.
# Long digit runs are removed from paths so that a card's numbered files reduce to one text.
_TEXTS_SQL = r"""
WITH label_values AS (SELECT DISTINCT value FROM label_decisions), label_texts AS (
    SELECT value, unnest([value ->> name for name in ['species', 'scientific_name', 'written', 'subspecies', 'age',
                                                      'season', 'pose', 'individual']]) AS text
    FROM label_values
    UNION
    -- A header names a species in a sheet that has one column for each, unless the cell denies it.
    SELECT l.value, unnest([cell.value ->> '$', if(lower(cell.value ->> '$') IN ('', '0', 'n', 'no', 'false', 'na'),
                                                   NULL, cell.key)])
    FROM label_values l, json_each(l.value -> 'extra') cell
), picture_texts AS (
    SELECT picture_id, text FROM label_decisions JOIN label_texts USING (value) WHERE text NOT NULL
    UNION SELECT picture_id, unnest([taxon, scientific_name]) FROM labels.frames
    UNION SELECT picture_id, unnest([taxon, scientific_name]) FROM labels JOIN marked_crops USING (crop_id)
    UNION SELECT picture_id, unnest(keywords) FROM batch_ledger.files
), location_texts AS (
    SELECT get_location_key(station, batch) AS location, text FROM media JOIN picture_texts USING (picture_id)
    UNION SELECT get_location_key(station, batch), regexp_replace(batch || '/' || file, '\d{3,}', ' ', 'g') FROM media
    UNION SELECT get_location_key(station, batch), unnest([station, camera, parse_filename(b.folder)])
    FROM media JOIN (SELECT batch, folder FROM batch_ledger.batches) b USING (batch)
    UNION SELECT get_location_key(station, NULL), unnest([station, camera, deployment_id]) FROM deployments
    UNION SELECT get_location_key(station, NULL), unnest([species, scientific_name]) FROM observations
    UNION SELECT get_location_key(station, NULL), text FROM package_texts JOIN deployments USING (deployment_id)
)
SELECT text, list(location) AS locations FROM location_texts WHERE location NOT NULL AND text NOT NULL GROUP BY ALL
"""
# A first candidate counts even when it is flagged unknown. A label such as "unknown" or "bird" does not contradict it.
# `recorded` holds earlier and imported predictions. Without a kept crop, the whole picture must be labelled.
_PREDICTIONS_SQL = """
WITH predicted AS (
    SELECT crop_id, picture_id, i.species FROM identifications i JOIN marked_crops USING (crop_id)
    UNION FROM recorded
), named_crops AS (
    SELECT crop_id FROM labels WHERE species NOT NULL OR blank OR lower(taxon) IN (SELECT unnest($1::TEXT[]))
    UNION SELECT crop_id FROM marked_crops WHERE status = 'rejected'
), named_pictures AS (
    SELECT picture_id FROM labels.frames WHERE species NOT NULL OR blank OR lower(taxon) IN (SELECT unnest($1::TEXT[]))
    EXCEPT SELECT picture_id FROM marked_crops ANTI JOIN named_crops USING (crop_id) WHERE status = 'kept'
)
SELECT species, list(DISTINCT get_location_key(station, batch)) AS locations,
       list(DISTINCT [crop_id, picture_id]) AS crops
FROM predicted JOIN media USING (picture_id) ANTI JOIN named_crops USING (crop_id)
WHERE species NOT NULL AND (
    crop_id IN (SELECT crop_id FROM marked_crops WHERE status = 'kept') OR picture_id NOT IN (FROM named_pictures)
)
GROUP BY ALL
"""
_PACKAGE_TEXT_COLUMNS = (
    "scientificName", "observationTags", "observationComments", "individualID", "behavior", "filePath", "fileName",
    "mediaComments", "locationName", "deploymentGroups", "deploymentTags", "deploymentComments",
)  # fmt: skip


def find_sensitive_species_locations(lake: Lake, snapshot: Snapshot, notes: list[str]) -> set[str]:
    """Return the location keys, in the format of the SQL macro `get_location_key`, and append warnings to `notes`."""
    listed_names = lake.settings.export.sensitive_species
    if not listed_names:
        return set()
    label_names = (RawTaxonName(*pair) for pair in lake.decisions.count_label_names())
    matcher = build_sensitive_matcher(lake, [*label_names, *_iter_package_name_pairs(lake)])
    package_texts = build_text_table(set(_iter_package_texts(lake)), "deployment_id", "text")
    locations: set[str] = set()
    matched_names: set[str] = set()
    texts = snapshot.query(_TEXTS_SQL, label_decisions=lake.decisions.read_labels(), package_texts=package_texts)
    for row in texts.to_pylist():
        if tags := matcher.find_tags(row["text"]):
            locations.update(row["locations"])
            matched_names |= tags
    predicted_locations, predicted_names = _find_predicted_locations(lake, snapshot, matcher)
    if only_predicted := predicted_locations - locations:
        notes.append(
            f"{len(only_predicted)} station(s) or batch(es) are hidden only because a sensitive species is or was "
            "predicted there. Label or reject those crops to publish them."
        )
    notes += [
        f"No name in the lake matches '{name}', which export.sensitive_species lists."
        for name in listed_names
        if name not in matched_names | predicted_names
    ]
    return locations | predicted_locations


def _find_predicted_locations(lake: Lake, snapshot: Snapshot, matcher: NameMatcher) -> tuple[set[str], set[str]]:
    """Return the locations and the listed names of sensitive predictions, and record those predictions."""
    records = lake.store.get_records(SENSITIVE_PREDICTION_RECORD)
    imported = {("", *prediction) for prediction in lake.decisions.list_predicted_classes()}
    recorded = build_text_table(imported | set(map(tuple, records.values())), "crop_id", "picture_id", "species")
    definite_taxa = ["person", "vehicle", *(name.lower() for name in lake.settings.labels.not_species)]
    locations: set[str] = set()
    matched_names: set[str] = set()
    predictions = {}
    for row in snapshot.query(_PREDICTIONS_SQL, [definite_taxa], recorded=recorded).to_pylist():
        if tags := matcher.find_tags(row["species"]):
            locations.update(row["locations"])
            matched_names |= tags
            for crop_id, picture_id in row["crops"]:
                if crop_id:  # An imported prediction is already durable, and is withdrawn with its file.
                    predictions[f"{crop_id} {row['species']}"] = [crop_id, picture_id, row["species"]]
    lake.store.put_records(
        SENSITIVE_PREDICTION_RECORD, {key: value for key, value in predictions.items() if key not in records}
    )
    return locations, matched_names


def _iter_package_texts(lake: Lake) -> Iterator[tuple[str, str]]:
    """Yield (deployment_id, text) for the free text of imported packages.

    A new version of a package replaces its old rows. Another package with the same deployment does not.
    """
    latest = {
        (record.key, record.value["package"]): record.value
        for record in lake.store.list_history(PACKAGE_DEPLOYMENT_RECORD)
        if record.value
    }
    for (deployment_id, _), stored in latest.items():
        for cells in (stored["deployment"], *stored["media"], *stored["observations"]):
            yield from ((deployment_id, cells[column]) for column in _PACKAGE_TEXT_COLUMNS if column in cells)


def _iter_package_name_pairs(lake: Lake) -> Iterator[RawTaxonName]:
    """Yield the vernacular names in each package's `taxonomic` list, which is not validated on import."""
    for descriptor in load_stored_descriptors(lake).values():
        taxa = descriptor.get("taxonomic")
        for taxon in taxa if isinstance(taxa, list) else ():
            if isinstance(taxon, dict) and isinstance(taxon.get("vernacularNames"), dict):
                for name in taxon["vernacularNames"].values():
                    yield RawTaxonName(str(name), str(taxon.get("scientificName", "")))
