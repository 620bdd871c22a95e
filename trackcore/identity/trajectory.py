"""The cost of a trajectory on the ground: the negative log likelihood of its measurements under a Kalman filter."""

from dataclasses import dataclass

import numpy as np

from trackcore.identity.samples import SLOT_SECONDS
from trackcore.kernels.jit import Record, kernel, noinline_kernel

NONE = -1
MAX_CANDIDATE_COUNT = 8  # trajectories that one measurement may join


@dataclass(frozen=True)
class TrajectoryConfig:
    """Lengths are in person heights, times in seconds, and costs in natural logarithms of odds."""

    initial_speed: float = 0.8  # standard deviation of each component of a new person's velocity
    standing_speed: float = 0.3  # the same for a person who stood still a long time ago
    turn_ratio: float = 0.6  # added to that, in proportion to the current speed
    velocity_time_constant: float = 4.0  # after which a velocity is mostly forgotten
    position_diffusion: float = 0.05  # standard deviation of the random walk in one second
    degrees_of_freedom: int = 6  # of the Student's t distribution of measurement errors
    presence_cost: float = 4.0  # for each frame, so that one person explains nearby measurements better than two
    endpoint_cost: float = 9.0  # of a person entering, and again of leaving
    return_cost: float = 2.0  # of being seen again after a frame in which no camera did
    hidden_cost_per_second: float = 3.0  # added to that
    slot_stride: int = 1  # the usual number of slots between two frames


FILTER_DTYPE = np.dtype([
    ("mean", "<f8", 4),  # x, y and their velocities
    ("covariance", "<f8", (4, 4)),
    ("time", "<f8"),
    ("slot", "<i8"),  # of the last measurement
    ("scale", "<f8"),  # ground units per person height; 0 before the first measurement
    ("class_id", "<i8"),
    ("log_odds", "<f8"),  # that the measurements so far are of a person, and not false detections
])  # fmt: skip

# Sorted by slot, then by camera.
MEASUREMENT_DTYPE = np.dtype([
    ("position", "f8", 2),
    ("covariance", "f8", (2, 2)),
    ("scale", "f8"),
    ("time", "f8"),
    ("slot", "i8"),
    ("camera", "i8"),
    ("class_id", "i8"),
    ("previous", "i8"),  # the index of the same track's previous measurement, or NONE
    ("previous_trajectory", "i8"),  # without one: the trajectory of the track's last decided sample, or NONE
    ("continuity_gain", "f8"),  # for having the same trajectory as that sample
    ("clutter_cost", "f8"),  # of being a false detection
    ("candidates", "i4", MAX_CANDIDATE_COUNT),  # nearby trajectories, or NONE
    ("appearance_trajectories", "i4", MAX_CANDIDATE_COUNT),  # decided trajectories, or NONE
    ("appearance_gains", "f4", MAX_CANDIDATE_COUNT),  # for each of those
    ("trajectory", "i8"),
    ("next", "i8"),  # the index of the next measurement in that trajectory, or NONE
    ("is_marked", "i8"),  # scratch: whether a merge would move it
    ("visit", "i8"),  # scratch: marks the measurements of the trajectory that is being evaluated
])  # fmt: skip


@kernel
def copy_filter(destination: Record, source: Record) -> None:
    for row in range(4):
        destination.mean[row] = source.mean[row]
        for column in range(4):
            destination.covariance[row, column] = source.covariance[row, column]
    destination.time = source.time
    destination.slot = source.slot
    destination.scale = source.scale
    destination.class_id = source.class_id
    destination.log_odds = source.log_odds


@kernel
def _initiate(state: Record, measurement: Record, config: Record) -> None:
    for row in range(4):
        state.mean[row] = measurement.position[row] if row < 2 else 0.0
        for column in range(4):
            state.covariance[row, column] = measurement.covariance[row, column] if max(row, column) < 2 else 0.0
    for row in range(2, 4):
        state.covariance[row, row] = (config.initial_speed * measurement.scale) ** 2
    state.time = measurement.time
    state.slot = measurement.slot
    state.scale = measurement.scale
    state.class_id = measurement.class_id
    state.log_odds = 0.0


@kernel
def predict(state: Record, time: float, config: Record) -> None:
    """Advance to `time`. The velocity is an Ornstein-Uhlenbeck process, so a long absence does not extrapolate far."""
    seconds = max(time - state.time, 0.0)
    time_constant = config.velocity_time_constant
    decay = np.exp(-seconds / time_constant)
    travel = time_constant * (1 - decay)
    covariance = state.covariance
    for axis in range(2):
        state.mean[axis] += travel * state.mean[axis + 2]
        state.mean[axis + 2] *= decay
        for other in range(4):
            covariance[axis, other] += travel * covariance[axis + 2, other]
            covariance[axis + 2, other] *= decay
    for axis in range(2):
        for other in range(4):
            covariance[other, axis] += travel * covariance[other, axis + 2]
            covariance[other, axis + 2] *= decay
    speed_variance = (config.standing_speed * state.scale) ** 2
    speed_variance += config.turn_ratio**2 * (state.mean[2] ** 2 + state.mean[3] ** 2)
    position_noise = speed_variance * time_constant * (2 * seconds - travel * (3 - decay))
    position_noise += (config.position_diffusion * state.scale) ** 2 * seconds
    cross_noise = speed_variance * travel * (1 - decay)
    for axis in range(2):
        covariance[axis, axis] += position_noise
        covariance[axis, axis + 2] += cross_noise
        covariance[axis + 2, axis] += cross_noise
        covariance[axis + 2, axis + 2] += speed_variance * (1 - decay * decay)
    state.time += seconds


