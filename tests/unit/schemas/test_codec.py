"""The codecs: any bytes decode to a value, or raise InvalidEventError."""

import contextlib
import io
import struct

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from schemas.codec import InvalidEventError, NewerVersionError, build_json_schema, decode, encode
from schemas.events import Frame, Rle
from schemas.image import FrameImage
from schemas.snapshots import SNAPSHOT_VERSION, Snapshot, decode_snapshot
from tests.compatibility.fixtures import SAMPLES
from tests.support.scenes import create_stages, make_detections_event, make_moving_box

ARBITRARY_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.sampled_from([-1, 0, 1, 2, 10_001, 2**31, 2**62, 2**64 - 1]),
    st.floats(),
    st.text(max_size=3),
    st.binary(max_size=80),
    st.lists(st.floats() | st.integers(-9, 9), max_size=9),
    st.just({}),
)


def corrupt_bytes(data, draw):
    corrupted = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        corrupted[draw(st.integers(0, len(data) - 1))] = draw(st.sampled_from([0, 1, 3, 64, 127, 128, 193, 221, 255]))
    return bytes(corrupted)


def replace_nested_value(value, draw):
    """`value` with one part, at any depth, replaced by a value of any type."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        value[key] = replace_nested_value(value[key], draw)
        return value
    return draw(ARBITRARY_VALUES)


def test_schema_names_every_event_type():
    released_types = {msgpack.unpackb(data)["type"] for data in SAMPLES["events"]}
    new_types = {"camera_status", "packets", "global_tracks", "site_step", "crossing", "visit", "occupancy"}
    assert build_json_schema()["discriminator"]["mapping"].keys() == released_types | new_types


@settings(max_examples=1500)
@given(st.sampled_from(SAMPLES["events"]), st.data())
def test_damaged_event_is_refused_or_round_trips(original, data):
    if data.draw(st.booleans()):
        damaged = msgpack.packb(replace_nested_value(msgpack.unpackb(original), data.draw))
    else:
        damaged = corrupt_bytes(original, data.draw)
    try:
        event = decode(damaged)
    except InvalidEventError:
        return
    assert encode(decode(encode(event))) == encode(event)


@settings(max_examples=500)
@given(st.sampled_from([case["snapshot"] for case in SAMPLES["snapshots"]]), st.data())
def test_damaged_snapshot_is_refused_or_unchanged(original, data):
    expected = decode_snapshot(original, Snapshot)
    with contextlib.suppress(InvalidEventError):
        assert decode_snapshot(corrupt_bytes(original, data.draw), Snapshot) == expected


def test_snapshot_of_a_newer_version_is_refused_as_such():
    with pytest.raises(NewerVersionError, match=f"version {SNAPSHOT_VERSION + 1}"):
        decode_snapshot(msgpack.packb({"version": SNAPSHOT_VERSION + 1}), Snapshot)


@pytest.mark.parametrize(
    ("data", "error_type", "expected_message"),
    [
        (msgpack.packb({"type": "novel", "version": 2}), NewerVersionError, "version 2"),
        (bytes(17 << 20), InvalidEventError, "the limit is"),
        (b"\x81\xa1x" + b"\x91" * 100_000, InvalidEventError, "malformed"),
        (b"\x82\xa4type\xa6tracks\xa3ids\xdd\xff\xff\xff\xff", InvalidEventError, "malformed"),
        (encode(make_detections_event(1, [], masks=[Rle((10**6, 10**6), "0")])), InvalidEventError, "<= 8192"),
        (encode(make_detections_event(1, [make_moving_box(0)], width=10**6)), InvalidEventError, "<= 8192"),
    ],
    ids=["version", "size", "nesting", "length", "mask side", "frame side"],
)
def test_event_past_a_limit_is_refused(data, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        decode(data)


def test_image_that_declares_a_huge_size_is_refused_by_its_header():
    file = io.BytesIO()
    Image.new("RGB", (17, 19)).save(file, "JPEG")
    image = FrameImage(jpeg=file.getvalue().replace(struct.pack(">HH", 19, 17), struct.pack(">HH", 60_000, 60_000)))
    frame = Frame(camera="a", stream=1, frame_number=1, time=0, width=9, height=9, image=image, recorded=b"")
    assert "limit of 8192" in create_stages("detect")[0].process([frame])[0].reason
