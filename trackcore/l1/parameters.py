"""Applies the user's tunable parameters to a named tracker's configuration."""

from dataclasses import replace
from itertools import pairwise

from trackcore.errors import InvalidInputError
from trackcore.l1.configs import TRACKER_CONFIGS, AssociationPass, TrackerConfig
from trackcore.validation import check_choice, to_bounded_float

MAX_AGE_LIMIT_SECONDS = 3600.0


def resolve_tracker_config(
    name: str,
    *,
    high_score_threshold: float | None = None,
    low_score_threshold: float | None = None,
    new_track_threshold: float | None = None,
    match_threshold: float | None = None,
    max_age: float | None = None,
) -> TrackerConfig:
    """Return the configuration of tracker `name` with the parameters that are not None. See `create_tracker`."""
    check_choice("tracker", name, TRACKER_CONFIGS)
    thresholds = {
        "low_score_threshold": low_score_threshold,
        "high_score_threshold": high_score_threshold,
        "new_track_threshold": new_track_threshold,
    }
    config = _apply_score_thresholds(
        TRACKER_CONFIGS[name],
        {key: to_bounded_float(key, value, 0, 1) for key, value in thresholds.items() if value is not None},
    )
    if match_threshold is not None:
        config = _apply_match_threshold(config, to_bounded_float("match_threshold", match_threshold, 0, 1))
    if max_age is not None:
        config = replace(config, max_age_seconds=to_bounded_float("max_age", max_age, 0, MAX_AGE_LIMIT_SECONDS))
    return config


def _apply_score_thresholds(config: TrackerConfig, given: dict[str, float]) -> TrackerConfig:
    """Keep low <= high <= new by moving the thresholds that are not `given`, so that the given ones take effect."""
    for (lower_name, lower), (upper_name, upper) in pairwise(given.items()):
        if lower > upper:
            raise InvalidInputError(f"{lower_name}={lower:g} must not exceed {upper_name}={upper:g}")
    high = max(config.high_score_threshold, given.get("low_score_threshold", 0))
    high = min(high, given.get("new_track_threshold", 1))
    high = given.get("high_score_threshold", high)
    passes = config.passes
    if high < config.high_score_threshold:
        # IoU times a low score could never reach `min_affinity`. Keep the factor that a score at the threshold gets.
        weight_ratio = (1 - config.high_score_threshold) / (1 - high)
        passes = [replace(original, score_weight=original.score_weight * weight_ratio) for original in passes]
    if "low_score_threshold" in given and not any(association_pass.use_low_scores for association_pass in passes):
        # ByteTrack's second pass, as OC-SORT's `use_byte` option adds it.
        low_score_pass = AssociationPass(min_iou=passes[0].min_iou, use_low_scores=True, max_missed_seconds=0)
        passes = [*passes, low_score_pass]
    return replace(
        config,
        passes=passes,
        low_score_threshold=given.get("low_score_threshold", min(config.low_score_threshold, high)),
        high_score_threshold=high,
        new_track_threshold=given.get("new_track_threshold", max(config.new_track_threshold, high)),
    )


def _apply_match_threshold(config: TrackerConfig, match_threshold: float) -> TrackerConfig:
    """Set the threshold of every pass. A pass that is stricter than the first by default is never relaxed."""
    first_default = config.passes[0].min_iou or config.passes[0].min_affinity
    passes = []
    for association_pass in config.passes:
        default = association_pass.min_iou or association_pass.min_affinity
        threshold = max(default, match_threshold) if default > first_default else match_threshold
        if association_pass.min_iou:
            passes.append(replace(association_pass, min_iou=threshold))
        else:
            passes.append(replace(association_pass, min_affinity=threshold))
    return replace(config, passes=passes)
