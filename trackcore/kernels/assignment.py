"""Maximum-weight matching on a sparse bipartite graph, by shortest augmenting paths (Jonker and Volgenant)."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels import simd
from trackcore.kernels.jit import Record, allocating_kernel, kernel

UNMATCHED = -1

# Search steps. Only thousands of boxes in one pile use up the budget; the remaining rows then get short searches.
_STEP_BUDGET = 50_000_000
_MIN_STEPS_PER_ROW = 200

EDGE_DTYPE = np.dtype([("row", "i4"), ("column", "i4"), ("affinity", "f8")], align=True)

ROW_DTYPE = np.dtype([
    ("edge_start", "i4"),  # the row's edges are edges[edge_start:edge_stop]
    ("edge_stop", "i4"),
    ("matched_column", "i4"),
    ("best_column", "i4"),  # of its edge with the highest affinity, if that is positive
    ("dual", "f8"),
])  # fmt: skip

COLUMN_DTYPE = np.dtype([
    ("matched_row", "i4"),
    ("predecessor", "i4"),  # the row before it on the shortest path; bitwise inverted once `distance` is final
    ("dual", "f8"),
    ("distance", "f8"),
])  # fmt: skip


@kernel
def insert_top_k_edge(
    edges: Array, row_start: int, edge_count: int, max_row_edges: int, row: int, column: int, affinity: float
) -> tuple[int, int]:
    """Add an edge to the row that occupies edges[row_start:edge_count], keeping its `max_row_edges` best above 0.

    The limit bounds the solver's time on many overlapping boxes. Returns the edge's index, or -1 if it was not kept,
    and the new `edge_count`.
    """
    index = edge_count
    if edge_count - row_start < max_row_edges:
        edge_count += affinity > 0  # A branch would often be mispredicted, and wait for `affinity`.
    else:
        index = row_start
        min_affinity = edges[row_start].affinity
        for other_index in range(row_start + 1, edge_count):
            if edges[other_index].affinity < min_affinity:
                index = other_index
                min_affinity = edges[other_index].affinity
        if not affinity > min_affinity:
            return -1, edge_count
    edge = edges[index]
    edge.row = row
    edge.column = column
    edge.affinity = affinity
    return index if index < edge_count else -1, edge_count


@allocating_kernel
def solve_assignment(edges: Array, row_count: int, column_count: int) -> Array:
    """`solve_assignment_in_place` with its own buffers. Returns each row's column, or UNMATCHED."""
    rows = np.empty(row_count, ROW_DTYPE)
    solve_assignment_in_place(edges, rows, np.empty(column_count, COLUMN_DTYPE), np.empty(column_count, np.int32))
    return rows["matched_column"]


@kernel
def solve_assignment_in_place(edges: Array, rows: Array, columns: Array, visited: Array) -> None:
    """Set `matched_column` in `rows` and `matched_row` in `columns` to maximize the total affinity.

    An unmatched row contributes 0. In `edges`, the edges of one row must be adjacent. `visited` is a scratch buffer
    with one int32 per column.
    """
    row: Record
    column: Record
    for row in rows:
        row.edge_start = 0
        row.edge_stop = 0
        row.matched_column = UNMATCHED
        row.best_column = UNMATCHED
        row.dual = 0.0
    for column in columns:
        column.matched_row = UNMATCHED
        column.predecessor = 0
        column.dual = 0.0
        column.distance = np.inf
    for edge_index in range(len(edges)):
        edge = edges[edge_index]
        row = rows[np.uint32(edge.row)]
        # Products replace branches, which would often be mispredicted.
        row.edge_start += edge_index * (row.edge_stop == 0)
        row.edge_stop = edge_index + 1
        row.best_column += (edge.column - row.best_column) * (edge.affinity > -row.dual)
        row.dual = simd.minimum(row.dual, -edge.affinity)
    remaining_steps = _STEP_BUDGET
    for source_row in range(len(rows)):
        row = rows[source_row]
        if row.best_column == UNMATCHED:
            continue
        column = columns[np.uint32(row.best_column)]
        if column.matched_row == UNMATCHED:  # The search would end here at once, and with this dual.
            column.matched_row = source_row
            row.matched_column = row.best_column
        else:
            row.dual = 0.0
            max_steps = max(remaining_steps, _MIN_STEPS_PER_ROW)
            remaining_steps -= _augment_from_row(edges, rows, columns, visited, source_row, max_steps)


@kernel
def _augment_from_row(
    edges: Array, rows: Array, columns: Array, visited: Array, source_row: int, max_steps: int
) -> int:
    """Run Dijkstra's search over reduced costs, then update the duals and flip the matching along the path.

    The path ends at a free column, or at a row that releases its column. visited[:final_count] are the columns whose
    distance is final, and visited[final_count:visited_count] is the frontier.

    Returns the number of search steps. After `max_steps`, the row stays unmatched and nothing changes.
    """
    step_count = 0
    final_count = 0
    visited_count = 0
    current_row = source_row
    distance = 0.0
    released_row = source_row
    release_distance = np.inf
    free_column = UNMATCHED
    while True:
        row = rows[current_row]
        if distance - row.dual < release_distance:
            released_row = current_row
            release_distance = distance - row.dual
        for edge_index in range(row.edge_start, row.edge_stop):
            edge = edges[edge_index]
            column = columns[edge.column]
            path_distance = distance - edge.affinity - row.dual - column.dual
            if column.predecessor >= 0 and path_distance < column.distance:
                if column.distance == np.inf:
                    visited[visited_count] = edge.column
                    visited_count += 1
                column.distance = path_distance
                column.predecessor = current_row
        nearest_index = -1
        distance = release_distance
        for index in range(final_count, visited_count):
            column = columns[visited[index]]
            # On a tie a free column ends the search, which keeps the time quadratic for identical boxes.
            if column.distance < distance or (column.distance == distance and column.matched_row < 0):
                nearest_index = index
                distance = column.distance
        if nearest_index < 0:
            break
        visited[final_count], visited[nearest_index] = visited[nearest_index], visited[final_count]
        column = columns[visited[final_count]]
        column.predecessor = ~column.predecessor
        if column.matched_row < 0:
            free_column = visited[final_count]
            break
        current_row = column.matched_row
        final_count += 1
        step_count += visited_count - final_count + row.edge_stop - row.edge_start
        if step_count > max_steps:
            _reset_search(columns, visited, visited_count)
            return step_count

    rows[source_row].dual += distance
    for index in range(final_count):
        column = columns[visited[index]]
        rows[column.matched_row].dual += distance - column.distance
        column.dual -= distance - column.distance
    if free_column < 0:
        free_column = rows[released_row].matched_column
        rows[released_row].matched_column = UNMATCHED
    while free_column >= 0:
        path_row = ~columns[free_column].predecessor
        columns[free_column].matched_row = path_row
        free_column, rows[path_row].matched_column = rows[path_row].matched_column, free_column
    _reset_search(columns, visited, visited_count)
    return step_count


@kernel
def _reset_search(columns: Array, visited: Array, visited_count: int) -> None:
    for index in range(visited_count):
        column = columns[visited[index]]
        column.distance = np.inf
        column.predecessor = 0
