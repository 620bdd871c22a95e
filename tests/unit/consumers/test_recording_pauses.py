"""A recording that pauses for hours, as an archive of motion-triggered clips does."""

from schemas.events import Tracklets
from tests.support.scenes import create_stages, read_frames
from tests.support.video_packets import select_frames
from trackbus.runners.local import Pipeline


def test_tracks_before_a_pause_end_at_the_last_frame_before_it():
    events = read_frames({"a": "sim://1/0?seconds=4&people=4&pixels=false"})
    for frame in select_frames(events)[50:]:
        frame.time += 7200
    outputs = Pipeline(create_stages("detect", "l1", "l2")).process(events)
    reports = [event for event in outputs if isinstance(event, Tracklets)]
    earlier = [tracklet for report in reports if report.time < 2 for tracklet in report.tracklets]
    later = [tracklet for report in reports if report.time > 2 for tracklet in report.tracklets]
    assert {tracklet.id for tracklet in earlier} == {tracklet.id for tracklet in earlier if tracklet.state == "ended"}
    assert max(point[0] for tracklet in earlier for point in tracklet.points) == 49 / 25
    assert min(point[0] for tracklet in later for point in tracklet.points) > 7200
