"""The commands that need a broker."""

import contextlib
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent import futures
from functools import partial

from kafka.errors import KafkaError

from monitoring.metrics import Metrics
from producers.multiplexer import SourceMultiplexer
from trackbus import factory
from trackbus.cli import console
from trackbus.cli.page_options import PageOptions
from trackbus.config.settings import Settings
from trackbus.config.watcher import ConfigWatcher
from trackbus.kafka import purge
from trackbus.kafka.access import AccessRequirements, get_producer_requirements, get_worker_requirements
from trackbus.kafka.clients import FatalKafkaError, KafkaClientFactory, closing
from trackbus.kafka.publisher import PRODUCER_OPTIONS, Publisher, PublishResult
from trackbus.kafka.tail import consume_topics
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.kafka.topic_setup import create_topics, describe_delayed_deletion, prepare_topics
from trackbus.topology import STAGES
from trackcore.models.progress import call_in_daemon_thread

log = logging.getLogger("trackbus")

_STOP_TIMEOUT_SECONDS = 20.0  # for a clean stop while the broker is unavailable
_MAX_PASS_COUNT = 3  # over the files, while frames are missing


@contextlib.contextmanager
def _connect(settings: Settings) -> Iterator[TopicAdmin]:
    clients = KafkaClientFactory(settings)
    with TopicAdmin(clients, clients.connect_admin()) as topics:
        try:
            topics.refresh_metadata()
            yield topics
        except KafkaError as error:
            raise FatalKafkaError(f"Kafka failed: {error}") from error


def _prepare_topics(topics: TopicAdmin, requirements: AccessRequirements) -> TopicConfigs:
    configs = prepare_topics(topics, requirements)
    if warning := describe_delayed_deletion(topics, configs):
        log.warning("%s", warning)
    return configs


def produce_frames(watcher: ConfigWatcher) -> int:
    """Returns the exit code, which is 0 only if every file was read and has passed every running stage."""
    settings = watcher.configuration.settings
    multiplexer = factory.create_multiplexer(settings, watcher.configuration.cameras, encoded=True)
    metrics = Metrics(settings.metrics_host, settings.metrics_port)
    metrics.add_sources(multiplexer)
    with _connect(settings) as topics:
        configs = _prepare_topics(topics, get_producer_requirements(topics, settings.wait and multiplexer.has_files))
        stop = console.stop_on_signal(_STOP_TIMEOUT_SECONDS)
        metrics.is_ready = True
        start_time = time.perf_counter()
        result = _publish(multiplexer, watcher, topics, configs, stop)
        for _ in range(_MAX_PASS_COUNT - 1):
            if stop.is_set() or not result.incomplete_cameras:
                break
            log.warning("frames of %s expired unread; reading again", ", ".join(sorted(result.incomplete_cameras)))
            multiplexer = factory.create_multiplexer(settings, multiplexer.cameras, encoded=True)
            metrics.add_sources(multiplexer)
            result = _publish(multiplexer, watcher, topics, configs, stop)
    totals = sum(multiplexer.metric_values.values(), Counter[str]())
    print(f"sent {totals['frames_out']:,} frames in {time.perf_counter() - start_time:.1f} s")
    is_complete = _report_result(result)
    has_failed = totals["skipped:too_large"] or any(reader.has_failed for reader in multiplexer.readers.values())
    return 0 if is_complete and not has_failed else 1


def _publish(
    multiplexer: SourceMultiplexer,
    watcher: ConfigWatcher,
    topics: TopicAdmin,
    configs: TopicConfigs,
    stop: threading.Event,
) -> PublishResult:
    with (
        closing(topics.clients.create_producer(**PRODUCER_OPTIONS)) as producer,
        console.Progress(multiplexer) as progress,
    ):

        def on_iteration() -> None:
            progress.refresh()
            watcher.apply_changes(multiplexer)

        return Publisher(multiplexer, producer, topics, configs).run(stop, on_iteration)


