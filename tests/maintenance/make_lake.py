"""Create the small lake that every later release must open: `python -m tests.maintenance.make_lake COMMIT`.

Run it with the released commit that it is named after, and commit what it writes to `lakes/`.
Never regenerate an existing archive. The photos are synthetic, and the only weights in it are a head trained on them.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

from typer.testing import CliRunner

from testkit.workspace import FAST_SETTINGS, query_rows
from tests.maintenance.interface import list_public_names
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import STATION_PATTERN, draw_photo, draw_station
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.utils.geometry import Box

LAKES = Path(__file__).with_name("lakes")
SPECIES_NAMES = list(SPECIES)[:3]
SMALL_SIZE = (160, 120)
SETTINGS = [
    *FAST_SETTINGS,
    "training.min_crops=12",
    "training.augment.views=1",
    "training.head.dimensions=16",
    "promotion.automatic=false",
]
DEPLOYMENTS = """station,latitude,longitude,time_zone,start,end,sensitive
north-feeder,52.1,5.1,Europe/Amsterdam,2025-05-01,2025-06-01,no
pond-edge,52.2,5.2,Europe/Amsterdam,2025-05-01,2025-06-01,yes
"""
# Queries for which every later release must return the same rows.
QUERIES = [
    "SELECT batch, file, status, taken_at::TEXT AS taken_at, station FROM media ORDER BY ALL",
    "SELECT crop_id, file, x, y, w, h, status, duplicate_of FROM crops ORDER BY ALL",
    "SELECT crop_id, species, scientific_name, sex, individual, source FROM labels ORDER BY ALL",
    "SELECT crop_id, split FROM splits ORDER BY ALL",
    "SELECT station, latitude, time_zone, sensitive FROM deployments ORDER BY ALL",
    "SELECT station, start::TEXT AS start, species, count FROM observations WHERE confirmed ORDER BY ALL",
]


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def write_inputs(root):
    """Write a card with imported boxes and a sheet, close-ups in species directories, and an inbox card to be wiped."""
    photos = draw_station(
        root / "cards/traps", species=SPECIES_NAMES, visits=2, burst=2, size=(240, 180), unreadable=True
    )
    files = {photo.path.relative_to(root).as_posix(): photo.birds for photo in photos if photo.readable}
    images = [
        {"file": file, "detections": [{"category": "1", "conf": 0.9, "bbox": bird.box} for bird in birds]}
        for file, birds in files.items()
    ]
    boxes = {"info": {"format_version": "1.6"}, "detection_categories": {"1": "animal"}, "images": images}
    (root / "boxes.json").write_text(json.dumps(boxes))
    rows = [f"{file},{birds[0].species},{birds[0].sex}\n" for file, birds in files.items() if len(birds) == 1]
    (root / "labels.csv").write_text("path,species,sex\n" + "".join(rows[:-4]))
    (root / "deployments.csv").write_text(DEPLOYMENTS)
    (root / "checklist.csv").write_text(
        "species,scientific_name\n" + "".join(f"{name},Avis {name.split()[0].lower()}\n" for name in SPECIES_NAMES)
    )
    for name, index in product(SPECIES_NAMES, range(8)):
        draw_photo(root / "cards/portraits" / name / f"{index}.jpg", name, index, size=SMALL_SIZE)
    for index, name in enumerate(SPECIES_NAMES):
        path, taken_at = root / f"data_lake/inbox/wiped/IMG_{index}.JPG", datetime(2025, 6, 2) + timedelta(index)
        draw_photo(path, name, "wiped", taken_at=taken_at, size=SMALL_SIZE)
    draw_photo(root / "visitor.jpg", SPECIES_NAMES[0], "visitor", size=SMALL_SIZE)
    for path in root.rglob("*"):  # Whole seconds survive any archive and file system.
        os.utime(path, (int(path.stat().st_mtime) - 60,) * 2)


def populate_lake(root):
    invoke_cli("init", root, *(f"--set={setting}" for setting in SETTINGS))
    write_inputs(root)
    os.chdir(root)
    lake = Lake(root)
    invoke_cli("labels", "checklist", "checklist.csv")
    invoke_cli("add", "cards/traps", "--pattern", STATION_PATTERN, "--labels", "boxes.json")
    invoke_cli("labels", "import", "labels.csv")
    invoke_cli("add", "cards/portraits", "--labels", "folders")
    invoke_cli("add", "data_lake/inbox/wiped", "--station", "old-orchard")
    invoke_cli("deployments", "import", "deployments.csv")
    invoke_cli("run")

    invoke_cli("clock", "traps", "--folder", "pond-edge", "--offset", "+1h")
    invoke_cli(
        "labels", "set", "data_lake/inbox/wiped/IMG_0.JPG", SPECIES_NAMES[0], "--individual", "A007", "--by", "first"
    )
    invoke_cli("labels", "set", "cards/traps/pond-edge/IMG_0001.JPG", SPECIES_NAMES[1], "--sex", "F", "--by", "second")
    invoke_cli("labels", "reject", f"cards/portraits/{SPECIES_NAMES[2]}/7.jpg", "--by", "first")
    invoke_cli("labels", "set", "data_lake/inbox/wiped/IMG_1.JPG", SPECIES_NAMES[2], "--by", "second")
    invoke_cli("labels", "undo", "--by", "second")
    invoke_cli("labels", "name", "Tindle (blue)", "--means", SPECIES_NAMES[2])
    first, second = (
        annotations.AnnotationTarget(row["picture_id"], Box(*(row[side] for side in "xywh")), 0)
        for row in query_rows(lake, "FROM crops WHERE batch = 'portraits' ORDER BY file LIMIT 2")
    )
    annotations.record_action(
        lake, annotations.build_review_decisions("pair", [first], {"same": True, **second._asdict()})
    )
    annotations.record_action(lake, annotations.build_review_decisions("checked", [second], {"queue": "recent"}))
    invoke_cli("models", "promote", registry.list_cards(lake)[-1].id)
    for path in (lake.layout.inbox / "wiped").iterdir():
        path.unlink()
    invoke_cli("run")
    return lake


def build_expectations(lake):
    answer = Workspace(lake.layout.root).search("visitor.jpg", k=3)
    return {
        "answers": [{"query": query, "rows": query_rows(lake, query)} for query in QUERIES],
        "model": registry.get_serving_model(lake).id,
        "nearest": answer.results[0].crop_id,
        "candidate": answer.candidates[0].species,
        "public_names": list_public_names(lake),
    }


def write_archive(lake, archive):
    """Write the workspace to `archive`, without replaced files and the report, whose images would double its size."""
    derived = lake.layout.derived
    manifests = [json.loads(path.read_bytes()) for path in derived.rglob("manifest.json")]
    referenced_paths = {derived / file["path"] for manifest in manifests for file in manifest["files"].values()}
    for path in set(derived.rglob("*-*.*")) - referenced_paths:
        path.unlink()
    shutil.rmtree(lake.layout.reports)
    with tarfile.open(archive, "x:xz") as tar:
        tar.add(
            lake.layout.root, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )


def main():
    root = Path(tempfile.gettempdir(), "station")  # The lake records its path and user name, so both are neutral.
    root.mkdir()
    os.environ.update(VSFG_WORKSPACE=str(root), LOGNAME="observer")
    lake = populate_lake(root)
    (root / "expected.json").write_text(json.dumps(build_expectations(lake)))
    with tempfile.TemporaryDirectory() as drive:
        invoke_cli("backup", Path(drive, "backup"))
        shutil.move(Path(drive, "backup"), root)
    write_archive(lake, LAKES / f"release-{sys.argv[1]}.tar.xz")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
