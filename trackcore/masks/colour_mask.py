"""A soft mask of a box's foreground from its colours alone, which takes microseconds and no model."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box
from trackcore.kernels.jit import allocating_kernel

_ROW_COUNT = 64
_INNER_COLUMN_COUNT = 24  # across the box
_OUTER_COLUMN_COUNT = 6  # on each side of it
_COLUMN_COUNT = _INNER_COLUMN_COUNT + 2 * _OUTER_COLUMN_COUNT
_LEVEL_COUNT = 16  # of each channel
_PRIOR_STD = 0.2  # in box widths, of the foreground around the box's centre line
_MIN_FREQUENCY = 1e-4  # A rarer colour is no evidence of foreground.

# The x of each sampled column, in box widths from the box's centre line.
_OFFSETS: Array = (np.arange(_COLUMN_COUNT) - (_COLUMN_COUNT - 1) / 2) / _INNER_COLUMN_COUNT
MASK_COLUMN_OFFSETS: Array = _OFFSETS[_OUTER_COLUMN_COUNT:-_OUTER_COLUMN_COUNT]
_IS_OUTER: Array = np.abs(_OFFSETS) > 0.5
_PRIOR: Array = np.where(_IS_OUTER, 0, np.exp(-0.5 * (_OFFSETS / _PRIOR_STD) ** 2))
# The weight of one sample of each column in the two histograms, which both sum to 1.
_FOREGROUND_WEIGHTS: Array = _PRIOR / (_ROW_COUNT * _PRIOR.sum())
_BACKGROUND_WEIGHTS: Array = _IS_OUTER / (_ROW_COUNT * _IS_OUTER.sum())


@allocating_kernel
def compute_colour_mask(image: Array, box: Box) -> Array:
    """Return each sampled pixel's probability of being foreground, as (rows, len(MASK_COLUMN_OFFSETS)) floats.

    The foreground's colour histogram comes from the middle of the box, and the background's from strips beside it.

    Args:
        image: (height, width, 3) uint8 RGB.
        box: Finite x1, y1, x2, y2 in the image's pixels. Samples outside the image repeat its border.
    """
    left, top, right, bottom = box
    height, width = image.shape[:2]
    bins = np.empty((_ROW_COUNT, _COLUMN_COUNT), np.int32)
    foreground = np.zeros(_LEVEL_COUNT**3)
    background = np.zeros(_LEVEL_COUNT**3)
    for row in range(_ROW_COUNT):
        y = int(min(max(top + (bottom - top) * (row + 0.5) / _ROW_COUNT, 0), height - 1))
        for column in range(_COLUMN_COUNT):
            x = int(min(max((left + right) / 2 + (right - left) * _OFFSETS[column], 0), width - 1))
            bin_index = 0
            for channel in range(3):
                bin_index = bin_index * _LEVEL_COUNT + int(image[y, x, channel]) * _LEVEL_COUNT // 256
            bins[row, column] = bin_index
            foreground[bin_index] += _FOREGROUND_WEIGHTS[column]
            background[bin_index] += _BACKGROUND_WEIGHTS[column]
    mask = np.empty((_ROW_COUNT, _INNER_COLUMN_COUNT))
    for row in range(_ROW_COUNT):
        for column in range(_INNER_COLUMN_COUNT):
            bin_index = bins[row, _OUTER_COLUMN_COUNT + column]
            mask[row, column] = foreground[bin_index] / (foreground[bin_index] + background[bin_index] + _MIN_FREQUENCY)
    return mask
