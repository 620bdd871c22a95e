import numpy as np
import pytest

from trackcore.vision.embeddings import NO_INSTANCE_MAP
from trackcore.vision.visibility import compute_visibility

IMAGE = np.zeros((100, 100, 3), np.uint8)
PERSON = [20, 20, 60, 60, 0.9, 0]
IN_FRONT = [40, 30, 80, 90, 0.9, 0]


def get_visible_cells(detections, instance_map=NO_INSTANCE_MAP):
    """Of the first detection, in a grid of four rows and two columns."""
    weights = compute_visibility(IMAGE, np.float32(detections), np.arange(1), instance_map, (4, 2))
    return (weights[0] == 1).astype(int).tolist()


def test_box_in_front_occludes_the_cells_that_it_covers():
    assert get_visible_cells([PERSON, IN_FRONT]) == [[1, 1], [1, 0], [1, 0], [1, 0]]


@pytest.mark.parametrize(
    "other",
    [[40, 10, 80, 55, 0.9, 0], [40, 30, 80, 90, 0.3, 0], [21, 21, 61, 61, 0.9, 0], [np.nan, 30, 80, 90, 0.9, 0]],
    ids=["behind", "low score", "duplicate", "NaN"],
)
def test_other_box_occludes_nothing(other):
    assert np.all(get_visible_cells([PERSON, other]))


def test_masks_override_boxes():
    instance_map = np.full(IMAGE.shape[:2], -1, np.int16)
    instance_map[30:40] = 0
    instance_map[50:60] = 1
    assert get_visible_cells([PERSON, IN_FRONT], instance_map) == [[1, 1], [1, 1], [1, 0], [0, 0]]


def test_cells_of_a_box_beyond_the_image_span_its_visible_part():
    instance_map = np.full(IMAGE.shape[:2], -1, np.int16)
    instance_map[75:, 50:] = 1
    assert get_visible_cells([[-500, -500, 900, 900, 0.9, 0]], instance_map) == [[1, 1], [1, 1], [1, 1], [1, 0]]
