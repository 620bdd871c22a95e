"""The state of one input partition, and its checkpoint: a header, a snapshot for each key, and perhaps a journal."""

from collections.abc import Iterator, Mapping
from compression import zstd
from dataclasses import dataclass, field
from typing import NamedTuple

from kafka import KafkaConsumer, TopicPartition

from consumers.stage import Stage
from consumers.state_store import ID_LEASE, StateStore
from schemas.codec import InvalidEventError
from schemas.events import Detections, EndOfStream, Event, Frame, FrameHeader, Tracklets, get_partition_key
from schemas.packet_assembly import PacketAssembler
from schemas.snapshots import Checkpoint, decode_snapshot, encode_snapshot
from trackbus.kafka.journal import Journal
from trackbus.kafka.records import read_offset_ranges
from trackbus.kafka.sequencing import ProgressTable
from trackbus.topology import STAGES

HEADER_KEY = b""  # no camera or site has an empty name
_CHUNK_KEY_PREFIX = b"\xff"  # no UTF-8 text holds this byte
_ZSTD_MAGIC_NUMBER = b"\x28\xb5\x2f\xfd"  # no MessagePack map starts with it
_OBSERVATION_TYPES = (FrameHeader, Tracklets)
_IMAGE_TYPES = (Frame, Detections)


@dataclass
class PartitionState:
    index: int
    offset: int = 0  # of the next input record
    checkpoint_offset: int | None = None  # `offset` at the last checkpoint
    state_offset: int = 0  # reading the state topic from here finds the whole last checkpoint
    keys: set[str] = field(default_factory=set)
    checkpoint_next_ids: dict[str, int] = field(default_factory=dict)  # by key, at the last checkpoint
    image_offsets: dict[str, int] = field(default_factory=dict)  # by camera, of its last frame if that had an image
    needs_checkpoint: bool = False  # in the next transaction
    record_keys: set[bytes] = field(default_factory=set)  # of the last checkpoint's records
    progress: ProgressTable = field(default_factory=ProgressTable)
    exact_keys: set[str] = field(default_factory=set)  # of verified files: checkpointed after every input
    active_keys: set[str] = field(default_factory=set)  # have had a frame or a report since the last expiry check
    input_times: dict[str, float] = field(default_factory=dict)  # monotonic, by key whose appearance has not expired
    packets: PacketAssembler = field(default_factory=PacketAssembler)
    journal: Journal = field(default_factory=Journal)
    has_new_checkpoint: bool = True  # since the last expiry check; a restored one counts as new
    is_checkpoint_repeated: bool = False  # the next one only closes a segment
    segment_roll_time: float | None = None  # monotonic; a write after it closes the last checkpoint's segment

    def request_snapshots(self) -> None:
        """For a change of state that no replay repeats, or to remove the journal."""
        self.needs_checkpoint = True
        self.journal.invalidate()

    def record_event(self, event: Event, offset: int, is_sequenced: bool = False) -> None:
        """Call it for each event that the stage is about to process."""
        key = get_partition_key(event)
        self.keys.add(key)
        if key in self.exact_keys:
            self.needs_checkpoint = True
        if not isinstance(event, _OBSERVATION_TYPES):
            if isinstance(event, EndOfStream):
                self.journal.invalidate()  # nothing of a stream stays in the state topic after its end
            return
        self.active_keys.add(key)
        if is_sequenced:
            self.exact_keys.add(key)
        elif self.exact_keys:
            self.exact_keys.discard(key)
        if isinstance(event, _IMAGE_TYPES) and event.image is not None:
            self.image_offsets[key] = offset
        elif self.image_offsets:
            self.image_offsets.pop(key, None)

    def exceeds_id_leases(self, store: StateStore) -> bool:
        """Whether, without a new checkpoint, an ID could be reused after a crash that also lost the input."""
        if self.keys != self.checkpoint_next_ids.keys():
            return True
        stored_keys = store.get_keys()
        return any(
            key not in stored_keys or store.get_next_id(key) - next_id >= ID_LEASE
            for key, next_id in self.checkpoint_next_ids.items()
        )


class CheckpointRecords(NamedTuple):
    values: dict[bytes, bytes | None]  # by key, in order
    has_snapshots: bool  # so no earlier record is needed


