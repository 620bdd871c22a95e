"""The consumer that writes history. It is in no group: its offsets commit in the same transaction as its rows."""

import contextlib
import logging
import threading
import time
from collections import Counter

from filelock import FileLock, Timeout
from kafka import KafkaConsumer, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError

from consumers.diagnostics import STAGE_SCOPE
from consumers.history.writer import HistoryWriter, Offsets
from consumers.sinks.output_directory import OutputError
from monitoring.metrics import Metrics
from schemas.codec import InvalidEventError, decode
from schemas.events import Event
from trackbus.config.history import resolve_history_config
from trackbus.kafka.clients import FatalKafkaError, closing
from trackbus.kafka.topic_admin import TopicAdmin
from trackcore.history.schema import FILE_NAME

log = logging.getLogger("trackbus")

HISTORY_TOPICS = ("tracks.global", "counts", "tracklets")
_COMMIT_INTERVAL_SECONDS = 0.5
_POLL_TIMEOUT_MS = 100
_RETRY_INTERVAL_SECONDS = 1.0


class _HistoryMetricSource:
    """Exports the metrics that a worker has, so that the same alerts and panels cover the history."""

    name = "history"

    def __init__(self) -> None:
        self.metric_values = {STAGE_SCOPE: Counter[str]()}


def consume_history(topics: TopicAdmin, metrics: Metrics, stop: threading.Event) -> None:
    """Write the history in the settings' output directory until `stop` is set.

    Raises:
        OutputError: Another process writes to that directory.
        InvalidInputError: The file is not a history of these topics.
        FatalKafkaError: The topics were deleted meanwhile.
    """
    settings = topics.clients.settings
    path = settings.out / FILE_NAME
    settings.out.mkdir(parents=True, exist_ok=True)
    origin = _fetch_origin(topics)
    with contextlib.ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(FileLock(settings.out / ".trackbus-lock", blocking=False))
        except Timeout:
            raise OutputError(f"another process is writing to {settings.out}: choose another --out") from None
        writer = HistoryWriter(path, resolve_history_config(settings), origin)
        exit_stack.callback(writer.close)
        log.info("writing %s", path)
        metric_source = _HistoryMetricSource()
        metrics.add_sources(metric_source)
        metrics.is_ready = True
        while not stop.is_set():
            try:
                if _fetch_origin(topics) != origin:
                    raise FatalKafkaError(f"the topics of {path} have been deleted, so its IDs would be reused")
                _consume_partitions(topics, writer, metrics, metric_source.metric_values[STAGE_SCOPE], stop)
            except KafkaError as error:
                log.warning("%s; trying again", error)
                writer.write_events([])
                stop.wait(_RETRY_INTERVAL_SECONDS)
                topics.reconnect()


def _fetch_origin(topics: TopicAdmin) -> str:
    """Names the IDs' topic. One that is deleted and created again has another topic ID."""
    (description,) = topics.admin.describe_topics([topics.prefix + HISTORY_TOPICS[0]])
    if not description["partitions"]:
        raise FatalKafkaError(f"the topic {description['name']} has been deleted")
    return f"{description['name']} {description['topic_id']}"


def _consume_partitions(
    topics: TopicAdmin, writer: HistoryWriter, metrics: Metrics, metric_values: Counter[str], stop: threading.Event
) -> None:
    """Continue from the stored offsets. Raises KafkaError if one of them is no longer in its partition."""
    partitions = [partition for name in HISTORY_TOPICS for partition in topics.get_partitions(name)]
    with closing(topics.clients.create_consumer(auto_offset_reset="none")) as consumer:
        consumer.assign(partitions)
        start_offsets = _resolve_start_offsets(topics, partitions, writer.read_offsets(), metric_values)
        writer.write_events([], start_offsets)
        for partition, offset in start_offsets.items():
            consumer.seek(partition, offset)
        while not stop.is_set():
            events, next_offsets = _poll_events(consumer)
            start_time = time.perf_counter()
            with metrics.mark_busy(_HistoryMetricSource.name):
                writer.write_events(events, next_offsets)
            if events:
                metrics.record_batch(_HistoryMetricSource.name, len(events), time.perf_counter() - start_time)
                metric_values["commits"] += 1
            metric_values["lag"] = sum(_fetch_lag(consumer, partition) for partition in partitions)


def _fetch_lag(consumer: KafkaConsumer, partition: TopicPartition) -> int:
    """Returns 0 if the position is unknown, as during a leader election: waiting for it would delay the expiry."""
    position = consumer.position(partition, timeout_ms=_POLL_TIMEOUT_MS)
    return 0 if position is None else max(0, int((consumer.highwater(partition) or 0) - position))


def _resolve_start_offsets(
    topics: TopicAdmin, partitions: list[TopicPartition], stored_offsets: Offsets, metric_values: Counter[str]
) -> dict[TopicPartition, int]:
    earliest_offsets = topics.fetch_offsets(partitions, OffsetSpec.EARLIEST)
    end_offsets = topics.fetch_offsets(partitions)
    start_offsets = {}
    incomplete_topics = set()
    for partition, earliest_offset in earliest_offsets.items():
        stored_offset = stored_offsets.get(partition, earliest_offset)
        start_offsets[partition] = min(max(stored_offset, earliest_offset), end_offsets[partition])
        if abs(start_offsets[partition] - stored_offset) > 1:  # a transaction marker follows the last record
            incomplete_topics.add(partition.topic)
            metric_values["lost_offsets"] += abs(start_offsets[partition] - stored_offset)
    if incomplete_topics:
        log.warning("records of %s were deleted before history read them", ", ".join(sorted(incomplete_topics)))
    return start_offsets


def _poll_events(consumer: KafkaConsumer) -> tuple[list[Event], Offsets]:
    """Return the events of one commit interval, and the offsets after them. An invalid record is logged and skipped."""
    events: list[Event] = []
    next_offsets = {}
    deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
    while time.monotonic() < deadline:
        for partition, records in consumer.poll(timeout_ms=_POLL_TIMEOUT_MS).items():
            for record in records:
                next_offsets[partition] = record.offset + 1
                try:
                    events.append(decode(record.value or b""))
                except InvalidEventError as error:
                    log.warning("%s, offset %d: %s", partition.topic, record.offset, error)
    return events, next_offsets
