"""Compressed test videos, and their way through a topic without a broker."""

import math
import struct
import subprocess

import numpy as np

from schemas.codec import MAX_EVENT_BYTES, decode
from schemas.events import Frame
from schemas.packet_assembly import PacketAssembler
from tests.conftest import find_program
from tests.support.scenes import read_frames
from trackbus.kafka.packet_writer import PacketWriter

X264 = "-c:v libx264 -g 12 -x264-params b-adapt=0:scenecut=0"
X265 = "-c:v libx265 -g 12 -x265-params log-level=none:b-adapt=0:scenecut=0"


def run_ffmpeg(arguments, output_path):
    subprocess.run([find_program("ffmpeg"), "-nostdin", "-v", "error", *arguments.split(), output_path], check=True)
    return output_path


def encode_video(path, options=X264, pattern="testsrc2=s=160x96:r=25", frame_count=40):
    return run_ffmpeg(f"-f lavfi -i {pattern} -frames:v {frame_count} -pix_fmt yuv420p {options}", path)


def set_rotation(mp4_content, degrees):
    """Returns the content with another display matrix."""
    cos, sin = (round(65536 * function(np.radians(degrees))) for function in (np.cos, np.sin))
    offset = mp4_content.index(b"tkhd") + 44
    return mp4_content[:offset] + struct.pack(">5i", cos, sin, 0, -sin, cos) + mp4_content[offset + 20 :]


def read_packet_frames(sources, **source_config):
    """The events that a producer has before it encodes them."""
    return read_frames(sources, **{"recorded": False, "quality": 85, "sends_video": True} | source_config)


def encode_records(events, max_bytes=MAX_EVENT_BYTES, writer=None):
    """Returns the record values that a producer or worker would write."""
    writer = writer or PacketWriter(retention_seconds=math.inf)
    values = []
    for event in events:
        packet_records, value = writer.encode_event(event, max_bytes)
        values += [*(packets_value for _, packets_value in packet_records), value]
    return values


def decode_records(values):
    """Returns the events as a worker has them, without the `packets` events."""
    assembler = PacketAssembler()
    events = [decode(value) for value in values]
    for offset, event in enumerate(events):
        assembler.add_event(event, offset)
    return [event for event in events if hasattr(event, "image")]


def select_frames(events):
    return [event for event in events if isinstance(event, Frame)]


def assert_same_frames(frames, expected_frames, max_mean_error=0):
    def get_headers(events):
        return [(frame.frame_number, frame.time, frame.width, frame.height) for frame in events]

    assert get_headers(frames) == get_headers(expected_frames)
    for frame, expected in zip(frames, expected_frames, strict=True):
        error = np.abs(np.asarray(frame.image).astype(int) - np.asarray(expected.image)).mean()
        assert error <= (0 if frame.video and not max_mean_error else max_mean_error), frame.frame_number
