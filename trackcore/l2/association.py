"""The link assignment: chooses again which earlier tracklet each pending tracklet continues."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import kalman, simd
from trackcore.kernels.assignment import EDGE_DTYPE, insert_top_k_edge, solve_assignment
from trackcore.kernels.geometry import to_box
from trackcore.kernels.jit import Record, allocating_kernel, kernel, noinline_kernel
from trackcore.l2.costs import compute_appearance_affinity, compute_score_cost, has_left_image, sum_chain_embeddings
from trackcore.l2.motion_costs import CandidateBatch, compute_motion_costs, create_candidate_batch
from trackcore.l2.scene_noise import estimate_scene_noise
from trackcore.l2.state import EXPIRED, NO_INDEX, PENDING
from trackcore.l2.tracklets import NoiseScales, filter_point, get_noise_scales

_MAX_SPEED = 3.0  # box heights per second
_MAX_CANDIDATES_PER_TRACKLET = 16
# Budgets of one window, which only piles or flickers of thousands of boxes reach: pairs tested, and pairs scored.
_TESTED_PAIR_BUDGET = 100_000_000
_SCORED_PAIR_BUDGET = 4_000_000
_CONTIGUOUS_FRAME_PERIODS = 1.5  # a shorter gap has no missed frame
_DIFFUSE_NOISE_SCALE = 10.0  # initiates a filter so that its first point, which is filtered next, counts only once


class _EndedTracklets(NamedTuple):
    indices: Array  # ascending
    end_points: Array  # from `_gather_end_points`


@kernel
def filter_forwards(points: Array, tracklets: Array, tracklet_index: int, config: Record, noise: NoiseScales) -> None:
    """Recompute a tracklet's `forward_state`, continuing from its current predecessor."""
    tracklet = tracklets[tracklet_index]
    point_index = tracklet.first_point_index
    if tracklet.previous_index != NO_INDEX:
        kalman.copy_state(tracklet.forward_state, tracklets[tracklet.previous_index].forward_state)
        time = tracklets[tracklet.previous_index].end_time
    else:
        kalman.initiate_state(
            tracklet.forward_state, points[point_index].cxcywh, config.motion_model, _DIFFUSE_NOISE_SCALE
        )
        time = tracklet.start_time
    while point_index != NO_INDEX and point_index <= tracklet.last_point_index:
        point = points[point_index]
        filter_point(tracklet.forward_state, point, point.time - time, config, noise)
        time = point.time
        point_index = point.next_index


@kernel
def _filter_backwards(points: Array, tracklets: Array, tracklet_index: int, config: Record, noise: NoiseScales) -> None:
    """Recompute a tracklet's `backward_state`, continuing from its current successor."""
    tracklet = tracklets[tracklet_index]
    point_index = tracklet.last_point_index
    if tracklet.next_index != NO_INDEX:
        kalman.copy_state(tracklet.backward_state, tracklets[tracklet.next_index].backward_state)
        time = tracklets[tracklet.next_index].start_time
    else:
        kalman.initiate_state(
            tracklet.backward_state, points[point_index].cxcywh, config.motion_model, _DIFFUSE_NOISE_SCALE
        )
        time = tracklet.end_time
    while point_index >= tracklet.first_point_index:
        point = points[point_index]
        filter_point(tracklet.backward_state, point, time - point.time, config, noise)
        time = point.time
        point_index = point.previous_index


@kernel
def _link_tracklets(points: Array, tracklets: Array, earlier_index: int, later_index: int) -> None:
    earlier = tracklets[earlier_index]
    later = tracklets[later_index]
    earlier.next_index = later_index
    later.previous_index = earlier_index
    if earlier.last_point_index != NO_INDEX:
        points[earlier.last_point_index].next_index = later.first_point_index
        points[later.first_point_index].previous_index = earlier.last_point_index


@kernel
def _unlink_tracklet(points: Array, tracklets: Array, later_index: int) -> None:
    """Detach a tracklet from its predecessor, if it has one."""
    later = tracklets[later_index]
    if later.previous_index == NO_INDEX:
        return
    earlier = tracklets[later.previous_index]
    earlier.next_index = later.previous_index = NO_INDEX
    points[later.first_point_index].previous_index = NO_INDEX
    if earlier.last_point_index != NO_INDEX:
        points[earlier.last_point_index].next_index = NO_INDEX


