import shutil

import pytest

from testkit.workspace import run_pipeline
from tests.maintenance.support import unpack_lake
from vsfg_pipeline.lake.lake import Lake


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The format-1 lake after a run by this release, with its cards outside it. Tests modify only copies."""
    root = tmp_path_factory.mktemp("finished")
    lake = unpack_lake(root / "station")
    (root / "station/cards").rename(root / "cards")
    for name in ("traps", "portraits"):
        lake.batches.add(root / "cards" / name, name)
    run_pipeline(lake)
    return lake


@pytest.fixture
def lake(finished, tmp_path):
    """A copy of `finished` that shares its cards. Its tables contain the original's paths until it is run."""
    return Lake(shutil.copytree(finished.layout.root, tmp_path / "station"))


@pytest.fixture(scope="session")
def cards(finished):
    return finished.layout.root.parent / "cards"
