from collections import defaultdict

import numpy as np
import pytest

from consumers.conversion import decode_rows
from schemas.events import Frame, Tracklets
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks


@pytest.mark.parametrize("crops", [True, False])
def test_aggregator_reports_each_track_at_its_start_every_second_and_at_its_end(crops):
    frames = read_frames({"a": "sim://3/0?seconds=8&width=640"})
    events = run_stages(frames, *create_stages("detect", "l1", "l2", crops=crops))
    reports = [event for event in events if isinstance(event, Tracklets)]
    times = defaultdict(list)
    states = defaultdict(list)
    for report in reports:
        for tracklet in report.tracklets:
            times[tracklet.id].append(report.time)
            states[tracklet.id].append(tracklet.state)
    assert times.keys() == {track_id for event in select_tracks(events) for track_id in event.ids}
    for track_id in times:
        assert (states[track_id][0], states[track_id][-1]) == ("started", "ended")
        assert np.diff(times[track_id]).max() <= 1.001
    tracklets = [tracklet for report in reports for tracklet in report.tracklets]
    assert any(tracklet.crops for tracklet in tracklets) == crops
    assert any(tracklet.embedding for tracklet in tracklets)
    assert [report.is_final for report in reports] == [False] * (len(reports) - 1) + [True]


def test_aggregator_at_a_low_frame_rate_reports_every_box_as_detected():
    frames = read_frames({"a": "sim://3/0?seconds=8&width=640&fps=4"})
    events = run_stages(frames, *create_stages("detect", "l1", "l2"))
    origins = {
        (track_id, frame.time): origin
        for frame in select_tracks(events)
        for track_id, origin in zip(frame.ids, frame.origins, strict=True)
    }
    detections = {frame.time: decode_rows(frame.recorded) for frame in frames if isinstance(frame, Frame)}
    tracklets = [tracklet for report in events if isinstance(report, Tracklets) for tracklet in report.tracklets]
    assert sorted((tracklet.id, point[0]) for tracklet in tracklets for point in tracklet.points) == sorted(origins)
    assert {"detected", "filled"} <= set(origins.values())
    for tracklet in tracklets:
        for (time, x, y, height), width, score in zip(tracklet.points, tracklet.widths, tracklet.scores, strict=True):
            if origins[tracklet.id, time] == "detected":
                box = (x - width / 2, y - height, x + width / 2, y, score)
                assert np.abs(detections[time][:, :5] - box).max(axis=1).min() < 0.01
            elif origins[tracklet.id, time] == "filled":
                assert score == 0
