"""The inference runtime for detectors and encoders: OpenVINO on x86 CPUs, CUDA on a GPU, eager torch elsewhere.

Each image is a separate request with batch size 1, so its result never depends on other images.
"""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_digest
from vsfg_pipeline.utils.user_cache import get_cached_directory

if TYPE_CHECKING:
    import torch

    from vsfg_pipeline.models.runtime.cuda_graphs import CudaGraphCache

T = TypeVar("T")
R = TypeVar("R")

_SMALL_IMAGE_BYTES = 448 * 448 * 3
_LOAD_LOCK = threading.Lock()  # torch's tracer and the imports of model libraries are not thread-safe.
_GPU_THREAD = ThreadPoolExecutor(1, "vsfg-gpu")  # A single thread, because cuDNN replans every layer per thread.


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, using all cores. The calling thread prefetches a bounded number of `items`."""
    pool = ThreadPoolExecutor(CPU_COUNT + 1, "vsfg-inference")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * CPU_COUNT + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Runner(ABC):
    """A thread-safe model that is loaded on the first call to `run`."""

    def __init__(self, load: Callable[[], torch.nn.Module]) -> None:
        self._load = load
        self._lock = threading.Lock()

    @abstractmethod
    def run(self, image: np.ndarray) -> np.ndarray:
        """Return the float32 output for one uint8 HWC RGB image, without the batch axis."""

    def map(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the output of `run` for each image, lazily and in order, using all cores."""
        return map_in_threads(self.run, images)

    def quantize(self, ranges: bytes) -> Runner:
        """Return an int8 runner for the activation `ranges`, or `self` if this backend does not benefit."""
        return self


class TorchRunner(Runner):
    def __init__(self, load: Callable[[], torch.nn.Module], device: str, half: bool) -> None:
        super().__init__(load)
        self._device = device
        self._half = half
        self._module: torch.nn.Module | None = None

    def run(self, image: np.ndarray) -> np.ndarray:
        import torch

        with self._lock:  # torch already uses all cores for one image, and detection heads are stateful.
            try:
                output = self._run_forward(image, self._half)
                # float16 overflows in some models, and yields only NaN on some GPUs.
                return self._run_forward(image, False) if self._half and not np.isfinite(output).all() else output
            except torch.OutOfMemoryError as error:
                raise VsfgError(
                    "The GPU has too little free memory. Stop other GPU processes, or set runtime.backend to openvino."
                ) from error

    def _run_forward(self, image: np.ndarray, half: bool) -> np.ndarray:
        import torch

        if self._module is None:
            with _LOAD_LOCK:
                self._module = self._load().eval().to(self._device)
        # Not bfloat16: its 8-bit mantissa would shift box corners by several pixels.
        with torch.inference_mode(), torch.autocast(self._device, torch.float16, half, cache_enabled=False):
            return self._call_module(self._module, torch.tensor(image[None]), half)[0].float().cpu().numpy()

    def _call_module(self, module: torch.nn.Module, images: torch.Tensor, half: bool) -> torch.Tensor:
        return module(images.to(self._device))


class CudaRunner(TorchRunner):
    def __init__(self, load: Callable[[], torch.nn.Module], use_cuda_graphs: bool) -> None:
        super().__init__(load, "cuda", half=True)
        self._use_cuda_graphs = use_cuda_graphs
        self.graph_cache: CudaGraphCache | None = None

    def run(self, image: np.ndarray) -> np.ndarray:
        return _GPU_THREAD.submit(super().run, image).result()

    def _call_module(self, module: torch.nn.Module, images: torch.Tensor, half: bool) -> torch.Tensor:
        from vsfg_pipeline.models.runtime.cuda_graphs import CudaGraphCache

        if not (half and self._use_cuda_graphs):
            return super()._call_module(module, images, half)
        self.graph_cache = self.graph_cache or CudaGraphCache(module)
        return self.graph_cache(images)


def select_gpu(device_index: int) -> None:
    """Set the CUDA device of the calling thread and of the runners' thread. torch stores it per thread."""
    import torch

    torch.cuda.set_device(device_index)
    _GPU_THREAD.submit(torch.cuda.set_device, device_index).result()


