"""Stores a training stage's state in one safetensors file, with its run digest and a checksum."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.utils.atomic import replace_atomically

CheckpointState = Mapping[str, Mapping[str, Tensor]]
"""Tensors by section and name."""


class Checkpoint(NamedTuple):
    """One stage's checkpoint, in its own directory. It is kept until the stage's next run replaces it."""

    directory: Path
    run_digest: str
    """Digest of all inputs that affect the training run."""

    @classmethod
    def for_stage(cls, layout: WorkspaceLayout, stage: str, run_digest: str) -> "Checkpoint":
        return cls(layout.cache / "checkpoints" / stage, run_digest)

    @property
    def path(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    def save(self, state: CheckpointState) -> None:
        tensors = {f"{section}/{name}": value for section, values in state.items() for name, value in values.items()}
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        with replace_atomically(self.path) as temporary_path:
            save_file(tensors, temporary_path, {"run": self.run_digest, "checksum": _compute_checksum(tensors)})
        for partial_file in set(self.directory.iterdir()) - {self.path}:  # Left by a killed run.
            partial_file.unlink(missing_ok=True)

    def load(self) -> CheckpointState:
        """Return the saved state, or an empty mapping if the file is missing, corrupt or from a different run."""
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("run") != self.run_digest:
                    return {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            is_intact = metadata.get("checksum") == _compute_checksum(tensors)
        except FileNotFoundError:
            return {}
        except SafetensorError:
            is_intact = False
        if not is_intact:
            print(f"{self.path} is corrupt. Its training stage restarts from step 0.", file=sys.stderr)
            return {}
        state: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            section, _, name = key.partition("/")
            state.setdefault(section, {})[name] = value
        return state


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    hasher = hashlib.sha256()
    for name, value in sorted(tensors.items()):
        hasher.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
        hasher.update(value.flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
