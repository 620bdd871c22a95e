"""Global camera motion between consecutive frames, from sparse optical flow on the background."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.geometry import MAX_COORDINATE_PIXELS, SCENE_CUT_SHIFT_PIXELS
from trackcore.kernels.jit import allocating_kernel, concurrent_kernel, kernel
from trackcore.vision.grey_kernels import apply_box_blur, downsample_by_two, get_read_only_view
from trackcore.vision.images import WORKING_WIDTH, resize_to_working_size
from trackcore.vision.scene_cuts import is_correlated, is_scene_cut

# Lengths here are in pixels at WORKING_WIDTH.
_MIN_FEATURE_COUNT = 12
_TOP_FLOW_LEVEL = 3
_MIN_MEAN_DISPLACEMENT = 0.075  # With less, the camera counts as static.
_MIN_SAME_VIEW_INLIER_RATIO = 0.7  # With more, there is no cut. Overlaid text can hold many corners.
_MIN_MOVING_VIEW_INLIER_RATIO = 0.4  # The same, if they move by more than _MAX_INLIER_ERROR, which such text does not.
_MAX_INLIER_ERROR = 1.0
_NOISE_LEVEL = 3  # grey levels that sensor noise and compression explain
_MIN_EDGE_GRADIENT = 8 * _NOISE_LEVEL
_MIN_CHANGED_EDGE_RATIO = 0.2
_EDGE_SAMPLE_STRIDE = 3


class FeatureConfig(NamedTuple):
    """Which corners are tracked, and how."""

    max_count: int
    min_distance: int
    detection_stride: int  # Corners are detected in an image that is smaller by this factor.
    flow_level: int  # The Lucas-Kanade flow ends on this pyramid level: 0, or 1 for half the size.
    window_side: int  # of the flow, on that level
    max_iteration_count: int  # on each pyramid level


DENSE_FEATURES = FeatureConfig(
    max_count=150, min_distance=12, detection_stride=1, flow_level=0, window_side=15, max_iteration_count=30
)
# Several times as fast.
SPARSE_FEATURES = FeatureConfig(
    max_count=48, min_distance=24, detection_stride=4, flow_level=1, window_side=8, max_iteration_count=5
)


class CameraMotionEstimator:
    """For one camera's images, in order. It keeps no reference to them."""

    def __init__(self) -> None:
        self._previous_grey: Array | None = None

    def estimate(self, image: ArrayLike, foreground_boxes: Array, frame_width: int) -> Array | None:
        """Return `estimate_camera_motion` with DENSE_FEATURES, from the previous image to this one."""
        previous_grey = self._previous_grey
        self._previous_grey = resize_to_working_size(image)
        if previous_grey is None:
            return None
        return _estimate_affine(previous_grey, self._previous_grey, foreground_boxes, frame_width, DENSE_FEATURES)


def estimate_camera_motion(
    previous_image: ArrayLike, image: ArrayLike, foreground_boxes: Array, frame_width: int, features: FeatureConfig
) -> Array | None:
    """Return the 2x3 affine between two RGB arrays or LazyImages, or None if it is the identity or unknown.

    `foreground_boxes` (n, 4+) mark the objects that move on their own. They and the result are in the pixels of a frame
    that is `frame_width` wide. A hard cut gives a shift of SCENE_CUT_SHIFT_PIXELS.
    """
    previous_grey = resize_to_working_size(previous_image)
    return _estimate_affine(previous_grey, resize_to_working_size(image), foreground_boxes, frame_width, features)


def _estimate_affine(
    previous_grey: Array, grey: Array, foreground_boxes: Array, frame_width: int, features: FeatureConfig
) -> Array | None:
    if previous_grey.shape != grey.shape:
        return None
    scale = WORKING_WIDTH / frame_width
    working_boxes = np.ascontiguousarray(foreground_boxes[:, :4] * scale, np.float64)
    previous_level, level, background, is_static, is_similar = _compare_backgrounds(
        get_read_only_view(previous_grey), get_read_only_view(grey), working_boxes, features.flow_level
    )
    affine, is_same_view = (None, False) if is_static else _fit_affine(previous_level, level, background, features)
    if not (is_similar or is_same_view) and is_scene_cut(previous_grey, grey, background):
        return np.array([[1, 0, SCENE_CUT_SHIFT_PIXELS], [0, 1, 0]], float)
    return None if affine is None else np.asarray(affine / [1, 1, scale])


@concurrent_kernel
def _compare_backgrounds(
    previous_grey: Array, grey: Array, boxes: Array, flow_level: int
) -> tuple[Array, Array, Array, bool, bool]:
    """Do the work that every frame needs. This is one kernel, because each release of the GIL can cost a wait.

    Returns:
        Both images, smoothed, on pyramid level `flow_level`; a mask of that size that is 0 in the (n, 4) `boxes`;
        whether the rest is static, as a view without edges is; and `is_correlated`.
    """
    previous_level = downsample_by_two(previous_grey) if flow_level else apply_box_blur(previous_grey)
    level = downsample_by_two(grey) if flow_level else apply_box_blur(grey)
    background = np.ones(level.shape, np.uint8)
    for box in boxes:
        rows = slice(_to_pixel_index(box[1]) >> flow_level, _to_pixel_index(box[3]) >> flow_level)
        columns = slice(_to_pixel_index(box[0]) >> flow_level, _to_pixel_index(box[2]) >> flow_level)
        background[rows, columns] = 0
    is_static = _is_background_static(previous_level, level, background, _MIN_EDGE_GRADIENT << flow_level)
    return previous_level, level, background, is_static, is_correlated(previous_grey, grey, background)


