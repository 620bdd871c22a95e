"""The `link` refiner: relinks tracklets, smooths boxes and interpolates gaps, within a fixed lag."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError, SnapshotError
from trackcore.kernels.clock import initialize_clock
from trackcore.kernels.jit import compile_unchecked, kernel
from trackcore.kernels.records import to_records
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION
from trackcore.l2.config import LinkerConfig
from trackcore.l2.output import OUTPUT_FULL, count_due_frames, publish_frame
from trackcore.l2.pending_frames import DEFAULT_FPS, PendingFrames, check_tracks
from trackcore.l2.state import (
    FRAME_DTYPE,
    LINKER_STATE_DTYPE,
    NO_INDEX,
    TRACKLET_DTYPE,
    TRACKLET_POINT_DTYPE,
    find_invalid_field,
)
from trackcore.l2.tracklets import add_frame, compact_tables, find_invalid_observation
from trackcore.snapshots.header import Snapshot, check_header, create_header, translate_snapshot_errors
from trackcore.snapshots.tables import deserialize_matrix, deserialize_table, resize_table, serialize_table
from trackcore.tracks import OBSERVATION_DTYPE, TRACKS_DTYPE, Tracks
from trackcore.validation import to_timestamp
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH

_MIN_OUTPUT_BLOCK_ROWS = 256
_PRIOR_NOISE_SAMPLE_COUNT = 10  # the weight of the initial noise scales

# Error codes of `_try_add_frame`.
_INVALID_OBSERVATIONS = -1
_FRAMES_OVERDUE = -2
_CAPACITY_EXCEEDED = -3


@kernel
def _try_add_frame(
    states: Array,
    frames: Array,
    points: Array,
    tracklets: Array,
    tracklet_embeddings: Array,
    configs: Array,
    observations: Array,
    embeddings: Array,
    affine: Array,
    distance_scale: float,
    timestamp: float,
) -> int:
    """Add a frame and return the number of frames now due, or return an error code without adding it."""
    state = states[0]
    if find_invalid_observation(observations) != NO_INDEX:
        return _INVALID_OBSERVATIONS
    if embeddings.size:
        state.distance_scale = distance_scale
    if count_due_frames(states, frames, configs, timestamp):
        return _FRAMES_OVERDUE
    if (
        state.frame_count == len(frames)
        or state.point_count + len(observations) > len(points)
        or state.tracklet_count + len(observations) > len(tracklets)
        or (embeddings.size and embeddings.shape[1] != tracklet_embeddings.shape[1])
    ):
        return _CAPACITY_EXCEEDED
    config = configs[0]
    add_frame(
        state, frames, points, tracklets, tracklet_embeddings, config, observations, embeddings, affine, timestamp
    )
    return count_due_frames(states, frames, configs, math.nan)


@cache
def _compile_kernels() -> tuple[Callable[..., int], Callable[..., int]]:
    """Return `_try_add_frame` and `publish_frame` without type dispatch, which would cost microseconds per call."""
    tables = (
        np.zeros(1, LINKER_STATE_DTYPE),
        np.zeros(0, FRAME_DTYPE),
        np.zeros(0, TRACKLET_POINT_DTYPE),
        np.zeros(0, TRACKLET_DTYPE),
        np.zeros((0, 0), np.float32),
        to_records([LinkerConfig()]),
    )
    return (
        compile_unchecked(_try_add_frame, *tables, np.zeros(0, OBSERVATION_DTYPE), NO_EMBEDDINGS, NO_MOTION, 1.0, 0.0),
        compile_unchecked(publish_frame, *tables, np.zeros(0, TRACKS_DTYPE), np.zeros(0, np.int64), 0),
    )


def _grow_table(table: Array, required_row_count: int) -> Array:
    """Return `table`, or a larger copy if it has little spare capacity beyond `required_row_count`."""
    row_count = int(1.3 * required_row_count) + 8
    return resize_table(table, row_count) if row_count > 1.1 * len(table) else table


class TrackletLinker:
    """A `TrackRefiner` that returns each frame at most `config.lag` seconds after its timestamp."""

    mode = "link"

    def __init__(self, config: LinkerConfig, fps: float | None = None, first_id: int = 1) -> None:
        self._configs = to_records([config])
        self._uses_tracker_fps = fps is None
        states = np.zeros(1, LINKER_STATE_DTYPE)
        initialize_clock(states["clock"], DEFAULT_FPS if fps is None else fps)
        states["process_noise_scale"] = 1
        states["detector_noise_scale"] = 1
        states["noise_sample_count"] = _PRIOR_NOISE_SAMPLE_COUNT
        states["distance_scale"] = 1
        states["next_id"] = first_id
        self._set_states(states)
        self._frames = np.zeros(0, FRAME_DTYPE)
        self._points = np.zeros(0, TRACKLET_POINT_DTYPE)
        self._tracklets = np.zeros(0, TRACKLET_DTYPE)
        self._tracklet_embeddings = np.zeros((0, 0), np.float32)
        self._pending_frames = PendingFrames()
        self._allocate_output_block(0)

    def _set_states(self, states: Array) -> None:
        self._states = states
        # Cached field views: looking a field up by name costs a microsecond.
        self._next_id = states["next_id"]
        self._correction_count = states["correction_count"]
        self._frame_count = states["frame_count"]
        self._point_count = states["point_count"]
        self._tracklet_count = states["tracklet_count"]
        self._image_size = tuple(states["image_size"][0].tolist())
        self._needs_fps = self._uses_tracker_fps and self._frame_count.item() == 0

    def _get_tables(self) -> tuple[Array, Array, Array, Array, Array]:
        return self._states, self._frames, self._points, self._tracklets, self._tracklet_embeddings

    def _bind_kernels(self) -> None:
        """Call after replacing a table."""
        add_kernel, publish_kernel = _compile_kernels()
        self._try_add_frame = partial(add_kernel, *self._get_tables(), self._configs)
        self._publish_frame = partial(
            publish_kernel, *self._get_tables(), self._configs, self._output_tracks, self._output_l1_ids
        )

    def _allocate_output_block(self, row_count: int) -> None:
        """Results are views of successive rows of the block. No published row is written again."""
        self._output_tracks = np.empty(row_count, TRACKS_DTYPE)
        self._output_l1_ids = np.empty(row_count, np.int64)
        self._output_start = 0
        self._bind_kernels()

    @property
    def next_id(self) -> int:
        return self._next_id.item()

    @property
    def correction_count(self) -> int:
        return self._correction_count.item()

    @property
    def pending_count(self) -> int:
        return len(self._pending_frames)

    def update(self, tracks: Tracks) -> list[Tracks]:
        check_tracks(tracks)
        frame_observations = tracks.observations
        if frame_observations is None:
            raise InvalidInputError("the link refiner needs a tracker's own Tracks, but these have no observations")
        observations, embeddings, motion, distance_scale, fps, image_size = frame_observations
        if image_size != self._image_size:
            self._image_size = image_size
            self._states["image_size"] = image_size
        if self._needs_fps:
            initialize_clock(self._states["clock"], fps)
            self._needs_fps = False
        timestamp = to_timestamp(tracks.timestamp)
        refined_frames: list[Tracks] = []
        while True:
            result = self._try_add_frame(observations, embeddings, motion, distance_scale, timestamp)
            if result >= 0:
                self._pending_frames.append(tracks)
                return refined_frames + self._publish_frames(result)
            if result == _FRAMES_OVERDUE:
                refined_frames += self.flush(timestamp)
            elif result == _CAPACITY_EXCEEDED:
                self._ensure_capacity(len(observations), embeddings)
            else:
                row = find_invalid_observation(observations)
                raise InvalidInputError(
                    f"observation {row} has an invalid box, score or origin, or an ID out of order: {observations[row]}"
                )

    def flush(self, until: float | None = None) -> list[Tracks]:
        if until is None:
            return self._publish_frames(self.pending_count)
        return self._publish_frames(count_due_frames(self._states, self._frames, self._configs, to_timestamp(until)))

    def _publish_frames(self, frame_count: int) -> list[Tracks]:
        refined_frames: list[Tracks] = []
        while len(refined_frames) < frame_count:
            start = self._output_start
            stop = self._publish_frame(start)
            if stop == OUTPUT_FULL:
                self._allocate_output_block(_MIN_OUTPUT_BLOCK_ROWS + 2 * self._tracklet_count.item())
                continue
            self._output_start = stop
            refined_frames.append(
                self._pending_frames.pop_tracks(self._output_tracks[start:stop], self._output_l1_ids[start:stop])
            )
        return refined_frames

    def _ensure_capacity(self, observation_count: int, embeddings: Array) -> None:
        if embeddings.size and embeddings.shape[1] != self._tracklet_embeddings.shape[1]:
            self._tracklet_embeddings = np.zeros((len(self._tracklets), embeddings.shape[1]), np.float32)
        compact_tables(*self._get_tables())
        required_tracklet_count = self._tracklet_count.item() + observation_count
        self._frames = _grow_table(self._frames, self._frame_count.item() + observation_count)
        self._points = _grow_table(self._points, self._point_count.item() + observation_count)
        self._tracklets = _grow_table(self._tracklets, required_tracklet_count)
        self._tracklet_embeddings = _grow_table(self._tracklet_embeddings, required_tracklet_count)
        self._bind_kernels()

    def clear_embeddings(self) -> None:
        self._tracklet_embeddings[:] = 0

    def snapshot(self) -> Snapshot:
        compact_tables(*self._get_tables())
        tracklet_count = self._tracklet_count.item()
        return create_header("refiner", self.mode) | {
            "state": serialize_table(self._states),
            "frames": serialize_table(self._frames[: self._frame_count.item()]),
            "points": serialize_table(self._points[: self._point_count.item()]),
            "tracklets": serialize_table(self._tracklets[:tracklet_count]),
            "embeddings": serialize_table(self._tracklet_embeddings[:tracklet_count]),
            "pending": self._pending_frames.snapshot(),
        }

    def restore(self, snapshot: Snapshot) -> None:
        check_header(snapshot, "refiner", self.mode)
        with translate_snapshot_errors("refiner"):
            states = deserialize_table(
                snapshot["state"], LINKER_STATE_DTYPE, row_count=1, optional_fields=["image_size"]
            )
            state = states[0]
            frames = deserialize_table(snapshot["frames"], FRAME_DTYPE, int(state["frame_count"]))
            points = deserialize_table(snapshot["points"], TRACKLET_POINT_DTYPE, int(state["point_count"]))
            tracklets = deserialize_table(snapshot["tracklets"], TRACKLET_DTYPE, int(state["tracklet_count"]))
            embeddings = deserialize_matrix(snapshot["embeddings"], len(tracklets), MAX_EMBEDDING_LENGTH)
            pending_frames = PendingFrames.from_snapshot(snapshot["pending"], int(state["pending_frame_count"]))
        if field_name := find_invalid_field(state, frames, points, tracklets):
            raise SnapshotError(f"invalid refiner snapshot: {field_name} is out of range")
        self._set_states(states)
        self._frames = frames
        self._points = points
        self._tracklets = tracklets
        self._tracklet_embeddings = embeddings
        self._pending_frames = pending_frames
        self._bind_kernels()
