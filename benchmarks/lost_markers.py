"""Checks whether a Kafka release loses transaction markers when it is killed, using kafka-python alone.

The coordinator acknowledges a commit before it writes the markers. Each trial kills a single broker right after such
an acknowledgement, and restarts it. A marker is lost if, after the transactional ID has been initialized again and
its timeout has passed twice, a partition still has an open transaction or the group lacks the committed offset.
"""

import argparse
import contextlib
import logging
import tempfile
import time
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError
from kafka.record import MemoryRecords

from benchmarks.datasets import print_header, print_row
from tests.support.kafka_server import VERSION, KafkaServer

PARTITION_COUNT = 100  # so that writing the markers takes long enough to be interrupted
TRANSACTIONS_BEFORE_KILL = 5
TRANSACTION_TIMEOUT_SECONDS = 15


def create_producer(server: KafkaServer, name: str) -> KafkaProducer:
    producer = KafkaProducer(
        bootstrap_servers=server.address,
        transactional_id=name,
        transaction_timeout_ms=1000 * TRANSACTION_TIMEOUT_SECONDS,
    )
    producer.init_transactions()
    return producer


def count_open_transactions(server: KafkaServer, partitions: list[TopicPartition]) -> int | None:
    """Returns the number of open transactions in these partitions, or None if the broker cannot answer yet."""
    with (
        contextlib.suppress(KafkaError),
        contextlib.closing(KafkaAdminClient(bootstrap_servers=server.address)) as admin,
    ):
        states = admin.describe_producers(partitions).values()
        return sum(
            producer.current_transaction_start_offset >= 0 for state in states for producer in state.active_producers
        )
    return None


def is_offset_committed(server: KafkaServer, group_id: str, partition: TopicPartition) -> bool:
    """Whether the group's coordinator reports the offset of the last transaction as stable."""
    consumer = KafkaConsumer(
        bootstrap_servers=server.address, group_id=group_id, isolation_level="read_committed", enable_auto_commit=False
    )
    with contextlib.suppress(KafkaTimeoutError), contextlib.closing(consumer):
        return (
            consumer.committed(partition, timeout_ms=2000 * TRANSACTION_TIMEOUT_SECONDS) == TRANSACTIONS_BEFORE_KILL - 1
        )
    return False


def has_unwritten_marker(directory: str, topic: str) -> bool:
    """Whether some partition's segment file does not end with a control batch."""
    for path in Path(directory).glob(f"data/{topic}-*/*.log"):
        records = MemoryRecords(path.read_bytes())
        if not list(iter(records.next_batch, None))[-1].is_control_batch:
            return True
    return False


def run_trial(version: str) -> tuple[bool, bool]:
    """Returns whether the kill interrupted the markers, and whether one was lost."""
    name = "markers"  # of the topic, the consumer group and the transactional ID
    partitions = [TopicPartition(name, index) for index in range(PARTITION_COUNT)]
    with tempfile.TemporaryDirectory() as directory, KafkaServer(directory, version) as server:
        with contextlib.closing(KafkaAdminClient(bootstrap_servers=server.address)) as admin:
            topic = {"num_partitions": PARTITION_COUNT, "replication_factor": 1}
            admin.create_topics({name: topic}, wait_for_metadata=True)
        producer = create_producer(server, name)
        for offset in range(TRANSACTIONS_BEFORE_KILL):
            producer.begin_transaction()
            for partition in partitions:
                producer.send(name, b"value", partition=partition.partition)
            producer.send_offsets_to_transaction({partitions[0]: OffsetAndMetadata(offset, "", -1)}, name)
            producer.commit_transaction()
        server.process.kill()
        producer.close(0)
        is_interrupted = has_unwritten_marker(directory, name)
        server.restart()
        create_producer(server, name).close(0)

        partitions += [TopicPartition("__consumer_offsets", index) for index in range(2)]
        deadline = time.monotonic() + 2 * TRANSACTION_TIMEOUT_SECONDS
        while (open_count := count_open_transactions(server, partitions)) != 0 and time.monotonic() < deadline:
            time.sleep(1)
        if open_count is None:
            raise SystemExit(f"Kafka {version} did not answer after its restart:\n{server.process.log}")
        return is_interrupted, open_count > 0 or not is_offset_committed(server, name, partitions[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=[VERSION], help="Kafka releases, such as 4.4.0")
    parser.add_argument("--kills", type=int, default=5, help="trials for each release")
    options = parser.parse_args()
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    print_header("Kafka", "Kills", "Kills before the last marker", "Kills that lost a marker")
    for version in options.versions:
        results = [run_trial(version) for _ in range(options.kills)]
        print_row(version, options.kills, *map(sum, zip(*results, strict=True)))


if __name__ == "__main__":
    main()
