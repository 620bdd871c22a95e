"""Input events for the Kafka tests, and accessors for their output."""

from tests.support.scenes import make_detections_event, make_moving_box


def make_moving_detections(frame_numbers, lanes=(0,), **fields):
    """Returns one event for each frame, with a moving box in each lane."""
    return [
        make_detections_event(frame_number, [make_moving_box(frame_number, lane) for lane in lanes], **fields)
        for frame_number in frame_numbers
    ]


def get_frame_numbers(wire_events):
    return [event["number"] for event in wire_events]


def get_track_ids(wire_events):
    return {track_id for event in wire_events for track_id in event["ids"]}
