import csv
import re
import shutil
from collections import Counter
from dataclasses import replace
from datetime import datetime
from decimal import Decimal, InvalidOperation

import pytest

from testkit.workspace import build_asset, create_test_lake, run_pipeline
from tests.formats.support import (
    AMBER,
    BLUE,
    copy_lake,
    dump_store,
    fetch_rows,
    import_file,
    list_decisions,
    read_csv,
    read_json,
    validate_package,
    write_json,
)
from vsfg_pipeline.formats.camtrap.rows import ROW_MODELS
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.formats.importer import retract_import
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.stages.curation.deployments import Deployment, load_deployments, store_deployments
from vsfg_pipeline.utils.errors import VsfgError

HERON_EVENT = "7245a2aa"


@pytest.fixture(scope="module")
def example(shared_data):
    return shared_data / "camtrap-dp/example"


@pytest.fixture(scope="module")
def imported(tmp_path_factory, example):
    lake = create_test_lake(tmp_path_factory.mktemp("example"))
    lake.batches.add(example / "media")
    report = import_file(lake, example)
    assert (report.imported, report.skipped) == (4 + 423 + 549, [])
    run_pipeline(lake)
    return lake


def edit_package(example, directory, table, edit):
    """Copy the example package into `directory`, applying `edit` to the text of the file named `table`."""
    (directory / "edited").mkdir()
    for file in example.glob("*.*"):
        text = file.read_text(encoding="utf-8")
        (directory / "edited" / file.name).write_text(edit(text) if file.stem == table else text, encoding="utf-8")
    return directory / "edited"


def read_values(file):
    def parse_value(text):
        try:
            return Decimal(text)
        except InvalidOperation:
            return text

    table = read_csv(file)
    return {next(iter(row.values())): {name: parse_value(text) for name, text in row.items()} for row in table}


def test_columns_match_schemas(schemas):
    for name, model in ROW_MODELS.items():
        assert list(model.model_fields) == [
            item["name"] for item in read_json(schemas / f"{name}-table-schema.json")["fields"]
        ]


def test_example_round_trips(imported, example, schemas, tmp_path):
    package = export_lake(imported, "camtrap-dp", tmp_path / "out", predictions=True, private=True).path
    validate_package(package, schemas)
    for table in ROW_MODELS:
        assert read_values(package / f"{table}.csv") == read_values(example / f"{table}.csv")
    exported, original = read_json(package / "datapackage.json"), read_json(example / "datapackage.json")
    for key in ("contributors", "licenses", "spatial", "temporal", "resources", "bibliographicCitation", "id"):
        assert exported[key] == original[key]
    assert exported["project"] == original["project"] | {"observationLevel": ["event", "media"]}
    assert exported["taxonomic"] == original["taxonomic"]


def test_default_export_omits_predictions_and_people(imported, schemas, tmp_path):
    package = export_lake(imported, "camtrap-dp", tmp_path / "out").path
    validate_package(package, schemas)
    observations = read_csv(package / "observations.csv")
    classified = [row for row in observations if row["observationType"] != "unclassified"]
    assert {row["classificationMethod"] for row in classified} == {"human"}
    heron = [row for row in observations if (row["eventID"], row["observationLevel"]) == (HERON_EVENT, "event")]
    assert [(row["observationType"], row["scientificName"]) for row in heron] == [("unclassified", "")]
    assert Counter(row["observationLevel"] for row in observations)["event"] == 36  # Two are predictions.
    assert "human" not in {row["observationType"] for row in observations}
    assert len(read_csv(package / "media.csv")) < 423


def test_example_import_populates_tables(imported):
    assert list_decisions(imported, "label") == []
    assert fetch_rows(imported, "SELECT count(*), min(x), min(source) FROM crops") == [(10, 0.3595, "camtrap-dp")]
    assert fetch_rows(imported, "SELECT DISTINCT station, utc_offset, min(taken_at) OVER () FROM media") == [
        ("B_DM_val 4_'t WAD", 60, datetime(2021, 4, 11, 20, 43, 9))
    ]
    hen_and_chicks = "SELECT species, count, confirmed FROM observations WHERE start = '2020-06-06 06:11:07'"
    assert fetch_rows(imported, hen_and_chicks) == [("Anas platyrhynchos", 10, True)]
    assert fetch_rows(imported, "SELECT confirmed FROM observations WHERE species = 'Ardea'") == [(False,)]


