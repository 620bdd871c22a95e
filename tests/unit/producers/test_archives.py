"""Directories and patterns of clips, start times and time ranges."""

from datetime import datetime
from pathlib import Path

import pytest

from producers.config import CameraConfig
from producers.sources.base import SourceError
from producers.sources.start_times import read_start_time
from schemas.events import EndOfStream
from tests.support.recordings import FPS, get_indices, open_cameras, read_camera, write_clip
from tests.support.scenes import read_frames, write_sequence
from tests.support.video_packets import select_frames
from trackbus.config.loader import ConfigurationError, load_configuration


def parse_utc(text):
    return datetime.fromisoformat(text).timestamp()


START = parse_utc("2026-03-01T14:30:00Z")


def assert_times(frames, indices, start_time=START):
    assert get_indices(frames) == list(indices)
    assert [frame.time - start_time for frame in frames] == pytest.approx([i / FPS for i in indices], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("VID_20260301_143000.mp4", "2026-03-01T14:30:00+01:00"),
        ("ch01_20260701143000_20260701150000.dav", "2026-07-01T14:30:00+02:00"),
        ("2026_0301_143000_001F.MOV", "2026-03-01T14:30:00+01:00"),
        ("PXL_20260301_143000250.mp4", "2026-03-01T14:30:00.25+01:00"),
        ("door 2026-03-01 14-30-00.mkv", "2026-03-01T14:30:00+01:00"),
        ("2026-03-01_14-30.mp4", "2026-03-01T14:30:00+01:00"),
        ("Recording 2026-03-01 at 2.30.00 PM.mov", "2026-03-01T14:30:00+01:00"),
        ("20260301T143000Z.ts", "2026-03-01T14:30:00Z"),
        ("2026-03-01T14:30:00-05:00.mp4", "2026-03-01T14:30:00-05:00"),
        ("20260301-143000-0100.mp4", "2026-03-01T14:30:00+01:00"),
        ("2026-03-01/14.30.00-14.35.00[M].mp4", "2026-03-01T14:30:00+01:00"),
        ("cam2-1772375400.mp4", "2026-03-01T14:30:00Z"),
        ("1772375400500.mp4", "2026-03-01T14:30:00.5Z"),
        ("2026-03-01/0001.mp4", None),
        ("20260301_0001.mp4", None),
        ("20261301_143000.mp4", None),
        ("serial-X1772375400.mp4", None),
        ("MOT17-02-1920x1080.mp4", None),
    ],
)
def test_read_start_time_of_a_name_uses_the_timezone_unless_it_has_an_offset(name, expected):
    start = read_start_time("auto", "Europe/Berlin", Path(name), metadata={})
    assert (start and start.utc) == (expected and parse_utc(expected))


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"creation_time": "2026-03-01T14:30:00.000000Z"}, START),
        ({"creation_time": "2026-03-01T14:30:08Z", "com.android.version": "15"}, START),
        ({"creation_time": "2026-05-05T00:00:00Z", "com.apple.quicktime.creationdate": "2026-03-01T15:30+0100"}, START),
        ({"creation_time": "1970-01-01T00:00:00Z"}, None),
    ],
)
def test_read_start_time_of_metadata_gives_the_first_frames_time(metadata, expected):
    start = read_start_time("auto", "Asia/Tokyo", Path("a.mp4"), metadata, duration_seconds=8)
    assert (start and start.utc) == expected


def test_directory_of_undated_clips_is_one_stream_in_natural_order(tmp_path):
    for name, indices in (("1.mp4", range(15)), ("2.AVI", range(15, 30)), ("10.h264", range(30, 45))):
        write_clip(tmp_path / name, indices)
    for name in ("1.jpg", "notes.txt", "._1.mp4"):
        (tmp_path / name).write_text("no video")
    frames = read_camera(tmp_path)
    assert_times(frames, range(45), start_time=0)
    assert [frame.frame_number for frame in frames] == list(range(1, 46))
    assert sum(isinstance(event, EndOfStream) for event in read_frames({"a": tmp_path}, recorded=False)) == 1
    assert [frame.frame_number for frame in read_camera(tmp_path, since="3.5")] == list(range(36, 46))


@pytest.fixture
def dated_clips(tmp_path):
    """The second starts within a second of its name, the third after a gap, and the fourth repeats 1 s."""
    for name, indices in (("00", range(15)), ("01", range(15, 25)), ("04", range(40, 60)), ("05", range(50, 63))):
        write_clip(tmp_path / "door" / f"20260301_1430{name}.mp4", indices)
    return tmp_path / "door"


def test_dated_clips_keep_their_gaps_and_drop_repeated_frames(dated_clips):
    assert_times(read_camera(dated_clips), [*range(25), *range(40, 63)])


def test_dated_clips_take_a_range_of_dates_in_the_timezone(dated_clips):
    frames = read_camera(
        dated_clips, timezone="Asia/Tokyo", since="2026-03-01 14:30:04.5", until="2026-03-01T05:30:06Z"
    )
    assert_times(frames, range(45, 60), START - 9 * 3600)


