"""The last day's crossings, visits and occupancy, for totals and charts."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from monitoring.live_view.messages import CountsView, RegionView, SeriesView
from schemas.analytics import Crossing, Occupancy, Visit
from schemas.events import CountingRegions, Polygon

WINDOW_SECONDS = 86_400.0
VISITS = "visits"
_MAX_BIN_COUNT = 48
_BIN_SECONDS_CHOICES = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


class RegionKey(NamedTuple):
    camera: str | None  # None on the ground
    kind: Literal["line", "zone"]
    name: str


type _Events = OrderedDict[tuple[float, int], None]
"""A set of times, each with a track or global ID, in order of arrival. An event that is read twice counts once."""


class SiteCounts:
    def __init__(self) -> None:
        self._events: defaultdict[RegionKey, defaultdict[str, _Events]] = defaultdict(lambda: defaultdict(OrderedDict))
        self._people_counts: deque[tuple[float, int]] = deque(maxlen=int(WINDOW_SECONDS))  # with their times
        self._occupancy_by_camera: dict[str | None, Mapping[str, int]] = {}
        self._end_time = -math.inf

    def add_event(self, event: Crossing | Visit | Occupancy) -> None:
        if isinstance(event, Crossing):
            self.add_count(RegionKey(event.camera, "line", event.line), event.direction, event.time, event.track_id)
        elif isinstance(event, Visit):
            key = RegionKey(event.camera, "zone", event.zone)
            self.add_count(key, VISITS, event.end_time, event.track_id or event.global_id)
        else:
            self._occupancy_by_camera[event.camera] = event.zones
            if event.camera is None:
                self._people_counts.append((event.time, event.people))
                self._end_time = event.time

    def add_count(self, key: RegionKey, label: str, time: float, subject_id: int) -> None:
        self._events[key][label][time, subject_id] = None

    def remove_expired(self) -> None:
        for events_by_label in self._events.values():
            for events in events_by_label.values():
                while events and next(iter(events))[0] < self._end_time - WINDOW_SECONDS:
                    events.popitem(last=False)

    def create_region_view(self, key: RegionKey, points: Polygon) -> RegionView:
        totals = {label: len(events) for label, events in sorted(self._events.get(key, {}).items())}
        occupancy = self._occupancy_by_camera.get(key.camera, {}).get(key.name) if key.kind == "zone" else None
        return RegionView(key.kind, key.name, points, totals, occupancy)

    def create_view(self, keys: Iterable[RegionKey]) -> CountsView:
        """A series for the site's people, and one for each of `keys`."""
        samples = np.reshape(self._people_counts, (-1, 2))
        times_by_key = {
            key: {label: [time for time, _ in events] for label, events in sorted(self._events.get(key, {}).items())}
            for key in keys
        }
        first_times = [min(times) for by_label in times_by_key.values() for times in by_label.values() if times]
        end_time = self._end_time if len(samples) else max(first_times, default=0.0)
        start_time = max(min([*first_times, *samples[:1, 0].tolist(), end_time]), end_time - WINDOW_SECONDS)
        bin_seconds = next(size for size in _BIN_SECONDS_CHOICES if size * _MAX_BIN_COUNT >= end_time - start_time)
        start_time -= start_time % bin_seconds
        bin_count = int((end_time - start_time) // bin_seconds) + 1

        def find_bins(times: Iterable[float]) -> np.ndarray:
            return ((np.fromiter(times, float) - start_time) // bin_seconds).clip(0, bin_count - 1).astype(int)

        peaks = np.zeros(bin_count, int)
        samples = samples[samples[:, 0] >= start_time]
        np.maximum.at(peaks, find_bins(samples[:, 0]), samples[:, 1].astype(int))
        people_count = self._people_counts[-1][1] if self._people_counts else None
        series = [SeriesView(None, "people", "", {}, people_count, {"people": peaks.tolist()})]
        for key, by_label in times_by_key.items():
            region = self.create_region_view(key, [])
            bins = {
                label: np.bincount(find_bins(times), minlength=bin_count).tolist() for label, times in by_label.items()
            }
            series.append(SeriesView(*key, region.totals, region.occupancy, bins))
        return CountsView(start_time, bin_seconds, series)


def list_camera_regions(camera: str, regions: CountingRegions | None) -> dict[RegionKey, Polygon]:
    if regions is None:
        return {}
    lines = {RegionKey(camera, "line", name): list(ends) for name, ends in regions.lines.items()}
    return lines | {RegionKey(camera, "zone", name): corners for name, corners in regions.zones.items()}


def list_ground_regions(all_regions: Iterable[CountingRegions | None]) -> dict[RegionKey, Polygon]:
    return {
        RegionKey(None, "zone", name): corners
        for regions in filter(None, all_regions)
        for name, corners in regions.ground_zones.items()
    }
