"""Multi-frame, multi-camera data association: partition a window's measurements into trajectories of least cost.

This is a multidimensional assignment problem, solved by local search. A move selects some slots and cameras, which cuts
each trajectory into a fixed and a selected part, and then pairs those parts again with the Hungarian method.
"""

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.candidates import find_candidates
from trackcore.identity.trajectory import NONE
from trackcore.identity.window import (
    ALL_CAMERAS,
    MARKED,
    MAX_PARTNER_COUNT,
    Selection,
    Window,
    advance_cursor,
    compute_cost,
    find_selected,
    has_fixed_part,
    link_measurements,
    list_partners,
    rewind_cursor,
)
from trackcore.kernels.assignment import EDGE_DTYPE, UNMATCHED, solve_assignment
from trackcore.kernels.jit import allocating_kernel, kernel, noinline_kernel

_MAX_PASS_COUNT = 3
_INERTIA_GAIN = 1e-6  # breaks ties in favour of the current pairing


def optimize_window(window: Window, first_new_slot: int) -> None:
    """Improve `measurements["trajectory"]` until no move helps, or for _MAX_PASS_COUNT passes.

    The measurements need their candidates. Those before `first_new_slot` were optimised by an earlier window.
    """
    measurements = window.measurements
    slots = np.unique(measurements["slot"])
    by_camera = np.argsort(measurements["camera"], kind="stable")
    camera_starts = np.flatnonzero(np.diff(measurements["camera"][by_camera], prepend=-1, append=-1))
    first_move = 0
    for pass_index in range(_MAX_PASS_COUNT):
        if pass_index > 0:
            find_candidates(window)
        next_first_move = int(window.cursor["move"][0]) + 1
        _run_pass(window, slots, by_camera, camera_starts, first_move, first_new_slot)
        first_move = next_first_move
        if window.change_moves.max() < first_move:
            break


@allocating_kernel
def _run_pass(
    window: Window, slots: Array, by_camera: Array, camera_starts: Array, first_move: int, first_new_slot: int
) -> None:
    """Moves consider only the trajectories that have changed since move number `first_move`; all of them for 0."""
    partners = np.empty(MAX_PARTNER_COUNT, np.int64)
    rewind_cursor(window)
    for slot in slots:
        advance_cursor(window, slot)
        _merge_trajectories(window, slot, first_move, partners)
        first_camera_move = first_move if slot >= first_new_slot else max(first_move, 1)
        for last_slot in np.unique(np.array([slot, window.last_slot])):
            for group in range(len(camera_starts) - 1):
                indices = by_camera[camera_starts[group] : camera_starts[group + 1]]
                selection = Selection(last_slot, window.measurements[indices[0]].camera)
                _pair_parts(window, indices, selection, first_camera_move, partners)
            _pair_parts(window, by_camera, Selection(last_slot, ALL_CAMERAS), first_move, partners)


@noinline_kernel
def _find_movable_parts(
    window: Window, indices: Array, selection: Selection, first_move: int, partners: Array, part_starts: Array
) -> int:
    """List the first measurement of each selected part that has a changed partner. Return their count."""
    count = 0
    for index in indices:
        measurement = window.measurements[index]
        is_ahead = index >= window.cursor[0].first_index and measurement.slot <= selection.last_slot
        if is_ahead and index == find_selected(window.measurements, window.heads[measurement.trajectory], selection):
            for rank in range(list_partners(window, index, partners)):
                if window.change_moves[partners[rank]] >= first_move:
                    part_starts[count] = index
                    count += 1
                    break
    return count


@allocating_kernel
def _pair_parts(window: Window, indices: Array, selection: Selection, first_move: int, partners: Array) -> None:
    """One move. `indices` includes the selected measurements."""
    window.cursor[0].move += 1
    part_starts = np.empty(len(indices), np.int64)
    part_starts = part_starts[: _find_movable_parts(window, indices, selection, first_move, partners, part_starts)]
    if len(part_starts) == 0:
        return
    edges = np.empty(len(part_starts) * MAX_PARTNER_COUNT, EDGE_DTYPE)
    fixed_costs = np.empty(len(edges))
    column_trajectories = np.empty(len(edges), np.int64)
    is_movable = np.zeros(len(window.heads), np.bool_)
    columns = np.full(len(window.heads), NONE, np.int32)
    edge_count, column_count = _compute_gains(
        window, part_starts, selection, partners, is_movable, columns, column_trajectories, fixed_costs, edges
    )
    matches = solve_assignment(edges[:edge_count], len(part_starts), column_count)
    destinations = np.array([NONE if match == UNMATCHED else column_trajectories[match] for match in matches])
    _move_parts(window, part_starts, destinations, selection)


