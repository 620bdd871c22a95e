"""Which parts of a detection's box show somebody else."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import compute_iou, get_box
from trackcore.kernels.jit import kernel

MIN_OCCLUDER_SCORE = 0.5
OCCLUDED_WEIGHT = 0.1  # of a pixel or a cell in an embedding
_MAX_OCCLUDER_IOU = 0.7  # A box that overlaps more may be a duplicate of the same person.


@kernel
def is_occluder(detections: Array, row: int, other_row: int) -> bool:
    """Return whether detections[other_row] is a person who stands in front of detections[row], and overlaps it."""
    box = get_box(detections, row)
    other = get_box(detections, other_row)
    is_in_front = other[3] > box[3] and detections[other_row, 4] >= MIN_OCCLUDER_SCORE
    return bool(is_in_front and 0 < compute_iou(box, other) < _MAX_OCCLUDER_IOU)


def compute_visibility(
    image: Array, detections: Array, rows: Array, instance_map: Array, grid_shape: tuple[int, int]
) -> Array:
    """Return (len(rows), *grid_shape) float32 weights for the cells of detections[rows], which overlap `image`.

    A cell has OCCLUDED_WEIGHT under another detection's mask or, where there is no mask, under a box in front, and else
    1. See DetectionEmbedder for the other arguments.
    """
    weights = np.ones((len(rows), *grid_shape), np.float32)
    _mark_occluded_cells(detections, rows, instance_map, image.shape[1], image.shape[0], weights)
    return weights


@kernel
def _mark_occluded_cells(
    detections: Array, rows: Array, instance_map: Array, width: int, height: int, weights: Array
) -> None:
    _, grid_height, grid_width = weights.shape
    for index, row in enumerate(rows):
        left, top, right, bottom = get_box(detections, row)
        left = max(left, 0.0)
        top = max(top, 0.0)
        cell_width = (min(right, width) - left) / grid_width
        cell_height = (min(bottom, height) - top) / grid_height
        for other_row in range(len(detections)):
            if not is_occluder(detections, row, other_row):
                continue
            other = get_box(detections, other_row)
            for cell_y, cell_x in np.ndindex(grid_height, grid_width):
                x = left + (cell_x + 0.5) * cell_width
                y = top + (cell_y + 0.5) * cell_height
                if other[0] < x < other[2] and other[1] < y < other[3]:
                    weights[index, cell_y, cell_x] = OCCLUDED_WEIGHT
        for cell_y, cell_x in np.ndindex(grid_height if len(instance_map) else 0, grid_width):
            owner = instance_map[int(top + (cell_y + 0.5) * cell_height), int(left + (cell_x + 0.5) * cell_width)]
            if owner >= 0:
                weights[index, cell_y, cell_x] = 1.0 if owner == row else OCCLUDED_WEIGHT
