"""A console in the test's own process, and events to write to it."""

import contextlib

from monitoring.live_view.stage_monitor import PipelineProbe, StageMonitor
from schemas.events import Assignment, Identities, Tracklet, Tracklets, Tracks
from trackbus.config.settings import Settings
from trackbus.live_view.assembly import CameraAccess, LiveView


def open_live_view(cameras=None, site_path=None, allows_edits=False, **settings):
    access = CameraAccess(lambda: cameras or {}, site_path, allows_edits)
    return contextlib.closing(LiveView(Settings(port=0, **settings), StageMonitor([], PipelineProbe), access))


def create_tracks(camera, time, track_ids=(), level=2, **fields):
    header = {"camera": camera, "stream": 1, "frame_number": round(10 * time), "width": 200, "height": 100} | fields
    count = len(track_ids)
    columns = {"boxes": [(80, 20, 110, 90)] * count, "scores": [1] * count, "classes": [0] * count}
    return Tracks(**header, **columns, time=time, level=level, ids=list(track_ids), origins=["detected"] * count)


def create_person_events(camera, track_id, start_time, end_time, confidence=1.0):
    """A track of person 1."""
    tracklet = Tracklet(track_id, "alive", 0, [(start_time, 95, 90, 70), (end_time, 95, 90, 70)])
    header = {"site": "site", "time": end_time, "camera": camera, "stream": 1, "frame_number": 1, "live": False}
    assignment = Assignment(camera, track_id, 1, confidence, start_time)
    return [
        create_tracks(camera, end_time, [track_id]),
        Tracklets(**header, width=200, height=100, tracklets=[tracklet]),
        Identities(site="site", time=end_time, assignments=[assignment], merges=[]),
    ]
