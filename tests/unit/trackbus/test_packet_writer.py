"""Packets on their way through topics: dropped frames, record limits, retention and bad input."""

import contextlib
import random

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from schemas import packet_image
from schemas.codec import decode, encode
from schemas.events import VideoPackets
from schemas.image import FrameImage, ImageError
from schemas.packet_assembly import lacks_keyframe
from schemas.packet_image import PacketImage
from tests.support.scenes import create_stages, read_frames, write_sequence
from tests.support.video_packets import (
    X264,
    X265,
    assert_same_frames,
    decode_records,
    encode_records,
    encode_video,
    read_packet_frames,
    select_frames,
)
from trackbus.kafka.packet_writer import PacketWriter


@pytest.fixture(scope="module", params=[X264, X265], ids=["h264", "hevc-open-gop"])
def video_path(request, tmp_path_factory):
    return encode_video(tmp_path_factory.mktemp("video") / "a.mp4", request.param)


@pytest.fixture(scope="module")
def frames(video_path):
    return select_frames(read_packet_frames({"a": video_path}))


@pytest.fixture(scope="module")
def expected_frames(video_path):
    return select_frames(read_frames({"a": video_path}, recorded=False))


@pytest.fixture
def decoded_packets(monkeypatch):
    packets = []
    decode_packet = packet_image._Decoder.decode_packet

    def record_packet(decoder, data):
        packets.extend(filter(None, [data]))
        decode_packet(decoder, data)

    monkeypatch.setattr(packet_image._Decoder, "decode_packet", record_packet)
    return packets


@given(dropped=st.lists(st.sets(st.integers(1, 40)), min_size=2, max_size=2), random_source=st.randoms())
def test_frames_survive_drops_at_two_topics_and_any_order_of_use(frames, expected_frames, dropped, random_source):
    for numbers in dropped:
        frames = decode_records(encode_records(frame for frame in frames if frame.frame_number not in numbers))
    random_source.shuffle(frames)
    assert_same_frames(frames, [expected_frames[frame.frame_number - 1] for frame in frames])


def test_images_used_nearly_in_order_decode_each_packet_once(frames, decoded_packets):
    received = decode_records(encode_records(frames))
    for start in range(0, 40, 8):
        for frame in reversed(received[start : start + 8]):
            np.asarray(frame.image)
    assert len(decoded_packets) == sum(len(frame.video.packets) for frame in received)


def test_image_after_dropped_frames_is_decoded_from_the_last_keyframe(frames, decoded_packets):
    np.asarray(decode_records(encode_records(frames))[-1].image)
    assert len(decoded_packets) < 12


def test_image_with_understated_reorder_depth_is_still_decoded(frames, expected_frames):
    received = decode_records(encode_records(frames))
    group = received[0].image.group
    assert np.array_equal(PacketImage(group, 0, 1, is_complete=False), expected_frames[0].image)
    assert_same_frames(received, expected_frames)


def test_packet_image_overrides_every_way_to_read_pixels():
    assert {name for name in vars(FrameImage) if not name.startswith("_")} - vars(PacketImage).keys() == {"jpeg"}


def test_reader_that_starts_between_keyframes_waits_for_the_next(frames, expected_frames):
    received = decode_records(encode_records(frames)[5:])
    assert [frame.frame_number for frame in received if lacks_keyframe(frame)] == list(range(6, 13))
    with pytest.raises(ImageError, match="keyframe"):
        np.asarray(received[0].image)
    assert_same_frames(received[7:], expected_frames[12:])


def test_writer_repeats_a_keyframe_that_may_expire(frames, expected_frames):
    values = encode_records(frames, writer=PacketWriter(retention_seconds=0))
    assert_same_frames(decode_records(values[7:8]), expected_frames[7:8])


def test_writer_repeats_the_keyframe_for_a_rewound_stream(frames, expected_frames):
    values = encode_records([*frames[:9], *frames[4:]])
    assert_same_frames(decode_records(values[9:]), expected_frames[4:])


