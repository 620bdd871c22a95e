"""From a stage's output events to the records of a transaction."""

from collections.abc import Iterable, Mapping

import msgspec
from kafka import TopicPartition

from consumers.stage import Stage
from schemas.events import Event, IdleTick, get_partition_key
from trackbus.kafka.checkpoints import PartitionState
from trackbus.kafka.clients import compute_partition
from trackbus.kafka.packet_writer import PacketWriter
from trackbus.kafka.sequencing import INPUT_TOPICS, RecordHeaders, create_sequence_headers, is_sequenceable
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.topology import DEAD_LETTER_TOPIC, STAGES


class OutputRecord(msgspec.Struct, gc=False):
    topic: str  # with the prefix
    partition: int
    key: bytes
    value: bytes
    headers: RecordHeaders | None


class OutputEncoder:
    """Holds the records until a transaction takes them. It assumes that every record is committed."""

    def __init__(
        self, stage: Stage, topics: TopicAdmin, configs: TopicConfigs, states: Mapping[TopicPartition, PartitionState]
    ) -> None:
        """`configs` are those of the topics that the worker may use, and `states` is a view of all that it owns."""
        self._stage = stage
        self._spec = STAGES[stage.name]
        self._topics = topics
        self._max_value_bytes = {name: config.max_value_bytes for name, config in configs.items()}
        self._states = states
        self._writer = PacketWriter(configs[self._spec.routes.default_topic].get_seconds("retention.ms"))
        self._has_verified_streams = False
        self._records: list[OutputRecord] = []

    def add_outputs(self, events: Iterable[Event]) -> None:
        self._has_verified_streams = any(state.progress.streams for state in self._states.values())
        for event in events:
            topic = self._spec.routes.get_topic(event)
            if topic in self._max_value_bytes:
                self._add_event(event, topic)
            else:  # an optional one
                message = (
                    f"{self._topics.prefix}{topic} does not exist or is not writable, so nothing is counted: "
                    f"create it, grant Write and DescribeConfigs on it, and restart {self._stage.name}"
                )
                self._stage.diagnostics.warn_once(topic, "optional_topic", message)

    def add_ticks(self, ticks: Iterable[IdleTick]) -> None:
        """They go to the stage's own input, so that a replay sees them."""
        for tick in ticks:
            self._add_event(tick, self._spec.input_topic)

    def drain_records(self) -> list[OutputRecord]:
        records = self._records
        self._records = []
        return records

    def _add_event(self, event: Event, topic: str) -> None:
        """An event that is too large for the topic goes to the dead letters instead."""
        max_bytes = self._max_value_bytes[topic]
        packet_records, value = self._writer.encode_event(event, max_bytes)
        for packets_event, packets_value in packet_records:
            self._add_record(packets_event, packets_value, topic)
        if len(value) > max_bytes:
            reason = f"its output has {len(value)} bytes; the limit is {max_bytes}"
            dead_letter = self._stage.error_policy.create_dead_letter(get_partition_key(event), reason, value)
            self._add_event(dead_letter, DEAD_LETTER_TOPIC)
        else:
            self._add_record(event, value, topic)

    def _add_record(self, event: Event, value: bytes, topic: str) -> None:
        key = get_partition_key(event)
        headers = self._create_headers(event, topic) if self._has_verified_streams else None
        partition = compute_partition(key, self._topics.partitions[topic])
        self._records.append(OutputRecord(self._topics.prefix + topic, partition, key.encode(), value, headers))

    def _create_headers(self, event: Event, topic: str) -> RecordHeaders | None:
        if topic == self._spec.input_topic or topic not in INPUT_TOPICS or not is_sequenceable(event):
            return None
        state = self._states.get(self._topics.get_key_partition(self._spec.input_topic, event.camera))
        if state and (progress := state.progress.streams.get((event.camera, event.stream))):
            state.needs_checkpoint = True
            return create_sequence_headers(progress, event.frame_number)
        return None
