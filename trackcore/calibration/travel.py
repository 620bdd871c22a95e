"""Travel times between cameras that do not overlap, from when people leave one and enter the other."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from trackcore.arrays import Array
from trackcore.calibration.tracks import CameraTracks

MAX_TRAVEL_SECONDS = 120
_MIN_TRACK_SECONDS = 1.0
_MAX_PASSAGE_COUNT = 1000  # for each camera
_GROUP_SECONDS = 1.5  # people who pass within this time of one another are not independent evidence
_MIN_TRANSIT_COUNT = 5
_MIN_BACKGROUND_SECONDS = 30  # on each side of a window

# The candidate windows, as whole seconds [start, stop). Slow walks vary more, so later windows may be wider.
_WINDOWS = np.array(
    [
        (start, start + width)
        for width in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
        for start in range(0, MAX_TRAVEL_SECONDS - width + 1, max(width // 4, 1))
        if start / 8 <= width <= start + 4
    ]
)


@dataclass(frozen=True)
class Passages:
    """The tracks that cross a camera's view, with one entry for each in every array. Times are on the site's clock."""

    start_time: float
    end_time: float
    entry_times: Array  # NaN for a track that was there when the recording began
    exit_times: Array  # NaN for one that was still there at its end
    embeddings: Array  # (n, d): less the camera's mean, and of unit length; zero if unknown


@dataclass(frozen=True)
class TravelTime:
    min_seconds: float
    max_seconds: float
    transit_count: int  # the transits that were seen beyond what chance explains


def find_passages(tracks: CameraTracks, time_offset: float) -> Passages:
    """The tracks that last _MIN_TRACK_SECONDS and move by at least half their box's height."""
    rows = tracks.rows
    track_ids, first_indices = np.unique(rows["track_id"], return_index=True)
    first_rows = rows[first_indices]
    last_rows = rows[::-1][np.unique(rows["track_id"][::-1], return_index=True)[1]]
    displacements = np.abs(last_rows["box"] - first_rows["box"]).max(axis=1, initial=0)
    has_moved = displacements >= (first_rows["box"][:, 3] - first_rows["box"][:, 1]) / 2
    selected = np.flatnonzero(has_moved & (last_rows["time"] - first_rows["time"] >= _MIN_TRACK_SECONDS))
    selected = selected[:_MAX_PASSAGE_COUNT]
    entry_times, exit_times = first_rows["time"][selected], last_rows["time"][selected]
    end_time = tracks.end_time if len(selected) < _MAX_PASSAGE_COUNT else entry_times.max()
    return Passages(
        tracks.start_time + time_offset,
        end_time + time_offset,
        np.where(entry_times > tracks.start_time + _MIN_TRACK_SECONDS, entry_times + time_offset, np.nan),
        np.where(exit_times < end_time - _MIN_TRACK_SECONDS, exit_times + time_offset, np.nan),
        _centre_embeddings(tracks.embeddings, track_ids[selected]),
    )


def estimate_travel_time(origin: Passages, destination: Passages, false_alarm_rate: float) -> TravelTime | None:
    """The time to walk from `origin` to `destination`, or None if no delay stands out.

    It looks for a window of delays that holds more exit-entry pairs than the delays around it: among all pairs, and
    among those that look most alike. For unrelated cameras, it finds one with a probability below `false_alarm_rate`.
    """
    exit_times = _drop_companions(origin.exit_times)
    entry_times = _drop_companions(destination.entry_times)
    delays = entry_times[None, :] - exit_times[:, None]
    is_candidate = np.abs(delays) < MAX_TRAVEL_SECONDS
    candidate_sets = [delays[is_candidate]]
    if is_candidate.any() and origin.embeddings.shape[1] == destination.embeddings.shape[1] > 0:
        similarities = np.where(is_candidate, origin.embeddings @ destination.embeddings.T, 0)
        is_mutual_best = (similarities == similarities.max(axis=0)) & (
            similarities == similarities.max(axis=1)[:, None]
        )
        candidate_sets.append(delays[is_mutual_best & (similarities > 0)])

    # A delay can be observed only for the exits that it keeps within the destination's recording.
    bin_edges = np.arange(-MAX_TRAVEL_SECONDS, MAX_TRAVEL_SECONDS + 1)
    arrival_times = exit_times[:, None] + bin_edges[:-1] + 0.5
    exposures = ((arrival_times >= destination.start_time) & (arrival_times <= destination.end_time)).sum(axis=0)
    p_value, travel_time = min(
        (_scan_windows(np.histogram(candidates, bin_edges)[0], exposures) for candidates in candidate_sets),
        key=lambda result: result[0],
    )
    is_significant = p_value * len(_WINDOWS) * len(candidate_sets) < false_alarm_rate
    return travel_time if is_significant and travel_time.transit_count >= _MIN_TRANSIT_COUNT else None


def _centre_embeddings(embeddings: dict[int, Array], track_ids: Array) -> Array:
    """Subtracting the camera's mean removes most of its lighting and background."""
    indices = [index for index, track_id in enumerate(track_ids) if np.any(embeddings.get(track_id, 0))]
    if len(indices) < 2:
        return np.zeros((len(track_ids), 0))
    vectors = np.array([embeddings[track_ids[index]] for index in indices])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors -= vectors.mean(axis=0)
    centred = np.zeros((len(track_ids), vectors.shape[1]))
    centred[indices] = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
    return centred


def _drop_companions(times: Array) -> Array:
    """`times` with NaN for those within _GROUP_SECONDS after one that is kept."""
    thinned = np.full(len(times), np.nan)
    last_time = -np.inf
    for index in np.argsort(times):
        if times[index] >= last_time + _GROUP_SECONDS:
            thinned[index] = last_time = times[index]
    return thinned


def _scan_windows(counts: Array, exposures: Array) -> tuple[float, TravelTime]:
    """The smallest binomial p-value of any window, and its travel time. The arrays have a bin for each second."""
    starts, stops = _WINDOWS.T + MAX_TRAVEL_SECONDS
    margins = np.maximum(3 * (stops - starts), _MIN_BACKGROUND_SECONDS)
    outer_starts, outer_stops = np.clip([starts - margins, stops + margins], 0, len(counts))
    count_sums, exposure_sums = np.cumulative_sum([counts, exposures], axis=1, include_initial=True)
    inner_counts = count_sums[stops] - count_sums[starts]
    outer_counts = count_sums[outer_stops] - count_sums[outer_starts]
    fractions = (exposure_sums[stops] - exposure_sums[starts] + 1) / (
        exposure_sums[outer_stops] - exposure_sums[outer_starts] + 2
    )
    p_values = binom.sf(inner_counts - 1, outer_counts, fractions)
    best = int(p_values.argmin())
    chance_count = (outer_counts[best] - inner_counts[best]) * fractions[best] / (1 - fractions[best])
    # The window holds the typical walkers. The limits must also admit someone who hurries or lingers.
    start, stop = _WINDOWS[best].tolist()
    return float(p_values[best]), TravelTime(start / 2, 2.0 * stop, round(inner_counts[best] - chance_count))
