"""A stage's state by key, and the IDs that each key has used."""

import zlib
from collections import defaultdict
from collections.abc import Callable, KeysView
from dataclasses import dataclass, field
from typing import Protocol

from consumers.deduplication import FrameDeduplicator
from consumers.processor import KeyState, Processor
from schemas.snapshots import Snapshot
from trackcore.errors import SnapshotError

ID_LEASE = 1000  # the number of IDs that a key may give out after its last stored snapshot

# What decoding raises for a state whose checksum is right, but whose content is not.
_MALFORMED_STATE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, zlib.error)


class StateStore(Protocol):
    """The operations that runners need, which do not depend on the type of the state."""

    get_partition: Callable[[str], int]
    """The keys of one partition move between workers together."""
    first_id_by_partition: defaultdict[int, int]
    """The first ID of a new key. Removing a camera raises it above that camera's IDs."""

    def get_keys(self) -> KeysView[str]: ...

    def get_next_id(self, key: str) -> int: ...

    def is_outdated(self, key: str) -> bool:
        """Whether the key's state was stored under another fingerprint."""

    def snapshot(self, key: str) -> Snapshot: ...

    def restore(self, key: str, snapshot: Snapshot) -> None:
        """Raises SnapshotError if the state is malformed."""


@dataclass
class KeyedState[StateT: KeyState]:
    first_id: int
    deduplicator: FrameDeduplicator = field(default_factory=FrameDeduplicator)
    state: StateT | None = None  # None between streams
    stream: int = -1  # the stream that `state` belongs to
    is_outdated: bool = False

    @property
    def next_id(self) -> int:
        return self.first_id if self.state is None else self.state.next_id

    def clear_state(self) -> None:
        """The IDs that the state gave out stay used."""
        self.first_id = self.next_id
        self.state = None
        self.is_outdated = False


class KeyedStateStore[StateT: KeyState](StateStore):
    def __init__(self, processor: Processor[StateT]) -> None:
        self._processor = processor
        self.entries: dict[str, KeyedState[StateT]] = {}
        self.get_partition = lambda key: 0
        self.first_id_by_partition = defaultdict(lambda: 1)

    def get_keys(self) -> KeysView[str]:
        return self.entries.keys()

    def get_next_id(self, key: str) -> int:
        return self.entries[key].next_id

    def is_outdated(self, key: str) -> bool:
        return self.entries[key].is_outdated

    def get_or_create_entry(self, key: str) -> KeyedState[StateT]:
        entry = self.entries.get(key)
        if entry is None:
            entry = KeyedState(self.first_id_by_partition[self.get_partition(key)])
            self.entries[key] = entry
        return entry

    def reserve_used_ids(self, key: str) -> None:
        """Before a key is removed for good: a camera that returns under the same name must reuse no ID."""
        partition = self.get_partition(key)
        self.first_id_by_partition[partition] = max(self.first_id_by_partition[partition], self.get_next_id(key))

    def snapshot(self, key: str) -> Snapshot:
        entry = self.entries[key]
        state = None if entry.state is None else {"stream": entry.stream, **entry.state.snapshot()}
        cursor, takeover = entry.deduplicator.snapshot()
        return Snapshot(
            fingerprint=self._processor.fingerprint,
            cursor=cursor,
            takeover=takeover,
            next_id=entry.next_id,
            state=state,
        )

    def restore(self, key: str, snapshot: Snapshot) -> None:
        entry = KeyedState[StateT](snapshot.next_id, FrameDeduplicator(snapshot.cursor, snapshot.takeover))
        if snapshot.state is not None:
            entry.is_outdated = snapshot.fingerprint != self._processor.fingerprint
            try:
                entry.stream = int(snapshot.state["stream"])
                entry.state = self._processor.deserialize_state(snapshot.state)
            except _MALFORMED_STATE_ERRORS as error:
                raise SnapshotError(f"malformed {self._processor.role} snapshot of {key!r}: {error!r}") from error
        self.entries[key] = entry
