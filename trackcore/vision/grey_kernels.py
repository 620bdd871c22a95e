"""Filters for the grey images that every frame needs. They are faster than OpenCV's, and kernels can call them."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel, concurrent_kernel, kernel

_EVEN_BYTES = np.uint32(0x00FF00FF)
_FRACTION_BIT_COUNT = 16


@concurrent_kernel
def downsample_by_four(plane: Array, width: int, height: int, black_level: int, white_level: int) -> Array:
    """Return the top left 4 * `width` by 4 * `height` pixels of a uint8 plane, at a quarter of their size.

    Each pixel is the mean of the even rows of its block: the time goes into reading memory, so this halves it. The
    levels from `black_level` to `white_level` are stretched to those from 0 to 255.
    """
    result = np.empty((height, width), np.uint8)
    gain = np.int32((255 << _FRACTION_BIT_COUNT) // (8 * (white_level - black_level)))
    offset = np.int32((1 << _FRACTION_BIT_COUNT - 1) - 8 * black_level * gain)
    for row in range(height):
        upper_words = plane[4 * row, : 4 * width].view(np.uint32)
        lower_words = plane[4 * row + 2, : 4 * width].view(np.uint32)
        for column in range(width):
            pair_sums = np.uint32(_sum_pairs(upper_words[column]) + _sum_pairs(lower_words[column]))
            total = np.int32(np.uint16(pair_sums + (pair_sums >> 16)))
            level = np.int32(np.int32(total * gain + offset) >> _FRACTION_BIT_COUNT)
            result[row, column] = min(max(level, np.int32(0)), np.int32(255))
    return result


@kernel
def _sum_pairs(word: np.uint32) -> np.uint32:
    """The word is four pixels of a row. Return the sums of its two pairs, in the two 16-bit halves."""
    return np.uint32((word & _EVEN_BYTES) + (np.uint32(word >> 8) & _EVEN_BYTES))


@allocating_kernel
def downsample_by_two(grey: Array) -> Array:
    """Return the means of a uint8 image's whole 2x2 blocks."""
    result = np.empty((grey.shape[0] // 2, grey.shape[1] // 2), np.uint8)
    for row in range(result.shape[0]):
        for column in range(result.shape[1]):
            upper_sum = np.uint16(grey[2 * row, 2 * column]) + grey[2 * row, 2 * column + 1]
            lower_sum = np.uint16(grey[2 * row + 1, 2 * column]) + grey[2 * row + 1, 2 * column + 1]
            result[row, column] = np.uint16(upper_sum + lower_sum + 2) >> 2
    return result


@allocating_kernel
def apply_box_blur(grey: Array) -> Array:
    """Return `cv2.blur(grey, (3, 3))` of a uint8 image that is at least 2 pixels a side.

    The border is reflected, without repeating the outermost pixel.
    """
    result = np.empty(grey.shape, np.uint8)
    height, width = grey.shape
    sums = np.empty(width + 2, np.uint16)  # over three rows, with one column of padding on each side
    for row in range(height):
        above = row - 1 if row > 0 else 1
        below = row + 1 if row < height - 1 else height - 2
        for column in range(width):
            sums[column + 1] = np.uint16(grey[above, column]) + grey[row, column] + grey[below, column]
        sums[0] = sums[2]
        sums[width + 1] = sums[width - 1]
        for column in range(width):
            result[row, column] = np.uint16(sums[column] + sums[column + 1] + sums[column + 2] + 4) // np.uint16(9)
    return result


def get_read_only_view(array: Array) -> Array:
    """numba compiles a kernel once for each layout and writability, so every input gets the same ones."""
    if array.flags.c_contiguous and not array.flags.writeable:
        return array
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
