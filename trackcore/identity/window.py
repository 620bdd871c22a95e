"""A window of measurements, its partition into trajectories, and the cost of changing that partition."""

from typing import NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.trajectory import (
    FILTER_DTYPE,
    MAX_CANDIDATE_COUNT,
    NONE,
    add_measurement,
    compute_ending_cost,
    copy_filter,
)
from trackcore.kernels.jit import Record, kernel, noinline_kernel

ALL_CAMERAS = -1
MARKED = -2
MAX_PARTNER_COUNT = MAX_CANDIDATE_COUNT + 2

_CURSOR_DTYPE = np.dtype([
    ("first_index", "i8"),  # earlier measurements are already in `filters`
    ("visit", "i8"),  # the number of costs computed so far
    ("move", "i8"),  # the number of moves so far
])  # fmt: skip


class Window(NamedTuple):
    """Trajectories are indices, of which the first `len(priors)` have a decided past.

    The search moves through the slots in order. What lies before its cursor is summarised in `filters`.
    """

    measurements: Array  # MEASUREMENT_DTYPE
    priors: Array  # FILTER_DTYPE
    filters: Array  # FILTER_DTYPE, for each trajectory
    heads: Array  # each trajectory's first measurement from the cursor on, or NONE
    change_moves: Array  # for each trajectory, the number of the move that last changed it
    cursor: Array  # one _CURSOR_DTYPE row
    scratch: Array  # one FILTER_DTYPE row
    config: Array  # one TrajectoryConfig record
    last_slot: int


class Selection(NamedTuple):
    """It cuts each trajectory into a selected part, which starts at the cursor's slot or later, and a fixed part."""

    last_slot: int
    camera: int  # or ALL_CAMERAS, or MARKED for the measurements with `is_marked`


def create_window(measurements: Array, priors: Array, config: Array) -> Window:
    """`measurements["trajectory"]` is the initial solution, in which a trajectory has one row per slot and camera."""
    trajectory_count = len(priors) + len(measurements) + 1
    return Window(
        measurements,
        priors,
        filters=np.zeros(trajectory_count, FILTER_DTYPE),
        heads=np.empty(trajectory_count, np.int64),
        change_moves=np.zeros(trajectory_count, np.int64),
        cursor=np.zeros(1, _CURSOR_DTYPE),
        scratch=np.zeros(1, FILTER_DTYPE),
        config=config,
        last_slot=int(measurements["slot"][-1]),
    )


@noinline_kernel
def link_measurements(window: Window) -> None:
    for trajectory in range(len(window.heads)):
        window.heads[trajectory] = NONE
    for index in range(len(window.measurements) - 1, window.cursor[0].first_index - 1, -1):
        measurement = window.measurements[index]
        measurement.next = window.heads[measurement.trajectory]
        window.heads[measurement.trajectory] = index


@noinline_kernel
def rewind_cursor(window: Window) -> None:
    for trajectory in range(len(window.filters)):
        window.filters[trajectory].scale = 0.0
    for trajectory in range(len(window.priors)):
        copy_filter(window.filters[trajectory], window.priors[trajectory])
    window.cursor[0].first_index = 0
    link_measurements(window)


@noinline_kernel
def advance_cursor(window: Window, slot: int) -> None:
    """Apply the measurements before `slot` to their trajectories' filters."""
    cursor = window.cursor[0]
    while cursor.first_index < len(window.measurements) and window.measurements[cursor.first_index].slot < slot:
        measurement = window.measurements[cursor.first_index]
        add_measurement(window.filters[measurement.trajectory], measurement, window.config[0])
        window.heads[measurement.trajectory] = measurement.next
        cursor.first_index += 1


@kernel
def is_selected(measurement: Record, selection: Selection) -> bool:
    if selection.camera == MARKED:
        return bool(measurement.is_marked)
    return bool(measurement.slot <= selection.last_slot and selection.camera in (ALL_CAMERAS, measurement.camera))


@kernel
def find_selected(measurements: Array, index: int, selection: Selection) -> int:
    """Return the trajectory's first selected measurement from `index` on, or NONE."""
    while index != NONE and not is_selected(measurements[index], selection):
        index = measurements[index].next
    return index


@kernel
def _find_fixed(measurements: Array, index: int, selection: Selection) -> int:
    while index != NONE and is_selected(measurements[index], selection):
        index = measurements[index].next
    return index


@kernel
def has_fixed_part(window: Window, trajectory: int, selection: Selection) -> bool:
    has_past = window.filters[trajectory].scale > 0
    return bool(has_past or _find_fixed(window.measurements, window.heads[trajectory], selection) != NONE)


@kernel
def _compute_identity_gain(window: Window, index: int, trajectory: int) -> float:
    """Return the gain from the camera's track ID and from appearance. Earlier members share the `visit` mark."""
    measurement = window.measurements[index]
    if measurement.previous == NONE:
        is_continued = trajectory != NONE and measurement.previous_trajectory == trajectory
    elif measurement.previous < window.cursor[0].first_index:
        is_continued = window.measurements[measurement.previous].trajectory == trajectory
    else:
        is_continued = window.measurements[measurement.previous].visit == measurement.visit
    gain = measurement.continuity_gain if is_continued else 0.0
    for rank in range(MAX_CANDIDATE_COUNT):
        if measurement.appearance_trajectories[rank] == trajectory:
            gain += measurement.appearance_gains[rank]
    return float(gain)


@noinline_kernel
def compute_cost(window: Window, fixed: int, selected: int, selection: Selection) -> float:
    """Return the cost, from the cursor on, of one trajectory's fixed part plus another's selected part.

    Either trajectory may be NONE.
    """
    measurements = window.measurements
    config = window.config[0]
    cursor = window.cursor[0]
    cursor.visit += 1
    state = window.scratch[0]
    state.scale = 0.0
    next_fixed = NONE
    if fixed != NONE:
        copy_filter(state, window.filters[fixed])
        next_fixed = _find_fixed(measurements, window.heads[fixed], selection)
    next_selected = NONE if selected == NONE else find_selected(measurements, window.heads[selected], selection)
    cost = 0.0
    while next_fixed != NONE or next_selected != NONE:
        if next_selected == NONE or NONE < next_fixed < next_selected:
            index = next_fixed
            next_fixed = _find_fixed(measurements, measurements[index].next, selection)
        else:
            index = next_selected
            next_selected = find_selected(measurements, measurements[index].next, selection)
        measurements[index].visit = cursor.visit
        cost += add_measurement(state, measurements[index], config) - _compute_identity_gain(window, index, fixed)
    return cost + compute_ending_cost(state, window.last_slot, config)


@noinline_kernel
def list_partners(window: Window, index: int, partners: Array) -> int:
    """List the distinct trajectories that a part which starts at `index` may join, its own first. Return the count."""
    measurement = window.measurements[index]
    partners[0] = measurement.trajectory
    count = 1
    for rank in range(MAX_CANDIDATE_COUNT + 1):
        if rank < MAX_CANDIDATE_COUNT:
            partner = measurement.candidates[rank]
        elif measurement.previous == NONE:
            partner = measurement.previous_trajectory
        else:
            partner = window.measurements[measurement.previous].trajectory
        is_new = partner != NONE
        for listed in range(count):
            is_new &= partners[listed] != partner
        if is_new:
            partners[count] = partner
            count += 1
    return count