class OpenVinoRunner(Runner):
    def __init__(
        self,
        load: Callable[[], torch.nn.Module],
        key: str,
        any_shape: bool,
        transform: Callable[[Any], None] | None = None,
        variant_key: str | None = None,
    ) -> None:
        """`transform` edits the converted model in place.

        If `variant_key` is set, the compiled model is cached on disk. The key must identify `transform`.
        """
        super().__init__(load)
        self._key = key
        self._any_shape = any_shape
        self._transform = transform
        self._variant_key = variant_key
        self._compiled: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def run(self, image: np.ndarray) -> np.ndarray:
        # A shape change costs a third of a small image's inference time, so small and large images use separate models.
        shape_key = *self._get_input_shape(image), image.size < _SMALL_IMAGE_BYTES
        with self._lock:
            if shape_key not in self._compiled:
                with _LOAD_LOCK:
                    self._compiled[shape_key] = self._compile_model(image), []
            model, idle_requests = self._compiled[shape_key]
            request = idle_requests.pop() if idle_requests else model.create_infer_request()
        request.start_async(image[None])
        request.wait()
        output = np.array(request.get_output_tensor().data[0], np.float32)
        idle_requests.append(request)
        return output

    def benefits_from_int8(self, example: np.ndarray) -> bool:
        """Return whether the model has quantizable layers. A timing test would depend on the system load."""
        with _LOAD_LOCK:
            from vsfg_pipeline.models.runtime import quantization

            return bool(quantization.find_linear_layers(self.convert_model(example)))

    def measure_activation_ranges(self, images: Iterable[np.ndarray]) -> bytes:
        """Return the activation statistics over `images`, serialized for `quantize`."""
        from vsfg_pipeline.models.runtime import quantization

        range_runner = OpenVinoRunner(self._load, self._key, self._any_shape, quantization.add_range_outputs)
        minimum, maximum, mean, mean_absolute = np.stack(list(range_runner.map(images)), axis=1)
        return np.stack([minimum.min(0), maximum.max(0), mean.mean(0), mean_absolute.mean(0)]).tobytes()

    @lru_cache(maxsize=2)  # noqa: B019
    def quantize(self, ranges: bytes) -> Runner:
        return OpenVinoRunner(self._load, self._key, self._any_shape, partial(_quantize_model, ranges), ranges.hex())

    def _get_input_shape(self, image: np.ndarray) -> tuple[int, ...]:
        return (-1, -1, 3) if self._any_shape else image.shape

    def _compile_model(self, example: np.ndarray) -> Any:
        from vsfg_pipeline.models.runtime import openvino_cache

        if self._variant_key:
            key = compute_digest(self._key, self._get_input_shape(example), self._variant_key)
            return openvino_cache.compile_cached(key, partial(self._build_transformed_model, example))
        return openvino_cache.compile_uncached(self._build_transformed_model(example))

    def _build_transformed_model(self, example: np.ndarray) -> Any:
        model = self.convert_model(example)
        if self._transform:
            self._transform(model)
        return model

    def convert_model(self, example: np.ndarray) -> Any:
        """Return the uncompiled OpenVINO model for inputs shaped like `example`."""
        import openvino

        from vsfg_pipeline.models.runtime import quantization

        shape = self._get_input_shape(example)
        name = f"openvino/{compute_digest(self._key, shape, openvino.__version__)}"
        directory = get_cached_directory(name, lambda target: self._convert_and_save(shape, example, target))
        try:
            model = openvino.Core().read_model(directory / "model.xml")
        except RuntimeError as error:
            raise VsfgError(
                f"OpenVINO cannot load the converted model in {directory}. Delete that directory and run again, "
                "or set runtime.backend to torch."
            ) from error
        quantization.prune_unused_tokens(model)
        return model

    def _convert_and_save(self, shape: tuple[int, ...], example: np.ndarray, directory: Path) -> None:
        import openvino
        import torch

        print("Preparing a model for this computer. This happens once.", file=sys.stderr, flush=True)
        module, batch = self._load().eval(), torch.tensor(example[None])
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                traced = torch.jit.trace(module, batch, check_trace=False)
                model = openvino.convert_model(traced, example_input=batch, input=[([1, *shape], openvino.Type.u8)])
        except Exception as error:  # The tracer and the converter share no exception type.
            raise VsfgError(f"OpenVINO cannot convert this model: {error}\nSet runtime.backend to torch.") from error
        openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)


def _quantize_model(ranges: bytes, model: Any) -> None:
    from vsfg_pipeline.models.runtime import quantization

    quantization.quantize_linear_layers(np.frombuffer(ranges, np.float32).reshape(4, -1), model)


def compile_model(
    load: Callable[[], torch.nn.Module],
    key: str,
    settings: RuntimeSettings,
    any_shape: bool = False,
    use_cuda_graphs: bool = True,
) -> Runner:
    """Return a runner for the module that `load` builds: uint8 NHWC RGB in, one float tensor out.

    `key` identifies the module's weights and code. OpenVINO converts the module once per input shape, or once in total
    if its trace is valid for `any_shape`, and later starts from the cache without calling `load` or importing torch.
    The CUDA backend captures one CUDA graph per input shape, so disable `use_cuda_graphs` for a module that caches
    tensors by shape.
    """
    backend = select_backend(settings)
    if backend == "openvino":
        # A fixed-shape float model compiles as fast as it loads from the cache.
        return OpenVinoRunner(load, key, any_shape, variant_key="float" if any_shape else None)
    return CudaRunner(load, use_cuda_graphs) if backend == "cuda" else TorchRunner(load, "cpu", half=False)


def select_backend(settings: RuntimeSettings) -> str:
    if settings.backend == "cuda" and not _has_cuda():
        raise VsfgError("runtime.backend is cuda, but torch finds no CUDA GPU. Set runtime.backend to auto.")
    if settings.backend != "auto":
        return settings.backend
    if _has_cuda():
        return "cuda"
    return "openvino" if platform.machine().lower() in ("x86_64", "amd64") else "torch"


def _has_cuda() -> bool:
    """Return whether torch can use CUDA. The driver is checked first, because importing torch takes seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
