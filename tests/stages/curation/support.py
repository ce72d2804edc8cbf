"""Helpers that create batches with known times, boxes, labels and predictions."""

from datetime import datetime, timedelta
from random import Random

import typer
from PIL import ExifTags, Image, ImageEnhance
from typer.testing import CliRunner

from testkit.workspace import build_asset
from vsfg_pipeline.cli import stations, workspace
from vsfg_pipeline.demo.birds import draw_bird
from vsfg_pipeline.demo.station import draw_photo, draw_scenery
from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import Manifest, publish_manifest, read_manifest
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.ingest.file_records import iter_file_records, sync_files
from vsfg_pipeline.utils.geometry import Box

START_TIME = datetime(2025, 6, 2, 6)
AMBER, BLUE, ROSY = "Amber Pipwick", "Blue Tindle", "Rosy Fenwhistle"


def get_time_at(**offset):
    """Return `START_TIME` plus the `timedelta` of `offset`."""
    return START_TIME + timedelta(**offset)


def draw_card_photos(directory, times, birds=AMBER, **options):
    """Draw a distinct small photo for each name and capture time in `times`."""
    options = {"size": (128, 96)} | options
    return {
        name: draw_photo(directory / name, birds, (directory.name, name, time), taken_at=time, **options)
        for name, time in times.items()
    }


def get_picture_ids(lake):
    """Return the picture id of each present file, by path."""
    for batch in lake.batches.list_all():
        sync_files(lake, batch)
    return {
        batch.directory / record.file: record.picture_id
        for batch in lake.batches.list_all()
        for record in iter_file_records(lake, batch.name)
        if record.present
    }


def add_decisions(lake, kind, decisions, source="coco"):
    """Add a decision of `kind` for each (path, box, value) in `decisions`."""
    picture_ids = get_picture_ids(lake)
    lake.decisions.add(Decision(kind, picture_ids[path], value, source, box=box) for path, box, value in decisions)


def import_boxes(lake, boxes):
    add_decisions(lake, "box", [(path, box, {"category": "animal", "score": 0.9}) for path, box in boxes])


def import_true_boxes(lake, photos):
    import_boxes(lake, [(photo.path, bird.box) for photo in photos for bird in photo.birds])


def fetch_rows(lake, query, *values):
    return open_snapshot(Lake(lake.layout.root)).connection.execute(query, values).fetchall()


def build_and_query(lake, asset, query, *values):
    build_asset(lake, asset)
    return fetch_rows(lake, query, *values)


def get_manifest(lake, asset):
    return read_manifest(lake.layout, asset)


def group_names_by_key(pairs):
    """Return the sorted lists of names that share a key, from (name, key) `pairs`."""
    pairs = list(pairs)
    return sorted(sorted(name for name, key in pairs if key == group_key) for group_key in {key for _, key in pairs})


def build_observations_from(lake, predictions=None, unknown=()):
    """Build `observations`. `predictions` maps a file to a {species: probability} per crop, from left to right."""
    build_asset(lake, "labels")
    lake = Lake(lake.layout.root)
    for batch in lake.batches.list_all():
        crops = fetch_rows(
            lake,
            "SELECT crop_id, file, row_number() OVER (PARTITION BY file ORDER BY x) - 1 FROM crops WHERE batch = ?",
            batch.name,
        )
        candidates = [
            {
                "crop_id": crop_id,
                "rank": rank,
                "species": name,
                "probability": probability,
                "unknown": file in unknown,
                "model": "m",
            }
            for crop_id, file, index in crops
            if file in (predictions or {})
            for rank, (name, probability) in enumerate(predictions[file][index].items(), 1)
        ]
        publish_rows(lake, "identifications", batch, candidates=candidates)
    execute_build(lake, BUILD_SPECS["observations"], None)


def publish_rows(lake, asset, batch, **tables):
    """Publish `tables` as the batch's output of `asset`, without building it."""
    context = BuildContext(lake, BUILD_SPECS[asset], batch, None, {}, None)
    for table in BUILD_SPECS[asset].tables:
        context.write_table(table.name, [row | {"batch": batch.name} for row in tables.get(table.name, [])])
    identity = {"asset": asset, "batch": batch.name, "version": str(context.files), "finished": 0, "seconds": 0}
    outputs = {
        name: getattr(context, name) for name in ("inputs", "files", "facts", "counts", "notes", "skipped", "preview")
    }
    publish_manifest(lake.layout, Manifest(**identity, **outputs, run_id=None))


def add_flock_batch(lake, directory, frames):
    """Add a batch of `frames`, {name: (time, bird count)}, with imported boxes. A count of 0 is an empty frame."""
    photos = {
        name: draw_photo(directory / name, [AMBER] * bird_count, name, taken_at=time, close_up=False)
        for name, (time, bird_count) in frames.items()
    }
    lake.batches.add(directory, station="pond")
    import_true_boxes(lake, photos.values())
    add_decisions(lake, "box", [(photo.path, None, {}) for photo in photos.values() if not photo.birds])
    return photos


def add_fixed_camera_batch(lake, directory, poses, hours):
    """Add a batch with one subject at a fixed position, with varying light, camera drift and box jitter.

    Equal `poses` draw an identical subject, as for a static object. The frames span `hours`.
    """
    random = Random(0)
    directory.mkdir()
    boxes = []
    for index, pose in enumerate(poses):
        frame = draw_scenery("pond", (320, 240)).copy()
        sprite = draw_bird(AMBER, "male", 110, Random(pose)).image.resize((100, 80))
        frame.paste(sprite, (100, 98), sprite)
        frame = ImageEnhance.Brightness(frame.rotate(0, translate=(0, index // 5))).enhance(random.uniform(0.5, 1.2))
        exif = Image.Exif()
        time = get_time_at() + timedelta(hours=hours * index / len(poses))
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{time:%Y:%m:%d %H:%M:%S}"
        frame.save(path := directory / f"{index:02}.jpg", exif=exif)
        edges = (100 / 320, 98 / 240, 200 / 320, 178 / 240)
        boxes.append((path, Box.from_corners(*(edge + random.uniform(-0.01, 0.01) for edge in edges))))
    lake.batches.add(directory, station="pond")
    import_boxes(lake, boxes)
    return boxes


def invoke_cli(lake, *arguments):
    """Run a workspace or station command in this process, and return its output."""
    app = typer.Typer()
    workspace.register_commands(app)
    stations.register_commands(app)
    environment = {"VSFG_WORKSPACE": str(lake.layout.root)}
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False).output
