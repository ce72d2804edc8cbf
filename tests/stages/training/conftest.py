import shutil
import sys

import pytest

from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.reader.snapshots import open_snapshot

# pytorch-metric-learning imports this module if it can, which patches every Faiss index class in the process.
sys.modules["faiss.contrib.torch_utils"] = None


def configure_lake(lake, *assignments):
    update_config(lake.layout.config, assignments)
    return Lake(lake.layout.root)


@pytest.fixture(scope="session")
def drawn_photos(tmp_path_factory):
    """A directory with twenty photos per drawn species, half of them of females, and the list of those photos."""
    directory = tmp_path_factory.mktemp("drawn") / "birds"
    sexes = ["male", "female"] * 10
    photos = [
        draw_photo(directory / name / f"{number}.jpg", name, number, sex=sex)
        for name in SPECIES
        for number, sex in enumerate(sexes)
    ]
    return directory, photos


@pytest.fixture(scope="session")
def trained_lake(tmp_path_factory, drawn_photos):
    lake = create_test_lake(tmp_path_factory.mktemp("trained"))
    lake.batches.add(drawn_photos[0], folder_labels=True)
    run_pipeline(lake)
    return lake


@pytest.fixture
def lake(trained_lake, tmp_path):
    """A private copy of a lake with a trained and promoted model."""
    shutil.copytree(trained_lake.layout.root, tmp_path / "lake")
    return Lake(tmp_path / "lake")


@pytest.fixture
def examples(lake):
    return open_snapshot(lake).read_table("training_set.examples")
