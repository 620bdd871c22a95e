"""The l1 stage: detections in, tracks out at once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np

from consumers.binary_fields import decode_detections, decode_int8_embeddings
from consumers.config import L1Config
from consumers.conversion import (
    create_mask_lookup,
    create_tracks_event,
    decode_affine,
    encode_mask,
)
from consumers.diagnostics import STAGE_SCOPE
from consumers.processor import CameraProcessor
from schemas.codec import InvalidEventError
from schemas.events import Crop, Detections, Event, Observations, ReidEmbeddings, Rle, Tracks
from schemas.image import FrameImage
from schemas.packet_image import PacketImage
from schemas.privacy import remove_private_tracks
from schemas.snapshots import StoredState
from trackcore import tracks as core
from trackcore.arrays import Array
from trackcore.l1.box_tracker import NO_EMBEDDINGS
from trackcore.l1.configs import TrackerConfig
from trackcore.l1.mask_recovery import MaskRecovery
from trackcore.l1.start_monitor import TrackStartMonitor
from trackcore.masks.mask import Mask
from trackcore.tracker import Tracker
from trackcore.vision.crop_selection import CropSelector
from trackcore.vision.embeddings import get_distance_scale
from trackcore.vision.images import try_decode_image

_START_WARNING_FRAME_COUNT = 300  # with detections but no track; a shorter stream is reported at its end


@dataclass
class L1State:
    tracker: Tracker
    crop_selector: CropSelector = field(default_factory=CropSelector)
    camera: str = ""  # for the monitor's warning
    start_monitor: TrackStartMonitor | None = None  # until the stream's first track; it is not stored
    previous_image: FrameImage | None = None

    @property
    def next_id(self) -> int:
        return self.tracker.box_tracker.next_id

    def snapshot(self) -> StoredState:
        return self.tracker.snapshot() | {"crops": self.crop_selector.snapshot()}


class L1Processor(CameraProcessor[Detections, L1State]):
    role = "l1"
    input_type = Detections

    def __init__(
        self, config: L1Config, tracker_config: TrackerConfig, create_mask_recovery: Callable[[], MaskRecovery | None]
    ) -> None:
        super().__init__(config.fingerprint)
        self._config = config
        self._tracker_config = tracker_config
        self._should_warn_without_image = config.rescue != "off"
        self._create_mask_recovery = create_mask_recovery

    def _create_tracker(self, name: str, fps: float = 30, first_id: int = 1) -> Tracker:
        return Tracker(
            name, self._tracker_config, fps=fps, first_id=first_id, create_mask_recovery=self._create_mask_recovery
        )

    def create_state(self, frame: Detections, first_id: int) -> L1State:
        tracker = self._create_tracker(self._config.tracker, frame.fps, first_id)
        monitor = TrackStartMonitor(self._tracker_config.new_track_threshold, "--sure-score or --new-track-threshold")
        return L1State(tracker, camera=frame.camera, start_monitor=monitor)

    def close_state(self, state: L1State, is_removed: bool) -> list[Event]:
        self._report_missing_tracks(state)
        return []

    def _monitor_start(
        self, state: L1State, monitor: TrackStartMonitor, detections: Array | None, *, has_tracks: bool
    ) -> None:
        if has_tracks:
            state.start_monitor = None
        elif detections is not None:
            monitor.record_detections(detections)
            if monitor.frame_count >= _START_WARNING_FRAME_COUNT:
                self._report_missing_tracks(state)

    def _report_missing_tracks(self, state: L1State) -> None:
        if state.start_monitor is not None:
            cause = state.start_monitor.describe_cause()
            self.diagnostics.warn_once(state.camera, "no_tracks", f"{state.camera}: {cause}")
            state.start_monitor = None

    def deserialize_state(self, stored: StoredState) -> L1State:
        """Accept another tracker's state too: its fingerprint differs, so the stage resets it after the replay."""
        state = L1State(self._create_tracker(str(stored.get("tracker", self._config.tracker))))
        state.tracker.restore(stored)
        state.crop_selector.restore(stored["crops"])
        return state

    def expire_appearance(self, state: L1State) -> None:
        state.tracker.box_tracker.clear_embeddings()
        state.tracker.set_previous_frame(None, None)
        state.previous_image = None

    def restore_previous_frame(self, state: L1State, frame: Detections) -> None:
        state.tracker.set_previous_frame(frame.image, create_mask_lookup(frame.masks))

    def process_frame(self, state: L1State, frame: Detections) -> list[Event]:
        tracker = state.tracker
        box_tracker = tracker.box_tracker
        detections = None if frame.boxes is None else decode_detections(frame.boxes, "boxes")
        detection_count = 0 if detections is None else len(detections)
        embeddings = decode_int8_embeddings(frame.embeddings, detection_count, "looks")
        reid_embeddings = NO_EMBEDDINGS
        if frame.reid is not None:
            reid_embeddings = decode_int8_embeddings(frame.reid.embeddings, detection_count, "reid.looks")
        if len(frame.masks) not in (0, detection_count):
            raise InvalidEventError(f"masks has {len(frame.masks)} items, but boxes has {detection_count} rows")
        if frame.embeddings:
            box_tracker.set_distance_scale(get_distance_scale(frame.embedding_model))
        if frame.image is None and self._should_warn_without_image:
            self._should_warn_without_image = False
            message = f"{frame.camera} has no pixels; such sources are tracked without mask recovery"
            self.diagnostics.warn_once(STAGE_SCOPE, "no_images", message)
        previous_next_id = box_tracker.next_id
        previous_dropped_count = box_tracker.dropped_count
        motion = decode_affine(frame.motion)
        mask_lookup = create_mask_lookup(frame.masks)
        tracks = tracker.track_frame(
            detections,
            embeddings,
            motion,
            frame.time,
            frame.image,
            frame.width,
            mask_lookup,
            is_adaptive=frame.is_adaptive,
        )
        if isinstance(state.previous_image, PacketImage):  # Its event would keep the pixels until the batch ends.
            state.previous_image.set_pixels(None)
        state.previous_image = frame.image

        event = create_tracks_event(frame, 1, tracks, frame.class_names)
        if state.start_monitor is not None:
            self._monitor_start(state, state.start_monitor, detections, has_tracks=bool(event.ids))
        if tracks.masks or frame.masks:
            event.masks = _collect_masks(tracks, frame)
        event.observations = _encode_observations(tracks, frame)
        if frame.reid is not None and detections is not None:
            observed_embeddings = _select_observed_embeddings(tracks, reid_embeddings)
            event.observations.reid = ReidEmbeddings(frame.reid.embedding_model, observed_embeddings)
        # Only a detected box is cropped. Selecting on other frames could lock onto the detector's gaps for good.
        makes_crops = self._config.makes_crops and detections is not None
        if makes_crops and frame.image is not None and state.crop_selector.is_due(box_tracker.now):
            event.observations.crops = _create_crops(state, tracks, event, frame.image)
        if frame.calibration:
            event = remove_private_tracks(event, frame.calibration.privacy)

        metric_values = self.diagnostics.metric_values[frame.camera]
        metric_values["frames_out"] += 1
        metric_values["tracks"] = len(event.ids)
        metric_values["ids"] += box_tracker.next_id - previous_next_id
        metric_values["dropped_values"] += box_tracker.dropped_count - previous_dropped_count
        if (mask_recovery := tracker.mask_recovery) and mask_recovery.outcomes:
            metric_values.update({f"rescues:{outcome}": count for outcome, count in mask_recovery.outcomes.items()})
            mask_recovery.outcomes.clear()
        return [event]


