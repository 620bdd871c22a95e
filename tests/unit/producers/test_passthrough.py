"""Packets must give the frames that the local runner decodes. Where they cannot, JPEG frames must."""

import av
import cv2
import numpy as np
import pytest

from producers.config import CameraConfig
from producers.preprocessing import FramePreprocessor
from producers.sources import passthrough
from producers.sources.video_file import VideoFile
from schemas.packet_image import PacketImage
from tests.support.scenes import read_frames, write_sequence
from tests.support.video_packets import (
    X264,
    X265,
    assert_same_frames,
    decode_records,
    encode_records,
    encode_video,
    read_packet_frames,
    run_ffmpeg,
    select_frames,
    set_rotation,
)


def send_and_compare(source, **source_config):
    """Returns a letter for each frame: v if it was sent as video, and j as a JPEG."""
    frames = decode_records(encode_records(read_packet_frames({"a": source}, **source_config)))
    expected_frames = select_frames(read_frames({"a": source}, **{"recorded": False} | source_config))
    assert_same_frames(
        [frame for frame in frames if frame.video], [e for f, e in zip(frames, expected_frames, strict=True) if f.video]
    )
    for frame, expected in zip(frames, expected_frames, strict=True):
        assert (frame.frame_number, frame.motion, frame.recorded) == (
            expected.frame_number,
            expected.motion,
            expected.recorded,
        )
        assert frame.video or (frame.time, frame.image) == (expected.time, expected.image)
    return "".join("v" if frame.video else "j" for frame in frames)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b-frames.mp4", X264),
        ("no-b-frames.mp4", f"{X264} -bf 0"),
        ("b-frames.mkv", X264),
        ("annex-b.ts", X264),
        ("b-frames.flv", X264),
        ("open-gop.mp4", f"{X264}:open-gop=1 -g 10"),
        ("open-gop.ts", f"{X264}:open-gop=1 -g 10"),
        ("intra-refresh.mp4", f"{X264}:intra-refresh=1"),
        ("all-intra.mp4", f"{X264} -g 1"),
        ("slices.mp4", f"{X264}:slices=3"),
        ("bt709-full-range.mp4", f"{X264} -vf setparams=colorspace=bt709:range=pc"),
        ("hevc-open-gop.mp4", X265),
        ("hevc-open-gop.ts", X265),
        ("hevc-closed-gop.mkv", f"{X265}:open-gop=0:radl=2:min-keyint=12"),
        ("hevc-10-bit.mp4", f"{X265} -pix_fmt yuv420p10le"),
    ],
)
def test_passthrough_gives_the_decoded_frames(tmp_path, name, options):
    assert send_and_compare(encode_video(tmp_path / name, options)) == 40 * "v"


@pytest.mark.parametrize(
    ("options", "remux_arguments", "name"),
    [
        (X264, "-ss 0.7 -i {} -c copy", "edit-list.mp4"),
        (X265, "-ss 0.7 -i {} -c copy", "starts-with-cra.mp4"),
        (X265, "-i {} -ss 0.2 -c copy", "starts-with-cra.ts"),
        (f"{X264}:open-gop=1:repeat-headers=1 -g 10", "-i {} -ss 0.2 -c copy", "starts-with-recovery-point.ts"),
        (X264, "-i {} -c copy -colorspace bt709", "container-colours.mkv"),
    ],
)
def test_passthrough_of_remuxed_video_gives_the_decoded_frames(tmp_path, options, remux_arguments, name):
    path = run_ffmpeg(remux_arguments.format(encode_video(tmp_path / "input.mp4", options)), tmp_path / name)
    assert set(send_and_compare(path)) == {"v"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("other-codec.mp4", "-c:v mpeg4"),
        ("no-timestamps.h264", X264),
        ("no-timestamps.avi", X264),
        ("interlaced.mp4", f"{X264}:interlaced=1"),
        ("decoding-order.mp4", f"{X264} -bsf:v setts=pts=DTS"),
        ("hevc-decoding-order.mp4", f"{X265} -bsf:v setts=pts=DTS"),
    ],
)
def test_passthrough_of_unsuitable_video_falls_back_to_jpeg(tmp_path, name, options):
    assert send_and_compare(encode_video(tmp_path / name, options)).endswith(37 * "j")


def test_passthrough_applies_rotation_metadata(tmp_path):
    path = encode_video(tmp_path / "a.mp4")
    path.write_bytes(set_rotation(path.read_bytes(), 90))
    assert send_and_compare(path) == 40 * "v"
    assert read_packet_frames({"a": path})[0].width == 96


