import pytest

from tests.stages.labels.support import create_label_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return create_label_workspace(tmp_path, monkeypatch)
