"""Exports never present an estimate or an `unknown` prediction as an observer's label."""

import pytest

from testkit.workspace import build_asset, create_test_lake
from tests.formats.support import fetch_rows, import_file, read_csv, read_json
from tests.stages.curation.support import (
    AMBER,
    BLUE,
    add_decisions,
    add_flock_batch,
    build_observations_from,
    get_time_at,
)
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments

BIRD_COUNTS = {"estimated.jpg": 2, "typed.jpg": 2, "boxless.jpg": 0, "tapir.jpg": 1, "unreviewed.jpg": 0}
FILE_NAMES = {
    "csv": "crops.csv",
    "observations": "visits.csv",
    "megadetector": "md.json",
    "coco": "coco.json",
    "camtrap-dp": "package",
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("estimates")
    lake = create_test_lake(root / "workspace")
    frames = {name: (get_time_at(hours=hour), count) for hour, (name, count) in enumerate(BIRD_COUNTS.items())}
    photos = add_flock_batch(lake, root / "card", frames)
    store_deployments(lake, [Deployment("pond", "pond", latitude=51.0, longitude=4.0, time_zone="+01:00")])
    boxes = [(photos[name].path, bird.box) for name in ("estimated.jpg", "typed.jpg") for bird in photos[name].birds]
    add_decisions(
        lake, "label", [(*target, {"species": AMBER}) for target in (*boxes, (photos["boxless.jpg"].path, None))]
    )
    add_decisions(lake, "label", [(photos["typed.jpg"].path, None, {"count": 1, "season": "breeding"})], "review")
    build_observations_from(lake, {"tapir.jpg": [{BLUE: 0.6}]}, unknown={"tapir.jpg"})
    return {"card": root / "card"} | {
        name: export_lake(lake, name, root / FILE_NAMES[name], predictions=name != "camtrap-dp").path
        for name in FILE_NAMES
    }


def test_estimated_count_is_marked_in_every_export(exports):
    visits = read_csv(exports["observations"])
    assert [(row["count"], row["count_estimated"]) for row in visits[:3]] == [
        ("2", "true"),
        ("1", "false"),
        ("1", "true"),
    ]
    crops = [row for row in read_csv(exports["csv"]) if row["count"] or row["vsfg_estimated_count"]]
    assert [(row["path"], row["count"], row["vsfg_estimated_count"]) for row in crops] == [
        ("card/boxless.jpg", "", "1"),
        ("card/estimated.jpg", "", "2"),
        ("card/typed.jpg", "1", ""),
    ]
    annotations = read_json(exports["coco"])["annotations"]
    assert [sorted(row[key] for row in annotations if key in row) for key in ("count", "estimated_count")] == [
        [1],
        [1, 2],
    ]
    events = read_csv(exports["camtrap-dp"] / "observations.csv")
    assert [(row["count"], "estimatedCount:2" in row["observationTags"]) for row in events[:2]] == [
        ("", True),
        ("1", False),
    ]


def test_unknown_crop_has_no_species_in_any_export(exports):
    for name in FILE_NAMES:
        file = exports[name] / "observations.csv" if name == "camtrap-dp" else exports[name]
        assert BLUE not in file.read_text(encoding="utf-8"), name
    (tapir,) = (row for row in read_csv(exports["csv"]) if row["path"] == "card/tapir.jpg")
    assert (tapir["vsfg_status"], tapir["predicted_probability"], tapir["predicted_unknown"]) == (
        "unidentified",
        "",
        "true",
    )


def test_unreviewed_visits_are_unclassified(exports):
    media, events = (read_csv(exports["camtrap-dp"] / f"{table}.csv") for table in ("media", "observations"))
    assert [row["timestamp"] for row in media] == [row["eventStart"] for row in events]
    assert [row["observationType"] for row in events] == ["animal"] * 3 + ["unclassified"] * 2


@pytest.mark.parametrize("name", ["csv", "coco", "camtrap-dp"])
def test_importing_an_export_confirms_no_estimate(exports, tmp_path, name):
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(exports["card"])
    import_file(lake, exports[name])
    build_asset(lake, "labels")
    query = """
        SELECT file, CASE WHEN counted THEN count END, season, season_inferred
        FROM labels.frames JOIN media USING (picture_id) ORDER BY file
    """
    assert fetch_rows(lake, query) == [
        ("boxless.jpg", None, "summer", True),
        ("estimated.jpg", None, "summer", True),
        ("typed.jpg", 1, "breeding", False),
    ]


def test_count_corrected_on_one_frame_is_not_exported_for_the_others(tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    frames = {f"{index}.jpg": (get_time_at(seconds=index), 1) for index in range(3)}
    paths = [photo.path for photo in add_flock_batch(lake, tmp_path / "card", frames).values()]
    values = [{"species": AMBER, "count": count} for count in (44, 44, 3)]
    add_decisions(lake, "label", [(path, None, value) for path, value in zip(paths, values, strict=True)], "csv")
    add_decisions(lake, "label", [(paths[0], None, {"count": 4})], "review")
    build_observations_from(lake)
    rows = read_csv(export_lake(lake, "csv", tmp_path / "crops.csv", refresh_predictions=False).path)
    assert [
        (row["path"], row["count"], row["vsfg_estimated_count"])
        for row in rows
        if row["count"] or row["vsfg_estimated_count"]
    ] == [("card/0.jpg", "4", ""), ("card/1.jpg", "", "1"), ("card/2.jpg", "3", "")]


def test_corrected_count_replaces_the_row_of_an_imported_package(exports, tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(exports["card"])
    import_file(lake, exports["camtrap-dp"])
    add_decisions(lake, "label", [(exports["card"] / "typed.jpg", None, {"count": 4})], "review")
    build_observations_from(lake)
    package = export_lake(lake, "camtrap-dp", tmp_path / "package", refresh_predictions=False).path
    assert [row["count"] for row in read_csv(package / "observations.csv") if row["count"]] == ["4"]
