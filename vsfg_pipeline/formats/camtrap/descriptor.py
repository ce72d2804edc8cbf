"""Build an export's datapackage.json. Its extent and taxa come from the exported tables, so they are redacted too."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vsfg_pipeline.formats.camtrap.imported_rows import ImportedRows
from vsfg_pipeline.formats.camtrap.rows import ROW_MODELS, VERSION, format_timestamp
from vsfg_pipeline.formats.camtrap.stored_packages import load_stored_descriptors
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot

_STANDARD_URL = f"https://raw.githubusercontent.com/tdwg/camtrap-dp/{VERSION}"
_NOT_STATED = "Not stated"


def build_descriptor(
    snapshot: RedactedSnapshot, tables: Mapping[str, pa.Table], imported_rows: ImportedRows
) -> dict[str, Any]:
    imported = [load_stored_descriptors(snapshot.lake)[name] for name in imported_rows.packages]
    has_hidden_deployments = snapshot.query_scalar("SELECT bool_or(hidden) FROM public_deployments")
    # A project's description may reveal a location, and its title and citation do not apply to a larger data set.
    base = imported[0] if imported_rows.is_single_package and not has_hidden_deployments else {}
    settings = snapshot.lake.settings.export
    provenance = snapshot.get_provenance()
    package = {"vsfg": provenance} | base | _build_credits(snapshot, imported) | _build_extent(tables["deployments"])
    package |= {
        "vsfg": provenance,
        "profile": f"{_STANDARD_URL}/camtrap-dp-profile.json",
        "created": format_timestamp(datetime.now(UTC)),
        "project": _build_project(snapshot, base.get("project") or {}, imported, tables),
        "taxonomic": _build_taxa(tables["observations"], imported),
        "resources": [*map(_build_resource, ROW_MODELS), *base.get("resources", ())],
    }
    if has_hidden_deployments:
        package["coordinatePrecision"] = settings.sensitive_degrees
    elif imported and not base:
        package["references"] = [
            descriptor["bibliographicCitation"] for descriptor in imported if descriptor.get("bibliographicCitation")
        ]
    return package


def _build_resource(name: str) -> dict[str, str]:
    return {
        "name": name,
        "path": f"{name}.csv",
        "profile": "tabular-data-resource",
        "format": "csv",
        "mediatype": "text/csv",
        "encoding": "utf-8",
        "schema": f"{_STANDARD_URL}/{name}-table-schema.json",
    }


def _build_credits(snapshot: RedactedSnapshot, imported: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `contributors` and `licenses`, merged from the settings and the `imported` descriptors."""
    settings = snapshot.lake.settings.export
    contributors = [{"title": name} for name in settings.contributors]
    contributors += [contributor for descriptor in imported for contributor in descriptor.get("contributors") or ()]
    contributors = _deduplicate(contributors)
    if not contributors:
        snapshot.notes.append("The package has no contributors. Before you publish, set export.contributors.")
    licenses = [license_ for descriptor in imported for license_ in descriptor.get("licenses") or ()]
    if settings.data_licence and settings.media_licence:
        licenses += [
            {"name": settings.data_licence, "scope": "data"},
            {"name": settings.media_licence, "scope": "media"},
        ]
    return {"contributors": contributors or [{"title": _NOT_STATED}]} | (
        {"licenses": _deduplicate(licenses)} if licenses else {}
    )


def _deduplicate(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())


def _build_project(
    snapshot: RedactedSnapshot, base: dict[str, Any], imported: list[dict[str, Any]], tables: Mapping[str, pa.Table]
) -> dict[str, Any]:
    settings = snapshot.lake.settings.export
    designs = {(descriptor.get("project") or {}).get("samplingDesign") for descriptor in imported}
    stated = {
        "title": settings.title or base.get("title"),
        "samplingDesign": settings.sampling_design or (designs.pop() if len(designs) == 1 else None),
    }
    for (key, value), setting in zip(stated.items(), ("title", "sampling_design"), strict=True):
        if not value:
            snapshot.notes.append(f"The project's {key} is a placeholder. Before you publish, set export.{setting}.")
    default_method = "timeLapse" if settings.time_lapse else "activityDetection"
    methods = {method or default_method for method in pc.unique(tables["media"]["captureMethod"]).to_pylist()}
    observations = tables["observations"]
    return base | {
        "title": stated["title"] or _NOT_STATED,
        "samplingDesign": stated["samplingDesign"] or "opportunistic",
        "captureMethod": base.get("captureMethod") or sorted(methods) or [default_method],
        "individualAnimals": bool(base.get("individualAnimals") or pc.count(observations["individualID"]).as_py()),
        "observationLevel": sorted({"event", *pc.unique(observations["observationLevel"]).to_pylist()}),
    }


def _build_extent(deployments: pa.Table) -> dict[str, Any]:
    """Return the `spatial` and `temporal` coverage of `deployments`."""
    columns = deployments.to_pydict()
    latitudes, longitudes = (sorted(map(float, columns[name])) for name in ("latitude", "longitude"))
    south, north, west, east = latitudes[0], latitudes[-1], longitudes[0], longitudes[-1]
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    return {
        "spatial": {"type": "Polygon", "coordinates": [ring]}
        if south < north and west < east
        else {"type": "MultiPoint", "coordinates": _deduplicate(ring)},
        "temporal": {"start": min(columns["deploymentStart"])[:10], "end": max(columns["deploymentEnd"])[:10]},
    }


def _build_taxa(observations: pa.Table, imported: list[dict[str, Any]]) -> list[dict[str, Any]]:
    taxon_by_name = {
        taxon.get("scientificName"): taxon for descriptor in imported for taxon in descriptor.get("taxonomic") or ()
    }
    names = sorted(pc.unique(observations["scientificName"].drop_null()).to_pylist())
    return [taxon_by_name.get(name, {"scientificName": name}) for name in names]
