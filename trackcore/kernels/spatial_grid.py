"""A uniform grid over xyxy boxes, so that the cost of an overlap query does not grow with the number of boxes."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.geometry import Box, is_overlapping
from trackcore.kernels.jit import allocating_kernel, kernel, noinline_kernel

_MAX_UNSORTED_BOX_COUNT = simd.MAX_BIT_COUNT  # Testing so few boxes is faster than finding their cells.
_MAX_CELLS_PER_BOX = 3
_BOX_INDEX, _CELL_START = range(2)  # the rows of `GridBuffers.indices`


class GridBuffers(NamedTuple):
    """The contents of a grid. Its boxes are sorted by the cell of their top left corner."""

    indices: Array  # the row _BOX_INDEX has each box's row in its table, and _CELL_START each cell's first box
    coordinates: Array  # (4, capacity): x1, y1, x2 and y2


class Grid(NamedTuple):
    """The geometry of a grid."""

    box_count: int
    left: float
    top: float
    columns_per_pixel: float
    rows_per_pixel: float
    max_box_width: float
    max_box_height: float
    column_count: int
    row_count: int


@allocating_kernel
def create_grid_buffers(capacity: int) -> GridBuffers:
    indices = np.empty((2, _MAX_CELLS_PER_BOX * (capacity + 1)), np.uint32)
    return GridBuffers(indices, np.zeros((4, capacity + simd.LANE_COUNT)))


@kernel
def fill_grid(boxes: Array, box_indices: Array, buffers: GridBuffers) -> Grid:
    """Return a grid of boxes[box_indices]. It replaces any other grid in `buffers`."""
    if len(box_indices) > _MAX_UNSORTED_BOX_COUNT:
        return _sort_boxes(boxes, box_indices, buffers)
    for position in range(len(box_indices)):
        _write_box(buffers, position, boxes, box_indices[position])
    return Grid(len(box_indices), 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1, 1)


@kernel
def _write_box(buffers: GridBuffers, position: int, boxes: Array, box_index: int) -> None:
    buffers.indices[_BOX_INDEX, position] = box_index
    for axis in range(4):
        buffers.coordinates[axis, position] = boxes[box_index, axis]


@noinline_kernel
def _sort_boxes(boxes: Array, box_indices: Array, buffers: GridBuffers) -> Grid:
    """A counting sort by cell."""
    grid = _fit_grid(boxes, box_indices)
    cell_count = grid.column_count * grid.row_count
    cell_starts = buffers.indices[_CELL_START]
    cell_starts[: cell_count + 1] = 0
    for box_index in box_indices:
        cell_starts[_get_cell_index(grid, boxes[box_index, 0], boxes[box_index, 1])] += 1
    for cell_index in range(cell_count):
        cell_starts[cell_index + 1] += cell_starts[cell_index]
    for position in range(len(box_indices) - 1, -1, -1):
        box_index = box_indices[position]
        cell_index = _get_cell_index(grid, boxes[box_index, 0], boxes[box_index, 1])
        cell_starts[cell_index] -= 1
        _write_box(buffers, cell_starts[cell_index], boxes, box_index)
    return grid


@kernel
def _fit_grid(boxes: Array, box_indices: Array) -> Grid:
    left = top = np.inf
    right = bottom = -np.inf
    max_width = max_height = 1.0
    for box_index in box_indices:
        left = min(left, boxes[box_index, 0])
        right = max(right, boxes[box_index, 0])
        top = min(top, boxes[box_index, 1])
        bottom = max(bottom, boxes[box_index, 1])
        max_width = max(max_width, boxes[box_index, 2] - boxes[box_index, 0])
        max_height = max(max_height, boxes[box_index, 3] - boxes[box_index, 1])
    row_count = int(min((bottom - top) / max_height, np.sqrt(len(box_indices)))) + 1
    column_count = int(min(4 * (right - left) / max_width, 2 * len(box_indices) / row_count)) + 1
    return Grid(
        box_count=len(box_indices),
        left=left,
        top=top,
        columns_per_pixel=column_count / (right - left + 1),
        rows_per_pixel=row_count / (bottom - top + 1),
        max_box_width=max_width,
        max_box_height=max_height,
        column_count=column_count,
        row_count=row_count,
    )


@kernel
def _get_cell(grid: Grid, x: float, y: float) -> tuple[int, int]:
    """Return the (column, row) of the cell nearest to a point."""
    column = int(min(max(0.0, (x - grid.left) * grid.columns_per_pixel), grid.column_count - 1))
    row = int(min(max(0.0, (y - grid.top) * grid.rows_per_pixel), grid.row_count - 1))
    return column, row


@kernel
def _get_cell_index(grid: Grid, x: float, y: float) -> int:
    column, row = _get_cell(grid, x, y)
    return row * grid.column_count + column


@kernel
def _append_overlaps(buffers: GridBuffers, box: Box, start: int, stop: int, matches: Array, match_count: int) -> int:
    """Test the boxes from `start` to `stop`, at most `simd.MAX_BIT_COUNT`. Returns the new `match_count`."""
    bits = 0
    position = start
    while position < stop:
        others = (
            simd.load(buffers.coordinates, 0, position),
            simd.load(buffers.coordinates, 1, position),
            simd.load(buffers.coordinates, 2, position),
            simd.load(buffers.coordinates, 3, position),
        )
        bits |= simd.to_bits(is_overlapping(box, others)) << (position - start)
        position += simd.LANE_COUNT
    bits &= (1 << (stop - start)) - 1
    while bits:
        # An unsigned index needs no test for a negative value.
        matches[np.uint64(match_count)] = buffers.indices[
            _BOX_INDEX, np.uint64(start + simd.count_trailing_zeros(bits))
        ]
        match_count += 1
        bits &= bits - 1
    return match_count


@kernel
def query_grid(grid: Grid, buffers: GridBuffers, box: Box, matches: Array) -> int:
    """Write the indices of the boxes that overlap `box` to `matches`, and return their count."""
    if grid.box_count <= _MAX_UNSORTED_BOX_COUNT:
        return _append_overlaps(buffers, box, 0, grid.box_count, matches, 0)
    first_column, first_row = _get_cell(grid, box[0] - grid.max_box_width, box[1] - grid.max_box_height)
    last_column, last_row = _get_cell(grid, box[2], box[3])
    match_count = 0
    for row in range(first_row, last_row + 1):
        row_offset = row * grid.column_count
        start = int(buffers.indices[_CELL_START, row_offset + first_column])
        row_stop = int(buffers.indices[_CELL_START, row_offset + last_column + 1])
        while start < row_stop:
            stop = min(start + simd.MAX_BIT_COUNT, row_stop)
            match_count = _append_overlaps(buffers, box, start, stop, matches, match_count)
            start = stop
    return match_count
