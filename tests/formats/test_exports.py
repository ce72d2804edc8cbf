"""Properties of every export format, and the CSV exports."""

import codecs
import json
from dataclasses import replace
from random import Random

import pyarrow as pa
import pytest

from testkit.workspace import build_asset, run_cli, run_pipeline
from tests.formats.support import (
    AMBER,
    BLUE,
    DEPLOYMENTS,
    ROSY,
    copy_lake,
    fetch_rows,
    import_file,
    list_decisions,
    read_csv,
    read_json,
)
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.models.registry import get_serving_model
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.curation.deployments import store_deployments
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.reader import read_sheet
from vsfg_pipeline.utils.sheets.writer import write_csv

FORMATS = ("csv", "observations", "megadetector", "coco", "camtrap-dp")
CLIFF_SECRETS = ("eagle", "cliff", "52.378", "5.167", "ledge", "ring-77", "r1.jpg", "neighbour")
MEADOW_SECRETS = ("meadow", "50.834", "3.976", "unlabelled")


def export_all_formats(lake, directory, **options):
    """Export every format, and return each one's files as a single lowercase string."""
    for name in FORMATS:
        (directory / name).mkdir()
        export_lake(lake, name, directory / name, predictions=True, **options)
    return {
        name: "".join(file.read_text(encoding="utf-8") for file in (directory / name).iterdir()).lower()
        for name in FORMATS
    }


def test_csv_separates_labels_and_predictions(station, tmp_path):
    file = export_lake(station, "csv", tmp_path / "out.csv").path
    assert file.read_bytes().startswith(codecs.BOM_UTF8)
    exported = {row["path"].removeprefix("card/North/"): row for row in read_csv(file)}

    def get_cells(name, *columns):
        return tuple(exported[name][column] for column in columns)

    columns = ("species", "predicted_species", "count", "vsfg_status")
    assert get_cells("a1.jpg", *columns) == (AMBER, "", "", "confirmed")
    assert get_cells("guess.jpg", *columns) == ("", AMBER, "", "predicted")
    assert get_cells("marten.jpg", *columns) == ("Pine Marten", "", "2", "confirmed")
    assert get_cells("empty.jpg", *columns) == ("blank", "", "", "confirmed")
    assert get_cells("=1+1 é..jpg", "individual", "Notes", "vsfg_longitude") == ("'@ring", "'=HYPERLINK(1)", "-4.54321")


def test_csv_round_trips_labels(station, unlabeled_lake, tmp_path):
    report = import_file(unlabeled_lake, export_lake(station, "csv", tmp_path / "out.csv", private=True).path)
    assert {row.reason for row in report.skipped} <= {"no label"}
    build_asset(unlabeled_lake, "labels")
    query = """
        SELECT file, taxon, count, blank, sex, age, individual, extra
        FROM labels.frames JOIN media USING (picture_id) ORDER BY 1
    """
    assert fetch_rows(unlabeled_lake, query) == fetch_rows(station, query)
    assert all("predicted" not in json.dumps(decision.value) for decision in list_decisions(unlabeled_lake, "label"))


def test_csv_escapes_formulas_and_round_trips_text(tmp_path):
    random = Random(0)
    cells = ["".join(random.choices("=+-@'\",;é鸟a", k=random.randint(1, 5))) for _ in range(500)]
    write_csv(pa.table({"path": ["x"] * 500, "=header": cells}), tmp_path / "out.csv")
    assert not [cell for row in read_csv(tmp_path / "out.csv") for cell in (*row, *row.values()) if cell[0] in "=+-@"]
    assert [row.extra["=header"] for row in read_sheet(tmp_path / "out.csv", {"path": ()}, ["path"]).rows] == cells


def test_exports_have_provenance_and_no_people_or_absolute_paths(station, tmp_path):
    for name, text in export_all_formats(station, tmp_path).items():
        assert get_serving_model(station).id.lower() in text, name
        assert read_json(tmp_path / "coco/coco.json")["info"]["vsfg"]["decisions"] in text, name
        for secret in ("walker", str(station.layout.root.parent).lower(), "/home/ann"):
            assert secret not in text, name


def test_labeled_person_is_withheld_like_detected_person(station, tmp_path):
    lake = copy_lake(station, tmp_path)
    (tmp_path / "more.csv").write_text("path,species\nNorth/empty.jpg,Human")
    import_file(lake, tmp_path / "more.csv")
    build_asset(lake, "labels")
    query = "SELECT file FROM media SEMI JOIN pictures_with_people USING (picture_id) ORDER BY 1"
    files = open_snapshot(lake).connection.execute(query).fetchall()
    assert files == [("North/empty.jpg",), ("North/walker.jpg",)]


def test_provenance_reports_staleness_and_decision_changes(station, tmp_path):
    lake = copy_lake(station, tmp_path)
    run_pipeline(lake)

    def export_provenance():
        result = export_lake(lake, "coco", tmp_path / "out.json")
        exported = read_json(result.path)["info"]["vsfg"]
        assert any("vsfg run" in note for note in result.notes) != exported["up_to_date"]
        return exported["decisions"], exported["up_to_date"]

    first, is_up_to_date = export_provenance()
    assert is_up_to_date
    (tmp_path / "more.csv").write_text(f"path,species\nNorth/guess.jpg,{BLUE}")
    import_file(lake, tmp_path / "more.csv")
    assert export_provenance() == (first, False)
    run_pipeline(lake)
    assert export_provenance()[0] != first


