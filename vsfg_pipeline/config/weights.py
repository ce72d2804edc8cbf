"""Resolve `detector.weights`, and download official ultralytics and MegaDetector weights."""

import re
import urllib.request
import zipfile
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from shutil import copyfileobj
from typing import Literal

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_file_digest
from vsfg_pipeline.utils.user_cache import get_cached_directory

HUB_DETECTOR = "facebook/detr-resnet-50"
RELEASE_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
MEGADETECTOR_RELEASE_URL = "https://github.com/agentmorris/MegaDetector/releases/download/v1000.0"
MEGADETECTOR_FILES = {"megadetector": "md_v1000.0.0-sorrel.pt", "megadetector-larch": "md_v1000.0.0-larch.pt"}
MEGADETECTOR_THRESHOLD = 0.3
"""The lower end of the range of thresholds that MegaDetector's authors give for v1000."""
DOWNLOAD_TIMEOUT_SECONDS = 5

_OFFICIAL_NAME = re.compile(
    r"((yolov8|yolo11|yolo12|yolo26)[nsmlx]|yolov5[nsmlx]6?u|yolov9[tsmce]|yolov10[nsmblx]|rtdetr-[lx])\.pt"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)


class WeightsDownloadError(VsfgError):
    """Official weights are not in the cache and cannot be downloaded."""


def classify_weights(name: str) -> Literal["none", "official", "file", "hub"]:
    """Classify `name` by its syntax alone, so that the result is independent of the working directory."""
    if name.lower() == "none":
        return "none"
    if _OFFICIAL_NAME.fullmatch(name) or name in MEGADETECTOR_FILES:
        return "official"
    if name.lower().endswith(".pt"):
        return "file"
    if _HUB_NAME.fullmatch(name):
        return "hub"
    raise VsfgError(
        f"detector.weights is '{name}'. Give an official name such as yolo11n.pt or megadetector, the path of a "
        f".pt file, a DETR model on the hub such as {HUB_DETECTOR}, or none."
    )


def resolve_weights_name(name: str) -> str:
    """Return `name` as it is stored in the settings: an absolute path for a file, and otherwise unchanged."""
    return str(get_weights_path(name)) if classify_weights(name) == "file" else name


def get_weights_identity(name: str) -> str:
    """Return the content digest of a weights file, or else `name`. No network access is needed."""
    if classify_weights(name) != "file":
        return name
    path = get_weights_path(name)
    stat = path.stat()
    return _compute_cached_digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def try_download_weights(name: str) -> bool:
    """Download official weights into the cache, and return False if that fails. Return True for any other `name`."""
    try:
        if classify_weights(name) == "official":
            get_weights_path(name)
    except WeightsDownloadError:
        return False
    return True


def get_weights_path(name: str) -> Path:
    """Return the .pt file for an official name, downloading it if necessary, or for a path."""
    if classify_weights(name) == "official":
        filename = MEGADETECTOR_FILES.get(name, name)
        url = f"{MEGADETECTOR_RELEASE_URL if name in MEGADETECTOR_FILES else RELEASE_URL}/{filename}"
        directory = get_cached_directory(
            f"weights/{filename}", lambda target: _download_weights(url, target / filename)
        )
        return directory / filename
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        raise VsfgError(f"The detector's weights {path} do not exist. Restore the file, or change detector.weights.")
    return path


@lru_cache(maxsize=16)
def _compute_cached_digest(path: Path, *_stat_key: int) -> str:
    """Return the digest of `path`. `_stat_key` only invalidates the cache."""
    return compute_file_digest(path)


def _download_weights(url: str, path: Path) -> None:
    try:
        with (
            urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
        ):
            copyfileobj(response, file)
        zipfile.ZipFile(path).close()  # Rejects a truncated download or a proxy's login page.
    except (OSError, HTTPException, zipfile.BadZipFile) as error:
        raise WeightsDownloadError(
            f"Cannot download the detector's weights from {url}: {error}. Try again when this computer reaches "
            f"GitHub, or set detector.weights to the path of a copy, or to {HUB_DETECTOR}."
        ) from error
