"""Validation of a camera's `privacy` and `ignore` regions."""

import numpy as np

from trackcore.errors import InvalidInputError

_MIN_AREA = 1e-6  # as a fraction of the frame: about two pixels at 1080p


def check_region(region: list[tuple[float, float]]) -> None:
    """Raises InvalidInputError unless the polygon is simple and has an area. Only then is all of it filled."""
    vertices = np.array(region)
    vertices = vertices[(vertices != np.roll(vertices, 1, axis=0)).any(axis=1)]  # a repeated vertex is harmless
    if _has_self_intersection(vertices):
        raise InvalidInputError("a region's outline crosses itself: list its corners in order around it")
    area = abs(_cross(vertices, np.roll(vertices, -1, axis=0)).sum()) / 2
    if area < _MIN_AREA:
        raise InvalidInputError("a region has no area")


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _has_self_intersection(vertices: np.ndarray) -> bool:
    """Whether two edges that are not adjacent cross or touch. `vertices` is (n, 2)."""
    starts = vertices
    ends = np.roll(vertices, -1, axis=0)
    lows = np.minimum(starts, ends)
    highs = np.maximum(starts, ends)
    is_candidate = np.triu((lows[:, None] <= highs).all(axis=2) & (highs[:, None] >= lows).all(axis=2), k=2)
    is_candidate[:1, -1:] = False  # the first and the last edge are adjacent
    first, second = np.nonzero(is_candidate)

    def straddles(edges: np.ndarray, lines: np.ndarray) -> np.ndarray:
        directions = ends[lines] - starts[lines]
        start_sides = _cross(directions, starts[edges] - starts[lines])
        end_sides = _cross(directions, ends[edges] - starts[lines])
        return start_sides * end_sides <= 0

    return bool((straddles(first, second) & straddles(second, first)).any())
