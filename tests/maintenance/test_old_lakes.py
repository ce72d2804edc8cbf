"""Lakes of every released format open intact, and a lake of a later format is rejected unmodified."""

import json

import pytest
import typer.main

from testkit.workspace import query_rows, run_pipeline
from tests.maintenance.interface import list_public_names
from tests.maintenance.make_lake import LAKES
from tests.maintenance.support import (
    fetch_decisions,
    fetch_sqlite_rows,
    invoke_command,
    read_directory_contents,
    unpack_lake,
)
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.defs.in_process import open_instance
from vsfg_pipeline.lake.lake import LAKE_FORMAT, Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.utils.errors import VsfgError

LATEST_RELEASE = LAKES / "release-22166b9.tar.xz"


def assert_matches_expected(lake):
    expected = json.loads((lake.layout.root / "expected.json").read_bytes())
    for answer in expected["answers"]:
        assert query_rows(lake, answer["query"]) == answer["rows"], answer["query"]
    search_answer = Workspace(lake.layout.root).search(lake.layout.root / "visitor.jpg", k=3)
    assert expected["nearest"] in [result.crop_id for result in search_answer.results]
    assert search_answer.candidates[0].species == expected["candidate"]
    assert (
        registry.get_serving_model(lake).id
        == read_manifest(lake.layout, "faiss_index").facts["model"]
        == expected["model"]
    )


def list_stored_keys(lake):
    """Return the keys of all stored detections, crops and features, which any recomputation would extend."""
    caches = sorted(path for path in lake.layout.cache.glob("features/*.sqlite") if "views" not in path.name)
    return [
        fetch_sqlite_rows(lake.layout.archive, "SELECT picture_id, recipe FROM detections ORDER BY 1, 2"),
        fetch_sqlite_rows(lake.layout.archive, "SELECT crop_id FROM crops ORDER BY 1"),
        {cache.name: fetch_sqlite_rows(cache, "SELECT name FROM features ORDER BY 1") for cache in caches},
    ]


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(LAKES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_released_lake_opens_intact_and_repeats_no_work(tmp_path, archive):
    lake = unpack_lake(tmp_path, archive)
    original_decisions, original_keys = fetch_decisions(lake), list_stored_keys(lake)
    assert_matches_expected(lake)

    computed = run_pipeline(lake)

    assert list_stored_keys(lake) == original_keys
    for asset, batch in computed:
        counts = read_manifest(lake.layout, asset, batch).counts
        assert not (counts.get("decoded") or counts.get("encoded")), (asset, counts)
    assert fetch_decisions(lake) == original_decisions
    assert_matches_expected(lake)
    assert all(row["path"].startswith(str(tmp_path)) for row in query_rows(lake, "SELECT path FROM media"))
    assert "intact" in invoke_command(tmp_path, "verify")
    assert not run_pipeline(lake)


def test_released_public_names_still_exist(tmp_path, monkeypatch):
    lake = unpack_lake(tmp_path, LATEST_RELEASE)
    monkeypatch.chdir(tmp_path)
    released_names = json.loads((tmp_path / "expected.json").read_bytes())["public_names"]
    assert sorted(set(released_names) - set(list_public_names(lake))) == []


@pytest.mark.slow
def test_released_backup_restores_and_dagster_history_continues(tmp_path):
    original, restored = tmp_path / "original", tmp_path / "restored"
    lake = unpack_lake(original, LATEST_RELEASE)
    invoke_command(restored, "restore", original / "backup")
    assert fetch_decisions(Lake(restored)) == fetch_decisions(lake)

    with open_instance(original) as instance:
        released_run_ids = set(instance.get_run_ids())
    invoke_command(original, "config", "keeping.run_days=100000")
    invoke_command(original, "labels", "set", original / "cards/portraits/Blue Tindle/0.jpg", "unknown")
    invoke_command(original, "run")
    with open_instance(original) as instance:
        assert set() < released_run_ids < set(instance.get_run_ids())
        assert all(instance.all_logs(run_id) for run_id in released_run_ids)


def iter_commands(group, words=()):
    for name, subcommand in group.commands.items():
        if hasattr(subcommand, "commands"):
            yield from iter_commands(subcommand, (*words, name))
        else:
            yield (*words, name), sum(parameter.required for parameter in subcommand.params)


def test_every_command_rejects_newer_lake_unmodified(tmp_path):
    root, backup = tmp_path / "station", tmp_path / "backup"
    lake = unpack_lake(root)
    invoke_command(root, "backup", backup)
    lake.layout.format.write_text(json.dumps({"format": LAKE_FORMAT + 1}))
    lake.layout.config.write_text(lake.layout.config.read_text() + "a_later_section: 1\n")
    before = read_directory_contents(root)
    arguments = {
        ("init",): [root],
        ("demo",): [root],
        ("config",): ["index.kind=flat"],
        ("run",): ["--set", "index.kind=flat"],
        ("search",): [root / "visitor.jpg"],
        ("export",): ["csv", tmp_path / "out.csv"],
        ("restore",): [backup],
        ("add",): [root / "cards"],
        ("clock",): ["traps", "--offset", "+1h"],
        ("labels", "set"): [root / "visitor.jpg", "Fish Crow"],
    }
    (root / "synthetic-station").mkdir()
    for words, required_count in iter_commands(typer.main.get_command(app)):
        with pytest.raises(VsfgError, match=f"has format {LAKE_FORMAT + 1}.*Upgrade vsfg"):
            invoke_command(root, *words, *arguments.get(words, ["1"] * required_count))
    assert read_directory_contents(root) == before
