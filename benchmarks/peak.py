"""Compares the encoder's and the detector's throughput with OpenVINO's peak matrix-multiply throughput on this CPU.

python -m benchmarks.peak
"""

import math
import time
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import numpy as np
import openvino
import torch
from PIL import Image

from benchmarks.measurement import DATA_DIRECTORY, YOLO_WEIGHTS, ResultRow, run_benchmarks
from testkit.labelled_frames import read_portraits, sample_frames
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.detection.calibration import YOLO
from vsfg_pipeline.models.detection.network import load_detection_network
from vsfg_pipeline.models.runtime.backends import OpenVinoRunner, Runner, compile_model

TRIAL_SECONDS = 0.5
TRIAL_COUNT = 3
ROW_COUNT, WIDTH, LAYER_COUNT = 768, 768, 16


class MatmulStack(torch.nn.Module):
    """Only matrix multiplications, with weights small enough to stay in the CPU cache."""

    def __init__(self) -> None:
        super().__init__()
        layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYER_COUNT)]
        for layer in layers:
            torch.nn.init.orthogonal_(layer.weight)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images.flatten(2).float()).mean(1)


def count_operations(runner: OpenVinoRunner, image: np.ndarray) -> int:
    """Count the multiplications and additions in the model's MatMul, convolution and attention nodes."""
    model, total = runner.convert_model(image), 0
    model.reshape([1, *image.shape])
    for node in model.get_ordered_ops():
        match node.get_type_name():
            case "MatMul":
                terms = node.input_value(0).shape[-2 if node.get_attributes()["transpose_a"] else -1]
            case "Convolution" | "GroupConvolution":
                terms = math.prod(node.input_value(1).shape) // node.output(0).shape[1]
            case "ScaledDotProductAttention":
                terms = 2 * node.input_value(1).shape[-2]
            case _:
                continue
        total += 2 * terms * math.prod(node.output(0).shape)
    return total


def measure_images_per_second(runner: Runner, image: np.ndarray) -> float:
    """Return the best rate of `TRIAL_COUNT` trials, using all cores."""

    def measure_rate(count: int) -> float:
        start_time = time.perf_counter()
        return sum(1 for _ in runner.map(repeat(image, count))) / (time.perf_counter() - start_time)

    measure_rate(8)  # Compiles the model.
    count = 8 * math.ceil(measure_rate(8) * TRIAL_SECONDS / 8)
    return max(measure_rate(count) for _ in range(TRIAL_COUNT))


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    lake = init_workspace(directory / "lake", assignments=["detector.weights=none", "runtime.backend=openvino"])
    runtime, photo = lake.settings.runtime, sample_frames(read_portraits(DATA_DIRECTORY), 1)[0].path
    native_precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    encoder = registry.load_model(lake, registry.get_serving_model(lake)).network
    detector = load_detection_network(str(YOLO_WEIGHTS), runtime)
    frame = np.asarray(Image.open(photo).convert("RGB").resize((1024, 768)))

    def measure_runner(runner: Runner, image: np.ndarray, int8: bool) -> tuple[float, float]:
        """Return the milliseconds per image and the throughput in Gop/s."""
        assert isinstance(runner, OpenVinoRunner)
        rate = measure_images_per_second(
            runner.quantize(runner.measure_activation_ranges([image])) if int8 else runner, image
        )
        return 1000 / rate, rate * count_operations(runner, image) / 1e9

    matmul_runner = compile_model(MatmulStack, f"products {WIDTH} {LAYER_COUNT}", runtime)
    assert isinstance(matmul_runner, OpenVinoRunner)
    noise = np.random.default_rng(0).integers(0, 256, (ROW_COUNT, WIDTH // 3, 3), np.uint8)
    peaks = {
        int8: measure_runner(matmul_runner, noise, int8)[1] for int8 in {False, matmul_runner.benefits_from_int8(noise)}
    }
    crop = encoder.prepare_input(photo.read_bytes())
    for name, runner, image, int8 in (
        *(("The encoder", encoder.pooled, crop, int8) for int8 in sorted(peaks)),
        ("YOLO11n on a trap frame", detector.runner, detector.resize_input(frame, YOLO.side), False),
        ("YOLO11n on a portrait", detector.runner, detector.resize_input(frame, YOLO.coarse_side), False),
    ):
        latency_ms, throughput = measure_runner(runner, image, int8)
        yield ResultRow(
            f"{name} in {'int8' if int8 else native_precision}, against the matrix-multiply peak",
            "",
            f"{peaks[int8]:,.0f} Gop/s",
            f"{latency_ms:.1f} ms, {throughput:,.0f} Gop/s, {throughput / peaks[int8]:.0%}",
            True,
        )


if __name__ == "__main__":
    run_benchmarks(run_benchmark)
