"""`vsfg evaluate` and `vsfg models`."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from testkit.workspace import query_rows
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.models import registry
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.stages.training.report import write_report
from vsfg_pipeline.utils.errors import VsfgError


def invoke_cli(lake, *arguments):
    environment = {"VSFG_WORKSPACE": str(lake.layout.root)}
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False).stdout


def test_models_lists_rolls_back_and_promotes(lake):
    pretrained, trained = json.loads(invoke_cli(lake, "models", "--json"))
    assert trained["serving"] and not pretrained["serving"] and "MAP@R changes by +" in trained["verdict"]
    assert pretrained["id"] in invoke_cli(lake, "models", "rollback")
    assert "serving" in next(line for line in invoke_cli(lake, "models").splitlines() if pretrained["id"] in line)
    with pytest.raises(VsfgError, match=f"Did you mean '{trained['id']}'"):
        invoke_cli(lake, "models", "promote", trained["id"][:-1])
    invoke_cli(lake, "models", "promote", trained["id"])
    assert registry.get_serving_model(lake).id == trained["id"]


def test_evaluate_scores_the_validation_split(lake):
    card, summary = registry.get_serving_model(lake), json.loads(invoke_cli(lake, "evaluate", "--json"))
    assert summary["queries"] == len(query_rows(lake, "FROM splits WHERE split = 'validation'"))
    assert {name: summary[name] for name in card.scores} == card.scores
    assert {"all", "middling species", "day"} <= {cell["stratum"] for cell in summary["strata"]}
    assert all(cell["low"] <= cell["value"] <= cell["high"] for cell in summary["strata"])
    page = Path(summary["report"]).read_text(encoding="utf-8")
    assert all(title in page for title in ("Training curves", "Calibration", "Map of the embedding"))
    assert "MAP@R" in invoke_cli(lake, "evaluate", "--model", registry.get_pretrained_card(lake).id)


def test_evaluate_directory_matches_search_and_adds_no_batch(lake, tmp_path):
    directory = tmp_path / "field photos"
    photos = [
        draw_photo(directory / f"{index:03}.{name.lower().replace(' ', '_')}" / f"{seed}.jpg", name, ("field", seed))
        for index, name in enumerate(SPECIES)
        for seed in range(3)
    ]
    answers = map(Workspace(lake.layout.root).search, [photo.path for photo in photos])
    correct_count = sum(
        answer.candidates[0].species == photo.birds[0].species for answer, photo in zip(answers, photos, strict=True)
    )
    photos[0].path.with_name("broken.jpg").write_bytes(b"no photo")
    draw_photo(directory / "Great Auk" / "1.jpg", [], "auk")
    draw_photo(directory / "loose.jpg", [], "loose")
    summary = json.loads(invoke_cli(lake, "evaluate", directory, "--json"))
    assert (summary["queries"], summary["without_crop"]) == (20, 1)
    assert summary["first_candidate"] == pytest.approx(correct_count / 20) and summary["unknown_auroc"] > 0.8
    assert all(word in " ".join(summary["notes"]) for word in ("broken.jpg", "Great Auk", "loose.jpg"))
    assert len(lake.batches.list_all()) == 1


def test_evaluate_directory_excludes_self_matches(lake, tmp_path):
    rows = query_rows(
        lake, "FROM crops JOIN splits USING (crop_id) JOIN labels USING (crop_id) WHERE split = 'validation'"
    )
    for number, row in enumerate(rows):
        (tmp_path / "again" / row["species"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(row["path"], tmp_path / "again" / row["species"] / f"{number}.jpg")
    summary = json.loads(invoke_cli(lake, "evaluate", tmp_path / "again", "--json"))
    assert summary["map_at_r"] == pytest.approx(registry.get_serving_model(lake).scores["map_at_r"], abs=0.002)


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        ("Blue Tindel/1.jpg", "Did you mean 'Blue Tindle'"),
        ("1.jpg", "Sort the photos into directories"),
        (None, "not a directory"),
    ],
)
def test_evaluate_rejects_invalid_directory(trained_lake, tmp_path, photo, message):
    if photo:
        draw_photo(tmp_path / "queries" / photo, "Blue Tindle", 0)
    with pytest.raises(VsfgError, match=message):
        invoke_cli(trained_lake, "evaluate", tmp_path / "queries")


def test_report_escapes_names_and_omits_people(lake):
    examples = open_snapshot(lake).query(
        """SELECT * REPLACE ('<b>' || species AS species, '<i>' AS station, species = 'Blue Tindle' AS has_person,
           row_number() OVER (ORDER BY crop_id) % 2 = 0 AS infrared) FROM training_set.examples"""
    )
    evaluator = Evaluator.from_examples(lake, examples, registry.get_pretrained_card(lake))
    page = write_report(evaluator, {"validation": evaluator.evaluate_validation()}, "test").read_text(encoding="utf-8")
    assert "station &lt;i&gt;" in page and "<th>infrared" in page and "<b>Blue" not in page
    assert '<img alt="&lt;b&gt;' in page and '<img alt="&lt;b&gt;Blue Tindle' not in page