def test_passthrough_follows_a_change_of_size_and_a_timestamp_reset(tmp_path):
    parts = [encode_video(tmp_path / f"{size}.ts", pattern=f"testsrc2=s={size}") for size in ("160x96", "96x64")]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    formats = send_and_compare(path)
    assert (len(formats), formats[:24], formats[-24:]) == (80, 24 * "v", 24 * "v")


@pytest.mark.parametrize("options", [X264, X265])
def test_passthrough_of_overlong_group_continues_with_jpeg(tmp_path, monkeypatch, options):
    monkeypatch.setattr(passthrough, "MAX_GROUP_PACKET_COUNT", 20)
    assert send_and_compare(encode_video(tmp_path / "a.mp4", f"{options} -g 100")) == 18 * "v" + 22 * "j"


def test_passthrough_decodes_a_malformed_group_and_resumes_at_the_next_keyframe(tmp_path):
    path = encode_video(tmp_path / "a.mp4")
    with av.open(str(path)) as container:
        position = list(container.demux())[18].pos
    content = bytearray(path.read_bytes())
    content[position : position + 4] = b"\x7f\xff\xff\xff"  # the length of a NAL unit
    path.write_bytes(content)
    assert send_and_compare(path) == 16 * "v" + 7 * "j" + 16 * "v"


def test_passthrough_applies_max_size_and_max_fps(tmp_path):
    camera = CameraConfig(source=str(encode_video(tmp_path / "a.mp4")), max_fps=5)
    assert send_and_compare(camera, max_size=64) == 8 * "v"


def test_passthrough_of_sequence_keeps_detections_and_motion_with_their_frames(tmp_path):
    directory = write_sequence(tmp_path / "sequence", "sim://1/0?seconds=1&width=320", video=True)
    (directory / "gmc.txt").write_text("".join(f"{number},1,0,{number},0,1,0\n" for number in range(1, 26)))
    assert send_and_compare(directory, recorded=True) == 25 * "v"


def test_passthrough_decodes_nothing_and_sends_each_packet_once(tmp_path):
    path = encode_video(tmp_path / "a.mp4")
    events = read_packet_frames({"a": path})
    sent_packets = [packet for frame in decode_records(encode_records(events)) for packet in frame.video.packets]
    with av.open(str(path)) as container:
        assert sent_packets == [bytes(packet) for packet in container.demux() if packet.size]
    assert not any(frame.image.is_decoded for frame in select_frames(events))


@pytest.mark.parametrize("size", ["160x96", "161x97"])
def test_camera_with_privacy_region_sends_only_blanked_packets(tmp_path, size):
    path = encode_video(tmp_path / "a.mp4", f"{X264} -pix_fmt yuv444p", f"testsrc=s={size}:r=5")
    camera = CameraConfig(source=str(path), privacy=[[(0, 0), (0.5, 0), (0.5, 1), (0, 1)]])
    values = encode_records(read_packet_frames({"a": camera}))
    assert values == encode_records(read_packet_frames({"a": camera}))
    frames = decode_records(values)
    assert_same_frames(frames, select_frames(read_frames({"a": camera}, recorded=False)), max_mean_error=4)

    codec = av.CodecContext.create("h264", "r")  # everything on the topic, whether or not a frame shows it
    images = [
        image.to_ndarray(format="rgb24")
        for frame in frames
        for packet in frame.video.packets
        for image in codec.decode(av.Packet(packet))
    ]
    assert len(images) == 40
    assert np.max(images, axis=0)[:, :72].max() < 16
    assert cv2.cvtColor(images[0], cv2.COLOR_RGB2GRAY)[:, 90:].mean() > 50


@pytest.mark.parametrize("options", [X264, X265])
@pytest.mark.parametrize(("pattern", "is_frozen"), [("color", True), ("testsrc2", False)])
def test_preprocessor_tells_frozen_packets_by_their_size(tmp_path, options, pattern, is_frozen):
    path = encode_video(tmp_path / "a.ts", f"{options} -preset ultrafast", f"{pattern}=s=1280x720", frame_count=16)
    source = VideoFile("a", path)
    source.passes_packets = source.live = True
    preprocessor = FramePreprocessor(CameraConfig(source=str(path)), source, 1920, "site", 85)
    states = []
    for frame in source.read_frames():
        preprocessor.preprocess_frame(frame)
        assert isinstance(frame.image, PacketImage)
        states.append(preprocessor.is_frozen)
    assert states[1:] == 15 * [is_frozen]
