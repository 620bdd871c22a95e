"""Version 1 events and snapshots open whole, and a restored stage continues as the release did."""

import math
from collections import Counter

import msgpack
import msgspec
import numpy as np
import pytest

import trackcore
from schemas.codec import decode, encode
from schemas.snapshots import Checkpoint, Snapshot, decode_snapshot, encode_snapshot
from tests.compatibility.fixtures import RESTORES, SAMPLES
from tests.support.reports import Visit, create_reports, get_final_ids
from tests.support.scenes import create_stages
from trackcore.snapshots import legacy_v1
from trackcore.snapshots.tables import deserialize_table
from trackcore.vision.embeddings import EMBEDDING_NORM

BOX_TOLERANCE_PIXELS = 0.05  # optical flow and SIMD sums differ slightly between processors
# The default tracker and the `link` refiner filter boxes with other parameters than the release did.
RETUNED_CASES = {"bytetrackmask", "l1-bytetrackmask", "l2-link", "images-l1-default", "images-l2-default"}
RETUNED_BOX_TOLERANCE_PIXELS = 2.0
STAGE_CASES = {case["name"]: case for case in RESTORES["stages"]}
IDENTITY_CASES = {name: case for name, case in STAGE_CASES.items() if case["role"] == "identity"}


def restore_stage(case, snapshot_data):
    (stage,) = create_stages(case["role"], **case["settings"])
    stage.store.restore(case["key"], decode_snapshot(snapshot_data, Snapshot))
    assert stage.reset_if_invalid(case["key"]) == []
    return stage


