"""Reimporting a file retracts the decisions that it no longer states, and no others."""

import json
import random
import shutil
from datetime import datetime

import pytest

from tests.stages.labels.support import create_label_workspace
from vsfg_pipeline.formats.import_provenance import IMPORTED_FILE_RECORD
from vsfg_pipeline.stages.curation.tables import CAPTURE_OVERRIDE_RECORD
from vsfg_pipeline.stages.ingest.file_records import iter_file_records
from vsfg_pipeline.utils.errors import VsfgError

HEADER = "path,species"
ROWS = ("a.jpg,Rook", "b.jpg,Raven", "c.jpg,Chough")
ALL_LABELS = {"a.jpg": ["Rook"], "b.jpg": ["Raven"], "c.jpg": ["Chough"]}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    workspace = create_label_workspace(tmp_path, monkeypatch)
    workspace.draw_photos("north/a.jpg", "north/b.jpg", "north/c.jpg")
    workspace.add_batch("north")
    return workspace


def get_labels(workspace):
    batches = workspace.lake.batches.list_all()
    files = {
        record.picture_id: record.file for batch in batches for record in iter_file_records(workspace.lake, batch.name)
    }
    labels = {}
    for _, label, *_ in workspace.lake.decisions.list_active("label"):
        labels.setdefault(files[label.picture_id], []).append(label.value.get("species"))
    return labels


def get_capture_overrides(workspace):
    return {
        json.loads(key)[1]: value for key, value in workspace.lake.store.get_records(CAPTURE_OVERRIDE_RECORD).items()
    }


@pytest.mark.parametrize("is_released_record", [False, True])
def test_cleared_cells_and_deleted_rows_are_withdrawn(workspace, is_released_record):
    workspace.import_sheet("labels.csv", HEADER, *ROWS)
    if is_released_record:
        picture_ids = [record.decision.picture_id for record in workspace.lake.decisions.list_active("label")]
        workspace.lake.store.put_records(
            IMPORTED_FILE_RECORD, dict.fromkeys(workspace.lake.store.get_records(IMPORTED_FILE_RECORD), picture_ids)
        )
    workspace.import_sheet("other.csv", HEADER, "a.jpg,Jay")
    dry_report = workspace.import_sheet("labels.csv", HEADER, "a.jpg,", "b.jpg,Raven", options=["--dry-run"])
    assert get_labels(workspace) == ALL_LABELS | {"a.jpg": ["Rook", "Jay"]}
    report = workspace.import_sheet("labels.csv", HEADER, "a.jpg,", "b.jpg,Raven")
    assert dry_report == report | {"dry_run": True}
    assert report["changes"] == {"added": 0, "unchanged": 1, "replaced": 0, "withdrawn": 2}
    assert get_labels(workspace) == {"a.jpg": ["Jay"], "b.jpg": ["Raven"]}


@pytest.mark.parametrize(
    "row", ["c.jpg,Chough,extra cell", "c.jpg,100RECNX", "cc.jpg,Chough", ",Chough", "c.jpg,Raven\nc.jpg,100RECNX"]
)
def test_failed_row_keeps_its_earlier_label(workspace, row):
    workspace.import_sheet("labels.csv", HEADER, *ROWS)
    for _ in range(2):
        assert workspace.import_sheet("labels.csv", HEADER, *ROWS[:2], row)["changes"]["withdrawn"] == 0
    assert get_labels(workspace) == ALL_LABELS
    assert workspace.import_sheet("labels.csv", HEADER, *ROWS[:2])["changes"]["withdrawn"] == 1


def test_row_that_never_matched_does_not_block_withdrawal(workspace):
    workspace.import_sheet("labels.csv", HEADER, *ROWS, "gone.jpg,Rook")
    workspace.import_sheet("labels.csv", HEADER, ROWS[0], "gone.jpg,Rook")
    assert get_labels(workspace) == {"a.jpg": ["Rook"]}


def test_absent_species_column_withdraws_no_label(workspace):
    workspace.import_sheet("labels.csv", "path,Art,station", "a.jpg,Rook,North", options=["--column=species=Art"])
    workspace.import_sheet("labels.csv", "path,Art,station", "a.jpg,Rook,North")
    assert get_labels(workspace) == {"a.jpg": ["Rook"]}


def test_other_batches_and_files_with_same_name_are_unchanged(workspace):
    workspace.draw_photos("south/d.jpg", "south/e.jpg")
    workspace.add_batch("south")
    workspace.import_sheet("labels.csv", HEADER, *ROWS, "d.jpg,Jay", "e.jpg,Jay")
    workspace.import_sheet("labels.csv", HEADER, *ROWS[:2], "d.jpg,Jay", options=["--batch=north"])
    workspace.import_sheet("south/labels.csv", HEADER, "d.jpg,")
    assert sorted(get_labels(workspace)) == ["a.jpg", "b.jpg", "d.jpg", "e.jpg"]
    with pytest.raises(VsfgError, match="Nothing was imported from"):
        workspace.run_command("undo", workspace.root / "south/labels.csv")


def test_label_also_stated_by_file_with_same_name_remains(workspace):
    workspace.import_sheet("north/labels.csv", HEADER, ROWS[0])
    workspace.import_sheet("labels.csv", HEADER, ROWS[0])
    workspace.import_sheet("labels.csv", HEADER, "a.jpg,")
    assert get_labels(workspace) == {"a.jpg": ["Rook"]}
    workspace.import_sheet("north/labels.csv", HEADER, "a.jpg,")
    assert get_labels(workspace) == {}