def test_given_start_time_shifts_dated_clips(dated_clips):
    assert_times(read_camera(dated_clips, start_time="2026-03-01T14:31Z"), [*range(25), *range(40, 63)], START + 60)


def test_damaged_clip_is_reported_and_leaves_a_gap(dated_clips, caplog):
    (dated_clips / "20260301_143001.mp4").write_bytes(b"")
    assert_times(read_camera(dated_clips), [*range(15), *range(40, 63)])
    assert "skipped a clip" in caplog.text and "143001.mp4" in caplog.text


@pytest.mark.parametrize(("names", "second_start"), [("ba", "02"), ("ab", "00")], ids=["distinct", "copied"])
def test_clips_with_creation_times_are_in_order(tmp_path, names, second_start):
    write_clip(tmp_path / f"{names[0]}.mp4", range(20), metadata={"creation_time": "2026-03-01T14:30:00Z"})
    write_clip(
        tmp_path / f"{names[1]}.mkv", range(20, 40), metadata={"creation_time": f"2026-03-01T14:30:{second_start}Z"}
    )
    assert_times(read_camera(tmp_path), range(40))


def test_directory_with_clips_of_two_cameras_needs_a_pattern_for_each(tmp_path):
    directory = tmp_path / "[1]"
    for camera in ("door", "till"):
        write_clip(directory / f"{camera}_20260301_143000.mp4", range(10))
        write_clip(directory / "later" / f"{camera}_20260301_143001.mp4", range(10, 20))
    with pytest.raises(SourceError, match="cover the same time"):
        read_camera(directory)
    (directory / "site.toml").write_text('[cameras.door]\nsource = "**/door_*.mp4"')
    cameras = load_configuration({}, directory / "site.toml", [f"{tmp_path}/*/till_????????_*"]).cameras
    assert list(cameras) == ["door", "till"]
    assert_times(read_camera(cameras["door"].source), range(20))
    assert_times(read_camera(cameras["till"].source), range(10))


def test_cameras_with_start_times_are_merged_in_time_order(tmp_path):
    sources = {
        "late": write_clip(tmp_path / "a.mp4", range(10), metadata={"creation_time": "2026-03-01T14:31:00Z"}),
        "early": write_clip(tmp_path / "20260301_143000.mp4", range(10)),
    }
    times = [frame.time for frame in select_frames(read_frames(sources, recorded=False))]
    assert times == sorted(times) and (times[0], times[10]) == (START, START + 60)


def test_site_with_an_undated_camera_starts_at_zero(tmp_path, caplog):
    sources = {name: write_clip(tmp_path / f"{name}.mp4", range(3)) for name in ("20260301_143000", "other")}
    assert {frame.time for frame in select_frames(read_frames(sources, recorded=False))} == {0, 0.1, 0.2}
    assert "other has no start time" in caplog.text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"start_time": "name"}, "its name holds no date"),
        ({"since": "2026-03-01T14:30"}, "no start time to compare"),
        ({"since": "1:00", "until": "60"}, "not before until"),
    ],
)
def test_unusable_start_time_or_range_is_refused_with_its_cause(tmp_path, keys, cause):
    with pytest.raises(SourceError, match=cause):
        open_cameras(a=CameraConfig(source=str(write_clip(tmp_path / "a.mp4", range(3))), **keys))


def test_range_beyond_the_recording_is_an_error(tmp_path, caplog):
    assert read_camera(write_clip(tmp_path / "a.mp4", range(3)), since="10") == []
    assert "no frame between since and until" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"), [("timezone", "Mars/Base"), ("since", "noon"), ("start_time", "1.3.2026"), ("rotate", "45")]
)
def test_malformed_setting_is_refused_by_name(key, value):
    with pytest.raises(ConfigurationError, match=f"bad value '{value}' for {key}: it should be"):
        load_configuration({key: value}, None, [])


def test_camera_keys_override_the_settings(tmp_path):
    (tmp_path / "site.toml").write_text('[cameras.a]\nsource = "a.mp4"\nrotate = 0\nsince = 2026-03-01T14:30:00Z')
    cameras = load_configuration({"rotate": "90", "since": "5"}, tmp_path / "site.toml", ["b.mp4"]).cameras
    assert [(camera.rotate, camera.since) for camera in cameras.values()] == [
        (0, "2026-03-01 14:30:00+00:00"),
        (90, "5"),
    ]


def test_suite_gives_a_camera_for_each_sequence(tmp_path):
    sequences = [write_sequence(tmp_path / name, "sim://1/0?seconds=0.1") for name in ("first", "second")]
    cameras = load_configuration({}, None, [str(tmp_path)]).cameras
    assert {name: camera.source for name, camera in cameras.items()} == {path.name: str(path) for path in sequences}
