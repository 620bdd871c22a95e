"""Hypotheses for how two cameras relate: a Hough transform over time offset, rotation and translation.

People's heights have made each camera's ground roughly metric, so a rigid motion maps one onto the other. Any two rows
that could be simultaneous vote for the motions that superimpose their positions and velocities. No vote relies on more
than a second of a track, so ID switches do no harm.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration.camera import move_camera
from trackcore.calibration.matching import compute_states, find_frame
from trackcore.calibration.view import View, get_key_points, subsample_evenly
from trackcore.kernels.jit import allocating_kernel

TIME_STEP_SECONDS = 0.5
_PEAK_COUNT = 2
_ROTATION_COUNT = 24
_CELL_COUNT = 32  # along each axis of the translation
_MIN_CELL_SIZE = 0.6  # metres
_MAX_VOTER_COUNT = 600
_VELOCITY_TOLERANCE = 0.25  # of the speed; it covers the rotation step and the error of the focal lengths


@dataclass(frozen=True)
class Hypothesis:
    parameters: Array  # a row for each of the two cameras, on the first one's ground and clock
    score: float  # the votes above the background, in standard deviations


def propose_hypotheses(first: View, second: View, max_time_offset: float) -> list[Hypothesis]:
    """The best hypotheses within `max_time_offset` seconds, and the best with no time offset."""
    step_count = int(np.ceil(max_time_offset / TIME_STEP_SECONDS))
    time_offsets = TIME_STEP_SECONDS * np.arange(-step_count, step_count + 1)
    return [
        hypothesis
        for estimates in itertools.product(first.initial_estimates, second.initial_estimates)
        for hypothesis in _vote(first, second, estimates, time_offsets)
    ]


def _vote(first: View, second: View, estimates: tuple[Array, Array], time_offsets: Array) -> list[Hypothesis]:
    first_states = compute_states(first, estimates[0])
    second_states = compute_states(second, estimates[1])
    first_centre, first_radius = _centre_states(first_states, get_key_points(first, estimates[0]))
    second_centre, second_radius = _centre_states(second_states, get_key_points(second, estimates[1]))
    cell_size = max(_MIN_CELL_SIZE, 2 * (first_radius + second_radius) / _CELL_COUNT)
    voters = first_states[subsample_evenly(first.key_rows, _MAX_VOTER_COUNT)]
    votes = _accumulate_votes(voters, second_states, second.tracks.frame_period, time_offsets, cell_size)

    # Busy lanes collect votes at every time offset. Only the excess over that background is evidence.
    background = votes.mean(axis=0)
    scores = (votes - background) / np.sqrt(background + 1)
    zero_index = len(time_offsets) // 2
    synchronous_peaks = [(zero_index, *peak[1:]) for peak in _find_peaks(votes[zero_index][None].copy())]
    hypotheses = []
    for peak in dict.fromkeys(_find_peaks(scores.copy()) + synchronous_peaks):
        time_index, rotation_index, x_index, y_index = peak
        rotation = 2 * np.pi * rotation_index / _ROTATION_COUNT
        shift = cell_size * complex(x_index - _CELL_COUNT / 2, y_index - _CELL_COUNT / 2)
        translation = first_centre + shift - second_centre * np.exp(1j * rotation)
        moved = move_camera(estimates[1], rotation, translation, time_offsets[time_index])
        hypotheses.append(Hypothesis(np.stack([estimates[0], moved]), float(scores[peak])))
    return hypotheses


def _centre_states(states: Array, key_points: Array) -> tuple[complex, float]:
    """Shifts `states` by the median of `key_points`. Returns that median, and the radius that holds most of them."""
    points = key_points @ [1, 1j]
    centre = complex(np.median(points.real), np.median(points.imag))
    states["x"] -= centre.real
    states["y"] -= centre.imag
    return centre, float(np.quantile(np.abs(points - centre), 0.9))


@allocating_kernel
def _accumulate_votes(
    voters: Array, states: Array, frame_period: float, time_offsets: Array, cell_size: float
) -> Array:
    """Votes by time offset, rotation, x and y. A pair of rows has one vote, shared by the rotations that fit it."""
    votes = np.zeros((len(time_offsets), _ROTATION_COUNT, _CELL_COUNT, _CELL_COUNT), np.float32)
    rotations = np.exp(2j * np.pi * np.arange(_ROTATION_COUNT) / _ROTATION_COUNT)
    fitting_indices = np.empty(_ROTATION_COUNT, np.int64)
    for time_index, time_offset in enumerate(time_offsets):
        for voter in voters:
            start, stop = find_frame(states, voter.time - time_offset, frame_period)
            for state in states[start:stop]:
                voter_velocity, velocity = complex(voter.vx, voter.vy), complex(state.vx, state.vy)
                speed_product = np.sqrt((voter.vx**2 + voter.vy**2) * (state.vx**2 + state.vy**2))
                variance = voter.velocity_variance + state.velocity_variance
                squared_tolerance = 2 * variance + _VELOCITY_TOLERANCE**2 * speed_product
                fitting_count = 0
                for rotation_index, rotation in enumerate(rotations):
                    difference = voter_velocity - rotation * velocity
                    if difference.real**2 + difference.imag**2 < squared_tolerance:
                        fitting_indices[fitting_count] = rotation_index
                        fitting_count += 1
                position = complex(state.x, state.y) + (voter.time - time_offset - state.time) * velocity
                for rotation_index in fitting_indices[:fitting_count]:
                    shift = complex(voter.x, voter.y) - rotations[rotation_index] * position
                    x, y = shift.real / cell_size + _CELL_COUNT / 2, shift.imag / cell_size + _CELL_COUNT / 2
                    if 0 <= x < _CELL_COUNT - 1 and 0 <= y < _CELL_COUNT - 1:
                        for x_index in (int(x), int(x) + 1):
                            for y_index in (int(y), int(y) + 1):
                                votes[time_index, rotation_index, x_index, y_index] += 1 / fitting_count
    return votes


def _find_peaks(scores: Array) -> list[tuple[int, ...]]:
    """The indices of the _PEAK_COUNT highest positive peaks, by non-maximum suppression. It overwrites `scores`."""
    peaks: list[tuple[int, ...]] = []
    while len(peaks) < _PEAK_COUNT:
        peak = tuple(map(int, np.unravel_index(scores.argmax(), scores.shape)))
        if scores[peak] <= 0:
            break
        peaks.append(peak)
        time_slice, _, x_slice, y_slice = (slice(max(index - 2, 0), index + 3) for index in peak)
        scores[time_slice, (peak[1] + np.arange(-1, 2)) % _ROTATION_COUNT, x_slice, y_slice] = 0
    return peaks
