"""Whether two aligned cameras really watch the same people: a likelihood-ratio test against coincidence."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.matching import MATCH_GATE, compute_states, match_rows, match_rows_mutually, match_views
from trackcore.calibration.view import View

FINAL_TOLERANCE = 0.1  # metres; the error that is allowed a finished calibration
_COVERAGE_RADIUS = 0.5  # metres around the positions where a camera has seen someone
_DECOY_COUNT = 16
_MIN_DECOY_SECONDS = 15.0  # after which people have moved on
_DECOY_DISTANCE = 1.5  # metres

# Upper limits of bins of the squared distance, and how often a person in both views falls into each. The last bin is
# no match at all: the person is hidden, or missed.
_DISTANCE_LIMITS = np.array([2.5, 5.5, MATCH_GATE])
_TRUE_PROBABILITIES = np.array([0.45, 0.2, 0.1, 0.25])
_CHANCE_PRIOR = np.array([0.03, 0.07, 0.15, 0.75])  # the same for a decoy, with the weight of _CHANCE_PRIOR_COUNT
_CHANCE_PRIOR_COUNT = 4


@dataclass(frozen=True)
class Agreement:
    log_likelihood_ratio: float  # in nats, of the same people against coincidence
    match_count: int
    median_error: float  # metres between the two cameras' positions of one person
    spread: float  # metres: the standard deviation of the matched positions across their main direction


def measure_agreement(first: View, second: View, parameters: Array) -> Agreement:
    """How well the two views agree under the (2, parameter count) `parameters`."""
    first_states = compute_states(first, parameters[0])
    second_states = compute_states(second, parameters[1])
    first_rows, second_rows = match_views(first, second, first_states, second_states, FINAL_TOLERANCE).T
    if len(first_rows) < 3:
        return Agreement(-np.inf, len(first_rows), np.inf, 0.0)
    log_likelihood_ratio = min(
        _sum_evidence(first, first_states, second, second_states, parameters[1, camera.TIME_OFFSET]),
        _sum_evidence(second, second_states, first, first_states, parameters[0, camera.TIME_OFFSET]),
    )
    first_matched, second_matched = first_states[first_rows], second_states[second_rows]
    first_points = get_points(first_matched)
    seconds = first_matched["time"] - second_matched["time"]
    second_points = get_points(second_matched) + (seconds * [second_matched["vx"], second_matched["vy"]]).T
    errors = np.linalg.norm(first_points - second_points, axis=1)
    # The cameras' noise is independent, so it adds nothing to their cross-covariance.
    cross_covariance = np.cov(first_points.T, second_points.T)[:2, 2:]
    minor_variance = np.linalg.eigvalsh((cross_covariance + cross_covariance.T) / 2)[0]
    return Agreement(log_likelihood_ratio, len(errors), float(np.median(errors)), float(max(minor_variance, 0) ** 0.5))


def get_points(states: Array) -> Array:
    """The (n, 2) ground positions of `states`."""
    return np.column_stack([states["x"], states["y"]])


def _sum_evidence(view: View, states: Array, other: View, other_states: Array, other_time_offset: float) -> float:
    """The log-likelihood ratio of the key rows of `view` that `other` should have seen too."""
    start_time = other.tracks.start_time + other_time_offset
    end_time = other.tracks.end_time + other_time_offset
    queries = states[view.key_rows]
    is_covered = (queries["time"] >= start_time) & (queries["time"] <= end_time) & np.isfinite(queries["x"])
    other_points = get_points(other_states[other.key_rows])
    coverage = cKDTree(other_points[np.isfinite(other_points[:, 0])])
    is_covered[is_covered] = coverage.query(get_points(queries[is_covered]))[0] < _COVERAGE_RADIUS
    queries = queries[is_covered]
    frame_period = other.tracks.frame_period
    _, distances = match_rows_mutually(view.key_rows[is_covered], states, other_states, frame_period, FINAL_TOLERANCE)
    bins = np.searchsorted(_DISTANCE_LIMITS, distances, side="right")

    def estimate_chance(decoys: list[Array]) -> Array:
        """How often a decoy of each query falls into the query's own bin."""
        counts = _CHANCE_PRIOR_COUNT * _CHANCE_PRIOR[bins]
        for decoy in decoys:
            decoy_distances = match_rows(decoy, other_states, frame_period, FINAL_TOLERANCE)[1]
            counts += np.searchsorted(_DISTANCE_LIMITS, decoy_distances, side="right") == bins
        return counts / (len(decoys) + _CHANCE_PRIOR_COUNT)

    # A crowd explains a match nearby at the same time; a busy lane explains one at the same position at another time.
    chances = estimate_chance(_create_displaced_decoys(queries))
    frame_times = np.unique(other_states["time"])
    min_delay = int(_MIN_DECOY_SECONDS / frame_period)
    if len(frame_times) > 2 * min_delay:
        chances = np.maximum(chances, estimate_chance(_create_delayed_decoys(queries, frame_times, min_delay)))
    is_matched = bins < len(_DISTANCE_LIMITS)
    ratios = np.where(is_matched, _TRUE_PROBABILITIES[bins] / chances, 0) + _TRUE_PROBABILITIES[-1]

    # Any two straight walks can be superimposed, however long they are, so a segment counts as one observation.
    _, segment_indices, row_counts = np.unique(view.segment_ids[is_covered], return_inverse=True, return_counts=True)
    return float((np.log(ratios) / row_counts[segment_indices]).sum())


def _create_displaced_decoys(queries: Array) -> list[Array]:
    decoys = []
    for angle in np.linspace(0, 2 * np.pi, _DECOY_COUNT, endpoint=False):
        decoy = queries.copy()
        decoy["x"] += _DECOY_DISTANCE * np.cos(angle)
        decoy["y"] += _DECOY_DISTANCE * np.sin(angle)
        decoys.append(decoy)
    return decoys


def _create_delayed_decoys(queries: Array, frame_times: Array, min_delay: int) -> list[Array]:
    """Circular shifts by at least `min_delay` of the `frame_times`, at which the other camera saw someone."""
    frame_indices = np.searchsorted(frame_times, queries["time"])
    decoys = []
    for delay in np.linspace(min_delay, len(frame_times) - min_delay, _DECOY_COUNT).astype(np.int64):
        decoy = queries.copy()
        decoy["time"] = frame_times[(frame_indices + delay) % len(frame_times)]
        decoys.append(decoy)
    return decoys
