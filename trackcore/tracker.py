"""The public tracker."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from math import nan
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.geometry import cxcywh_to_xyxy_batch
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TRACKER_CONFIGS, TrackerConfig
from trackcore.l1.parameters import resolve_tracker_config
from trackcore.l1.start_monitor import TrackStartMonitor
from trackcore.models import registry
from trackcore.snapshots import legacy_v1
from trackcore.snapshots.header import Snapshot, check_header, create_header, translate_snapshot_errors
from trackcore.tracks import Tracks
from trackcore.validation import check_choice, to_affine, to_detections, to_embeddings, to_image, to_timestamp
from trackcore.vision.embeddings import COLOUR, NO_INSTANCE_MAP, DetectionEmbedder, get_distance_scale

# These modules load OpenCV, which tracking without images does not need.
if TYPE_CHECKING:
    from trackcore.l1.frame_tracker import FrameTracker
    from trackcore.l1.mask_recovery import MaskLookup, MaskRecovery
    from trackcore.masks.propagation import MaskPropagator
    from trackcore.models.custom import EmbeddingExtractor, Segmenter
    from trackcore.vision.camera_motion import CameraMotionEstimator

TRACKERS = tuple(TRACKER_CONFIGS)

_FLOAT32 = np.dtype(np.float32)
_START_WARNING_FRAME_COUNT = 10  # with detections, but without a track


class Tracker:
    """One camera's tracker. Create it with `create_tracker`.

    `update`, `skip`, `snapshot`, `restore`, `name` and `dropped` are the library's interface. The other members serve
    the pipeline, which computes embeddings and camera motion in an earlier stage.
    """

    def __init__(
        self,
        name: str,
        config: TrackerConfig,
        *,
        fps: float = 30,
        first_id: int = 1,
        embedder: DetectionEmbedder | None = None,
        create_mask_recovery: Callable[[], MaskRecovery | None] = lambda: None,
    ) -> None:
        """`create_mask_recovery` is not called before the first image, because it may load a model."""
        self.name = name
        self.box_tracker = BoxTracker(config, fps, first_id)
        self._config = config
        self._embedder = embedder
        self._create_mask_recovery = create_mask_recovery
        self._frame_tracker: FrameTracker | None = None
        self._motion_estimator: CameraMotionEstimator | None = None
        self._start_monitor: TrackStartMonitor | None = TrackStartMonitor(
            config.new_track_threshold, "new_track_threshold"
        )

    @property
    def dropped(self) -> int:
        """The number of invalid boxes and camera motions that were ignored so far."""
        return self.box_tracker.dropped_count

    @property
    def mask_recovery(self) -> MaskRecovery | None:
        return None if self._frame_tracker is None else self._frame_tracker.mask_recovery

    def update(
        self,
        detections: Any,
        frame: ArrayLike | None = None,
        timestamp: float | None = None,
        *,
        motion: ArrayLike | None = None,
        vectors: ArrayLike | None = None,
    ) -> Tracks:
        """Track one frame.

        Args:
            detections: (n, 5 or 6): x1, y1, x2, y2 in pixels, a score from 0 to 1, and optionally a class ID. An
                array, a list, a torch tensor, supervision's `Detections`, or None.
            frame: The (height, width, 3) uint8 RGB image, for embeddings, camera motion and masks.
            timestamp: Seconds. Without it, frames are 1 / fps apart.
            motion: The camera's 2x3 affine from the previous frame, instead of an estimate from `frame`.
            vectors: (n, d) appearance embeddings, instead of those extracted from `frame`.

        Raises:
            InvalidInputError: An argument is malformed. No track has changed.
            ModelError: A model cannot be loaded or run.
        """
        # A frame takes a few microseconds, so the usual input avoids every function call that it can.
        if not (
            type(detections) is ndarray
            and (detections.dtype is _FLOAT32 or detections.dtype == _FLOAT32)
            and detections.ndim == 2
            and 5 <= detections.shape[1] <= 6
            and detections.flags.carray
        ):
            detections = to_detections(detections)
        if timestamp is None:
            timestamp = nan
        elif type(timestamp) is not float:
            timestamp = to_timestamp(timestamp)
        affine = NO_MOTION if motion is None else to_affine(motion)
        embeddings = NO_EMBEDDINGS
        if vectors is not None:
            embeddings = to_embeddings(vectors, len(detections))
            self.box_tracker.set_distance_scale(get_distance_scale(""))
        if frame is not None:
            image = to_image(frame)
            if vectors is None and self._embedder is not None:
                embeddings = self._embedder.extract_embeddings(image, detections, NO_INSTANCE_MAP)
                self.box_tracker.set_distance_scale(get_distance_scale(self._embedder.name))
            tracks = self._track_image(detections, embeddings, affine, timestamp, image)
        elif self._frame_tracker is None:
            tracks = self.box_tracker.step(detections, embeddings, affine, timestamp)
        else:
            tracks = self.track_frame(detections, embeddings, affine, timestamp, None)
        if self._start_monitor is not None:
            self._monitor_start(self._start_monitor, detections)
        return tracks

    def _monitor_start(self, monitor: TrackStartMonitor, detections: Array) -> None:
        """Warn once if the detections start no track. A track that awaits its confirmation postpones that."""
        active_tracks = self.box_tracker.active_tracks
        if any(active_tracks["is_confirmed"].tolist()):
            self._start_monitor = None
            return
        monitor.record_detections(detections)
        if monitor.frame_count >= _START_WARNING_FRAME_COUNT * (10 if len(active_tracks) else 1):
            self._start_monitor = None
            warnings.warn(monitor.describe_cause(), stacklevel=3)

    def skip(
        self, frame: ArrayLike | None = None, timestamp: float | None = None, *, motion: ArrayLike | None = None
    ) -> Tracks:
        """Replace `update` for a frame on which the detector did not run.

        The tracks are propagated by optical flow, or by prediction if there is no `frame`.
        """
        seconds = to_timestamp(timestamp)
        affine = NO_MOTION if motion is None else to_affine(motion)
        if frame is None:
            return self.track_frame(None, NO_EMBEDDINGS, affine, seconds, None)
        return self._track_image(None, NO_EMBEDDINGS, affine, seconds, to_image(frame))

    def _track_image(
        self, detections: Array | None, embeddings: Array, motion: Array, timestamp: float, image: Array
    ) -> Tracks:
        if motion is NO_MOTION and self._config.use_camera_motion_compensation:
            motion = self._estimate_camera_motion(image, detections)
        # The image is kept until the next frame, and callers often draw on theirs or reuse it.
        return self.track_frame(detections, embeddings, motion, timestamp, image.copy())

    def _estimate_camera_motion(self, image: Array, foreground_boxes: Array | None) -> Array:
        if self._motion_estimator is None:
            from trackcore.vision.camera_motion import CameraMotionEstimator

            self._motion_estimator = CameraMotionEstimator()
        if foreground_boxes is None:
            foreground_boxes = cxcywh_to_xyxy_batch(self.box_tracker.active_tracks["filter"]["position"])
        affine = self._motion_estimator.estimate(image, foreground_boxes, image.shape[1])
        return NO_MOTION if affine is None else affine

    def track_frame(
        self,
        detections: Array | None,
        embeddings: Array,
        motion: Array,
        timestamp: float,
        image: ArrayLike | None,
        frame_width: int | None = None,
        mask_lookup: MaskLookup | None = None,
        *,
        is_adaptive: bool = False,
    ) -> Tracks:
        """`update` or `skip` for converted input with its embeddings and motion. See `FrameTracker.step`."""
        if image is None and detections is not None and self._frame_tracker is None:
            return self.box_tracker.step(detections, embeddings, motion, timestamp)
        frame_tracker = self._get_frame_tracker()
        if image is not None and frame_tracker.mask_recovery is None:
            frame_tracker.mask_recovery = self._create_mask_recovery()
        return frame_tracker.step(
            detections, embeddings, motion, timestamp, image, frame_width, mask_lookup, is_adaptive=is_adaptive
        )

    def _get_frame_tracker(self) -> FrameTracker:
        if self._frame_tracker is None:
            from trackcore.l1.frame_tracker import FrameTracker

            self._frame_tracker = FrameTracker(self.box_tracker, None)
        return self._frame_tracker

    def set_previous_frame(self, image: ArrayLike | None, mask_lookup: MaskLookup | None) -> None:
        """After `restore`, supply the last frame's image and masks, which a snapshot does not hold."""
        self._get_frame_tracker().set_previous_frame(image, mask_lookup)

    def snapshot(self) -> Snapshot:
        """Return the state as values that MessagePack can store. It holds no images."""
        mask_recovery = self.mask_recovery
        return create_header("tracker", self.name) | {
            "boxes": self.box_tracker.snapshot(),
            "masks": None if mask_recovery is None else mask_recovery.snapshot(),
        }

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from the snapshot of a tracker with the same name.

        Raises:
            SnapshotError: It is malformed, newer, or another tracker's. This tracker is unchanged.
        """
        with translate_snapshot_errors("tracker"):
            if legacy_v1.is_version_1(snapshot):
                snapshot = legacy_v1.migrate_tracker(snapshot, self.name)
            check_header(snapshot, "tracker", self.name)
            stored_masks = snapshot["masks"]
        mask_recovery = self._create_mask_recovery() if stored_masks else None
        with translate_snapshot_errors("tracker"):
            if mask_recovery is not None:
                mask_recovery.restore(stored_masks)
            self.box_tracker.restore(snapshot["boxes"])
        self._frame_tracker = None
        self._motion_estimator = None
        self._start_monitor = None
        if mask_recovery is not None:
            self._get_frame_tracker().mask_recovery = mask_recovery


def _load_mask_recovery_factory(
    rescue: str | MaskPropagator, segmenter: str | Segmenter
) -> Callable[[], MaskRecovery | None]:
    from trackcore.l1.mask_recovery import create_mask_recovery_factory

    return create_mask_recovery_factory(rescue, segmenter)


def create_tracker(
    name: str = "bytetrackmask",
    fps: float = 30,
    *,
    high_score_threshold: float | None = None,
    low_score_threshold: float | None = None,
    new_track_threshold: float | None = None,
    match_threshold: float | None = None,
    max_age: float | None = None,
    rescue: str | MaskPropagator | None = None,
    segmenter: str | Segmenter = registry.DEFAULT_SEGMENTER,
    appearance: str | EmbeddingExtractor | None = None,
) -> Tracker:
    """Create one camera's tracker. None selects the named tracker's default.

    The score thresholds satisfy low <= high <= new; those that are not given move as far as that requires.
    `rescue`, `segmenter` and `appearance` matter only if `update` is given frames.

    Args:
        name: One of TRACKERS.
        fps: The frame rate, for frames without timestamps.
        high_score_threshold: Detections from this score up are matched first, and can recover lost tracks.
        low_score_threshold: Detections from this score up to the high threshold only continue tracks. Lower ones are
            ignored.
        new_track_threshold: The minimum score of a detection that starts a track.
        match_threshold: The similarity that a track and a detection must exceed to match: their IoU, weighted by the
            tracker's cues. It equals 1 - ByteTrack's `match_thresh`, so a higher value is stricter.
        max_age: The seconds for which an unmatched track is kept.
        rescue: What propagates the masks of undetected tracks: "flow", "sam2", "off" or a MaskPropagator. The default
            is "flow" for bytetrackmask or with a Segmenter object, and otherwise "off".
        segmenter: A hub ID, a .pth file, "grabcut" or a Segmenter.
        appearance: "colour", a hub ID, an .onnx file, "off" or an EmbeddingExtractor. The default is "colour" for the
            trackers that match by appearance, and otherwise "off".

    Raises:
        InvalidInputError: An argument is unknown or out of range.
        ModelError: The appearance model cannot be loaded.
    """
    config = resolve_tracker_config(
        name,
        high_score_threshold=high_score_threshold,
        low_score_threshold=low_score_threshold,
        new_track_threshold=new_track_threshold,
        match_threshold=match_threshold,
        max_age=max_age,
    )
    if rescue is None:
        rescue = registry.get_rescue_mode(name) if isinstance(segmenter, str) else "flow"
    # Named models load with the first image, but an object that lacks its method is refused now.
    if isinstance(rescue, str):
        check_choice("rescue", rescue, registry.RESCUES)
    else:
        registry.load_mask_propagator(rescue)
    if not isinstance(segmenter, str):
        registry.load_segmenter(segmenter)
    if appearance is None:
        appearance = COLOUR if config.uses_embeddings else "off"
    load_factory = cache(partial(_load_mask_recovery_factory, rescue, segmenter))
    return Tracker(
        name,
        config,
        fps=fps,
        embedder=registry.load_embedding_extractor(appearance),
        create_mask_recovery=lambda: load_factory()(),
    )
