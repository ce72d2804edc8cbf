import shutil

import pytest

from testkit.workspace import run_pipeline
from tests.web.support import create_station_lake, serve_lake
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.lake import Lake


@pytest.fixture(scope="session")
def station_lake(tmp_path_factory):
    """A lake shared by all tests, which must not modify it."""
    return create_station_lake(tmp_path_factory.mktemp("station"))


@pytest.fixture(scope="session")
def client(station_lake):
    with serve_lake(station_lake) as client:
        yield client


@pytest.fixture
def mutable_lake(station_lake, tmp_path):
    """A copy of `station_lake` that the test may modify."""
    shutil.copytree(station_lake.layout.root, tmp_path / "station")
    run_pipeline(lake := Lake(tmp_path / "station"))
    return lake


@pytest.fixture
def mutable_client(mutable_lake):
    with serve_lake(mutable_lake) as client:
        yield client


@pytest.fixture(scope="session")
def query_photo(tmp_path_factory):
    """A photo of an Amber Pipwick that is not in the lake."""
    return draw_photo(tmp_path_factory.mktemp("query") / "visitor.jpg", "Amber Pipwick", "visitor").path
