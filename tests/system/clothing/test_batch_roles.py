"""The train, gallery and query subdirectories of a collection become batches with those roles."""

import pytest

from testkit.workspace import create_test_lake
from tests.system.clothing.support import create_shop_lake, invoke_cli, write_garment_photo


def get_batch_roles(lake):
    return {batch.name: (batch.role, batch.folder_labels) for batch in lake.batches.list_all()}


def write_subdirectories(directory, *names):
    for name in names:
        write_garment_photo(directory / name / "1.jpg", "shirt", 1)
    return directory


@pytest.fixture
def lake(tmp_path):
    return create_shop_lake(tmp_path / "workspace")


def test_subdirectories_get_roles_and_unknown_ones_are_reported(lake, tmp_path):
    output = invoke_cli(
        lake, "add", write_subdirectories(tmp_path / "shop", "Train/shirt", "gallery", "query", "returns")
    )
    assert get_batch_roles(lake) == {"Train": ("train", True), "gallery": ("gallery", False), "query": ("query", True)}
    assert "These are in none of those batches: returns." in output


def test_training_photos_are_searched_without_a_gallery(lake, tmp_path):
    invoke_cli(
        lake, "add", write_subdirectories(tmp_path / "shop", "train", "query"), "--batch", "spring", "--labels", "none"
    )
    invoke_cli(lake, "add", tmp_path / "shop")
    assert get_batch_roles(lake) == {"spring-train": ("both", False), "spring-query": ("query", False)}


def test_role_is_inferred_from_the_name_unless_specified(lake, tmp_path):
    directory = write_subdirectories(tmp_path / "shop", "train", "query", "new arrivals")
    invoke_cli(lake, "add", directory / "query")
    invoke_cli(lake, "add", directory / "train", "--role", "gallery")
    invoke_cli(lake, "add", directory / "new arrivals")
    invoke_cli(lake, "add", write_subdirectories(tmp_path / "old", "train", "gallery"), "--role", "train")
    assert get_batch_roles(lake) == {
        "query": ("query", True),
        "train": ("gallery", True),
        "new arrivals": ("both", False),
        "old": ("train", False),
    }


def test_empty_inbox_batch_is_replaced_by_later_subdirectories(lake):
    (directory := lake.layout.inbox / "shop").mkdir()
    assert [batch.name for batch in lake.batches.add_inbox()] == ["shop"]
    write_subdirectories(directory, "gallery", "query")
    lake.batches.add_inbox()
    assert get_batch_roles(lake) == {"gallery": ("gallery", False), "query": ("query", True)}
    lake.batches.remove("query")
    assert lake.batches.add_inbox() == []


def test_profile_without_role_directories_adds_one_batch(tmp_path):
    invoke_cli(
        lake := create_test_lake(tmp_path / "station"), "add", write_subdirectories(tmp_path / "card", "train", "query")
    )
    assert get_batch_roles(lake) == {"card": ("both", False)}
