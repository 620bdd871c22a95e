"""Boxes in pixels, as xyxy (left, top, right, bottom) or as cxcywh (centre x, centre y, width, height)."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.jit import allocating_kernel, kernel
from trackcore.kernels.simd import Vector, Vectors

type Box = tuple[float, float, float, float]
type BoxLike = Box | Array
type Boxes = BoxLike | Vectors  # one box, or one in each SIMD lane; a result then has a value for each lane

MAX_COORDINATE_PIXELS = 1e6  # a larger coordinate is an upstream error
# A hard cut is stated as a camera motion with this horizontal shift, which leaves nothing of the old view in reach.
SCENE_CUT_SHIFT_PIXELS = 1e5
_MIN_AFFINE_SCALE = 0.5
_MAX_AFFINE_LINEAR_NORM = 4


@kernel
def to_box(values: BoxLike) -> Box:
    """Return the first four values as float64. Kernels pass tuples more cheaply than arrays."""
    return np.float64(values[0]), np.float64(values[1]), np.float64(values[2]), np.float64(values[3])


@kernel
def get_box(table: Array, row: int) -> Box:
    """Return table[row, :4] without the cost of a view."""
    return to_box((table[row, 0], table[row, 1], table[row, 2], table[row, 3]))


@kernel
def gather_columns(table: Array, rows: Array | tuple[int, ...], first_column: int) -> Vectors:
    """Return four consecutive columns of `table`, each with the first four of `rows` in its lanes."""
    return simd.transpose(
        simd.load(table, rows[0], first_column),
        simd.load(table, rows[1], first_column),
        simd.load(table, rows[2], first_column),
        simd.load(table, rows[3], first_column),
    )


@kernel
def expand_box(box: Vector, margin: Vector) -> Vector:
    """Return an xyxy box that is larger on each side by the x and y in `margin`'s first two lanes."""
    return box + simd.pack(-margin[0], -margin[1], margin[0], margin[1])


@kernel
def write_box(target: Array, box: Box) -> None:
    target[0], target[1], target[2], target[3] = box


@kernel
def cxcywh_to_xyxy(cxcywh: BoxLike) -> Box:
    x, y, width, height = to_box(cxcywh)
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


@kernel
def compute_centre_and_size(box: Boxes) -> Vectors:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]


@kernel
def xyxy_to_cxcywh(box: BoxLike) -> Box:
    return compute_centre_and_size(to_box(box))


def cxcywh_to_xyxy_batch(cxcywh: Array) -> Array:
    """`cxcywh_to_xyxy` for an (n, 4) array."""
    centres = cxcywh[:, :2]
    half_sizes = cxcywh[:, 2:] / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes], axis=1)


@kernel
def interpolate_boxes(start: BoxLike, end: BoxLike, fraction: float) -> Box:
    return (
        start[0] + fraction * (end[0] - start[0]),
        start[1] + fraction * (end[1] - start[1]),
        start[2] + fraction * (end[2] - start[2]),
        start[3] + fraction * (end[3] - start[3]),
    )


@kernel
def is_valid_box(box: BoxLike) -> bool:
    """Return False for a NaN, out-of-range, empty or inverted xyxy box."""
    limit = MAX_COORDINATE_PIXELS
    return bool(-limit < box[0] < box[2] < limit and -limit < box[1] < box[3] < limit)


@kernel
def compute_area(box: Boxes) -> Vector:
    return (box[2] - box[0]) * (box[3] - box[1])


@kernel
def is_overlapping(a: Boxes, b: Boxes) -> Vector:
    """Return whether two valid boxes share any area."""
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


@kernel
def _compute_overlap(a: Boxes, b: Boxes, axis: int) -> Vector:
    return simd.maximum(0.0, simd.minimum(a[axis + 2], b[axis + 2]) - simd.maximum(a[axis], b[axis]))


@kernel
def compute_intersection(a: Boxes, b: Boxes) -> Vector:
    return _compute_overlap(a, b, 0) * _compute_overlap(a, b, 1)


@kernel
def compute_iou(a: Boxes, b: Boxes) -> Vector:
    intersection = compute_intersection(a, b)
    return simd.maximum(0.0, intersection / (compute_area(a) + compute_area(b) - intersection))  # 0 / 0 gives 0


@kernel
def compute_height_iou(a: Boxes, b: Boxes) -> Vector:
    """Return the IoU of the vertical extents, which separates overlapping people at different depths."""
    return _compute_overlap(a, b, 1) / (simd.maximum(a[3], b[3]) - simd.minimum(a[1], b[1]))


@allocating_kernel
def compute_ioa_matrix(boxes: Array, others: Array) -> Array:
    """Return (n, m): the intersection of boxes[i] and others[j] over the area of boxes[i]; 0 for an invalid box."""
    ratios = np.zeros((len(boxes), len(others)))
    for row in range(len(boxes)):
        box = get_box(boxes, row)
        if not is_valid_box(box):
            continue
        for column in range(len(others)):
            other = get_box(others, column)
            if is_valid_box(other):
                ratios[row, column] = compute_intersection(box, other) / compute_area(box)
    return ratios


@kernel
def compute_affine_scale(affine: Array) -> float:
    """Return the factor by which a 2x3 affine scales lengths."""
    return float(abs(affine[0, 0] * affine[1, 1] - affine[0, 1] * affine[1, 0]) ** 0.5)


class BoxTransform(NamedTuple):
    """A camera motion on a cxcywh vector: the affine moves the centre and scales the size. The box stays upright."""

    diagonal: Vector
    off_diagonal: Vector  # multiplies (y, x)
    shift: Vector


@kernel
def create_box_transform(affine: Array) -> BoxTransform:
    scale = compute_affine_scale(affine)
    return BoxTransform(
        diagonal=simd.pack(affine[0, 0], affine[1, 1], scale, scale),
        off_diagonal=simd.pack(affine[0, 1], affine[1, 0], 0.0, 0.0),
        shift=simd.pack(affine[0, 2], affine[1, 2], 0.0, 0.0),
    )


@kernel
def transform_cxcywh(cxcywh: Vector, transform: BoxTransform) -> Vector:
    swapped = simd.pack(cxcywh[1], cxcywh[0], cxcywh[2], cxcywh[3])
    return transform.diagonal * cxcywh + transform.off_diagonal * swapped + transform.shift


@kernel
def transform_velocity(velocity: Vector, transform: BoxTransform) -> Vector:
    """Only the centre's velocity changes."""
    diagonal = simd.pack(transform.diagonal[0], transform.diagonal[1], 1.0, 1.0)
    return transform_cxcywh(velocity, BoxTransform(diagonal, transform.off_diagonal, simd.pack(0.0, 0.0, 0.0, 0.0)))


@kernel
def is_cut_affine(affine: Array) -> bool:
    """Return whether a camera motion, which may be empty, states a hard cut."""
    return bool(len(affine) > 0 and affine[0, 2] == SCENE_CUT_SHIFT_PIXELS)


@kernel
def is_valid_affine(affine: Array) -> bool:
    """Return False for a camera motion that is not finite, or that scales more than a camera can in one frame."""
    linear_norm = abs(affine[0, 0]) + abs(affine[0, 1]) + abs(affine[1, 0]) + abs(affine[1, 1])
    translation_norm = abs(affine[0, 2]) + abs(affine[1, 2])
    return bool(
        compute_affine_scale(affine) > _MIN_AFFINE_SCALE
        and linear_norm < _MAX_AFFINE_LINEAR_NORM
        and translation_norm < MAX_COORDINATE_PIXELS
    )
