"""A worker's membership of its consumer group, and the transactional producer that belongs to its assignment."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterable

from kafka import ConsumerRebalanceListener, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord
from kafka.errors import KafkaError, KafkaTimeoutError, NoOffsetForPartitionError, OffsetOutOfRangeError
from kafka.structs import ConsumerGroupMetadata

from trackbus.kafka.clients import KafkaClientFactory, closing
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.topology import STAGES

_TRANSACTION_TIMEOUT_SECONDS = 15
_CONSUMER_OPTIONS = {
    # A member's ID starts with it, and the range assignor sorts by those. So a process gets the same partitions in
    # each group, if the groups have the same processes.
    "client_id": f"trackbus-{uuid.uuid4().hex}",
    "auto_offset_reset": "none",
    "session_timeout_ms": 6000,  # the minimum that a broker allows by default
    "heartbeat_interval_ms": 500,
    "max_poll_interval_ms": 1_800_000,  # heartbeats have their own thread, so a slow model stays in the group
    "metadata_max_age_ms": 30_000,
}
_PRODUCER_OPTIONS = {
    "transaction_timeout_ms": 1000 * _TRANSACTION_TIMEOUT_SECONDS,
    "linger_ms": 1000,  # a commit flushes at once
    "retry_backoff_ms": 5,  # the broker asks for a retry while it completes the previous transaction
    "max_block_ms": 20_000,
}


class TimedCall(threading.Thread):
    """Runs a transactional call with a timeout. kafka-python 3.0 can block forever in one when a broker fails."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._function = function
        self._start_time = time.monotonic()
        self._error: Exception | None = KafkaTimeoutError(f"no response in {_TRANSACTION_TIMEOUT_SECONDS} s")
        self.elapsed_seconds = 0.0
        self.start()

    def run(self) -> None:
        try:
            self._function()
            self.elapsed_seconds = time.monotonic() - self._start_time
            self._error = None
        except Exception as error:
            self._error = error

    def wait_for_result(self) -> None:
        """Raises the call's exception, or KafkaTimeoutError."""
        self.join(max(0.0, self._start_time + _TRANSACTION_TIMEOUT_SECONDS - time.monotonic()))
        if error := self._error:
            raise error


class _RebalanceListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Its callbacks run on the client's event loop, so they must not use the consumer."""

    assignment: list[TopicPartition] | None = None
    pending_commit: TimedCall | None = None

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        if self.pending_commit:
            self.pending_commit.join(timeout=2)  # the next generation would refuse it
        self.assignment = None

    def on_partitions_lost(self, lost: Iterable[TopicPartition]) -> None:
        self.assignment = None

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        self.assignment = sorted(assigned)


class ConsumerGroupSession(contextlib.ExitStack):
    """Commits carry the generation in which the partitions were acquired, so the broker fences a frozen worker.

    A worker's transactional ID is named after its lowest partition. That partition's next owner aborts any
    transaction left open under the ID, so consumers need not wait for it to time out.
    """

    producer: KafkaProducer

    def __init__(self, clients: KafkaClientFactory, topics: TopicAdmin, role: str) -> None:
        super().__init__()
        self._clients = clients
        self._topics = topics
        self._group_id = topics.get_group_id(role)
        self._listener = _RebalanceListener()
        self._producer_stack = self.enter_context(contextlib.ExitStack())
        self._transactional_id: str | None = None
        self._acquired_assignment: list[TopicPartition] | None = None
        self.generation: ConsumerGroupMetadata | None = None
        self.commit_seconds = 0.0
        """The duration of the last commit that has ended."""
        self.consumer = self.enter_context(
            closing(clients.create_consumer(group_id=self._group_id, **_CONSUMER_OPTIONS))
        )
        self.consumer.subscribe([topics.prefix + STAGES[role].input_topic], listener=self._listener)
        self.consumer.topics()  # a group leader that joins without metadata assigns no partitions

    @property
    def is_assignment_current(self) -> bool:
        return self._acquired_assignment is not None and self._acquired_assignment is self._listener.assignment

    def poll_records(self, timeout_seconds: float, max_records: int) -> dict[TopicPartition, list[ConsumerRecord]]:
        """A partition whose position is missing or has expired invalidates the assignment."""
        try:
            return self.consumer.poll(1000 * timeout_seconds, max_records)
        except NoOffsetForPartitionError, OffsetOutOfRangeError:
            self._acquired_assignment = None
            return {}

    def fetch_commit(self, partition: TopicPartition) -> OffsetAndMetadata | None:
        """Waits for any transaction that is still committing an offset of `partition`."""
        try:
            return self.consumer.committed(partition, metadata=True, timeout_ms=30_000)
        except KafkaTimeoutError as error:
            raise KafkaTimeoutError(
                f"the broker is unavailable, or a transaction hangs on the group {self._group_id}"
            ) from error

    def commit_async(self, commit: Callable[[], None]) -> None:
        """Runs `commit` in another thread, so that the next batch need not wait for the broker."""
        self._listener.pending_commit = TimedCall(commit)

    def wait_for_commit(self) -> None:
        """Raises the exception of the last commit, if it failed."""
        if commit := self._listener.pending_commit:
            commit.wait_for_result()
            self.commit_seconds = commit.elapsed_seconds

    def acquire_partitions(self) -> list[TopicPartition] | None:
        """Returns the newest assignment, with its previous owners fenced, or None during a rebalance."""
        assignment = self._listener.assignment
        generation = self.consumer.group_metadata()
        if assignment is None or assignment is not self._listener.assignment:
            return None
        transactional_ids = [f"{self._group_id}-{partition.partition}" for partition in assignment]
        previous_generation_id = self.generation.generation_id if self.generation else 0
        has_missed_generation = generation.generation_id > previous_generation_id + 1
        if transactional_ids[:1] != [self._transactional_id] or has_missed_generation:
            self._producer_stack.close()
            self._transactional_id = None
            if transactional_ids:
                self.producer = self._producer_stack.enter_context(closing(self._fence_producer(transactional_ids[0])))
                self._transactional_id = transactional_ids[0]
        for transactional_id in self._topics.list_open_transactions().intersection(transactional_ids[1:]):
            self._fence_producer(transactional_id).close(timeout=0)
        self._acquired_assignment = assignment
        self.generation = generation
        return assignment

    def _fence_producer(self, transactional_id: str) -> KafkaProducer:
        """Returns a new producer with this ID. The broker aborts its predecessor's open transaction."""
        producer = self._clients.create_producer(transactional_id=transactional_id, **_PRODUCER_OPTIONS)
        try:
            TimedCall(producer.init_transactions).wait_for_result()
        except KafkaError:
            producer.close(timeout=0)
            raise
        return producer