def test_files_with_same_name_are_separate_sources_for_one_picture(workspace):
    workspace.import_sheet("north/labels.csv", HEADER, ROWS[0])
    workspace.import_sheet("labels.csv", "path,count", "a.jpg,3")
    for name, lines in [("north/labels.csv", (HEADER, ROWS[0])), ("labels.csv", ("path,count", "a.jpg,3"))]:
        assert workspace.import_sheet(name, *lines)["changes"]["added"] == 0
    workspace.build_labels()
    assert workspace.get_frame_labels("taxon, count") == {"a.jpg": [("Rook", 3)]}
    assert workspace.import_sheet("labels.csv", HEADER, "a.jpg,Jay")["changes"]["replaced"] == 1
    workspace.build_labels()
    assert workspace.get_frame_labels("taxon, count") == {"a.jpg": [("Jay", 1)]}
    workspace.run_command("undo", workspace.root / "labels.csv")
    assert get_labels(workspace) == {"a.jpg": ["Rook"]}


def test_files_with_same_name_keep_their_labels_after_any_edit_or_undo(workspace):
    generator, expected = random.Random(0), {}
    names = ("labels.csv", "north/labels.csv", "copy/north/labels.csv")
    (workspace.root / "copy/north").mkdir(parents=True)
    for _ in range(40):
        name = generator.choice(names)
        if expected.get(name) and generator.random() < 0.3:
            workspace.run_command("undo", workspace.root / name)
            del expected[name]
        else:
            expected[name] = generator.choice(["", "Rook", "Raven"])
            workspace.import_sheet(name, HEADER, f"{workspace.root}/north/a.jpg,{expected[name]}")
        assert set(get_labels(workspace).get("a.jpg", ())) == set(expected.values()) - {""}


def test_edited_file_replaces_its_labels_after_a_move(workspace):
    workspace.import_sheet("north/labels.csv", HEADER, ROWS[0])
    (workspace.root / "north/labels.csv").unlink()
    workspace.import_sheet("labels.csv", HEADER, "a.jpg,Jay")
    assert get_labels(workspace) == {"a.jpg": ["Jay"]}


@pytest.mark.parametrize("stale_rows", [(), ROWS[2:]])
def test_sheet_reused_for_the_next_card_keeps_the_earlier_labels(workspace, stale_rows):
    workspace.import_sheet("labels.csv", HEADER, *ROWS)
    shutil.rmtree(workspace.root / "north")
    workspace.draw_photos("north/d.jpg", "north/e.jpg")
    workspace.import_sheet("labels.csv", HEADER, "d.jpg,Jay", "e.jpg,Jay", *stale_rows)
    workspace.import_sheet("labels.csv", HEADER, "d.jpg,Jay", *stale_rows)
    assert get_labels(workspace) == ALL_LABELS | {"d.jpg": ["Jay"]}
    assert "Retracted 4 decision(s)" in workspace.run_command("undo", "labels.csv")


def test_times_stations_and_verdicts_are_withdrawn(workspace):
    header = "File,RelativePath,DateTime,station,species,x,y,w,h"
    time = datetime(2024, 7, 3, 6, 10)
    workspace.import_sheet("stations.csv", "path,station", "a.jpg,Pond")
    workspace.import_sheet(
        "export.csv", header, *(f"{name}.jpg,north,{time},Reed,Rook,0.1,0.1,0.5,0.5" for name in "abc")
    )
    report = workspace.import_sheet("export.csv", header, f"a.jpg,north,{time},,,,,,", "b.jpg,north,,Reed,,,,,")
    assert (report["changes"]["withdrawn"], report["changes"]["times and places withdrawn"]) == (6, 3)
    assert get_capture_overrides(workspace) == {
        "a.jpg": {"station": "Pond", "taken_at": time.isoformat(), "utc_offset": None},
        "b.jpg": {"station": "Reed"},
    }
    assert "Retracted 2 time(s) or station(s)" in workspace.run_command("undo", "export.csv")
    assert get_capture_overrides(workspace) == {"a.jpg": {"station": "Pond"}}


def test_labels_equal_the_sheet_after_any_edits(workspace):
    generator = random.Random(0)
    for _ in range(12):
        names = {file: generator.choice(["", "Rook", "Raven"]) for file in ALL_LABELS}
        names.pop(generator.choice(["b.jpg", "c.jpg", None]), None)
        workspace.import_sheet("labels.csv", HEADER, *map(",".join, names.items()))
        assert get_labels(workspace) == {file: [name] for file, name in names.items() if name}
    workspace.import_sheet("labels.csv", HEADER)
    assert get_labels(workspace) == {}


def test_commands_report_only_real_changes(workspace):
    workspace.build_labels()
    assert "now means" in workspace.run_command("name", "Rok", "--means", "Rook")
    assert "Nothing changed" in workspace.run_command("name", "Rok", "--means", "Rook")
    assert "Rejected 1 box" in workspace.run_command("reject", "a.jpg")
    assert "already rejected" in workspace.run_command("reject", "a.jpg")
    assert "Labelled" in workspace.run_command("set", "b.jpg", "Rook", "--by", "ana")
    assert "not the label: ana" in workspace.run_command("set", "b.jpg", "Raven", "--by", "ben")
    assert "Labelled" in workspace.run_command("set", "b.jpg", "Raven", "--by", "ben", "--overrule")
