"""A stage drives a processor: it looks up each event's state, and applies the error policy. Both runners use it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from consumers.error_policy import FATAL_ERRORS
from consumers.processor import CameraProcessor, KeyState, Processor, SiteProcessor
from consumers.state_store import ID_LEASE, KeyedState, KeyedStateStore, StateStore
from schemas.codec import InvalidEventError
from schemas.events import EndOfStream, Event, FrameHeader, IdleTick, SiteEvent, get_partition_key, get_type_name
from trackcore.errors import InvalidInputError

MIN_FPS = 0.001

_DROP_MESSAGES = {
    "fenced": "{0.camera}: frames of stream {0.stream} are refused, because a later stream has this camera's name",
    "duplicate": "{0.camera}: frame {0.frame_number} has been tracked already; repeated frames are skipped",
}


class Stage(ABC):
    """Deterministic: the same events give the same output, also across a snapshot and a restore."""

    store: StateStore
    may_hold_output = False  # that the last call of `process` has deferred

    def __init__[StateT: KeyState](self, processor: Processor[StateT]) -> None:
        self.name = processor.role
        self.fingerprint = processor.fingerprint
        self.batch_size = processor.batch_size
        self.diagnostics = processor.diagnostics
        self.metric_values = processor.diagnostics.metric_values
        self.error_policy = processor.error_policy

    @abstractmethod
    def process(self, events: Sequence[Event], may_defer_output: bool = False) -> list[Event]:
        """An event that cannot be used comes out as a DeadLetter, and its camera goes on.

        With `may_defer_output`, the output of `events` may come with the next call, so that batches overlap.
        """

    @abstractmethod
    def reset_if_invalid(self, key: str, is_input_lost: bool = False) -> list[Event]:
        """After a restore and its replay: reset the key if its settings changed or input since its snapshot is lost.

        Its IDs continue beyond any that it may have given out. Returns the output that the old state still held.
        """

    @abstractmethod
    def remove_key(self, key: str) -> None:
        """Forget the key's state and metric values."""

    @abstractmethod
    def expire_appearance(self, key: str) -> None:
        """Delete the key's crops and embeddings. No replay repeats this, so a checkpoint must follow at once."""

    @abstractmethod
    def rewind_stream(self, camera: str, stream: int, frame_number: int) -> None:
        """Discard the camera's state, and accept the frames after `frame_number` again. Its IDs stay used."""

    def restore_previous_frame(self, event: Event) -> None:  # noqa: B027
        """After a restore: the last processed frame again, for its image."""

    def get_idle_tick(self, key: str) -> IdleTick | None:
        """A tick at the time of the key's newest frame, if idleness would release any output."""
        return None


class _KeyedStage[StateT: KeyState](Stage):
    def __init__(self, processor: Processor[StateT]) -> None:
        super().__init__(processor)
        self._processor = processor
        self._store = KeyedStateStore(processor)
        self.store = self._store

    @abstractmethod
    def _process_event(self, event: Event, outputs: list[Event]) -> None:
        """Appends to `outputs`, so that what precedes an exception is kept."""

    def process(self, events: Sequence[Event], may_defer_output: bool = False) -> list[Event]:
        outputs: list[Event] = []
        for event in events:
            try:
                self._process_event(event, outputs)
            except FATAL_ERRORS:
                raise
            except Exception as error:
                outputs.append(self.error_policy.reject_event(event, error))
                if not isinstance(error, InvalidInputError):
                    outputs += self._reset_after_bug(get_partition_key(event))
        return outputs

    def _reset_after_bug(self, key: str) -> list[Event]:
        """The key's state may be inconsistent. Publish what it holds, if that is possible, and start anew."""
        entry = self._store.get_or_create_entry(key)
        try:
            return self._close_entry(entry)
        except Exception as error:
            self.diagnostics.warn_once(key, "close", f"{self.name} lost the pending output of {key!r}", error)
            entry.clear_state()
            return []

    def _close_entry(self, entry: KeyedState[StateT], is_removed: bool = False) -> list[Event]:
        outputs = [] if entry.state is None else self._processor.close_state(entry.state, is_removed)
        entry.clear_state()
        return outputs

    def reset_if_invalid(self, key: str, is_input_lost: bool = False) -> list[Event]:
        entry = self._store.entries[key]
        if not (entry.is_outdated or is_input_lost):
            return []
        outputs = self._close_entry(entry)
        entry.first_id += ID_LEASE
        return [] if is_input_lost else outputs  # the lost input may have published them already

    def expire_appearance(self, key: str) -> None:
        entry = self._store.entries.get(key)
        if entry is not None and entry.state is not None:
            self._processor.expire_appearance(entry.state)

    def rewind_stream(self, camera: str, stream: int, frame_number: int) -> None:
        entry = self._store.get_or_create_entry(camera)
        entry.clear_state()
        entry.deduplicator.rewind_stream(stream, frame_number)

    def remove_key(self, key: str) -> None:
        self._store.entries.pop(key, None)
        self.metric_values.pop(key, None)


