"""The largest frames that the limits allow, with every box on top of the others."""

import time

import numpy as np
import pytest

from schemas.events import MAX_BOX_COUNT, DeadLetter, EndOfStream
from tests.support.scenes import create_stages, make_detections_event, read_frames, run_stages, select_tracks

MAX_CPU_SECONDS = 20  # about ten times the need; without work budgets it takes minutes


@pytest.mark.parametrize("jitter_pixels", [0, 5])
def test_pile_of_boxes_is_tracked_without_a_hang(jitter_pixels):
    run_stages(read_frames({"warm-up": "sim://1/0?seconds=2&pixels=0"}), *create_stages("detect", "l1", "l2"))
    rng = np.random.default_rng(0)
    events = []
    for number in (1, 2, 3):
        boxes = np.add([100, 100, 200, 400, 0.9], rng.normal(0, jitter_pixels, (MAX_BOX_COUNT, 5)) * [1, 1, 1, 1, 0])
        events.append(make_detections_event(number, boxes))
    events.append(EndOfStream(camera="a", stream=1, frame_number=3))
    for stage in create_stages("l1", "l2", identity=False):
        start_seconds = time.thread_time()
        events = stage.process(events)
        assert time.thread_time() - start_seconds < MAX_CPU_SECONDS
        assert not any(isinstance(event, DeadLetter) for event in events)
        tracks = select_tracks(events)
        assert len(tracks) == 3 and len(set(tracks[-1].ids)) == len(tracks[-1].ids) > MAX_BOX_COUNT / 2
