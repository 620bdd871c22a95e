"""Joint refinement of cameras: iterative closest point, with a bundle adjustment as its fitting step."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.least_squares import ResidualBlock, minimize_cost
from trackcore.calibration.matching import compute_states, match_views
from trackcore.calibration.self_calibration import create_camera_blocks
from trackcore.calibration.view import View, subsample_evenly
from trackcore.kernels.jit import allocating_kernel

_MAX_MATCH_COUNT = 400  # for each pair of cameras
_MATCH_WEIGHT = 0.5  # the key rows of both cameras sample the same walk


def adjust_cameras(
    views: Sequence[View], parameters: Array, pairs: Sequence[tuple[int, int]], tolerances: Sequence[float]
) -> Array:
    """Returns `parameters`, one row for each of `views`, refined on the matches of the index `pairs`.

    There is one round of matching and fitting for each of `tolerances`: the error, in metres, that matching allows the
    current calibration.
    """
    camera_blocks = [block for index, view in enumerate(views) for block in create_camera_blocks(view.samples, index)]
    for tolerance in tolerances:
        states = [compute_states(view, row) for view, row in zip(views, parameters, strict=True)]
        blocks = list(camera_blocks)
        for first, second in pairs:
            matches = match_views(views[first], views[second], states[first], states[second], tolerance)
            first_rows, second_rows = subsample_evenly(matches, _MAX_MATCH_COUNT).T
            first_states, second_states = states[first][first_rows], states[second][second_rows]
            function = partial(
                _compute_match_residuals,
                views[first].anchors[first_rows],
                views[second].anchors[second_rows],
                views[first].times[first_rows] - views[second].times[second_rows],
                np.column_stack([(first_states[axis] + second_states[axis]) / 2 for axis in ("vx", "vy")]),
            )
            blocks.append(ResidualBlock((first, second), function, 1.0 + 2 * tolerance, _MATCH_WEIGHT))
        parameters = minimize_cost(parameters, blocks, max_iterations=2)
    return parameters


@allocating_kernel
def _compute_match_residuals(
    first_anchors: Array, second_anchors: Array, time_differences: Array, velocities: Array, parameters: Array
) -> Array:
    """The (n, 2) ground distances of matched anchors, whitened by their covariance.

    The covariance scales with the ground, so shrinking or flattening the ground does not lower these residuals.
    """
    first_positions = camera.project_anchors(parameters[0], first_anchors)
    second_positions = camera.project_anchors(parameters[1], second_anchors)
    time_offset = parameters[0, camera.TIME_OFFSET] - parameters[1, camera.TIME_OFFSET]
    residuals = np.empty((len(first_anchors), 2))
    for index in range(len(residuals)):
        first, second = first_positions[index], second_positions[index]
        seconds = time_differences[index] + time_offset
        dx = first.x - second.x - seconds * velocities[index, 0]
        dy = first.y - second.y - seconds * velocities[index, 1]
        xx, xy, yy = first.xx + second.xx, first.xy + second.xy, first.yy + second.yy
        residuals[index, 0] = dx / np.sqrt(xx)
        residuals[index, 1] = (dy - dx * xy / xx) / np.sqrt(yy - xy * xy / xx)
    return residuals
