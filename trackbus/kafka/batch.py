"""The input of one transaction."""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from kafka import TopicPartition
from kafka.consumer.fetcher import ConsumerRecord

from consumers.stage import Stage
from schemas.events import CameraEvent, DeadLetter, Detections, Event, Frame, FrameHeader, VideoPackets
from schemas.packet_assembly import lacks_keyframe
from trackbus.kafka.checkpoints import PartitionState
from trackbus.kafka.records import parse_record
from trackbus.kafka.sequencing import INPUT_TOPICS, SequenceHeader, parse_sequence_header
from trackbus.topology import STAGES

_IMAGE_TYPES = (Frame, Detections)
_PIXELS_PER_JPEG_BYTE = 8
# Without images, a few events at a time are decoded, processed and encoded, so that their objects stay in the CPU's
# cache. With images, the whole batch is one chunk, which occupies every core.
_CHUNK_EVENT_COUNT = 12


class Chunk(NamedTuple):
    events: list[Event]  # to process
    dead_letters: list[Event]


class Batch:
    """Holds the events so that no function that polls does: kafka-python keeps such a function's stack frame alive."""

    def __init__(self, stage: Stage, states: Mapping[TopicPartition, PartitionState], partition_count: int) -> None:
        self._stage = stage
        self._states = states
        self._partition_count = partition_count
        self._reads_images = STAGES[stage.name].reads_images
        self._records: list[tuple[PartitionState, ConsumerRecord]] = []
        self._has_images = False
        self.next_offsets = {partition: state.offset for partition, state in states.items()}
        self.events: list[Event] = []  # of each record, if the stage reads images; a dead letter for an unusable one
        self.byte_count = 0  # a video frame counts as a JPEG would, so that a limit also bounds the decoded images
        self.has_live_frames = False

    @property
    def record_count(self) -> int:
        return len(self._records)

    def add_records(self, records_by_partition: Mapping[TopicPartition, list[ConsumerRecord]]) -> None:
        for partition, records in records_by_partition.items():
            state = self._states.get(partition)
            if state is None:
                continue  # it was assigned during the poll, and is read again once it is restored
            self.next_offsets[partition] = records[-1].offset + 1
            for record in records:
                self._records.append((state, record))
                self.byte_count += record.serialized_value_size
                if self._reads_images:
                    self._add_event(self._parse_record(record))

    def _parse_record(self, record: ConsumerRecord) -> Event:
        return parse_record(self._stage.error_policy, record, self._partition_count)

    def _add_event(self, event: Event) -> None:
        self.events.append(event)
        if not isinstance(event, _IMAGE_TYPES):
            return
        if event.video is not None:
            self.byte_count += event.width * event.height // _PIXELS_PER_JPEG_BYTE
        if event.video is not None or event.image is not None:
            self._has_images = True
        if isinstance(event, Frame) and event.live:
            self.has_live_frames = True

    def drain_chunks(self, dropped_indices: Container[int]) -> Iterator[Chunk]:
        """Each chunk must be processed before the next is requested. Updates the partitions' states."""
        chunk_size = self.record_count if self._has_images else _CHUNK_EVENT_COUNT
        for indices in itertools.batched(range(self.record_count), chunk_size, strict=False):
            yield self._create_chunk(indices, dropped_indices)
        self.events = []
        self._records = []

    def _create_chunk(self, indices: Iterable[int], dropped_indices: Container[int]) -> Chunk:
        chunk = Chunk([], [])
        for index in indices:
            state, record = self._records[index]
            event = self.events[index] if self._reads_images else self._parse_record(record)
            header = parse_sequence_header(record.headers) if record.headers else None
            if header and not self._accept_sequenced(event, state, header):
                continue
            state.packets.add_event(event, record.offset)  # later frames depend on those that are dropped
            if index in dropped_indices or isinstance(event, VideoPackets):
                continue
            if isinstance(event, DeadLetter):
                chunk.dead_letters.append(event)
            elif isinstance(event, Frame) and event.live and lacks_keyframe(event):
                self._stage.metric_values[event.camera].update(("frames_in", "skipped:no_keyframe"))
            else:
                state.record_event(event, record.offset, header is not None)
                state.journal.append_event(event, record.value)
                chunk.events.append(event)
        return chunk

    def _accept_sequenced(self, event: Event, state: PartitionState, header: SequenceHeader) -> bool:
        stage = self._stage
        state.needs_checkpoint = True
        frame_number = header.rewind_frame_number
        is_output_final = STAGES[stage.name].routes.default_topic not in INPUT_TOPICS  # so it must never repeat
        if (
            frame_number is not None
            and not is_output_final
            and state.progress.rewind_stream(header.stream_key, frame_number)
        ):
            stage.rewind_stream(header.camera, header.stream, max(0, frame_number - 1))
            state.request_snapshots()
        order = state.progress.receive_record(header) if state.packets.has_earlier_packets(event) else "gap"
        if order == "gap":
            message = f"{stage.name}: input of {header.camera!r} has expired; waiting for its producer to send it again"
            stage.diagnostics.warn_once(header.camera, "gap", message)
            if isinstance(event, FrameHeader):
                stage.metric_values[event.camera].update(("frames_in", "skipped:gap"))
            return False
        return order == "next" or isinstance(event, CameraEvent)  # a camera stage counts and drops duplicates itself
