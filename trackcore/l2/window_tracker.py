"""The `window` refiner: WindowTracker, as its paper describes it."""

import math

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import SnapshotError
from trackcore.kernels.assignment import EDGE_DTYPE, insert_top_k_edge, solve_assignment
from trackcore.kernels.clock import CLOCK_DTYPE, advance_clock, initialize_clock, is_valid_clock
from trackcore.kernels.geometry import compute_iou, get_box
from trackcore.kernels.jit import allocating_kernel, kernel
from trackcore.kernels.spatial_grid import create_grid_buffers, fill_grid, query_grid
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TrackerConfig
from trackcore.l2.config import LinkerConfig
from trackcore.l2.pending_frames import DEFAULT_FPS, PendingFrames, check_tracks, get_tracker_fps
from trackcore.snapshots.header import Count, Snapshot, check_header, create_header, translate_snapshot_errors
from trackcore.snapshots.tables import deserialize_table, serialize_table
from trackcore.tracks import TRACKS_DTYPE, Tracks
from trackcore.validation import to_timestamp

_MAX_CANDIDATES_PER_BOX = 16
_NO_ID = 0


@allocating_kernel
def match_by_overlap(boxes: Array, others: Array) -> Array:
    """Return each box's match among `others`, or -1, for the highest total IoU."""
    buffers = create_grid_buffers(len(others))
    grid = fill_grid(others, np.arange(len(others), dtype=np.int32), buffers)
    edges = np.empty(len(boxes) * _MAX_CANDIDATES_PER_BOX, EDGE_DTYPE)
    candidates = np.empty(len(others), np.int32)
    edge_count = 0
    for row in range(len(boxes)):
        box = get_box(boxes, row)
        row_start = edge_count
        for column in candidates[: query_grid(grid, buffers, box, candidates)]:
            iou = compute_iou(box, get_box(others, column))
            _, edge_count = insert_top_k_edge(edges, row_start, edge_count, _MAX_CANDIDATES_PER_BOX, row, column, iou)
    return solve_assignment(edges[:edge_count], len(boxes), len(others))


@kernel
def _advance_clock(clocks: Array, timestamp: float, max_age: float) -> tuple[float, float]:
    """Return the time before and after the step."""
    previous_time = clocks[0].now
    advance_clock(clocks[0], timestamp, max_age)
    return previous_time, clocks[0].now