@allocating_kernel
def _gather_end_points(tracklets: Array, ended_indices: Array) -> Array:
    """Return the rows end time, centre x and centre y, with a column for each of `ended_indices` and spare ones."""
    end_points = np.zeros((3, len(ended_indices) + simd.LANE_COUNT))
    for position in range(len(ended_indices)):
        tracklet = tracklets[ended_indices[position]]
        end_points[0, position] = tracklet.end_time
        end_points[1, position] = tracklet.forward_state.position[0]
        end_points[2, position] = tracklet.forward_state.position[1]
    return end_points


@kernel
def _select_candidates(
    tracklets: Array,
    ended: _EndedTracklets,
    positions: tuple[int, int],
    later: Record,
    max_gap_seconds: float,
    candidate_indices: Array,
) -> int:
    """List the tracklets at `positions` (start, stop) of `ended` that `later` may continue. Returns their count."""
    x, y, _, height = to_box(later.backward_state.position)
    candidate_count = 0
    for start in range(positions[0], positions[1], simd.MAX_BIT_COUNT):
        stop = min(start + simd.MAX_BIT_COUNT, positions[1])
        bits = 0
        for position in range(start, stop, simd.LANE_COUNT):
            gap_seconds = later.start_time - simd.load(ended.end_points, 0, position)
            distance = simd.absolute(simd.load(ended.end_points, 1, position) - x)
            distance += simd.absolute(simd.load(ended.end_points, 2, position) - y)
            is_reachable = distance <= (1 + _MAX_SPEED * gap_seconds) * height
            bits |= simd.to_bits((gap_seconds > 0) & (gap_seconds <= max_gap_seconds) & is_reachable) << (
                position - start
            )
        bits &= (1 << (stop - start)) - 1
        while bits:
            earlier_index = ended.indices[np.uint32(start + simd.count_trailing_zeros(bits))]
            earlier = tracklets[earlier_index]
            candidate_indices[np.uint32(candidate_count)] = earlier_index
            candidate_count += (earlier.class_id == later.class_id) | (earlier.l1_id == later.l1_id)
            bits &= bits - 1
    return candidate_count


@kernel
def _compute_gap_position_std(earlier: Record, later: Record, model: Record, noise_scale: float) -> float:
    """Return the standard deviation of the centre x predicted across the gap, in predicted box widths."""
    gap_seconds = later.start_time - earlier.end_time
    prediction = kalman.predict_moments(kalman.load_moments(earlier.forward_state), gap_seconds, model, noise_scale)
    return float(np.sqrt(prediction.position_variance[0]) / prediction.position[2])


