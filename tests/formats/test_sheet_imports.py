import json
import shutil
from datetime import datetime

import pytest

from tests.stages.labels.support import create_label_workspace
from vsfg_pipeline.utils.errors import VsfgError

UNTIDY_SHEET = (
    "\ufeffCrow survey;;;;;",
    "",
    "File;SPECIES;Sex;Station;Weather;predicted_species",
    "card\\a.jpg;Fish Crow;F;007;fog;",
    "B.JPG;fish_crow ;F;007;;",
    ";;;;;",
    "c.jpg;030.Fish_Crow;F;007;;",
    "d.jpg;Fish Crw;F;;;",
    "e.jpg;NA;;;;Mallard",
    "f.jpg;100RECNX;;;;",
    "f.jpg;Fish Crow;fem ale?!;;;",
    "gone.jpg;Fish Crow;F;;;",
    "broken.jpg;Fish Crow;F;;;",
    ";Fish Crow;F;;;",
)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return create_label_workspace(tmp_path, monkeypatch)


def test_report_accounts_for_every_row(workspace):
    workspace.draw_photos(*(f"card/{name}.jpg" for name in "abcdef"))
    (workspace.root / "card/broken.jpg").write_text("not a photo")
    workspace.add_batch("card")

    dry_report = workspace.import_sheet("may.csv", *UNTIDY_SHEET, options=["--dry-run"])
    assert workspace.lake.decisions.list_active("label") == []
    report = workspace.import_sheet("may.csv", *UNTIDY_SHEET)
    assert dry_report == report | {"dry_run": True}
    assert (report["rows"], report["imported"]) == (10, 3)
    assert {row["where"]: row["reason"] for row in report["skipped"]} == {
        "row 8": "near miss",
        "row 9": "no label",
        "row 10": "not a name",
        "row 11": "bad value",
        "row 12": "not found",
        "row 13": "unreadable",
        "row 14": "no path",
    }
    assert "'Fish Crw' looks like a slip for 'Fish Crow'" in workspace.run_command("import", "may.csv")

    row_counts = workspace.lake.store.fetch_all("SELECT count(*) FROM decisions UNION ALL SELECT count(*) FROM records")
    repeat_report = workspace.import_sheet("may.csv", *UNTIDY_SHEET)
    assert {change: count for change, count in repeat_report["changes"].items() if count} == {"unchanged": 3}
    assert (
        workspace.lake.store.fetch_all("SELECT count(*) FROM decisions UNION ALL SELECT count(*) FROM records")
        == row_counts
    )

    workspace.build_labels()
    crow, unlabelled = [("Fish Crow", "female", "csv")], [(None, None, None)]
    assert workspace.get_crop_labels("species, sex, labels.source") == {
        f"{n}.jpg": crow if n in "abc" else unlabelled for n in "abcdef"
    }
    assert json.loads(workspace.get_crop_labels("extra")["a.jpg"][0]) == {"Weather": "fog"}
    assert workspace.query_rows("SELECT station FROM media WHERE file = 'a.jpg'") == [("007",)]


def test_later_sources_correct_earlier_ones_and_attributes_merge(workspace):
    workspace.draw_photos(
        "card/Fish Crow/a.jpg", "card/Fish Crow/b.jpg", "card/Fish Crow/c.jpg", "card/Fish Crow/d.jpg"
    )
    workspace.add_batch("card", folder_labels=True)
    workspace.run_command("set", "c.jpg", "Raven")
    workspace.import_sheet(
        "1.csv", "path,species,sex,ring,count,Sky", "a.jpg,Rook,M,X1,4,blue", "b.jpg,Rook,M,X2,,", "c.jpg,Rook,M,,,"
    )
    workspace.import_sheet(
        "2.csv",
        "Bild,Art,age,Wind",
        "a.jpg,Jackdaw,juv,4",
        "d.jpg,,ad,",
        options=["--column=path=Bild", "--column=species=Art"],
    )
    workspace.build_labels()
    assert workspace.get_crop_labels("species, sex, age, individual, labels.source") == {
        "Fish Crow/a.jpg": [("Jackdaw", "male", "juvenile", None, "csv")],
        "Fish Crow/b.jpg": [("Rook", "male", None, "X2", "csv")],
        "Fish Crow/c.jpg": [("Raven", "male", None, None, "review")],
        "Fish Crow/d.jpg": [("Fish Crow", None, "adult", None, "folder")],
    }
    assert json.loads(workspace.get_crop_labels("extra")["Fish Crow/a.jpg"][0]) == {"Sky": "blue", "Wind": "4"}
    assert workspace.get_frame_labels("taxon, count")["Fish Crow/a.jpg"] == [("Jackdaw", 4)]

    changes = workspace.import_sheet("1.csv", "path,species", "a.jpg,Rook", "b.jpg,Chough")["changes"]
    assert (changes["replaced"], changes["withdrawn"]) == (2, 1)
    workspace.run_command("undo", "2.csv")
    workspace.build_labels()
    assert [workspace.get_crop_labels()[f"Fish Crow/{name}.jpg"] for name in "ab"] == [["Rook"], ["Chough"]]


