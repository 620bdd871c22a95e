"""Propagating boxes from one frame to the next by sparse optical flow."""

import cv2
import numpy as np

from trackcore.arrays import Array

MAX_WORKING_WIDTH = 960  # pixels
_MIN_TRACKED_RATIO = 0.5
# (x, y) in fractions of the box. The torso is more rigid than the legs.
_TORSO_POINTS = np.array([(x, y) for y in (0.12, 0.25, 0.38, 0.5) for x in (0.35, 0.5, 0.65)])


def shift_boxes_by_flow(boxes: Array, previous_image: Array, image: Array) -> Array:
    """Move each of the (n, 4) boxes by the median flow of its points. A box that loses most of them becomes NaN."""
    scale = min(1.0, MAX_WORKING_WIDTH / image.shape[1])
    previous_grey = _convert_to_working_image(previous_image, scale)
    grey = _convert_to_working_image(image, scale)
    origins = boxes[:, None, :2]
    sizes = boxes[:, None, 2:] - origins
    points = ((origins + _TORSO_POINTS * sizes) * scale).astype(np.float32)  # (n, point count, 2)
    flat_points = points.reshape(-1, 1, 2)
    moved_points, status, _ = cv2.calcOpticalFlowPyrLK(
        previous_grey, grey, flat_points, flat_points.copy(), winSize=(11, 11), maxLevel=2
    )
    shifts = np.median(moved_points.reshape(points.shape) - points, axis=1) / scale
    tracked_ratios = status.reshape(len(boxes), -1).mean(axis=1)
    shifts[tracked_ratios < _MIN_TRACKED_RATIO] = np.nan
    return np.asarray(boxes + np.tile(shifts, 2))


def _convert_to_working_image(image: Array, scale: float) -> Array:
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None, fx=scale, fy=scale)
