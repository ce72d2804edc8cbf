import os
import shutil
from pathlib import Path

import pytest

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.maintenance.support import EXPENSIVE_ASSETS, dump_views, fetch_sqlite_rows, invoke_command
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.import_provenance import IMPORTED_FILE_RECORD
from vsfg_pipeline.lake.batches import BATCH_RECORD
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.stages.ingest.file_records import sync_files
from vsfg_pipeline.utils.errors import VsfgError

SECOND_NS = 1_000_000_000


def store_windows_paths(lake, cards):
    """Rewrite the batch records as Windows would store them, with `cards` at E:/Cards."""
    for name, record in lake.store.get_records(BATCH_RECORD).items():
        lake.store.put_records(
            BATCH_RECORD, {name: record | {"folder": record["folder"].replace(cards.as_posix(), "E:/Cards")}}
        )


def copy_with_times(cards, new, retime):
    shutil.copytree(cards, new)
    for index, path in enumerate(sorted(new.rglob("*.*"))):
        os.utime(path, ns=(retime(index, path.stat().st_mtime_ns),) * 2)
    return new


def dump_records_and_files(lake):
    return [fetch_sqlite_rows(lake.layout.store, f"SELECT * FROM {table}") for table in ("records", "files")]


@pytest.mark.slow
def test_relocation_from_windows_drive_reads_no_files(lake, finished, cards, tmp_path):
    store_windows_paths(lake, cards)
    assert lake.batches.get("traps").directory == Path("E:/Cards/traps")

    def convert_to_fat_time(index, ns):  # Another time zone, daylight saving for some files, and two-second resolution.
        return (ns // (2 * SECOND_NS) * 2 + 3600 * (5 + index % 2)) * SECOND_NS

    new = copy_with_times(cards, tmp_path / "mnt" / "kärten [2]", convert_to_fat_time)
    assert "2 batch(es) are now" in invoke_command(lake.layout.root, "relocate", "e:\\cards\\", new)

    assert [read_manifest(lake.layout, "raw_media", name).counts["read"] for name in ("traps", "portraits")] == [0, 0]
    assert dump_views(lake) == dump_views(finished, [(cards, new), (finished.layout.root, lake.layout.root)])
    results = Workspace(lake.layout.root).search(lake.layout.root / "visitor.jpg", k=30).results
    assert {Path(result.path).is_relative_to(tmp_path) for result in results} == {True}
    invoke_command(lake.layout.root, "export", "csv", tmp_path / "out.csv", "--private")
    exported = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert str(new) in exported
    assert str(cards) not in exported
    # The weekly run rebuilds training_set, with unchanged content.
    assert {asset for asset, _ in run_pipeline(lake)} <= {"training_set"}
    assert "No batch needed" in invoke_command(lake.layout.root, "relocate", "E:/Cards", new)


def test_files_with_changed_mtimes_are_read_but_not_decoded(lake, cards, tmp_path):
    new = copy_with_times(cards, tmp_path / "new", lambda index, ns: ns - (index + 1) * 100 * SECOND_NS)
    shutil.rmtree(new / "traps")

    output = invoke_command(lake.layout.root, "relocate", cards, new)

    assert "keep their old path: traps" in output
    assert read_manifest(lake.layout, "raw_media", "portraits").counts["read"] == 23
    assert not EXPENSIVE_ASSETS.intersection(asset for asset, _ in run_pipeline(lake))
    assert query_rows(lake, "SELECT DISTINCT status FROM media WHERE starts_with(path, ?)", str(new)) == [
        {"status": "ok"}
    ]


def test_wrong_target_changes_nothing(lake, cards, tmp_path):
    other = Path(shutil.copytree(cards, tmp_path / "other"))
    for path in other.glob("portraits/*/*.jpg"):
        draw_photo(path, path.parent.name, "another card", size=(64, 48))
    half = Path(shutil.copytree(cards, tmp_path / "half"))
    for path in half.glob("traps/[no]*"):
        shutil.rmtree(path)
    (tmp_path / "unmounted/traps").mkdir(parents=True)
    before = dump_records_and_files(lake)

    for old, new, message in [
        (cards, other, "same names but different pictures"),
        (cards, half, r"only \d+ of the batch's \d+ files"),
        (cards, tmp_path / "unmounted", "absent or empty"),
        (cards, tmp_path / "nowhere", "is not a directory"),
        (cards / "traps", cards / "portraits", "already the batch 'portraits'"),
        (str(cards)[:-1], other, "No batch is under"),
    ]:
        with pytest.raises(VsfgError, match=message):
            invoke_command(lake.layout.root, "relocate", old, new)
    assert "would be" in invoke_command(lake.layout.root, "relocate", cards / "traps", other / "traps", "--dry-run")
    assert dump_records_and_files(lake) == before


def add_cards_with_sheets(lake, cards):
    for name in ("north", "south"):
        draw_photo(cards / name / "IMG_1.JPG", "Blue Tindle", name, size=(64, 48))
        (cards / name / "labels.csv").write_text("path,species\nIMG_1.JPG,Blue Tindle\n")
        invoke_command(lake.layout.root, "add", cards / name, "--labels", cards / name / "labels.csv")


def undo_and_check_south_remains(root, sheet):
    invoke_command(root, "labels", "undo", sheet)
    remaining_sql = "SELECT batch FROM decisions JOIN files USING (picture_id) WHERE retracted_at IS NULL"
    return fetch_sqlite_rows(Lake(root).layout.store, remaining_sql) == [("south",)]


def test_import_records_and_weights_relocate_from_windows(tmp_path):
    lake, cards = create_test_lake(tmp_path / "station"), tmp_path / "my cards"
    add_cards_with_sheets(lake, cards)
    store_windows_paths(lake, cards)
    for uri, provenance in lake.store.get_records(IMPORTED_FILE_RECORD).items():
        lake.store.put_records(
            IMPORTED_FILE_RECORD, {uri: None, uri.replace(cards.as_uri(), "file:///E:/Cards"): provenance}
        )
    config = lake.layout.config
    config.write_text(config.read_text().replace("weights: none", "weights: E:\\Cards\\own.pt"))
    (cards / "own.pt").write_bytes(b"weights")

    invoke_command(lake.layout.root, "relocate", "E:\\Cards", cards)

    assert Lake(lake.layout.root).settings.detector.weights == str(cards / "own.pt")
    assert undo_and_check_south_remains(lake.layout.root, cards / "north/labels.csv")


def test_paths_inside_workspace_move_with_it(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    (old / "yolo11n.pt").write_bytes(b"weights")
    lake = create_test_lake(old, f"detector.weights={old / 'yolo11n.pt'}")
    add_cards_with_sheets(lake, lake.layout.inbox)

    moved = Lake(shutil.copytree(old, new))

    assert moved.settings.detector.weights == str(new / "yolo11n.pt")
    assert [batch.directory.parent for batch in moved.batches.list_all()] == [moved.layout.inbox] * 2
    assert undo_and_check_south_remains(new, moved.layout.inbox / "north/labels.csv")


def test_moved_workspace_with_external_cards_recomputes_nothing(lake, tmp_path):
    lake.batches.remove("wiped")
    run_pipeline(lake)
    assert not run_pipeline(Lake(shutil.copytree(lake.layout.root, tmp_path / "elsewhere")))


def test_inbox_accepts_new_card_with_name_of_relocated_card(tmp_path):
    lake = create_test_lake(tmp_path / "station")
    card = lake.layout.inbox / "card"
    draw_photo(card / "IMG_1.JPG", "Blue Tindle", "first", size=(64, 48))
    sync_files(lake, *lake.batches.add_inbox())
    invoke_command(lake.layout.root, "relocate", card, card.rename(tmp_path / "shelf"))

    draw_photo(card / "IMG_1.JPG", "Blue Tindle", "second", size=(64, 48))

    assert [batch.name for batch in lake.batches.add_inbox()] == ["card-2"]
