"""Detect an output path on an unmounted drive, where a write would go to the system disk instead."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from vsfg_pipeline.lake.lake import Lake

OUTPUT_MOUNTS_RECORD = "output_mounts"  # Record kind: the mount points of earlier backups and exports.
MOUNT_ROOTS = (Path("/mnt"), Path("/media"), Path("/run/media"), Path("/Volumes"))
FSTAB = Path("/etc/fstab")


def find_mount_point(path: Path) -> Path:
    """Return the mount point that the resolved `path` is under now."""
    return next((ancestor for ancestor in (path, *path.parents) if os.path.ismount(ancestor)), Path(path.anchor))


def record_mount_point(lake: Lake, path: Path) -> None:
    if (mount_point := find_mount_point(path)) != Path(path.anchor):
        lake.store.put_records(OUTPUT_MOUNTS_RECORD, {str(mount_point): True})


def find_unmounted_directory(lake: Lake, path: Path, other_mount_points: Iterable[Path] = ()) -> Path | None:
    """Return the missing or empty directory, at or above the resolved `path`, on which a drive is expected."""
    mount_point = find_mount_point(path)
    unmounted = [ancestor for ancestor in (path, *path.parents) if mount_point in ancestor.parents]
    expected = {*map(Path, lake.store.get_records(OUTPUT_MOUNTS_RECORD)), *_read_fstab(), *other_mount_points}
    if not set(unmounted).isdisjoint(MOUNT_ROOTS):
        expected.update(directory for directory in path.parents if directory not in MOUNT_ROOTS)
    return next(
        (directory for directory in unmounted[::-1] if directory in expected and _is_missing_or_empty(directory)), None
    )


def _is_missing_or_empty(directory: Path) -> bool:
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def _read_fstab() -> Iterator[Path]:
    with suppress(OSError):
        for line in FSTAB.read_text(encoding="utf-8", errors="replace").splitlines():
            if len(fields := line.partition("#")[0].split()) > 1:
                yield Path(fields[1].replace(r"\040", " "))
