import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trackcore.vision.grey_kernels import apply_box_blur, downsample_by_four, downsample_by_two, get_read_only_view

SIDES = st.integers(2, 70)
SEEDS = st.integers(0, 2**32 - 1)
MIN_LEVELS = st.sampled_from([0, 254])  # Bright images give the largest sums.


def make_noise(seed, width, height, min_level):
    return np.random.default_rng(seed).integers(min_level, 256, (height, width), np.uint8)


@given(SEEDS, SIDES, SIDES, MIN_LEVELS, st.sampled_from([0, 3, 64]), st.sampled_from([(0, 255), (16, 235)]))
def test_downsample_by_four_stretches_the_mean_of_the_even_rows(seed, width, height, min_level, padding, level_range):
    plane = make_noise(seed, 4 * width + padding, 4 * height, min_level)
    means = plane[::2, : 4 * width].reshape(height, 2, width, 4).mean(axis=(1, 3))
    expected = np.interp(means, level_range, (0, 255))
    result = downsample_by_four(get_read_only_view(plane), width, height, *level_range)
    assert np.abs(result - expected).max() < 0.53


@given(SEEDS, SIDES, SIDES, MIN_LEVELS)
def test_downsample_by_two_equals_opencv_halving(seed, width, height, min_level):
    grey = make_noise(seed, width, height, min_level)
    expected = cv2.resize(grey[: height // 2 * 2, : width // 2 * 2], (width // 2, height // 2))
    assert np.array_equal(downsample_by_two(grey), expected)


@given(SEEDS, SIDES, SIDES, MIN_LEVELS)
def test_apply_box_blur_equals_opencv_blur(seed, width, height, min_level):
    grey = make_noise(seed, width, height, min_level)
    assert np.array_equal(apply_box_blur(grey), cv2.blur(grey, (3, 3)))
    assert np.array_equal(apply_box_blur(grey.T), cv2.blur(grey.T, (3, 3)))
