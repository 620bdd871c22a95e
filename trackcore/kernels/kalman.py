"""A constant-velocity Kalman filter over a cxcywh box: four independent (position, velocity) filters in SIMD lanes.

The kernels update a KALMAN_STATE_DTYPE record in place. Noise is measured in box heights and seconds, so one
MotionModel serves every resolution and frame rate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trackcore.kernels import simd
from trackcore.kernels.geometry import Box, BoxLike, BoxTransform, to_box, transform_cxcywh, transform_velocity
from trackcore.kernels.jit import Record, kernel
from trackcore.kernels.simd import Vector

KALMAN_STATE_DTYPE = np.dtype([
    ("position", "f8", 4),  # cxcywh
    ("velocity", "f8", 4),  # pixels per second
    ("position_variance", "f8", 4),
    ("cross_covariance", "f8", 4),  # of position and velocity
    ("velocity_variance", "f8", 4),
])  # fmt: skip

MIN_SIZE_PIXELS = 1.0  # the lower bound of a predicted width or height


@dataclass(frozen=True)
class MotionModel:
    """Noise parameters for centre x, centre y, width and height. Standard deviations are in box heights."""

    measurement_std: Box
    position_noise_std: Box  # of the position's random walk over one second
    velocity_noise_std: Box  # of the velocity's random walk over one second
    initial_velocity_std: Box
    velocity_damping: Box = (0, 0, 0, 0)  # the fraction of the velocity lost per second
    relative_velocity_noise_std: float = 0.0  # more of the velocity's random walk, as a fraction of the velocity


class Moments(NamedTuple):
    """A KALMAN_STATE_DTYPE record in registers."""

    position: Vector
    velocity: Vector
    position_variance: Vector
    cross_covariance: Vector
    velocity_variance: Vector


@kernel
def load_moments(state: Record) -> Moments:
    return Moments(
        simd.load(state.position),
        simd.load(state.velocity),
        simd.load(state.position_variance),
        simd.load(state.cross_covariance),
        simd.load(state.velocity_variance),
    )


@kernel
def store_moments(moments: Moments, state: Record) -> None:
    simd.store(moments.position, state.position)
    simd.store(moments.velocity, state.velocity)
    simd.store(moments.position_variance, state.position_variance)
    simd.store(moments.cross_covariance, state.cross_covariance)
    simd.store(moments.velocity_variance, state.velocity_variance)


@kernel
def copy_state(target: Record, source: Record) -> None:
    store_moments(load_moments(source), target)


@kernel
def initiate_state(state: Record, measurement: BoxLike, model: Record, measurement_noise_scale: float) -> None:
    height = max(measurement[3], MIN_SIZE_PIXELS)
    simd.store(simd.pack(*to_box(measurement)), state.position)
    simd.store(0.0, state.velocity)
    simd.store((simd.load(model.measurement_std) * height * measurement_noise_scale) ** 2, state.position_variance)
    simd.store(0.0, state.cross_covariance)
    simd.store((simd.load(model.initial_velocity_std) * height) ** 2, state.velocity_variance)


@kernel
def predict_moments(state: Moments, seconds: float, model: Record, process_noise_scale: float) -> Moments:
    """Return `state` after `seconds`. `process_noise_scale` multiplies the position and velocity noise deviations."""
    variance_scale = (state.position[3] * process_noise_scale) ** 2 * seconds
    decay = 1 / (1 + simd.load(model.velocity_damping) * seconds)
    step = seconds * decay
    position_noise = simd.load(model.position_noise_std) ** 2 * variance_scale
    velocity_noise = simd.load(model.velocity_noise_std) ** 2 * variance_scale
    velocity_noise += (model.relative_velocity_noise_std * state.velocity) ** 2 * seconds
    mean_velocity_variance = state.velocity_variance + velocity_noise * (1 / 3)  # faster than a division
    variance_from_velocity = step * (2 * state.cross_covariance + step * mean_velocity_variance)
    min_position = simd.pack(-np.inf, -np.inf, MIN_SIZE_PIXELS, MIN_SIZE_PIXELS)
    return Moments(
        position=simd.maximum(state.position + step * state.velocity, min_position),
        velocity=state.velocity * decay,
        position_variance=state.position_variance + (variance_from_velocity + position_noise),
        cross_covariance=decay * (state.cross_covariance + step * (state.velocity_variance + velocity_noise / 2)),
        velocity_variance=decay * decay * (state.velocity_variance + velocity_noise),
    )


@kernel
def predict_state(state: Record, seconds: float, model: Record, process_noise_scale: float) -> None:
    store_moments(predict_moments(load_moments(state), seconds, model, process_noise_scale), state)


@kernel
def add_measurement_variance(variance: Vector, measurement_std: Vector, height: Vector, noise_scale: Vector) -> Vector:
    """`measurement_std` is in box heights, and `noise_scale` multiplies it."""
    return variance + (measurement_std * (simd.maximum(height, MIN_SIZE_PIXELS) * noise_scale)) ** 2


@kernel
def compute_innovation_variance(state: Record, model: Record, measurement_noise_scale: float) -> Vector:
    """Return the variance of a measurement around the state's position."""
    return add_measurement_variance(
        simd.load(state.position_variance), simd.load(model.measurement_std), state.position[3], measurement_noise_scale
    )


@kernel
def compute_innovation(state: Record, measurement: BoxLike) -> Vector:
    return simd.pack(*to_box(measurement)) - simd.load(state.position)


@kernel
def update_state(state: Record, measurement: BoxLike, model: Record, measurement_noise_scale: float) -> None:
    """Correct with a cxcywh `measurement`. `measurement_noise_scale` multiplies `model.measurement_std`."""
    position, velocity, variance, covariance, velocity_variance = load_moments(state)
    precision = 1 / compute_innovation_variance(state, model, measurement_noise_scale)
    innovation = compute_innovation(state, measurement)
    updated = Moments(
        position=position + variance * precision * innovation,
        velocity=velocity + covariance * precision * innovation,
        position_variance=variance - variance * variance * precision,
        cross_covariance=covariance - variance * covariance * precision,
        velocity_variance=velocity_variance - covariance * covariance * precision,
    )
    store_moments(updated, state)


@kernel
def apply_camera_motion(state: Record, transform: BoxTransform) -> None:
    simd.store(transform_cxcywh(simd.load(state.position), transform), state.position)
    simd.store(transform_velocity(simd.load(state.velocity), transform), state.velocity)


@kernel
def compute_squared_mahalanobis(
    state: Record, measurement: BoxLike, model: Record, measurement_noise_scale: float
) -> float:
    """Return the squared Mahalanobis distance of `measurement` from the state. Its mean is 4 under the model."""
    variance = compute_innovation_variance(state, model, measurement_noise_scale)
    terms = compute_innovation(state, measurement) ** 2 / variance
    return float(terms[0] + terms[1] + terms[2] + terms[3])
