"""Records, decisions and batches in the durable store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.workspace import create_test_lake
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import LAKE_FORMAT, Lake
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path / "workspace")


def create_card(path):
    path.mkdir(parents=True)
    (path / "a.jpg").touch()
    return path


def test_records_keep_their_history_and_authors(lake):
    assert lake.store.put_records("site", {"a": 1, "b": 2}, author="first") == 2
    version = lake.store.get_version("site")
    assert lake.store.put_records("site", {"a": 1}) == 0
    assert lake.store.get_version("site") == version
    lake.store.put_records("site", {"a": None, "b": 3}, author="second")
    assert lake.store.get_records("site") == {"b": 3}
    assert [record.made_by for record in lake.store.list_history("site")] == ["first", "first", "second", "second"]


def test_reimport_is_idempotent_and_replaces_changed_decisions(lake):
    def build_decisions(*species):
        box = Box(0.1, 0.2, 0.3, 0.4)
        return [
            Decision("label", str(index), {"species": name}, "sheet", "a.csv", box)
            for index, name in enumerate(species)
        ]

    assert lake.decisions.apply_import(build_decisions("Crow", "Rook")) == (2, 0, 0, 0)
    version = lake.decisions.get_version("label")
    assert lake.decisions.apply_import(build_decisions("Crow", "Rook")) == (0, 2, 0, 0)
    assert lake.decisions.apply_import(build_decisions("Crow", "Raven"), dry_run=True) == (1, 1, 1, 0)
    assert lake.decisions.get_version("label") == version
    lake.decisions.apply_import(build_decisions("Crow", "Raven"))
    assert [record.decision for record in lake.decisions.list_active("label")] == build_decisions("Crow", "Raven")


def test_concurrent_writers_lose_no_decisions(lake):
    def add_decision(number):
        Lake(lake.layout.root).decisions.add([Decision("label", str(number), {}, "review")])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_decision, range(12)))
    assert len(lake.decisions.list_active("label")) == 12


def test_directories_with_equal_names_are_distinct_batches(lake, tmp_path):
    names = [lake.batches.add(create_card(tmp_path / card / "DCIM")).name for card in "ab"]
    assert names == ["DCIM", "DCIM-2"]
    assert lake.batches.add(tmp_path / "b/DCIM", station="007").name == "DCIM-2"
    assert lake.batches.add(tmp_path / "b/DCIM").station == "007"
    with pytest.raises(VsfgError, match="still there"):
        lake.batches.add(create_card(tmp_path / "c"), "DCIM")
    with pytest.raises(VsfgError, match="Did you mean 'gallery'"):
        lake.batches.add(tmp_path / "c", role="galery")
    with pytest.raises(VsfgError, match="does not exist"):
        lake.batches.add(tmp_path / "d")


def test_readding_a_removed_batch_restores_its_options(lake, tmp_path):
    batch = lake.batches.add(create_card(tmp_path / "a"), "eyrie", station="Crag", role="gallery", folder_labels=True)
    lake.batches.remove("eyrie")
    assert lake.batches.add(tmp_path / "a") == batch


def test_removed_inbox_batch_is_not_registered_again(lake):
    create_card(lake.layout.inbox / "May, week [2]")
    create_card(lake.layout.inbox / ".Trashes")
    (batch,) = lake.batches.add_inbox()
    assert batch.directory.name == "May, week [2]"
    lake.batches.remove(batch.name)
    assert lake.batches.add_inbox() == lake.batches.list_all() == []


def test_newer_format_and_missing_store_are_rejected(lake):
    lake.layout.store.rename(lake.layout.root / "aside")
    with pytest.raises(VsfgError, match="vsfg restore"):
        Lake(lake.layout.root)
    lake.layout.format.write_text(f'{{"format": {LAKE_FORMAT + 1}}}')
    with pytest.raises(VsfgError, match="Upgrade vsfg"):
        Lake(lake.layout.root)
