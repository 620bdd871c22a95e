"""Which parts of a camera's image have changed since the detector last saw them."""

import zlib

import cv2
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel, kernel
from trackcore.snapshots.tables import decode_table
from trackcore.vision.grey_kernels import get_read_only_view
from trackcore.vision.images import WORKING_WIDTH, resize_to_working_size

_COLUMN_COUNT = 160
_ROW_COUNT = 80
_CELL_WIDTH = WORKING_WIDTH // _COLUMN_COUNT  # pixels
_CELL_MARGIN = 1  # pixels on each side, over which a cell is averaged too: it suppresses noise and aliasing
_MIN_THRESHOLD = 10  # grey levels
_MAX_THRESHOLD = 20
_THRESHOLD_TO_NOISE_RATIO = 8  # over the median absolute difference; about 5 standard deviations
_CHANGED = 127  # the drift of a changed cell; above every threshold
_SCENE_CHANGE_RATIO = 0.25  # the fraction of the cells that a cut or a fast pan changes in one frame


@allocating_kernel
def _average_cells(grey: Array) -> Array:
    """Return the mean grey level of each cell of an image at the working size."""
    cells = np.empty((_ROW_COUNT, _COLUMN_COUNT), np.uint8)
    sums = np.empty(WORKING_WIDTH + 2 * _CELL_MARGIN, np.uint16)  # of each column, with the border replicated
    window_width = _CELL_WIDTH + 2 * _CELL_MARGIN
    for row in range(_ROW_COUNT):
        top = max(row * len(grey) // _ROW_COUNT - _CELL_MARGIN, 0)
        bottom = min((row + 1) * len(grey) // _ROW_COUNT + _CELL_MARGIN, len(grey))
        sums[:] = 0
        for pixel_row in range(top, bottom):
            for column in range(WORKING_WIDTH):
                sums[column + _CELL_MARGIN] += grey[pixel_row, column]
        sums[:_CELL_MARGIN] = sums[_CELL_MARGIN]
        sums[-_CELL_MARGIN:] = sums[-_CELL_MARGIN - 1]
        weight = np.float32(1 / (window_width * (bottom - top)))
        for column in range(_COLUMN_COUNT):
            total = np.uint16(0)
            for offset in range(window_width):
                total = np.uint16(total + sums[_CELL_WIDTH * column + offset])
            cells[row, column] = np.int32(np.float32(total) * weight + np.float32(0.5))
    return cells


@kernel
def _compute_threshold(previous_grey: Array, grey: Array) -> int:
    """Return a multiple of the median absolute difference, which is estimated on every fourth row and column."""
    for noise in range(1, _MAX_THRESHOLD // _THRESHOLD_TO_NOISE_RATIO + 1):
        balance = 0  # the samples up to `noise`, less those above it
        for row in range(0, _ROW_COUNT, 4):
            for column in range(0, _COLUMN_COUNT, 4):
                balance += 1 if abs(np.int32(grey[row, column]) - np.int32(previous_grey[row, column])) <= noise else -1
        if balance >= 0:
            return max(_THRESHOLD_TO_NOISE_RATIO * noise, _MIN_THRESHOLD)
    return _MAX_THRESHOLD


@kernel
def _accumulate_differences(previous_grey: Array, grey: Array, drift: Array) -> bool:
    """Add each cell's difference to `drift`. Return whether enough cells differ for a new scene."""
    threshold = np.int16(_compute_threshold(previous_grey, grey))
    jump_count = np.int16(0)  # With 16-bit values and no branch, the loop is vectorized.
    for row in range(_ROW_COUNT):
        for column in range(_COLUMN_COUNT):
            difference = np.int16(np.int16(grey[row, column]) - np.int16(previous_grey[row, column]))
            total = np.int16(drift[row, column] + difference)
            is_changed = (drift[row, column] == _CHANGED) | (abs(total) > threshold)
            drift[row, column] = np.int16(_CHANGED) if is_changed else total
            jump_count = np.int16(jump_count + (abs(difference) > _MAX_THRESHOLD))
    return bool(jump_count > _SCENE_CHANGE_RATIO * _ROW_COUNT * _COLUMN_COUNT)


class ChangeMap:
    """A grid of cells, each of which sums its frame-to-frame differences until they exceed a threshold.

    The sum finds slow motion without a reference image, so a snapshot holds only differences below the threshold.
    """

    def __init__(self) -> None:
        self._previous_grey: Array | None = None
        self._drift: Array = np.full((_ROW_COUNT, _COLUMN_COUNT), _CHANGED, np.int16)  # grey levels

    def add_image(self, image: ArrayLike) -> bool:
        """Add the next RGB image. Return whether it starts a new scene: the first image, a cut or a fast pan."""
        previous_grey = self._previous_grey
        self.set_previous_image(image)
        assert self._previous_grey is not None
        if previous_grey is None:
            self.mark_all_changed()
            return True
        return bool(_accumulate_differences(previous_grey, self._previous_grey, self._drift))

    def set_previous_image(self, image: ArrayLike) -> None:
        """Set the image with which the next one is compared, as after `restore`."""
        self._previous_grey = _average_cells(get_read_only_view(resize_to_working_size(image)))

    def get_changed_bounds(self, image_size: tuple[int, int]) -> Array:
        """Return the bounding box of the changed cells in pixels, as (1, 4), or (0, 4) if there are none."""
        left, top, width, height = cv2.boundingRect((self._drift == _CHANGED).view(np.uint8))
        if width == 0:
            return np.zeros((0, 4))
        return np.array([[left, top, left + width, top + height]]) * _get_cell_size(image_size)

    def compute_solid_ratio(self) -> float:
        """Return the fraction of the cells that have changed together with their eight neighbours.

        An object changes solid areas. Compression, flicker and vibration change thin lines along the edges.
        """
        is_solid = cv2.erode((self._drift == _CHANGED).view(np.uint8), np.ones((3, 3), np.uint8))
        return cv2.countNonZero(is_solid) / is_solid.size

    def find_changed_boxes(self, boxes: Array, image_size: tuple[int, int]) -> Array:
        """Return for each of the (n, 4+) boxes whether it touches a changed cell."""
        is_changed = self._drift == _CHANGED
        return np.array([is_changed[cells].any() for cells in _get_cell_slices(boxes, image_size)], bool)

    def mark_all_changed(self) -> None:
        self._drift[:] = _CHANGED

    def clear_changes(self) -> None:
        self._drift[self._drift == _CHANGED] = 0

    def snapshot(self) -> bytes:
        return zlib.compress(self._drift.astype(np.int8).tobytes(), level=1)

    def restore(self, snapshot: bytes) -> None:
        cell_bytes = zlib.decompressobj().decompress(snapshot, self._drift.size)
        self._drift = decode_table(cell_bytes, np.int8, _ROW_COUNT, _COLUMN_COUNT).astype(np.int16)


def _get_cell_size(image_size: tuple[int, int]) -> Array:
    """Return a cell's width, height, width and height in pixels, to scale xyxy boxes."""
    return np.tile(np.divide(image_size, (_COLUMN_COUNT, _ROW_COUNT)), 2)


def _get_cell_slices(boxes: Array, image_size: tuple[int, int]) -> list[tuple[slice, slice]]:
    cell_boxes = (boxes[:, :4] / _get_cell_size(image_size)).clip(0, (_COLUMN_COUNT - 1, _ROW_COUNT - 1) * 2)
    return [
        (slice(top, bottom + 1), slice(left, right + 1)) for left, top, right, bottom in cell_boxes.astype(int).tolist()
    ]
