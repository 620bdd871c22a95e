"""Inputs that the library's tests share."""

import msgpack
import numpy as np

from producers.simulation.source import Simulator
from tests.support.scenes import make_moving_box
from trackcore import create_tracker


def make_two_boxes(frame_index):
    return [make_moving_box(frame_index), make_moving_box(frame_index, 1)]


def create_running_tracker(name, frame_count=10, **options):
    """Return a tracker that has followed `make_two_boxes` as IDs 1 and 2."""
    tracker = create_tracker(name, **options)
    for frame_index in range(frame_count):
        tracker.update(make_two_boxes(frame_index))
    return tracker


def simulate_frames(url):
    """Yield (detections, image or None)."""
    for frame in Simulator("a", url).read_frames():
        yield np.frombuffer(frame.recorded, "<f4").reshape(-1, 6), frame.image and np.asarray(frame.image)


def copy_through_msgpack(snapshot):
    return msgpack.unpackb(msgpack.packb(snapshot))
