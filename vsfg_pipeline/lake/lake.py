"""An open workspace: its paths, its durable store, and its settings at the time of opening."""

import json
from pathlib import Path

from vsfg_pipeline.config.file import read_settings
from vsfg_pipeline.lake.batches import BatchRegistry
from vsfg_pipeline.lake.decisions import DecisionLog
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.lake.store import Store
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.errors import VsfgError

LAKE_FORMAT = 1
_MIN_DATABASE_BYTES = 512  # One page. SQLite would treat a truncated file as a new database.


class Lake:
    def __init__(self, root: Path) -> None:
        self.layout = WorkspaceLayout(root.resolve())
        _validate_workspace(self.layout)
        self.settings = read_settings(self.layout.config)
        self.store = Store(self.layout.store)
        self.batches = BatchRegistry(self.store, self.layout, self.settings.folders)
        self.decisions = DecisionLog(self.store)


def create_lake(layout: WorkspaceLayout) -> None:
    """Create an empty lake. The format file is written last, so its presence means that the lake is complete."""
    layout.inbox.mkdir(parents=True, exist_ok=True)
    layout.models.mkdir(parents=True, exist_ok=True)
    Store(layout.store).fetch_all("SELECT 1")
    write_text(layout.format, json.dumps({"format": LAKE_FORMAT}) + "\n")


def check_format_supported(layout: WorkspaceLayout) -> None:
    """Raise VsfgError if the lake has a newer format. Call it before any access, since file meanings may differ."""
    try:
        lake_format = int(json.loads(layout.format.read_bytes())["format"])
    except (FileNotFoundError, NotADirectoryError):
        return
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise VsfgError(f"{layout.format} is damaged. Delete it, and use `vsfg restore BACKUP`.") from error
    if lake_format > LAKE_FORMAT:
        raise VsfgError(
            f"{layout.lake} has format {lake_format}, and this vsfg reads up to {LAKE_FORMAT}. Upgrade vsfg."
        )


def _validate_workspace(layout: WorkspaceLayout) -> None:
    if not layout.format.exists():
        raise VsfgError(
            f"{layout.root} is not a vsfg workspace. "
            "Create one with `vsfg init DIR`, then select it with `vsfg -w DIR`."
        )
    check_format_supported(layout)
    if not layout.store.exists():
        raise VsfgError(f"{layout.store} is missing. To recover its decisions, use `vsfg restore BACKUP`.")
    if layout.store.stat().st_size < _MIN_DATABASE_BYTES:
        raise VsfgError(f"{layout.store} is damaged: the file is truncated. {Store.recovery_hint}")
