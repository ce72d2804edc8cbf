import shutil
import threading
from pathlib import Path

import pytest
from filelock import FileLock

from testkit.workspace import create_test_lake, run_pipeline
from tests.maintenance.support import (
    dump_views,
    fetch_decisions,
    fetch_sqlite_rows,
    invoke_command,
    read_directory_contents,
)
from vsfg_pipeline.lake.archive import Archive, StoredCrop, find_archive_corruption
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.maintenance import backup
from vsfg_pipeline.maintenance.backup import create_backup
from vsfg_pipeline.maintenance.backup_format import read_backup_manifest
from vsfg_pipeline.maintenance.restore import restore_backup
from vsfg_pipeline.models import registry
from vsfg_pipeline.utils.errors import VsfgError

CROPS_SQL = "SELECT * FROM crops ORDER BY crop_id"


@pytest.fixture
def backup_directory(tmp_path):
    return tmp_path / "usb #1?" / "station"


def add_decisions(lake, index=0):
    """Store a crop, then two decisions about it in one transaction."""
    Archive(lake).save_crops([StoredCrop(f"crop {index}", 1, b"", b"pixels")])
    lake.decisions.add([Decision("checked", f"crop {index}", {"queue": "recent"}, "review")] * 2)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
def test_restore_and_run_reproduce_tables_without_cards(lake, finished, cards, backup_directory, tmp_path):
    deleted_cards = Path(shutil.copytree(cards, tmp_path / "cards"))
    invoke_command(lake.layout.root, "relocate", cards, deleted_cards)
    invoke_command(lake.layout.root, "backup", backup_directory)
    shutil.rmtree(deleted_cards)

    invoke_command(tmp_path, "restore", backup_directory, tmp_path / "new")
    run_pipeline(restored := Lake(tmp_path / "new"))

    for directory in lake.layout.derived, lake.layout.cache:  # The archived features have another CPU's rounding.
        shutil.rmtree(directory)
    run_pipeline(lake)
    actual, before = (
        dump_views(restored),
        dump_views(finished, [(cards, deleted_cards), (finished.layout.root, restored.layout.root)]),
    )
    assert {view for view in actual if actual[view] != before[view]} <= {"candidates", "observations"}
    assert actual == dump_views(lake, [(lake.layout.root, restored.layout.root)])
    assert fetch_decisions(restored) == fetch_decisions(lake)
    assert registry.get_serving_model(restored) == registry.get_serving_model(lake)
    assert "intact" in invoke_command(restored.layout.root, "verify")
    assert create_backup(restored, backup_directory).new_crop_count == 0


def test_incremental_backup_copies_new_crops_and_repairs_corruption(lake, backup_directory):
    first = create_backup(lake, backup_directory)
    (pack,) = backup_directory.glob("crops/*")
    mtime_ns = pack.stat().st_mtime_ns
    add_decisions(lake)

    assert create_backup(lake, backup_directory)[:2] == (first.crop_count + 1, 1)
    assert pack.stat().st_mtime_ns == mtime_ns
    assert {
        path.relative_to(backup_directory).as_posix() for path in backup_directory.glob("*/*")
    } == read_backup_manifest(backup_directory).backup_files

    for backup_file in backup_directory.glob("*/*"):
        flip_bit(backup_file)
    assert create_backup(lake, backup_directory).new_crop_count == first.crop_count + 1
    assert "Every checksum is valid" in invoke_command(backup_directory, "restore", backup_directory, "--dry-run")


def test_backups_during_writes_are_consistent(lake, backup_directory, tmp_path):
    stop = threading.Event()

    def write_decisions():
        for index in range(10**6):
            add_decisions(lake, index)
            if stop.wait(0.001):
                return

    (writer := threading.Thread(target=write_decisions)).start()
    try:
        for iteration in range(4):
            create_backup(lake, backup_directory)
            restore_backup(backup_directory, tmp_path / str(iteration))
    finally:
        stop.set()
        writer.join()

    for layout in (Lake(tmp_path / str(iteration)).layout for iteration in range(4)):
        decision_counts = dict(
            fetch_sqlite_rows(
                layout.store, "SELECT picture_id, count(*) FROM decisions WHERE picture_id LIKE 'crop%' GROUP BY 1"
            )
        )
        assert set(decision_counts.values()) <= {2}
        assert decision_counts.keys() <= {row[0] for row in fetch_sqlite_rows(layout.archive, CROPS_SQL)}
    assert decision_counts


def test_interrupted_backup_preserves_previous_backup(lake, backup_directory, tmp_path, monkeypatch):
    def interrupt_backup(directory, commit_count):
        remaining_commits, commit = iter(range(commit_count)), backup.commit_file

        def commit_until_full(*paths):
            if next(remaining_commits, None) is None:
                raise OSError("The drive is full")
            commit(*paths)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
            patch.setattr(backup, "commit_file", commit_until_full)
            create_backup(lake, directory)

    interrupt_backup(backup_directory, 3)
    with pytest.raises(VsfgError, match="has no backup"):
        restore_backup(backup_directory, tmp_path / "none")
    create_backup(lake, backup_directory)
    saved = fetch_decisions(lake)
    add_decisions(lake)
    for commit_count in range(3):
        interrupt_backup(backup_directory, commit_count)
        restore_backup(backup_directory, tmp_path / str(commit_count))
        assert fetch_decisions(Lake(tmp_path / str(commit_count))) == saved


