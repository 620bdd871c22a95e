"""The evidence from motion, in log odds, that a tracklet continues each of its candidate predecessors.

A crowd has thousands of such pairs in each window, so the loops over them stay free of branches and of library calls.
"""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.geometry import gather_columns, to_box
from trackcore.kernels.jit import Record, allocating_kernel, kernel
from trackcore.kernels.kalman import Moments, load_moments, predict_moments
from trackcore.kernels.simd import Vector, Vectors

_REFERENCE_POSITION_STD = 0.1  # in box heights: the uncertainty at which a perfect fit earns the whole link prior
# The columns of `CandidateBatch.terms`. The first two have a value for each axis.
_DETERMINANTS, _INFLATED_DETERMINANTS, _MEAN_HEIGHT = range(0, 12, simd.LANE_COUNT)


class CandidateBatch(NamedTuple):
    """Scratch buffers for the candidate predecessors of one tracklet, with a row for each."""

    tracklet_indices: Array
    terms: Array
    motion_costs: Array


@allocating_kernel
def create_candidate_batch(min_capacity: int) -> CandidateBatch:
    capacity = min_capacity + simd.LANE_COUNT
    return CandidateBatch(np.empty(capacity, np.uint32), np.ones((capacity, _MEAN_HEIGHT + 1)), np.empty(capacity))


@kernel
def _compare_moments(forward: Moments, backward: Moments) -> tuple[Vector, Vector]:
    """Return the squared Mahalanobis distance times the determinant of the summed covariance, and that determinant.

    The backward filter runs in reversed time, so its velocity and its cross covariance have the opposite sign.
    """
    position_error = forward.position - backward.position
    velocity_error = forward.velocity + backward.velocity
    position_variance = forward.position_variance + backward.position_variance
    covariance = forward.cross_covariance - backward.cross_covariance
    velocity_variance = forward.velocity_variance + backward.velocity_variance
    quadratic_form = (
        position_error * position_error * velocity_variance
        - 2 * position_error * velocity_error * covariance
        + velocity_error * velocity_error * position_variance
    )
    return quadratic_form, position_variance * velocity_variance - covariance * covariance


@kernel
def _multiply_all(factors: Vectors) -> Vector:
    return factors[0] * factors[1] * (factors[2] * factors[3])


@kernel
def _multiply_axes(terms: Array, first_row: int, first_column: int) -> Vector:
    """Return the product over the axes for each of four candidates."""
    rows = (first_row, first_row + 1, first_row + 2, first_row + 3)
    return _multiply_all(gather_columns(terms, rows, first_column))


@kernel
def compute_motion_costs(
    batch: CandidateBatch,
    count: int,
    tracklets: Array,
    later: Record,
    model: Record,
    noise_scale: float,
    dof: float,
    max_cost: float,
) -> int:
    """Set `batch.motion_costs` for the first `count` of `batch.tracklet_indices`, and return how many remain.

    A cost is the negative log odds that the candidate's forward state, predicted across the gap, and the backward state
    of `later` describe one object. The errors follow Student's t with `dof` degrees of freedom. Candidates whose cost
    is not below `max_cost` are removed; the others keep their order.
    """
    terms = batch.terms
    backward = load_moments(later.backward_state)
    for index in range(count):
        earlier = tracklets[batch.tracklet_indices[index]]
        gap_seconds = later.start_time - earlier.end_time
        forward = predict_moments(load_moments(earlier.forward_state), gap_seconds, model, noise_scale)
        quadratic_form, determinant = _compare_moments(forward, backward)
        simd.store(determinant, terms, index, _DETERMINANTS)
        simd.store(determinant + quadratic_form * (1 / dof), terms, index, _INFLATED_DETERMINANTS)
        terms[index, _MEAN_HEIGHT] = (forward.position[3] + backward.position[3]) / 2

    reference_factor = _REFERENCE_POSITION_STD**4 * _multiply_all(to_box(model.initial_velocity_std))
    for start in range(0, count, simd.LANE_COUNT):
        determinant_product = _multiply_axes(terms, start, _DETERMINANTS)
        error_product = _multiply_axes(terms, start, _INFLATED_DETERMINANTS) / determinant_product
        heights = terms[start:, _MEAN_HEIGHT]
        reference_product = reference_factor * simd.pack(*to_box(heights)) ** 8
        costs = (dof + 2) / 2 * simd.log(error_product) + simd.log(determinant_product / reference_product**2) / 2
        simd.store(costs, batch.motion_costs, start)

    kept_count = 0
    for index in range(count):
        cost = batch.motion_costs[index]
        batch.tracklet_indices[np.uint64(kept_count)] = batch.tracklet_indices[index]
        batch.motion_costs[np.uint64(kept_count)] = cost
        kept_count += cost < max_cost
    return kept_count
