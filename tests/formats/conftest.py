import pytest

from testkit.workspace import create_test_lake
from tests.formats.support import build_station, draw_card


@pytest.fixture(scope="session")
def station(tmp_path_factory):
    """A lake that has been run, shared by all tests. A test that modifies it uses `copy_lake`."""
    return build_station(tmp_path_factory.mktemp("station"))


@pytest.fixture
def unlabeled_lake(tmp_path):
    """A new lake with the station's card, and no labels or boxes."""
    draw_card(tmp_path / "card")
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(tmp_path / "card")
    return lake


@pytest.fixture(scope="session")
def schemas(shared_data):
    return shared_data / "camtrap-dp/schemas"
