"""Hand-made `tracklets` reports, and readers of the `identities` events that follow from them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from schemas.events import CameraCalibration, Tracklet, Tracklets
from schemas.id_map import GlobalIdMap

RED = bytes([127] * 4 + [0] * 4)
BLUE = bytes([0] * 4 + [127] * 4)
TOP_VIEW = CameraCalibration(homography=[0.01, 0, 0, 0, 0.01, 0, 0, 0, 1])  # 100 pixels are one metre


@dataclass
class Visit:
    """One track. Each report from `first_second` to `last_second` has its five points of the second before."""

    track_id: int
    first_second: int
    last_second: int
    embedding: bytes = b""
    x: float = 100  # of the foot at time 0, in pixels
    speed: float = 20  # pixels per second
    get_foot: Callable[[float], tuple[float, float]] | None = None  # replaces `x` and `speed`

    def create_tracklet(self, second):
        times = [second - age / 5 for age in range(4, -1, -1)]
        feet = [self.get_foot(time) if self.get_foot else (self.x + self.speed * time, 500) for time in times]
        points = [(time, *foot, 170) for time, foot in zip(times, feet, strict=True)]
        return Tracklet(self.track_id, "ended" if second == self.last_second else "alive", 0, points, self.embedding)


def create_report(camera, time, tracklets, **fields):
    defaults = {"site": "site", "stream": 1, "live": False, "width": 1920, "height": 1080, "embedding_model": "colour"}
    return Tracklets(time=time, camera=camera, frame_number=int(time), tracklets=tracklets, **defaults | fields)


def create_reports(camera, visits, first_second=1, last_second=30, **fields):
    return [
        create_report(
            camera,
            second,
            [visit.create_tracklet(second) for visit in visits if visit.first_second <= second <= visit.last_second],
            **fields,
        )
        for second in range(first_second, last_second + 1)
    ]


def merge_by_time(*report_lists):
    return sorted((report for reports in report_lists for report in reports), key=lambda report: report.time)


def create_id_map(identities_events):
    id_map = GlobalIdMap()
    for event in identities_events:
        id_map.apply_event(event)
    return id_map


def get_final_ids(identities_events):
    """By camera and track ID: the last global ID, after merges."""
    id_map = create_id_map(identities_events)
    keys = [(assignment.camera, assignment.track) for event in identities_events for assignment in event.assignments]
    return {key: assigned.merged_id for key in keys if (assigned := id_map.find_id(*key))}


def group_tracks(identities_events):
    """The lists of tracks, such as "a1" for track 1 of camera a, that end with one global ID."""
    groups = defaultdict(list)
    for (camera, track_id), global_id in get_final_ids(identities_events).items():
        groups[global_id].append(f"{camera}{track_id}")
    return sorted(map(sorted, groups.values()))
