"""Finding the rows of two cameras that show the same person at the same time."""

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.view import View
from trackcore.kernels.jit import Record, allocating_kernel, kernel

MATCH_GATE = 11.0  # squared Mahalanobis distance over position and velocity
_MIN_VELOCITY_STD = 0.15  # metres a second
_UNKNOWN_VELOCITY_STD = 1.5
_MAX_SPEED = 3.0  # a faster step is more likely an ID switch

# A row on the ground, at `time` on the common clock. `velocity_variance` is for each axis.
STATE_DTYPE = np.dtype(
    [*camera.POSITION_DTYPE.descr, ("time", "f8"), ("vx", "f8"), ("vy", "f8"), ("velocity_variance", "f8")]
)


def compute_states(view: View, parameters: Array) -> Array:
    """The state (STATE_DTYPE) of each row of `view`, as seen by the camera `parameters`."""
    positions = camera.project_anchors(parameters, view.anchors)
    return _add_velocities(positions, view.times + parameters[camera.TIME_OFFSET], view.neighbours)


@allocating_kernel
def _add_velocities(positions: Array, times: Array, neighbours: Array) -> Array:
    states = np.empty(len(times), STATE_DTYPE)
    for row in range(len(times)):
        state, position = states[row], positions[row]
        state.x, state.y = position.x, position.y
        state.xx, state.xy, state.yy = position.xx, position.xy, position.yy
        state.time = times[row]
        earlier, later = positions[neighbours[row, 0]], positions[neighbours[row, 1]]
        seconds = times[neighbours[row, 1]] - times[neighbours[row, 0]]
        state.vx = (later.x - earlier.x) / seconds
        state.vy = (later.y - earlier.y) / seconds
        # A quarter of the two ends' variance for each axis: much of a box's error persists along its track.
        noise_variance = (earlier.xx + earlier.yy + later.xx + later.yy) / (4 * seconds**2)
        state.velocity_variance = _MIN_VELOCITY_STD**2 + noise_variance
        if not (state.velocity_variance < _UNKNOWN_VELOCITY_STD**2 and np.hypot(state.vx, state.vy) < _MAX_SPEED):
            state.vx = state.vy = 0.0
            state.velocity_variance = _UNKNOWN_VELOCITY_STD**2
    return states


@kernel
def find_frame(states: Array, time: float, frame_period: float) -> tuple[int, int]:
    """The start and stop index of the rows within half a `frame_period` of `time`."""
    start, stop = 0, len(states)
    while start < stop:
        middle = (start + stop) // 2
        if states[middle].time < time - 0.501 * frame_period:
            start = middle + 1
        else:
            stop = middle
    while stop < len(states) and states[stop].time < time + 0.501 * frame_period:
        stop += 1
    return start, stop


@kernel
def _compute_distance(first: Record, second: Record, tolerance: float) -> float:
    """The squared Mahalanobis distance of two states. `tolerance` is the calibration's own error, in metres."""
    velocity_variance = first.velocity_variance + second.velocity_variance
    second_weight = first.velocity_variance / velocity_variance
    seconds = first.time - second.time
    dx = first.x - second.x - seconds * (first.vx + second_weight * (second.vx - first.vx))
    dy = first.y - second.y - seconds * (first.vy + second_weight * (second.vy - first.vy))
    xx = first.xx + second.xx + tolerance**2
    xy = first.xy + second.xy
    yy = first.yy + second.yy + tolerance**2
    position_distance = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / (xx * yy - xy * xy)
    velocity_difference = (first.vx - second.vx) ** 2 + (first.vy - second.vy) ** 2
    return position_distance + velocity_difference / (velocity_variance + (0.3 * tolerance) ** 2)


@allocating_kernel
def match_rows(queries: Array, other_states: Array, other_frame_period: float, tolerance: float) -> tuple[Array, Array]:
    """For each of the states `queries`, the nearest row of `other_states` and its squared distance.

    They are -1 and MATCH_GATE if no row is within that gate.
    """
    other_rows = np.full(len(queries), -1)
    distances = np.full(len(queries), MATCH_GATE)
    for index, query in enumerate(queries):
        start, stop = find_frame(other_states, query.time, other_frame_period)
        for row in range(start, stop):
            distance = _compute_distance(query, other_states[row], tolerance)
            if distance < distances[index]:
                other_rows[index] = row
                distances[index] = distance
    return other_rows, distances


@allocating_kernel
def match_rows_mutually(
    query_rows: Array, states: Array, other_states: Array, other_frame_period: float, tolerance: float
) -> tuple[Array, Array]:
    """As match_rows for `states[query_rows]`, but without the matches that another row of the frame fits better."""
    other_rows, distances = match_rows(states[query_rows], other_states, other_frame_period, tolerance)
    for index in np.flatnonzero(other_rows >= 0):
        other_state = other_states[other_rows[index]]
        start, stop = find_frame(states, states[query_rows[index]].time, 1e-3)
        for competing_row in range(start, stop):
            is_competitor = competing_row != query_rows[index]
            if is_competitor and _compute_distance(states[competing_row], other_state, tolerance) < distances[index]:
                other_rows[index] = -1
                distances[index] = MATCH_GATE
                break
    return other_rows, distances


def match_views(first: View, second: View, first_states: Array, second_states: Array, tolerance: float) -> Array:
    """The (n, 2) rows of `first` and `second` that match, for the key rows of both."""
    forward, _ = match_rows_mutually(first.key_rows, first_states, second_states, second.tracks.frame_period, tolerance)
    backward, _ = match_rows_mutually(
        second.key_rows, second_states, first_states, first.tracks.frame_period, tolerance
    )
    matches = np.concatenate([np.column_stack([first.key_rows, forward]), np.column_stack([backward, second.key_rows])])
    return np.unique(matches[(matches >= 0).all(axis=1)], axis=0)
