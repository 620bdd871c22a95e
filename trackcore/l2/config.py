"""The parameters of the `link` refiner."""

from dataclasses import dataclass

from trackcore.kernels.kalman import MotionModel

DEFAULT_WINDOW_SIZE = 3  # frames
DEFAULT_LAG_SECONDS = 1.0
DEFAULT_RELINK_SECONDS = 5.0
MAX_WINDOW_SIZE = 1000
MAX_LAG_SECONDS = 10.0
MAX_RELINK_SECONDS = 600.0

_PEDESTRIAN_MOTION_MODEL = MotionModel(
    measurement_std=(0.036, 0.033, 0.19, 0.078),
    position_noise_std=(0.03, 0.04, 0.27, 0.089),
    velocity_noise_std=(0.19, 0.039, 0.016, 0.016),
    initial_velocity_std=(0.61, 0.58, 0.05, 0.05),
    velocity_damping=(0.07, 0.091, 1.8, 1.8),
    relative_velocity_noise_std=0.094,
)


@dataclass(frozen=True)
class LinkerConfig:
    """Affinities, bonuses and costs are log odds. Two tracklets are linked only if their affinity is above 0."""

    window_size: int = DEFAULT_WINDOW_SIZE  # frames between two link assignments
    lag: float = DEFAULT_LAG_SECONDS  # for which a frame is pending
    relink_time: float = DEFAULT_RELINK_SECONDS  # the longest gap that a link may span

    # Motion
    motion_model: MotionModel = _PEDESTRIAN_MOTION_MODEL
    score_noise_gain: float = 2.8  # the measurement noise scale is 1 + score_noise_gain * (1 - score)
    ambiguity_margin: float = 0.32  # an L1 match with a smaller margin starts a new tracklet
    link_prior: float = 8.5  # the affinity of a perfect fit
    same_l1_id_bonus: float = 0.64
    contiguous_bonus: float = 0.79  # added to it if L1 missed no frame between the tracklets
    gap_cost_per_second: float = 0.6
    score_difference_cost: float = 2.7  # per unit of difference between the scores on either side of a link
    student_t_dof: float = 4.6  # of the motion error; fewer degrees of freedom tolerate larger errors

    # Appearance
    embedding_weight: float = 35.0  # the cost per unit of embedding distance
    neutral_distance: float = 0.36  # the embedding distance that costs nothing
    max_distance: float = 1.0  # larger distances add no evidence
    half_weight_norm: float = 0.2  # the seconds of unoccluded view that give an embedding half its weight
    embedding_time_constant: float = 2.0  # the seconds of unoccluded view that an embedding averages
    exit_seconds: float = 1.0  # a track that is lost for longer, and predicted outside the image by then, has left

    # Output
    min_track_duration: float = 0.3  # a track with a lower score-weighted duration, in seconds, is dropped
    min_end_score: float = 0.4  # the points below this score at the end of a track are dropped
    max_fill_seconds: float = 2.0  # the longest gap that is interpolated
    max_fill_position_std: float = 0.67  # of the prediction across an interpolated gap, in box widths
    max_fill_duration_ratio: float = 2.0  # of an interpolated gap to the track's weighted duration before it
    centre_smoothing_seconds: float = 0.33  # the smoothing radius, at a pedestrian's noise scales
    size_smoothing_seconds: float = 0.5

    # Exponents of the scene's measured noise scales, by which they scale:
    prior_process_exponent: float = 0.45  # the link prior
    gap_cost_process_exponent: float = 0.7  # the gap cost, inversely
    dof_process_exponent: float = 1.1  # the degrees of freedom, inversely
    measurement_detector_exponent: float = 0.23  # the measurement noise
    smoothing_process_exponent: float = 2.5  # the smoothing radius, inversely
    smoothing_detector_exponent: float = 0.7  # the smoothing radius
