"""Reject user-specified output paths that are inside the lake, the workspace's settings or a batch."""

import os
from pathlib import Path

from vsfg_pipeline.config.file import list_weight_files
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.utils.errors import VsfgError


def check_output_path(lake: Lake, path: Path) -> None:
    """Raise VsfgError if writing `path` could change a batch's originals or the workspace's own files."""
    identities = _get_ancestor_identities(path)
    for batch in lake.batches.list_all():
        if _get_identity(batch.directory) in identities:
            raise VsfgError(f"{path} is among the originals of the batch '{batch.name}'. Write to another directory.")
    check_outside_workspace_files(lake, path)


def check_outside_workspace_files(lake: Lake, path: Path) -> None:
    layout = lake.layout
    # Any of these may be a symbolic link to another drive.
    protected = [layout.lake, *layout.lake.iterdir(), *layout.durable.iterdir(), layout.config.parent, layout.config]
    protected += [
        layout.root / "workspace.yaml",
        layout.root / "dagster.yaml",
        *list_weight_files(lake.settings).values(),
    ]
    if not _get_ancestor_identities(path).isdisjoint(map(_get_identity, protected)):
        raise VsfgError(f"{path} is among the workspace's own files. Write to another directory.")


def _get_ancestor_identities(path: Path) -> set[object]:
    """Identify `path` and its ancestors, both as written and with symbolic links resolved."""
    path_forms = (Path(os.path.abspath(path)), Path(os.path.realpath(path)))
    return {_get_identity(ancestor) for path_form in path_forms for ancestor in (path_form, *path_form.parents)}


def _get_identity(path: Path) -> object:
    """Return a value that is equal for all names of one file: links, and other letter cases where those are ignored."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
