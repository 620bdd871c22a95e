"""Small recordings whose frames show their own index, and reading them as both runners do."""

from fractions import Fraction

import av
import numpy as np

from producers.config import CameraConfig
from producers.multiplexer import SourceConfig, SourceMultiplexer
from tests.support.scenes import read_frames
from tests.support.video_packets import decode_records, encode_records, read_packet_frames, select_frames

FPS = 10
_LEVELS_PER_INDEX = 4
_CODEC_OPTIONS = {
    "mpeg4": {"qmin": "1", "qmax": "1", "g": "1"},
    "libx264": {"x264-params": "b-adapt=0:bframes=3:scenecut=0:keyint=12", "crf": "10"},
    "libx265": {"x265-params": "log-level=none:b-adapt=0:scenecut=0:keyint=12", "crf": "10"},
}


def write_clip(path, indices, codec="libx264", metadata=None, edit_packet=lambda packet: None, **muxer_options):
    """Frame `index`, up to 63, has that grey level times 4. It is stamped relative to the first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer_options) as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream(codec, FPS, _CODEC_OPTIONS.get(codec, {}), width=64, height=48)
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        packets = []
        for index in indices:
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), _LEVELS_PER_INDEX * index, np.uint8))
            frame.pts = index - indices[0]
            frame.time_base = Fraction(1, FPS)
            packets += stream.encode(frame)
        for packet in [*packets, *stream.encode()]:
            edit_packet(packet)
            container.mux(packet)
    return path


def get_indices(frames):
    """The index that each frame of `write_clip` shows."""
    return [round((np.asarray(frame.image).mean() + 0.5) / _LEVELS_PER_INDEX) for frame in frames]


def read_camera(source, **keys):
    """The frames that `run` tracks. It asserts that a Kafka worker gets the same, but for JPEG compression."""
    cameras = {"a": CameraConfig(source=str(source), **keys)}
    frames = select_frames(read_frames(cameras, recorded=False))
    sent_frames = decode_records(encode_records(read_packet_frames(cameras)))
    for frame, sent in zip(frames, sent_frames, strict=True):
        for name in ("stream", "frame_number", "time", "width", "height", "fps"):
            assert getattr(sent, name) == getattr(frame, name)
        error = np.abs(np.asarray(sent.image).astype(int) - np.asarray(frame.image)).mean()
        assert error <= (0 if sent.video and not keys.get("privacy") else 10)
    return frames


def open_cameras(**cameras):
    return SourceMultiplexer(cameras, SourceConfig())