def test_dry_run_and_zip_reimport_change_nothing(example, tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(example / "media")
    before = dump_store(lake)
    assert import_file(lake, example / "datapackage.json", dry_run=True).changes["deployments"] == 4
    assert dump_store(lake) == before
    import_file(lake, example / "observations.csv")
    store_deployments(lake, [replace(item, sensitive=True) for item in load_deployments(lake)])
    before = dump_store(lake)
    shutil.make_archive(tmp_path / "package", "zip", example.parent, example.name)
    assert import_file(lake, tmp_path / "package.zip").imported == 976
    assert dump_store(lake) == before


def test_import_keeps_unstated_deployment_values(example, tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    import_file(lake, example)
    outages = ((datetime(2020, 6, 3), datetime(2020, 6, 4)),)
    first = replace(load_deployments(lake)[0], time_zone="Europe/Brussels", outages=outages, sensitive=True)
    store_deployments(lake, [first])

    def hide_columns(text):
        return text.replace("locationName", "otherName", 1).replace("cameraID", "otherID", 1)

    assert import_file(lake, edit_package(example, tmp_path, "deployments", hide_columns)).changes["deployments"] == 0
    assert load_deployments(lake)[0] == first


def test_undo_reverts_package_import(example, tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(example / "media")
    import_file(lake, example / "observations.csv")
    assert retract_import(lake, example).keys() == {"decision(s)", "time(s) or station(s)", "other record(s)"}
    assert list_decisions(lake, "box") == []
    kinds = [kind for (kind,) in lake.store.fetch_all("SELECT DISTINCT kind FROM records")]
    assert [kind for kind in kinds if lake.store.get_records(kind)] == ["batch"]


def test_correction_replaces_imported_event(imported, schemas, tmp_path):
    lake = copy_lake(imported, tmp_path)
    (tmp_path / "mine.csv").write_text(
        "path,species,scientific_name\n20210531082538-RCNX0031.JPG,Grey Heron,Ardea cinerea"
    )
    import_file(lake, tmp_path / "mine.csv")
    run_pipeline(lake)
    package = export_lake(lake, "camtrap-dp", tmp_path / "out", predictions=True).path
    validate_package(package, schemas)
    evening_rows = [row for row in read_csv(package / "observations.csv") if row["eventStart"].startswith("2021-04-11")]
    assert [(row["scientificName"], row["classificationMethod"]) for row in evening_rows] == [
        ("Ardea cinerea", "human")
    ]


@pytest.mark.parametrize("level", ["media", "event"])
def test_human_observations_become_labels(example, tmp_path, level):
    def edit(text):
        header, *lines = text.replace(",machine,", ",human,").replace("Ardea,", "Ardea cinerea,").splitlines()
        return "\n".join([header, *(line for line in lines if f",{level}," in line)])

    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(example / "media")
    assert not import_file(lake, edit_package(example, tmp_path, "observations", edit)).skipped
    labels = list_decisions(lake, "label")
    assert [item.value["scientific_name"] for item in labels] == ["Ardea cinerea"] * 10
    assert {(item.box is not None, "burst" in item.value) for item in labels} == {(level == "media", level == "event")}
    if level == "media":
        run_pipeline(lake)
        exported_rows = read_csv(export_lake(lake, "camtrap-dp", tmp_path / "out").path / "observations.csv")
        events = [row for row in exported_rows if row["observationLevel"] == "event"]
        assert [row["count"] for row in events if row["eventID"] == HERON_EVENT] == ["1"]
        assert len({row["eventID"] for row in events}) >= 24


def test_invalid_rows_are_skipped_and_unknown_columns_kept(example, tmp_path):
    def edit(text):
        header, first, second, third, *_ = text.splitlines()
        lines = [first.replace("37Z", "37"), second.replace("female", "F"), third + ",wet", third]
        return "\n".join([header + ",weather", *lines])

    lake = create_test_lake(tmp_path / "workspace")
    report = import_file(lake, edit_package(example, tmp_path, "observations", edit))
    no_zone, sex, duplicate = report.skipped
    assert (no_zone.where, "zone" in no_zone.detail) == ("observations.csv, row 2", True)
    assert "'F' for 'sex'" in sex.detail
    assert "An earlier row" in duplicate.detail
    run_pipeline(lake)
    exported_rows = read_csv(export_lake(lake, "camtrap-dp", tmp_path / "out").path / "observations.csv")
    assert exported_rows[0]["observationTags"] == "weather:wet"


def test_spreadsheet_formatting_is_normalized(example, tmp_path):
    def edit(text):
        table = [";".join(row) for row in csv.reader(text.splitlines())]
        return "\ufeff" + re.sub(r"(\d)\.(\d)", r"\1,\2", "\n".join(table)).replace("trailGame", "TrailGame")

    lake = create_test_lake(tmp_path / "workspace")
    import_file(lake, example)
    before = dump_store(lake)
    assert import_file(lake, edit_package(example, tmp_path, "deployments", edit)).skipped == []
    assert dump_store(lake) == before


@pytest.mark.parametrize("table_path", ["https://example.invalid/media.csv", "../media.csv"])
def test_table_outside_package_is_rejected(example, tmp_path, table_path):
    package = edit_package(
        example, tmp_path, "datapackage", lambda text: text.replace('"media.csv"', f'"{table_path}"')
    )
    with pytest.raises(VsfgError, match="fetches nothing"):
        import_file(create_test_lake(tmp_path / "workspace"), package)


def test_conflicting_deployment_id_is_rejected(imported, example, tmp_path):
    lake = copy_lake(imported, tmp_path)
    package = edit_package(example, tmp_path, "deployments", lambda text: text.replace("processiepark", "elsewhere"))
    write_json(package / "datapackage.json", read_json(package / "datapackage.json") | {"id": "another"})
    before = dump_store(lake)
    with pytest.raises(VsfgError, match="different deployment '00a2c20d'"):
        import_file(lake, package)
    assert dump_store(lake) == before


def test_sensitive_species_hides_imported_deployment(imported, schemas, tmp_path):
    lake = copy_lake(imported, tmp_path, "export.sensitive_species=[Mustela]")
    run_pipeline(lake)
    package = export_lake(lake, "camtrap-dp", tmp_path / "out").path
    validate_package(package, schemas)
    text = "".join(file.read_text(encoding="utf-8") for file in package.iterdir())
    for secret in ("dikke boom", "51.184", "5.659", "577b543a", "ff1535c0", "left bank", "e622b65c", "976129e2"):
        assert secret not in text
    assert text.count("Mustela putorius") > 3
    assert "processiepark" in text


def test_station_export_is_valid(station, schemas, tmp_path):
    result = export_lake(station, "camtrap-dp", tmp_path / "out")
    validate_package(result.path, schemas)
    north = next(row for row in read_csv(result.path / "deployments.csv") if row["deploymentID"] == "north-1")
    assert (north["deploymentStart"], north["deploymentEnd"], north["longitude"]) == (
        "2024-03-01T00:00:00+01:00",
        "2024-06-01T00:00:00+02:00",
        "-4.54321",
    )
    observations = [row for row in read_csv(result.path / "observations.csv") if row["deploymentID"] == "north-1"]
    assert {row["observationLevel"] for row in observations} == {"event"}
    columns = ("observationType", "classificationMethod", "count", "lifeStage")
    assert [tuple(row[column] for column in columns) for row in observations] == [
        ("animal", "human", "", ""),
        ("animal", "human", "", ""),
        ("animal", "human", "", "adult"),
        ("unclassified", "", "", ""),
        ("blank", "human", "", ""),
        ("animal", "human", "2", ""),
    ]
    assert ["estimatedCount:1" in row["observationTags"] for row in observations] == [True] * 3 + [False] * 3
    first = observations[0]
    assert (first["eventStart"], first["eventEnd"]) == ("2024-05-01T06:00:00+02:00", "2024-05-01T06:00:02+02:00")
    assert (first["sex"], first["scientificName"]) == ("female", "")
    assert {f"taxon:{AMBER}", "age:chick", "pose:perched"} <= set(first["observationTags"].split(" | "))
    assert any("vsfg labels checklist" in note for note in result.notes)


def test_observation_ids_are_stable_and_predictions_are_marked(station, schemas, tmp_path):
    def export_observations(lake, name, **options):
        package = export_lake(lake, "camtrap-dp", tmp_path / name, **options).path
        validate_package(package, schemas)
        return {row["observationID"]: row for row in read_csv(package / "observations.csv")}

    confirmed, with_predictions = (
        export_observations(station, "confirmed"),
        export_observations(station, "all", predictions=True),
    )
    (predicted_id,) = (id_ for id_, row in with_predictions.items() if row["eventStart"] == "2024-05-01T09:00:00+02:00")
    assert predicted_id not in confirmed
    assert with_predictions[predicted_id]["classificationMethod"] == "machine"
    assert 0 < float(with_predictions[predicted_id]["classificationProbability"]) <= 1

    lake = copy_lake(station, tmp_path)
    (tmp_path / "more.csv").write_text(f"path,species,scientific_name\nNorth/guess.jpg,{AMBER},Pipwickia fulva")
    import_file(lake, tmp_path / "more.csv")
    run_pipeline(lake)
    later = export_observations(lake, "later")
    assert later.keys() ^ confirmed.keys() == {
        predicted_id,
        f"{with_predictions[predicted_id]['eventID']}-unclassified",
    }
    assert later[predicted_id]["scientificName"] == "Pipwickia fulva"


def test_export_imports_only_into_other_workspaces(station, unlabeled_lake, tmp_path):
    package = export_lake(station, "camtrap-dp", tmp_path / "package.zip").path
    assert import_file(station, package).imported == 0
    assert not import_file(unlabeled_lake, package).skipped
    build_asset(unlabeled_lake, "labels")
    for query in (
        "SELECT file, taxon, count, blank, sex, age FROM labels.frames JOIN media USING (picture_id) ORDER BY 1",
        "SELECT station, latitude, longitude FROM deployments ORDER BY 1",
        "SELECT len(outages) FROM deployments WHERE station = 'North'",
    ):
        assert fetch_rows(unlabeled_lake, query) == fetch_rows(station, query)


def test_errors_name_each_missing_requirement(unlabeled_lake, schemas, tmp_path):
    def run_and_export(*assignments):
        lake = open_workspace(unlabeled_lake.layout.root, assignments)
        run_pipeline(lake)
        return export_lake(lake, "camtrap-dp", tmp_path / "out").path

    with pytest.raises(VsfgError, match="--station NAME"):
        run_and_export()
    unlabeled_lake.batches.add(tmp_path / "card", station="NA")
    with pytest.raises(VsfgError, match=r"coordinates.*vsfg deployments import"):
        run_and_export()
    store_deployments(unlabeled_lake, [Deployment("NA", "NA", latitude=0.0, longitude=-0.00001)])
    with pytest.raises(VsfgError, match=r"time zone.*visits\.time_zone"):
        run_and_export()
    assert not (tmp_path / "out").exists()
    validate_package(run_and_export("visits.time_zone=America/St_Johns"), schemas)

    (tmp_path / "one.csv").write_text(f"path,species\nNorth/b2.jpg,{BLUE}")
    import_file(unlabeled_lake, tmp_path / "one.csv")
    package = run_and_export(
        "export.names_are_scientific=true", "export.contributors=[Marsh Station]", "export.title=Marsh"
    )
    validate_package(package, schemas)
    (observation,) = (row for row in read_csv(package / "observations.csv") if row["observationType"] != "unclassified")
    assert (observation["scientificName"], observation["eventEnd"]) == (BLUE, "2024-05-01T08:00:00-02:30")
    assert read_json(package / "datapackage.json")["contributors"] == [{"title": "Marsh Station"}]
