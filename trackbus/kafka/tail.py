"""Consuming topics outside any group, for `tail` and `serve`."""

import logging
import threading
from collections.abc import Iterator

from kafka.admin import OffsetSpec

from schemas.codec import InvalidEventError, decode
from schemas.events import Event
from trackbus.kafka.clients import closing
from trackbus.kafka.topic_admin import TopicAdmin

log = logging.getLogger("trackbus")


def consume_topics(
    topics: TopicAdmin,
    names: list[str],
    stop: threading.Event,
    from_start: bool = False,
    max_lag: int | None = None,
    start_time: float | None = None,
) -> Iterator[Event]:
    """Yields committed events until `stop` is set. A partition more than `max_lag` offsets behind skips to its end.

    With `start_time`, in UTC seconds, it begins with the records that were appended from then on.
    """
    partitions = [partition for name in names for partition in topics.get_partitions(name)]
    with closing(topics.clients.create_consumer(auto_offset_reset="earliest")) as consumer:
        consumer.assign(partitions)
        start_offsets = topics.fetch_offsets(partitions, OffsetSpec.EARLIEST if from_start else OffsetSpec.LATEST)
        if start_time is not None:
            matches = consumer.offsets_for_times(dict.fromkeys(partitions, int(start_time * 1000)))
            start_offsets |= {partition: match.offset for partition, match in matches.items() if match}
        for partition, offset in start_offsets.items():
            consumer.seek(partition, offset)
        while not stop.is_set():
            for partition, records in consumer.poll(timeout_ms=200).items():
                for record in records:
                    try:
                        yield decode(record.value or b"")
                    except InvalidEventError as error:
                        log.warning("%s, offset %d: %s", partition.topic, record.offset, error)
                end_offset = consumer.highwater(partition) or 0
                if max_lag is not None and end_offset - records[-1].offset > max_lag:
                    consumer.seek(partition, end_offset)
