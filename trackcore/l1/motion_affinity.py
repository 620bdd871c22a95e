"""The candidate pairs of tracks and detections in an association pass, and their affinity by motion.

Each step is a short loop of its own over all tracks or pairs, and four pairs are scored at once. In one nested loop,
the processor would wait for each pair's divisions and for each mispredicted branch in turn.
"""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.geometry import (
    compute_centre_and_size,
    compute_height_iou,
    compute_iou,
    cxcywh_to_xyxy,
    expand_box,
    gather_columns,
    get_box,
    to_box,
)
from trackcore.kernels.jit import Record, kernel
from trackcore.kernels.kalman import add_measurement_variance
from trackcore.kernels.simd import Vector, Vectors
from trackcore.kernels.spatial_grid import Grid, query_grid
from trackcore.l1.costs import CHI2_95_4DOF
from trackcore.l1.state import LONG_STEP_SECONDS, ScratchBuffers

TRACK_INDEX, DETECTION_INDEX = range(2)  # the rows of `ScratchBuffers.pair_indices`
IOU, AFFINITY, _LOG_TERM = range(3)  # the rows of `ScratchBuffers.pair_values`
# The columns of `ScratchBuffers.queries`. The cues are the likelihood's weight, the expected score, and two costs.
_SEARCH_BOX, _BOX, _POSITION, _VARIANCE, _CUES = range(0, 20, simd.LANE_COUNT)

# The likelihood as a similarity
_STUDENT_T_DOF = 4  # `_compute_likelihood_term` relies on its being the number of axes
_REFERENCE_STD = 0.05  # in box heights: the uncertainty at which a perfect fit has similarity 1
_LOG_LIKELIHOOD_RANGE = 10.0  # from similarity 1 to similarity 0
_MIN_NEW_TRACK_LIKELIHOOD_WEIGHT = 0.7  # until its second detection, a track's velocity is unknown


@kernel
def uses_likelihood(config: Record) -> bool:
    return bool(config.likelihood_crossover_std < np.inf)


@kernel
def _compute_likelihood_weight(track: Record, config: Record) -> Vector:
    """Return the weight of the likelihood against the IoU, from 0 to 1. It rises with the prediction's uncertainty."""
    variance = track.filter.position_variance[0]
    weight = variance / (variance + (config.likelihood_crossover_std * track.filter.position[3]) ** 2)
    is_new = track.last_update_time == track.start_time
    return simd.maximum(weight, _MIN_NEW_TRACK_LIKELIHOOD_WEIGHT * is_new)


@kernel
def write_query(
    track: Record, costs: tuple[float, float], uses_gate: bool, pass_config: Record, config: Record, query: Array
) -> None:
    """`costs` lower the affinity of all the track's pairs. With `uses_gate`, its candidates need not overlap it."""
    position = simd.load(track.filter.position)
    variance = simd.load(track.filter.position_variance)
    cxcywh = (
        get_box(track.observation_history, 0) if pass_config.use_last_observation else to_box(track.filter.position)
    )
    box = simd.pack(*cxcywh_to_xyxy(cxcywh))
    search_box = box
    if uses_gate:  # Every box inside the Mahalanobis gate overlaps this region.
        measurement_variance = (simd.load(config.motion_model.measurement_std) * position[3]) ** 2
        radius = simd.sqrt(CHI2_95_4DOF * (variance + measurement_variance))
        search_box = expand_box(box, radius)
    simd.store(search_box, query, _SEARCH_BOX)
    simd.store(box, query, _BOX)
    simd.store(position, query, _POSITION)
    simd.store(variance, query, _VARIANCE)
    weight = _compute_likelihood_weight(track, config)
    simd.store(simd.pack(weight, track.score + track.score_trend, costs[0], costs[1]), query, _CUES)


@kernel
def append_pairs(scratch: ScratchBuffers, grid: Grid, track_index: int, start: int) -> int:
    """Pair a track with each detection in its search box, from pair `start`. Returns the new number of pairs."""
    search_box = get_box(scratch.queries, track_index)
    stop = start + query_grid(grid, scratch.grid_buffers, search_box, scratch.pair_indices[DETECTION_INDEX, start:])
    while True:  # Writing whole vectors makes the number of iterations predictable.
        for lane in range(2 * simd.LANE_COUNT):
            scratch.pair_indices[TRACK_INDEX, np.uint64(start + lane)] = track_index
        start += 2 * simd.LANE_COUNT
        if start >= stop:
            return stop


