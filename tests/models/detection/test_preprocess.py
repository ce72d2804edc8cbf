"""Detection of the camera's info bars."""

import numpy as np
import pytest
from PIL import Image

from vsfg_pipeline.models.detection.preprocess import find_scene_bounds
from vsfg_pipeline.utils.geometry import FULL_FRAME


@pytest.mark.parametrize(
    ("photo", "top", "bottom"),
    [("nest-cameras/owls/R59/20190822/RCNX1998.JPG", 0.022, 0.978), ("trap-cards/peru/SDZG173/EK000022.JPG", 0, 0.959)],
)
def test_scene_bounds_exclude_black_and_white_info_bars(shared_data, photo, top, bottom):
    bounds = find_scene_bounds(np.asarray(Image.open(shared_data / photo).reduce(2)))
    assert (bounds.y, bounds.y + bounds.h) == pytest.approx((top, bottom), abs=0.005)


@pytest.mark.parametrize("shade", [0, 255])
def test_dark_or_white_background_is_not_an_info_bar(shade):
    pixels = np.full((600, 800, 3), shade, np.uint8)
    pixels[10:40, 100:160] = 120
    assert find_scene_bounds(pixels) == FULL_FRAME
