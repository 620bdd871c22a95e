"""Detection score thresholds on which detectors and trackers must agree."""

import math

import numpy as np

from trackcore.arrays import Array

CONFIDENT_SCORE = 0.7
"""The score that starts a track by default. Every detector's scores are calibrated to it."""

MIN_SCORE = 0.1
"""Detectors discard detections with a lower calibrated score."""


def _compute_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def shift_scores(scores: Array, source_score: float, target_score: float = CONFIDENT_SCORE) -> Array:
    """Return float64 scores after the shift in log odds that turns `source_score` into `target_score`."""
    clipped = scores.astype(float).clip(1e-6, 1 - 1e-6)
    odds = np.exp(np.log(clipped / (1 - clipped)) - _compute_logit(source_score) + _compute_logit(target_score))
    return np.asarray(odds / (1 + odds))


def invert_min_score(sure_score: float) -> float:
    """Return the source's own score that calibration by `sure_score` turns into MIN_SCORE."""
    return float(shift_scores(np.array(MIN_SCORE), CONFIDENT_SCORE, sure_score))


def compute_min_raw_score(sure_score: float | None) -> float:
    """Return the lowest of a source's own scores that is kept, with or without calibration by `sure_score`."""
    if sure_score is None:
        return MIN_SCORE
    return min(MIN_SCORE, invert_min_score(sure_score))
