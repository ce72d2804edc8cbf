"""Compiles OpenVINO models, with a disk cache for those whose compilation would dominate a cold search."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino
from openvino import CompiledModel, Model

from vsfg_pipeline.models.runtime import quantization
from vsfg_pipeline.utils.hashing import compute_digest, compute_file_digest
from vsfg_pipeline.utils.user_cache import get_cached_directory

COMPILE_OPTIONS = {
    "PERFORMANCE_HINT": "THROUGHPUT",
    "ENABLE_CPU_PINNING": False,  # Pinned threads would contend with those of other models and processes.
    "CPU_RUNTIME_CACHE_CAPACITY": 1000,  # Kernels for about 16 input shapes, at 12 MB per shape.
}
BLOB_FILENAME = "compiled.blob"

# OpenVINO's bindings deadlock if two threads perform the first tensor read concurrently, so do it on import.
_ = openvino.Tensor(openvino.Type.u8, [1]).data


def compile_uncached(model: Model) -> CompiledModel:
    return openvino.Core().compile_model(model, "CPU", COMPILE_OPTIONS)


def compile_cached(key: str, build_model: Callable[[], Model]) -> CompiledModel:
    """Compile `build_model()`, cached by `key` and by CPU features because computers can share a cache."""
    core = openvino.Core()
    cpu = np.show_config("dicts")["SIMD Extensions"], core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    cache_key = compute_digest(
        key,
        cpu,
        quantization.supports_int32_accumulation(),
        openvino.__version__,
        compute_file_digest(Path(quantization.__file__)),
    )
    directory = get_cached_directory(
        f"openvino/{cache_key}",
        lambda target: (target / BLOB_FILENAME).write_bytes(compile_uncached(build_model()).export_model().getvalue()),
    )
    return core.import_model((directory / BLOB_FILENAME).read_bytes(), "CPU", COMPILE_OPTIONS)
