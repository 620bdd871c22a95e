"""HOTA, the CLEAR metrics and IDF1, with the conventions of the MOTChallenge benchmarks.

TrackEval is their reference implementation, and the tests hold its results. It is no dependency, because its package
requires OpenCV's desktop build, which replaces the headless one and needs libGL.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

_TOLERANCE = float(np.finfo(float).eps)  # so that an IoU which equals a threshold passes it despite rounding
_MIN_MATCH_IOU = 0.5
_HOTA_IOU_THRESHOLDS = np.arange(0.05, 0.99, 0.05)
_CONTINUITY_BONUS = 1000  # in CLEAR, keeping the previous frame's match outweighs any gain in IoU


class ScoredFrame(NamedTuple):
    truth_ids: np.ndarray  # (n,) distinct integers
    track_ids: np.ndarray  # (m,) distinct integers
    ious: np.ndarray  # (n, m)


@dataclass(frozen=True)
class MetricCounts:
    """The sums from which every metric follows. Those of several sequences add up."""

    truth_count: int
    prediction_count: int
    hota_match_counts: np.ndarray  # for each IoU threshold
    hota_association_sums: np.ndarray  # for each IoU threshold: the sum of the matches' association scores
    clear_match_count: int
    clear_iou_sum: float
    id_switch_count: int
    identity_match_count: int

    def compute_metrics(self) -> dict[str, float]:
        """Return HOTA, MOTA, MOTP and IDF1 in percent, and the counts IDSW, FP and FN."""
        box_count = self.truth_count + self.prediction_count
        false_positive_count = self.prediction_count - self.clear_match_count
        net_match_count = self.clear_match_count - false_positive_count - self.id_switch_count
        hota = np.sqrt(self.hota_association_sums / np.maximum(1, box_count - self.hota_match_counts))
        ratios = {
            "HOTA": hota.mean(),
            "MOTA": net_match_count / self.truth_count if self.truth_count else 0,
            "MOTP": self.clear_iou_sum / max(1, self.clear_match_count),
            "IDF1": 2 * self.identity_match_count / max(1, box_count),
        }
        return {name: round(100 * float(ratio), 2) for name, ratio in ratios.items()} | {
            "IDSW": self.id_switch_count,
            "FP": false_positive_count,
            "FN": self.truth_count - self.clear_match_count,
        }


def sum_counts(counts: Sequence[MetricCounts]) -> MetricCounts:
    sums: list[Any] = [sum(getattr(item, field.name) for item in counts) for field in fields(MetricCounts)]
    return MetricCounts(*sums)


def compute_ious(first_boxes: np.ndarray, second_boxes: np.ndarray) -> np.ndarray:
    """Return (n, m) IoUs in float64 for (n, 4) and (m, 4) boxes of left, top, width, height."""
    first_start, second_start = first_boxes[:, None, :2], second_boxes[None, :, :2]
    first_end, second_end = first_start + first_boxes[:, None, 2:], second_start + second_boxes[None, :, 2:]
    overlaps = np.minimum(first_end, second_end) - np.maximum(first_start, second_start)
    intersections = np.maximum(overlaps, 0).prod(axis=2)
    unions = (first_end - first_start).prod(axis=2) + (second_end - second_start).prod(axis=2) - intersections
    return np.divide(intersections, unions, out=np.zeros_like(intersections), where=intersections > 0)


def match_boxes(ious: np.ndarray, bonuses: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the matching with the highest sum of IoU and bonus, among IoUs from 0.5."""
    scores = np.where(ious >= _MIN_MATCH_IOU - _TOLERANCE, ious + bonuses, 0)
    rows, columns = linear_sum_assignment(scores, maximize=True)
    is_match = scores[rows, columns] > 0
    return rows[is_match], columns[is_match]


