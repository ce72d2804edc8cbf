"""A synthetic workspace that contains every file and name that the documentation's examples mention."""

from contextlib import chdir
from datetime import datetime, timedelta

import openpyxl
import pytest

from testkit.workspace import create_test_lake, run_pipeline
from tests.docs.support import SHORT_TRAINING_SETTINGS, run_command
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.models import registry

DEMO_SPECIES_BY_NAME = dict(zip(("Fish Crow", "Blue Jay"), list(SPECIES)[::2], strict=False))
SETUP_COMMANDS = (
    "vsfg models promote {model_id}",
    "vsfg deployments import cameras.xlsx",
    "vsfg labels confirm-person cards/north/IMG_0042.JPG",
    "vsfg labels set cards/north/IMG_0043.JPG unknown --by observer-2",
    "vsfg run",
    "vsfg backup mnt/usb/station",
)
START_TIME = datetime(2025, 5, 12, 6)


def write_photos(root):
    def write_photo(path, hours, species="Fish Crow"):
        draw_photo(root / path, DEMO_SPECIES_BY_NAME[species], path, taken_at=START_TIME + timedelta(hours=hours))

    for index in range(36):
        for species in DEMO_SPECIES_BY_NAME:
            write_photo(f"sorted/{species}/{species}-{index}.jpg", index * 2 + (species == "Blue Jay"), species)
    for directory, file_numbers in {
        "cards/north": (42, 43),
        "cards/pond": (44, 45),
        "cards/north-0412": (46,),
        "card-7": (1, 411, 412),
        "season/pond/A": (47,),
    }.items():
        for file_number in file_numbers:
            write_photo(f"{directory}/IMG_{file_number:04}.JPG", file_number)
    for path in ("bird.jpg", "phone.jpg", "field-photos/Fish Crow/1.jpg"):
        write_photo(path, 0)
    for role, photo_count in {"train": 3, "gallery": 2, "query": 1}.items():
        for index in range(photo_count):
            for category, species in zip(("dress", "shirt"), DEMO_SPECIES_BY_NAME, strict=True):
                write_photo(f"catalogue/{role}/{category}/{index}.jpg", 0, species)


def write_workbook(path, *rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)


def write_tables(root):
    path, species = "cards/north/IMG_0042.JPG", "Fish Crow"
    write_workbook(root / "may.xlsx", ("path", "species", "Art"), (path, species, species))
    deployments = [(station, 51.2, 4.4, "Europe/Brussels", "2025-05-01") for station in ("pond", "North")]
    write_workbook(root / "cameras.xlsx", ("station", "latitude", "longitude", "time_zone", "start"), *deployments)
    (root / "may.csv").write_text(f"path,species,Bild,Art\n{path},{species},{path},{species}\n")
    (root / "birds-of-the-marsh.csv").write_text("species\nFish Crow\nBlue Jay\n")


@pytest.fixture(scope="module")
def example_workspace(tmp_path_factory):
    """A built workspace with a promoted model. It contains the examples' input files, so a copy is self-contained."""
    root = tmp_path_factory.mktemp("examples")
    lake = create_test_lake(root, *SHORT_TRAINING_SETTINGS)
    write_photos(root)
    write_tables(root)
    (root / "mnt/usb").mkdir(parents=True)
    lake.batches.add(root / "sorted", station="pond", folder_labels=True)
    lake.batches.add(root / "season", pattern="{station}/{camera}")
    for directory in ("cards/north", "cards/north-0412", "card-7"):
        lake.batches.add(root / directory, station="North")
    run_pipeline(lake)
    with chdir(root):
        for line in SETUP_COMMANDS:
            run_command(line.format(model_id=registry.list_cards(lake)[-1].id))
    return root
