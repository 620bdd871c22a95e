import numpy as np
import pytest

from trackcore.models.edge_bias import correct_edge_bias


def correct_pixel_box(box, input_size):
    scale = np.tile(input_size, 2)
    return (correct_edge_bias(np.array([box]) / scale, input_size) * scale)[0]


@pytest.mark.parametrize(
    "box, input_size, expected",
    [
        ((100, 108, 140, 203.2), (960, 544), (100, 108, 140, 203.2)),
        ((100, 108, 140, 203.2), (640, 256), (100, 100, 140, 200)),
        ((108, 100, 143.2, 200), (256, 640), (100, 100, 140, 200)),
        ((100, 1, 140, 255), (640, 256), (100, 0, 140, 255)),  # cut off at the top and the bottom
    ],
)
def test_edge_bias_is_removed_along_short_axes_only(box, input_size, expected):
    assert correct_pixel_box(box, input_size) == pytest.approx(expected)
