"""The input that a partition has processed since its snapshots, stored beside them.

A verified file needs a checkpoint in every transaction. For a stage that reads no images, the input of a transaction
is far smaller than a snapshot.
"""

import itertools
import time
from collections.abc import Iterator, Mapping

import msgspec

from schemas.codec import encode
from schemas.events import Event, Tracklets
from schemas.snapshots import encode_snapshot

KEY_PREFIX = b"\xfe"  # no UTF-8 text holds this byte
_MAX_BYTES = 1 << 20  # which bounds the replay


class Journal:
    def __init__(self) -> None:
        self.start_time: float | None = None  # monotonic, of the first entry
        self._entry_count = 0
        self._byte_count = 0
        self._unsaved_values: list[bytes] = []
        self._is_valid = False  # whether the snapshots, the entries and `_unsaved_values` give the current state

    def invalidate(self) -> None:
        """Makes the next checkpoint write snapshots."""
        self._is_valid = False
        self._unsaved_values = []

    def restart(self) -> None:
        """Call it when snapshots are written."""
        self.start_time = None
        self._entry_count = 0
        self._byte_count = 0
        self._unsaved_values = []
        self._is_valid = True

    def append_event(self, event: Event, value: bytes) -> None:
        """The stage is about to process `event`, which was decoded from `value`."""
        if self._is_valid:
            if isinstance(event, Tracklets):  # their crops are for other readers
                tracklets = [msgspec.structs.replace(tracklet, crops=[]) for tracklet in event.tracklets]
                value = encode(msgspec.structs.replace(event, tracklets=tracklets))
            self._unsaved_values.append(value)
            self._byte_count += len(value)
            if self._byte_count > _MAX_BYTES:
                self.invalidate()

    def create_entry(self) -> list[tuple[bytes, bytes]] | None:
        """Returns the key and value of an entry with the unsaved input, if any, or None if snapshots are needed."""
        if not self._is_valid:
            return None
        if not self._unsaved_values:
            return []
        value = encode_snapshot(msgspec.Raw(msgspec.msgpack.encode(self._unsaved_values)))
        self._unsaved_values = []
        self._entry_count += 1
        self.start_time = self.start_time or time.monotonic()
        return [(_get_key(self._entry_count), value)]


def _get_key(entry_number: int) -> bytes:
    return b"%b%d" % (KEY_PREFIX, entry_number)


def sort_entries(values_by_key: Mapping[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of the journal's entries, among those of a checkpoint, in order."""
    for key in map(_get_key, itertools.count(1)):
        if key not in values_by_key:
            return
        yield key, values_by_key[key]
