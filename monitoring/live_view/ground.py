"""The part of the ground plane that a calibrated camera sees."""

import functools
import itertools
import math

import numpy as np

from schemas.events import Point
from trackcore.arrays import Array

_MAX_DEPTH_RATIO = 4.0  # coverage ends at this multiple of the distance to the bottom of the frame
_MIN_OBLIQUE_DEPTH_CHANGE = 0.5  # of the relative inverse depth, from the frame's top to its bottom
_MIN_GRID_LINE_COUNT = 8  # across the coverage


class GroundView:
    """`polygon` is convex. It is empty if the homography maps the frame to no finite area."""

    def __init__(self, homography: tuple[float, ...], width: int, height: int) -> None:
        matrix = np.reshape(homography, (3, 3))
        bottom_centre = np.array([width / 2, height, 1])
        with np.errstate(all="ignore"):
            # The third coordinate of a projected pixel is then its inverse depth, relative to `bottom_centre`.
            self._matrix = matrix / (matrix[2] @ bottom_centre)
            determinant = np.linalg.det(self._matrix)
            corners = np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]]) @ self._matrix.T
            polygon = _clip_polygon(corners, corners[:, 2] - 1 / _MAX_DEPTH_RATIO)
            points = polygon[:, :2] / polygon[:, 2:]
        is_valid = np.isfinite(points).all() and np.isfinite(determinant) and determinant != 0
        self.polygon: list[Point] = [(x, y) for x, y in points.tolist()] if is_valid else []
        # The frame's left and right edges meet on the ground about below the camera, unless it looks steeply down.
        is_oblique = self._matrix[2, 1] * height > _MIN_OBLIQUE_DEPTH_CHANGE
        x, y, weight = (self._matrix @ ((0, 1, 0) if is_oblique else bottom_centre)).tolist()
        self.camera_position = (x / weight, y / weight)
        self.is_y_up = bool(determinant < 0)  # an image's y runs downwards

    def project_point(self, x: float, y: float) -> Point | None:
        """From a pixel to the ground. None above the horizon."""
        ground_x, ground_y, inverse_depth = (self._matrix @ (x, y, 1)).tolist()
        return (ground_x / inverse_depth, ground_y / inverse_depth) if inverse_depth > 0 else None

    def compute_grid(self) -> tuple[float, list[tuple[Point, Point]]]:
        """Return a round spacing in ground units, and the ends of the grid's lines in pixels."""
        if not self.polygon:
            return 0, []
        polygon = np.column_stack([self.polygon, np.ones(len(self.polygon))])
        max_spacing = np.ptp(polygon, axis=0).max().item() / _MIN_GRID_LINE_COUNT
        power = 10.0 ** math.floor(math.log10(max_spacing))
        spacing = power * max(factor for factor in (1, 2, 5) if factor == 1 or factor * power <= max_spacing)
        inverse = np.linalg.inv(self._matrix)
        lines = []
        for axis in (0, 1):
            positions = polygon[:, axis] / spacing
            for index in range(math.ceil(positions.min()), math.floor(positions.max()) + 1):
                if len(ends := _find_zero_crossings(polygon, positions - index)) == 2:
                    pixels = np.array(ends) @ inverse.T
                    start, end = (pixels[:, :2] / pixels[:, 2:]).round(1).tolist()
                    lines.append((tuple(start), tuple(end)))
        return spacing, lines


get_ground_view = functools.lru_cache(maxsize=1024)(GroundView)


def _iterate_edges(vertex_count: int) -> itertools.pairwise[tuple[int, int]]:
    return itertools.pairwise([*range(vertex_count), 0])


def _interpolate_zero(vertices: Array, values: Array, start: int, end: int) -> Array:
    return vertices[start] + (vertices[end] - vertices[start]) * values[start] / (values[start] - values[end])


def _find_zero_crossings(vertices: Array, values: Array) -> list[Array]:
    """The points on a polygon's outline where a linear function is zero, given its `values` at the vertices."""
    return [
        _interpolate_zero(vertices, values, start, end)
        for start, end in _iterate_edges(len(vertices))
        if (values[start] >= 0) != (values[end] >= 0)
    ]


def _clip_polygon(vertices: Array, values: Array) -> Array:
    """The part of a convex polygon where a linear function, with `values` at the (n, 3) vertices, is not negative."""
    kept = []
    for start, end in _iterate_edges(len(vertices)):
        if values[start] >= 0:
            kept.append(vertices[start])
        if (values[start] >= 0) != (values[end] >= 0):
            kept.append(_interpolate_zero(vertices, values, start, end))
    return np.reshape(kept, (-1, 3))
