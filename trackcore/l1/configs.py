"""A named tracker is a configuration of one engine: a motion model, association passes and track lifecycle rules."""

import math
from dataclasses import dataclass, replace

from trackcore.kernels.kalman import MotionModel
from trackcore.scores import CONFIDENT_SCORE

# The tracks that take part in a pass.
CONFIRMED_TRACKS, TENTATIVE_TRACKS, ALL_TRACKS = range(3)

# How a pass fuses embeddings into the affinity, when there are any.
FUSION_NONE = 0
FUSION_PENALTY = 1  # the embedding distance lowers the affinity
FUSION_MAX = 2  # BoT-SORT: the higher of IoU and embedding similarity
FUSION_GATED = 3  # StrongSORT: embedding similarity alone, inside the Mahalanobis gate
FUSION_ADAPTIVE = 4  # Deep OC-SORT: the similarity is added, with more weight where it is discriminative


@dataclass(frozen=True)
class AssociationPass:
    """One assignment of unmatched detections to unmatched tracks. A pair's affinity is its IoU, weighted by cues."""

    min_affinity: float = 0.0
    min_iou: float = 0.0
    use_low_scores: bool = False  # match the detections below `high_score_threshold` instead of those above it
    track_selection: int = CONFIRMED_TRACKS
    max_missed_seconds: float = math.inf  # for which a track may have been unmatched before this frame
    use_last_observation: bool = False  # compare with the last matched detection instead of the prediction
    use_height_iou: bool = False  # multiply the IoU by the IoU of the vertical extents
    score_weight: float = 0.0  # 0 to 1: how far the IoU is multiplied by the detection's score
    score_difference_cost: float = 0.0  # per unit of difference between the track's and the detection's score
    missed_cost_per_second: float = 0.0
    tentative_cost: float = 0.0  # for a track that is not yet confirmed
    direction_weight: float = 0.0  # of OC-SORT's direction consistency
    fusion: int = FUSION_NONE
    embedding_weight: float = 0.0


@dataclass(frozen=True)
class TrackerConfig:
    passes: list[AssociationPass]
    motion_model: MotionModel
    high_score_threshold: float = 0.6  # separates high-score from low-score detections
    low_score_threshold: float = 0.1  # detections below it are ignored
    new_track_threshold: float = CONFIDENT_SCORE  # the minimum score that starts a track
    max_new_track_iou: float = 1.0  # no track starts on a detection with a higher IoU with a matched detection
    confirmation_seconds: float = 0.0  # a track is confirmed after this time, and at least one more frame
    max_age_seconds: float = 1.0  # for which an unmatched track is kept
    use_camera_motion_compensation: bool = False
    # Estimate the camera's shift from the boxes if no motion is given, and start tracks at their neighbours' velocity.
    use_common_motion: bool = False
    # The standard deviation of the predicted centre, in box heights, at which the likelihood counts as much as the IoU.
    likelihood_crossover_std: float = math.inf
    # The measurement noise scale is base_noise_scale + score_noise_gain * (1 - score).
    score_noise_gain: float = 0.0
    base_noise_scale: float = 1.0
    outlier_threshold: float = math.inf  # the squared Mahalanobis distance above which a detection is down-weighted
    noise_adaptation_rate: float = 0.0  # per second: how fast the process noise adapts to the scene
    target_innovation_correlation: float = 0.4  # of the signs of successive innovations, at a high frame rate
    # At a long time step: the process noise is lowered if the median squared normalized innovation is below this.
    min_median_squared_innovation: float = 0.07
    score_ema_rate: float = 1.0
    score_trend_weight: float = 0.0  # the fraction of the score's last change that is predicted to repeat
    embedding_ema_rate: float = 0.1
    scale_embedding_rate_by_score: bool = False  # the rate falls to 0 at `high_score_threshold`
    use_reupdate: bool = False  # OC-SORT: after a gap, filter again along the straight line across it
    use_corner_direction: bool = False  # measure direction at the four corners instead of the centre
    output_detection_boxes: bool = False  # instead of the filter's boxes
    record_match_margins: bool = False  # for L2, which reconsiders ambiguous matches

    @property
    def uses_embeddings(self) -> bool:
        return any(association_pass.fusion != FUSION_NONE for association_pass in self.passes)


# SORT's descendants state their noise per frame, as 1/20 and 1/160 of the box size. This equals it at 30 fps.
_SORT_MOTION_MODEL = MotionModel(
    measurement_std=(0.025, 0.05, 0.025, 0.05),
    position_noise_std=(0.137, 0.274, 0.137, 0.274),
    velocity_noise_std=(0.51, 1.03, 0.51, 1.03),
    initial_velocity_std=(0.94, 1.88, 0.94, 1.88),
    velocity_damping=(0, 0, 2, 2),
)

BYTETRACK = TrackerConfig(
    passes=[
        AssociationPass(min_affinity=0.2, score_weight=1),
        AssociationPass(min_affinity=0.5, use_low_scores=True, max_missed_seconds=0),
        AssociationPass(min_affinity=0.3, score_weight=1, track_selection=TENTATIVE_TRACKS),
    ],
    motion_model=_SORT_MOTION_MODEL,
)

