"""Detect the format of a label file and import it, or retract an import."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vsfg_pipeline.formats.camtrap.importer import import_package
from vsfg_pipeline.formats.camtrap.package import DESCRIPTOR_FILENAME
from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME
from vsfg_pipeline.formats.coco import import_coco
from vsfg_pipeline.formats.cub import import_cub
from vsfg_pipeline.formats.import_provenance import ImportProvenance, load_all_provenance, save_provenance
from vsfg_pipeline.formats.import_writer import find_original_records, find_shared_decisions, withdraw_capture_overrides
from vsfg_pipeline.formats.json_files import parse_json, read_bytes
from vsfg_pipeline.formats.label_sheet import import_sheet
from vsfg_pipeline.formats.megadetector import import_megadetector
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion, format_truncated_list

Importer = Callable[[Lake, Path, ImportOptions], ImportReport]
_CUB_FILES = ("images.txt", "image_class_labels.txt", "classes.txt", "bounding_boxes.txt", "train_test_split.txt")
_PACKAGE_TABLES = ("deployments.csv", "media.csv", "observations.csv")


def import_labels(lake: Lake, path: Path, options: ImportOptions) -> ImportReport:
    """Import a table, or the file or directory of a supported format. `str()` of the report is the user's summary."""
    if not path.exists():
        raise VsfgError(f"{path} does not exist. Give a table of paths and labels, or a file in a supported format.")
    return (select_importer(path) or import_sheet)(lake, path, options)


def retract_import(lake: Lake, file: Path, author: str | None = None) -> Counter[str]:
    """Revert everything that imports of `file` stored, and count the changes by type."""
    with lake.store.transaction():
        imports = _find_imports(lake, resolve_import_path(file), is_name_only=file == Path(file.name))
        for path in imports:
            save_provenance(lake, path, ImportProvenance())
        counts: Counter[str] = Counter()
        for path, provenance in imports.items():
            shared_ids = find_shared_decisions(lake, path)
            ids = [
                id_
                for id_, decision, *_ in lake.decisions.list_by_ids(provenance.decision_ids)
                if id_ not in shared_ids or decision.source == FORMAT_NAME  # Copies of a package are one source.
            ]
            lake.decisions.retract(ids, author)
            counts["decision(s)"] += len(ids)
            counts["time(s) or station(s)"] += withdraw_capture_overrides(
                lake, path, provenance.placements, dry_run=False
            )
            for kind, values in find_original_records(lake, provenance.record_ranges).items():
                counts["other record(s)"] += lake.store.put_records(kind, values, author)
    return +counts


def _find_imports(lake: Lake, file: Path, is_name_only: bool) -> dict[Path, ImportProvenance]:
    """Match `file` by path, or else by name if that is unambiguous. Many cards may have a labels.csv."""
    imports = load_all_provenance(lake)
    same_name = {
        path: provenance
        for path, provenance in imports.items()
        if path.name == file.name
        and (lake.decisions.list_by_ids(provenance.decision_ids) or provenance.placements or provenance.record_ranges)
    }
    if exact_match := same_name.get(file.resolve()):
        return {file.resolve(): exact_match}
    if not same_name:
        if ids := [record.id for record in lake.decisions.list_imported(file.name)]:  # A package's name, for example.
            return {file: ImportProvenance(ids)}
        names = {*lake.decisions.list_origins(), *(path.name for path in imports)} - {file.name}
        raise VsfgError(f"Nothing was imported from a file named '{file.name}'. {format_suggestion(file.name, names)}")
    paths = format_truncated_list([str(path) for path in same_name])
    first, *others = same_name.values()
    if any(other != first for other in others):
        raise VsfgError(f"Several imported files are named '{file.name}'. Give one of these paths: {paths}.")
    if not is_name_only and any(path.exists() for path in same_name):
        raise VsfgError(f"Nothing was imported from {file}. A file with the same name was imported from {paths}.")
    return same_name


def select_importer(path: Path) -> Importer | None:
    """Return the importer for `path`, or None for a sheet. Any file of a package or a CUB layout selects all of it."""
    resolved = resolve_import_path(path)
    if resolved != path and resolved.name == DESCRIPTOR_FILENAME:
        return lambda lake, _, options: _import_json(lake, resolved, options)
    if _is_cub_directory(resolved):
        return lambda lake, _, options: import_cub(lake, resolved, options)
    return {".json": _import_json, ".zip": import_package}.get(path.suffix.lower())


def resolve_import_path(path: Path) -> Path:
    """Return the path that identifies an import of `path`: a package's descriptor, a CUB root, or `path` itself."""
    directory = (path if path.is_dir() else path.parent).resolve()
    if (directory / DESCRIPTOR_FILENAME).is_file() and (path.is_dir() or path.name in _PACKAGE_TABLES):
        return directory / DESCRIPTOR_FILENAME
    return directory if (path.is_dir() or path.name in _CUB_FILES) and _is_cub_directory(directory) else path


def _is_cub_directory(path: Path) -> bool:
    return all((path / name).is_file() for name in _CUB_FILES[:2])


def _import_json(lake: Lake, path: Path, options: ImportOptions) -> ImportReport:
    document = parse_json(read_bytes(path), path, options.encoding)
    keys = document.keys() if isinstance(document, dict) else set()
    if "resources" in keys:
        return import_package(lake, path, options)
    if keys & {"annotations", "categories"}:
        return import_coco(lake, path, options, document)
    if keys & {"images", "detection_categories"}:
        return import_megadetector(lake, path, options, document)
    raise VsfgError(
        f"{path} is not MegaDetector results (it has no `images`), COCO Camera Traps (no `annotations`) or "
        "Camtrap DP (no `resources`). Export it in one of these, or as a table with path and species."
    )