def test_corrupt_backup_needs_skip_damaged(lake, backup_directory, tmp_path):
    create_backup(lake, backup_directory)
    for backup_file in [backup_directory / "backup.json", *backup_directory.glob("*/*")]:
        flip_bit(backup_file)
        with pytest.raises(VsfgError, match=backup_file.name):
            restore_backup(backup_directory, tmp_path / "new")
        assert not (tmp_path / "new").exists()
        flip_bit(backup_file)

    flip_bit(*backup_directory.glob("crops/*"))
    restore_backup(backup_directory, tmp_path / "new", skip_damaged=True)
    assert fetch_decisions(Lake(tmp_path / "new")) == fetch_decisions(lake)


def test_in_place_restore_recovers_lost_data_and_keeps_newer_data(lake, backup_directory):
    create_backup(lake, backup_directory)
    crops, models = fetch_sqlite_rows(lake.layout.archive, CROPS_SQL), read_directory_contents(lake.layout.models)
    lake.decisions.retract([1])
    invoke_command(lake.layout.root, "config", "index.kind=flat")
    newer = fetch_decisions(lake)
    flip_bit(lake.layout.models / registry.get_serving_model(lake).id / registry.HEAD_FILENAME)
    Archive(lake).execute_many("UPDATE crops SET jpeg = x'00' WHERE rowid = 1", [()])
    assert create_backup(lake, backup_directory).corrupt_crop_count == 0  # The backup keeps its intact crop and head.
    add_decisions(lake)

    assert "its own store was kept" in invoke_command(lake.layout.root, "restore", backup_directory)

    assert fetch_decisions(lake)[:-2] == newer
    assert Lake(lake.layout.root).settings.index.kind == "flat"
    assert set(fetch_sqlite_rows(lake.layout.archive, CROPS_SQL)) > set(crops)
    assert read_directory_contents(lake.layout.models) == models
    assert not find_archive_corruption(lake)


def test_corrupt_databases_are_not_backed_up_and_are_moved_aside(finished, lake, backup_directory, tmp_path):
    create_backup(finished, backup_directory)
    before = read_directory_contents(backup_directory)
    for database in (lake.layout.store, lake.layout.archive):
        database.write_bytes(b"not a database" * 1000)
        database.with_suffix(".sqlite-wal").unlink(missing_ok=True)
    with pytest.raises(VsfgError, match="is damaged, so the backup was not changed"):
        create_backup(lake, backup_directory)
    assert read_directory_contents(backup_directory) == before

    restore_backup(backup_directory, lake.layout.root)

    assert fetch_decisions(lake) == fetch_decisions(finished)
    assert fetch_sqlite_rows(lake.layout.archive, CROPS_SQL) == fetch_sqlite_rows(finished.layout.archive, CROPS_SQL)
    assert len(list(lake.layout.root.glob("before-restore-*/data_lake/durable/*.sqlite"))) == 2
    assert not lake.layout.derived.exists()


def test_restore_updates_older_copy_and_rejects_diverged_copy(lake, backup_directory, tmp_path):
    older, diverged = (Lake(shutil.copytree(lake.layout.root, tmp_path / name)) for name in ("older", "other"))
    add_decisions(lake)
    diverged.decisions.retract([1])
    create_backup(lake, backup_directory)
    saved, diverged_decisions = read_directory_contents(backup_directory), fetch_decisions(diverged)

    for stale_lake in (older, diverged):
        with pytest.raises(VsfgError, match="contains decisions or crops that"):
            create_backup(stale_lake, backup_directory)
    with pytest.raises(VsfgError, match="Restore into a new directory"):
        restore_backup(backup_directory, diverged.layout.root)
    with FileLock(older.layout.get_lock_path("labels")), pytest.raises(VsfgError, match="A run is in progress"):
        restore_backup(backup_directory, older.layout.root)
    restore_backup(backup_directory, older.layout.root)

    assert (read_directory_contents(backup_directory), fetch_decisions(diverged), fetch_decisions(older)) == (
        saved,
        diverged_decisions,
        fetch_decisions(lake),
    )


def test_restore_into_new_workspace_applies_settings_and_weights(lake, backup_directory, tmp_path):
    (weights := tmp_path / "own.pt").write_bytes(b"weights")
    invoke_command(lake.layout.root, "config", f"detector.weights={weights}")
    create_backup(Lake(lake.layout.root), backup_directory)
    weights.unlink()
    new = create_test_lake(tmp_path / "new").layout
    replaced = new.config.read_bytes()

    restore_backup(backup_directory, new.root)

    settings = Lake(new.root).settings
    assert Path(settings.detector.weights).read_bytes() == b"weights"
    assert settings.training == lake.settings.training
    assert [path.read_bytes() for path in new.root.glob("before-restore-*/assets_config/*")] == [replaced]


@pytest.mark.parametrize("existing_path", ["thesis.docx", "files/thesis.docx", "crops"])
def test_nonempty_directory_is_rejected_as_destination(finished, tmp_path, existing_path):
    (tmp_path / existing_path).parent.mkdir(exist_ok=True)
    (tmp_path / existing_path).write_text("mine")
    for directory in (tmp_path, tmp_path / existing_path, finished.layout.cache / "backup"):
        with pytest.raises(VsfgError, match=r"neither empty nor a backup|own files"):
            create_backup(finished, directory)
    assert read_directory_contents(tmp_path) == {Path(existing_path): b"mine"}