def assert_contains(actual, expected):
    """Equal, except that maps at any depth may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def get_box_tolerance(case_name):
    return RETUNED_BOX_TOLERANCE_PIXELS if case_name in RETUNED_CASES else BOX_TOLERANCE_PIXELS


def find_released_rows(keys, released_keys, case_name):
    """Return the rows of `keys`, IDs or times, that the release output too. A retuned case may have one more row."""
    rows = [row for row, key in enumerate(keys) if key in released_keys]
    assert [keys[row] for row in rows] == released_keys
    assert len(keys) - len(rows) <= (1 if case_name in RETUNED_CASES else 0)
    return rows


def assert_same_event(actual, expected, case_name):
    box_tolerance = get_box_tolerance(case_name)
    assert actual["type"] == expected["type"]
    if expected["type"] == "tracks":
        assert (actual["number"], actual["time"]) == (expected["number"], expected["time"])
        rows = find_released_rows(actual["ids"], expected["ids"], case_name)
        for name in ("l1_ids", "origins", "classes", "scores"):
            assert (actual[name] and [actual[name][row] for row in rows]) == expected[name]
        np.testing.assert_allclose([actual["boxes"][row] for row in rows], expected["boxes"], atol=box_tolerance)
    elif expected["type"] == "tracklets":
        assert len(actual["tracklets"]) == len(expected["tracklets"])
        for tracklet, expected_tracklet in zip(actual["tracklets"], expected["tracklets"], strict=True):
            for name in ("id", "state", "label", "look"):
                assert tracklet[name] == expected_tracklet[name]
            points = tracklet["points"]
            expected_points = expected_tracklet["points"]
            rows = find_released_rows(
                [point[0] for point in points], [point[0] for point in expected_points], case_name
            )
            np.testing.assert_allclose([points[row] for row in rows], expected_points, atol=box_tolerance)
    elif expected["type"] == "detections":
        assert (actual["number"], actual["boxes"]) == (expected["number"], expected["boxes"])
    else:
        assert_contains(actual, expected)


@pytest.mark.parametrize("data", SAMPLES["events"], ids=lambda data: msgpack.unpackb(data)["type"])
def test_event_keeps_every_field(data):
    assert_contains(msgpack.unpackb(encode(decode(data))), msgpack.unpackb(data))


def test_checkpoint_keeps_every_field():
    checkpoint = decode_snapshot(SAMPLES["checkpoint"], Checkpoint)
    assert (checkpoint.offset, checkpoint.first_id, checkpoint.image_offsets) == (42, 1, {"a": 41})


@pytest.mark.parametrize("is_stored_again", [False, True])
@pytest.mark.parametrize("name", [name for name in STAGE_CASES if name not in IDENTITY_CASES])
def test_restored_stage_gives_the_released_output(name, is_stored_again):
    case = STAGE_CASES[name]
    stage = restore_stage(case, case["snapshot"])
    if is_stored_again:
        stage = restore_stage(case, encode_snapshot(stage.store.snapshot(case["key"])))
    outputs = stage.process([decode(data) for data in case["inputs"]])
    assert len(outputs) == len(case["outputs"]) > 0
    for output, expected in zip(outputs, case["outputs"], strict=True):
        assert_same_event(msgpack.unpackb(encode(output)), msgpack.unpackb(expected), name)


def assert_table_keeps_every_field(table, released_bytes, released_dtype):
    restored = deserialize_table(table, released_dtype)
    assert len(restored) > 0
    assert restored.tobytes() == released_bytes


@pytest.mark.parametrize("name", ["images-l1-default", "l1-bytetrackmask"])
def test_restored_l1_stage_keeps_every_stored_field(name):
    case = STAGE_CASES[name]
    released = decode_snapshot(case["snapshot"], Snapshot).state["boxes"]
    restored = restore_stage(case, case["snapshot"]).store.snapshot(case["key"]).state["boxes"]
    assert_table_keeps_every_field(restored["state"], released["state"], legacy_v1.TRACKER_STATE_V1)
    assert_table_keeps_every_field(restored["tracks"], released["tracks"], legacy_v1.TRACK_V1)
    assert restored["embeddings"]["data"] == released["looks"]


@pytest.mark.parametrize("name", ["images-l2-default", "l2-link"])
def test_restored_l2_stage_keeps_every_stored_field(name):
    case = STAGE_CASES[name]
    released = decode_snapshot(case["snapshot"], Snapshot).state["corrector"]
    restored = restore_stage(case, case["snapshot"]).store.snapshot(case["key"]).state["refiner"]
    assert_table_keeps_every_field(restored["state"], released["state"], legacy_v1.LINKER_STATE_V1)
    assert_table_keeps_every_field(restored["frames"], released["frames"], legacy_v1.FRAME_V1)
    assert_table_keeps_every_field(restored["points"], released["sightings"], legacy_v1.TRACKLET_POINT_V1)
    assert_table_keeps_every_field(restored["tracklets"], released["tracklets"], legacy_v1.TRACKLET_V1)
    assert restored["embeddings"]["data"] == released["looks"]


def read_version_1_site(case):
    return msgspec.msgpack.decode(decode_snapshot(case["snapshot"], Snapshot).state["site"])


@pytest.mark.parametrize("is_stored_again", [False, True])
@pytest.mark.parametrize("name", IDENTITY_CASES)
def test_restored_identity_stage_keeps_global_ids_and_reuses_none(name, is_stored_again):
    case = IDENTITY_CASES[name]
    site = read_version_1_site(case)
    stage = restore_stage(case, case["snapshot"])
    if is_stored_again:
        stage = restore_stage(case, encode_snapshot(stage.store.snapshot(case["key"])))
    outputs = stage.process([decode(data) for data in case["inputs"]])

    stored_ids = {key: member["person"] for key, member in site["members"].items() if member["person"]}
    assignments = [assignment for event in outputs for assignment in event.assignments]
    assert stored_ids and assignments
    assert [assignment for assignment in assignments if (assignment.camera, assignment.track) in stored_ids] == []
    assignment_counts = Counter((assignment.camera, assignment.track) for assignment in assignments)
    assert max(assignment_counts.values()) <= 2  # its first ID, and at most one correction
    new_ids = sorted({assignment.global_id for assignment in assignments} - site["people"].keys())
    assert new_ids == list(range(site["next_id"], stage.store.get_next_id(case["key"])))


def test_restored_identity_stage_recognises_a_person_from_the_stored_gallery():
    case = IDENTITY_CASES["images-identity-default"]
    site = read_version_1_site(case)
    global_id, person = max(site["people"].items(), key=lambda item: np.linalg.norm(read_stored_embedding(item[1])))
    embedding = read_stored_embedding(person)
    embedding = (
        np.rint(embedding / np.linalg.norm(embedding) * EMBEDDING_NORM).clip(-127, 127).astype(np.int8).tobytes()
    )
    start_second = math.ceil(site["clock"]["newest"]) + 1
    visit = Visit(1, start_second + 1, start_second + 6, embedding)
    reports = create_reports("other", [visit], first_second=start_second, last_second=start_second + 15)

    outputs = restore_stage(case, case["snapshot"]).process(reports)
    assert get_final_ids(outputs)["other", 1] == global_id


def read_stored_embedding(person):
    return np.frombuffer(person["look"].data, np.float16).astype(float)


@pytest.mark.parametrize("case", RESTORES["trackers"], ids=lambda case: case["tracker"])
def test_restored_tracker_gives_the_released_output(case):
    tracker = trackcore.create_tracker(case["tracker"], fps=10)
    tracker.restore(case["snapshot"])
    for detections, expected_ids, expected_boxes in zip(case["inputs"], case["ids"], case["boxes"], strict=True):
        tracks = tracker.update(detections)
        rows = find_released_rows(tracks.ids.tolist(), expected_ids, case["tracker"])
        np.testing.assert_allclose(tracks.boxes[rows], expected_boxes, atol=get_box_tolerance(case["tracker"]))
