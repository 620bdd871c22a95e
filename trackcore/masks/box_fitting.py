"""Fits the left and right edges of tracked boxes to their colour masks.

In the small inputs of an adaptive schedule, a detector's boxes are loose, and those edges are the largest error in the
output. The fit follows association, so it changes no match in L1.
"""

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import SnapshotError
from trackcore.kernels.geometry import Box, to_box
from trackcore.kernels.jit import allocating_kernel
from trackcore.masks.colour_mask import MASK_COLUMN_OFFSETS, compute_colour_mask
from trackcore.snapshots.tables import StoredTable, deserialize_table, serialize_table
from trackcore.tracks import DETECTED, Tracks
from trackcore.vision.images import try_decode_image

_MIN_ASPECT_RATIO = 1.5  # height over width; the fit assumes an upright person
_MIN_BORDER_MARGIN = 0.05  # in box widths; the image's border truncates a mask
_TYPICAL_MASK_STD = 0.26  # in box widths, of a person's mask along x in a box that fits
_MIN_WIDTH_SCALE = 0.7
_MAX_WIDTH_SCALE = 1.05  # A mask without contrast fills its box, which is little evidence of a wider object.

_FIT_DTYPE = np.dtype([
    ("id", "i8"),  # ascending
    ("centre_shift", "f8"),  # along x, in box widths
    ("width_scale", "f8"),
])  # fmt: skip


@allocating_kernel
def _fit_box(image: Array, box: Box) -> tuple[float, float]:
    """Return the centre shift and the width scale that match `box` to its mask's mean and standard deviation."""
    left, top, right, bottom = box
    width = right - left
    if bottom - top <= _MIN_ASPECT_RATIO * width or min(left, image.shape[1] - right) < _MIN_BORDER_MARGIN * width:
        return 0.0, 1.0
    area = first_moment = second_moment = 0.0
    for row in compute_colour_mask(image, box):
        for column, offset in enumerate(MASK_COLUMN_OFFSETS):
            area += row[column]
            first_moment += row[column] * offset
            second_moment += row[column] * offset**2
    mean = first_moment / area
    std = np.sqrt(second_moment / area - mean**2)
    return mean, min(max(std / _TYPICAL_MASK_STD, _MIN_WIDTH_SCALE), _MAX_WIDTH_SCALE)


@allocating_kernel
def _fit_detected_boxes(observations: Array, image: Array, scale: float, fits: Array) -> None:
    """Set fits[row] for each detected observation. `scale` is image pixels per box pixel."""
    for row in range(len(observations)):
        if observations[row].origin == DETECTED:
            left, top, right, bottom = to_box(observations[row].box)
            box = (left * scale, top * scale, right * scale, bottom * scale)
            fits[row].centre_shift, fits[row].width_scale = _fit_box(image, box)


@allocating_kernel
def _select_fits(fits: Array, table: Array) -> Array:
    """Return the fit of each row of `table`, whose IDs ascend. A track without one gets the identity."""
    selected = np.empty(len(table), _FIT_DTYPE)
    index = 0
    for row in range(len(table)):
        while index < len(fits) and fits[index].id < table[row].id:
            index += 1
        is_known = index < len(fits) and fits[index].id == table[row].id
        selected[row].id = table[row].id
        selected[row].centre_shift = fits[index].centre_shift if is_known else 0.0
        selected[row].width_scale = fits[index].width_scale if is_known else 1.0
    return selected


@allocating_kernel
def _apply_fits(fits: Array, table: Array) -> None:
    for row, fit in enumerate(_select_fits(fits, table)):
        box = table[row].box
        width = box[2] - box[0]
        padding = (fit.width_scale - 1) / 2
        box[0] += (fit.centre_shift - padding) * width
        box[2] += (fit.centre_shift + padding) * width


class BoxFitter:
    """One camera's fits. A propagated box keeps the fit of its track's last detection."""

    def __init__(self) -> None:
        self._fits: Array = np.zeros(0, _FIT_DTYPE)

    def fit_boxes(self, tracks: Tracks, image: ArrayLike, frame_width: int | None) -> None:
        """Change the boxes and the observations of L1's `tracks` in place.

        `image` is decoded only if a track was detected. `frame_width` is its width in box pixels, if that differs.
        """
        assert tracks.observations is not None
        observations = tracks.observations.table
        self._fits = _select_fits(self._fits, observations)
        if DETECTED in observations["origin"].tolist() and (pixels := try_decode_image(image)) is not None:
            scale = pixels.shape[1] / frame_width if frame_width else 1.0
            _fit_detected_boxes(observations, pixels, scale, self._fits)
        _apply_fits(self._fits, observations)
        _apply_fits(self._fits, tracks.table)

    def snapshot(self) -> StoredTable:
        return serialize_table(self._fits)

    def restore(self, snapshot: object) -> None:
        """Raises SnapshotError for a fit that no mask can give."""
        fits = deserialize_table(snapshot, _FIT_DTYPE)
        scales = fits["width_scale"]
        is_valid = (np.abs(fits["centre_shift"]) <= 0.5) & (scales >= _MIN_WIDTH_SCALE) & (scales <= _MAX_WIDTH_SCALE)
        if not is_valid.all():
            raise SnapshotError(f"invalid tracker snapshot: (id, centre_shift, width_scale)={fits[~is_valid][0]}")
        self._fits = fits