@kernel
def _to_pixel_index(coordinate: float) -> int:
    """NaN becomes 0."""
    return int(min(coordinate, MAX_COORDINATE_PIXELS)) if coordinate > 0 else 0


@kernel
def _is_background_static(previous_grey: Array, grey: Array, background: Array, min_gradient: int) -> bool:
    """A cheap test that spares the optical flow: camera motion changes many of the background's edge pixels."""
    edge_count = 0
    changed_count = 0
    for row in range(1, grey.shape[0] - 1, _EDGE_SAMPLE_STRIDE):
        for column in range(1, grey.shape[1] - 1, _EDGE_SAMPLE_STRIDE):
            horizontal_gradient = np.int32(grey[row, column + 1]) - np.int32(grey[row, column - 1])
            vertical_gradient = np.int32(grey[row + 1, column]) - np.int32(grey[row - 1, column])
            if abs(horizontal_gradient) + abs(vertical_gradient) > min_gradient and background[row, column]:
                edge_count += 1
                if abs(np.int32(grey[row, column]) - np.int32(previous_grey[row, column])) > _NOISE_LEVEL:
                    changed_count += 1
    return changed_count <= _MIN_CHANGED_EDGE_RATIO * edge_count


def _detect_corners(grey: Array, background: Array, features: FeatureConfig) -> Array | None:
    """Return (n, 1, 2) points in `grey`, which is on the flow's level."""
    stride = features.detection_stride >> features.flow_level
    mask = background[::stride, ::stride]
    min_distance = features.min_distance / features.detection_stride
    points = cv2.goodFeaturesToTrack(grey[::stride, ::stride], features.max_count, 0.01, min_distance, mask=mask)
    return None if points is None else np.asarray(points * stride)


def _fit_affine(
    previous_grey: Array, grey: Array, background: Array, features: FeatureConfig
) -> tuple[Array | None, bool]:
    """Return the affine, unless it is unknown or the identity, and whether enough corners agree to rule out a cut.

    The images are on the flow's level, and the affine is at the working size.
    """
    points = _detect_corners(grey, background, features)
    if points is None or len(points) < _MIN_FEATURE_COUNT:
        return None, False
    flow_points, status, _ = cv2.calcOpticalFlowPyrLK(
        grey,
        previous_grey,
        points,
        points.copy(),
        winSize=(features.window_side, features.window_side),
        maxLevel=_TOP_FLOW_LEVEL - features.flow_level,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, features.max_iteration_count, 0.01),
    )
    sources, targets = _select_tracked_points(flow_points, points, status, 2**features.flow_level)
    if len(sources) < _MIN_FEATURE_COUNT:
        return None, False
    _, inliers = cv2.estimateAffinePartial2D(sources, targets, ransacReprojThreshold=_MAX_INLIER_ERROR, refineIters=0)
    inlier_count = np.count_nonzero(inliers)
    if inlier_count < _MIN_FEATURE_COUNT:
        return None, False
    affine = _fit_similarity(sources, targets, inliers.ravel())
    displacement = _compute_mean_displacement(targets, affine)
    min_ratio = _MIN_MOVING_VIEW_INLIER_RATIO if displacement > _MAX_INLIER_ERROR else _MIN_SAME_VIEW_INLIER_RATIO
    return None if displacement < _MIN_MEAN_DISPLACEMENT else affine, bool(inlier_count >= min_ratio * len(points))


@allocating_kernel
def _select_tracked_points(sources: Array, targets: Array, status: Array, scale: int) -> tuple[Array, Array]:
    """Return the rows of two (n, 1, 2) arrays of points whose (n, 1) `status` is 1, multiplied by `scale`."""
    selected = np.empty((2, len(sources), 1, 2), np.float32)
    count = 0
    for index in range(len(sources)):
        for axis in range(2):
            selected[0, count, 0, axis] = sources[index, 0, axis] * scale
            selected[1, count, 0, axis] = targets[index, 0, axis] * scale
        count += status[index, 0] == 1
    return selected[0, :count], selected[1, :count]


@allocating_kernel
def _fit_similarity(sources: Array, targets: Array, is_inlier: Array) -> Array:
    """Return the 2x3 least-squares similarity between the inliers of two (n, 1, 2) arrays of points.

    For points as complex numbers it is a linear regression, which is several times as fast as OpenCV's refinement.
    """
    count = 0
    source_sum = target_sum = product_sum = square_sum = 0j
    for index in range(len(sources)):
        if is_inlier[index]:
            source = complex(np.float64(sources[index, 0, 0]), sources[index, 0, 1])
            target = complex(np.float64(targets[index, 0, 0]), targets[index, 0, 1])
            count += 1
            source_sum += source
            target_sum += target
            product_sum += source.conjugate() * target
            square_sum += source.conjugate() * source
    covariance = product_sum - source_sum.conjugate() * target_sum / count
    variance = square_sum - source_sum.conjugate() * source_sum / count
    factor = covariance * (1 / variance.real)  # numba's complex division raises for 0
    shift = (target_sum - factor * source_sum) / count
    return np.array(((factor.real, -factor.imag, shift.real), (factor.imag, factor.real, shift.imag)))


@kernel
def _compute_mean_displacement(points: Array, affine: Array) -> float:
    """Return by how much a 2x3 `affine` changes a coordinate of the (n, 1, 2) `points`, on average."""
    total = 0.0
    for index in range(len(points)):
        for axis in range(2):
            moved = affine[axis, 0] * points[index, 0, 0] + affine[axis, 1] * points[index, 0, 1] + affine[axis, 2]
            total += abs(moved - points[index, 0, axis])
    return total / points.size