@pytest.mark.parametrize(
    ("setting", "secrets"),
    [
        (f"export.sensitive_species=[{ROSY.replace('whistle', 'whistl')}]", CLIFF_SECRETS + MEADOW_SECRETS),
        ("export.sensitive_stations=[eagle_cliff]", CLIFF_SECRETS),
        ("export.sensitive_degrees=0.1", CLIFF_SECRETS),
    ],
    ids=["misspelled species", "station", "deployment flag"],
)
def test_exports_hide_sensitive_locations(station, tmp_path, setting, secrets):
    lake = copy_lake(station, tmp_path, setting)
    if "degrees" in setting:
        store_deployments(lake, [replace(DEPLOYMENTS[1], sensitive=True)])
        with pytest.raises(VsfgError, match="could miss a sensitive place"):
            export_lake(lake, "csv", tmp_path / "early.csv")
    run_pipeline(lake)
    ids = fetch_rows(
        lake,
        """SELECT crop_id, picture_id, visit_id, observation_id FROM crops JOIN media USING (picture_id)
           JOIN observations USING (visit_id) WHERE media.station = 'Eagle Cliff'""",
    )
    assert len(ids) == 3
    for name, text in export_all_formats(lake, tmp_path).items():
        assert [word for word in (*secrets, *(id_ for row in ids for id_ in row)) if word in text] == [], name
        assert ROSY.lower() in text, name
        assert "north" in text, name
    cliff = max(read_csv(tmp_path / "camtrap-dp/deployments.csv"), key=lambda row: float(row["latitude"]))
    assert (cliff["latitude"], cliff["longitude"], cliff["coordinateUncertainty"]) == ("52.4", "5.2", "7872")


def test_private_export_hides_nothing(station, tmp_path):
    lake = copy_lake(station, tmp_path, f"export.sensitive_species=[{ROSY}]")
    text = export_all_formats(lake, tmp_path, private=True)["csv"]
    assert [word for word in (*CLIFF_SECRETS, *MEADOW_SECRETS, "walker", "/home/ann") if word not in text] == []


def test_disputed_sensitive_label_hides_batch_without_station(unlabeled_lake, tmp_path):
    for index, species in enumerate((ROSY, BLUE)):
        (tmp_path / f"{index}.csv").write_text(f"path,species\nr1.jpg,{species}")
        import_file(unlabeled_lake, tmp_path / f"{index}.csv")
    lake = copy_lake(unlabeled_lake, tmp_path, f"export.sensitive_species=[{ROSY}]")
    run_pipeline(lake)
    assert {row["path"].split("/")[0] for row in read_csv(export_lake(lake, "csv", tmp_path / "out.csv").path)} == {
        "hidden"
    }


def test_overwritten_picture_gets_distinct_path(unlabeled_lake, tmp_path):
    (tmp_path / "one.csv").write_text(f"path,species\nb2.jpg,{BLUE}")
    import_file(unlabeled_lake, tmp_path / "one.csv")
    run_pipeline(unlabeled_lake)
    draw_photo(tmp_path / "card/North/b2.jpg", AMBER, "next month")
    run_pipeline(unlabeled_lake)
    exported = read_csv(export_lake(unlabeled_lake, "csv", tmp_path / "out.csv").path)
    assert [row["path"].split("/")[0] for row in exported if row["species"]] == ["overwritten"]
    assert [row["species"] for row in exported if row["path"] == "card/North/b2.jpg"] == [""]


def test_unknown_sensitive_station_fails_export(station, tmp_path):
    lake = copy_lake(station, tmp_path, "export.sensitive_stations=[Eagle Clif]")
    run_pipeline(lake)
    with pytest.raises(VsfgError, match="Did you mean 'Eagle Cliff'"):
        export_lake(lake, "csv", tmp_path / "out.csv")


def test_export_never_overwrites_user_files(station, tmp_path):
    card = station.batches.list_all()[0].directory
    for path in (card / "North/a1.jpg", card / "new.csv", station.layout.store):
        with pytest.raises(VsfgError, match="another directory"):
            export_lake(station, "csv", path, overwrite=True)
    file = export_lake(station, "csv", tmp_path / "out.csv").path
    export_lake(station, "csv", file)
    file.write_text("an afternoon's corrections")
    with pytest.raises(VsfgError, match="--overwrite"):
        export_lake(station, "csv", file)
    with pytest.raises(VsfgError, match="cannot be written"):
        export_lake(station, "camtrap-dp", file)
    assert file.read_text() == "an afternoon's corrections"
    export_lake(station, "csv", file, overwrite=True)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.slow
def test_export_command_and_usage_errors(station, unlabeled_lake, tmp_path):
    result = json.loads(
        run_cli("-w", station.layout.root, "export", "observations", tmp_path / "o.csv", "--json").stdout
    )
    assert result["counts"] == {"observations": len(read_csv(tmp_path / "o.csv"))}
    with pytest.raises(VsfgError, match="Did you mean 'camtrap-dp'"):
        export_lake(station, "camtrapdp", tmp_path / "out")
    with pytest.raises(VsfgError, match="vsfg run"):
        export_lake(unlabeled_lake, "csv", tmp_path / "out")
