"""One transaction: a batch's output, the checkpoints that are due, and the input offsets."""

import contextlib
from collections.abc import Iterable, Mapping

from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError
from kafka.producer.future import FutureRecordMetadata

from consumers.diagnostics import STAGE_SCOPE
from consumers.stage import Stage
from trackbus.kafka.checkpoints import PartitionState, create_checkpoint
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.group_session import ConsumerGroupSession
from trackbus.kafka.output_encoding import OutputRecord
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs

_FLUSH_TIMEOUT_SECONDS = 30


class Transaction:
    def __init__(
        self,
        stage: Stage,
        session: ConsumerGroupSession,
        topics: TopicAdmin,
        configs: TopicConfigs,
        states: Mapping[TopicPartition, PartitionState],
    ) -> None:
        """Begins the transaction. The session's previous one must have ended. `states` are all that the worker owns."""
        self._stage = stage
        self._session = session
        self._topics = topics
        self._configs = configs
        self._states = states
        self._producer = session.producer
        self._futures: list[FutureRecordMetadata] = []
        self._checkpoint_headers: list[tuple[PartitionState, FutureRecordMetadata]] = []
        self._producer.begin_transaction()

    def send_records(self, records: Iterable[OutputRecord]) -> None:
        send = self._producer.send
        self._futures += [
            send(record.topic, record.value, record.key, record.headers, record.partition) for record in records
        ]

    def send_checkpoints(self) -> dict[TopicPartition, PartitionState]:
        """Checkpoints the partitions that need it, and returns them."""
        name = self._topics.get_state_topic(self._stage.name)
        due_states = {partition: state for partition, state in self._states.items() if state.needs_checkpoint}
        for state in due_states.values():
            checkpoint = create_checkpoint(self._stage, state, self._configs[name].max_value_bytes)
            futures = [
                self._producer.send(self._topics.prefix + name, value, key, partition=state.index)
                for key, value in checkpoint.values.items()
            ]
            self._futures += futures
            if checkpoint.has_snapshots:
                self._checkpoint_headers.append((state, futures[0]))
        return due_states

    def commit_async(self, states: Mapping[TopicPartition, PartitionState], max_fps: float | None) -> None:
        """Commits with the current offsets of `states`. The session's `wait_for_commit` reports the result."""
        offsets = [(partition, state, state.offset) for partition, state in states.items()]
        self._session.commit_async(lambda: self._commit(offsets, max_fps))

    def _commit(self, offsets: list[tuple[TopicPartition, PartitionState, int]], max_fps: float | None) -> None:
        try:
            self._producer.flush(_FLUSH_TIMEOUT_SECONDS)
            # A send that fails before it reaches the buffer fails only its future, and not the transaction.
            for future in self._futures:
                if not future.succeeded():
                    future.get(_FLUSH_TIMEOUT_SECONDS)
            for state, future in self._checkpoint_headers:
                state.state_offset = future.value.offset
            commits = {
                partition: OffsetAndMetadata(offset, CommitMetadata(state.state_offset, max_fps).format(), -1)
                for partition, state, offset in offsets
            }
            self._producer.send_offsets_to_transaction(commits, self._session.generation)
            self._producer.commit_transaction()
        except KafkaError:
            with contextlib.suppress(KafkaError):
                self._producer.abort_transaction()
            raise
        self._stage.metric_values[STAGE_SCOPE]["commits"] += 1
