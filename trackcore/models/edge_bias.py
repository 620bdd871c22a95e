"""Correcting the boxes that DETR predicts in an input that is smaller than any it was trained on.

Along a short axis, it puts both edges of every box too far right or down: the leading edge by 8 input pixels at a
length of 256, by 4 at 320 and by 1 at 384. That cuts off the head of a small person. The lengths were measured against
its own boxes at 544 pixels, and depend little on the box's size or position.
"""

import numpy as np

from trackcore.arrays import Array

BIASED_MODEL = "facebook/detr-resnet-50"
_AXIS_LENGTHS = (256, 320, 384, 448, 512)  # input pixels
_LEADING_EDGE_BIASES = (8.0, 4.0, 1.4, 0.5, 0.0)  # input pixels, of the left or top edge
_TRAILING_EDGE_RATIO = 0.4  # the right or bottom edge's bias, as a fraction of the leading edge's
_BORDER_MARGIN = 2  # input pixels; a trailing edge this near the border is cut off by it, and stays there


def correct_edge_bias(boxes: Array, input_size: tuple[int, int]) -> Array:
    """Return corrected (n, 4) xyxy boxes. They are in fractions of an input of `input_size` (width, height)."""
    biases = np.interp(input_size, _AXIS_LENGTHS, _LEADING_EDGE_BIASES) / input_size
    leading_edges = np.maximum(boxes[:, :2] - biases, np.minimum(boxes[:, :2], 0))
    is_inside = boxes[:, 2:] < 1 - np.divide(_BORDER_MARGIN, input_size)
    trailing_edges = np.where(is_inside, boxes[:, 2:] - _TRAILING_EDGE_RATIO * biases, boxes[:, 2:])
    return np.hstack([leading_edges, trailing_edges])
