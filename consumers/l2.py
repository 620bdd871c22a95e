"""The l2 stage: L1's tracks in; final tracks and tracklet reports out."""

from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from consumers.aggregation import PendingObservations, TrackletAggregator
from consumers.config import L2Config
from consumers.conversion import create_tracks_event, decode_observations, decode_tracks, get_class_name
from consumers.error_policy import FATAL_ERRORS
from consumers.processor import CameraProcessor
from schemas.codec import InvalidEventError
from schemas.events import (
    ClassNames,
    Count,
    Event,
    FrameHeader,
    IdleTick,
    Polygon,
    Rle,
    Tracklets,
    Tracks,
    get_header_fields,
)
from schemas.privacy import remove_private_tracks
from schemas.snapshots import StoredState
from trackcore import tracks as core
from trackcore.errors import SnapshotError
from trackcore.refiner import TrackRefiner, create_refiner
from trackcore.snapshots.legacy_v1 import migrate_refiner

type L2Mode = Literal["link", "window", "off"]

_MIN_IDLE_SECONDS = 1.0  # before a camera is reported as idle


class _PendingFrame(msgspec.Struct, array_like=True, gc=False):
    """The fields of a frame's output that do not pass through the refiner. Stored by position."""

    frame_number: int
    time: float
    width: int
    height: int
    mask_by_l1_id: dict[int, Rle] | None = None
    observations: PendingObservations | None = None


@dataclass
class L2State:
    config: L2Config  # differs from the processor's between a restore under new settings and the reset
    refiner: TrackRefiner
    aggregator: TrackletAggregator
    header: FrameHeader  # of the last published frame
    pending_frames: dict[int, _PendingFrame] = field(default_factory=dict)  # by frame number, oldest first
    reported_correction_count: int = 0
    privacy_regions: list[Polygon] = field(default_factory=list)
    class_names: ClassNames = field(default_factory=dict)

    @property
    def next_id(self) -> int:
        return self.refiner.next_id

    @property
    def newest_time(self) -> float:
        return next(reversed(self.pending_frames.values()), self.header).time

    def snapshot(self) -> StoredState:
        config = self.config
        return {
            "settings": (config.mode, config.window_tracker, config.window_size, config.lag),
            "relink_time": config.relink_time,
            "typed": msgspec.msgpack.encode((self.header, list(self.pending_frames.values()), self.aggregator)),
            "refiner": self.refiner.snapshot(),
            "privacy": self.privacy_regions,
            "class_names": self.class_names,
        }

    def add_class_names(self, reports: list[Tracklets]) -> list[Tracklets]:
        """Set each tracklet's `class_name` in place, and return `reports`."""
        if self.class_names:
            for report in reports:
                for tracklet in report.tracklets:
                    tracklet.class_name = get_class_name(self.class_names, tracklet.class_id)
        return reports


