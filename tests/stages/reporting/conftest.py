import pytest

from testkit.workspace import create_test_lake


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path / "workspace")
