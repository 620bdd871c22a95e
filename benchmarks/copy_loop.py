"""The baseline for worker throughput: a transactional topic-to-topic copy in kafka-python.

A bare loop uses the client's default settings. A tuned loop uses the settings that make trackbus's workers faster.
"""

import argparse
import time

from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata

TUNED_PRODUCER_OPTIONS = {"linger_ms": 1000, "batch_size": 512 << 10, "retry_backoff_ms": 5}


def copy_topic(bootstrap: str, source_topic: str, target_topic: str, commit_interval: float, variant: str) -> None:
    client_options = {"bootstrap_servers": bootstrap, "metrics_enabled": variant == "bare"}
    consumer = KafkaConsumer(
        source_topic,
        group_id=target_topic,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        **client_options,
    )
    consumer.topics()  # a group leader that joins without metadata assigns no partitions
    producer_options = TUNED_PRODUCER_OPTIONS if variant == "tuned" else {}
    producer = KafkaProducer(transactional_id=target_topic, **producer_options, **client_options)
    producer.init_transactions()
    while True:
        offsets = {}
        commit_time = time.monotonic() + commit_interval
        producer.begin_transaction()
        while not offsets or time.monotonic() < commit_time:
            for partition, records in consumer.poll(timeout_ms=10, max_records=200).items():
                for record in records:
                    producer.send(target_topic, record.value, record.key, partition=record.partition)
                offsets[partition] = OffsetAndMetadata(records[-1].offset + 1, "", -1)
        producer.send_offsets_to_transaction(offsets, consumer.group_metadata())
        producer.commit_transaction()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bootstrap", help="HOST:PORT")
    parser.add_argument("source_topic")
    parser.add_argument("target_topic")
    parser.add_argument("commit_interval", type=float, help="in seconds")
    parser.add_argument("variant", choices=["bare", "tuned"])
    copy_topic(**vars(parser.parse_args()))
