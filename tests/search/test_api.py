"""The Python API and `vsfg search`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from testkit.workspace import build_asset, query_rows
from tests.search.support import FIRST, SECOND
from vsfg_pipeline.api import Query, VsfgError, Workspace
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.demo.station import draw_photo


@pytest.fixture
def search_command(lake):
    def invoke(*arguments):
        env = {"VSFG_WORKSPACE": str(lake.layout.root)}
        return CliRunner().invoke(app, ["search", *map(str, arguments)], env=env, catch_exceptions=False)

    return invoke


def find_known_photo(lake):
    """Return the path of the least probable unlabelled photo that is not unknown, so that context applies to it."""
    query = "FROM identifications JOIN crops USING (crop_id) WHERE batch = 'night' AND NOT unknown ORDER BY probability"
    return query_rows(lake, query)[0]["path"]


@pytest.mark.slow
def test_cli_json_matches_api_without_importing_torch(lake):
    photo = find_known_photo(lake)
    options = "-k 2 --station north --since 2024-05-02 --known-sex f --at-station North --at-time 2026-05-01 --json"
    command = [sys.executable, "-X", "importtime", "-c", "from vsfg_pipeline.cli import main; main()"]
    process = subprocess.run(
        [*command, "-w", lake.layout.root, "search", photo, "absent.jpg", *options.split()],
        capture_output=True,
        text=True,
    )
    printed, absent = map(json.loads, process.stdout.splitlines())
    api_options = {
        "filters": {"station": "North", "since": "2024-05-02"},
        "known": {"sex": "female"},
        "station": "North",
    }
    answer = Workspace(lake.layout.root).search(photo, k=2, taken_at="2026-05-01", **api_options)
    assert printed == answer.model_dump(mode="json")
    assert {"path", "similarity", "species"} <= set(printed["results"][1])
    assert (printed["query"], printed["candidates"][0]["species"]) == (str(photo), FIRST)
    assert (process.returncode, absent["error_kind"]) == (1, "unreadable")
    if "openvino" in process.stderr:  # Elsewhere torch is the runtime.
        assert not re.search(r"\| +torch$", process.stderr, re.MULTILINE)


def test_cli_prints_predictions_and_context_adjustments(search_command, lake):
    printed = search_command(find_known_photo(lake), "--at-station", "North", "--at-time", "2026-05-01").stdout
    assert "(predicted)" in printed
    assert f"{SECOND}, new to this station" in printed
    assert "3 confirmed visits to this station at this time of year moved" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Search with photos"),
        (["a.jpg", "--text", "owl"], "Search with photos"),
        (["a.jpg", "--box", "10,20,300,200"], "as fractions of the picture"),
        (["a.jpg", "-k", "5000"], "less than or equal to 1000"),
        (["a.jpg", "--at-time", "2025-01-01"], "needs --at-station"),
        (["--crop", "nothing"], "No searchable crop has the id"),
        (["--text", "owl"], "vsfg config search.description.enabled=true"),
    ],
)
def test_cli_rejects_invalid_arguments(search_command, arguments, message):
    with pytest.raises(VsfgError, match=message):
        search_command(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": {}}, "Did you mean 'filters'"),
        ({"filters": {"specie": "a"}}, "Did you mean 'species'"),
        ({"box": (0.5, 0.5, 0, 0.1)}, "left, top, width and height"),
        ({"box": (0.5, 0.5, float("nan"), 0.1)}, "box"),
        ({"text": "owl"}, "one of photo, crop_id and text"),
        ({}, "a.jpg: "),
    ],
)
def test_api_rejects_invalid_options(lake, options, message):
    with pytest.raises(VsfgError, match=message):
        Workspace(lake.layout.root).search("a.jpg", **options)


def test_open_workspace_loads_new_generations(lake_copy):
    photo = draw_photo(lake_copy.layout.root / "more" / "new.jpg", SECOND, "new").path
    workspace = Workspace(lake_copy.layout.root)
    assert workspace.search_many([Query(photo=photo)])[0].results[0].path != str(photo)
    lake_copy.batches.add(photo.parent)
    build_asset(lake_copy, "search_catalog")
    assert workspace.search(photo.read_bytes()).results[0].path == str(photo)


def test_documented_example_runs(lake, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    draw_photo(tmp_path / "bird.jpg", FIRST, "docs")
    namespace = {}
    exec(example.replace('Workspace("station")', f"Workspace({str(lake.layout.root)!r})"), namespace)
    assert FIRST in [candidate.species for candidate in namespace["answer"].candidates]
