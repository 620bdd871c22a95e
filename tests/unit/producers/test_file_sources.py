"""File sources, in the forms that real devices and programs write."""

import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image

from producers.sources.base import SourceError
from producers.sources.factory import open_source
from tests.conftest import find_program
from tests.support.scenes import write_sequence, write_video
from tests.support.video_packets import set_rotation


def read_source(path, *, recorded=False):
    source = open_source("a", str(path), recorded, 30)
    return source, list(source.read_frames())


def make_marked_image(level=0):
    """A 64 x 48 image of one grey level, with a white top left corner."""
    image = np.full((48, 64, 3), level, np.uint8)
    image[:16, :16] = 255
    return image


def run_ffmpeg(*arguments):
    subprocess.run([find_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_video_with_rotation_metadata_matches_ffmpeg(tmp_path, degrees):
    data = write_video(tmp_path / "plain.mp4", [make_marked_image()] * 3).read_bytes()
    rotated_path = tmp_path / "rotated.mp4"
    rotated_path.write_bytes(set_rotation(data, degrees))
    run_ffmpeg("-i", rotated_path, "-frames:v", 1, tmp_path / "expected_image.png")
    frame = read_source(rotated_path)[1][0]
    expected_image = np.asarray(Image.open(tmp_path / "expected_image.png"))
    assert (frame.height, frame.width) == expected_image.shape[:2] and expected_image[0, 0, 0] < 50
    assert np.abs(np.asarray(frame.image) - expected_image.astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("odd.mkv", "-vf scale=161:97 -pix_fmt yuv444p"),
        ("grey.mkv", "-pix_fmt gray -c:v ffv1"),
        ("deep.mp4", "-pix_fmt yuv420p10le"),
        ("interlaced.ts", "-flags +ildct+ilme -c:v mpeg2video"),
        ("hevc.MOV", "-c:v libx265 -x265-params log-level=0 -pix_fmt yuv420p"),
        ("mjpeg.avi", "-c:v mjpeg"),
        ("audio first.mp4", "-f lavfi -i sine=d=1 -map 1:a -map 0:v"),
        ("variable.mkv", "-vf setpts=PTS*(1+N/12) -fps_mode vfr"),
    ],
)
def test_video_formats_decode_to_rgb_with_their_timestamps(tmp_path, name, options):
    run_ffmpeg("-f", "lavfi", "-i", "testsrc=s=160x96:r=25:d=1", *options.split(), tmp_path / name)
    source, frames = read_source(tmp_path / name)
    image = np.asarray(frames[-1].image)
    time_steps = np.diff([frame.time for frame in frames])
    assert len(frames) == 25 and source.damaged_frame_count == 0 and frames[0].time == 0
    assert image.dtype == np.uint8 and image.shape == (frames[0].height, frames[0].width, 3) and image.std() > 30
    assert time_steps[-1] > 3 * time_steps[0] if name == "variable.mkv" else time_steps == pytest.approx(0.04)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_truncated_video_gives_its_readable_frames_and_a_warning(tmp_path, name, caplog):
    path = tmp_path / name
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=320x240:r=25:d=4", "-movflags", "faststart", path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    source, frames = read_source(path)
    assert 40 < len(frames) < 80 and source.damaged_frame_count and name in caplog.text


@pytest.mark.parametrize(("part_count", "has_warning"), [(1, False), (2, True)])
def test_joined_flv_files_warn_about_the_unread_part(tmp_path, part_count, has_warning, caplog):
    path = tmp_path / "joined.flv"
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=160x120:r=10:d=1", "-c:v", "libx264", path)
    path.write_bytes(path.read_bytes() * part_count)
    _, frames = read_source(path)
    assert len(frames) == 10
    assert ("unreadable bytes after frame 10" in caplog.text) == has_warning


def test_image_directory_is_in_natural_order_without_damaged_files(tmp_path, caplog):
    directory = tmp_path / "caméra 1"
    directory.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(1, 12):
        Image.fromarray(make_marked_image(20 * number)).save(directory / f"{number}.{'JPG' if number % 2 else 'png'}")
    Image.fromarray(np.rot90(make_marked_image(60))).save(directory / "3.JPG", exif=exif)
    for stray_name in ("5.JPG", "Thumbs.db", "notes.txt", "._1.JPG"):
        (directory / stray_name).write_text("not an image")
    source, frames = read_source(directory)
    assert [frame.frame_number for frame in frames] == [1, 2, 3, 4, *range(6, 12)]
    assert all(
        np.abs(np.asarray(frame.image) - make_marked_image(20 * frame.frame_number).astype(int)).mean() < 3
        for frame in frames
    )
    assert source.damaged_frame_count == 1 and "5.JPG" in caplog.text


def test_image_with_a_huge_declared_size_is_skipped(tmp_path, caplog):
    for name in "12":
        Image.fromarray(make_marked_image()).save(tmp_path / f"{name}.png")
    data = (tmp_path / "1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II5B", 9000, 9000, 8, 2, 0, 0, 0)
    (tmp_path / "1.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert len(read_source(tmp_path)[1]) == 1 and "the limit is 8192" in caplog.text


def renumber_from_zero(text):
    return "".join(f"{int(line.partition(',')[0]) - 1},{line.partition(',')[2]}" for line in text.splitlines(True))


DET_VARIANTS = {
    "ten columns": lambda text: text.replace("\n", ",-1,-1,-1\n"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "spaces": lambda text: text.replace(",", "  "),
    "comma and space": lambda text: text.replace(",", ", "),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "title and header": lambda text: "Camera 2\nframe,id,x,y,w,h,score\n" + text,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,,,,,\n", 5),
    "unsorted": lambda text: "".join(reversed(text.splitlines(True))),
    "from zero": renumber_from_zero,
}


@pytest.fixture
def sequence(tmp_path):
    return write_sequence(tmp_path / "s", "sim://1/0?seconds=1")


def rewrite_file(path, transform):
    path.write_bytes(transform(path.read_text()).encode())


@pytest.mark.parametrize("variant", DET_VARIANTS)
def test_det_txt_variants_give_the_same_frames(sequence, variant):
    expected_frames = read_source(sequence, recorded=True)[1]
    rewrite_file(sequence / "det/det.txt", DET_VARIANTS[variant])
    assert read_source(sequence, recorded=True)[1] == expected_frames


@pytest.mark.parametrize(
    ("name", "transform", "cause"),
    [
        ("det/det.txt", lambda text: text + "3,-1,9,9,9,9,87\n", "Scale them to 0-1"),
        ("det/det.txt", lambda _: "1,-1,0.1,0.1,0.2,0.5,0.9\n", "normalised"),
        ("det/det.txt", lambda text: text.replace("\n", "\n2,-1,oops\n", 1), "line 2"),
        ("det/det.txt", lambda text: "n/a,-1,9,9,9,9,1\n" + text, "line 1"),
        ("det/det.txt", lambda text: text + "99,-1,9,9,9,9,1\n", "seqLength is 25"),
        ("det/det.txt", lambda text: "\0".join(text), "UTF-8"),
        ("seqinfo.ini", lambda text: text.replace("frameRate", "rate"), "no frameRate"),
        ("seqinfo.ini", lambda text: text.replace("960", "960000"), "imWidth must be"),
    ],
)
def test_invalid_sequence_file_is_refused_with_its_cause(sequence, name, transform, cause):
    rewrite_file(sequence / name, transform)
    with pytest.raises(SourceError, match=cause):
        read_source(sequence, recorded=True)


def test_stream_id_of_a_file_depends_only_on_its_content(tmp_path):
    first, second = (write_video(tmp_path / f"{level}.mp4", [make_marked_image(level)] * 3) for level in (0, 99))
    streams = [read_source(path)[0].stream for path in (first, shutil.copy(first, tmp_path / "copy.mp4"), second)]
    assert streams[0] == streams[1] != streams[2]
