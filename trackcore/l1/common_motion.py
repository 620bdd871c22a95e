"""The motion that boxes share: the camera's shift, and the velocity of a new track's neighbours."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.geometry import expand_box, get_box, to_box, xyxy_to_cxcywh
from trackcore.kernels.jit import Record, kernel, noinline_kernel
from trackcore.kernels.kalman import compute_innovation, compute_innovation_variance
from trackcore.kernels.simd import Vector
from trackcore.kernels.spatial_grid import query_grid
from trackcore.l1.state import (
    HIGH_SCORE,
    LONG_STEP_SECONDS,
    MAX_SHIFT_CANDIDATES,
    TYPICAL_NOISE_SCALE,
    ScratchBuffers,
    select_detections,
)

type _Pair = tuple[float, float]  # x, y
type _Shifts = tuple[Vector, Vector]  # x and y, of one shift or of one in each lane

# Camera shift. Speeds are in mean box heights per second.
INITIAL_CAMERA_SPEED_VARIANCE = (0.3**2, 0.09**2)
_MIN_CAMERA_SPEED_VARIANCE = (0.12**2, 0.036**2)
_VARIANCE_ADAPTATION_RATE = 0.2  # per second
_MAX_VARIANCE_ADAPTATION_STEP = 0.5
_MIN_TRACK_COUNT = 3  # with fewer, their own motion cannot be told from the camera's
_MAX_TRACK_COUNT = 32  # sampled from a crowd
_MAX_HYPOTHESIS_COUNT = 24
_SEARCH_VARIANCE_FACTOR = 9.0  # a pan is often much faster than the camera's average
_GATE = 12.0  # squared Mahalanobis distance
_MATCH_LOG_ODDS = 5.0  # of a perfect fit, at a horizontal standard deviation of _REFERENCE_STD
_REFERENCE_STD = 0.13  # in box heights
_PRIOR_DOF = 3.0  # of the shift's Student's t prior
_MIN_LOG_ODDS_GAIN = 0.5  # over a static camera
_EPSILON = 1e-6
# The columns of `ScratchBuffers.queries`.
_SEARCH_BOX, _SEARCH_VARIANCE, _PRECISION, _MAX_LOG_ODDS = range(0, 16, simd.LANE_COUNT)

# Neighbours' velocity
_MAX_NEIGHBOUR_COUNT = 256  # sampled from a crowd
_NEIGHBOUR_RADIUS = 3.0  # in box heights
_HEIGHT_DIFFERENCE_WEIGHT = 3.0  # a difference in height is a distance in depth
_ZERO_VELOCITY_WEIGHT = 0.5  # relative to a neighbour at no distance


@kernel
def _was_present(state: Record, track: Record) -> bool:
    return bool(state.clock.now - track.last_update_time <= state.time_step + _EPSILON)


@kernel
def _write_shift_query(track_filter: Record, model: Record, prior_variance: _Pair, query: Array) -> None:
    x, y, _, height = to_box(track_filter.position)
    variance = compute_innovation_variance(track_filter, model, TYPICAL_NOISE_SCALE)
    search_variance = variance + _SEARCH_VARIANCE_FACTOR * simd.pack(prior_variance[0], prior_variance[1], 0.0, 0.0)
    radius = simd.sqrt(_GATE * search_variance)
    simd.store(expand_box(simd.pack(x, y, x, y), radius), query, _SEARCH_BOX)
    simd.store(search_variance, query, _SEARCH_VARIANCE)
    simd.store(1 / variance, query, _PRECISION)
    simd.store(_MATCH_LOG_ODDS - simd.log(variance / (_REFERENCE_STD * height) ** 2) / 2, query, _MAX_LOG_ODDS)


@kernel
def _collect_shift_candidates(
    state: Record,
    tracks: Array,
    detections: Array,
    scratch: ScratchBuffers,
    model: Record,
    prior_variance: _Pair,
) -> int:
    """List the shifts that would put a track on a detection of its size, grouped by track. Returns their count."""
    query_count = 0
    for track_index in range(0, len(tracks), len(tracks) // (_MAX_TRACK_COUNT + 1) + 1):
        scratch.selected_indices[query_count] = track_index
        query_count += _was_present(state, tracks[track_index])
    track_indices = scratch.selected_indices[:query_count]
    for track_index in track_indices:
        _write_shift_query(tracks[track_index].filter, model, prior_variance, scratch.queries[track_index])
    grid = select_detections(scratch, detections, HIGH_SCORE)
    candidate_count = 0
    for track_index in track_indices:
        query = scratch.queries[track_index]
        nearby_count = query_grid(grid, scratch.grid_buffers, to_box(query[_SEARCH_BOX:]), scratch.detection_indices)
        for detection_index in scratch.detection_indices[:nearby_count]:
            offset = compute_innovation(
                tracks[track_index].filter, xyxy_to_cxcywh(get_box(detections, detection_index))
            )
            errors = offset**2 / simd.load(query, _SEARCH_VARIANCE)
            size_error = errors[2] + errors[3]
            candidate = scratch.shift_candidates[np.uint32(candidate_count)]
            candidate.track_index = track_index
            candidate.x = offset[0]
            candidate.y = offset[1]
            candidate.x_precision = query[_PRECISION]
            candidate.y_precision = query[_PRECISION + 1]
            candidate.log_odds = query[_MAX_LOG_ODDS] - size_error / 2
            candidate_count += size_error + errors[0] + errors[1] < _GATE  # A branch would often be mispredicted.
            if candidate_count == MAX_SHIFT_CANDIDATES:
                return candidate_count
    return candidate_count


@kernel
def _compute_shift_error(candidate: Record, shift: _Shifts) -> Vector:
    x_error = (candidate.x - shift[0]) ** 2 * candidate.x_precision
    return x_error + (candidate.y - shift[1]) ** 2 * candidate.y_precision


@kernel
def _compute_prior_log_odds(shifts: _Shifts, prior_precision: _Pair) -> Vector:
    """It is 0 for a static camera."""
    error = shifts[0] ** 2 * prior_precision[0] + shifts[1] ** 2 * prior_precision[1]
    return -(_PRIOR_DOF + 2) / 2 * simd.log(1 + error * (1 / _PRIOR_DOF))


@kernel
def _refine_shifts(candidates: Array, shifts: _Shifts, prior_precision: _Pair) -> tuple[Vector, _Shifts]:
    """Return each shift's log odds without the prior, and the weighted mean of each track's best candidate under it."""
    zeros = simd.pack(0.0, 0.0, 0.0, 0.0)
    x_precision = zeros + prior_precision[0]
    y_precision = zeros + prior_precision[1]
    total_log_odds = x_sum = y_sum = best_log_odds = best_x = best_y = zeros
    for index in range(len(candidates)):
        candidate = candidates[index]
        log_odds = candidate.log_odds - _compute_shift_error(candidate, shifts) / 2
        best_x = simd.select(log_odds > best_log_odds, candidate.x, best_x)
        best_y = simd.select(log_odds > best_log_odds, candidate.y, best_y)
        best_log_odds = simd.maximum(best_log_odds, log_odds)
        if index + 1 == len(candidates) or candidates[index + 1].track_index != candidate.track_index:
            x_weight = simd.select(best_log_odds > 0, candidate.x_precision, 0.0)  # the same for all of a track's
            y_weight = simd.select(best_log_odds > 0, candidate.y_precision, 0.0)
            total_log_odds += best_log_odds
            x_precision += x_weight
            y_precision += y_weight
            x_sum += x_weight * best_x
            y_sum += y_weight * best_y
            best_log_odds = zeros
    return total_log_odds, (x_sum / x_precision, y_sum / y_precision)


@kernel
def _search_shift(candidates: Array, prior_variance: _Pair) -> tuple[float, _Pair]:
    """RANSAC with the candidates as hypotheses. Returns the best shift's gain in log odds over none, and the shift.

    Four hypotheses are refined at once. The first is a static camera, which also fills the spare lanes.
    """
    prior_precision = (1 / prior_variance[0], 1 / prior_variance[1])
    stride = len(candidates) // _MAX_HYPOTHESIS_COUNT + 1
    static_log_odds = best_log_odds = -np.inf
    best_shift = (0.0, 0.0)
    is_first_batch = True
    index = 0
    while True:
        hypothesis_count = 1 if is_first_batch else 0
        x = y = simd.pack(0.0, 0.0, 0.0, 0.0)
        while index < len(candidates) and hypothesis_count < simd.LANE_COUNT:
            candidate = candidates[index]
            index += stride
            if _compute_shift_error(candidate, best_shift) >= 1:  # or else it would converge to the same shift
                x = simd.pack(x[1], x[2], x[3], candidate.x)
                y = simd.pack(y[1], y[2], y[3], candidate.y)
                hypothesis_count += 1
        if hypothesis_count == 0:
            return best_log_odds - static_log_odds, best_shift
        initial_log_odds, shifts = _refine_shifts(candidates, (x, y), prior_precision)
        if is_first_batch:
            static_log_odds = initial_log_odds[0]
        prior_log_odds = _compute_prior_log_odds(shifts, prior_precision)
        match_log_odds, shifts = _refine_shifts(candidates, shifts, prior_precision)
        log_odds = prior_log_odds + match_log_odds
        for lane in range(simd.LANE_COUNT):
            if log_odds[lane] > best_log_odds:
                best_log_odds = log_odds[lane]
                best_shift = (shifts[0][lane], shifts[1][lane])
        is_first_batch = False


@kernel
def compensate_camera_shift(
    state: Record, tracks: Array, detections: Array, scratch: ScratchBuffers, model: Record
) -> None:
    """Set `state.camera_shift` to the translation that best aligns predictions with detections, and apply it.

    The prior's variance is learned, so a camera that has stood still needs more evidence than one that pans.
    """
    height_sum = 0.0
    present_count = 0
    for track in tracks:
        if _was_present(state, track):
            height_sum += track.filter.position[3]
            present_count += 1
    if present_count < _MIN_TRACK_COUNT:
        return
    squared_unit = (height_sum / present_count * state.time_step) ** 2
    speed_variance = state.camera_speed_variance
    # The minimum variance models a fixed camera's shake, which does not accumulate over a long time step.
    shake_factor = min(1.0, LONG_STEP_SECONDS / state.time_step) ** 2
    prior_variance = (
        (speed_variance[0] + shake_factor * _MIN_CAMERA_SPEED_VARIANCE[0]) * squared_unit,
        (speed_variance[1] + shake_factor * _MIN_CAMERA_SPEED_VARIANCE[1]) * squared_unit,
    )
    candidate_count = _collect_shift_candidates(state, tracks, detections, scratch, model, prior_variance)
    gain, shift = _search_shift(scratch.shift_candidates[:candidate_count], prior_variance)
    rate = min(_MAX_VARIANCE_ADAPTATION_STEP, _VARIANCE_ADAPTATION_RATE * state.time_step)
    for axis in range(2):
        speed_variance[axis] += rate * (shift[axis] ** 2 / squared_unit - speed_variance[axis])
    if gain >= _MIN_LOG_ODDS_GAIN:
        state.camera_shift[0], state.camera_shift[1] = shift
        for track in tracks:
            simd.store(
                simd.load(track.filter.position) + simd.pack(shift[0], shift[1], 0.0, 0.0), track.filter.position
            )


@noinline_kernel
def adopt_neighbour_velocity(new_track: Record, tracks: Array) -> None:
    """Set a new track's velocity to the distance-weighted mean of the matched `tracks`, shrunk towards zero."""
    x, y, _, height = new_track.filter.position
    total_weight = _ZERO_VELOCITY_WEIGHT
    x_sum = y_sum = 0.0
    for track_index in range(0, len(tracks), len(tracks) // _MAX_NEIGHBOUR_COUNT + 1):
        if tracks[track_index].detection_index < 0:
            continue
        neighbour = tracks[track_index].filter
        squared_distance = (neighbour.position[0] - x) ** 2 + (neighbour.position[1] - y) ** 2
        squared_distance += (_HEIGHT_DIFFERENCE_WEIGHT * (neighbour.position[3] - height)) ** 2
        weight = 1 / (1 + squared_distance / (_NEIGHBOUR_RADIUS * height) ** 2) ** 2
        total_weight += weight
        x_sum += weight * neighbour.velocity[0]
        y_sum += weight * neighbour.velocity[1]
    new_track.filter.velocity[0] = x_sum / total_weight
    new_track.filter.velocity[1] = y_sum / total_weight
