"""Code paths that need an NVIDIA GPU."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from testkit.workspace import create_test_lake, run_pipeline
from tests.models.runtime.test_backends import TORCH, OverflowingModule, SmallModule, generate_images
from tests.stages.training.conftest import configure_lake
from tests.stages.training.support import create_trainer
from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.models.detection.network import load_detection_network
from vsfg_pipeline.models.runtime.backends import compile_model
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training import loop, trainer
from vsfg_pipeline.utils.errors import VsfgError

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]

CUDA = RuntimeSettings(backend="cuda")
TUNING_SETTINGS = {
    "tune": "blocks",
    "stage1.epochs": 4,
    "stage1.batch_size": 32,
    "gradient_norm": 1,
    "weight_average": 0.9,
}


class SynchronizingModule(SmallModule):
    def forward(self, images):
        return super().forward(images) * images.max().item() / 255


@pytest.mark.parametrize(
    ("module", "graph_count"), [(SynchronizingModule, 0), (SmallModule, 2), (OverflowingModule, 2)]
)
def test_results_match_cpu_in_any_order(module, graph_count):
    images = [*generate_images(9), *generate_images(3, (64, 32, 3)), np.full((32, 48, 3), 255, np.uint8)] * 3
    runner = compile_model(module, "small", CUDA)
    mapped_results = list(runner.map(images))
    np.testing.assert_allclose(
        mapped_results, list(compile_model(module, "small", TORCH).map(images)), rtol=0.01, atol=0.002
    )
    assert np.array_equal([runner.run(image) for image in reversed(images)], mapped_results[::-1])
    assert len(runner.graph_cache.graphs) == graph_count
    assert torch.rand(3, device="cuda").sum().item() > 0  # A failed capture would leave the generator unusable.


def test_yolo_captures_one_graph_per_shape(shared_data):
    gpu_network, cpu_network = (
        load_detection_network(str(shared_data / "weights" / "yolo11n.pt"), settings) for settings in (CUDA, TORCH)
    )
    photos = sorted((shared_data / "cub-30" / "images").glob("*/*.jpg"))[:2]
    views = [
        gpu_network.resize_input(np.asarray(Image.open(photo).convert("RGB")), side)
        for photo in photos * 2
        for side in (320, 640)
    ]
    for actual, expected in zip(gpu_network.runner.map(views), cpu_network.runner.map(views), strict=True):
        top_indices = expected[4:].max(axis=0).argsort()[-5:]
        np.testing.assert_allclose(actual[:, top_indices], expected[:, top_indices], atol=0.03)
    assert len(gpu_network.runner.graph_cache.graphs) == len({view.shape for view in views})


@pytest.fixture(scope="module")
def cpu_built_lake(tmp_path_factory):
    photo_directory = tmp_path_factory.mktemp("drawn") / "birds"
    for name in SPECIES:
        for index, sex in enumerate(["male", "female"] * 10):
            draw_photo(photo_directory / name / f"{index}.jpg", name, index, sex=sex)
    lake = create_test_lake(tmp_path_factory.mktemp("cpu"), "runtime.backend=torch")
    lake.batches.add(photo_directory, folder_labels=True)
    run_pipeline(lake)
    return configure_lake(lake, "runtime.backend=cuda")


def create_tuning_trainer(lake, **changes):
    shutil.rmtree(lake.layout.cache / "checkpoints", ignore_errors=True)
    return create_trainer(lake, open_snapshot(lake).read_table("training_set.examples"), TUNING_SETTINGS | changes)


def test_lake_built_on_cpu_is_not_stale(cpu_built_lake):
    assert not run_pipeline(cpu_built_lake)


def test_interrupted_stage_resumes_in_worker_with_same_loss_curve(cpu_built_lake, monkeypatch):
    """Resume in a single worker, because NCCL needs one GPU per process."""
    uninterrupted = create_tuning_trainer(cpu_built_lake)
    curve = uninterrupted.train_stage("stage1")
    assert uninterrupted.module.prototypes.is_cuda

    steps, real_step = [], loop._TrainingState.step

    def interrupt_after_two_steps(*arguments):
        if len(steps) == 2:
            raise KeyboardInterrupt
        steps.append(real_step(*arguments))

    def train_in_one_worker(layout, task, *rest, real=trainer.train_in_processes):
        real(
            layout,
            task.model_copy(update={"settings": task.settings.model_copy(update=single_process_settings)}),
            *rest,
        )

    single_process_settings = {"training": uninterrupted.settings}
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop._TrainingState, "step", interrupt_after_two_steps)
    monkeypatch.setattr(trainer, "train_in_processes", train_in_one_worker)
    distributed = create_tuning_trainer(cpu_built_lake, processes=2)
    with pytest.raises(KeyboardInterrupt):
        create_tuning_trainer(cpu_built_lake).train_stage("stage1")
    np.testing.assert_allclose(distributed.train_stage("stage1"), curve, rtol=0.05, atol=0.01)


def test_more_processes_than_gpus_raises(cpu_built_lake):
    with pytest.raises(VsfgError, match=r"training\.processes"):
        create_tuning_trainer(cpu_built_lake, processes=torch.cuda.device_count() + 1).train_stage("stage1")


def test_out_of_memory_is_reported_and_recoverable(cpu_built_lake):
    training, runner = (
        create_tuning_trainer(cpu_built_lake, **{"stage1.batch_size": 64}),
        compile_model(SmallModule, "small", CUDA),
    )
    (image,) = generate_images(1, (2048, 2048, 3))
    assert training.module.prototypes.is_cuda
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(VsfgError, match="batch_size"):
            training.train_stage("stage1")
        with pytest.raises(VsfgError, match="too little free memory"):
            runner.run(image)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert np.isfinite(runner.run(image)).all()
