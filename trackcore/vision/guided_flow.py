"""Sparse optical flow that corrects the motion model's prediction, and ignores occluded points.

It propagates tracks over the long gaps of an adaptive detector interval, in which a box would otherwise follow
whoever passes in front of it.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel, kernel
from trackcore.vision.grey_kernels import apply_box_blur, get_read_only_view
from trackcore.vision.images import WORKING_WIDTH, get_image_size, resize_to_grey
from trackcore.vision.sparse_flow import MAX_WORKING_WIDTH

# Each box is resampled to a patch of one size, so that the flow's window covers the same part of every person, and
# the cost depends on the number of boxes instead of the image's size.
_PATCH_SIZE = (48, 64)  # width, height
_PATCH_STRIDE = (0, _PATCH_SIZE[1])  # The patches are stacked vertically.
_BOX_SIZE_IN_PATCH = (48, 72)  # at most; the legs are outside the patch
_PATCH_CENTRE = (0.5, 0.32)  # in fractions of the box
_POINTS = np.array([(x, y) for y in (0.1, 0.2, 0.3, 0.4, 0.5) for x in (0.33, 0.5, 0.67)])  # on the head and torso
_MIN_POINT_COUNT = 4
_MIN_EIGENVALUE = 0.002  # a gradient of 1.4 grey levels a pixel; on plainer clothes the flow follows the noise
_FLOW_WEIGHT = 0.8  # against the prediction; the background and swinging arms bias the flow

type _Size = tuple[float, float]  # width, height


def shift_boxes_by_guided_flow(
    boxes: Array, predicted_shifts: Array, previous_image: ArrayLike, image: ArrayLike, frame_width: int | None
) -> Array:
    """Return the boxes in `image`. One with too few visible, textured points moves by its prediction alone.

    Args:
        boxes: (n, 4) xyxy in `previous_image`; at least one.
        predicted_shifts: (n, 2), including the camera's motion.
        previous_image: An RGB array or a LazyImage.
        image: The same, for the next frame.
        frame_width: The images' width in the boxes' coordinates, if that differs.

    Raises:
        InvalidInputError: An image is corrupt.
    """
    boxes = np.ascontiguousarray(boxes, float)
    width, height = get_image_size(image)
    frame_width = frame_width or width
    centres, steps, points, patch_points = _compute_patch_geometry(boxes)
    has_only_large_boxes = min(steps.tolist()) >= frame_width / WORKING_WIDTH
    working_width = min(width, WORKING_WIDTH if has_only_large_boxes else MAX_WORKING_WIDTH)
    working_height = max(1, round(height * working_width / width))
    scale = working_width / frame_width
    previous_grey = get_read_only_view(resize_to_grey(previous_image, (working_width, working_height)))
    grey = get_read_only_view(resize_to_grey(image, (working_width, working_height)))
    moved_points, status, _ = cv2.calcOpticalFlowPyrLK(
        _sample_patches(previous_grey, centres, steps, scale),
        _sample_patches(grey, centres + predicted_shifts, steps, scale),
        patch_points,
        patch_points.copy(),
        winSize=(7, 7),
        maxLevel=2,
        minEigThreshold=_MIN_EIGENVALUE,
    )
    flows = (moved_points - patch_points).reshape(points.shape)
    frame_size = (working_width / scale, working_height / scale)
    corrections = _compute_median_flows(flows, status.reshape(len(boxes), -1), points, boxes, frame_size)
    shifts = predicted_shifts + _FLOW_WEIGHT * (corrections * steps[:, None])
    return np.asarray(boxes + np.concatenate([shifts, shifts], axis=1))


@allocating_kernel
def _compute_patch_geometry(boxes: Array) -> tuple[Array, Array, Array, Array]:
    """Return the geometry of the (n, 4) boxes' patches.

    Returns:
        The (n, 2) centres, the (n,) box pixels per patch pixel, and the points to track: as (n, point count, 2) in the
        boxes' coordinates, and as (n * point count, 2) in the stacked patches.
    """
    centres = np.empty((len(boxes), 2))
    steps = np.empty(len(boxes))
    points = np.empty((len(boxes), len(_POINTS), 2))
    patch_points = np.empty((len(boxes) * len(_POINTS), 2), np.float32)
    for box_index in range(len(boxes)):
        size = (max(boxes[box_index, 2] - boxes[box_index, 0], 1), max(boxes[box_index, 3] - boxes[box_index, 1], 1))
        step = max(size[0] / _BOX_SIZE_IN_PATCH[0], size[1] / _BOX_SIZE_IN_PATCH[1])
        steps[box_index] = step
        for axis in range(2):
            centres[box_index, axis] = boxes[box_index, axis] + _PATCH_CENTRE[axis] * size[axis]
            patch_centre = _PATCH_SIZE[axis] / 2 + box_index * _PATCH_STRIDE[axis]
            for point_index in range(len(_POINTS)):
                offset = (_POINTS[point_index, axis] - _PATCH_CENTRE[axis]) * size[axis]
                points[box_index, point_index, axis] = centres[box_index, axis] + offset
                patch_points[box_index * len(_POINTS) + point_index, axis] = patch_centre + offset / step
    return centres, steps, points, patch_points


@allocating_kernel
def _sample_patches(grey: Array, centres: Array, steps: Array, scale: float) -> Array:
    """Return the blurred patches, stacked. `scale` is `grey`'s pixels per pixel of `centres` and `steps`."""
    width, height = _PATCH_SIZE
    patches = np.empty((len(centres) * height, width), np.uint8)
    columns = np.empty(width, np.uint32)
    column_weights = np.empty(width, np.float32)
    for box_index in range(len(centres)):
        step = steps[box_index] * scale
        for column in range(width):
            x = centres[box_index, 0] * scale + step * (column - width / 2)
            columns[column], column_weights[column] = _split_coordinate(x, grey.shape[1])
        for row in range(height):
            top, row_weight = _split_coordinate(centres[box_index, 1] * scale + step * (row - height / 2), len(grey))
            upper_row = grey[top]
            lower_row = grey[min(top + 1, len(grey) - 1)]
            for column in range(width):
                upper = _interpolate_row(upper_row, columns[column], column_weights[column])
                lower = _interpolate_row(lower_row, columns[column], column_weights[column])
                patches[box_index * height + row, column] = upper + row_weight * (lower - upper) + np.float32(0.5)
    return apply_box_blur(patches)


