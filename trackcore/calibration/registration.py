"""Finding the groups of overlapping cameras, and each group's common ground and clock."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.adjustment import adjust_cameras
from trackcore.calibration.evidence import FINAL_TOLERANCE, Agreement, measure_agreement
from trackcore.calibration.view import View, get_key_points
from trackcore.calibration.voting import TIME_STEP_SECONDS, Hypothesis, propose_hypotheses

_MAX_HYPOTHESIS_COUNT = 6  # that are refined for one pair
_BEST_PAIR_COUNT = 3  # for each camera
_TOLERANCES = (1.0, 0.7, 0.5, 0.3, 0.2, FINAL_TOLERANCE)  # metres, for the successive rounds of an adjustment
_GROUP_TOLERANCES = _TOLERANCES[2:]  # in a crowd, looser matching would undo an alignment that is already good

# Log-likelihood ratios in nats. The search itself finds coincidences, and more of them the more it tries: unrelated
# recordings reach about 5 with equal clocks, and about 11 with a free time offset.
_MIN_SYNCHRONOUS_EVIDENCE = 13.0
_MIN_EVIDENCE = 20.0
_MIN_PREDICTED_EVIDENCE = 3.0  # for a pair that other pairs have aligned, so that nothing was searched
_BASE_PAIR_COUNT = 10  # beyond this many pairs of cameras, the first two limits rise

MIN_SPREAD = 0.2  # metres; matches that are closer to one line do not determine a homography


@dataclass(frozen=True)
class Registration:
    parameters: Array  # a row for each view; the rows of one group share a ground and a clock
    groups: list[list[int]]  # indices of views, at least two in each
    overlaps: dict[tuple[int, int], Agreement]
    collinear_pairs: list[tuple[int, int]]  # these saw the same people, but only along one line


@dataclass(frozen=True)
class _Alignment:
    parameters: Array  # a row for each of the pair's two cameras
    agreement: Agreement


def register_cameras(views: Sequence[View], max_time_offset: float) -> Registration:
    """Links the cameras by a spanning forest of verified pairs, then refines each group jointly."""
    pairs = list(itertools.combinations(range(len(views)), 2))
    hypotheses = {
        (first, second): propose_hypotheses(views[first], views[second], max_time_offset) for first, second in pairs
    }
    evidence_margin = 2 * np.log(max(len(pairs) / _BASE_PAIR_COUNT, 1))
    parameters = np.array([view.initial_estimates[0] for view in views]).reshape(-1, camera.PARAMETER_COUNT)
    components = DisjointSet(range(len(views)))
    links = []
    collinear_pairs = []
    for batch in _split_by_score(hypotheses, len(views)):
        # Kruskal's algorithm: a local optimum that fits part of an overlap gives way to pairs with more evidence.
        alignments = {
            (first, second): alignment
            for first, second in batch
            if not components.connected(first, second)
            and (alignment := _align_pair(views[first], views[second], hypotheses[first, second], evidence_margin))
        }
        for pair in sorted(alignments, key=lambda pair: -alignments[pair].agreement.log_likelihood_ratio):
            if alignments[pair].agreement.spread < MIN_SPREAD:
                collinear_pairs.append(pair)
            elif not components.connected(*pair):
                for index, target in zip(pair, alignments[pair].parameters, strict=True):
                    _move_component(views[index], parameters, index, sorted(components.subset(index)), target)
                components.merge(*pair)
                links.append(pair)

    groups = sorted(sorted(subset) for subset in components.subsets() if len(subset) > 1)
    overlaps: dict[tuple[int, int], Agreement] = {}
    for group in groups:
        group_links = [(group.index(first), group.index(second)) for first, second in links if first in group]
        parameters[group], agreements = _adjust_group([views[index] for index in group], parameters[group], group_links)
        overlaps |= {(group[first], group[second]): agreement for (first, second), agreement in agreements.items()}
    return Registration(parameters, groups, overlaps, collinear_pairs)


def _split_by_score(
    hypotheses: dict[tuple[int, int], list[Hypothesis]], view_count: int
) -> list[list[tuple[int, int]]]:
    """Each camera's best-voted pairs, then the other pairs, which need aligning only if those leave cameras apart."""
    pairs = sorted(hypotheses, key=lambda pair: -max((hypothesis.score for hypothesis in hypotheses[pair]), default=0))
    best_pairs = {
        pair for index in range(view_count) for pair in [pair for pair in pairs if index in pair][:_BEST_PAIR_COUNT]
    }
    return [sorted(best_pairs), [pair for pair in pairs if pair not in best_pairs]]


def _align_pair(first: View, second: View, hypotheses: list[Hypothesis], evidence_margin: float) -> _Alignment | None:
    """The best of the refined `hypotheses`, or None if coincidence could explain them all."""
    best = None
    best_surplus = 0.0
    for hypothesis in sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:_MAX_HYPOTHESIS_COUNT]:
        parameters = adjust_cameras([first, second], hypothesis.parameters, [(0, 1)], _TOLERANCES)
        agreement = measure_agreement(first, second, parameters)
        is_synchronous = np.ptp(parameters[:, camera.TIME_OFFSET]) < TIME_STEP_SECONDS / 2
        min_evidence = evidence_margin + (_MIN_SYNCHRONOUS_EVIDENCE if is_synchronous else _MIN_EVIDENCE)
        if agreement.log_likelihood_ratio - min_evidence > best_surplus:
            best = _Alignment(parameters, agreement)
            best_surplus = agreement.log_likelihood_ratio - min_evidence
    return best


def _move_component(view: View, parameters: Array, index: int, members: list[int], target: Array) -> None:
    """Moves the rows `members` of `parameters` rigidly, in place, so that camera `index` agrees with `target`."""
    if len(members) == 1:
        parameters[index] = target
        return
    rotation = target[camera.YAW] - parameters[index, camera.YAW]
    rotated = camera.move_camera(parameters[index], rotation, 0, 0)
    current_centre = complex(*np.median(get_key_points(view, rotated), axis=0))
    target_centre = complex(*np.median(get_key_points(view, target), axis=0))
    time_offset = target[camera.TIME_OFFSET] - parameters[index, camera.TIME_OFFSET]
    for member in members:
        parameters[member] = camera.move_camera(
            parameters[member], rotation, target_centre - current_centre, time_offset
        )


def _adjust_group(
    views: list[View], parameters: Array, links: list[tuple[int, int]]
) -> tuple[Array, dict[tuple[int, int], Agreement]]:
    """Refines on the spanning tree `links`, then on every overlap that this reveals. Returns those overlaps too."""
    pairs = links
    for _ in range(3):
        parameters = adjust_cameras(views, parameters, pairs, _GROUP_TOLERANCES)
        agreements = {
            (first, second): measure_agreement(views[first], views[second], parameters[[first, second]])
            for first, second in itertools.combinations(range(len(views)), 2)
        }
        overlaps = {
            pair: agreement
            for pair, agreement in agreements.items()
            if pair in links or agreement.log_likelihood_ratio >= _MIN_PREDICTED_EVIDENCE
        }
        pairs = list(overlaps)
    return parameters, overlaps
