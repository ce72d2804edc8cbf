"""A small synthetic station, and helpers that import into it and read its exports."""

import csv
import json
import shutil
from datetime import datetime, timedelta
from importlib.resources import files

import frictionless
from jsonschema import Draft4Validator, FormatChecker
from referencing import Registry
from referencing.jsonschema import DRAFT4

from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.importer import import_labels
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.stages.labels.import_report import ImportOptions

AMBER, BLUE, ROSY = "Amber Pipwick", "Blue Tindle", "Rosy Fenwhistle"
MORNING = datetime(2024, 5, 1, 6)
# File, species drawn, seconds after MORNING, and row in the label sheet.
PHOTOS = [
    ("North/a1.jpg", [AMBER], 0, {"species": AMBER, "sex": "F", "age": "chick", "pose": "perched"}),
    ("North/a2.jpg", [AMBER], 2, {"species": AMBER, "sex": "F", "age": "chick", "pose": "perched"}),
    ("North/=1+1 é..jpg", [BLUE], 3600, {"species": BLUE, "individual": "@ring", "Notes": "=HYPERLINK(1)"}),
    ("North/b2.jpg", [BLUE], 7200, {"species": BLUE, "age": "adult", "Notes": "as at eagle_cliff"}),
    ("North/guess.jpg", [AMBER], 10_800, None),
    ("North/empty.jpg", [], 14_400, {"species": "blank"}),
    ("North/marten.jpg", [], 18_000, {"species": "Pine Marten", "count": "2", "Notes": "/home/ann/cards/1.jpg"}),
    ("North/walker.jpg", [BLUE], 21_600, None),
    ("Eagle Cliff/r1.jpg", [ROSY], 0, {"species": ROSY, "individual": "ring-77", "Notes": "third ledge"}),
    ("Eagle Cliff/r2.jpg", [ROSY], 3600, {"species": ROSY}),
    ("Eagle Cliff/neighbour.jpg", [BLUE], 7200, {"species": BLUE, "Notes": "third ledge"}),
    ("Meadow/unlabelled.jpg", [ROSY], 0, None),
]
# With two labelled crops, the test encoder flags most Amber Pipwicks as unknown. This seed draws one that it does not.
SEEDS = {"North/guess.jpg": 18}
DEPLOYMENTS = [
    Deployment(
        "north-1",
        "North",
        latitude=51.12345,
        longitude=-4.54321,
        time_zone="Europe/Brussels",
        start=datetime(2024, 3, 1),
        end=datetime(2024, 6, 1),
        outages=((datetime(2024, 4, 1), datetime(2024, 4, 3)),),
    ),
    Deployment("cliff-1", "Eagle Cliff", latitude=52.37891, longitude=5.16789, time_zone="+01:00"),
    Deployment("meadow-1", "Meadow", latitude=50.83456, longitude=3.97654, time_zone="+01:00"),
]


def draw_card(card):
    return {
        file: draw_photo(card / file, birds, SEEDS.get(file, file), taken_at=MORNING + timedelta(seconds=seconds))
        for file, birds, seconds, _ in PHOTOS
    }


def build_station(root):
    photos = draw_card(root / "card")
    lake = create_test_lake(root / "workspace")
    lake.batches.add(root / "card", pattern="{station}")
    images = [
        {"file": file, "detections": [{"category": "1", "conf": 0.9, "bbox": bird.box} for bird in photo.birds]}
        for file, photo in photos.items()
    ]
    images[7]["detections"].append({"category": "2", "conf": 0.9, "bbox": [0, 0, 0.1, 0.5]})
    import_file(lake, write_json(root / "boxes.json", {"images": images}))
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as sheet:
        writer = csv.DictWriter(sheet, ["path", "species", "sex", "age", "pose", "individual", "count", "Notes"])
        writer.writeheader()
        writer.writerows({"path": file, **row} for file, _, _, row in PHOTOS if row)
    assert not import_file(lake, root / "labels.csv").skipped
    store_deployments(lake, DEPLOYMENTS)
    run_pipeline(lake)
    return lake


def copy_lake(lake, directory, *assignments):
    shutil.copytree(lake.layout.root, directory / "copy")
    return open_workspace(directory / "copy", assignments)


def import_file(lake, path, **options):
    return import_labels(lake, path, ImportOptions(**options))


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")
    return path


def read_json(path):
    return json.loads(path.read_bytes())


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fetch_rows(lake, query):
    assets = ("batch_ledger", "visits", "duplicates", "static_objects", "labels", "splits", "observations")
    return StalenessResolver(lake, scan_seconds=0).create_snapshot(assets).connection.execute(query).fetchall()


def list_decisions(lake, kind):
    return [record.decision for record in lake.decisions.list_active(kind)]


def dump_store(lake):
    """Return the rows of every store table that an import writes."""
    return [list(map(tuple, lake.store.fetch_all(f"SELECT * FROM {table}"))) for table in ("records", "decisions")]


def validate_package(package, schemas):
    """Validate `package` against the local copies of the official schemas in `schemas`."""
    descriptor = read_json(package / "datapackage.json")
    geojson = json.loads(files("frictionless").joinpath("assets/profiles/geojson.json").read_bytes())
    # Frictionless validates the descriptor against the general Data Package profile below.
    referenced_schemas = {
        "https://specs.frictionlessdata.io/schemas/data-package.json": {},
        "http://json.schemastore.org/geojson.json": geojson,
    }
    registry = Registry().with_resources(
        (url, DRAFT4.create_resource(schema)) for url, schema in referenced_schemas.items()
    )
    profile = read_json(schemas / descriptor.pop("profile").rsplit("/", 1)[1])
    original_descriptor = read_json(package / "datapackage.json")
    Draft4Validator(profile, registry=registry, format_checker=FormatChecker()).validate(original_descriptor)
    for resource in descriptor["resources"][:3]:
        resource["schema"] = read_json(schemas / resource["schema"].rsplit("/", 1)[1])
    report = frictionless.Package(descriptor, basepath=str(package)).validate()
    assert report.valid, report.flatten(["type", "message"])