def create_checkpoint(stage: Stage, partition: PartitionState, max_value_bytes: int) -> CheckpointRecords:
    """Returns a header and a journal entry if it can, and else a header and snapshots.

    A value longer than `max_value_bytes` is split into chunks. With snapshots, each earlier record that has no
    successor gets a tombstone.
    """
    store = stage.store
    values = None
    if partition.exact_keys and partition.keys == partition.checkpoint_next_ids.keys() <= store.get_keys():
        values = partition.journal.create_entry()
    has_snapshots = values is None
    if values is None:
        values = list(_encode_snapshots(stage, partition))
    if partition.exact_keys:  # these checkpoints are frequent
        values = [(key, zstd.compress(value, level=1)) for key, value in values]
    records: dict[bytes, bytes | None] = {}
    for key, value in [(HEADER_KEY, _encode_header(store, partition)), *values]:
        for index, start in enumerate(range(0, len(value), max_value_bytes)):
            records[_get_chunk_key(key, index)] = value[start : start + max_value_bytes]
    if not has_snapshots:
        partition.record_keys |= records.keys()
        return CheckpointRecords(records, has_snapshots=False)
    obsolete_keys = partition.record_keys - records.keys()
    partition.record_keys = set(records)
    return CheckpointRecords(records | dict.fromkeys(obsolete_keys), has_snapshots=True)


def read_checkpoints(
    consumer: KafkaConsumer, ranges: Mapping[TopicPartition, range]
) -> dict[TopicPartition, dict[bytes, bytes]]:
    """Returns, for each range of a state topic, the newest record of each key that has not been deleted."""
    records: dict[TopicPartition, dict[bytes, bytes]] = {partition: {} for partition in ranges}
    for record in read_offset_ranges(consumer, ranges):
        values = records[TopicPartition(record.topic, record.partition)]
        if record.value:
            values[record.key] = record.value
        else:
            values.pop(record.key, None)
    return records


def join_chunks(records: Mapping[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yields the whole value of each key, given the records of a checkpoint."""
    for key in records:
        if not key.startswith(_CHUNK_KEY_PREFIX):
            chunks: list[bytes] = []
            while chunk := records.get(_get_chunk_key(key, len(chunks))):
                chunks.append(chunk)
            yield key, b"".join(chunks)


def decode_state_value[T](value: bytes, value_type: type[T]) -> T:
    """Decodes a whole value, which may be compressed. Raises InvalidEventError, whatever the bytes."""
    try:
        return decode_snapshot(zstd.decompress(value) if value.startswith(_ZSTD_MAGIC_NUMBER) else value, value_type)
    except zstd.ZstdError as error:
        raise InvalidEventError(f"the snapshot is damaged: {error}") from error


def _get_chunk_key(key: bytes, index: int) -> bytes:
    return key if index == 0 else b"%b%d:%b" % (_CHUNK_KEY_PREFIX, index, key)


def _encode_snapshots(stage: Stage, partition: PartitionState) -> Iterator[tuple[bytes, bytes]]:
    partition.keys &= stage.store.get_keys()
    partition.exact_keys &= partition.keys
    partition.image_offsets = {key: offset for key, offset in partition.image_offsets.items() if key in partition.keys}
    if partition.exact_keys and not STAGES[stage.name].reads_images:
        partition.journal.restart()
    else:
        partition.journal = Journal()
    for key in partition.keys:
        value = encode_snapshot(stage.store.snapshot(key))
        stage.metric_values[key]["snapshot_bytes"] = len(value)
        yield key.encode(), value


def _encode_header(store: StateStore, partition: PartitionState) -> bytes:
    """Also marks the partition as checkpointed."""
    partition.checkpoint_offset = partition.offset
    partition.checkpoint_next_ids = {key: store.get_next_id(key) for key in partition.keys}
    partition.needs_checkpoint = False
    partition.has_new_checkpoint = not partition.is_checkpoint_repeated
    partition.is_checkpoint_repeated = False
    header = Checkpoint(
        offset=partition.offset,
        first_id=store.first_id_by_partition[partition.index],
        image_offsets=partition.image_offsets,
        streams=list(partition.progress.streams.values()),
        exact_keys=sorted(partition.exact_keys),
        packet_offsets=partition.packets.get_offset_ranges(),
    )
    return encode_snapshot(header)
