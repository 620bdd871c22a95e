import numpy as np

from trackcore.calibration.tracks import MAX_ROW_COUNT, TrackRecorder

BOX = (10, 10, 30, 60)


def test_recorder_high_frame_rate_keeps_five_frames_a_second():
    recorder = TrackRecorder(640, 480, fps=30)
    for frame_index in range(300):
        recorder.add_frame(frame_index / 30, [1], [BOX])
    tracks = recorder.get_tracks()
    assert len(tracks.rows) == 50
    assert np.allclose(np.diff(tracks.rows["time"]), tracks.frame_period)


def test_recorder_long_recording_stops_at_its_limit():
    recorder = TrackRecorder(640, 480, fps=1)
    for time in range(300):
        recorder.add_frame(time, range(1000), [BOX] * 1000)
    assert recorder.is_full
    assert len(recorder.get_tracks().rows) == MAX_ROW_COUNT
    assert recorder.get_tracks().end_time == MAX_ROW_COUNT / 1000 - 1


def test_recorder_invalid_boxes_and_earlier_times_are_left_out():
    recorder = TrackRecorder(640, 480, fps=1)
    recorder.add_frame(5, [1, 2, 3], [BOX, (0, 0, np.nan, 5), (9, 9, 9, 9)])
    recorder.add_frame(4, [4], [BOX])
    recorder.add_frame(6, [], [])
    assert recorder.get_tracks().rows["track_id"].tolist() == [1]
