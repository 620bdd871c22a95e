"""What a role implements: events and one key's state in, events out.

A processor knows no broker, no wall clock and no threads. It raises InvalidInputError for an event that it cannot
use, before it changes any state.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

from consumers.diagnostics import Diagnostics
from consumers.error_policy import ErrorPolicy
from schemas.events import Event, FrameHeader, IdleTick, SiteEvent
from schemas.snapshots import StoredState


class KeyState(Protocol):
    """The state of one camera or site."""

    @property
    def next_id(self) -> int:
        """Greater than every ID that this state has given out."""

    def snapshot(self) -> StoredState: ...


class Processor[StateT: KeyState](ABC):
    role: ClassVar[str]

    def __init__(self, fingerprint: str = "") -> None:
        self.fingerprint = fingerprint
        """The settings on which the state depends. State that was stored under another fingerprint is reset."""
        self.diagnostics = Diagnostics()
        self.error_policy = ErrorPolicy(self.role, self.diagnostics)

    @property
    def batch_size(self) -> int:
        """The number of events that it processes most efficiently at once."""
        return 1

    @abstractmethod
    def deserialize_state(self, stored: StoredState) -> StateT:
        """The inverse of the state's `snapshot`, for every released format version."""

    def close_state(self, state: StateT, is_removed: bool) -> list[Event]:
        """The output that `state` still holds. `is_removed` says that the camera is gone for good."""
        return []

    def expire_appearance(self, state: StateT) -> None:  # noqa: B027
        """Delete every crop and embedding from `state`. Its tracks, IDs and pending frames stay."""


class CameraProcessor[FrameT: FrameHeader, StateT: KeyState](Processor[StateT]):
    """It receives each frame of a camera once and in order, with a new state for each stream."""

    input_type: type[FrameT]

    @abstractmethod
    def create_state(self, frame: FrameT, first_id: int) -> StateT:
        """The state of the stream that begins with `frame`."""

    @abstractmethod
    def process_frame(self, state: StateT, frame: FrameT) -> list[Event]: ...

    def process_idle_tick(self, state: StateT, tick: IdleTick) -> list[Event]:
        return [tick]

    def get_pending_time(self, state: StateT) -> float | None:
        """The capture time of the newest frame, if `state` holds output that an idle tick would release."""
        return None

    def restore_previous_frame(self, state: StateT, frame: FrameT) -> None:
        """After a restore, receive the last processed frame again: snapshots hold no images."""

    def prepare_batch(self, events: Sequence[Event]) -> None:
        """Start work that the events will need, such as decoding their images."""

    def flush_batch(self, max_deferred_count: int = 0) -> list[Event]:
        """The output of the frames that `process_frame` has deferred, less up to `max_deferred_count` last ones."""
        return []


class SiteProcessor[EventT: SiteEvent, StateT: KeyState](Processor[StateT]):
    """It receives the events of all cameras of a site, in the order of the log."""

    input_types: tuple[type[EventT], ...]

    @abstractmethod
    def create_state(self, first_id: int) -> StateT: ...

    @abstractmethod
    def process_event(self, state: StateT, event: EventT) -> list[Event]: ...