class WindowTracker:
    """A `TrackRefiner`. Once per window, a second tracker gets the best box of each L1 ID, and its IDs replace L1's.

    The paper does not cover a box that overlaps none of the second tracker's. Here it keeps the last ID of its L1
    track, unless another box of the frame has that ID; otherwise it gets a new ID. The second tracker's maximum age
    is counted in windows, so an ID that was absent for more than `config.relink_time` seconds is also replaced.
    """

    mode = "window"

    def __init__(
        self, tracker_config: TrackerConfig, config: LinkerConfig, fps: float | None = None, first_id: int = 1
    ) -> None:
        self._config = config
        self._fps = fps
        self._tracker = BoxTracker(tracker_config, first_id=first_id)  # one window is one frame to it
        self._clocks = self._create_clocks()
        self._pending_frames = PendingFrames()
        self._pending_tables: list[Array] = []
        self._id_by_l1_id: dict[int, int] = {}  # for the L1 tracks of the last window
        self._last_output_time_by_id: dict[int, float] = {}
        self.correction_count = 0

    def _create_clocks(self) -> Array:
        clocks = np.zeros(1, CLOCK_DTYPE)
        initialize_clock(clocks, DEFAULT_FPS if self._fps is None else self._fps)
        return clocks

    @property
    def next_id(self) -> int:
        return self._tracker.next_id

    @property
    def pending_count(self) -> int:
        return len(self._pending_tables)

    def update(self, tracks: Tracks) -> list[Tracks]:
        check_tracks(tracks)
        if self._fps is None and self._clocks["now"].item() == 0:
            initialize_clock(self._clocks, get_tracker_fps(tracks))
        self._pending_frames.append(tracks)
        self._pending_tables.append(tracks.table.copy())
        return self.flush() if self.pending_count >= self._config.window_size else []

    def flush(self, until: float | None = None) -> list[Tracks]:
        if not self._pending_tables:
            return []
        if until is not None and to_timestamp(until) - self._pending_frames.get_timestamp(-1) < self._config.lag:
            return []
        tables = self._pending_tables
        rows = np.concatenate(tables)
        rows = rows[np.lexsort((-rows["score"], rows["id"]))]
        best_rows = rows[np.unique(rows["id"], return_index=True)[1]]
        detections = np.column_stack([best_rows["box"], best_rows["score"], best_rows["label"]]).astype(np.float32)
        observations = self._tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan).observations
        assert observations is not None
        self._pending_tables = []
        self._discard_unused_ids(best_rows["id"].tolist())
        reference_boxes = observations.table["box"].copy()
        reference_ids = np.append(observations.table["id"], _NO_ID)  # so that a match of -1 selects _NO_ID
        return [self._assign_ids(table, reference_boxes, reference_ids) for table in tables]

    def _discard_unused_ids(self, l1_ids: list[int]) -> None:
        self._id_by_l1_id = {l1_id: self._id_by_l1_id[l1_id] for l1_id in l1_ids if l1_id in self._id_by_l1_id}
        used_ids = {*self._id_by_l1_id.values(), *self._tracker.active_tracks["id"].tolist()}
        for track_id in self._last_output_time_by_id.keys() - used_ids:
            del self._last_output_time_by_id[track_id]

    def _assign_ids(self, table: Array, reference_boxes: Array, reference_ids: Array) -> Tracks:
        relink_time = self._config.relink_time
        previous_time, time = _advance_clock(self._clocks, self._pending_frames.get_timestamp(0), relink_time)
        l1_ids = table["id"].copy()
        track_ids = reference_ids[match_by_overlap(table["box"].astype(np.float32), reference_boxes)].tolist()
        for row, l1_id in enumerate(l1_ids.tolist()):
            previous_id = self._id_by_l1_id.get(l1_id, _NO_ID)
            track_id = track_ids[row]
            if track_id == _NO_ID:
                # Unmatched rows still hold _NO_ID, so a track without a previous ID is also found in the list.
                track_id = self._tracker.allocate_id() if previous_id in track_ids else previous_id
            if previous_time - self._last_output_time_by_id.get(track_id, previous_time) > relink_time:
                track_id = self._replace_id(track_id, reference_ids)
            if previous_id not in (_NO_ID, track_id):
                self.correction_count += 1
            track_ids[row] = track_id
            self._id_by_l1_id[l1_id] = track_id
            self._last_output_time_by_id[track_id] = time
        table["id"] = track_ids
        return self._pending_frames.pop_tracks(table, l1_ids)

    def _replace_id(self, expired_id: int, reference_ids: Array) -> int:
        new_id = self._tracker.allocate_id()
        for ids in (reference_ids, self._tracker.active_tracks["id"]):
            ids[ids == expired_id] = new_id
        return new_id

    def clear_embeddings(self) -> None:
        """This refiner holds none."""

    def snapshot(self) -> Snapshot:
        return create_header("refiner", self.mode) | {
            "tracker_state": self._tracker.snapshot(),
            "clock": serialize_table(self._clocks),
            "tables": [serialize_table(table) for table in self._pending_tables],
            "pending": self._pending_frames.snapshot(),
            "id_by_l1_id": [list(item) for item in self._id_by_l1_id.items()],
            "last_output_times": [list(item) for item in self._last_output_time_by_id.items()],
        }

    def restore(self, snapshot: Snapshot) -> None:
        check_header(snapshot, "refiner", self.mode)
        with translate_snapshot_errors("refiner"):
            clocks = self._create_clocks()
            if snapshot["clock"] is not None:
                clocks = deserialize_table(snapshot["clock"], CLOCK_DTYPE, row_count=1)
            if not is_valid_clock(clocks[0]):
                raise SnapshotError(f"invalid refiner snapshot: clock={clocks[0]}")
            tables = [deserialize_table(table, TRACKS_DTYPE) for table in snapshot["tables"]]
            pending_frames = PendingFrames.from_snapshot(snapshot["pending"], len(tables))
            id_by_l1_id = dict(msgspec.convert(snapshot["id_by_l1_id"], list[tuple[Count, Count]]))
            last_output_times = dict(msgspec.convert(snapshot["last_output_times"], list[tuple[Count, float]]))
            self._tracker.restore(snapshot["tracker_state"])
        self._clocks = clocks
        self._pending_tables = tables
        self._pending_frames = pending_frames
        self._id_by_l1_id = id_by_l1_id
        self._last_output_time_by_id = last_output_times
