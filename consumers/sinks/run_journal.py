"""The record that a run leaves for the next one in the same output directory: its files, and the IDs it has used."""

from pathlib import Path

import msgspec

from schemas.events import Event, Identities, Tracks
from trackcore.errors import InvalidInputError

_ID_LEASE = 1000  # IDs reserved with each write to the journal


class _Entry(msgspec.Struct, omit_defaults=True):
    output: str = ""  # a path relative to the directory
    next_id: int = 1  # no track ID or global ID in the directory reaches this


class RunJournal:
    """An append-only JSON Lines file. Each entry is written before what it describes, so it holds after a crash.

    It is also a sink, which must come before those that write IDs.
    """

    def __init__(self, path: Path) -> None:
        """Raises InvalidInputError if the file is malformed."""
        self._path = path
        entries = _read_entries(path)
        self.previous_outputs = list(dict.fromkeys(entry.output for entry in entries if entry.output))
        self.next_id = max((entry.next_id for entry in entries), default=1)

    def start_run(self) -> None:
        """Forget the previous run's files. Its IDs stay reserved."""
        temporary_path = self._path.with_name(f"{self._path.name}-new")
        temporary_path.write_bytes(_encode_entry(_Entry(next_id=self.next_id)))
        temporary_path.replace(self._path)

    def record_output(self, name: str) -> None:
        self._append_entry(_Entry(output=name))

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracks) and event.ids:
            self._reserve_id(max(event.ids))
        elif isinstance(event, Identities) and event.assignments:
            self._reserve_id(max(assignment.global_id for assignment in event.assignments))

    def close(self) -> None:
        """Nothing is buffered."""

    def _reserve_id(self, used_id: int) -> None:
        if used_id >= self.next_id:
            self.next_id = used_id + _ID_LEASE
            self._append_entry(_Entry(next_id=self.next_id))

    def _append_entry(self, entry: _Entry) -> None:
        with self._path.open("ab") as file:
            file.write(_encode_entry(entry))


def _encode_entry(entry: _Entry) -> bytes:
    return msgspec.json.encode(entry) + b"\n"


def _read_entries(path: Path) -> list[_Entry]:
    if not path.exists():
        return []
    complete_lines = path.read_bytes().rpartition(b"\n")[0]  # a full disk may have truncated the last one
    try:
        entries = msgspec.json.Decoder(_Entry).decode_lines(complete_lines)
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"{path} is malformed: {error}. Delete it, or choose another --out") from error
    for entry in entries:
        if Path(entry.output).is_absolute() or ".." in Path(entry.output).parts:
            raise InvalidInputError(f"{path} names {entry.output!r}, which is outside its directory. Delete it")
    return entries
