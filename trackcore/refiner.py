"""The public refiner: corrects a tracker's output using later frames."""

from typing import Protocol

from trackcore.kernels.clock import check_fps
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l2.config import (
    DEFAULT_LAG_SECONDS,
    DEFAULT_RELINK_SECONDS,
    DEFAULT_WINDOW_SIZE,
    MAX_LAG_SECONDS,
    MAX_RELINK_SECONDS,
    MAX_WINDOW_SIZE,
    LinkerConfig,
)
from trackcore.l2.linker import TrackletLinker
from trackcore.l2.passthrough import PassThroughRefiner
from trackcore.l2.window_tracker import WindowTracker
from trackcore.snapshots.header import Snapshot
from trackcore.tracks import Tracks
from trackcore.validation import check_choice, to_bounded_float, to_bounded_int

REFINERS = ("link", "window", "off")
_MAX_FIRST_ID = 2**62


class TrackRefiner(Protocol):
    """Takes one camera's `Tracks` frame by frame, and returns each frame once, in order, with final IDs."""

    @property
    def mode(self) -> str:
        """One of REFINERS."""

    @property
    def pending_count(self) -> int:
        """The number of frames received and not yet returned."""

    @property
    def next_id(self) -> int:
        """An ID above all those returned so far."""

    @property
    def correction_count(self) -> int:
        """A counter that rises whenever the refiner overrides an ID change of the tracker."""

    def update(self, tracks: Tracks) -> list[Tracks]:
        """Add the result of `Tracker.update` or `Tracker.skip`, and return the frames that are now final.

        Raises:
            InvalidInputError: `tracks` is not a tracker's result. The refiner is unchanged.
        """

    def flush(self, until: float | None = None) -> list[Tracks]:
        """Return all pending frames, or those that are due at the timestamp `until`. No track ends."""

    def clear_embeddings(self) -> None:
        """Erase all appearance data. Tracks, IDs and pending frames stay."""

    def snapshot(self) -> Snapshot:
        """Return the state, pending frames included, as values that MessagePack can store."""

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from the snapshot of a refiner of the same mode.

        Raises:
            SnapshotError: It is malformed, newer, or from another mode. The refiner is unchanged.
        """


def create_refiner(
    mode: str = "link",
    fps: float | None = None,
    lag: float = DEFAULT_LAG_SECONDS,
    *,
    relink_time: float | None = None,
    k: int = DEFAULT_WINDOW_SIZE,
    tracker: str = "bytetrack",
    first_id: int = 1,
) -> TrackRefiner:
    """Create one camera's refiner.

    Args:
        mode: "link" relinks broken and swapped tracks, smooths boxes and fills gaps. "window" is the WindowTracker
            paper's method, and changes only IDs. "off" returns each frame at once.
        fps: The frame rate, for frames without timestamps. The default is the tracker's.
        lag: The seconds for which "link" holds a frame, from 0 to 10.
        relink_time: The longest absence, in seconds, after which a track can get its ID back. The default is 5.
        k: The number of frames in a window.
        tracker: The second tracker of "window".
        first_id: The lowest ID to return.

    Raises:
        InvalidInputError: An argument is unknown or out of range.
    """
    check_choice("refiner", mode, REFINERS)
    check_choice("tracker", tracker, TRACKER_CONFIGS)
    if fps is not None:
        check_fps(fps)
    if relink_time is None:
        relink_time = DEFAULT_RELINK_SECONDS
    first_id = to_bounded_int("first_id", first_id, 1, _MAX_FIRST_ID)
    config = LinkerConfig(
        window_size=to_bounded_int("k", k, 1, MAX_WINDOW_SIZE),
        lag=to_bounded_float("lag", lag, 0, MAX_LAG_SECONDS),
        relink_time=to_bounded_float("relink_time", relink_time, 0, MAX_RELINK_SECONDS),
    )
    if mode == "link":
        return TrackletLinker(config, fps, first_id)
    if mode == "window":
        return WindowTracker(TRACKER_CONFIGS[tracker], config, fps, first_id)
    return PassThroughRefiner(first_id)
