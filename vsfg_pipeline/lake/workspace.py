"""Create and open a workspace: its settings file, its Dagster files and its lake."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from vsfg_pipeline.config import weights
from vsfg_pipeline.config.file import create_config, read_settings, update_config
from vsfg_pipeline.config.models import DetectorSettings
from vsfg_pipeline.lake.lake import Lake, check_format_supported, create_lake
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.utils.errors import VsfgError

WORKSPACE_VARIABLE = "VSFG_WORKSPACE"
TEMPLATES_DIRECTORY = Path(__file__).with_name("templates")


def find_workspace_root() -> Path:
    return Path(os.environ.get(WORKSPACE_VARIABLE) or ".").expanduser().resolve()


def init_workspace(root: Path, profile: str = "birds", assignments: Sequence[str] = ()) -> Lake:
    layout = WorkspaceLayout(root.resolve())
    check_format_supported(layout)
    if layout.config.exists() and layout.format.exists():
        raise VsfgError(f"{layout.root} is already a workspace. Change its settings with `vsfg config KEY=VALUE`.")
    if layout.config.exists() and profile == "birds":
        return open_workspace(root, assignments)
    create_config(layout.config, profile, assignments)
    return open_workspace(root)


def open_workspace(root: Path, assignments: Sequence[str] = ()) -> Lake:
    """Apply the KEY=VALUE `assignments` and open the workspace, creating its lake if only the settings exist."""
    layout = WorkspaceLayout(root.resolve())
    check_format_supported(layout)
    if layout.config.exists():
        if assignments:
            update_config(layout.config, assignments)
        if not layout.format.exists():
            _create_workspace_files(layout)
    return Lake(root)


def _create_workspace_files(layout: WorkspaceLayout) -> None:
    _apply_detector_fallback(layout)
    for template in TEMPLATES_DIRECTORY.glob("*.yaml"):
        if not (layout.root / template.name).exists():
            shutil.copyfile(template, layout.root / template.name)
    create_lake(layout)


def _apply_detector_fallback(layout: WorkspaceLayout) -> None:
    """Switch to `HUB_DETECTOR` if the default weights cannot be downloaded. vsfg changes the detector nowhere else."""
    weights_name = read_settings(layout.config).detector.weights
    if weights_name == DetectorSettings().weights and not weights.try_download_weights(weights_name):
        update_config(layout.config, [f"detector.weights={weights.HUB_DETECTOR}"])
        print(
            f"{weights_name} cannot be downloaded, because this network does not reach GitHub.\n"
            f"{layout.config} now pins the slower {weights.HUB_DETECTOR} from the model hub.\n"
            "If you have YOLO weights, use them with `vsfg config detector.weights=FILE`.",
            file=sys.stderr,
        )
