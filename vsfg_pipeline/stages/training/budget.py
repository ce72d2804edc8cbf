"""Converts the time budget into step counts, which are stored because a second measurement would differ."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.stages.training.embedding_module import EmbeddingModule
from vsfg_pipeline.stages.training.loop import TrainingStage, translate_out_of_memory

TRAINING_PLAN_RECORD = "training_plan"  # Record kind: each run key's steps per stage and its number of cached views.
TIMED_CROPS = 16
TIMED_CROPS_ON_GPU = 256  # On a GPU, a small batch takes almost as long as a large one.


def load_or_measure_steps(lake: Lake, key: str, measure: Callable[[], dict[str, int]]) -> dict[str, int]:
    """Return the plan stored under `key`. If there is none, call `measure` and store its result."""
    if (plan := lake.store.get_record(TRAINING_PLAN_RECORD, key)) is None:
        lake.store.put_records(TRAINING_PLAN_RECORD, {key: (plan := measure())})
    return dict(plan)


def measure_seconds(function: Callable[[], object]) -> float:
    """Call `function` twice and return the duration of the second call. The first is a warm-up."""
    function()
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@translate_out_of_memory()
def allocate_steps(stages: Sequence[TrainingStage], module: EmbeddingModule, seconds: float) -> dict[str, int]:
    """Return each stage's step count, scaled down by a common factor if all epochs would exceed `seconds`.

    With a tuned backbone, step time is proportional to batch size, so only part of a batch is timed.
    """
    full_steps, total_seconds = {}, 0.0
    max_timed_crops = TIMED_CROPS_ON_GPU if module.prototypes.is_cuda else TIMED_CROPS
    for stage in stages:
        rng = np.random.default_rng(0)
        rows = stage.sample_batch(rng)
        full_steps[stage.name] = math.ceil(stage.epochs * stage.crop_count / len(rows))
        if stage.epochs:
            module.set_whitening_trainable(stage.trains_whitening)
            timed_rows = rows[:max_timed_crops] if module.encoder else rows
            step_seconds = measure_seconds(partial(_run_trial_step, stage, timed_rows, rng))
            total_seconds += full_steps[stage.name] * step_seconds * len(rows) / len(timed_rows)
    factor = min(max(seconds, 0) / total_seconds, 1) if total_seconds else 1
    return {name: min(steps, max(int(steps * factor), 1)) for name, steps in full_steps.items()}


def _run_trial_step(stage: TrainingStage, rows: np.ndarray, rng: np.random.Generator) -> float:
    """Run a forward and backward pass. `loss.item()` comes last because it synchronizes with the GPU."""
    loss = stage.compute_loss(rows, rng)
    loss.backward()
    return loss.item()
