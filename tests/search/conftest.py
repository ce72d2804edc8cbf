import shutil
from datetime import datetime, timedelta

import pytest
from PIL import Image

from testkit.workspace import create_test_lake, run_pipeline
from tests.search.support import FIRST, SECOND, THIRD
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.lake import Lake


@pytest.fixture(scope="session")
def lake(tmp_path_factory):
    """Station North has three visits of FIRST in May, and South three of SECOND in December. `night` is unlabelled."""
    root = tmp_path_factory.mktemp("search")
    lake = create_test_lake(root, "training.min_crops=1000")
    for station, name, month in (("North", FIRST, 5), ("South", SECOND, 12)):
        for day, sex in enumerate(("male", "male", "female"), 1):
            path = root / station / name / sex / f"{day}.jpg"
            draw_photo(path, name, (station, day), taken_at=datetime(2024, month, day, 8), sex=sex)
        lake.batches.add(root / station, station=station, folder_labels=True)
    with Image.open(root / "North" / FIRST / "male" / "1.jpg") as image:
        image.save(root / "North" / FIRST / "male" / "again.jpg", quality=60, exif=image.getexif())
    for frame in range(5):
        taken_at = datetime(2025, 5, 2, 6) + timedelta(seconds=20 * frame)
        draw_photo(root / "night" / f"{frame}.jpg", FIRST, ("night", frame), taken_at=taken_at)
    for hour in (10, 12):
        draw_photo(root / "night" / f"new{hour}.jpg", THIRD, hour, taken_at=datetime(2025, 5, 2, hour))
    lake.batches.add(root / "night", station="North")
    for role, name in (("train", SECOND), ("query", THIRD)):
        draw_photo(root / role / name / "0.jpg", name, role)
        lake.batches.add(root / role, role=role, folder_labels=True)
    run_pipeline(lake)
    return lake


@pytest.fixture
def lake_copy(lake, tmp_path):
    """A mutable copy of `lake`, whose batches still point to the original photos."""
    return Lake(shutil.copytree(lake.layout.root, tmp_path / "copy"))
