"""Atomic publication of an asset's output."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.workspace import create_test_lake
from vsfg_pipeline.lake import manifests
from vsfg_pipeline.lake.build_spec import Phase, lake_asset, request_build
from vsfg_pipeline.lake.manifests import delete_unreferenced_files, read_manifest
from vsfg_pipeline.lake.tables import INTEGER, ColumnSpec, TableSpec
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.failures import read_failure

NUMBERS_TABLE = TableSpec("numbers", "", ("n",), [ColumnSpec("n", INTEGER, "")])


def get_number_version(lake):
    return {"the number": lake.store.get_version("number")}


@lake_asset(phase=Phase.LAKE, group="tests", external_versions=get_number_version, tables=[NUMBERS_TABLE])
def stored_number(context):
    """The stored number. If it is 0, the build fails after writing its table."""
    number = context.lake.store.get_record("number", "n")
    context.write_table("numbers", [{"n": number}])
    context.counts = {"inverse": 1 / number}


def publish_number(lake, number):
    lake.store.put_records("number", {"n": number})
    return execute_build(lake, stored_number, None).manifest


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path)


def test_build_that_fails_after_writing_publishes_nothing(lake):
    publish_number(lake, 1)
    with pytest.raises(ZeroDivisionError):
        publish_number(lake, 0)
    assert read_manifest(lake.layout, "stored_number").read_table(lake.layout, "numbers").to_pylist() == [{"n": 1}]
    assert read_failure(lake.layout, "stored_number", None).message == "ZeroDivisionError: division by zero"
    publish_number(lake, 2)
    assert read_failure(lake.layout, "stored_number", None) is None


def test_superseded_files_remain_for_the_grace_period(lake, monkeypatch):
    previous, current = publish_number(lake, 1), publish_number(lake, 2)
    delete_unreferenced_files(lake.layout, [("stored_number", None)])
    assert previous.read_table(lake.layout, "numbers").to_pylist() == [{"n": 1}]
    monkeypatch.setattr(manifests, "GRACE_SECONDS", -1)
    delete_unreferenced_files(lake.layout, [("stored_number", None)])
    assert previous.find_corruption(lake.layout)
    assert not current.delete_corrupt_files(lake.layout)
    assert read_manifest(lake.layout, "stored_number") == current


def test_concurrent_requests_build_once(lake):
    lake.store.put_records("number", {"n": 1})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: execute_build(lake, stored_number, None), range(4)))
    assert sum(result.recomputed for result in results) == 1


def test_locked_file_is_reused_only_if_its_content_is_equal(lake, monkeypatch):
    def deny_commit(temporary_path, path):
        raise PermissionError

    first_manifest = publish_number(lake, 1)
    monkeypatch.setattr("vsfg_pipeline.lake.build_context.commit_file", deny_commit)
    request_build(lake, ["stored_number"])
    result = execute_build(lake, stored_number, None)
    assert result.recomputed and result.manifest.files == first_manifest.files
    with pytest.raises(PermissionError):
        publish_number(lake, 2)
