"""The evidence from scores and appearance, in log odds, that one tracklet continues another."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.jit import Record, allocating_kernel, kernel
from trackcore.l2.state import HISTORY_SECONDS, NO_INDEX, PENDING
from trackcore.vision.embeddings import blend_rows, compute_cosine_distance


@kernel
def compute_score_cost(points: Array, earlier: Record, later: Record, config: Record) -> float:
    """Return the cost of a jump in the detection score, which tells an occluded object from the one in front."""
    if earlier.last_point_index == NO_INDEX or later.start_time - earlier.end_time > HISTORY_SECONDS:
        return 0.0
    difference = points[earlier.last_point_index].score - points[later.first_point_index].score
    return float(config.score_difference_cost * abs(difference))


@kernel
def has_left_image(tracklet: Record, gap_seconds: float, image_size: Array, config: Record) -> bool:
    """Return whether a tracklet that has been lost for `gap_seconds` left the image, rather than being occluded."""
    if gap_seconds <= config.exit_seconds or image_size[0] == 0:
        return False
    x = tracklet.forward_state.position[0] + tracklet.forward_state.velocity[0] * config.exit_seconds
    y = tracklet.forward_state.position[1] + tracklet.forward_state.velocity[1] * config.exit_seconds
    return not (0 <= x <= image_size[0] and 0 <= y <= image_size[1])


@kernel
def compute_appearance_affinity(
    earlier_sums: Array, earlier_index: int, later_sums: Array, later_index: int, distance_scale: float, config: Record
) -> float:
    """Compare two sums of embeddings. A sum over little unoccluded time counts less."""
    distance, earlier_norm, later_norm = compute_cosine_distance(earlier_sums, earlier_index, later_sums, later_index)
    distance = min(distance * distance_scale, config.max_distance)
    reliability = earlier_norm / (earlier_norm + config.half_weight_norm)
    reliability *= later_norm / (later_norm + config.half_weight_norm)
    return float(config.embedding_weight * reliability * (config.neutral_distance - distance))


@allocating_kernel
def sum_chain_embeddings(tracklets: Array, tracklet_embeddings: Array, pending_indices: Array) -> tuple[Array, Array]:
    """Return each pending tracklet's embedding summed with those of its predecessors, and with its successors'."""
    forward_sums = np.zeros((len(tracklets), tracklet_embeddings.shape[1]), np.float32)
    backward_sums = np.zeros_like(forward_sums)
    for tracklet_index in pending_indices:
        previous_index = tracklets[tracklet_index].previous_index
        blend_rows(forward_sums, tracklet_index, 0.0, tracklet_embeddings, tracklet_index, 1.0)
        if previous_index != NO_INDEX:
            source = forward_sums if tracklets[previous_index].status == PENDING else tracklet_embeddings
            blend_rows(forward_sums, tracklet_index, 1.0, source, previous_index, 1.0)
    for tracklet_index in pending_indices[::-1]:
        next_index = tracklets[tracklet_index].next_index
        blend_rows(backward_sums, tracklet_index, 0.0, tracklet_embeddings, tracklet_index, 1.0)
        if next_index != NO_INDEX:
            blend_rows(backward_sums, tracklet_index, 1.0, backward_sums, next_index, 1.0)
    return forward_sums, backward_sums
