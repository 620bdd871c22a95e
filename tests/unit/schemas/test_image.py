"""FrameImage's lazy conversions of a decoded video frame."""

from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange

from schemas.image import MAX_IMAGE_SIDE, FrameImage, ImageError
from schemas.video_image import VideoImage
from trackcore.vision.images import get_image_size, resize_to_grey


def make_gradient(width=322, height=182):
    """From black to white. The width is no multiple of FFmpeg's alignment, so a plane's rows have padding."""
    grey = np.add.outer(np.linspace(0, 55, height), np.linspace(0, 200, width)).round().astype(np.uint8)
    return np.dstack([grey] * 3)


def make_video_frame(pixel_format="yuv420p", color_range=ColorRange.MPEG):
    rgb_frame = av.VideoFrame.from_ndarray(make_gradient(), format="rgb24")
    return rgb_frame.reformat(format=pixel_format, dst_color_range=color_range)


@pytest.mark.parametrize("size", [(322, 182), (161, 91), (64, 50), (480, 271)])
@pytest.mark.parametrize(
    ("pixel_format", "color_range"),
    [
        ("yuv420p", ColorRange.MPEG),
        ("yuv420p", ColorRange.JPEG),
        ("yuvj422p", ColorRange.JPEG),
        ("nv12", ColorRange.MPEG),
        ("yuv420p10le", ColorRange.MPEG),
        ("yuyv422", ColorRange.MPEG),
    ],
)
def test_resize_to_grey_of_a_video_frame_matches_the_original_image(pixel_format, color_range, size):
    grey = resize_to_grey(FrameImage(video_frame=make_video_frame(pixel_format, color_range)), size)
    expected = cv2.resize(make_gradient()[:, :, 0], size)
    assert grey.shape == expected.shape and cv2.absdiff(grey, expected).max() <= 4  # FFmpeg rounds each way


def test_size_and_grey_of_a_video_frame_need_no_rgb_conversion(monkeypatch):
    monkeypatch.delattr(VideoImage, "convert_to_rgb")
    image = FrameImage(video_frame=make_video_frame())
    assert get_image_size(image) == (322, 182) and resize_to_grey(image, (80, 45)).shape == (45, 80)


def test_resize_to_grey_after_other_conversions_gives_the_same_result():
    image = FrameImage(video_frame=make_video_frame())
    np.asarray(image)
    resize_to_grey(image, (100, 60))
    expected = resize_to_grey(FrameImage(video_frame=make_video_frame()), (64, 40))
    assert np.array_equal(resize_to_grey(image, (64, 40)), expected)


def test_frame_image_read_by_several_threads_is_converted_once():
    with ThreadPoolExecutor(8) as executor:
        arrays = list(executor.map(np.asarray, [FrameImage(video_frame=make_video_frame())] * 8))
    assert all(array is arrays[0] for array in arrays)


def test_frame_image_of_an_oversized_video_frame_is_refused():
    with pytest.raises(ImageError, match=f"{MAX_IMAGE_SIDE + 2}x2"):
        FrameImage(video_frame=av.VideoFrame(MAX_IMAGE_SIDE + 2, 2))


def create_full_range_image(luma):
    return FrameImage(video_frame=av.VideoFrame.from_ndarray(luma, format="gray").reformat(format="yuvj420p"))


def test_resize_to_grey_of_a_video_frame_at_exactly_a_quarter_averages_the_even_rows_of_its_luma():
    luma = np.random.default_rng(0).integers(0, 256, (184, 328), np.uint8)
    expected = (luma[::2].reshape(46, 2, 82, 4).sum(axis=(1, 3)) + 4) // 8
    assert np.array_equal(resize_to_grey(create_full_range_image(luma), (82, 46)), expected)


def test_resize_to_grey_of_a_video_frame_at_about_a_quarter_halves_its_luma_twice():
    luma = np.random.default_rng(0).integers(0, 256, (182, 322), np.uint8)
    expected = cv2.resize(cv2.resize(luma, (161, 91)), (80, 45))
    assert np.array_equal(resize_to_grey(create_full_range_image(luma), (80, 45)), expected)