@noinline_kernel
def _compute_gains(
    window: Window,
    part_starts: Array,
    selection: Selection,
    partners: Array,
    is_movable: Array,
    columns: Array,
    column_trajectories: Array,
    fixed_costs: Array,
    edges: Array,
) -> tuple[int, int]:
    """Fill `edges` with what joining each selected part (a row) to a fixed part (a column) saves.

    Returns the numbers of edges and of columns.
    """
    measurements = window.measurements
    for index in part_starts:
        is_movable[measurements[index].trajectory] = True
    edge_count = 0
    column_count = 0
    for row, index in enumerate(part_starts):
        trajectory = measurements[index].trajectory
        alone_cost = compute_cost(window, NONE, trajectory, selection)
        for rank in range(list_partners(window, index, partners)):
            partner = partners[rank]
            has_vacancy = is_movable[partner] or find_selected(measurements, window.heads[partner], selection) == NONE
            if not (has_vacancy and has_fixed_part(window, partner, selection)):
                continue
            if columns[partner] == NONE:
                columns[partner] = column_count
                column_trajectories[column_count] = partner
                fixed_costs[column_count] = compute_cost(window, partner, NONE, selection)
                column_count += 1
            gain = alone_cost + fixed_costs[columns[partner]] - compute_cost(window, partner, trajectory, selection)
            if gain > 0:
                edges[edge_count].row = row
                edges[edge_count].column = columns[partner]
                edges[edge_count].affinity = gain + (_INERTIA_GAIN if partner == trajectory else 0.0)
                edge_count += 1
    return edge_count, column_count


@noinline_kernel
def _move_parts(window: Window, part_starts: Array, destinations: Array, selection: Selection) -> None:
    """Move each selected part to its destination trajectory, or to a new one for NONE."""
    measurements = window.measurements
    has_changed = False
    unused = 0
    for row, index in enumerate(part_starts):
        source = measurements[index].trajectory
        destination = destinations[row]
        if destination == NONE and has_fixed_part(window, source, selection):
            while window.heads[unused] != NONE or window.filters[unused].scale > 0:
                unused += 1
            destination = unused
            unused += 1
        if destination not in (NONE, source):
            has_changed = True
            window.change_moves[source] = window.cursor[0].move
            window.change_moves[destination] = window.cursor[0].move
            while index != NONE:
                measurements[index].trajectory = destination
                index = find_selected(measurements, measurements[index].next, selection)
    if has_changed:
        link_measurements(window)


@kernel
def _mark_mergeable(window: Window, source: int, destination: int) -> bool:
    """Mark the measurements of `source`, except where `destination` has that slot and camera. Return whether any."""
    measurements = window.measurements
    occupant = window.heads[destination]
    index = window.heads[source]
    has_marks = False
    while index != NONE:
        cell = measurements[index].slot, measurements[index].camera
        while occupant != NONE and (measurements[occupant].slot, measurements[occupant].camera) < cell:
            occupant = measurements[occupant].next
        is_vacant = occupant == NONE or (measurements[occupant].slot, measurements[occupant].camera) != cell
        measurements[index].is_marked = is_vacant
        has_marks |= is_vacant
        index = measurements[index].next
    return has_marks


@noinline_kernel
def _merge_trajectories(window: Window, slot: int, first_move: int, partners: Array) -> None:
    """Merge trajectories that hold different cameras' views of one person, from `slot` on."""
    measurements = window.measurements
    selection = Selection(window.last_slot, MARKED)
    window.cursor[0].move += 1
    for source in range(len(window.heads)):
        if window.heads[source] == NONE or measurements[window.heads[source]].slot != slot:
            continue
        for rank in range(1, list_partners(window, window.heads[source], partners)):
            partner = partners[rank]
            if max(window.change_moves[source], window.change_moves[partner]) < first_move:
                continue
            gain = 0.0
            if _mark_mergeable(window, source, partner) and has_fixed_part(window, partner, selection):
                gain += compute_cost(window, source, source, selection) - compute_cost(window, source, NONE, selection)
                gain += compute_cost(window, partner, NONE, selection)
                gain -= compute_cost(window, partner, source, selection)
            index = window.heads[source]
            while index != NONE:
                if gain > _INERTIA_GAIN and measurements[index].is_marked:
                    measurements[index].trajectory = partner
                measurements[index].is_marked = False
                index = measurements[index].next
            if gain > _INERTIA_GAIN:
                window.change_moves[source] = window.cursor[0].move
                window.change_moves[partner] = window.cursor[0].move
                link_measurements(window)
                break


@allocating_kernel
def compute_margins(window: Window, indices: Array) -> Array:
    """Return by how much the cost rises if a measurement has the next best trajectory. `indices` is ascending.

    The (n, 2) result has the margins of the measurement alone, and of its trajectory from that slot on. The
    alternatives are to detach that part, or to exchange it with a partner's. It moves the cursor.
    """
    margins = np.full((len(indices), 2), np.inf)
    partners = np.empty(MAX_PARTNER_COUNT, np.int64)
    rewind_cursor(window)
    for row, index in enumerate(indices):
        measurement = window.measurements[index]
        advance_cursor(window, measurement.slot)
        own = measurement.trajectory
        selections = Selection(measurement.slot, measurement.camera), Selection(window.last_slot, ALL_CAMERAS)
        for column, selection in enumerate(selections):
            own_cost = compute_cost(window, own, own, selection)
            if has_fixed_part(window, own, selection):
                detached_cost = compute_cost(window, own, NONE, selection) + compute_cost(window, NONE, own, selection)
                margins[row, column] = detached_cost - own_cost
            for partner in partners[1 : list_partners(window, index, partners)]:
                if has_fixed_part(window, partner, selection):
                    change = compute_cost(window, own, partner, selection) - own_cost
                    change += compute_cost(window, partner, own, selection)
                    change -= compute_cost(window, partner, partner, selection)
                    margins[row, column] = min(margins[row, column], change)
    return margins
