"""Restoring partitions: read the last checkpoint, then replay the input up to the committed offset without output."""

import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Mapping

from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.admin import OffsetSpec
from kafka.consumer.fetcher import ConsumerRecord

from consumers.diagnostics import STAGE_SCOPE
from consumers.stage import Stage
from schemas.codec import InvalidEventError, NewerVersionError, decode
from schemas.events import DeadLetter, Event, VideoPackets, get_partition_key
from schemas.packet_assembly import lacks_keyframe
from schemas.snapshots import Checkpoint, Snapshot
from trackbus.kafka import journal
from trackbus.kafka.checkpoints import HEADER_KEY, PartitionState, decode_state_value, join_chunks, read_checkpoints
from trackbus.kafka.clients import FatalKafkaError, compute_partition
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.records import parse_record, read_offset_ranges
from trackbus.kafka.sequencing import ProgressTable
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.runners.load_shedding import select_frames_to_drop
from trackbus.topology import STAGES
from trackcore.errors import InvalidInputError, SnapshotError

log = logging.getLogger("trackbus")

_REPLAY_BATCH_SIZE = 64  # records


class PartitionRestorer:
    def __init__(self, stage: Stage, topics: TopicAdmin, consumer: KafkaConsumer) -> None:
        """`consumer` belongs to no group."""
        self._stage = stage
        self._topics = topics
        self._consumer = consumer
        self._state_topic = topics.prefix + topics.get_state_topic(stage.name)
        self._partition_count = topics.partitions[STAGES[stage.name].input_topic]
        self._packet_offsets: dict[str, tuple[int, int]] = {}  # of the checkpoints that are being restored

    def restore_partitions(
        self, commits: Mapping[TopicPartition, OffsetAndMetadata | None]
    ) -> tuple[dict[TopicPartition, PartitionState], list[Event]]:
        """Restores the keys of these input partitions into the stage.

        Returns:
            The state of each partition, and the pending output of the keys that had to be reset.

        Raises:
            FatalKafkaError: A snapshot is corrupt, or of a newer version.
        """
        earliest_offsets = self._topics.fetch_offsets(list(commits), OffsetSpec.EARLIEST)
        states = {}
        for partition, commit in commits.items():
            state = PartitionState(partition.partition, commit.offset if commit else earliest_offsets[partition])
            state.state_offset = CommitMetadata.parse(commit).state_offset
            state.progress = ProgressTable(accepts_late_start=commit is None)
            states[partition] = state
        self._packet_offsets = {}
        stage_metric_values = self._stage.metric_values[STAGE_SCOPE].copy()  # a replay must not count anything twice
        invalid_keys = self._load_checkpoints(list(states.values()))
        for partition, state in states.items():
            earliest_offset = earliest_offsets[partition]
            if state.checkpoint_offset is None:
                continue
            if state.checkpoint_offset < min(state.offset, earliest_offset):  # the input to replay has expired
                invalid_keys |= state.keys - state.exact_keys
            else:
                self._restore_images(partition, state, earliest_offset)
                invalid_keys |= self._replay_input(partition, state, state.checkpoint_offset, earliest_offset)
        self._stage.metric_values[STAGE_SCOPE] = stage_metric_values

        outputs: list[Event] = []
        for partition, state in states.items():
            outputs += self._reset_invalid_keys(state, invalid_keys)
            self._skip_expired_input(partition, state, earliest_offsets[partition])
            self._stage.metric_values[STAGE_SCOPE]["restores"] += len(state.keys)
        return states, outputs

    def _load_checkpoints(self, states: list[PartitionState]) -> set[str]:
        """Returns the keys whose stored state is malformed."""
        states_by_partition = {TopicPartition(self._state_topic, state.index): state for state in states}
        end_offsets = self._topics.fetch_offsets(list(states_by_partition))
        ranges = {
            partition: range(state.state_offset, end_offsets[partition])
            for partition, state in states_by_partition.items()
        }
        malformed_keys = set()
        for partition, records in read_checkpoints(self._consumer, ranges).items():
            state = states_by_partition[partition]
            state.record_keys = set(records)
            values_by_key = dict(join_chunks(records))
            for record_key, value in values_by_key.items():
                key = record_key.decode(errors="replace")
                if record_key == HEADER_KEY:
                    self._load_header(state, self._decode_snapshot(key, value, Checkpoint))
                elif record_key.startswith(journal.KEY_PREFIX):
                    continue
                elif not self._load_snapshot(state, key, self._decode_snapshot(key, value, Snapshot)):
                    malformed_keys.add(key)
            for record_key, value in journal.sort_entries(values_by_key):
                entry = self._decode_snapshot(record_key.decode(errors="replace"), value, list[bytes])
                self._stage.process([decode(event_value) for event_value in entry])
                state.journal.start_time = time.monotonic()
        return malformed_keys

    def _decode_snapshot[T](self, key: str, value: bytes, snapshot_type: type[T]) -> T:
        try:
            return decode_state_value(value, snapshot_type)
        except InvalidEventError as error:
            remedy = "the newer trackbus" if isinstance(error, NewerVersionError) else "`trackbus purge --state`"
            raise FatalKafkaError(
                f"{self._state_topic}, key {key!r}: {error}. Continuing could reuse IDs: run {remedy}"
            ) from error

    def _load_header(self, state: PartitionState, header: Checkpoint) -> None:
        state.checkpoint_offset = header.offset
        state.image_offsets = header.image_offsets
        self._packet_offsets |= header.packet_offsets
        state.exact_keys = set(header.exact_keys)
        state.progress = ProgressTable(header.streams or (), accepts_late_start=header.streams is None)
        self._stage.store.first_id_by_partition[state.index] = header.first_id

    def _load_snapshot(self, state: PartitionState, key: str, snapshot: Snapshot) -> bool:
        """Returns False if the state is malformed. The key then keeps only its next ID and its deduplicator."""
        state.keys.add(key)
        state.active_keys.add(key)
        state.checkpoint_next_ids[key] = snapshot.next_id
        try:
            self._stage.store.restore(key, snapshot)
        except SnapshotError as error:
            log.warning("%s: %s; its state is reset", key, error)
            snapshot.state = None
            self._stage.store.restore(key, snapshot)
            return False
        return True

    def _restore_images(self, partition: TopicPartition, state: PartitionState, earliest_offset: int) -> None:
        """Reads each camera's packets since its keyframe, and its last frame."""
        packet_ranges = {
            camera: range(first_offset, last_offset + 1)
            for camera, (first_offset, last_offset) in self._packet_offsets.items()
            if compute_partition(camera, self._partition_count) == state.index
        }
        image_offsets = set(state.image_offsets.values())
        ranges = [*packet_ranges.values(), *(range(offset, offset + 1) for offset in image_offsets)]
        for offsets in _merge_ranges(ranges, earliest_offset):
            for record in read_offset_ranges(self._consumer, {partition: offsets}):
                event = parse_record(self._stage.error_policy, record, self._partition_count)
                if record.offset in packet_ranges.get(get_partition_key(event), ()):
                    state.packets.add_event(event, record.offset)
                if record.offset in image_offsets:
                    with contextlib.suppress(InvalidInputError):  # it was rejected the first time too
                        self._stage.restore_previous_frame(event)

    def _replay_input(
        self, partition: TopicPartition, state: PartitionState, start_offset: int, earliest_offset: int
    ) -> set[str]:
        """Returns the cameras whose replay was not exact, because their keyframe has expired."""
        cameras = set()
        records = read_offset_ranges(self._consumer, {partition: range(start_offset, state.offset)})
        for record_batch in itertools.batched(records, _REPLAY_BATCH_SIZE, strict=False):
            cameras |= self._replay_records(state, record_batch)
        expired_cameras = {camera for camera, offsets in self._packet_offsets.items() if offsets[0] < earliest_offset}
        return cameras & expired_cameras

    def _replay_records(self, state: PartitionState, records: Iterable[ConsumerRecord]) -> set[str]:
        """Returns the cameras that lack a keyframe. No record is sequenced, since a checkpoint follows each that is."""
        events: deque[Event] = deque()
        for record in records:
            event = parse_record(self._stage.error_policy, record, self._partition_count)
            state.packets.add_event(event, record.offset)
            if not isinstance(event, DeadLetter | VideoPackets):
                state.record_event(event, record.offset)
                events.append(event)
        cameras = {get_partition_key(event) for event in events if lacks_keyframe(event)}
        # The log does not say which live frames detect dropped, so only each camera's newest is replayed.
        dropped_indices = select_frames_to_drop(events, 0, self._stage.metric_values)
        for index in range(len(events)):
            event = events.popleft()  # a processed event holds its decoded image, so it must not stay referenced
            if index not in dropped_indices:
                self._stage.process([event])
        return cameras

    def _reset_invalid_keys(self, state: PartitionState, invalid_keys: set[str]) -> list[Event]:
        outputs = []
        for key in state.keys & self._stage.store.get_keys():
            self._stage.metric_values.pop(key, None)
            if key in invalid_keys or self._stage.store.is_outdated(key):
                state.needs_checkpoint = True
                outputs += self._stage.reset_if_invalid(key, is_input_lost=key in invalid_keys)
        return outputs

    def _skip_expired_input(self, partition: TopicPartition, state: PartitionState, earliest_offset: int) -> None:
        if (lost_count := earliest_offset - state.offset) > 0:
            log.warning("%s, partition %d: %d offsets expired before they were read", *partition, lost_count)
            self._stage.metric_values[STAGE_SCOPE]["lost_offsets"] += lost_count
            state.offset = earliest_offset
            state.needs_checkpoint = True


def _merge_ranges(ranges: Iterable[range], min_offset: int) -> list[range]:
    """Returns their union from `min_offset` on, as disjoint ranges in order."""
    merged: list[range] = []
    for offsets in sorted(ranges, key=lambda offsets: offsets.start):
        if merged and offsets.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, offsets.stop))
        elif offsets.stop > min_offset:
            merged.append(range(max(offsets.start, min_offset), offsets.stop))
    return merged
