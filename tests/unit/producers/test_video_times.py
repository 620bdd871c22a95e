"""Times and damage reports of real files, however they were written, cut or joined."""

import subprocess

import pytest

from tests.conftest import find_program
from tests.support.recordings import FPS, get_indices, read_camera, write_clip
from tests.support.video_packets import run_ffmpeg

ALL_INDICES = range(48)
FORMATS = [
    ("a.h264", "libx264"),
    ("a.hevc", "libx265"),
    ("a.avi", "libx264"),
    ("a.asf", "libx264"),
    ("a.mp4", "libx265"),
    ("a.ts", "libx264"),
    ("a.m2v", "mpeg2video"),
    ("a.flv", "libx264"),
]


def assert_true_times(frames, indices):
    assert get_indices(frames) == list(indices)
    assert [frame.time for frame in frames] == pytest.approx([(index - indices[0]) / FPS for index in indices])
    assert {frame.fps for frame in frames} == {FPS}


def count_frames_with_ffprobe(path):
    arguments = ["-v", "quiet", "-count_frames", "-show_entries", "stream=nb_read_frames", "-of", "csv=p=0", path]
    return int(subprocess.check_output([find_program("ffprobe"), *arguments]).split()[0].strip(b","))


@pytest.fixture(autouse=True)
def forbid_warnings(caplog, request):
    yield
    if "warn" not in request.node.name:
        assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname != "INFO"]


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_video_in_any_container_has_its_true_times(tmp_path, name, codec):
    assert_true_times(read_camera(write_clip(tmp_path / name, ALL_INDICES, codec)), ALL_INDICES)


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_time_range_gives_the_same_frames_as_the_whole_video(tmp_path, name, codec):
    frames = read_camera(write_clip(tmp_path / name, ALL_INDICES, codec), since="2.7", until="0:04")
    assert get_indices(frames) == list(range(27, 40))
    assert [(frame.frame_number, frame.time) for frame in frames] == [(i + 1, i / FPS) for i in range(27, 40)]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx265"), ("a.avi", "mjpeg")])
def test_video_with_a_pause_keeps_it(tmp_path, name, codec):
    indices = [*range(24), *range(45, 63)]
    assert_true_times(read_camera(write_clip(tmp_path / name, indices, codec)), indices)


@pytest.mark.parametrize(
    ("suffix", "offset_seconds"), [("ts", "0"), ("ts", "1000"), ("ts", "95441"), ("mkv", "0"), ("h264", "0")]
)
def test_concatenated_files_continue_in_time(tmp_path, suffix, offset_seconds):
    first = write_clip(tmp_path / f"1.{suffix}", range(24))
    second = write_clip(tmp_path / f"2.{suffix}", range(24, 60), output_ts_offset=offset_seconds)
    (path := tmp_path / f"joined.{suffix}").write_bytes(first.read_bytes() + second.read_bytes())
    assert_true_times(read_camera(path), range(60))


def test_transport_stream_whose_clock_wraps_around_continues_in_time(tmp_path):
    assert_true_times(read_camera(write_clip(tmp_path / "a.ts", ALL_INDICES, output_ts_offset="95441")), ALL_INDICES)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
@pytest.mark.parametrize("stray_index", [13, 16, 24, 47])
def test_video_with_a_stray_timestamp_has_its_true_times(tmp_path, codec, stray_index):
    def shift_timestamp(packet):
        packet.pts += 36_000 if packet.pts == stray_index else 0

    assert_true_times(
        read_camera(write_clip(tmp_path / "a.mkv", ALL_INDICES, codec, None, shift_timestamp)), ALL_INDICES
    )


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("-ss 1.5 -i {} -c copy", "edit-list.mp4"),
        ("-i {} -ss 0.5 -c copy -copyinkf", "no-first-keyframe.mkv"),
        ("-i {} -ss 0.5 -c copy -copyinkf", "no-first-keyframe.ts"),
    ],
)
def test_cut_video_has_the_frames_that_ffprobe_counts(tmp_path, arguments, name):
    path = run_ffmpeg(arguments.format(write_clip(tmp_path / "whole.mp4", ALL_INDICES)), tmp_path / name)
    assert_true_times(read_camera(path), ALL_INDICES[-count_frames_with_ffprobe(path) :])


def test_edit_list_that_hides_the_end_is_no_damage(tmp_path):
    path = write_clip(tmp_path / "a.mp4", ALL_INDICES)
    content = bytearray(path.read_bytes())
    for box, offset in ((b"mvhd", 20), (b"tkhd", 24), (b"elst", 12)):  # of a duration, in the movie's time scale
        start = content.index(box) + offset
        content[start : start + 4] = (int.from_bytes(content[start : start + 4]) // 4).to_bytes(4)
    path.write_bytes(content)
    assert_true_times(read_camera(path), range(12))


def test_transport_stream_that_lost_data_warns(tmp_path, caplog):
    path = run_ffmpeg("-f lavfi -i testsrc2=s=320x240:r=10:d=3 -c:v libx264 -preset ultrafast", tmp_path / "a.ts")
    content = path.read_bytes()
    middle = len(content) // 188 // 2 * 188
    path.write_bytes(content[:middle] + content[middle + 5 * 188 :])
    assert len(read_camera(path)) >= 29 and "is damaged" in caplog.text


def test_raw_stream_without_a_rate_warns_unless_fps_is_set(tmp_path, caplog):
    path = write_clip(tmp_path / "a.mjpeg", ALL_INDICES, "mjpeg")
    assert_true_times(read_camera(path, fps=FPS), ALL_INDICES)
    assert not caplog.text
    assert read_camera(path)[0].fps == 25 and "set --fps" in caplog.text