@kernel
def _split_coordinate(coordinate: float, size: int) -> tuple[int, np.float32]:
    """Return the pixel before `coordinate` and the weight of the next one. The border is replicated, and NaN is 0."""
    coordinate = min(coordinate, size - 1) if coordinate > 0 else 0.0
    return int(coordinate), np.float32(coordinate - int(coordinate))


@kernel
def _interpolate_row(row: Array, column: np.uint32, next_weight: np.float32) -> np.float32:
    level = np.float32(row[column])
    return level + next_weight * (np.float32(row[np.uint32(column + (next_weight > 0))]) - level)


@kernel
def _is_point_visible(x: float, y: float, box_index: int, boxes: Array, frame_size: _Size) -> bool:
    """Return whether a point of boxes[box_index] is in the frame, and in no box with a lower bottom."""
    for index in range(len(boxes)):
        is_in_front = boxes[index, 3] > boxes[box_index, 3]
        if is_in_front and boxes[index, 0] < x < boxes[index, 2] and boxes[index, 1] < y < boxes[index, 3]:
            return False
    return 0 <= x < frame_size[0] and 0 <= y < frame_size[1]


@allocating_kernel
def _compute_median_flows(flows: Array, status: Array, points: Array, boxes: Array, frame_size: _Size) -> Array:
    """Return each box's (n, 2) median flow over its tracked, visible points, or zeros if there are too few.

    `flows` and `points` are (n, point count, 2), and `status` is (n, point count), with 1 for a tracked point.
    """
    medians = np.zeros((len(boxes), 2), np.float32)
    sorted_flows = np.empty((2, flows.shape[1]), np.float32)
    for box_index in range(len(boxes)):
        count = 0
        for point_index in range(flows.shape[1]):
            x, y = points[box_index, point_index]
            if status[box_index, point_index] == 1 and _is_point_visible(x, y, box_index, boxes, frame_size):
                for axis in range(2):
                    _insert_sorted(sorted_flows[axis], count, flows[box_index, point_index, axis])
                count += 1
        if count >= _MIN_POINT_COUNT:
            for axis in range(2):
                medians[box_index, axis] = (sorted_flows[axis, (count - 1) // 2] + sorted_flows[axis, count // 2]) / 2
    return medians


@kernel
def _insert_sorted(values: Array, count: int, value: float) -> None:
    """Insert `value` among the first `count` values. numba's own sort would add seconds to the first compilation."""
    index = count
    while index > 0 and values[index - 1] > value:
        values[index] = values[index - 1]
        index -= 1
    values[index] = value
