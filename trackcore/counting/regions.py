"""The geometry of a counting line and of a zone."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.counting.messages import Direction
from trackcore.errors import InvalidInputError

MAX_COORDINATE = 1e13


class Line:
    """A segment. Its positive side is below it or, if it is closer to vertical, to its right."""

    def __init__(self, name: str, points: ArrayLike) -> None:
        """Raises InvalidInputError unless `points` are two different finite points."""
        vertices = _to_vertices(f"line {name!r}", points)
        if len(vertices) != 2 or (vertices[0] == vertices[1]).all():
            raise InvalidInputError(f"line {name!r} must be two different points, not {vertices.tolist()}")
        (self._x, self._y), (end_x, end_y) = vertices.tolist()
        self._length = math.hypot(end_x - self._x, end_y - self._y)
        self._tangent_x = (end_x - self._x) / self._length
        self._tangent_y = (end_y - self._y) / self._length
        is_horizontal = abs(self._tangent_x) >= abs(self._tangent_y)
        sign = math.copysign(1, self._tangent_x if is_horizontal else -self._tangent_y)
        self._normal_x = -sign * self._tangent_y
        self._normal_y = sign * self._tangent_x
        self.directions: tuple[Direction, Direction] = ("down", "up") if is_horizontal else ("right", "left")
        """Towards the positive side, and towards the negative side."""

    def compute_offset(self, x: float, y: float) -> float:
        """The signed distance from the infinite line."""
        return (x - self._x) * self._normal_x + (y - self._y) * self._normal_y

    def is_between_ends(self, x: float, y: float) -> bool:
        return 0 <= (x - self._x) * self._tangent_x + (y - self._y) * self._tangent_y <= self._length


class Zone:
    """A polygon, with its outline."""

    def __init__(self, name: str, points: ArrayLike) -> None:
        """Raises InvalidInputError unless `points` are three or more finite corners that enclose an area."""
        vertices = _to_vertices(f"zone {name!r}", points)
        if len(vertices) < 3:
            raise InvalidInputError(f"zone {name!r} must have at least 3 corners, not {len(vertices)}")
        self._left, self._top = vertices.min(axis=0).tolist()
        self._right, self._bottom = vertices.max(axis=0).tolist()
        # OpenCV computes in float32, which cannot resolve a person at map coordinates.
        self._contour = (vertices - (self._left, self._top)).astype(np.float32)
        self.area = cv2.contourArea(self._contour)
        if self.area == 0:
            raise InvalidInputError(f"zone {name!r} has no area")

    def is_in_bounds(self, x: float, y: float) -> bool:
        return self._left <= x <= self._right and self._top <= y <= self._bottom

    def compute_depth(self, x: float, y: float) -> float:
        """The distance from the outline, which is negative outside."""
        return cv2.pointPolygonTest(self._contour, (x - self._left, y - self._top), measureDist=True)


def _to_vertices(description: str, points: ArrayLike) -> Array:
    try:
        vertices = np.array(points, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"{description} must be a list of (x, y) points: {error}") from error
    if vertices.ndim != 2 or vertices.shape[1] != 2:
        raise InvalidInputError(f"{description} must be a list of (x, y) points, but its shape is {vertices.shape}")
    if not (np.abs(vertices) < MAX_COORDINATE).all():
        raise InvalidInputError(f"the coordinates of {description} must be finite and below {MAX_COORDINATE:g}")
    return vertices
