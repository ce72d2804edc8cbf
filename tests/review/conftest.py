import shutil

import pytest

from testkit.workspace import build_asset
from tests.review.support import ObserverClient, create_review_lake
from tests.web.support import serve_lake
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.labels.annotations import undo_action


@pytest.fixture(scope="session")
def shared_client(tmp_path_factory):
    with serve_lake(create_review_lake(tmp_path_factory.mktemp("review"))) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """The shared client. Tests must not run the pipeline in its lake; their decisions are undone afterwards."""
    yield shared_client
    query = "SELECT made_by FROM decisions WHERE source = 'review' AND retracted_at IS NULL"
    while rows := shared_client.lake.store.fetch_all(query):
        undo_action(shared_client.lake, rows[0][0])


@pytest.fixture
def ana(client):
    return ObserverClient(client, "Ana")


@pytest.fixture
def ben(client):
    return ObserverClient(client, "Ben")


@pytest.fixture
def lake_copy(client, tmp_path):
    """A copy of the shared lake in which the test may run the pipeline."""
    lake = Lake(shutil.copytree(client.lake.layout.root, tmp_path / "lake"))
    build_asset(lake, "batch_ledger")
    return lake
