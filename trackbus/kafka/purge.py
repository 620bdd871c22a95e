"""Deleting events, so that they also leave the broker's disk."""

import contextlib
import time
from collections.abc import Iterator

from trackbus.kafka.clients import FatalKafkaError, closing
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_setup import alter_topic_config, fetch_topic_configs
from trackbus.topology import STAGES, TOPICS

_SHORT_SEGMENT_MS = 1000
_PROPAGATION_SECONDS = 1.0  # for a setting or a transaction marker to reach every broker


def delete_topics(topics: TopicAdmin) -> list[str]:
    """Deletes the event topics and the state topics. Returns their names."""
    topics.refresh_metadata()
    if running_roles := [role for role in STAGES if topics.count_workers(role)]:
        raise FatalKafkaError(f"stop the workers first: {', '.join(running_roles)} still run")
    full_names = sorted(topics.prefix + name for name in topics.partitions)
    if full_names:
        topics.admin.delete_topics(full_names)
    return full_names


def delete_events(topics: TopicAdmin) -> list[str]:
    """Deletes every event, and keeps the snapshots. Returns the names of the emptied topics.

    DeleteRecords only hides the records of a partition's active segment, so each partition gets a new one first.

    Raises:
        FatalKafkaError: The events are unreadable, but some stay on disk, since their segment could not be closed.
    """
    topics.refresh_metadata()
    event_topics = [name for name in topics.partitions if name in TOPICS]
    if not event_topics:
        return []
    event_partitions = [partition for name in event_topics for partition in topics.get_partitions(name)]
    with _shorten_segments(topics) as errors_by_topic:
        time.sleep(_PROPAGATION_SECONDS + _SHORT_SEGMENT_MS / 1000)
        topics.admin.delete_records(topics.fetch_offsets(event_partitions))
        if shortened_topics := [name for name in topics.partitions if name not in errors_by_topic]:
            _roll_segments(topics, shortened_topics)
    time.sleep(_PROPAGATION_SECONDS)
    topics.admin.delete_records(topics.fetch_offsets(event_partitions))  # the aborted records and their markers
    if errors_by_topic:
        name, error = min(errors_by_topic.items())
        raise FatalKafkaError(
            f"the events are unreadable, but stay on the broker's disk until they expire: cannot set "
            f"segment.ms={_SHORT_SEGMENT_MS} on {topics.prefix}{name} ({error}). "
            "`trackbus purge --state` deletes the topics themselves"
        )
    return sorted(topics.prefix + name for name in event_topics)


@contextlib.contextmanager
def _shorten_segments(topics: TopicAdmin) -> Iterator[dict[str, str]]:
    """Lowers `segment.ms` for the duration of the block. Yields the error for each topic that kept its value."""
    configs = fetch_topic_configs(topics)
    errors_by_topic = {name: "DescribeConfigs is denied" for name in topics.partitions if name not in configs}
    with contextlib.ExitStack() as stack:
        for name, config in configs.items():
            if error := alter_topic_config(topics, name, "segment.ms", str(_SHORT_SEGMENT_MS)):
                errors_by_topic[name] = error
            else:
                stack.callback(alter_topic_config, topics, name, "segment.ms", config.values["segment.ms"])
        yield errors_by_topic


def _roll_segments(topics: TopicAdmin, names: list[str]) -> None:
    """A broker closes an old segment when it appends a record. Consumers never see these, as they are aborted."""
    with closing(topics.clients.create_producer(transactional_id=topics.get_group_id("purge"))) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        futures = [
            producer.send(partition.topic, key=b"\xff", partition=partition.partition)
            for name in names
            for partition in topics.get_partitions(name)
        ]
        for future in futures:
            future.get(timeout=30)
        producer.abort_transaction()
