"""The owner of the compiled engine's state, for one camera."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError, SnapshotError
from trackcore.kernels.clock import initialize_clock, is_valid_clock
from trackcore.kernels.geometry import Box
from trackcore.kernels.records import to_records
from trackcore.l1.common_motion import INITIAL_CAMERA_SPEED_VARIANCE
from trackcore.l1.configs import BYTETRACK, TrackerConfig
from trackcore.l1.engine import (
    CAPACITY_EXCEEDED,
    INVALID_SCORES,
    MAX_DETECTION_COUNT,
    EngineBuffers,
    begin_frame,
    track_frame,
    write_output,
)
from trackcore.l1.lifecycle import propagate_track
from trackcore.l1.state import OPTIONAL_STATE_FIELDS, TRACK_DTYPE, TRACKER_STATE_DTYPE, create_scratch_buffers
from trackcore.snapshots.header import Snapshot, read_count
from trackcore.snapshots.tables import deserialize_matrix, deserialize_table, resize_table, serialize_table
from trackcore.tracks import OBSERVATION_DTYPE, TRACKS_DTYPE, Tracks
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH

NO_EMBEDDINGS: Array = np.zeros((0, 0), np.int8)
NO_MOTION: Array = np.zeros((0, 3))
_IDENTITY_MOTION = np.eye(2, 3)
_NO_DETECTIONS: Array = np.zeros((0, 6), np.float32)
_NO_FRAME_INPUT = (_NO_DETECTIONS, NO_EMBEDDINGS, NO_MOTION, math.nan)
_MIN_SPARE_TRACK_COUNT = 24
_MIN_OUTPUT_BLOCK_ROWS = 1024

type _FrameKernel = Callable[..., tuple[int, int, bool]]


def _request_capacity(*_: object) -> tuple[int, int, bool]:
    """Stands in for the frame kernel until `_ensure_capacity` binds it to buffers."""
    return CAPACITY_EXCEEDED, 0, False


@cache
def _compile_frame_kernel() -> Callable[[EngineBuffers], _FrameKernel]:
    from trackcore.kernels.references import compile_bindable  # It loads numba, even if compilation is disabled.

    example_buffers = EngineBuffers(
        np.zeros(1, TRACKER_STATE_DTYPE),
        np.zeros(0, TRACK_DTYPE),
        np.zeros((0, 0), np.float32),
        to_records([BYTETRACK]),
        to_records(BYTETRACK.passes),
        create_scratch_buffers(0),
        np.zeros(0, TRACKS_DTYPE),
        np.zeros(0, OBSERVATION_DTYPE),
    )
    return compile_bindable(track_frame, example_buffers, 0, _NO_DETECTIONS, NO_EMBEDDINGS, NO_MOTION, 0.0)


class BoxTracker:
    """Associates detections with tracks. It checks the values in its inputs, but trusts their types and shapes."""

    def __init__(self, config: TrackerConfig, fps: float = 30, first_id: int = 1) -> None:
        self._configs = to_records([config])
        self._passes = to_records(config.passes)
        self._fps = fps
        states = np.zeros(1, TRACKER_STATE_DTYPE)
        initialize_clock(states["clock"], fps)
        states["process_noise_scale"] = 1
        states["distance_scale"] = 1
        states["camera_speed_variance"] = INITIAL_CAMERA_SPEED_VARIANCE
        states["next_id"] = first_id
        self._set_state(states, np.zeros(0, TRACK_DTYPE), np.zeros((0, 0), np.float32), frame_count=0)

    def _set_state(self, states: Array, tracks: Array, track_embeddings: Array, frame_count: int) -> None:
        self._states = states
        self._tracks = tracks
        self._track_embeddings = track_embeddings
        self._frame_count = frame_count
        self._distance_scale = float(states["distance_scale"].item())
        # Cached field views: looking a field up by name costs a microsecond.
        self._track_count = states["track_count"]
        self._next_id = states["next_id"]
        self._dropped_count = states["dropped_count"]
        self._now = states["clock"]["now"]
        self._camera_shift = states["camera_shift"][0]
        self._scratch = create_scratch_buffers(0)
        self._frame_kernel: _FrameKernel = _request_capacity
        self._output_start = 0
        self._frame_input = _NO_FRAME_INPUT

    @property
    def next_id(self) -> int:
        return self._next_id.item()

    @property
    def dropped_count(self) -> int:
        """The number of invalid detections and camera motions so far."""
        return self._dropped_count.item()

    @property
    def now(self) -> float:
        """The monotonic clock, in seconds."""
        return float(self._now.item())

    @property
    def active_tracks(self) -> Array:
        """A view of the TRACK_DTYPE records in use."""
        return self._tracks[: self._track_count[0]]

    def allocate_id(self) -> int:
        """Return an ID that no track of this tracker will get."""
        self._next_id += 1
        return self.next_id - 1

    def set_distance_scale(self, distance_scale: float) -> None:
        """Set the factor on embedding distances, which depends on the embedding model."""
        if distance_scale != self._distance_scale:
            self._distance_scale = distance_scale
            self._states["distance_scale"] = distance_scale

    def step(self, detections: Array, embeddings: Array, motion: Array, timestamp: float) -> Tracks:
        """Track one frame. The arrays are C-contiguous, and the result keeps references to `embeddings` and `motion`.

        Args:
            detections: (n, 5 or 6) float32.
            embeddings: (n, d) int8, or NO_EMBEDDINGS.
            motion: a 2x3 float64 affine, or NO_MOTION.
            timestamp: seconds, or NaN.

        Raises:
            InvalidInputError: for scores outside 0 to 1, normalized boxes or too many detections. No state changes.
        """
        # Results are views of successive rows of an output block. No row is written twice.
        start = self._output_start
        track_stop, stop, has_camera_shift = self._frame_kernel(start, detections, embeddings, motion, timestamp)
        if track_stop >= 0:
            self._output_start = stop
            if has_camera_shift:  # so that the refiner compensates it too
                motion = _IDENTITY_MOTION.copy()
                motion[0, 2], motion[1, 2] = self._camera_shift.tolist()
            self._frame_input = (detections, embeddings, motion, timestamp)
            frame_index = self._frame_count
            self._frame_count = frame_index + 1
            table = self._output_tracks
            observations = self._output_observations
            frame = (start, table, track_stop, observations, stop, embeddings, motion, self._distance_scale, self._fps)
            return Tracks(frame, frame_index, timestamp, frame)
        if track_stop == CAPACITY_EXCEEDED:
            self._ensure_capacity(len(detections), embeddings)
            return self.step(detections, embeddings, motion, timestamp)
        if track_stop == INVALID_SCORES:
            scores = detections[:, 4]
            raise InvalidInputError(
                f"scores must lie between 0 and 1, but these range from {scores.min():g} to {scores.max():g}"
            )
        raise InvalidInputError(
            "boxes must be in pixels, but these appear normalised to 0-1: multiply them by the frame's size"
        )

    def _ensure_capacity(self, detection_count: int, embeddings: Array) -> None:
        if detection_count > MAX_DETECTION_COUNT:
            raise InvalidInputError(f"{detection_count} detections in one frame; the limit is {MAX_DETECTION_COUNT}")
        required_capacity = self._track_count.item() + detection_count
        if required_capacity > len(self._scratch.rows):
            capacity = required_capacity + required_capacity // 4 + _MIN_SPARE_TRACK_COUNT
            self._tracks = resize_table(self._tracks, capacity)
            self._track_embeddings = resize_table(self._track_embeddings, capacity)
            self._scratch = create_scratch_buffers(capacity)
        if len(embeddings) and embeddings.shape[1] != self._track_embeddings.shape[1]:
            self._track_embeddings = np.zeros((len(self._tracks), embeddings.shape[1]), np.float32)
        block_rows = _MIN_OUTPUT_BLOCK_ROWS + 4 * detection_count
        self._output_tracks = np.empty(block_rows, TRACKS_DTYPE)
        self._output_observations = np.empty(block_rows, OBSERVATION_DTYPE)
        self._output_start = 0
        buffers = EngineBuffers(
            self._states,
            self._tracks,
            self._track_embeddings,
            self._configs,
            self._passes,
            self._scratch,
            self._output_tracks,
            self._output_observations,
        )
        bind_buffers = _compile_frame_kernel()
        self._frame_kernel = bind_buffers(buffers)

    def predict_only(self, motion: Array, timestamp: float) -> None:
        """Replace `step` on a frame without detector output. A track has no box until `propagate_track`."""
        begin_frame(self._states, self._tracks, self._track_embeddings, self._configs, motion, timestamp)
        self._frame_input = (_NO_DETECTIONS, NO_EMBEDDINGS, motion, timestamp)
        self._frame_count += 1

    def propagate_track(self, track_index: int, box: Box) -> None:
        """Give the unmatched active_tracks[track_index] an xyxy box in this frame. NaNs select the predicted box."""
        propagate_track(self._states, self._tracks, track_index, box, self._configs)

    def get_tracks(self) -> Tracks:
        """Return the current frame's tracks, including those propagated since `step` or `predict_only`."""
        detections, embeddings, motion, timestamp = self._frame_input
        table = np.empty(self._track_count.item(), TRACKS_DTYPE)
        observations = np.empty(len(table), OBSERVATION_DTYPE)
        track_count, stop = write_output(self._states, self._tracks, detections, self._configs, table, observations, 0)
        frame = (0, table, track_count, observations, stop, embeddings, motion, self._distance_scale, self._fps)
        return Tracks(frame, self._frame_count - 1, timestamp, frame)

    def clear_embeddings(self) -> None:
        """Set every track's embedding to zero, which means unknown."""
        self._track_embeddings[:] = 0
        self._frame_input = _NO_FRAME_INPUT

    def snapshot(self) -> Snapshot:
        track_count = self._track_count.item()
        return {
            "state": serialize_table(self._states),
            "tracks": serialize_table(self._tracks[:track_count]),
            "embeddings": serialize_table(self._track_embeddings[:track_count]),
            "frame_count": self._frame_count,
        }

    def restore(self, snapshot: Snapshot) -> None:
        states = deserialize_table(
            snapshot["state"], TRACKER_STATE_DTYPE, row_count=1, optional_fields=OPTIONAL_STATE_FIELDS
        )
        if not is_valid_clock(states[0]["clock"]):
            raise SnapshotError(f"invalid tracker snapshot: clock={states[0]['clock']}")
        track_count = states["track_count"].item()
        self._set_state(
            states,
            deserialize_table(snapshot["tracks"], TRACK_DTYPE, track_count),
            deserialize_matrix(snapshot["embeddings"], track_count, MAX_EMBEDDING_LENGTH),
            read_count(snapshot["frame_count"]),
        )
