"""Stored tables, and the library's snapshots."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.trackcore.scenes import copy_through_msgpack, create_running_tracker, make_two_boxes, simulate_frames
from trackcore import REFINERS, TRACKERS, SnapshotError, create_refiner, create_tracker
from trackcore.l2.state import TRACKLET_POINT_DTYPE
from trackcore.snapshots.legacy_v1 import OBSERVATION_V1
from trackcore.snapshots.tables import deserialize_table, serialize_table
from trackcore.tracks import OBSERVATION_DTYPE


def test_observation_wire_layout_equals_version_1():
    assert OBSERVATION_DTYPE == OBSERVATION_V1


def test_table_with_reordered_fields_is_read_by_name():
    stored_dtype = [("box", "f4", 2), ("unused", "u1"), ("clock", [("step", "f8"), ("now", "f8")]), ("id", ">i4")]
    current_dtype = np.dtype([("id", "i8"), ("clock", [("now", "f8"), ("step", "f8")]), ("box", "f8", 2)])
    stored = serialize_table(np.array([((1, 2), 9, (3, 4), 5), ((6, 7), 9, (8, 9), 10)], stored_dtype))
    expected = np.array([(5, (4, 3), (1, 2)), (10, (9, 8), (6, 7))], current_dtype)
    assert deserialize_table(copy_through_msgpack(stored), current_dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [[("other", "i8")], [("id", "i8", 2)], [("id", "f8")], [("id", "S8")]], ids=str)
def test_table_with_missing_or_incompatible_field_is_refused(dtype):
    with pytest.raises(SnapshotError):
        deserialize_table(serialize_table(np.zeros(2, dtype)), [("id", "i8")])


@given(st.sampled_from(TRACKERS), st.integers(0, 1000), st.integers(0, 49))
def test_restored_tracker_continues_bit_for_bit(name, seed, cut_index):
    original = create_tracker(name, 10)
    restored = create_tracker(name, 10)
    for index, (detections, _) in enumerate(simulate_frames(f"sim://{seed}/0?seconds=5&fps=10&pixels=0")):
        vectors = np.random.default_rng(index).random((len(detections), 8))
        if index == cut_index:
            restored.restore(copy_through_msgpack(original.snapshot()))
        expected = original.update(detections, vectors=vectors)
        if index >= cut_index:
            tracks = restored.update(detections, vectors=vectors)
            assert tracks.table.tobytes() == expected.table.tobytes()
            assert tracks.frame_index == index


def create_running_object(name, frame_count):
    if name in TRACKERS:
        return create_running_tracker(name, frame_count)
    tracker = create_tracker()
    refiner = create_refiner(name)
    for index in range(frame_count):
        refiner.update(tracker.update(make_two_boxes(index)))
    return refiner


def assert_restore_is_refused(name, snapshot, message=None):
    target = create_running_object(name, 4)
    expected = target.snapshot()
    with pytest.raises(SnapshotError, match=message):
        target.restore(snapshot)
    assert target.snapshot() == expected


@pytest.mark.parametrize(
    ("name", "other_name", "message"),
    [
        ("bytetrack", "ocsort", "belongs to tracker 'ocsort'"),
        ("bytetrack", "link", "not a tracker's"),
        ("link", "window", "belongs to refiner 'window'"),
        ("off", "bytetrack", "not a refiner's"),
    ],
)
def test_restore_refuses_another_objects_snapshot(name, other_name, message):
    assert_restore_is_refused(name, create_running_object(other_name, 8).snapshot(), message)


def generate_damaged_snapshots(snapshot):
    """Yield copies of `snapshot` with one key missing or one buffer truncated, at any depth."""
    for key, value in snapshot.items():
        yield {other_key: snapshot[other_key] for other_key in snapshot if other_key != key}
        if isinstance(value, dict):
            yield from (snapshot | {key: variant} for variant in generate_damaged_snapshots(value))
        elif isinstance(value, bytes) and value:
            yield snapshot | {key: value[:-1]}


@pytest.mark.parametrize("name", ["bytetrack", *REFINERS])
def test_restore_refuses_newer_and_malformed_snapshots(name):
    snapshot = create_running_object(name, 8).snapshot()
    assert_restore_is_refused(name, snapshot | {"version": 3}, "version 3")
    for malformed in (None, b"", {}, *generate_damaged_snapshots(snapshot)):
        assert_restore_is_refused(name, malformed)


def test_link_restore_refuses_an_index_outside_its_table():
    snapshot = create_running_object("link", 8).snapshot()
    points = deserialize_table(snapshot["points"], TRACKLET_POINT_DTYPE)
    points["tracklet_index"][0] = 99
    assert_restore_is_refused("link", snapshot | {"points": serialize_table(points)}, "points.tracklet_index")
