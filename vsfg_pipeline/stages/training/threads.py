"""Scoped thread limits for torch, BLAS and OpenCV during training."""

from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch
from threadpoolctl import threadpool_limits


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit torch to `count` threads and BLAS to one.

    Use 1 for small matrices: on a loaded machine, thread synchronization makes their operations many times slower.
    """
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def limit_opencv_threads() -> Iterator[None]:
    """Run OpenCV on one thread. Augmentation already processes one view per core."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_count)
