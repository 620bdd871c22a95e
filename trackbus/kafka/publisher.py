"""The producer's loop: from the multiplexer to the topics."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kafka import KafkaProducer
from kafka.producer.future import FutureRecordMetadata

from producers.multiplexer import SourceMultiplexer
from producers.status import StatusReporter
from schemas.events import CameraStatus, Event, Frame, get_partition_key
from trackbus.kafka.clients import FatalKafkaError
from trackbus.kafka.delivery import FileDelivery
from trackbus.kafka.packet_writer import PacketWriter
from trackbus.kafka.sequencing import is_sequenceable
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.topology import PRODUCER_ROUTES

log = logging.getLogger("trackbus")

PRODUCER_OPTIONS = {"linger_ms": 2, "delivery_timeout_ms": 2**31 - 1}  # a record waits while the broker is unavailable

_MAX_UNACKNOWLEDGED_BYTES = 64 << 20  # kafka-python does not limit its own buffer
_CLIENT_BYTES_PER_RECORD = 1000  # about what the client keeps beside a record's value
_MAX_FILE_EVENTS_PER_POLL = 16
_POLL_SECONDS = 0.02


@dataclass
class PublishResult:
    is_interrupted: bool = False  # it was stopped before its files had passed every stage
    incomplete_cameras: set[str] = field(default_factory=set)  # reading their files again restores the missing frames
    unidentified_cameras: set[str] = field(default_factory=set)  # some of their tracklets are lost


class Publisher:
    def __init__(
        self, multiplexer: SourceMultiplexer, producer: KafkaProducer, topics: TopicAdmin, configs: TopicConfigs
    ) -> None:
        self._multiplexer = multiplexer
        self._producer = producer
        self._topics = topics
        self._configs = configs
        self._writer = PacketWriter(configs[PRODUCER_ROUTES.default_topic].get_seconds("retention.ms"))
        self._is_verifying = topics.clients.settings.wait
        self._status_reporter = StatusReporter(multiplexer.readers)
        self._announced_cameras: set[str] = set()
        self._unacknowledged: deque[tuple[FutureRecordMetadata, int]] = deque()  # with the bytes that each holds
        self._unacknowledged_bytes = 0
        self._sent_count = 0
        self._last_file_record_number = 0  # the value of `_sent_count` after the last record of a file
        self._delivery: FileDelivery | None = None
        self._result = PublishResult()

    def run(self, stop: threading.Event, on_iteration: Callable[[], None]) -> PublishResult:
        """Until the sources end, `stop` is set, or a file must be read again.

        A file that is cut off gets no end event, so the same command continues it later.

        Raises:
            FatalKafkaError: The broker refused a record.
        """
        multiplexer = self._multiplexer
        try:
            while (self._delivery or not multiplexer.is_done) and not (
                stop.is_set() or self._result.incomplete_cameras
            ):
                self._collect_acknowledgements()
                is_full = self._unacknowledged_bytes > _MAX_UNACKNOWLEDGED_BYTES
                max_file_events = self._update_delivery()
                events = multiplexer.poll_events(0 if is_full else max_file_events, _POLL_SECONDS)
                self._send_statuses(self._status_reporter.poll_statuses(events))
                for event in events:
                    self._send_event(event, is_full)
                on_iteration()
            self._result.is_interrupted = multiplexer.has_files or self._delivery is not None
            has_live_cameras = any(reader.source.live for reader in multiplexer.readers.values())
        finally:
            if self._delivery:
                self._delivery.stop()
            stream_ends = multiplexer.stop()
        for end in stream_ends:
            if multiplexer.readers[end.camera].source.live:
                self._send_event(end)
        is_cut_off = self._result.is_interrupted or bool(self._result.incomplete_cameras)
        is_drained = self._is_verifying and not (has_live_cameras or is_cut_off)
        self._send_statuses(self._status_reporter.create_final_statuses("drained" if is_drained else "idle"))
        self._wait_for_acknowledgements()
        if is_drained:
            self._wait_for_final_status(stop)
        return self._result

    def _update_delivery(self) -> int:
        """Returns the number of events of files that may be sent now."""
        multiplexer = self._multiplexer
        if not self._is_verifying:
            return _MAX_FILE_EVENTS_PER_POLL
        if self._delivery is None and not multiplexer.has_files:
            return 0
        delivery = self._delivery = self._delivery or self._start_delivery()
        delivery.acknowledged_count = self._sent_count - len(self._unacknowledged)
        if not delivery.is_alive():
            self._end_delivery(delivery)
            return 0
        if not delivery.is_sending:
            return 0  # a file that was added since gets the next delivery
        if not multiplexer.has_files and delivery.acknowledged_count >= self._last_file_record_number:
            delivery.finish_sending()
        delivery.sites = {**delivery.sites, **self._get_file_sites()}
        return min(max(0, delivery.max_sent_count - self._sent_count), _MAX_FILE_EVENTS_PER_POLL)

    def _get_file_sites(self) -> dict[str, str]:
        return {camera: reader.site for camera, reader in self._multiplexer.readers.items() if not reader.source.live}

    def _start_delivery(self) -> FileDelivery:
        delivery = FileDelivery(self._topics.clients, self._configs, self._producer)
        delivery.sites = self._get_file_sites()
        delivery.start()
        return delivery

    def _end_delivery(self, delivery: FileDelivery) -> None:
        if delivery.error:
            raise delivery.error
        self._result.incomplete_cameras |= delivery.incomplete_cameras
        self._result.unidentified_cameras |= delivery.unidentified_cameras
        self._delivery = None

    def _wait_for_final_status(self, stop: threading.Event) -> None:
        """On that status the identity stage decides the last seconds. A delivery of no frames waits for it."""
        delivery = self._start_delivery()
        delivery.finish_sending()
        while delivery.is_alive() and not stop.is_set():
            delivery.join(_POLL_SECONDS)
        self._result.is_interrupted = delivery.is_alive()
        delivery.stop()
        self._end_delivery(delivery)

    def _send_statuses(self, statuses: Iterable[CameraStatus]) -> None:
        """A camera's first status must be in the log before any tracklets of it can be."""
        for status in statuses:
            self._send_event(status)
            cameras = {progress.camera for progress in status.cameras}
            if not cameras <= self._announced_cameras:
                self._announced_cameras |= cameras
                self._wait_for_acknowledgements()

    def _send_event(self, event: Event, is_full: bool = False) -> None:
        """Skips a frame that is too large, and a live frame while the buffer `is_full`."""
        topic = PRODUCER_ROUTES.get_topic(event)
        if isinstance(event, Frame) and event.live and is_full:
            self._skip_frame(event, "broker_away", "the broker is unavailable or slow")
            return
        max_bytes = self._configs[topic].max_value_bytes
        packet_records, value = self._writer.encode_event(event, max_bytes)
        for packets_event, packets_value in packet_records:
            self._send_record(packets_event, packets_value, topic)
        if isinstance(event, Frame) and len(value) > max_bytes:
            self._skip_frame(
                event, "too_large", f"it has {len(value)} bytes and the limit is {max_bytes}: lower --max-size"
            )
        else:
            self._send_record(event, value, topic)

    def _send_record(self, event: Event, value: bytes, topic: str) -> None:
        key = get_partition_key(event)
        headers = None
        reader = self._multiplexer.readers.get(key)
        if self._delivery and is_sequenceable(event) and reader and not reader.source.live:
            headers = self._delivery.create_headers(event)
            self._last_file_record_number = self._sent_count + 1
        partition = self._topics.get_key_partition(topic, key)
        future = self._producer.send(partition.topic, value, key.encode(), headers, partition.partition)
        self._unacknowledged.append((future, len(value) + _CLIENT_BYTES_PER_RECORD))
        self._unacknowledged_bytes += len(value) + _CLIENT_BYTES_PER_RECORD
        self._sent_count += 1

    def _skip_frame(self, frame: Frame, reason: str, cause: str) -> None:
        metric_values = self._multiplexer.readers[frame.camera].metric_values
        if not metric_values[f"skipped:{reason}"]:
            log.warning("%s: frames are being skipped, from frame %d on: %s", frame.camera, frame.frame_number, cause)
        metric_values.update({f"skipped:{reason}": 1, "frames_out": -1})

    def _collect_acknowledgements(self) -> None:
        while self._unacknowledged and self._unacknowledged[0][0].is_done:
            future, byte_count = self._unacknowledged.popleft()
            self._unacknowledged_bytes -= byte_count
            if future.failed():
                raise FatalKafkaError(f"Kafka refused a record: {future.exception}. Run the same command to continue")

    def _wait_for_acknowledgements(self) -> None:
        self._collect_acknowledgements()
        while self._unacknowledged:
            time.sleep(0.005)
            self._collect_acknowledgements()
