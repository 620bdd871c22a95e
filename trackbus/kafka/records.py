"""Converting between events and records, and reading ranges of records."""

import time
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord
from kafka.errors import KafkaTimeoutError

from consumers.error_policy import ErrorPolicy
from schemas.codec import InvalidEventError, decode, encode
from schemas.events import DeadLetter, Detections, Event, Frame, get_partition_key
from schemas.image import FrameImage, ImageError
from trackbus.kafka.clients import compute_partition

_READ_TIMEOUT_SECONDS = 40.0  # without a record
_MAX_KEY_BYTES = 200  # of a rejected record's key, in its dead letter
_REDUCED_JPEG_QUALITIES = (70, 50, 30, 10)


def parse_record(error_policy: ErrorPolicy, record: ConsumerRecord, partition_count: int) -> Event:
    """Returns the record's event, or a dead letter if the stage cannot use it."""
    value = record.value or b""
    try:
        event = decode(value)
        if compute_partition(get_partition_key(event), partition_count) != record.partition:
            raise InvalidEventError(
                f"the record is in the wrong partition, {record.partition}: "
                "key it by its camera, with the default partitioner"
            )
        if isinstance(event, DeadLetter):
            raise InvalidEventError("no stage reads dead_letter events")
    except InvalidEventError as error:
        camera = (record.key or b"")[:_MAX_KEY_BYTES].decode(errors="replace")
        return error_policy.create_dead_letter(camera, str(error), value)
    return event


def encode_to_fit(event: Event, max_bytes: int) -> bytes:
    """Encodes the event, with a lower JPEG quality if it exceeds `max_bytes`. The result may still exceed them."""
    value = encode(event)
    if len(value) <= max_bytes:
        return value
    if isinstance(event, DeadLetter):
        return encode(msgspec.structs.replace(event, original=event.original[: max_bytes - len(value)]))
    if isinstance(event, Frame | Detections) and event.image is not None:
        try:
            array = np.asarray(event.image)
        except ImageError:
            return value
        for quality in _REDUCED_JPEG_QUALITIES:
            value = encode(msgspec.structs.replace(event, image=FrameImage(jpeg=FrameImage(array).jpeg(quality))))
            if len(value) <= max_bytes:
                break
    return value


def read_offset_ranges(consumer: KafkaConsumer, ranges: Mapping[TopicPartition, range]) -> Iterator[ConsumerRecord]:
    """Yields the committed records in each partition's range of offsets. Replaces the consumer's assignment."""
    end_offsets = {partition: offsets.stop for partition, offsets in ranges.items() if offsets}
    if end_offsets:
        consumer.assign(list(end_offsets))
    for partition in end_offsets:
        consumer.resume(partition)
        consumer.seek(partition, ranges[partition].start)
    progress_time = time.monotonic()
    while end_offsets:
        for partition, records in consumer.poll(timeout_ms=50, max_records=2000).items():
            yield from (record for record in records if record.offset < end_offsets.get(partition, 0))
            progress_time = time.monotonic()
        for partition, end_offset in list(end_offsets.items()):
            if (consumer.position(partition, timeout_ms=1000) or 0) >= end_offset:
                consumer.pause(partition)
                del end_offsets[partition]
        if end_offsets and time.monotonic() - progress_time > _READ_TIMEOUT_SECONDS:
            raise KafkaTimeoutError(f"no record from {next(iter(end_offsets)).topic} in {_READ_TIMEOUT_SECONDS:g} s")