def _report_result(result: PublishResult) -> bool:
    """Logs what is missing. Returns whether nothing is."""
    is_incomplete = result.is_interrupted or bool(result.incomplete_cameras)
    if is_incomplete:
        log.error("the files have not passed every stage; run the same command to continue")
    if result.unidentified_cameras:
        log.error(
            "tracklets of %s expired before the identity stage read them, so some tracks have no global ID; "
            "to track a file again, give it another camera name",
            ", ".join(sorted(result.unidentified_cameras)),
        )
    return not (is_incomplete or result.unidentified_cameras)


def run_workers(roles: set[str], settings: Settings) -> None:
    """Each role has its own thread, consumer group and transactions. The failure of one stops them all."""
    from trackbus.config.resolution import resolve_config
    from trackbus.kafka.image_cache import DecodedImageCache
    from trackbus.kafka.worker import run_stage, tune_worker_process
    from trackbus.runners.warmup import warm_up

    config = resolve_config(settings)
    metrics = Metrics(settings.metrics_host, settings.metrics_port)
    with _connect(settings) as topics:
        for role in roles:
            _prepare_topics(topics, get_worker_requirements(topics, role))  # fails before the models load
    stages = [factory.create_stage(role, config) for role in STAGES if role in roles]
    metrics.add_sources(*stages)
    reads_images = any(STAGES[role].reads_images for role in roles)
    warm_up(config, roles, reads_images)
    tune_worker_process(reads_images)
    metrics.unready_stages |= roles
    metrics.is_ready = True
    image_cache = DecodedImageCache() if {"detect", "l1"} <= roles else None
    stop = console.stop_on_signal(_STOP_TIMEOUT_SECONDS)
    runs = [
        call_in_daemon_thread(partial(run_stage, stage, topics.clients, metrics, image_cache, stop)) for stage in stages
    ]
    futures.wait(runs, return_when=futures.FIRST_EXCEPTION)
    stop.set()
    for run in futures.wait(runs, _STOP_TIMEOUT_SECONDS).done:
        run.result()


def print_topic(settings: Settings, topic: str, camera: str | None, from_start: bool, count: int | None) -> None:
    from consumers.sinks.jsonl import encode_json_line

    Metrics(settings.metrics_host, settings.metrics_port).is_ready = True
    with _connect(settings) as topics:
        create_topics(topics, required_names=[topic])
        printed_count = 0
        for event in consume_topics(topics, [topic], console.stop_on_signal(_STOP_TIMEOUT_SECONDS), from_start):
            if camera in (None, getattr(event, "camera", camera)):
                sys.stdout.buffer.write(encode_json_line(event))
                sys.stdout.buffer.flush()
                printed_count += 1
                if count is not None and printed_count >= count:
                    return


def serve_live_view(settings: Settings, page: PageOptions) -> None:
    from trackbus.live_view.kafka_feed import KafkaConsole

    metrics = Metrics(settings.metrics_host, settings.metrics_port)
    with _connect(settings) as topics:
        kafka_console = KafkaConsole(topics, page.site_path, allows_edits=page.allows_edits)
        stop = console.stop_on_signal(_STOP_TIMEOUT_SECONDS)
        metrics.is_ready = True
        kafka_console.consume_events(stop)


def write_history(settings: Settings) -> None:
    from trackbus.kafka.history_consumer import HISTORY_TOPICS, consume_history

    metrics = Metrics(settings.metrics_host, settings.metrics_port)
    with _connect(settings) as topics:
        create_topics(topics, required_names=HISTORY_TOPICS)
        consume_history(topics, metrics, console.stop_on_signal(_STOP_TIMEOUT_SECONDS))


def purge_topics(settings: Settings, state: bool) -> None:
    with _connect(settings) as topics:
        names = purge.delete_topics(topics) if state else purge.delete_events(topics)
    print(f"{'deleted' if state else 'emptied'}: {', '.join(names) or 'nothing'}")
