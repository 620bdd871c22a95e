"""Reducing images of more than 8 bits a sample to 8 bits."""

import numpy as np

from trackcore.arrays import Array

_MAX_NARROW_SPAN = 1 << 14  # a 16-bit image whose values span more than this uses its range, as a photograph does
_PERCENTILES = (0.1, 99.9)  # so that dead and hot sensor pixels do not set the range
_MAX_SAMPLE_COUNT = 100_000


def reduce_to_8_bits(image: Array) -> Array:
    """A uint8 image of the same shape. Integer and floating-point samples are accepted.

    Thermal, depth and machine vision cameras fill a narrow part of the range, which is stretched to 0-255.
    """
    if image.dtype == np.uint8:
        return image
    samples = image.ravel()[:: image.size // _MAX_SAMPLE_COUNT | 1]
    samples = samples[np.isfinite(samples)]
    if not samples.size:
        return np.zeros(image.shape, np.uint8)
    low, high = map(float, np.percentile(samples, _PERCENTILES))
    if low == high:  # a small object on a flat background
        low, high = float(samples.min()), float(samples.max())
    if image.dtype == np.uint16 and not 0 < high - low <= _MAX_NARROW_SPAN:
        return (image >> 8).astype(np.uint8)
    scaled = (image.astype(np.float32) - low) * (255 / ((high - low) or 1))
    result: Array = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    return result
