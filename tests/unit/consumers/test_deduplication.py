"""Fencing among a camera's producers, and recovery from stray events."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from consumers.deduplication import TAKEOVER_SECONDS, FrameDeduplicator
from schemas.events import EndOfStream, Frame
from tests.support.scenes import create_stages, make_moving_box, run_stages, select_tracks

FPS = 30


def make_frame(stream, number, **fields):
    recorded = np.array([[*make_moving_box(number % 200), 0]], "<f4").tobytes()
    header = {"frame_number": number, "time": 1e9 + number / FPS, "width": 1920, "height": 1080, "live": True}
    return Frame(camera="a", stream=stream, recorded=recorded, **header | fields)


def track_frames(frames):
    end = EndOfStream(camera="a", stream=frames[-1].stream, frame_number=frames[-1].frame_number)
    return select_tracks(run_stages([*frames, end], *create_stages("detect", "l1", "l2")))


@pytest.mark.parametrize("is_live", [True, False])
def test_later_of_two_producers_wins_and_reuses_no_id(is_live):
    frames = [make_frame(1, number, live=is_live) for number in range(1, 21)]
    frames += [make_frame(stream, number, live=is_live) for number in range(21, 190) for stream in (1, 2)][1:]
    assert [(event.stream, event.ids) for event in track_frames(frames)] == [(1, [1])] * 20 + [(2, [2])] * 169


def test_producer_with_a_fast_clock_fences_its_successor_only_briefly(caplog):
    frames = [make_frame(2_000_000, number, time=2e9 + number / FPS) for number in range(1, 40)]
    frames += [make_frame(1_000_000, number) for number in range(1, 150)]
    frames += [make_frame(1_000_001, number) for number in range(1, 30)]  # after a reconnect
    tracks = track_frames(frames)
    numbers = [event.frame_number for event in tracks if event.stream == 1_000_000]
    assert numbers == list(range(numbers[0], 150)) and numbers[0] <= TAKEOVER_SECONDS * FPS + 2
    assert sum(event.stream == 1_000_001 for event in tracks) == 29
    assert "frames of stream 1000000 are refused" in caplog.text


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("index", [0, 30])
@pytest.mark.parametrize(
    "fields",
    [{"stream": 2**62}, {"frame_number": 2**62}, {"frame_number": 500}, {"fps": 1e-300}, {"fps": 1e-3}, {"time": 1e12}],
    ids=str,
)
def test_stray_event_blocks_its_camera_for_seconds_at_most(fields, index, is_live):
    frames = [make_frame(5, number, live=is_live) for number in range(1, 190)]
    frames[index] = make_frame(**{"stream": 5, "number": index + 1, "live": is_live} | fields)
    stages = create_stages("detect", "l1", "l2")
    tracks = select_tracks(run_stages(frames, *stages))  # without an end: the frames must come out by themselves
    assert [event.frame_number for event in tracks[-40:]] == list(range(120, 160))
    assert all(len(event.ids) == 1 for event in tracks[-40:])


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 200), st.booleans()), max_size=80))
def test_deduplicator_drops_a_repeated_frame_and_survives_snapshots(headers):
    deduplicator = FrameDeduplicator()
    restored = FrameDeduplicator()
    previous_header = None
    for stream, number, is_live in headers:
        frame = make_frame(stream, number, live=is_live)
        restored = FrameDeduplicator(*restored.snapshot())
        drop_reason = deduplicator.get_drop_reason(frame, is_fencing=True)
        assert restored.get_drop_reason(frame, is_fencing=True) == drop_reason
        if drop_reason is None:
            assert (stream, number) != previous_header
            previous_header = (stream, number)
            deduplicator.record_frame(frame)
            restored.record_frame(frame)