@noinline_kernel
def _write_link_edges(
    state: Record,
    points: Array,
    tracklets: Array,
    tracklet_embeddings: Array,
    embedding_sums: tuple[Array, Array],
    pending_indices: Array,
    ended: _EndedTracklets,
    config: Record,
    batch: CandidateBatch,
    edges: Array,
) -> int:
    """Write the links of positive affinity to `edges`, and return their count.

    A row indexes `pending_indices`, and a column indexes `tracklets`. `embedding_sums` is from `sum_chain_embeddings`.
    """
    forward_sums, backward_sums = embedding_sums
    noise_scale = get_noise_scales(state, config).process
    prior = config.link_prior * noise_scale**config.prior_process_exponent
    gap_cost_per_second = config.gap_cost_per_second / noise_scale**config.gap_cost_process_exponent
    dof = config.student_t_dof / noise_scale**config.dof_process_exponent
    contiguous_seconds = _CONTIGUOUS_FRAME_PERIODS * state.clock.frame_period
    max_gap_seconds = max(config.relink_time, contiguous_seconds)
    max_tested_count = _TESTED_PAIR_BUDGET // len(pending_indices)
    max_scored_count = _SCORED_PAIR_BUDGET // len(pending_indices)
    max_appearance_affinity = config.embedding_weight * config.neutral_distance if tracklet_embeddings.shape[1] else 0.0
    max_motion_cost = (
        prior + noise_scale * (config.same_l1_id_bonus + config.contiguous_bonus) + max_appearance_affinity
    )
    edge_count = 0
    stop = 0
    for row in range(len(pending_indices)):
        later_index = pending_indices[row]
        later = tracklets[later_index]
        row_start = edge_count
        while stop < len(ended.indices) and ended.indices[stop] < later_index:  # they are in order of their start
            stop += 1
        positions = (max(0, stop - max_tested_count), stop)
        candidate_count = _select_candidates(
            tracklets, ended, positions, later, max_gap_seconds, batch.tracklet_indices
        )
        candidate_count = min(candidate_count, max_scored_count)
        candidate_count = compute_motion_costs(
            batch, candidate_count, tracklets, later, config.motion_model, noise_scale, dof, max_motion_cost
        )
        for position in range(candidate_count):
            earlier_index = batch.tracklet_indices[position]
            earlier = tracklets[earlier_index]
            gap_seconds = later.start_time - earlier.end_time
            # The next person to enter there may be anybody, so the site's gallery decides, from all its cameras.
            if tracklet_embeddings.shape[1] and has_left_image(earlier, gap_seconds, state.image_size, config):
                continue
            affinity = prior - batch.motion_costs[position]
            affinity -= compute_score_cost(points, earlier, later, config)
            affinity -= gap_cost_per_second * gap_seconds
            if earlier.l1_id == later.l1_id:
                contiguous_bonus = config.contiguous_bonus if gap_seconds < contiguous_seconds else 0.0
                affinity += noise_scale * (config.same_l1_id_bonus + contiguous_bonus)
            if tracklet_embeddings.shape[1] and affinity > -max_appearance_affinity:
                earlier_sums = forward_sums if earlier.status == PENDING else tracklet_embeddings
                affinity += compute_appearance_affinity(
                    earlier_sums, earlier_index, backward_sums, later_index, state.distance_scale, config
                )
            _, edge_count = insert_top_k_edge(
                edges, row_start, edge_count, _MAX_CANDIDATES_PER_TRACKLET, row, earlier_index, affinity
            )
    return edge_count


@allocating_kernel
def link_pending_tracklets(
    state: Record, frames: Array, points: Array, tracklets: Array, tracklet_embeddings: Array, config: Record
) -> None:
    """Replace the predecessor of every pending tracklet by the result of one global assignment."""
    state.unlinked_frame_count = 0
    estimate_scene_noise(state, frames, points)
    pending_indices = np.empty(state.tracklet_count, np.int32)
    ended_indices = np.empty(state.tracklet_count, np.uint32)
    pending_count = 0
    ended_count = 0
    for tracklet_index in range(state.tracklet_count):
        tracklet = tracklets[tracklet_index]
        if tracklet.status == PENDING:
            pending_indices[pending_count] = tracklet_index
            pending_count += 1
        if tracklet.status != EXPIRED and tracklet.end_time < state.clock.now:
            ended_indices[ended_count] = tracklet_index
            ended_count += 1
    if pending_count == 0:
        return
    pending_indices = pending_indices[:pending_count]
    ended_indices = ended_indices[:ended_count]
    noise = get_noise_scales(state, config)
    for tracklet_index in pending_indices:
        filter_forwards(points, tracklets, tracklet_index, config, noise)
    for tracklet_index in pending_indices[::-1]:
        _filter_backwards(points, tracklets, tracklet_index, config, noise)
    embedding_sums = sum_chain_embeddings(tracklets[: state.tracklet_count], tracklet_embeddings, pending_indices)
    batch = create_candidate_batch(ended_count)
    edges = np.empty(pending_count * _MAX_CANDIDATES_PER_TRACKLET, EDGE_DTYPE)
    edge_count = _write_link_edges(
        state,
        points,
        tracklets,
        tracklet_embeddings,
        embedding_sums,
        pending_indices,
        _EndedTracklets(ended_indices, _gather_end_points(tracklets, ended_indices)),
        config,
        batch,
        edges,
    )
    for later_index in pending_indices:
        _unlink_tracklet(points, tracklets, later_index)
    matches = solve_assignment(edges[:edge_count], pending_count, state.tracklet_count)
    for row in range(pending_count):
        if matches[row] >= 0:
            _link_tracklets(points, tracklets, matches[row], pending_indices[row])
            earlier = tracklets[matches[row]]
            later = tracklets[pending_indices[row]]
            earlier.gap_position_std = _compute_gap_position_std(earlier, later, config.motion_model, noise.process)