def test_undo_leaves_other_file_with_same_name(workspace):
    workspace.draw_photos("north/a.jpg", "south/b.jpg")
    for batch, row in ("north", "a.jpg,Rook"), ("south", "b.jpg,Raven"):
        workspace.add_batch(batch)
        workspace.import_sheet(f"{batch}/labels.csv", "path,species", row)
    with pytest.raises(VsfgError, match=r"Several imported files are named 'labels\.csv'.*north.*south"):
        workspace.run_command("undo", "labels.csv")
    workspace.run_command("undo", workspace.root / "north/labels.csv")
    assert [record.decision.value["species"] for record in workspace.lake.decisions.list_active("label")] == ["Raven"]
    workspace.run_command("undo", "labels.csv")
    assert workspace.lake.decisions.list_active("label") == []


def test_labels_survive_move_rename_and_copy(workspace):
    workspace.draw_photos("card/a.jpg")
    workspace.add_batch("card")
    workspace.import_sheet("labels.csv", "path,species,count", "a.jpg,Rook,2")
    shutil.move(workspace.root / "card", workspace.root / "moved")
    (workspace.root / "moved/a.jpg").rename(workspace.root / "moved/renamed.jpg")
    shutil.copytree(workspace.root / "moved", workspace.root / "copy")
    workspace.lake.batches.remove("card")
    workspace.add_batch("moved"), workspace.add_batch("copy")
    workspace.build_labels()
    assert (workspace.get_crop_labels(), workspace.get_frame_labels("taxon, count")) == (
        {"renamed.jpg": ["Rook"]},
        {"renamed.jpg": [("Rook", 2)]},
    )


def test_timelapse_path_columns_are_joined_and_time_outranks_exif(workspace):
    workspace.draw_photos("card/cam1/IMG_0001.JPG", "card/cam2/IMG_0001.JPG", taken_at=datetime(2000, 1, 1))
    workspace.add_batch("card")
    header = "RootFolder,File,RelativePath,DateTime,DeleteFlag,Species,Count"
    report = workspace.import_sheet(
        "TimelapseData.csv",
        header,
        "card,IMG_0001.JPG,cam1,2024-07-03 06:10:00,false,Rook,2",
        "card,IMG_0001.JPG,cam2,2024-04-03 07:00:00,false,,0",
    )
    assert (report["format"], report["imported"]) == ("timelapse", 2)
    workspace.build_labels()
    assert workspace.get_frame_labels("taxon, count, season, source") == {
        "cam1/IMG_0001.JPG": [("Rook", 2, "summer", "timelapse")]
    }
    assert workspace.query_rows("SELECT taken_at FROM media ORDER BY file") == [
        (datetime(2024, 7, 3, 6, 10),),
        (datetime(2024, 4, 3, 7),),
    ]
    with pytest.raises(VsfgError, match="--date-order"):
        workspace.import_sheet("resaved.csv", header, "card,IMG_0001.JPG,cam1,03/07/2024 06:10,false,Rook,2")


def test_sheet_boxes_become_crops_without_detections(workspace):
    workspace.draw_photos("card/a.jpg", birds=2)
    workspace.add_batch("card")
    workspace.import_detections("card/a.jpg")
    workspace.import_sheet(
        "boxes.csv",
        "path,species,x,y,w,h",
        "a.jpg,human,0,0,1,0.2",
        "a.jpg,Rook,0,0.2,0.45,0.7",
        "a.jpg,Jackdaw,0.5,0.2,0.45,0.7",
    )
    workspace.build_labels()
    assert workspace.get_crop_labels("species, x") == {"a.jpg": [("Rook", 0), ("Jackdaw", 0.5)]}


def test_import_without_accepted_rows_raises_first_error(workspace):
    with pytest.raises(VsfgError, match=r"No batch holds a\.jpg"):
        workspace.import_sheet("labels.csv", "path,species", "a.jpg,Rook")
    with pytest.raises(VsfgError, match=r"--column species=HEADER\. Its other columns are: Art"):
        workspace.import_sheet("labels.csv", "path,Art", "a.jpg,Rook")


def test_cell_with_several_names_gives_one_label_each(workspace):
    workspace.draw_photos("card/a.jpg", "card/b.jpg")
    workspace.add_batch("card")
    rows = ('a.jpg,"Mallard (female), Coot",3', 'b.jpg,"Owl, Great Grey",1')
    report = workspace.import_sheet("labels.csv", "path,species,count", *rows)
    assert report["imported"] == 2 and "one label for each name" in " ".join(report["notes"])
    workspace.build_labels()
    assert workspace.get_frame_labels("species, sex, counted") == {
        "a.jpg": [("Coot", None, False), ("Mallard", "female", False)],
        "b.jpg": [("Great Grey Owl", None, True)],
    }
