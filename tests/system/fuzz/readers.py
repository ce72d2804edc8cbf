"""The fuzz targets. Each reader must either succeed, or store nothing and raise a `VsfgError` that names the file."""

import json
import shutil
from contextlib import suppress

import av
import duckdb
import numpy as np

from testkit.workspace import create_test_lake, run_pipeline
from tests.system.fuzz import samples
from vsfg_pipeline.config.file import read_settings, update_config
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.checklist import import_checklist
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.formats.importer import import_labels
from vsfg_pipeline.lake.scan import scan_directory
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.maintenance.backup import create_backup
from vsfg_pipeline.maintenance.restore import restore_backup
from vsfg_pipeline.stages.curation.deployment_sheet import read_deployments
from vsfg_pipeline.stages.curation.deployment_updates import apply_plan, plan_updates
from vsfg_pipeline.stages.curation.path_patterns import PATTERN_FIELDS, build_field_regex, validate_pattern
from vsfg_pipeline.stages.ingest.decoding.errors import translate_decoder_errors
from vsfg_pipeline.stages.ingest.decoding.tasks import IdentifyTask, SourceFile, identify_file
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.stages.labels.keywords import parse_keyword_labels
from vsfg_pipeline.taxonomy.names import NameResolver
from vsfg_pipeline.utils.errors import UnreadableFileError, VsfgError


def create_fuzz_lake(directory):
    """Return a lake with one batch: two photos, a clip and an undecodable file."""
    lake, card = create_test_lake(directory / "station", "training.min_crops=100000"), directory / "card"
    for seed in (1, 2):
        draw_photo(card / f"IMG_{seed}.JPG", "Blue Tindle", seed, size=(160, 120))
    (card / "broken.jpg").write_bytes(b"no photo")
    with av.open(card / "CLIP.MP4", "w") as clip:
        stream = clip.add_stream("mpeg4", 10, width=160, height=120)
        for shade in range(3):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((120, 160, 3), 80 * shade, np.uint8))))
        clip.mux(stream.encode())
    lake.batches.add(card)
    return lake


def check_reader(lake, read, files):
    """Write `files`, call `read` on the first, and return whether it accepted them."""
    directory = lake.layout.root.parent / "input"
    shutil.rmtree(directory, ignore_errors=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    row_counts = _count_stored_rows(lake)
    try:
        read(lake, directory / next(iter(files)))
    except VsfgError as error:
        assert str(directory) in str(error), f"The error names no file: {error}"
        assert _count_stored_rows(lake) == row_counts
        return False
    return True


def check_lake(lake):
    """Verify that the accepted inputs break neither the pipeline nor any export."""
    run_pipeline(lake)
    for format_ in ("csv", "observations", "megadetector", "coco", "camtrap-dp"):
        with suppress(VsfgError):  # Camtrap DP requires values that the lake may lack, such as coordinates.
            export_lake(lake, format_, lake.layout.root.parent / f"export.{format_}", overwrite=True)


def _count_stored_rows(lake):
    query = "SELECT count(*), count(retracted_at), (SELECT count(*) FROM records) FROM decisions"
    return tuple(lake.store.fetch_all(query)[0])


def _render_report(report):
    return str(report), json.dumps(report.to_json())


def _import_labels(lake, path):
    _render_report(import_labels(lake, path, ImportOptions()))


def _import_checklist(lake, path):
    _render_report(import_checklist(lake, path, ImportOptions()))


def _import_deployments(lake, path):
    apply_plan(lake, plan_updates(lake, read_deployments(path)[0]))


def _read_tags(lake, path):
    """Identify a photo. Only a mutated photo may raise `UnreadableFileError`; a mutated sidecar must not."""
    if path.suffix == ".xmp":
        path.with_suffix(".jpg").write_bytes(samples.build_tagged_photo())
    entries = {entry.kind: entry for entry in scan_directory(path.parent)}
    task = IdentifyTask(SourceFile(path.parent, entries["photo"]), entries.get("sidecar"), lake.settings.limits)
    with suppress(*([] if task.sidecar else [UnreadableFileError])):
        with translate_decoder_errors():
            (identity,) = identify_file(task)
        to_canonical_json(
            parse_keyword_labels(identity.facts["keywords"], ["species"], NameResolver(lake, {}))
        ).encode()
        to_canonical_json(identity.facts).encode()


def _apply_pattern(lake, path):
    """Use the file's content as a path pattern. Users pass it as an argument, so errors must quote it."""
    pattern = path.read_bytes().decode(errors="surrogateescape").replace("\0", "")
    try:
        validate_pattern(pattern)
        lake.batches.add(lake.batches.get("card").directory, pattern=pattern)
    except VsfgError as error:
        assert pattern in str(error) or ascii(pattern) in str(error)
        return
    for field in PATTERN_FIELDS:
        duckdb.execute("SELECT regexp_extract('a/pond - A,x/IMG_1.JPG', ?, 1)", [build_field_regex(pattern, field)])


def _update_config(_, path):
    read_settings(path)
    update_config(path, ["index.kind=flat"])
    assert read_settings(path).index.kind == "flat"


def _create_backup_target(lake):
    create_backup(lake, directory := lake.layout.root.parent / "backup")
    files = [directory / "backup.json", *sorted(directory.glob("*/*"))]
    return _restore_backup, {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def _restore_backup(_, path):
    restore_backup(path.parent, path.parent / "new", dry_run=True)


def _define_target(read, files):
    return lambda _: (
        read,
        {name: content.encode() if isinstance(content, str) else content for name, content in files.items()},
    )


# Each value takes the lake, and returns a reader function and valid files for it.
FUZZ_TARGETS = {
    "sheet": _define_target(_import_labels, {"labels.csv": samples.SHEET}),
    "workbook": _define_target(_import_labels, {"labels.xlsx": samples.build_workbook()}),
    "timelapse": _define_target(_import_labels, {"timelapse.csv": samples.TIMELAPSE}),
    "megadetector": _define_target(_import_labels, {"boxes.json": json.dumps(samples.MEGADETECTOR)}),
    "coco": _define_target(_import_labels, {"coco.json": json.dumps(samples.COCO)}),
    "camtrap-dp": _define_target(_import_labels, samples.PACKAGE),
    "camtrap-dp-zip": _define_target(_import_labels, {"marsh.zip": samples.build_zipped_package()}),
    "cub": _define_target(_import_labels, samples.CUB),
    "checklist": _define_target(_import_checklist, {"checklist.csv": samples.CHECKLIST}),
    "deployments": _define_target(_import_deployments, {"cameras.csv": samples.DEPLOYMENTS}),
    "exif": _define_target(_read_tags, {"photo.jpg": samples.build_tagged_photo()}),
    "xmp": _define_target(_read_tags, {"photo.xmp": samples.XMP}),
    "pattern": _define_target(_apply_pattern, {"pattern": "**/{station} - {camera},x/*_1.JPG"}),
    "config": _define_target(_update_config, {"assets_config/pipeline.yaml": samples.CONFIG}),
    "backup": _create_backup_target,
}