BOTSORT = TrackerConfig(
    passes=[
        AssociationPass(min_affinity=0.2, score_weight=1, fusion=FUSION_MAX),
        AssociationPass(min_affinity=0.5, use_low_scores=True, max_missed_seconds=0),
        AssociationPass(min_affinity=0.3, score_weight=1, fusion=FUSION_MAX, track_selection=TENTATIVE_TRACKS),
    ],
    motion_model=replace(_SORT_MOTION_MODEL, velocity_damping=(0, 0, 1, 1)),
    use_camera_motion_compensation=True,
)

# Embeddings inside the Mahalanobis gate, then IoU for the remainder. The NSA filter scales its noise by 1 - score.
STRONGSORT = TrackerConfig(
    passes=[
        AssociationPass(min_iou=0.3, fusion=FUSION_GATED, embedding_weight=0.98),
        AssociationPass(min_iou=0.3, track_selection=ALL_TRACKS, max_missed_seconds=0),
    ],
    motion_model=replace(_SORT_MOTION_MODEL, measurement_std=(0.05, 0.05, 0.05, 0.05)),
    new_track_threshold=0.6,
    confirmation_seconds=0.06,
    use_camera_motion_compensation=True,
    base_noise_scale=0.05,
    score_noise_gain=2,
)

# OC-SORT's filter has less velocity noise than ByteTrack's. Its last pass recovers tracks from their last observation.
_OCSORT_MOTION_MODEL = MotionModel(
    measurement_std=(0.01, 0.01, 0.02, 0.03),
    position_noise_std=(0.05, 0.05, 0.05, 0.05),
    velocity_noise_std=(0.16, 0.16, 0.03, 0.03),
    initial_velocity_std=(3, 3, 0.3, 0.3),
    velocity_damping=(0, 0, 2, 2),
)
_DIRECTION_PASS = AssociationPass(min_iou=0.3, track_selection=ALL_TRACKS, direction_weight=0.2)
_RECOVERY_PASS = AssociationPass(min_iou=0.3, track_selection=ALL_TRACKS, use_last_observation=True)
OCSORT = TrackerConfig(
    passes=[_DIRECTION_PASS, _RECOVERY_PASS],
    motion_model=_OCSORT_MOTION_MODEL,
    new_track_threshold=0.6,
    confirmation_seconds=0.06,
    use_reupdate=True,
    output_detection_boxes=True,
)

DEEPOCSORT = replace(
    OCSORT,
    passes=[replace(_DIRECTION_PASS, fusion=FUSION_ADAPTIVE, embedding_weight=0.75), _RECOVERY_PASS],
    use_camera_motion_compensation=True,
    embedding_ema_rate=0.05,
    scale_embedding_rate_by_score=True,
)

_WEAK_CUE_PASS = AssociationPass(
    min_iou=0.15, track_selection=ALL_TRACKS, use_height_iou=True, score_difference_cost=1.0
)
HYBRIDSORT = replace(
    OCSORT,
    passes=[
        replace(_WEAK_CUE_PASS, min_affinity=-0.3, direction_weight=0.2, fusion=FUSION_PENALTY, embedding_weight=0.5),
        replace(_WEAK_CUE_PASS, use_low_scores=True, min_affinity=0.1),
        replace(_RECOVERY_PASS, use_height_iou=True, min_affinity=0.15, min_iou=0),
    ],
    use_camera_motion_compensation=True,
    use_corner_direction=True,
    score_ema_rate=0.7,
    score_trend_weight=0.3,
)

_MULTI_CUE_PASS = AssociationPass(
    track_selection=ALL_TRACKS,
    use_height_iou=True,
    score_difference_cost=0.33,
    missed_cost_per_second=0.054,
    tentative_cost=0.11,
    fusion=FUSION_PENALTY,
    embedding_weight=0.5,
)
BYTETRACKMASK = TrackerConfig(
    passes=[
        replace(_MULTI_CUE_PASS, min_affinity=0.09, score_weight=0.48),
        replace(_MULTI_CUE_PASS, min_affinity=0.36, use_low_scores=True, max_missed_seconds=0.11),
    ],
    motion_model=MotionModel(
        measurement_std=(0.019, 0.022, 0.05, 0.03),
        position_noise_std=(0.052, 0.079, 0.17, 0.09),
        velocity_noise_std=(0.21, 0.034, 0.03, 0.068),
        initial_velocity_std=(0.8, 0.5, 0.05, 0.05),
        velocity_damping=(0.1, 0.1, 3, 3),
        relative_velocity_noise_std=0.21,
    ),
    high_score_threshold=0.65,
    max_new_track_iou=0.53,
    confirmation_seconds=0.05,
    max_age_seconds=2.0,
    use_camera_motion_compensation=True,
    use_common_motion=True,
    likelihood_crossover_std=0.22,
    score_noise_gain=3.0,
    outlier_threshold=12.0,
    noise_adaptation_rate=1,
    target_innovation_correlation=0.39,
    score_ema_rate=0.35,
    record_match_margins=True,
)

TRACKER_CONFIGS = {
    "bytetrackmask": BYTETRACKMASK,
    "bytetrack": BYTETRACK,
    "ocsort": OCSORT,
    "botsort": BOTSORT,
    "strongsort": STRONGSORT,
    "deepocsort": DEEPOCSORT,
    "hybridsort": HYBRIDSORT,
}