class L2Processor(CameraProcessor[Tracks, L2State]):
    role = "l2"
    input_type = Tracks

    def __init__(self, config: L2Config) -> None:
        super().__init__(config.fingerprint)
        self._config = config

    def create_refiner(self, config: L2Config, fps: float, first_id: int) -> TrackRefiner:
        return create_refiner(
            config.mode,
            fps,
            config.lag,
            relink_time=config.relink_time,
            k=config.window_size,
            tracker=config.window_tracker,
            first_id=first_id,
        )

    def _create_aggregator(self) -> TrackletAggregator:
        relink_time = self._config.relink_time
        return TrackletAggregator() if relink_time is None else TrackletAggregator(relink_time=relink_time)

    def create_state(self, frame: Tracks, first_id: int) -> L2State:
        refiner = self.create_refiner(self._config, frame.fps, first_id)
        return L2State(self._config, refiner, self._create_aggregator(), FrameHeader(**get_header_fields(frame)))

    def deserialize_state(self, stored: StoredState) -> L2State:
        """Restore under the stored settings, so that the pending frames are published before a reset."""
        mode, window_tracker, window_size, lag = msgspec.convert(stored["settings"], tuple[L2Mode, str, int, float])
        config = replace(
            self._config,
            mode=mode,
            window_tracker=window_tracker,
            window_size=window_size,
            lag=lag,
            relink_time=stored.get("relink_time"),
        )
        header, pending_frames, aggregator = msgspec.msgpack.decode(
            stored["typed"], type=tuple[FrameHeader, list[_PendingFrame], TrackletAggregator]
        )
        if "refiner" in stored:
            refiner_snapshot = stored["refiner"]
        else:
            _, id_offset, max_id = msgspec.convert(stored["rest"], tuple[str, Count, Count])
            frame_keys = [(frame.frame_number, frame.time) for frame in pending_frames]
            refiner_snapshot = migrate_refiner(mode, stored["corrector"], id_offset, max_id, frame_keys)
        refiner = self.create_refiner(config, header.fps, first_id=1)
        refiner.restore(refiner_snapshot)
        frame_by_number = {frame.frame_number: frame for frame in pending_frames}
        if len(frame_by_number) != refiner.pending_count:
            raise SnapshotError(f"pending_count={refiner.pending_count}, but it holds {len(frame_by_number)} frames")
        privacy_regions = msgspec.convert(stored.get("privacy", []), list[Polygon])
        state = L2State(config, refiner, aggregator, header, frame_by_number, refiner.correction_count, privacy_regions)
        state.class_names = msgspec.convert(stored.get("class_names", {}), ClassNames)
        return state

    def expire_appearance(self, state: L2State) -> None:
        state.refiner.clear_embeddings()
        for pending in state.pending_frames.values():
            if pending.observations is not None:
                pending.observations.embeddings = b""
                pending.observations.crops = []
        for track in state.aggregator.tracks.values():
            track.embeddings = []
            track.crops = []

    def get_pending_time(self, state: L2State) -> float | None:
        return state.newest_time if state.pending_frames or state.aggregator.has_unflushed_frames else None

    def process_frame(self, state: L2State, frame: Tracks) -> list[Event]:
        if frame.level != 1:
            raise InvalidEventError(f"l2 reads tracks of level 1, not level {frame.level}")
        if frame.frame_number in state.pending_frames:  # only after a stray event with a number from the future
            raise InvalidEventError(f"frame {frame.frame_number} of this stream is already pending")
        # Each refiner reads either the observations or the columns, and decoding the other would be wasted.
        tracks = decode_observations(frame) if state.config.mode == "link" else decode_tracks(frame)
        pending = _PendingFrame(frame.frame_number, frame.time, frame.width, frame.height)
        if frame.masks:
            pending.mask_by_l1_id = {l1_id: mask for l1_id, mask in zip(frame.ids, frame.masks, strict=True) if mask}
        if (observations := frame.observations) is not None:
            if observations.calibration is not None:
                state.privacy_regions = observations.calibration.privacy
            if observations.class_names:
                state.class_names = observations.class_names
        if self._config.reports_tracklets:
            pending.observations = state.aggregator.extract_observations(frame)
        refined_frames = state.refiner.update(tracks)
        state.pending_frames[frame.frame_number] = pending
        return self._publish_frames(state, refined_frames)

    def process_idle_tick(self, state: L2State, tick: IdleTick) -> list[Event]:
        outputs = self._publish_frames(state, state.refiner.flush(tick.time))
        if not state.pending_frames and tick.time - state.newest_time >= max(state.config.lag, _MIN_IDLE_SECONDS):
            outputs += state.add_class_names(state.aggregator.flush_idle(state.header))
        return outputs

    def close_state(self, state: L2State, is_removed: bool) -> list[Event]:
        state.aggregator.is_removed = is_removed
        outputs = self._publish_frames(state, state.refiner.flush())
        outputs += state.add_class_names(state.aggregator.end_stream(state.header))
        return outputs

    def _publish_frames(self, state: L2State, refined_frames: list[core.Tracks]) -> list[Event]:
        outputs: list[Event] = []
        header = state.header
        metric_values = self.diagnostics.metric_values[header.camera]
        for tracks in refined_frames:
            pending = state.pending_frames.pop(tracks.frame_index)
            header.frame_number = pending.frame_number
            header.time = pending.time
            header.width = pending.width
            header.height = pending.height
            event = create_tracks_event(header, 2, tracks, state.class_names)
            if pending.mask_by_l1_id:
                event.masks = [pending.mask_by_l1_id.get(l1_id) for l1_id in event.l1_ids]
            if state.privacy_regions:
                event = remove_private_tracks(event, state.privacy_regions)
            outputs.append(event)
            if self._config.reports_tracklets:
                self._aggregate_frame(state, event, pending.observations, outputs)
            metric_values["frames_out"] += 1
            metric_values["filled"] += event.origins.count("filled")
            metric_values["tracks"] = len(event.ids)
        if new_correction_count := state.refiner.correction_count - state.reported_correction_count:
            metric_values["corrections"] += new_correction_count
            state.reported_correction_count += new_correction_count
        return outputs

    def _aggregate_frame(
        self, state: L2State, event: Tracks, observations: PendingObservations | None, outputs: list[Event]
    ) -> None:
        """A bug here resets only the aggregator: the refiner cannot return the released frames again."""
        try:
            outputs += state.add_class_names(state.aggregator.add_frame(event, observations))
        except FATAL_ERRORS:
            raise
        except Exception as error:
            outputs.append(self.error_policy.reject_event(event, error))
            state.aggregator = self._create_aggregator()
