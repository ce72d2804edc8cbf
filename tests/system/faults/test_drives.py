"""Ingestion when a drive is disconnected before or during a run."""

import errno
import os
import shutil

import pytest

from tests.stages.ingest.support import ASSETS, Card, generate_image, write_file
from tests.system.faults.support import mount_tmpfs
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.stages.ingest import drives
from vsfg_pipeline.stages.ingest.decoding.errors import TransientDecodeError
from vsfg_pipeline.stages.ingest.decoding.tasks import CropTask, IdentifyTask, SampleTask

PHOTO_COUNT = 24


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path)


def list_due_assets(card):
    return [asset for asset in ASSETS if card.create_resolver().get_staleness(BUILD_SPECS[asset], "card").is_due]


def list_file_failures(card):
    rows = [row for row in card.read_statuses() if row[1] != "ok"]
    return rows + card.read_table("detections.failures") + card.read_table("crops.failures")


@pytest.mark.parametrize("task_type", [IdentifyTask, SampleTask, CropTask])
@pytest.mark.parametrize("is_reconnected", [False, True])
def test_drive_disconnected_during_run_marks_no_file_as_failed(card, tmp_path, monkeypatch, task_type, is_reconnected):
    retagged = write_file(card.directory / "z, tagged since.jpg", generate_image(99))
    card.build_crops()
    os.utime(retagged, (0, 0))
    for seed in range(PHOTO_COUNT):
        write_file(card.directory / f"{seed:02}.jpg", generate_image(seed))
    detached_directory, original = tmp_path / "detached", drives.map_in_subprocesses

    def map_and_disconnect(function, tasks, timeout_seconds):
        for index, task in enumerate(tasks):
            if isinstance(task, task_type) and index == 2:
                card.directory.rename(detached_directory)
            yield from original(function, [task], timeout_seconds)
        if is_reconnected and detached_directory.exists():
            detached_directory.rename(card.directory)

    with monkeypatch.context() as patch:
        patch.setattr(drives, "map_in_subprocesses", map_and_disconnect)
        assert list_file_failures(card.build_crops()) == []
    assert 1 <= len(card.read_kept_crops()) < PHOTO_COUNT
    if not is_reconnected:
        assert list_due_assets(card) == []
        detached_directory.rename(card.directory)
    assert list_due_assets(card)
    assert (
        len(card.build_crops().read_kept_crops()) == PHOTO_COUNT + 1
        and list_file_failures(card) == []
        and list_due_assets(card) == []
    )


@pytest.mark.parametrize("mount_point", [".", "drive"])
def test_unmounted_drive_keeps_files_and_empty_drive_marks_them_missing(card, mount_point):
    directory = card.directory / mount_point
    with mount_tmpfs(directory):
        write_file(directory / "DCIM" / "a.jpg", generate_image())
        before = card.build_crops().read_kept_crops()
    assert list_file_failures(card.build_crops()) == [] and card.read_kept_crops() == before
    lake_status = get_status(card.create_resolver())
    assert (
        not lake_status.batches[0]["reachable"]
        if mount_point == "."
        else "could not be reached" in lake_status.notes[0].message
    )
    with mount_tmpfs(directory):
        assert [status for _, status in card.build_crops().read_statuses()] == ["missing"]


def test_dangling_symlink_keeps_files_until_it_is_deleted(card, tmp_path):
    write_file(tmp_path / "drive" / "a.jpg", generate_image())
    (card.directory / "link").symlink_to(tmp_path / "drive")
    card.build_crops()
    shutil.rmtree(tmp_path / "drive")
    assert card.build_crops().read_statuses() == [("link/a.jpg", "ok")]
    (card.directory / "link").unlink()
    assert card.build_crops().read_statuses() == [("link/a.jpg", "missing")]


def test_unlistable_directory_keeps_its_files(card, monkeypatch):
    write_file(card.directory / "inner" / "a.jpg", generate_image())
    card.build_crops()

    def scandir(path, original=os.scandir):
        if str(path).endswith("inner"):
            raise OSError(errno.EIO, "Input/output error")
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert card.build_crops().read_statuses() == [("inner/a.jpg", "ok")]


@pytest.mark.parametrize(
    ("error_number", "expected_statuses"), [(errno.EIO, []), (errno.EACCES, [("a.jpg", "failed")])]
)
def test_io_error_defers_a_file_and_permission_error_fails_it(card, monkeypatch, error_number, expected_statuses):
    def raise_os_error(path):
        raise OSError(error_number, os.strerror(error_number))

    write_file(card.directory / "a.jpg", generate_image())
    with monkeypatch.context() as patch:
        patch.setattr(
            drives,
            "map_in_subprocesses",
            lambda function, tasks, _: ((task, TransientDecodeError("Read failed.")) for task in tasks),
        )
        patch.setattr(drives, "compute_file_digest", raise_os_error)
        assert card.build_crops().read_statuses() == expected_statuses
    assert card.build_crops().read_statuses() == [("a.jpg", "ok")]
