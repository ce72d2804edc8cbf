import json
import os
import shutil
from contextlib import nullcontext
from datetime import timedelta

import pytest

from tests.stages.curation.support import draw_card_photos, get_picture_ids, get_time_at
from vsfg_pipeline.stages.curation.clocks import TimedFile, set_offset
from vsfg_pipeline.stages.labels.path_matching import PathMatch, match_paths
from vsfg_pipeline.utils.errors import VsfgError


def get_match_results(workspace, paths, source=None, batch=None):
    matches = match_paths(workspace.lake, paths, source, batch)
    return [
        f"{match.batch.name}/{match.file}" if isinstance(match, PathMatch) else match.reason
        for match in map(matches.get, paths)
    ]


def test_path_matches_in_any_notation(workspace):
    workspace.draw_photos("cards/north/100RECNX/Mésange 1.JPG")
    workspace.add_batch("cards/north", name="N")
    paths = [
        str(workspace.root / "cards/north/100RECNX/Mésange 1.JPG"),
        "cards/north/100RECNX/Mésange 1.JPG",
        "N/100RECNX/Mésange 1.JPG",
        ".\\100recnx\\me\u0301sange 1.jpg",
        "Mésange 1",
        "D:\\Feld\\north\\100RECNX\\Mésange 1.JPG",
    ]
    for path in paths:
        assert get_match_results(workspace, [path], workspace.write_sheet("labels.csv")) == ["N/100RECNX/Mésange 1.JPG"]


def test_name_shared_by_several_pictures_is_ambiguous(workspace):
    workspace.draw_photos(
        "a/100RECNX/IMG_0001.JPG", "a/101RECNX/IMG_0001.JPG", "b/100RECNX/IMG_0001.JPG", "a/100RECNX/IMG_0002.JPG"
    )
    shutil.copy(workspace.root / "a/100RECNX/IMG_0002.JPG", workspace.root / "b/100RECNX")
    workspace.add_batch("a"), workspace.add_batch("b")
    paths = [
        "IMG_0001.JPG",
        "100RECNX/IMG_0001.JPG",
        "101RECNX/IMG_0001.JPG",
        "IMG_0002.JPG",
        "102RECNX/IMG_0002.JPG",
    ]
    assert get_match_results(workspace, paths) == [
        "ambiguous",
        "ambiguous",
        "a/101RECNX/IMG_0001.JPG",
        "a/100RECNX/IMG_0002.JPG",
        "not found",
    ]
    assert get_match_results(workspace, paths[:2], batch="b") == ["b/100RECNX/IMG_0001.JPG"] * 2
    assert get_match_results(workspace, paths[1:2], workspace.write_sheet("a/labels.csv")) == [
        "a/100RECNX/IMG_0001.JPG"
    ]


def test_path_from_another_card_does_not_match(workspace):
    workspace.draw_photos("2024/cam1/100RECNX/IMG_0001.JPG", "2023/cam1/100RECNX/IMG_0001.JPG")
    workspace.add_batch("2024/cam1")
    local_path = "cam1/100RECNX/IMG_0001.JPG"
    assert get_match_results(workspace, ["E:\\cam9\\100RECNX\\IMG_0001.JPG"]) == ["ambiguous"]
    assert get_match_results(workspace, ["E:\\cam9\\100RECNX\\IMG_0001.JPG"], batch="cam1") == [local_path]
    assert get_match_results(workspace, [f"E:/2023/{local_path}", f"E:/2024/{local_path}"]) == ["ambiguous", local_path]
    assert get_match_results(workspace, [f"2023/{local_path}"]) == ["not found"]


def test_old_sheet_does_not_match_reused_card(workspace):
    (old,) = workspace.draw_photos("card/IMG_0001.JPG")
    workspace.add_batch("card")
    sheet = workspace.write_sheet("labels.csv")
    before = match_paths(workspace.lake, ["IMG_0001.JPG"], sheet)["IMG_0001.JPG"]
    os.utime(sheet, (1e9, 1e9))
    workspace.draw_photos("new.jpg")[0].path.replace(old.path)
    assert get_match_results(workspace, ["IMG_0001.JPG"], sheet) == ["ambiguous"]
    assert get_match_results(workspace, ["IMG_0001.JPG"], workspace.write_sheet("labels.csv")) == ["ambiguous"]
    after = match_paths(workspace.lake, ["IMG_0001.JPG"])["IMG_0001.JPG"]
    assert after.picture_id != before.picture_id


@pytest.fixture
def card_by_picture(workspace):
    """Two cards with the same file names have been in one directory. Maps each picture id to `first` or `second`."""
    cards = {}
    for name, days in (("first", (0, 1)), ("second", (30, 35))):
        draw_card_photos(
            workspace.root / "SDCARD", {f"IMG_{index}.JPG": get_time_at(days=day) for index, day in enumerate(days)}
        )
        workspace.add_batch("SDCARD")
        cards |= dict.fromkeys(get_picture_ids(workspace.lake).values(), name)
    return cards


def list_labelled_cards(workspace, card_by_picture):
    return sorted(
        card_by_picture[record.decision.picture_id] for record in workspace.lake.decisions.list_active("label")
    )


@pytest.mark.parametrize(
    ("time_header", "times", "options", "expected"),
    [
        ("DateTime", [get_time_at()], [], ["first"]),
        ("vsfg_taken_at", [get_time_at(days=30), get_time_at(days=1)], [], ["first", "second"]),
        ("DateTime", [get_time_at(hours=12), get_time_at(days=1, hours=12)], [], ["first", "first"]),
        ("DateTime", [get_time_at(hours=12)], [], []),
        ("DateTime", [""], [], []),
        ("DateTime", ["", get_time_at(days=1)], ["--current-files"], ["first", "second"]),
    ],
)
def test_row_for_reused_path_matches_by_time(workspace, card_by_picture, time_header, times, options, expected):
    rows = (f"IMG_{index}.JPG,SDCARD,{time},Barn Owl" for index, time in enumerate(times))
    sheet = workspace.write_sheet("labels.csv", f"File,RelativePath,{time_header},Species", *rows)
    with nullcontext() if expected else pytest.raises(VsfgError, match="has held several pictures"):
        workspace.run_command("import", sheet, *options)
    assert list_labelled_cards(workspace, card_by_picture) == expected


def test_coco_image_matches_by_corrected_time(workspace, card_by_picture):
    set_offset(
        workspace.lake,
        [TimedFile("IMG_0.JPG", next(iter(card_by_picture)), get_time_at(), get_time_at())],
        timedelta(hours=12),
    )
    coco = {
        "images": [{"id": "1", "file_name": "SDCARD/IMG_0.JPG", "datetime": str(get_time_at(hours=12))}],
        "categories": [{"id": 1, "name": "Barn Owl"}],
        "annotations": [{"id": "1", "image_id": "1", "category_id": 1}],
    }
    workspace.run_command("import", workspace.write_sheet("coco.json", json.dumps(coco)))
    assert list_labelled_cards(workspace, card_by_picture) == ["first"]