class CameraStage[FrameT: FrameHeader, StateT: KeyState](_KeyedStage[StateT]):
    """Keeps each camera's frames unique and in order, and gives each stream a new state."""

    def __init__(self, processor: CameraProcessor[FrameT, StateT], is_fencing: bool = False) -> None:
        """Only the first stage is fencing, that is, chooses among a camera's producers. The rest follow its choice."""
        super().__init__(processor)
        self.processor = processor
        self._is_fencing = is_fencing

    def process(self, events: Sequence[Event], may_defer_output: bool = False) -> list[Event]:
        self.processor.prepare_batch(events)
        max_deferred_count = len(events) if may_defer_output else 0
        self.may_hold_output = max_deferred_count > 0
        return super().process(events) + self.processor.flush_batch(max_deferred_count)

    def _process_event(self, event: Event, outputs: list[Event]) -> None:
        if isinstance(event, self.processor.input_type):
            self._process_frame(event, outputs)
            return
        if not isinstance(event, IdleTick | EndOfStream):
            expected_type = get_type_name(self.processor.input_type)
            raise InvalidEventError(f"{self.name} reads {expected_type} events, not {get_type_name(type(event))}")
        outputs += self.processor.flush_batch()
        outputs += self._process_tick(event) if isinstance(event, IdleTick) else self._process_end(event)

    def _process_frame(self, frame: FrameT, outputs: list[Event]) -> None:
        entry = self._store.get_or_create_entry(frame.camera)
        metric_values = self.metric_values[frame.camera]
        metric_values["frames_in"] += 1
        if drop_reason := entry.deduplicator.get_drop_reason(frame, self._is_fencing):
            metric_values[f"skipped:{drop_reason}"] += 1
            self.diagnostics.warn_once(frame.camera, drop_reason, _DROP_MESSAGES[drop_reason].format(frame))
            return
        if frame.fps < MIN_FPS:
            raise InvalidEventError(f"fps is {frame.fps:g}; the minimum is {MIN_FPS:g}")
        if entry.state is None or entry.stream != frame.stream:
            outputs += self._close_entry(entry)
            entry.state = self.processor.create_state(frame, entry.first_id)
            entry.stream = frame.stream
        outputs += self.processor.process_frame(entry.state, frame)
        entry.deduplicator.record_frame(frame)

    def _process_tick(self, tick: IdleTick) -> list[Event]:
        entry = self._store.entries.get(tick.camera)
        if entry is None or entry.state is None:
            return []
        is_current = (tick.stream, tick.frame_number) == (entry.stream, entry.deduplicator.frame_number)
        return self.processor.process_idle_tick(entry.state, tick) if is_current else []

    def _process_end(self, end: EndOfStream) -> list[Event]:
        entry = self._store.entries.get(end.camera)
        if end.removed:
            outputs = []
            if entry is not None:
                outputs = self._close_entry(entry, is_removed=True)
                self._store.reserve_used_ids(end.camera)
            self.remove_key(end.camera)
            return [*outputs, end]
        if entry is not None and entry.state is not None and entry.stream == end.stream:
            return [*self._close_entry(entry), end]
        return []

    def restore_previous_frame(self, event: Event) -> None:
        if isinstance(event, self.processor.input_type):
            entry = self._store.entries.get(event.camera)
            if entry is not None and entry.state is not None:
                self.processor.restore_previous_frame(entry.state, event)

    def get_idle_tick(self, key: str) -> IdleTick | None:
        entry = self._store.entries.get(key)
        if entry is None or entry.state is None:
            return None
        time = self.processor.get_pending_time(entry.state)
        if time is None:
            return None
        return IdleTick(camera=key, stream=entry.stream, frame_number=entry.deduplicator.frame_number, time=time)


class SiteStage[EventT: SiteEvent, StateT: KeyState](_KeyedStage[StateT]):
    """Keeps one state for each site."""

    def __init__(self, processor: SiteProcessor[EventT, StateT]) -> None:
        super().__init__(processor)
        self.processor = processor

    def _process_event(self, event: Event, outputs: list[Event]) -> None:
        if not isinstance(event, self.processor.input_types):
            expected_types = " and ".join(map(get_type_name, self.processor.input_types))
            raise InvalidEventError(f"{self.name} reads {expected_types} events, not {get_type_name(type(event))}")
        entry = self._store.get_or_create_entry(event.site)
        if entry.state is None:
            entry.state = self.processor.create_state(entry.first_id)
        outputs += self.processor.process_event(entry.state, event)