def test_writer_splits_packets_that_exceed_the_record_size(frames, expected_frames):
    group = frames[11].image.group
    max_bytes = 2100 + len(group.format.extradata) + max(map(len, group.packets))
    frame = msgspec.structs.replace(frames[11], recorded=bytes(max_bytes - 1000))
    values = encode_records([frame], max_bytes)
    assert max(map(len, values)) <= max_bytes
    assert [type(decode(value)) for value in values[:2]] == 2 * [VideoPackets]
    assert_same_frames(decode_records(values), expected_frames[11:12])


def test_writer_sends_a_jpeg_if_one_packet_exceeds_the_record_size(frames, expected_frames):
    (received,) = decode_records(encode_records(frames[3:4], max_bytes=3000))
    assert received.video is None
    assert_same_frames([received], expected_frames[3:4], max_mean_error=15)


def test_assembler_keeps_two_producers_of_one_camera_apart(frames, expected_frames):
    values = encode_records(frames)
    other_values = encode_records(msgspec.structs.replace(frame, stream=7) for frame in [*frames[20:], *frames[:20]])
    received = decode_records(value for pair in zip(values, other_values, strict=True) for value in pair)
    assert_same_frames(received[::2], expected_frames)
    assert_same_frames(received[1::2], [*expected_frames[20:], *expected_frames[:20]])


@pytest.mark.parametrize("seed", range(10))
def test_damaged_packets_cost_only_their_group(frames, expected_frames, decoded_packets, seed):
    random_source = random.Random(seed)
    events = [decode(value) for value in encode_records(frames)]
    for event in random_source.sample(events[:8], 2):
        packet = event.video.packets[0]
        kept_size = random_source.choice([0, 5, len(packet) // 2])
        event.video.packets[0] = packet[:kept_size] + random_source.randbytes(len(packet) - kept_size)
    received = decode_records(map(encode, events))
    for frame in received[:12]:
        with contextlib.suppress(ImageError):
            np.asarray(frame.image)
    assert len(decoded_packets) <= 3 * 16
    assert_same_frames(received[12:], expected_frames[12:])


@given(data=st.data())
def test_chunk_with_arbitrary_fields_gives_an_image_or_an_image_error(frames, data):
    event = decode(encode_records(frames[:1])[0])
    chunk = event.video
    chunk.index = data.draw(st.sampled_from([0, 0, 1, 2**62]))
    chunk.max_side = data.draw(st.sampled_from([1, 8192]))
    chunk.packets += data.draw(st.lists(st.binary(max_size=20), max_size=2))
    chunk.format.extradata = data.draw(st.sampled_from([chunk.format.extradata] * 4 + [b"", b"\x01\xff"]))
    chunk.format.colorspace = data.draw(st.integers(0, 20) | st.just(255))
    chunk.format.color_range = data.draw(st.integers(0, 2))
    chunk.format.rotation = data.draw(st.integers(-360, 360))
    chunk.format.reorder_depth = data.draw(st.integers(0, 16))
    (received,) = decode_records([encode(event)])
    with contextlib.suppress(ImageError):
        assert np.asarray(received.image).shape == received.image.shape
        assert received.image.resize_to_grey((8, 4)).shape == (4, 8)


def test_l1_keeps_only_the_pixels_of_the_last_frame_in_a_batch(tmp_path):
    sequence = write_sequence(tmp_path / "a", "sim://3/0?fps=10&seconds=2&width=320", video=True)
    detect, l1 = create_stages("detect", "l1")
    frames = decode_records(encode_records(read_packet_frames({"a": sequence}, recorded=True)))
    detections = decode_records(encode_records(detect.process(frames)))
    for event in detections:
        event.image.decode()
    l1.process(detections)
    assert [event.image.is_decoded for event in detections] == [False] * 19 + [True]
    assert_same_frames(detections, frames)
