import pytest

from tests.stages.ingest.support import Card


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path)
