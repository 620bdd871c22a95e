"""Pictures must be what a player shows, in both runners."""

import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from producers.config import CameraConfig
from producers.sources.base import SourceError
from tests.support.recordings import open_cameras, read_camera
from tests.support.video_packets import X264, encode_video, run_ffmpeg

# The elements a, b, c, d of a display matrix.
MATRICES = [(x, 0, 0, y) for x in (1, -1) for y in (1, -1)] + [(0, x, y, 0) for x in (1, -1) for y in (1, -1)]


def write_video(path, options=X264):
    return encode_video(path, options, frame_count=4)


def set_display_matrix(path, matrix):
    content = path.read_bytes()
    a, b, c, d = (65536 * element for element in matrix)
    offset = content.index(b"tkhd") + 44
    path.write_bytes(content[:offset] + struct.pack(">5i", a, b, 0, c, d) + content[offset + 20 :])
    return path


def render_with_ffmpeg(path, filters="null"):
    return np.asarray(Image.open(run_ffmpeg(f"-i {path} -frames:v 1 -vf {filters}", path.with_suffix(".png"))))


def assert_frame_shows(frame, expected, max_mean_error=5):
    assert (frame.height, frame.width, 3) == expected.shape == frame.image.shape
    assert np.abs(np.asarray(frame.image) - expected.astype(int)).mean() < max_mean_error
    size = (frame.width // 2, frame.height // 2)
    expected_grey = cv2.resize(cv2.cvtColor(expected, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    assert np.abs(frame.image.resize_to_grey(size) - expected_grey.astype(int)).mean() < 8


@pytest.mark.parametrize("matrix", MATRICES, ids=str)
def test_video_with_a_display_matrix_matches_ffmpeg(tmp_path, matrix):
    path = set_display_matrix(write_video(tmp_path / "a.mp4"), matrix)
    assert_frame_shows(read_camera(path)[0], render_with_ffmpeg(path))


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("wide.mp4", f"{X264} -vf setsar=2", "320:96"),
        ("one-field.ts", f"{X264} -vf setsar=1/2", "160:192"),
        ("raw.h264", f"{X264} -bf 0 -vf setsar=3/2", "240:96"),
        ("mpeg4.avi", "-c:v mpeg4 -vf setsar=3/2", "240:96"),
        ("rounded.mp4", f"{X264} -vf setsar=99/100", "160:96"),
    ],
)
def test_video_with_non_square_pixels_is_stretched(tmp_path, name, options, size):
    path = write_video(tmp_path / name, options)
    assert_frame_shows(read_camera(path)[0], render_with_ffmpeg(path, f"scale={size}"))


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv"])
def test_container_aspect_overrides_that_of_the_bitstream(tmp_path, name):
    path = run_ffmpeg(f"-i {write_video(tmp_path / 'a.mp4')} -c copy -aspect 10:3", tmp_path / name)
    assert read_camera(path)[0].width == 320


@pytest.mark.parametrize(("degrees", "filters"), [(90, "transpose=clock"), (180, "hflip,vflip"), (-90, "transpose=2")])
def test_rotate_applies_after_the_aspect_and_the_matrix(tmp_path, degrees, filters):
    path = set_display_matrix(write_video(tmp_path / "a.mp4", f"{X264} -vf setsar=2"), (0, 1, 1, 0))
    assert_frame_shows(read_camera(path, rotate=degrees)[0], render_with_ffmpeg(path, f"scale=96:320,{filters}"))


def test_privacy_region_refers_to_the_picture_as_shown(tmp_path):
    path = set_display_matrix(write_video(tmp_path / "a.mp4", f"{X264} -vf setsar=2"), (-1, 0, 0, 1))
    expected = render_with_ffmpeg(path, "scale=320:96,transpose=clock").copy()
    expected[:83] = 0
    frame = read_camera(path, rotate=90, privacy=[[0, 0, 1, 0.25]])[0]
    assert_frame_shows(frame, expected)
    assert not np.asarray(frame.image)[:80].any()


def test_rotate_is_refused_for_a_source_with_its_own_boxes():
    with pytest.raises(SourceError, match="neither rotate nor fps"):
        open_cameras(a=CameraConfig(source="sim://1/0", rotate=90))


def make_gradient():
    """A 64 x 48 grey image without a symmetry, from 0 to 255."""
    return np.add.outer(np.linspace(0, 85, 48), np.linspace(0, 170, 64)).round().astype(np.uint8)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_images_with_exif_orientation_match_pillow(tmp_path, suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(make_gradient()).convert("RGB").save(tmp_path / f"{orientation}.{suffix}", exif=exif)
    frames = read_camera(tmp_path, rotate=90)
    assert len(frames) == 8
    for frame in frames:
        with Image.open(tmp_path / f"{frame.frame_number}.{suffix}") as image:
            assert_frame_shows(frame, np.asarray(ImageOps.exif_transpose(image).rotate(-90, expand=True)))


@pytest.mark.parametrize(
    ("name", "dtype", "gain", "offset"),
    [
        ("thermal.png", np.uint16, 2, 29_000),
        ("12-bit.tif", np.uint16, 16, 0),
        ("full-range.png", np.uint16, 257, 0),
        ("celsius.tif", np.float32, 0.1, -5),
        ("signed.tif", np.int16, 4, -500),
    ],
)
def test_deep_image_shows_its_content_in_8_bits(tmp_path, name, dtype, gain, offset):
    image = make_gradient().astype(dtype) * gain + offset
    image[20, 20] = 0 if offset > 0 else image[20, 20]  # a dead sensor pixel
    cv2.imwrite(str(tmp_path / name), image)
    assert_frame_shows(read_camera(tmp_path)[0], cv2.cvtColor(make_gradient(), cv2.COLOR_GRAY2RGB))


def test_narrow_range_16_bit_video_shows_its_content(tmp_path):
    cv2.imwrite(str(tmp_path / "thermal.png"), make_gradient().astype(np.uint16) * 2 + 8000)
    path = run_ffmpeg(f"-i {tmp_path / 'thermal.png'} -c:v ffv1", tmp_path / "a.mkv")
    assert_frame_shows(read_camera(path)[0], cv2.cvtColor(make_gradient(), cv2.COLOR_GRAY2RGB))
