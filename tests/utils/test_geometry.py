"""IoU of single boxes and of arrays."""

import numpy as np
import pytest

from vsfg_pipeline.utils.geometry import Box, compute_pairwise_iou


def test_scalar_and_array_iou_have_the_expected_values():
    box = Box(0.0, 0.0, 0.5, 0.5)
    others = [box, Box(0.25, 0.0, 0.5, 0.5), Box(0.6, 0.6, 0.2, 0.2), Box(0.1, 0.1, 0.0, 0.0)]
    expected = pytest.approx([1, 1 / 3, 0, 0])
    assert [box.compute_iou(other) for other in others] == expected
    assert compute_pairwise_iou(np.array([box] * 4), np.array(others)).tolist() == expected
    assert compute_pairwise_iou(np.array(others), np.array(box)).tolist() == expected
    assert others[-1].compute_iou(others[-1]) == 0