@kernel
def _correct(state: Record, measurement: Record, config: Record) -> float:
    """Apply a measurement of the current slot, whose time may differ a little from the state's. Return its cost."""
    seconds = measurement.time - state.time
    covariance = state.covariance
    noise = measurement.covariance
    error_x = measurement.position[0] - state.mean[0] - seconds * state.mean[2]
    error_y = measurement.position[1] - state.mean[1] - seconds * state.mean[3]
    # The covariances of the state with the predicted x and y.
    with_x = (
        covariance[0, 0] + seconds * covariance[0, 2],
        covariance[1, 0] + seconds * covariance[1, 2],
        covariance[2, 0] + seconds * covariance[2, 2],
        covariance[3, 0] + seconds * covariance[3, 2],
    )
    with_y = (
        covariance[0, 1] + seconds * covariance[0, 3],
        covariance[1, 1] + seconds * covariance[1, 3],
        covariance[2, 1] + seconds * covariance[2, 3],
        covariance[3, 1] + seconds * covariance[3, 3],
    )
    xx = with_x[0] + seconds * with_x[2] + noise[0, 0]
    xy = with_x[1] + seconds * with_x[3] + noise[0, 1]
    yy = with_y[1] + seconds * with_y[3] + noise[1, 1]
    determinant = xx * yy - xy * xy
    squared_distance = (error_x * error_x * yy - 2 * error_x * error_y * xy + error_y * error_y * xx) / determinant
    freedom = config.degrees_of_freedom
    cost = 0.5 * np.log(determinant / measurement.scale**4 * (1 + squared_distance / freedom) ** (freedom + 2))

    outlier_inflation = max((squared_distance - 2) / (freedom + 2), 0.0)
    xx += outlier_inflation * noise[0, 0]
    xy += outlier_inflation * noise[0, 1]
    yy += outlier_inflation * noise[1, 1]
    inverse_determinant = 1 / (xx * yy - xy * xy)
    for row in range(4):
        gain_x = (with_x[row] * yy - with_y[row] * xy) * inverse_determinant
        gain_y = (with_y[row] * xx - with_x[row] * xy) * inverse_determinant
        state.mean[row] += gain_x * error_x + gain_y * error_y
        for column in range(row + 1):
            covariance[row, column] -= gain_x * with_x[column] + gain_y * with_y[column]
            covariance[column, row] = covariance[row, column]
    return float(cost)


@kernel
def _compute_absence_cost(state: Record, last_slot: int, config: Record) -> float:
    """Return the cost of a person who has no measurement after the state's, up to `last_slot`: hidden, or gone."""
    frame_count = max(last_slot - state.slot, 0) / config.slot_stride
    return float(min(config.presence_cost * frame_count, config.endpoint_cost))


@kernel
def compute_ending_cost(state: Record, last_slot: int, config: Record) -> float:
    """Return the cost of closing a trajectory at `last_slot`. It is negative if false detections explain it better."""
    return float(min(_compute_absence_cost(state, last_slot, config), state.log_odds)) if state.scale else 0.0


@noinline_kernel
def add_measurement(state: Record, measurement: Record, config: Record) -> float:
    """Extend the trajectory whose filter is `state`, and return the cost of that."""
    cost = 0.0
    if state.scale == 0:
        _initiate(state, measurement, config)
        cost = config.endpoint_cost
    elif state.class_id != measurement.class_id:
        return np.inf
    else:
        if measurement.slot > state.slot:
            elapsed_frames = (measurement.slot - state.slot) / config.slot_stride
            cost = config.presence_cost * min(elapsed_frames, 1.0)
            cost += _compute_absence_cost(state, measurement.slot - config.slot_stride, config)
            hidden_seconds = (measurement.slot - state.slot - config.slot_stride) * SLOT_SECONDS
            if hidden_seconds > 0:
                cost += config.return_cost + config.hidden_cost_per_second * hidden_seconds
            predict(state, measurement.time, config)
            state.slot = measurement.slot
            state.scale += 0.1 * (measurement.scale - state.scale)
        cost += _correct(state, measurement, config)
    state.log_odds += measurement.clutter_cost - cost
    return float(cost)
