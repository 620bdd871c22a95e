"""The header of a tracker's or a refiner's snapshot: its format version, and the name of what wrote it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec

from trackcore.errors import SnapshotError

SNAPSHOT_VERSION = 2  # version 1 has no header; see legacy_v1

type Snapshot = dict[str, Any]  # of values that MessagePack can store
type Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


def create_header(kind: str, name: str) -> Snapshot:
    """`kind` is "tracker" or "refiner"."""
    return {"version": SNAPSHOT_VERSION, kind: name}


def check_header(snapshot: object, kind: str, name: str) -> None:
    """Raise SnapshotError unless a `kind` called `name` wrote `snapshot` in this version."""
    if not isinstance(snapshot, dict):
        raise SnapshotError(f"a snapshot must be a dict, not {type(snapshot).__name__}")
    version = snapshot.get("version")
    if version != SNAPSHOT_VERSION:
        raise SnapshotError(f"the snapshot has version {version!r}; this trackcore writes version {SNAPSHOT_VERSION}")
    if kind not in snapshot:
        raise SnapshotError(f"the snapshot is not a {kind}'s: it has no key {kind!r}")
    if snapshot[kind] != name:
        raise SnapshotError(f"the snapshot belongs to {kind} {snapshot[kind]!r}, but this {kind} is {name!r}")


def read_count(value: object) -> int:
    return msgspec.convert(value, Count)


@contextmanager
def translate_snapshot_errors(kind: str) -> Iterator[None]:
    """Raise SnapshotError for the errors that reading a missing or ill-typed value causes."""
    try:
        yield
    except SnapshotError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError, zlib.error) as error:
        raise SnapshotError(f"malformed {kind} snapshot: {error!r}") from error
