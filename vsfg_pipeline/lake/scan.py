"""List the media files in a directory from file system metadata, without opening them."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from vsfg_pipeline.utils.hashing import DIGEST_LENGTH

FileKind = Literal["photo", "clip", "sidecar", "unsupported", "unlisted"]
"""`unsupported` is media that vsfg cannot decode, and `unlisted` is a subdirectory that could not be read."""

_EXTENSIONS_BY_KIND: dict[FileKind, str] = {
    "photo": "jpg jpeg jpe jfif png tif tiff webp heic heif hif avif bmp gif",
    "clip": "avi mp4 mov m4v mkv webm mts m2ts mpg mpeg wmv asf 3gp tlv",
    "sidecar": "xmp",
    "unsupported": "arw cr2 cr3 crw dng nef nrw orf pef raf raw rw2 srw x3f jp2 jxl psd flv h264 braw r3d",
}
_KIND_BY_EXTENSION = {
    extension: kind for kind, extensions in _EXTENSIONS_BY_KIND.items() for extension in extensions.split()
}
_IGNORED_DIRECTORIES = {"$recycle.bin", "recycler", "system volume information", "__macosx", "@eadir", "lost+found"}


class ScanEntry(NamedTuple):
    file: str
    """Path relative to the scanned directory, with forward slashes."""
    kind: FileKind
    size: int
    mtime_ns: int


def is_directory_readable(directory: Path) -> bool:
    try:
        with os.scandir(directory):
            return True
    except OSError:
        return False


def compute_listing_version(directory: Path) -> str:
    """Return a digest that changes when a file is added, removed or modified, but not when `directory` is moved."""
    listing = hashlib.sha256()
    for file, _, size, mtime_ns in scan_directory(directory):
        listing.update(os.fsencode(f"{file}\0{size}\0{mtime_ns}\0"))
    return listing.hexdigest()[:DIGEST_LENGTH]


def list_photos(directory: Path) -> list[Path]:
    return sorted(directory / entry.file for entry in scan_directory(directory) if entry.kind == "photo")


def scan_directory(directory: Path) -> Iterator[ScanEntry]:
    """Yield the entries in a deterministic order. Each directory is visited once, preferring real paths to symlinks."""
    root = directory.resolve()
    queue = deque([(root, "")])
    visited = set(root.parents)
    while queue:
        current_directory, prefix = queue.popleft()
        if current_directory in visited:
            continue
        visited.add(current_directory)
        try:
            with os.scandir(current_directory) as entries:
                children = sorted((child for child in entries if child.name[0] != "."), key=lambda child: child.name)
        except OSError:
            yield ScanEntry(prefix, "unlisted", 0, 0)
            continue
        for child in children:
            try:
                if child.is_dir():
                    if not _is_ignored_directory(child):
                        enqueue = queue.append if child.is_symlink() else queue.appendleft
                        enqueue((Path(child.path).resolve(), f"{prefix}{child.name}/"))
                elif (kind := _get_file_kind(child.name)) and child.is_file():
                    stat = child.stat()
                    yield ScanEntry(prefix + child.name, kind, stat.st_size, stat.st_mtime_ns)
            except OSError:  # A symlink loop, or a file that was just deleted.
                continue


def _get_file_kind(name: str) -> FileKind | None:
    stem, _, extension = name.rpartition(".")
    return _KIND_BY_EXTENSION.get(extension.lower()) if stem else None


def _is_ignored_directory(entry: os.DirEntry[str]) -> bool:
    is_lake = entry.name == "data_lake" and Path(entry.path, "format.json").exists()
    return is_lake or entry.name.lower() in _IGNORED_DIRECTORIES
