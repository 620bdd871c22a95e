"""Keeping copies of a file's records that a stage has not read, in order to send them again if they expire."""

import logging
import time
from collections import deque
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

from schemas.codec import decode, encode
from schemas.events import VideoPackets
from schemas.packet_assembly import VIDEO_EVENT_TYPES, PacketAssembler
from schemas.snapshots import START_POSITION, Position
from trackbus.kafka.records import read_offset_ranges
from trackbus.kafka.sequencing import SequenceHeader, StreamKey, parse_sequence_header
from trackbus.kafka.topic_admin import TopicAdmin

log = logging.getLogger("trackbus")

_MAX_STALL_SECONDS = 5.0  # and at most a quarter of the retention


class _Copy(NamedTuple):
    header: SequenceHeader
    record: ConsumerRecord


class PartitionResender:
    """Watches one input partition of one stage. It reads nothing while that stage keeps up."""

    def __init__(
        self,
        partition: TopicPartition,
        retention_seconds: float,
        topics: TopicAdmin,
        consumer: KafkaConsumer,
        producer: KafkaProducer,
    ) -> None:
        self._partition = partition
        self._stall_seconds = min(_MAX_STALL_SECONDS, retention_seconds / 4)
        self._topics = topics
        self._consumer = consumer
        self._producer = producer
        self._end_samples: deque[tuple[float, int]] = deque()  # monotonic times, and end offsets not yet committed
        self._copies: list[_Copy] = []
        self._packets_since_keyframe: dict[StreamKey, list[VideoPackets]] = {}  # that the stage has received
        self._read_offset = 0
        self.is_stalled = False
        """Some of the producer's records have waited for long enough to be copied."""
        self.is_recovering = False
        """The stage has missed a record, and drops those after it."""

    def update(
        self,
        committed_offset: int,
        end_offset: int,
        streams: Container[StreamKey],
        fetch_received: Callable[[], Mapping[StreamKey, Position] | None],
        fetch_keyframe_offsets: Callable[[], list[int]],
    ) -> None:
        """Copies and resends records as needed.

        Args:
            committed_offset: The stage's.
            end_offset: The partition's.
            streams: This producer's.
            fetch_received: Returns the stage's progress, or None if it keeps none.
            fetch_keyframe_offsets: Returns the offsets of the keyframes on which the stage's next frames depend.
        """
        now = time.monotonic()
        if not self._end_samples or self._end_samples[-1][1] < end_offset:
            self._end_samples.append((now, end_offset))
        while self._end_samples and self._end_samples[0][1] <= committed_offset:
            self._end_samples.popleft()
        is_late = bool(self._end_samples) and now - self._end_samples[0][0] > self._stall_seconds

        if is_late or self.is_recovering:
            is_continuing = bool(self._copies) or self.is_recovering
            start_offset = 0 if is_continuing else min([committed_offset, *fetch_keyframe_offsets()])
            self._copy_records(max(self._read_offset, start_offset), streams)
        if not self._copies:
            self.is_recovering = False
        elif self._copies[0].record.offset < committed_offset:
            self._check_consumed_copies(committed_offset, fetch_received())
        if is_late and self._copies and not self.is_stalled:
            log.info("%s, partition %d: keeping copies of the records that are not being read", *self._partition)
        self.is_stalled = is_late and bool(self._copies)

    def _copy_records(self, start_offset: int, streams: Container[StreamKey]) -> None:
        end_offset = self._topics.fetch_offsets([self._partition], isolation_level="read_committed")[self._partition]
        self._read_offset = start_offset
        for record in read_offset_ranges(self._consumer, {self._partition: range(start_offset, end_offset)}):
            header = parse_sequence_header(record.headers)
            if header and header.stream_key in streams:
                self._copies.append(_Copy(header, record))
            self._read_offset = record.offset + 1
        self._read_offset = max(start_offset, end_offset)

    def _check_consumed_copies(self, committed_offset: int, received: Mapping[StreamKey, Position] | None) -> None:
        if received is None:
            self._copies.clear()
            return
        copies = self._copies
        self._copies = []
        for copy in copies:
            if copy.header.position > received.get(copy.header.stream_key, START_POSITION):
                self._copies.append(copy)
            else:
                self._keep_packets(copy)
        if not self._copies or self._copies[0].record.offset >= committed_offset:
            return
        if not self.is_recovering:
            self.is_recovering = True  # the next update copies what the stage has dropped in the meantime
        elif self._copies[-1].record.offset < committed_offset:
            self._resend_copies(dict(received))

    def _keep_packets(self, copy: _Copy) -> None:
        event = decode(copy.record.value)
        packets = self._packets_since_keyframe.pop(copy.header.stream_key, [])
        if isinstance(event, VIDEO_EVENT_TYPES) and (chunk := event.video) is not None:
            if chunk.start == 0:
                packets.clear()
            packets.append(
                VideoPackets(camera=event.camera, stream=event.stream, frame_number=event.frame_number, video=chunk)
            )
            self._packets_since_keyframe[copy.header.stream_key] = packets

    def _resend_copies(self, positions: dict[StreamKey, Position]) -> None:
        """Sends those that continue from `positions`. The others follow a gap that only a rerun can fill."""
        topic, partition = self._partition
        futures = []
        assembler = PacketAssembler()  # it holds what the stage will hold
        for stream_key in {copy.header.stream_key for copy in self._copies}:
            for packets_event in self._packets_since_keyframe.get(stream_key, ()):
                assembler.add_event(packets_event)
                key = packets_event.camera.encode()
                futures.append(self._producer.send(topic, encode(packets_event), key, partition=partition))
        for header, record in sorted(self._copies, key=lambda copy: copy.header.position):
            event = decode(record.value)
            is_next = header.previous <= positions.get(header.stream_key, START_POSITION) < header.position
            if is_next and assembler.has_earlier_packets(event):
                assembler.add_event(event)
                positions[header.stream_key] = header.position
                futures.append(self._producer.send(topic, record.value, record.key, record.headers, partition))
        for future in futures:
            future.get()
        self._copies.clear()
        if futures:
            log.info("%s, partition %d: sent %d records again after some had expired", *self._partition, len(futures))
