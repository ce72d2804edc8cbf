"""Passes a training stage to torchrun workers through files, and implements the worker process.

Workers open no database, because SQLite is unsafe on a network file system. Rank 0 writes the stage's checkpoint; the
launching process reads the final checkpoint and publishes the result.
"""

import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
import torch.distributed as dist
from filelock import FileLock
from pydantic import BaseModel

from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.encoder import build_encoder
from vsfg_pipeline.models.model import PART_PROBE, BackboneRunner
from vsfg_pipeline.models.runtime.backends import select_gpu
from vsfg_pipeline.stages.training.checkpoints import Checkpoint
from vsfg_pipeline.stages.training.embedding_module import EmbeddingModule, build_head, build_tunable_encoder
from vsfg_pipeline.stages.training.loop import run_training_loop
from vsfg_pipeline.stages.training.objectives import StageObjectives
from vsfg_pipeline.stages.training.samples import TrainingSamples
from vsfg_pipeline.stages.training.threads import limit_threads
from vsfg_pipeline.stages.training.torchrun.launcher import (
    TASK_FILENAME,
    exit_with_launcher,
    get_task_directory,
    run_torchrun,
)
from vsfg_pipeline.utils.atomic import write_text
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.errors import VsfgError

INITIAL_WEIGHTS_DIRECTORY = "start"
CROPS_FILENAME = "crops.arrow"
RENDEZVOUS_FILENAME = "meeting"
ERROR_FILENAME = "error.txt"
CROP_CHUNK_SIZE = 1000


class TrainingTask(BaseModel):
    stage: str
    steps: int
    run_digest: str
    device: str
    backbone: Backbone
    settings: Settings
    """The settings at the start of the run. Later edits to the settings file do not apply."""


def train_in_processes(
    layout: WorkspaceLayout, task: TrainingTask, module: EmbeddingModule, samples: TrainingSamples
) -> None:
    """Run `task` under torchrun, and return once the stage's final checkpoint is written."""
    directory = get_task_directory(layout)
    with FileLock(layout.get_lock_path("training_processes")):
        shutil.rmtree(directory, ignore_errors=True)
        try:
            Checkpoint(directory / INITIAL_WEIGHTS_DIRECTORY, task.run_digest).save(
                {"weights": module.export_weights()}
            )
            _write_crops(directory / CROPS_FILENAME, samples)
            write_text(directory / TASK_FILENAME, task.model_dump_json())
            torch.cuda.empty_cache()  # Frees the GPU memory used to time the steps. A no-op without a GPU.
            if not run_torchrun(layout, task.settings.training, machine=0):
                reason = "A training worker failed; see its output above. `vsfg run` resumes from the checkpoint."
                with suppress(FileNotFoundError):
                    reason = (directory / ERROR_FILENAME).read_text(encoding="utf-8")
                raise VsfgError(reason)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _write_crops(path: Path, samples: TrainingSamples) -> None:
    jpeg = pa.field("jpeg", pa.binary())
    with path.open("wb") as file, pa.ipc.new_file(file, samples.rows.schema.append(jpeg)) as writer:
        for rows in samples.rows.to_batches(CROP_CHUNK_SIZE):
            writer.write(rows.append_column(jpeg, pa.array(samples.read_crops(rows["crop_id"].to_pylist()), jpeg.type)))


def run_worker(layout: WorkspaceLayout) -> None:
    """Load the task from its directory and train this process's shard."""
    directory = get_task_directory(layout)
    task = TrainingTask.model_validate_json((directory / TASK_FILENAME).read_bytes())
    settings = task.settings.training
    _join_process_group(task.device, directory / RENDEZVOUS_FILENAME if settings.machines == 1 else None)
    weights = layout.root / task.settings.encoder.weights if task.settings.encoder.weights else None
    network = BackboneRunner(task.backbone, partial(build_encoder, task.backbone, weights, None), task.settings.runtime)
    rows = pa.ipc.open_file(pa.memory_map(str(directory / CROPS_FILENAME))).read_all()
    jpegs = dict(zip(rows["crop_id"].to_pylist(), rows["jpeg"], strict=True))
    samples = TrainingSamples(
        rows, settings, task.settings.crops, network, lambda ids: (jpegs[crop_id].as_py() for crop_id in ids)
    )

    initial_weights = Checkpoint(directory / INITIAL_WEIGHTS_DIRECTORY, task.run_digest).load()["weights"]
    probe = initial_weights[PART_PROBE].numpy() if PART_PROBE in initial_weights else None
    module = EmbeddingModule(
        build_head(initial_weights),
        initial_weights["prototypes"].numpy(),
        build_tunable_encoder(network, settings),
        probe,
    )
    module.load_state_dict(initial_weights, strict=False)
    stages = StageObjectives(module.to(task.device), samples, settings).build_stages()
    (stage,) = (stage for stage in stages if stage.name == task.stage)
    with limit_threads(max(CPU_COUNT // int(os.environ["LOCAL_WORLD_SIZE"]), 1)):
        run_training_loop(
            module, stage, task.steps, settings, Checkpoint.for_stage(layout, task.stage, task.run_digest)
        )
    dist.destroy_process_group()


def _join_process_group(device: str, rendezvous_path: Path | None) -> None:
    """Join through `rendezvous_path`, or through torchrun's store if None. Bind "cuda" to this process's GPU."""
    if device == "cuda":
        local_rank, gpu_count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise VsfgError(f"training.processes exceeds a machine's GPU count. Set it to at most {gpu_count}.")
        select_gpu(local_rank)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(rendezvous_path), size) if rendezvous_path else None
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=rank, world_size=size)


if __name__ == "__main__":
    exit_with_launcher()
    workspace = WorkspaceLayout(Path(sys.argv[1]))
    try:
        run_worker(workspace)
    except VsfgError as error:
        write_text(get_task_directory(workspace) / ERROR_FILENAME, str(error))
        sys.exit(1)
