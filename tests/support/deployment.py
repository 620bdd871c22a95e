"""trackbus on a real broker, under a unique topic prefix, with one process for each worker."""

import contextlib
import threading
import uuid

import msgpack
from kafka import KafkaConsumer
from kafka.admin import AlterConfigOp, ConfigResource, OffsetSpec
from kafka.errors import KafkaError

from schemas.codec import encode
from schemas.events import get_partition_key
from tests.support.processes import SLOW_TRACKBUS_COMMAND, Process, run_trackbus, wait_until
from trackbus.config.settings import Settings
from trackbus.kafka.access import get_combined_requirements
from trackbus.kafka.clients import KafkaClientFactory, closing
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_setup import fetch_topic_configs, prepare_topics
from trackbus.topology import STAGES

DEFAULT_SETTINGS = {"partitions": 4, "detector": "recorded", "segmenter": "grabcut", "appearance": "colour"}
_FLUSH_INTERVAL_RECORDS = 20_000


def to_wire_maps(events):
    """Returns the events as a downstream consumer decodes them."""
    return [msgpack.unpackb(encode(event)) for event in events]


class Deployment(contextlib.ExitStack):
    """Creates the topics. On exit, kills the processes that it started and deletes the topics."""

    def __init__(self, address, directory, create_topics=True, **settings):
        super().__init__()
        self.directory = directory
        self.prefix = f"t{uuid.uuid4().hex[:8]}."
        self.settings = {"bootstrap": address, "prefix": self.prefix} | DEFAULT_SETTINGS | settings
        self.environment_overrides = {}
        self.client_factory = KafkaClientFactory(Settings(**self.settings))
        self.topics = self.enter_context(TopicAdmin(self.client_factory, self.client_factory.create_admin()))
        if create_topics:
            self.prepare_topics()
        self.callback(self.delete_topics)

    @property
    def admin(self):
        return self.topics.admin

    def use_checkout(self, checkout):
        """Later commands run the code in that directory."""
        self.environment_overrides = {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}

    def prepare_topics(self):
        prepare_topics(self.topics, get_combined_requirements(self.topics))

    def delete_topics(self):
        with contextlib.suppress(KafkaError):
            self.topics.refresh_metadata()
            self.admin.delete_topics([self.prefix + name for name in self.topics.partitions])

    @property
    def variables(self):
        variables = {f"TRACKBUS_{name.upper()}": str(value) for name, value in self.settings.items()}
        return variables | self.environment_overrides

    def start(self, *arguments, **options):
        """Starts a trackbus command in the background. `options` are `program` and environment variables."""
        return self.enter_context(Process.start_trackbus(self.directory, *arguments, **self.variables | options))

    def run_command(self, *arguments, **variables):
        """Runs a trackbus command to completion."""
        return run_trackbus(*arguments, **self.variables | variables)

    def start_workers(self, *roles, **options):
        """Starts one worker for each role, and returns them once all are ready."""
        processes = [self.start("worker", role, **options) for role in roles]
        return [process.wait_until_ready() for process in processes]

    def start_slow_worker(self, role, seconds_per_frame, **variables):
        return self.start(
            "worker",
            role,
            program=SLOW_TRACKBUS_COMMAND,
            SLOW_SECONDS=str(seconds_per_frame),
            SLOW_ROLE=role,
            **variables,
        )

    def set_topic_config(self, name, key, value):
        """A `value` of None restores the broker's default."""
        resource = ConfigResource(
            "topic", self.prefix + name, {key: (AlterConfigOp.DELETE, None) if value is None else str(value)}
        )
        assert self.admin.alter_configs([resource])["topic"][resource.name] == "OK"

        def is_applied():
            config = fetch_topic_configs(self.topics)[name]
            return key not in config.topic_level_keys if value is None else config.values[key] == str(value)

        wait_until(is_applied)

    def get_topic_config(self, name, key):
        self.topics.refresh_metadata()
        return fetch_topic_configs(self.topics)[name].values[key]

    def send_events(self, topic, events):
        """Sends by key with the default partitioner, as any client would. An event may be a raw (key, value)."""
        with closing(self.client_factory.create_producer(linger_ms=5)) as producer:
            for count, event in enumerate(events, 1):
                if count % _FLUSH_INTERVAL_RECORDS == 0:
                    producer.flush()
                key, value = event if isinstance(event, tuple) else (get_partition_key(event).encode(), encode(event))
                producer.send(self.prefix + topic, value, key)
            producer.flush()

    def start_reader(self, topic, convert_record=None):
        partitions = self.topics.get_partitions(topic)
        return self.enter_context(TopicReader(self.settings["bootstrap"], partitions, convert_record))

    def sum_offsets(self, topic, spec=OffsetSpec.LATEST):
        return sum(self.topics.fetch_offsets(self.topics.get_partitions(topic), spec).values())

    def wait_until_drained(self, role):
        """Waits until the group of `role` has committed every offset of its input topic."""

        def is_drained():
            try:
                end_offset_sum = self.sum_offsets(STAGES[role].input_topic)
                return sum(self.topics.fetch_committed_offsets(role).values()) >= end_offset_sum
            except KafkaError:
                self.topics.reconnect()
                return False

        wait_until(is_drained, 120, f"{role} has uncommitted input")


class TopicReader:
    """Collects a topic's committed events in `events`, with plain kafka-python and msgpack."""

    def __init__(self, address, partitions, convert_record=None):
        self.events = []
        self._partitions = partitions
        self._is_position_requested = False
        self._position_sum = 0
        self._stop_event = threading.Event()
        self._convert_record = convert_record or (lambda record: msgpack.unpackb(record.value))
        self._consumer = KafkaConsumer(
            bootstrap_servers=address.split(","),
            isolation_level="read_committed",
            auto_offset_reset="earliest",
            reconnect_backoff_max_ms=500,
            metrics_enabled=False,
        )
        self._consumer.assign(partitions)
        self._thread = threading.Thread(target=self._poll_records, daemon=True)
        self._thread.start()

    def _poll_records(self):
        while not self._stop_event.is_set():
            with contextlib.suppress(KafkaError):
                for records in self._consumer.poll(100).values():
                    self.events += map(self._convert_record, records)
                if self._is_position_requested:
                    self._position_sum = sum(
                        self._consumer.position(partition, 1000) or 0 for partition in self._partitions
                    )

    def wait_until_caught_up(self, end_offset_sum):
        self._is_position_requested = True
        wait_until(lambda: self._position_sum >= end_offset_sum)

    def select_events(self, event_type="tracks", **fields):
        """Returns the events of this type that have these field values."""
        return [event for event in list(self.events) if event["type"] == event_type and fields.items() <= event.items()]

    def wait_for_events(self, count, event_type="end", timeout_seconds=120, **fields):
        """Waits for at least `count` matching events, and returns all of them."""
        wait_until(
            lambda: len(self.select_events(event_type, **fields)) >= count,
            timeout_seconds,
            lambda: f"received {len(self.select_events(event_type, **fields))} of {count} {event_type} events",
        )
        return self.select_events(event_type, **fields)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join(10)
        self._consumer.close(timeout_ms=1000)
