"""Each stage's resolved configuration. Models are given by name, and None means that none is loaded.

A fingerprint is stored with each snapshot, and state with another one is reset. So the text for a released
combination of settings must never change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class DetectConfig:
    detector: str | None = None  # None replays the detections that come with the frames
    input_size: int = 544
    adapts_input_size: bool = False  # if the interval adapts too; regions and sizes then replace `input_size`
    score_threshold: float | None = None  # the detector's own score that starts a track
    recorded_score_threshold: float | None = None  # the same for recorded detections; None leaves their scores
    runtime: str = "auto"
    classes: tuple[str, ...] = ("person",)
    interval_frames: int = 1  # 0 adapts the interval to the scene
    appearance: str | None = None
    uses_recorded_embeddings: bool = False  # instead of `appearance`, for the frames that have them
    uses_default_reid: bool = False  # the default re-identification model, if it can be loaded
    masks: Literal["none", "overlapping", "all"] = "none"
    segmenter: str | None = None
    can_segment_with_detector: bool = False  # a detector that outputs masks replaces the default segmenter
    estimates_camera_motion: bool = True
    forwards_images: bool = True

    @property
    def requested_size(self) -> int | None:
        """None leaves the input size to the detector."""
        return None if self.adapts_input_size else self.input_size

    @property
    def fingerprint(self) -> str:
        return f"every {self.interval_frames}"


@dataclass(frozen=True)
class L1Config:
    tracker: str = "bytetrackmask"
    tracker_parameters: Mapping[str, float] = field(default_factory=dict)  # keyword arguments of `create_tracker`
    rescue: str = "off"  # the mask propagator: "flow", "sam2" or "off"
    segmenter: str | None = None
    uses_paper_mask_recovery: bool = False
    prompt: Literal["box", "grid"] = "box"
    placement: Literal["shift", "recentre", "surround"] = "shift"
    makes_crops: bool = False
    fingerprint: str = ""


@dataclass(frozen=True)
class L2Config:
    mode: Literal["link", "window", "off"] = "link"
    window_tracker: str = "bytetrack"
    window_size: int = 3  # frames
    lag: float = 1.0  # seconds
    relink_time: float | None = None  # seconds; None is the refiner's default
    reports_tracklets: bool = True

    @property
    def fingerprint(self) -> str:
        released = repr((self.mode, self.window_tracker, self.window_size, self.lag))
        return released if self.relink_time is None else f"{released} relink_time={self.relink_time}"


@dataclass(frozen=True)
class IdentityConfig:
    allowed_lateness_seconds: float = 3.0
    gallery_retention_seconds: float = 600.0
    joins_tracks: bool = False  # with their global IDs, for `tracks.global`
