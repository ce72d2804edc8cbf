"""The optimization loop, with warm-up, gradient clipping, weight averaging and resumable checkpoints."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vsfg_pipeline.config.training import TrainingSettings
from vsfg_pipeline.stages.training.checkpoints import Checkpoint, CheckpointState
from vsfg_pipeline.stages.training.embedding_module import EmbeddingModule
from vsfg_pipeline.stages.training.torchrun import collectives
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.progress import track_progress

CHECKPOINT_SECONDS = 30.0
CURVE_POINTS = 25
ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")

LossCurve = list[tuple[int, float]]


@dataclass(frozen=True)
class TrainingStage:
    name: str
    sample_batch: Callable[[np.random.Generator], np.ndarray]
    """Returns the row indices of one batch."""
    compute_loss: Callable[[np.ndarray, np.random.Generator], Tensor]
    crop_count: int
    """The number of crops that batches are sampled from, which defines one epoch."""
    epochs: float
    head_lr: float
    backbone_lr: float
    trains_whitening: bool = False


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Convert `torch.OutOfMemoryError` to a `VsfgError` that names the settings to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise VsfgError(
            "The GPU has too little free memory to train. Stop other GPU processes, set training.tune to head, or "
            "lower training.stage1.batch_size and training.stage2.species_per_batch (or training.distil.batch_size)."
        ) from error


@translate_out_of_memory()
def run_training_loop(
    module: EmbeddingModule, stage: TrainingStage, steps: int, settings: TrainingSettings, checkpoint: Checkpoint
) -> LossCurve:
    """Train `module` for `steps` steps, load the averaged weights into it and return the loss curve.

    Each step's generator is seeded by `settings.seed` and the step index, so a resumed run equals an uninterrupted one.
    """
    module.set_whitening_trainable(stage.trains_whitening)
    decay = min(settings.weight_average, max(1 - 5 / max(steps, 1), 0))
    state = _TrainingState(module, settings.gradient_norm, decay)
    state.restore(checkpoint.load())
    remaining_steps = range(len(state.losses), steps)
    saved_at = time.monotonic()
    for step in _track_steps(remaining_steps, stage.name):
        multiplier = compute_lr_multiplier(step, steps, settings.warmup_steps)
        rng = np.random.default_rng([settings.seed, step, *stage.name.encode()])
        state.step(
            stage.compute_loss(stage.sample_batch(rng), rng), stage.head_lr * multiplier, stage.backbone_lr * multiplier
        )
        if step == steps - 1:
            state.apply_average()
        if collectives.is_main_process() and (step == steps - 1 or time.monotonic() - saved_at > CHECKPOINT_SECONDS):
            checkpoint.save(state.to_checkpoint_state())
            saved_at = time.monotonic()
    spans = np.array_split(np.arange(steps), min(steps, CURVE_POINTS)) if steps else []
    return [(int(span[-1]) + 1, round(float(np.take(state.losses, span).mean()), 4)) for span in spans]


def count_completed_steps(checkpoint: Checkpoint) -> int:
    return len(state["curve"]["losses"]) if (state := checkpoint.load()) else 0


def compute_lr_multiplier(step: int, steps: int, warmup: int) -> float:
    """Return the schedule's factor: linear warm-up over at most `steps // 10` steps, then cosine decay to zero."""
    warmup = min(warmup, steps // 10)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class _TrainingState:
    """The state that steps modify and a checkpoint stores: weights, their moving average, optimizer state, losses."""

    def __init__(self, module: EmbeddingModule, gradient_norm: float, decay: float) -> None:
        self._module, self._gradient_norm, self._decay = module, gradient_norm, decay
        self._parameters = module.get_trainable_parameters()
        backbone = [value for name, value in self._parameters.items() if name.startswith("encoder.")]
        head = [value for name, value in self._parameters.items() if not name.startswith("encoder.")]
        self._optimizer = torch.optim.AdamW([{"params": head}, {"params": backbone}])
        self._average = {name: value.detach().clone() for name, value in self._parameters.items()}
        self.losses: list[float] = []

    def step(self, loss: Tensor, *rates: float) -> None:
        if not loss.isfinite():
            raise VsfgError(
                "Training diverged: the loss is not finite. Lower the learning rates under `training`. "
                "The serving model is unchanged."
            )
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        self._optimizer.zero_grad()
        loss.backward()
        collectives.average_gradients(self._parameters.values())
        if self._gradient_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._gradient_norm)
        self._optimizer.step()
        for name, value in self._parameters.items():
            self._average[name].lerp_(value.detach(), 1 - self._decay)
        self.losses.append(loss.item())

    def apply_average(self) -> None:
        """Replace the weights with their moving average, and drop the state that the final checkpoint does not need."""
        self._module.load_state_dict(self._average, strict=False)
        self._average.clear()
        self._optimizer.state.clear()

    def to_checkpoint_state(self) -> CheckpointState:
        moments = {name: self._optimizer.state.get(value) for name, value in self._parameters.items()}
        return {
            "weights": self._module.export_weights(),
            "average": self._average,
            "curve": {"losses": torch.tensor(self.losses)},
            **{key: {name: values[key] for name, values in moments.items() if values} for key in ADAM_STATE_KEYS},
        }

    def restore(self, state: CheckpointState) -> None:
        if not state:
            return
        self._module.load_state_dict(state["weights"], strict=False)
        self.losses = state["curve"]["losses"].tolist()
        for name, value in state.get("average", {}).items():
            self._average[name].copy_(value)
        for name, count in state.get("step", {}).items():
            weight = self._parameters[name]
            moments = {key: torch.empty_like(weight).copy_(state[key][name]) for key in ADAM_STATE_KEYS[1:]}
            self._optimizer.state[weight] = {"step": count, **moments}  # AdamW keeps `step` on the CPU.


def _track_steps(steps: range, name: str) -> Iterable[int]:
    return track_progress(steps, f"Training, {name}", len(steps), "step") if collectives.is_main_process() else steps
