"""The direction and appearance affinities between a track and a detection."""

import numpy as np

from trackcore.kernels.geometry import Box, cxcywh_to_xyxy, get_box, xyxy_to_cxcywh
from trackcore.kernels.jit import Record, kernel
from trackcore.kernels.kalman import compute_squared_mahalanobis
from trackcore.l1.configs import FUSION_GATED, FUSION_MAX, FUSION_PENALTY
from trackcore.l1.state import HISTORY_LENGTH

CHI2_95_4DOF = 9.4877  # the 95% quantile of a true detection's squared Mahalanobis distance
_NEUTRAL_DISTANCE = 0.25  # the typical embedding distance between two views of one person
_MAX_DISTANCE = 1.0  # larger embedding distances add no evidence
_BOTSORT_MIN_IOU = 0.5
_BOTSORT_MAX_DISTANCE = 0.5
_STRONGSORT_MAX_COST = 0.45


@kernel
def _compute_angular_similarity(ax: float, ay: float, bx: float, by: float) -> float:
    """Return 1/2 for parallel vectors a and b, down to -1/2 for opposite ones."""
    norm_product = np.sqrt((ax * ax + ay * ay) * (bx * bx + by * by))
    cosine = (ax * bx + ay * by) / (norm_product + 1e-6)
    return float(np.arcsin(max(-1.0, min(1.0, cosine))) / np.pi)


@kernel
def compute_direction_consistency(track: Record, box: Box, use_corners: bool) -> float:
    """Return OC-SORT's observation-centric momentum term. Hybrid-SORT averages it over the four corners."""
    oldest = get_box(track.observation_history, HISTORY_LENGTH - 1)
    newest = get_box(track.observation_history, 0)
    if not use_corners:
        x, y, _, _ = xyxy_to_cxcywh(box)
        return _compute_angular_similarity(newest[0] - oldest[0], newest[1] - oldest[1], x - oldest[0], y - oldest[1])
    oldest_box = cxcywh_to_xyxy(oldest)
    newest_box = cxcywh_to_xyxy(newest)
    total = 0.0
    for x_axis in (0, 2):
        for y_axis in (1, 3):
            total += _compute_angular_similarity(
                newest_box[x_axis] - oldest_box[x_axis],
                newest_box[y_axis] - oldest_box[y_axis],
                box[x_axis] - oldest_box[x_axis],
                box[y_axis] - oldest_box[y_axis],
            )
    return total / 4


@kernel
def fuse_embedding_distance(
    affinity: float,
    iou: float,
    distance: float,
    reliability: float,
    track: Record,
    box: Box,
    pass_config: Record,
    config: Record,
) -> float:
    """Return `affinity` combined with an embedding `distance`, whose `reliability` is between 0 and 1."""
    weight = pass_config.embedding_weight
    if pass_config.fusion == FUSION_PENALTY:
        return float(affinity - weight * reliability * (min(distance, _MAX_DISTANCE) - _NEUTRAL_DISTANCE))
    if pass_config.fusion == FUSION_MAX and iou > _BOTSORT_MIN_IOU and distance < _BOTSORT_MAX_DISTANCE:
        return float(max(affinity, 1 - distance / 2 - pass_config.min_affinity))
    if pass_config.fusion == FUSION_GATED:
        mahalanobis = compute_squared_mahalanobis(track.filter, xyxy_to_cxcywh(box), config.motion_model, 1.0)
        if mahalanobis < CHI2_95_4DOF:
            return float(_STRONGSORT_MAX_COST - weight * distance - (1 - weight) * mahalanobis)
        return 0.0
    return affinity