@kernel
def _gather_scores(detections: Array, rows: Array) -> Vector:
    return simd.pack(detections[rows[0], 4], detections[rows[1], 4], detections[rows[2], 4], detections[rows[3], 4])


@kernel
def _compute_likelihood_term(
    position: Vectors, variance: Vectors, box: Vectors, score: Vector, time_step: float, config: Record
) -> Vector:
    """Return the inverse square of a detection's likelihood under a prediction, with Student's t errors.

    A long `time_step` widens every prediction. The reference variance of the centre's two axes then grows with it, as
    that of a random walk does, so that true matches keep their similarity.
    """
    cxcywh = compute_centre_and_size(box)
    noise_scale = config.base_noise_scale + config.score_noise_gain * (1 - score)
    reference_variance = _REFERENCE_STD**2 * position[3] * cxcywh[3]
    # Products over the axes take one division and one logarithm, where sums would take eight of each.
    variance_product = inflated_product = simd.pack(1.0, 1.0, 1.0, 1.0)
    for axis in range(4):
        measurement_std = config.motion_model.measurement_std[axis]
        innovation_variance = add_measurement_variance(variance[axis], measurement_std, position[3], noise_scale)
        variance_product *= innovation_variance
        inflated_product *= innovation_variance + (cxcywh[axis] - position[axis]) ** 2 / _STUDENT_T_DOF
    scaled_error = inflated_product / (variance_product * reference_variance)
    step_factor = min(1.0, LONG_STEP_SECONDS / time_step) ** 2
    return scaled_error**_STUDENT_T_DOF * inflated_product * step_factor


@kernel
def score_pairs(
    scratch: ScratchBuffers, pair_count: int, detections: Array, time_step: float, pass_config: Record, config: Record
) -> None:
    """Set each pair's IOU, and its AFFINITY: IoU and likelihood, weighted by the pass's cues, minus `min_affinity`."""
    queries = scratch.queries
    values = scratch.pair_values
    for lane in range(simd.LANE_COUNT - 1):  # The spare lanes of the last vector read valid rows.
        scratch.pair_indices[TRACK_INDEX, pair_count + lane] = scratch.pair_indices[TRACK_INDEX, 0]
        scratch.pair_indices[DETECTION_INDEX, pair_count + lane] = 0
    for start in range(0, pair_count, simd.LANE_COUNT):
        track_rows = scratch.pair_indices[TRACK_INDEX, start:]
        detection_rows = scratch.pair_indices[DETECTION_INDEX, start:]
        track_box = gather_columns(queries, track_rows, _BOX)
        box = gather_columns(detections, detection_rows, 0)
        iou = compute_iou(track_box, box)
        simd.store(iou, values, IOU, start)
        simd.store(
            iou * compute_height_iou(track_box, box) if pass_config.use_height_iou else iou, values, AFFINITY, start
        )
        if uses_likelihood(config):
            position = gather_columns(queries, track_rows, _POSITION)
            variance = gather_columns(queries, track_rows, _VARIANCE)
            score = _gather_scores(detections, detection_rows)
            simd.store(
                _compute_likelihood_term(position, variance, box, score, time_step, config), values, _LOG_TERM, start
            )
    for start in range(0, pair_count, simd.LANE_COUNT):
        track_rows = scratch.pair_indices[TRACK_INDEX, start:]
        likelihood_weight, expected_score, missed_cost, tentative_cost = gather_columns(queries, track_rows, _CUES)
        score = _gather_scores(detections, scratch.pair_indices[DETECTION_INDEX, start:])
        affinity = simd.load(values, AFFINITY, start)
        if uses_likelihood(config):
            similarity = 1 - simd.log(simd.load(values, _LOG_TERM, start)) / 2 * (1 / _LOG_LIKELIHOOD_RANGE)
            blend = affinity + likelihood_weight * (similarity - affinity)
            # After a long gap every likelihood is low, but a close overlap still counts.
            affinity = simd.maximum(blend, affinity**2)
        affinity *= 1 - pass_config.score_weight * (1 - score)
        affinity -= pass_config.score_difference_cost * simd.absolute(expected_score - score)
        simd.store(affinity - pass_config.min_affinity - missed_cost - tentative_cost, values, AFFINITY, start)
