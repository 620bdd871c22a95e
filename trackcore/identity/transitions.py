"""Where and when people reappear: the prior odds of a return or a hand-over, learned from the site's own matches."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from trackcore.arrays import Array

_MAX_ARRIVAL_COUNT = 100  # For each camera.
_START_SECONDS = 0.5  # Somebody who is in view this soon after a camera starts did not arrive.
_PRIOR_ARRIVAL_INTERVAL_SECONDS = 3.0

_MEDIAN_ABSENCE_SECONDS = 2.0
_PRIOR_LOG_SECONDS = 1.0  # The standard deviation of an absence's logarithm.
_HAND_OVER_WEIGHT = 2.0  # For another camera. It exceeds 1 since the rate that it is divided by covers a whole view.
_INTERIOR_FACTOR = 0.1  # For each end of a hand-over that is not at the image's border.
_SIDE_BORDER_HEIGHTS = 0.7  # A foot point this near to the left or right border is at it.
_END_BORDER_HEIGHTS = 0.2  # The same, for a box and the top or bottom border.
_OCCLUSION_WEIGHT = 2.4  # For a return to the same position in the same camera.
_BORDER_RETURN_FACTOR = 0.3
_REENTRY_WEIGHT = 1.0  # For leaving and entering one view at its border, shared among the site's cameras.
_DISTANT_RETURN_WEIGHT = 0.02  # For a return anywhere else in the same camera.
_LATE_RETURN_DENSITY = 0.1 / 600  # Per second, to any camera and after any absence.
_TRAVEL_PROBABILITY = 0.8  # That somebody takes a route that has travel times.

_MAX_PRIOR_ODDS = 1.0  # Time and position alone never make a match.
_PRIOR_ARRIVAL_COUNT = 2.0  # Arrivals that the prior is worth.
_LEARNED_WEIGHT = 2.0
_KERNEL_HEIGHTS = 1.0
_KERNEL_LOG_SECONDS = 0.4
_ABSENCE_OFFSET_SECONDS = 0.5  # Keeps the logarithm of a short absence finite.

type Position = tuple[float, float, float, float]  # Foot x, foot y, box height and image height, in image widths.
UNKNOWN_POSITION = (math.nan, math.nan, math.nan, math.nan)


class Departures(NamedTuple):
    """The people who may explain an arrival. Each field has a row for each of them."""

    cameras: Array  # of str objects
    positions: Array  # (n, 4); NaN if unknown
    absences: Array  # seconds from the departure to the arrival, above 0


class Arrival(msgspec.Struct, array_like=True, gc=False):
    """A new track, and the departure that explains it best."""

    time: float
    position: Position
    confidence: float = 0.0
    origin_camera: str = ""
    origin_position: Position = (0.0, 0.0, 1.0, 1.0)
    absence: float = 0.0


class _CameraHistory(msgspec.Struct, array_like=True):
    start_time: float
    last_time: float
    arrivals: list[Arrival] = []

    def get_other_arrivals(self, arrival: Arrival) -> list[Arrival]:
        return [other for other in self.arrivals if other.time != arrival.time or other.position != arrival.position]


class TransitionModel(msgspec.Struct):
    cameras: dict[str, _CameraHistory] = {}

    def add_report(self, camera: str, time: float) -> None:
        self.cameras.setdefault(camera, _CameraHistory(time, time)).last_time = time

    def remove_cameras(self, oldest_time: float) -> None:
        self.cameras = {name: history for name, history in self.cameras.items() if history.last_time >= oldest_time}

    def add_arrival(self, camera: str, arrival: Arrival) -> None:
        """Record an arrival. It replaces an earlier record of the same one."""
        history = self.cameras.get(camera)
        if history and arrival.time > history.start_time + _START_SECONDS and not math.isnan(arrival.position[0]):
            history.arrivals = [*history.get_other_arrivals(arrival), arrival][-_MAX_ARRIVAL_COUNT:]

    def compute_prior_odds(
        self, camera: str, arrival: Arrival, departures: Departures, travel_times: dict[str, tuple[float, float]]
    ) -> Array:
        """Return the odds that each departure explains an arrival in `camera`, against its being a new person.

        They are the density per second of such a reappearance, over the rate of new people there. `travel_times`
        has the minimum and maximum seconds to `camera`, by camera of departure.
        """
        history = self.cameras.get(camera)
        others = history.get_other_arrivals(arrival) if history else []
        nearness = _compute_nearness(np.array([other.position for other in others]).reshape(-1, 4), arrival.position)
        new_count = nearness @ np.array([1 - other.confidence for other in others])
        # Two arrivals that compete for one departure must not each be evidence for the other.
        earlier = [other for other in others if other.time < arrival.time]
        odds = np.zeros(len(departures.absences))
        for origin in dict.fromkeys(departures.cameras):
            rows = np.flatnonzero(departures.cameras == origin)
            positions = departures.positions[rows]
            absences = departures.absences[rows]
            if origin in travel_times:
                minimum, maximum = travel_times[origin]
                is_possible = (minimum <= absences) & (absences <= maximum)
                prior = np.full(len(rows), _TRAVEL_PROBABILITY / max(maximum - minimum, 1.0))
            else:
                is_possible = np.ones(len(rows), bool)
                prior = self._compute_prior_density(origin == camera, arrival.position, positions, absences)
            learned = self._compute_learned_density(camera, origin, earlier, arrival.position, positions, absences)
            density = (_PRIOR_ARRIVAL_COUNT * prior + _LEARNED_WEIGHT * learned) / (_PRIOR_ARRIVAL_COUNT + new_count)
            density += _LATE_RETURN_DENSITY / max(len(self.cameras), 1)
            odds[rows] = is_possible * density / self._estimate_arrival_rate(origin, arrival.time)
        return odds / (1 + odds / _MAX_PRIOR_ODDS)

    def _compute_prior_density(self, is_return: bool, position: Position, positions: Array, absences: Array) -> Array:
        density = _compute_absence_density(absences, _MEDIAN_ABSENCE_SECONDS, _PRIOR_LOG_SECONDS)
        arrives_at_border = _is_at_border(np.array([position]))
        left_at_border = _is_at_border(positions)
        if is_return:
            radii = 0.5 + 0.5 * absences  # In box heights: how far somebody gets while hidden.
            nearness = np.exp(-np.square(_compute_distances(positions, position) / radii) / 2)
            weights = _OCCLUSION_WEIGHT * np.nan_to_num(nearness, nan=1.0) / (1 + np.square(radii))
            weights *= np.where(arrives_at_border | left_at_border, _BORDER_RETURN_FACTOR, 1)
            weights += np.where(arrives_at_border & left_at_border, _REENTRY_WEIGHT / max(len(self.cameras), 1), 0)
            return density * (weights + _DISTANT_RETURN_WEIGHT)
        border_factors = np.where(arrives_at_border, 1, _INTERIOR_FACTOR) * np.where(
            left_at_border, 1, _INTERIOR_FACTOR
        )
        return density * border_factors * _HAND_OVER_WEIGHT / max(len(self.cameras) - 1, 1)

    def _compute_learned_density(
        self, camera: str, origin: str, others: list[Arrival], position: Position, positions: Array, absences: Array
    ) -> Array:
        """A kernel density over earlier transitions between the two cameras, in either direction."""
        rows = [
            (*other.position, *other.origin_position, other.absence, other.confidence)
            for other in others
            if other.origin_camera == origin
        ]
        if origin != camera and origin in self.cameras:
            rows += [
                (*other.origin_position, *other.position, other.absence, other.confidence)
                for other in self.cameras[origin].arrivals
                if other.origin_camera == camera
            ]
        if not rows:
            return np.zeros(len(absences))
        table = np.array(rows)
        weights = table[:, 9] * _compute_nearness(table[:, :4], position)
        densities = _compute_absence_density(absences[:, None], table[:, 8], _KERNEL_LOG_SECONDS)
        return (densities * _compute_nearness(table[:, 4:8], positions[:, None])) @ weights

    def _estimate_arrival_rate(self, camera: str, time: float) -> float:
        """People per second. As many leave a view as enter it."""
        history = self.cameras.get(camera)
        if history is None:
            return 1 / _PRIOR_ARRIVAL_INTERVAL_SECONDS
        start_time = history.arrivals[0].time if len(history.arrivals) == _MAX_ARRIVAL_COUNT else history.start_time
        duration = max(time, history.last_time) - start_time
        return (len(history.arrivals) + 1) / (max(duration, 0) + _PRIOR_ARRIVAL_INTERVAL_SECONDS)


def _compute_absence_density(absences: Array, medians: Array | float, log_std: float) -> Array:
    """A log-normal density, per second."""
    seconds = absences + _ABSENCE_OFFSET_SECONDS
    deviations = np.log(seconds / (medians + _ABSENCE_OFFSET_SECONDS)) / log_std
    return np.exp(-np.square(deviations) / 2) / (math.sqrt(2 * math.pi) * log_std * seconds)


def _compute_distances(first: Array, second: Array | Position) -> Array:
    """Distances in box heights."""
    differences = first - second
    heights = np.maximum((first + second)[..., 2] / 2, 1e-6)
    return np.hypot(differences[..., 0], differences[..., 1]) / heights


def _compute_nearness(first: Array, second: Array | Position) -> Array:
    return np.nan_to_num(np.exp(-np.square(_compute_distances(first, second) / _KERNEL_HEIGHTS) / 2))


def _is_at_border(positions: Array) -> Array:
    """An unknown position counts as at the border."""
    x, y, heights, image_heights = positions.T
    side_margins = np.minimum(x, 1 - x) / np.maximum(heights, 1e-6)
    end_margins = np.minimum(y - heights, image_heights - y) / np.maximum(heights, 1e-6)
    return ~((side_margins >= _SIDE_BORDER_HEIGHTS) & (end_margins >= _END_BORDER_HEIGHTS))