def count_matches(frames: Sequence[ScoredFrame]) -> MetricCounts:
    """`frames` are one sequence in time order."""
    truth_ids, truth_lengths = _count_ids(frame.truth_ids for frame in frames)
    track_ids, track_lengths = _count_ids(frame.track_ids for frame in frames)
    # From here on, an ID is an index into its lengths. A frame that lacks either kind of box has no match.
    frames = [
        ScoredFrame(truth_ids.searchsorted(frame.truth_ids), track_ids.searchsorted(frame.track_ids), frame.ious)
        for frame in frames
        if frame.ious.size
    ]
    hota_match_counts, hota_association_sums = _count_hota_matches(frames, truth_lengths, track_lengths)
    clear_match_count, clear_iou_sum, id_switch_count = _count_clear_matches(frames, len(truth_ids))
    return MetricCounts(
        truth_count=int(truth_lengths.sum()),
        prediction_count=int(track_lengths.sum()),
        hota_match_counts=hota_match_counts,
        hota_association_sums=hota_association_sums,
        clear_match_count=clear_match_count,
        clear_iou_sum=clear_iou_sum,
        id_switch_count=id_switch_count,
        identity_match_count=_count_identity_matches(frames, len(truth_ids), len(track_ids)),
    )


def _count_ids(ids_by_frame: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted IDs, and the number of boxes of each."""
    return np.unique(np.concatenate([np.empty(0, int), *ids_by_frame]), return_counts=True)


def _count_hota_matches(
    frames: list[ScoredFrame], truth_lengths: np.ndarray, track_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of matches and the sum of their association scores, for each IoU threshold."""
    length_sums = truth_lengths[:, None] + track_lengths
    soft_match_counts = np.zeros(length_sums.shape)
    for truth_ids, track_ids, ious in frames:
        competing_ious = ious.sum(axis=0) + ious.sum(axis=1, keepdims=True) - ious
        soft_match_counts[truth_ids[:, None], track_ids] += ious / np.maximum(competing_ious, _TOLERANCE)
    alignments = soft_match_counts / (length_sums - soft_match_counts)

    pair_indices = [np.empty(0, int)]  # into the flattened matrix of truth IDs by track IDs
    pair_ious = [np.empty(0)]
    for truth_ids, track_ids, ious in frames:
        rows, columns = linear_sum_assignment(alignments[truth_ids[:, None], track_ids] * ious, maximize=True)
        pair_indices.append(truth_ids[rows] * len(track_lengths) + track_ids[columns])
        pair_ious.append(ious[rows, columns])

    is_match = np.concatenate(pair_ious) >= _HOTA_IOU_THRESHOLDS[:, None] - _TOLERANCE  # (thresholds, pairs)
    all_pair_indices = np.concatenate(pair_indices)
    association_sums = []
    for is_threshold_match in is_match:
        indices, match_counts = np.unique_counts(all_pair_indices[is_threshold_match])
        association_sums.append((match_counts**2 / (length_sums.flat[indices] - match_counts)).sum())
    return is_match.sum(axis=1), np.array(association_sums)


def _count_clear_matches(frames: list[ScoredFrame], truth_id_count: int) -> tuple[int, float, int]:
    """Return the number of matches, the sum of their IoUs, and the number of ID switches."""
    last_track_ids = np.full(truth_id_count, -1)  # by truth ID
    last_match_indices = np.full(truth_id_count, -1)  # the index of that match's frame
    match_count = 0
    iou_sum = 0.0
    switch_count = 0
    for frame_index, (truth_ids, track_ids, ious) in enumerate(frames):
        is_continued = last_track_ids[truth_ids, None] == track_ids
        is_continued &= last_match_indices[truth_ids, None] == frame_index - 1
        rows, columns = match_boxes(ious, np.where(is_continued, _CONTINUITY_BONUS, 0))
        previous_track_ids = last_track_ids[truth_ids[rows]]
        switch_count += int(np.count_nonzero((previous_track_ids >= 0) & (previous_track_ids != track_ids[columns])))
        match_count += len(rows)
        iou_sum += float(ious[rows, columns].sum())
        last_track_ids[truth_ids[rows]] = track_ids[columns]
        last_match_indices[truth_ids[rows]] = frame_index
    return match_count, iou_sum, switch_count


def _count_identity_matches(frames: list[ScoredFrame], truth_id_count: int, track_id_count: int) -> int:
    """Return the number of boxes that the best one-to-one mapping of IDs matches."""
    overlap_counts = np.zeros((truth_id_count, track_id_count), int)
    for truth_ids, track_ids, ious in frames:
        rows, columns = np.nonzero(ious >= _MIN_MATCH_IOU)
        overlap_counts[truth_ids[rows], track_ids[columns]] += 1
    return int(overlap_counts[linear_sum_assignment(overlap_counts, maximize=True)].sum())
