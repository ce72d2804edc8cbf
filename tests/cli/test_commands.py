"""The installed `vsfg` command, run in a subprocess."""

import json
import shutil
import socket

import pytest

from testkit.workspace import FAST_SETTINGS, run_cli
from vsfg_pipeline.config import weights
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.workspace import init_workspace, open_workspace

FAST_SETTING_OPTIONS = [word for assignment in FAST_SETTINGS for word in ("--set", assignment)]


@pytest.mark.slow
def test_demo_declares_synthetic_data_and_identifies_query(tmp_path):
    output = run_cli("demo", cwd=tmp_path).stdout
    assert "synthetic" in output.splitlines()[0]
    assert output.split("Candidates:\n")[1].splitlines()[0].endswith(next(iter(SPECIES)))
    assert "Try next" in output
    assert json.loads(run_cli("-w", "vsfg-demo", "run", "--json", cwd=tmp_path).stdout)["computed"] == []
    assert "in use" in run_cli("demo", tmp_path, expected_exit_code=1).stderr


def test_real_photos_from_directory_to_search(tmp_path, shared_data):
    card, queries = tmp_path / "O'Brien's [card] 鸟", []
    for directory in sorted((shared_data / "cub-30/images").iterdir())[14:17]:
        *photos, query = sorted(directory.iterdir())[:5]
        (card / directory.name).mkdir(parents=True)
        queries.append(query)
        for photo in photos:
            shutil.copy(photo, card / directory.name)
    (card / "broken.jpg").write_text("not a photo")
    station = tmp_path / "it's a [station] é"
    run_cli("init", station, "--set", "detector.weights=weights/yolo11n.pt", cwd=shared_data)

    first = run_cli("run", card, "--labels", "folders", "--json", cwd=station)
    assert {"asset": "faiss_index", "partition": None} in json.loads(first.stdout)["computed"]
    assert json.loads(first.stdout)["files"]["animal"] > 0
    assert str(card / "broken.jpg") in first.stderr
    assert run_cli("-w", station, "run").stdout.startswith("Nothing is stale.")

    answers = [json.loads(line) for line in run_cli("-w", station, "search", *queries, "--json").stdout.splitlines()]
    assert [answer["candidates"][0]["species"] for answer in answers] == [
        "Lazuli Bunting",
        "Painted Bunting",
        "Cardinal",
    ]
    status_counts = run_cli(
        "-w", station, "sql", "SELECT status, count(*) AS n FROM media GROUP BY ALL ORDER BY n", "--json"
    )
    assert json.loads(status_counts.stdout) == [{"status": "failed", "n": 1}, {"status": "ok", "n": 12}]
    assert run_cli("-w", station, "verify").stdout == "The lake is intact.\n"

    run_cli("-w", station, "config", "index.kind=flat")
    assert "faiss_index: the setting 'index' changed" in run_cli("-w", station, "status").stdout


def test_sql_json_preserves_numbers(tmp_path):
    init_workspace(tmp_path, assignments=FAST_SETTINGS)
    query = "SELECT sum(3) AS s, 1.5 AS d, 'nan'::DOUBLE AS n, TIMESTAMP '2025-05-01 06:30' AS t"
    rows = json.loads(run_cli("-w", tmp_path, "sql", query, "--json").stdout)
    assert rows == [{"s": 3, "d": 1.5, "n": None, "t": "2025-05-01T06:30:00"}]
    assert run_cli("-w", tmp_path, "sql", "FROM observations", "--json").stdout == "[]\n"


@pytest.mark.slow
def test_failed_asset_is_reported_with_exit_status_1(tmp_path):
    draw_photo(tmp_path / "card/1.jpg", next(iter(SPECIES)), 0)
    (tmp_path / "broken.pt").write_text("not weights")
    run_cli("init", ".", *FAST_SETTING_OPTIONS, "--set", "detector.weights=broken.pt", cwd=tmp_path)
    result = run_cli("run", "card", "--json", cwd=tmp_path, expected_exit_code=1)
    (failure,) = json.loads(result.stdout)["failed"]
    assert (failure["asset"], failure["batches"]) == ("detections", ["card"])
    assert "broken.pt" in failure["message"]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status"], "vsfg init"),
        (["init", "new", "--profile", "bird"], "Did you mean 'birds'?"),
        (["init", "new", "--set", "detector.weight=none"], "Did you mean 'weights'?"),
        (["init", "new", "--set", "detector.weights=absent.pt"], "absent.pt"),
    ],
)
def test_invalid_input_prints_error_and_creates_nothing(tmp_path, arguments, message):
    assert message in run_cli(*arguments, cwd=tmp_path, expected_exit_code=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_init_falls_back_to_hub_detector_when_github_is_unreachable(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VSFG_CACHE", str(tmp_path / "cache"))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(weights, "RELEASE_URL", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        lake = init_workspace(tmp_path / "station")
        assert lake.settings.detector.weights == "facebook/detr-resnet-50"
        assert "does not reach GitHub" in capsys.readouterr().err
        open_workspace(lake.layout.root, ["detector.weights=yolo11n.pt"])
        assert open_workspace(lake.layout.root).settings.detector.weights == "yolo11n.pt"
