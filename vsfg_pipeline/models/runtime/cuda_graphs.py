"""Captures and replays CUDA graphs. Python launches an image's hundreds of kernels slower than a GPU runs them."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

MAX_GRAPHS = 100  # Each graph holds its input and output in GPU memory.
_get_stream = cache(torch.cuda.Stream)  # One shared stream: cuBLAS retains a workspace for every stream it has used.


class CudaGraphCache:
    """Captures one CUDA graph of `forward` per input shape. Not thread-safe; the next call overwrites the output."""

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        self._forward = forward
        self._pool = torch.cuda.graph_pool_handle()
        self._is_capturable = True
        self.graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape not in self.graphs and self._is_capturable and len(self.graphs) < MAX_GRAPHS:
            self._capture_graph(images.cuda())
        if images.shape not in self.graphs:
            return self._forward(images.cuda())
        graph, static_input, output = self.graphs[images.shape]
        static_input.copy_(images)
        graph.replay()
        return output

    def _capture_graph(self, static_input: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # Tensors that `forward` creates, such as YOLO's anchors, must be created on the GPU.
            with torch.cuda.stream(_get_stream()), static_input.device:
                self._forward(static_input)  # Warm-up: libraries select their kernels on the first call.
                with _capture_into(graph, self._pool):
                    output = self._forward(static_input)
            self.graphs[static_input.shape] = graph, static_input, output
        except torch.OutOfMemoryError:
            self._pool = torch.cuda.graph_pool_handle()  # A memory pool is freed with its last graph.
            raise
        except (RuntimeError, TypeError):  # The model synchronizes with the CPU, so it must run eagerly.
            self._is_capturable = False
        torch.cuda.synchronize()


@contextmanager
def _capture_into(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture into `graph`, with garbage collection disabled and synchronization raising an error.

    CUDA invalidates a capture that synchronizes or frees a graph, and torch does not recover from that.
    """
    with warnings.catch_warnings(action="ignore"):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        gc.disable()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
            graph.capture_end()
            gc.enable()