def _encode_observations(tracks: core.Tracks, frame: Detections) -> Observations:
    observations = tracks.observations
    assert observations is not None
    motion = frame.motion
    if motion is None and observations.motion.size:  # estimated from the boxes
        motion = tuple(observations.motion.ravel().tolist())
    return Observations(
        rows=observations.table.tobytes(),
        embeddings=observations.embeddings.tobytes(),
        embedding_model=frame.embedding_model,
        motion=motion,
        calibration=frame.calibration,
        class_names=frame.class_names,
    )


def _select_observed_embeddings(tracks: core.Tracks, embeddings: Array) -> bytes:
    """Return the embedding of each observation's detection, or zeros for a propagated box."""
    if not embeddings.size:
        return b""
    assert tracks.observations is not None
    return core.gather_embeddings(tracks.observations.table, embeddings).tobytes()


def _collect_masks(tracks: core.Tracks, frame: Detections) -> list[Rle | None]:
    """Return each track's mask: the propagated one, or else its detection's."""
    masks = [frame.masks[row] if 0 <= row < len(frame.masks) else None for row in tracks.rows.tolist()]
    for index, track_id in enumerate(tracks.ids.tolist()):
        if track_id in tracks.masks:
            masks[index] = encode_mask(tracks.masks[track_id], *np.asarray(frame.image).shape[:2])
    return masks


def _create_crops(state: L1State, tracks: core.Tracks, event: Tracks, frame_image: FrameImage) -> list[Crop]:
    image = try_decode_image(frame_image) if len(tracks) else None
    if image is None:
        return []
    mask_lookup = create_mask_lookup(event.masks)
    selected_crops = state.crop_selector.select_crops(tracks, image, event.width, state.tracker.box_tracker.now)
    crops = []
    for row, quality, region, crop_image in selected_crops:
        crop = Crop(event.ids[row], event.frame_number, quality, FrameImage(crop_image).jpeg())
        if mask_lookup and (mask := mask_lookup(row, image)):
            height, width = crop_image.shape[:2]
            crop.mask = encode_mask(Mask(0, 0, cv2.resize(mask.extract_region(region), (width, height))), height, width)
        crops.append(crop)
    return crops
