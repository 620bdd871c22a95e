"""The built-in embedding: colour histograms of horizontal stripes of the body."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import is_valid_box, to_box
from trackcore.kernels.jit import concurrent_kernel, kernel
from trackcore.kernels.spatial_grid import create_grid_buffers, fill_grid, query_grid
from trackcore.vision.embeddings import COLOUR, EMBEDDING_NORM
from trackcore.vision.visibility import MIN_OCCLUDER_SCORE, OCCLUDED_WEIGHT, is_occluder

STRIPE_COUNT = 4
_GREY_BIN_COUNT = 6
_HUE_COUNT = 9
BIN_COUNT = _GREY_BIN_COUNT + 2 * _HUE_COUNT  # Each hue has a dark bin and a bright bin.

_SAMPLE_ROWS_PER_STRIPE = 8
_SAMPLE_ROW_COUNT = STRIPE_COUNT * _SAMPLE_ROWS_PER_STRIPE
_SAMPLE_COLUMN_COUNT = 12
# The sampled part of a box, which is mostly clothing, in fractions of its height and width.
_TOP_RATIO = 0.12
_BOTTOM_RATIO = 0.88
_SIDE_MARGIN_RATIO = 0.22

_MAX_OCCLUDER_COUNT = 8
_MAX_NEIGHBOUR_COUNT = 1000  # tested for occlusion; only a pile of boxes has more


@kernel
def _accumulate_pixel(histograms: Array, stripe: int, red: float, green: float, blue: float, weight: float) -> None:
    """Add one pixel to a stripe's histogram. Soft binning keeps the histogram continuous in the colour."""
    max_channel = max(red, green, blue)
    chroma = max_channel - min(red, green, blue)
    saturation = min(1.0, max(0.0, (chroma / (max_channel + 40) - 0.06) / 0.2))
    grey_level = (_GREY_BIN_COUNT - 1) * np.sqrt(max_channel / 255)
    grey_bin = min(int(grey_level), _GREY_BIN_COUNT - 2)
    histograms[stripe, grey_bin] += weight * (1 - saturation) * (grey_bin + 1 - grey_level)
    histograms[stripe, grey_bin + 1] += weight * (1 - saturation) * (grey_level - grey_bin)
    if saturation > 0:
        if max_channel == red:
            hue = (green - blue) / chroma + 6
        elif max_channel == green:
            hue = (blue - red) / chroma + 2
        else:
            hue = (red - green) / chroma + 4
        hue *= _HUE_COUNT / 6
        brightness = min(1.0, max(0.0, (max_channel - 50) / 130))
        for offset in range(2):
            hue_weight = weight * saturation * (1 - abs(int(hue) + offset - hue))
            dark_bin = _GREY_BIN_COUNT + 2 * ((int(hue) + offset) % _HUE_COUNT)
            histograms[stripe, dark_bin] += hue_weight * (1 - brightness)
            histograms[stripe, dark_bin + 1] += hue_weight * brightness


@concurrent_kernel
def compute_colour_histograms(image: Array, detections: Array, instance_map: Array) -> Array:
    """Return (n, STRIPE_COUNT * BIN_COUNT) int8 embeddings, for the arguments of a DetectionEmbedder.

    Values are square roots of bin frequencies, so the cosine of two embeddings is their Bhattacharyya coefficient.
    Occluded pixels get a low weight, and the norm relative to EMBEDDING_NORM is the visible fraction. A pixel is
    occluded if `instance_map` assigns it to another detection or, where it assigns none, if a box in front covers it.
    """
    embeddings = np.zeros((len(detections), STRIPE_COUNT * BIN_COUNT), np.int8)
    histograms = np.empty((STRIPE_COUNT, BIN_COUNT))
    confident_indices = np.array(
        [i for i in range(len(detections)) if detections[i, 4] >= MIN_OCCLUDER_SCORE and is_valid_box(detections[i])]
    )
    buffers = create_grid_buffers(len(detections))
    grid = fill_grid(detections, confident_indices, buffers)
    occluders = np.empty(len(detections), np.int32)
    for i in range(len(detections)):
        box = to_box(detections[i])
        if not is_valid_box(box):
            continue
        left, top, right, bottom = box

        neighbour_count = query_grid(grid, buffers, box, occluders)
        occluder_count = 0
        for j in occluders[: min(neighbour_count, _MAX_NEIGHBOUR_COUNT)]:
            if occluder_count < _MAX_OCCLUDER_COUNT and is_occluder(detections, i, j):
                occluders[occluder_count] = j
                occluder_count += 1

        histograms[:] = 0
        unoccluded_weight = 0.0
        for row in range(_SAMPLE_ROW_COUNT):
            y = top + (bottom - top) * (_TOP_RATIO + (_BOTTOM_RATIO - _TOP_RATIO) * (row + 0.5) / _SAMPLE_ROW_COUNT)
            for column in range(_SAMPLE_COLUMN_COUNT):
                column_ratio = (column + 0.5) / _SAMPLE_COLUMN_COUNT
                x = left + (right - left) * (_SIDE_MARGIN_RATIO + (1 - 2 * _SIDE_MARGIN_RATIO) * column_ratio)
                if not (0 <= y < image.shape[0] and 0 <= x < image.shape[1]):
                    continue
                weight = column_ratio * (1 - column_ratio)  # highest on the box's centre line
                unoccluded_weight += weight
                pixel_y, pixel_x = int(y), int(x)
                instance = instance_map[pixel_y, pixel_x] if len(instance_map) else -1
                is_occluded = instance >= 0 and instance != i
                for k in range(occluder_count if instance < 0 else 0):
                    j = occluders[k]
                    is_occluded |= detections[j, 0] < x < detections[j, 2] and detections[j, 1] < y < detections[j, 3]
                weight *= OCCLUDED_WEIGHT if is_occluded else 1.0
                red = float(image[pixel_y, pixel_x, 0])
                green = float(image[pixel_y, pixel_x, 1])
                blue = float(image[pixel_y, pixel_x, 2])
                _accumulate_pixel(histograms, row // _SAMPLE_ROWS_PER_STRIPE, red, green, blue, weight)

        for stripe in range(STRIPE_COUNT):
            stripe_weight = histograms[stripe].sum()
            if stripe_weight > 0:
                scale = EMBEDDING_NORM / np.sqrt(STRIPE_COUNT) * histograms.sum() / unoccluded_weight
                for bin_index in range(BIN_COUNT):
                    frequency = histograms[stripe, bin_index] / stripe_weight
                    embeddings[i, stripe * BIN_COUNT + bin_index] = round(scale * np.sqrt(frequency))
    return embeddings


class ColourHistogramExtractor:
    name = COLOUR

    def extract_embeddings(self, image: Array, detections: Array, instance_map: Array) -> Array:
        return compute_colour_histograms(image, detections, instance_map)
