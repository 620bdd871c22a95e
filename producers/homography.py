"""Fitting and validating a camera's homography from the image to the ground plane."""

import itertools

import cv2
import numpy as np

from trackcore.errors import InvalidInputError

_MIN_SPREAD_RATIO = 0.003  # across a set of points to along it; below this, only rounding separates it from a line
_MAX_SAMPLED_POINT_COUNT = 40  # for the orientation test, which is cubic
_MIN_TRIANGLE_AREA = 0.1  # in whitened coordinates; noise can flip a thinner triangle


def check_homography(matrix: np.ndarray) -> None:
    """Raises InvalidInputError unless the (3, 3) `matrix` is finite and invertible."""
    row_scales = np.abs(matrix).max(axis=1, keepdims=True)
    if not (np.isfinite(matrix).all() and row_scales.all() and np.linalg.matrix_rank(matrix / row_scales) == 3):
        raise InvalidInputError("the homography is singular")


def fit_homography(points: np.ndarray) -> np.ndarray:
    """The (3, 3) least-squares fit to (n, 4) rows of image x, y and ground x, y.

    Raises InvalidInputError if the points are collinear, or if no camera can see the ground in their arrangement.
    """
    image_points = points[:, :2]
    ground_points = points[:, 2:]
    for name, coordinates in (("image", image_points), ("ground", ground_points)):
        if not _has_general_position(coordinates):
            raise InvalidInputError(f"the {name} points are collinear: give four of which no three are in a line")
    centre = ground_points.mean(axis=0)  # OpenCV fits in single precision
    centred_matrix, _ = cv2.findHomography(image_points, ground_points - centre)
    if centred_matrix is None:
        raise InvalidInputError("no homography fits the points")
    matrix = np.array([[1, 0, centre[0]], [0, 1, centre[1]], [0, 0, 1]]) @ centred_matrix
    check_homography(matrix)
    depths = image_points @ matrix[2, :2] + matrix[2, 2]
    has_horizon_between_points = depths.min() <= 0 <= depths.max()
    if has_horizon_between_points or _has_mirrored_part(image_points, ground_points):
        raise InvalidInputError("the points fold the ground: check that each row pairs a pixel with its own position")
    return matrix


def _has_general_position(points: np.ndarray) -> bool:
    """False if all of the (n, 2) points but one are on a line, which leaves the homography undetermined."""
    distinct_points = np.unique(points, axis=0)
    if len(distinct_points) < 4:
        return False
    for index in range(len(distinct_points)):
        others = np.delete(distinct_points, index, axis=0)
        major_spread, minor_spread = np.linalg.svd(others - others.mean(axis=0), compute_uv=False)
        if minor_spread <= _MIN_SPREAD_RATIO * major_spread:
            return False
    return True


def _has_mirrored_part(image_points: np.ndarray, ground_points: np.ndarray) -> bool:
    """A view of a plane keeps the orientation of all triangles, or reverses that of all."""
    indices = np.unique(np.linspace(0, len(image_points) - 1, _MAX_SAMPLED_POINT_COUNT).round().astype(int))
    triangles = np.array(list(itertools.combinations(indices, 3)))
    image_areas = _compute_signed_areas(image_points, triangles)
    ground_areas = _compute_signed_areas(ground_points, triangles)
    is_reliable = np.minimum(np.abs(image_areas), np.abs(ground_areas)) > _MIN_TRIANGLE_AREA
    return len(np.unique(np.sign(image_areas * ground_areas)[is_reliable])) > 1


def _compute_signed_areas(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """For (m, 3) indices into `points`, after whitening them to unit covariance."""
    whitened = np.linalg.svd(points - points.mean(axis=0), full_matrices=False).U * np.sqrt(len(points))
    return np.linalg.det(whitened[triangles[:, 1:]] - whitened[triangles[:, :1]]) / 2
