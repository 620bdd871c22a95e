"""What every stage guarantees: it replays exactly, and bad or repeated input corrupts no state."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schemas.codec import decode, encode
from schemas.events import DeadLetter, EndOfStream, get_partition_key
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.scenes import (
    create_stages,
    make_detections_event,
    make_moving_box,
    read_frames,
    read_jpeg_frames,
    run_stages,
    select_tracks,
)
from trackbus.topology import ROLES, STAGES, get_roles_through
from trackcore.errors import ModelError

SETTINGS_VARIANTS = [
    {},
    {"detect_every": "auto"},
    {"tracker": "deepocsort", "l2": "window"},
    {"l2": "off", "masks": "all"},
]


@cache
def record_logs(variant_index):
    """By role, the encoded inputs and outputs of an undisturbed run."""
    events = read_jpeg_frames({str(view): f"sim://3/{view}?seconds=6&fps=10&width=320" for view in range(2)})
    logs = {}
    for stage in create_stages(*ROLES, **SETTINGS_VARIANTS[variant_index]):
        inputs = [encode(event) for event in events if isinstance(event, STAGES[stage.name].input_types)]
        events = stage.process([decode(data) for data in inputs])
        logs[stage.name] = (inputs, [encode(event) for event in events])
    return logs


def make_walk(frame_numbers, **fields):
    return [make_detections_event(number, [make_moving_box(number)], **fields) for number in frame_numbers]


@settings(max_examples=40)
@given(st.integers(0, len(SETTINGS_VARIANTS) - 1), st.sampled_from(ROLES), st.floats(0, 1))
def test_stage_restored_at_any_event_repeats_bit_for_bit(variant_index, role, restore_ratio):
    inputs, expected = record_logs(variant_index)[role]
    events = [decode(data) for data in inputs]
    restore_index = int(restore_ratio * len(events))
    original, restored = create_stages(role, role, **SETTINGS_VARIANTS[variant_index])
    outputs = original.process(events[:restore_index])
    for key, last_event in {get_partition_key(event): event for event in events[:restore_index]}.items():
        restored.store.restore(key, decode_snapshot(encode_snapshot(original.store.snapshot(key)), Snapshot))
        restored.restore_previous_frame(last_event)
    outputs += restored.process(events[restore_index:])
    assert [encode(event) for event in outputs] == expected


def test_duplicate_and_late_frames_change_nothing():
    walk = make_walk(range(1, 60))
    disordered = [*walk[:30], walk[29], walk[3], *walk[:40], *walk[40:]]
    assert run_stages(disordered, *create_stages("l1", "l2")) == run_stages(walk, *create_stages("l1", "l2"))


def test_restarted_file_continues_where_it_stopped():
    events = read_frames({"a": "sim://1/0?seconds=3&pixels=0"})
    expected = run_stages(events, *create_stages(*get_roles_through("l2")))
    assert run_stages(events[:40] + events, *create_stages(*get_roles_through("l2"))) == expected


def test_camera_with_invalid_input_stops_no_other():
    valid_events = make_walk(range(1, 20))
    events = []
    for event in valid_events:
        events += [make_detections_event(event.frame_number, [make_moving_box(0, score=55)], camera="b"), event]
    outputs = create_stages("l1")[0].process(events)
    assert select_tracks(outputs) == run_stages(valid_events, *create_stages("l1"))
    reasons = [event.reason for event in outputs if isinstance(event, DeadLetter)]
    assert len(reasons) == 19
    assert all("between 0 and 1" in reason and "internal error" not in reason for reason in reasons)


def fail_on_frame(stage, frame_number, error):
    process_frame = stage.processor.process_frame

    def process_or_fail(state, frame):
        if frame.frame_number == frame_number:
            raise error
        return process_frame(state, frame)

    stage.processor.process_frame = process_or_fail


@pytest.mark.parametrize("mode", ["link", "window", "off"])
@pytest.mark.parametrize("error", [ValueError("shape mismatch"), IndexError("out of range"), TypeError("not callable")])
def test_bug_is_reported_as_one_and_costs_only_its_frame(mode, error, caplog):
    l1, l2 = create_stages("l1", "l2", l2=mode)
    fail_on_frame(l2, 50, error)
    outputs = run_stages([*make_walk(range(1, 100)), EndOfStream(camera="a", stream=1, frame_number=99)], l1, l2)
    (dead_letter,) = [event for event in outputs if isinstance(event, DeadLetter)]
    assert dead_letter.reason == f"internal error: {type(error).__name__}: {error}"
    assert any(record.exc_info and record.exc_info[1] is error for record in caplog.records)
    tracks = select_tracks(outputs)
    assert [event.frame_number for event in tracks] == [number for number in range(1, 100) if number != 50]
    assert tracks[48].ids == [1] and tracks[-1].ids[0] > 1


def test_model_error_stops_the_stage_instead_of_losing_frames():
    (l1,) = create_stages("l1")
    fail_on_frame(l1, 2, ModelError("the GPU has too little free memory"))
    with pytest.raises(ModelError):
        l1.process(make_walk(range(1, 5)))


@pytest.mark.parametrize("jump", [3600, -3600])
def test_clock_jump_of_an_hour_starts_new_tracks(jump):
    events = [
        make_detections_event(number, [make_moving_box(0)], time=number / 30 + (jump if number > 40 else 0))
        for number in range(1, 81)
    ]
    events.append(EndOfStream(camera="a", stream=1, frame_number=80))
    tracks = select_tracks(run_stages(events, *create_stages("l1", "l2")))
    assert [event.ids for event in tracks] == [[1]] * 40 + [[2]] * 40


def test_no_old_id_returns_after_ten_thousand_empty_frames():
    events = [
        make_detections_event(number, [] if 40 < number <= 10_040 else [make_moving_box(0)])
        for number in range(1, 10_120)
    ]
    tracks = select_tracks(run_stages(events, *create_stages("l1", "l2")))
    assert (tracks[0].ids, tracks[5000].ids, tracks[-1].ids) == ([1], [], [2])
