"""Nothing is written under the mount point of a drive that is not mounted."""

import os
import shutil

import pytest

from testkit.workspace import create_test_lake
from tests.maintenance.support import invoke_command
from vsfg_pipeline.lake import mounts
from vsfg_pipeline.maintenance.backup import create_backup
from vsfg_pipeline.utils.errors import VsfgError


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path / "station")


@pytest.mark.parametrize("leaves_mount_point", [True, False])
@pytest.mark.parametrize("subdirectory", ["", "station"])
def test_backup_is_rejected_when_previous_backup_is_absent(lake, tmp_path, leaves_mount_point, subdirectory):
    drive = tmp_path / "media" / "usb"
    create_backup(lake, drive / subdirectory)
    drive.rename(tmp_path / "first-drive")
    if leaves_mount_point:
        drive.mkdir()
    with pytest.raises(VsfgError, match=r"Mount the drive.*--new"):
        create_backup(lake, drive / subdirectory)
    with pytest.raises(VsfgError, match="no drive is mounted on"):
        create_backup(lake, drive / "tuesday")
    assert list(drive.parent.rglob("*")) == [drive] * leaves_mount_point

    invoke_command(lake.layout.root, "backup", drive / subdirectory, "--new")
    drive.rename(tmp_path / "second-drive")
    (tmp_path / "first-drive").rename(drive)
    assert create_backup(lake, drive / subdirectory).new_crop_count == 0


def test_known_mount_point_is_rejected_when_unmounted(lake, tmp_path, monkeypatch):
    drive, is_mount = tmp_path / "usb", os.path.ismount
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: path == drive or is_mount(path))
        create_backup(lake, drive / "station")
    with pytest.raises(VsfgError, match="no drive is mounted on"):
        create_backup(lake, drive / "station")
    shutil.rmtree(drive / "station")
    with pytest.raises(VsfgError, match="no drive is mounted on"):
        create_backup(lake, drive / "other")
    with pytest.raises(VsfgError, match="no drive is mounted on"):
        invoke_command(lake.layout.root, "export", "csv", drive / "crops.csv")
    assert not any(drive.iterdir())


def test_system_mount_points_are_detected_before_first_backup(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "MOUNT_ROOTS", (tmp_path / "mnt",))
    monkeypatch.setattr(mounts, "FSTAB", tmp_path / "fstab")
    (tmp_path / "fstab").write_text(f"# Comment\n/dev/sdb1 {tmp_path}/my\\040disk ext4 noauto 0 0\n")
    (tmp_path / "mnt" / "usb").mkdir(parents=True)
    for drive in ("mnt/usb", "mnt/gone", "my disk"):
        assert mounts.find_unmounted_directory(lake, tmp_path / drive / "station") == tmp_path / drive
    (tmp_path / "mnt" / "usb" / "station").mkdir()
    assert mounts.find_unmounted_directory(lake, tmp_path / "mnt/usb/station") is None
    assert mounts.find_unmounted_directory(lake, tmp_path / "elsewhere/station") is None
