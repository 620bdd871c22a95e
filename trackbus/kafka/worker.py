"""A worker's loop: poll, process, commit. Outputs, checkpoints and offsets commit in one transaction."""

import gc
import logging
import sys
import threading
import time

from kafka import KafkaConsumer, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import AuthorizationError, KafkaError

from consumers.diagnostics import STAGE_SCOPE
from consumers.stage import Stage
from monitoring.metrics import Metrics
from schemas.events import Event
from trackbus.kafka.access import get_worker_requirements
from trackbus.kafka.batch import Batch
from trackbus.kafka.checkpoint_schedule import CheckpointScheduler
from trackbus.kafka.checkpoints import PartitionState
from trackbus.kafka.clients import FatalKafkaError, KafkaClientFactory, closing, compute_partition
from trackbus.kafka.group_session import ConsumerGroupSession
from trackbus.kafka.image_cache import DecodedImageCache
from trackbus.kafka.interleaving import PartitionInterleaver
from trackbus.kafka.live_shedding import LiveFrameShedder
from trackbus.kafka.output_encoding import OutputEncoder
from trackbus.kafka.recovery import PartitionRestorer
from trackbus.kafka.topic_admin import TopicAdmin, get_group_id
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.kafka.topic_setup import prepare_topics
from trackbus.kafka.transaction import Transaction
from trackbus.runners.idle import IdleDetector
from trackbus.runners.image_tuning import tune_process_for_images
from trackbus.runners.load_shedding import MAX_QUEUE_SECONDS, FrameRateAdvisor, ThroughputEstimator
from trackbus.topology import ROLES, STAGES

log = logging.getLogger("trackbus")

_POSITION_INTERVAL_SECONDS = 0.25  # between queries of the consumer's positions, whose cost is quadratic
_END_OFFSET_INTERVAL_SECONDS = 0.25  # between queries of the end offsets, while live cameras are limited
_MIN_GC_INTERVAL_SECONDS = 1.0  # every poll that times out leaves a reference cycle
_MAX_DRAIN_SECONDS = 1.0  # for which detect may read past stale live frames before it processes a batch
_LONG_BATCH_SECONDS = 0.5  # of work
_BATCH_TO_QUEUE_RATIO = 0.2
_MIN_LONG_BATCH_EVENTS = 12  # so a slow stage takes longer batches
_MAX_SLOW_BATCH_SECONDS = 3.0
_MAX_BATCH_BYTES = 64 << 20
_MAX_DRAIN_BYTES = 1 << 30
_LIVE_POLL_RECORDS = 500
_IMAGE_POLL_RECORDS = 128  # one fetch can hold thousands of video frames, which a batch would keep decoded


def tune_worker_process(reads_images: bool) -> None:
    """Applies the settings that all roles of a process share."""
    sys.setswitchinterval(0.0005)  # the client's threads need the GIL at every step of a commit
    gc.set_threshold(100_000)  # searching a batch's events for cycles would take a quarter of the time
    if reads_images:
        tune_process_for_images()


def run_stage(
    stage: Stage,
    clients: KafkaClientFactory,
    metrics: Metrics,
    image_cache: DecodedImageCache | None,
    stop: threading.Event,
) -> None:
    """Runs until `stop` is set. After a Kafka error, it discards all state and restores it from the last commit.

    Raises:
        FatalKafkaError: Access is denied, or the topics or snapshots are unusable.
    """
    while not stop.is_set():
        try:
            with (
                TopicAdmin(clients, clients.create_admin()) as topics,
                closing(clients.create_consumer(auto_offset_reset="earliest")) as restore_consumer,
            ):
                topics.refresh_metadata()
                requirements = get_worker_requirements(topics, stage.name)
                configs = prepare_topics(topics, requirements)
                configs = {name: config for name, config in configs.items() if name in requirements.topics}
                with ConsumerGroupSession(clients, topics, stage.name) as session, LiveFrameShedder(clients) as shedder:
                    Worker(stage, session, topics, configs, restore_consumer, shedder, metrics, image_cache).run(stop)
        except AuthorizationError as error:
            group_id = get_group_id(clients.settings.prefix, stage.name)
            raise FatalKafkaError(
                f"Kafka denies this user access: {error}. A worker needs Read on the group {group_id}, "
                f"Write on the transactional IDs with the prefix {group_id}-, and the topic ACLs of docs/kafka.md"
            ) from error
        except KafkaError as error:
            log.warning("%s: %s; going back to the last commit", stage.name, str(error)[:200])
            stage.metric_values[STAGE_SCOPE]["aborts"] += 1
            stop.wait(0.5)
        finally:
            metrics.unready_stages.add(stage.name)
            for key in {*stage.store.get_keys(), *stage.metric_values} - {STAGE_SCOPE}:
                stage.remove_key(key)


class Worker:
    def __init__(
        self,
        stage: Stage,
        session: ConsumerGroupSession,
        topics: TopicAdmin,
        configs: TopicConfigs,
        restore_consumer: KafkaConsumer,
        shedder: LiveFrameShedder,
        metrics: Metrics,
        image_cache: DecodedImageCache | None,
    ) -> None:
        self._stage = stage
        self._spec = STAGES[stage.name]
        self._session = session
        self._topics = topics
        self._metrics = metrics
        self._image_cache = image_cache
        self._configs = configs
        self._shedder = shedder
        self._commit_interval = topics.clients.settings.commit_interval
        self._scheduler = CheckpointScheduler(
            stage,
            retention_seconds=configs[self._spec.input_topic].get_seconds("retention.ms"),
            segment_seconds=configs[topics.get_state_topic(stage.name)].get_seconds("segment.ms"),
        )
        self._partition_count = topics.partitions[self._spec.input_topic]
        stage.store.get_partition = lambda key: compute_partition(key, self._partition_count)
        self._interleaver = PartitionInterleaver(session.poll_records)
        self._restorer = PartitionRestorer(stage, topics, restore_consumer)
        self._states: dict[TopicPartition, PartitionState] = {}
        self._encoder = OutputEncoder(stage, topics, configs, self._states)
        self._throughput = ThroughputEstimator()
        self._idle_detector = IdleDetector(stage)
        self._limits_frame_rate = stage.name in ROLES[1:]
        self._advisor = FrameRateAdvisor()
        self._committed_max_fps: float | None = None
        self._end_offsets: dict[TopicPartition, int] = {}
        self._end_offset_time = 0.0
        self._commit_time = self._position_time = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        next_gc_time = 0.0
        while not stop.is_set():
            self._run_iteration()
            if (start_time := time.monotonic()) > next_gc_time:
                gc.collect()  # it traverses every camera's state, so it is limited to 1% of the time
                next_gc_time = start_time + max(_MIN_GC_INTERVAL_SECONDS, 100 * (time.monotonic() - start_time))
        if self._session.is_assignment_current:
            self._scheduler.request_checkpoints(self._states.values())
            for state in self._states.values():
                if state.journal.start_time is not None or state.needs_checkpoint:
                    state.request_snapshots()  # a journal would keep crops for as long as the stage is stopped
            self._commit(advanced={})
        self._session.wait_for_commit()

    def _run_iteration(self) -> None:
        start_cpu_time = time.thread_time()
        batch = self._poll_batch()
        if self._session.is_assignment_current:
            advanced = self._advance_offsets(batch.next_offsets)
            self._process_batch(batch, advanced, poll_seconds=time.thread_time() - start_cpu_time)
        else:
            self._handle_rebalance()

    def _poll_batch(self) -> Batch:
        """Polls for about one commit interval."""
        batch = Batch(self._stage, self._states, self._partition_count)
        max_events = self._choose_batch_size()
        # Without images, the order by partition is the faster one: a camera's state stays in the CPU's cache.
        has_images = self._interleaver.has_backlog or any(state.image_offsets for state in self._states.values())
        poll_records = self._interleaver.poll_records if has_images else self._session.poll_records
        max_poll_records = _IMAGE_POLL_RECORDS if has_images else max_events
        deadline = self._commit_time + self._commit_interval
        drain_deadline = time.monotonic() + _MAX_DRAIN_SECONDS
        while True:
            timeout_seconds = max(0, deadline - time.monotonic()) if batch.record_count else 2 * self._commit_interval
            if batch.has_live_frames:
                batch.add_records(poll_records(max(timeout_seconds, 0.005), _LIVE_POLL_RECORDS))
            else:
                max_records = max(1, min(max_events - batch.record_count, max_poll_records))
                batch.add_records(poll_records(timeout_seconds, max_records))
            if not self._session.is_assignment_current:
                return batch
            if batch.has_live_frames and time.monotonic() < drain_deadline and batch.byte_count < _MAX_DRAIN_BYTES:
                self._update_positions(batch.next_offsets)
                if self._compute_lag(batch.next_offsets):  # the prefetched frames may be stale
                    continue
            is_full = batch.record_count >= max_events and not batch.has_live_frames
            if not batch.record_count or is_full or batch.byte_count > _MAX_BATCH_BYTES or time.monotonic() >= deadline:
                return batch

    def _choose_batch_size(self) -> int:
        # A batch is processed while the previous one commits. A shorter one would leave the stage idle.
        work_seconds = max(self._commit_interval, min(self._session.commit_seconds, MAX_QUEUE_SECONDS))
        # Behind a long queue, a longer batch adds little delay, and spares most of the commits' CPU time.
        queue_seconds = self._throughput.estimate_seconds(self._stage.metric_values[STAGE_SCOPE]["lag"])
        work_seconds = max(work_seconds, min(_BATCH_TO_QUEUE_RATIO * queue_seconds, _LONG_BATCH_SECONDS))
        # Images occupy every core only in a long batch, and each commit of a verified file holds a checkpoint.
        if self._interleaver.has_backlog or any(state.exact_keys for state in self._states.values()):
            slow_batch_seconds = self._throughput.estimate_seconds(_MIN_LONG_BATCH_EVENTS)
            work_seconds = max(work_seconds, _LONG_BATCH_SECONDS, min(slow_batch_seconds, _MAX_SLOW_BATCH_SECONDS))
        return max(self._throughput.estimate_capacity(work_seconds), self._stage.batch_size)

    def _process_batch(self, batch: Batch, advanced: dict[TopicPartition, PartitionState], poll_seconds: float) -> None:
        stage = self._stage
        start_time = time.monotonic()
        dropped_indices = set()
        if batch.has_live_frames:
            dropped_indices = self._shedder.select_frames_to_drop(batch.events, self._throughput, stage.metric_values)
        event_count = 0
        stage_seconds = 0.0
        for chunk in batch.drain_chunks(dropped_indices):
            self._encoder.add_outputs(chunk.dead_letters)
            if chunk.events:
                event_count += len(chunk.events)
                stage_seconds += self._process_events(chunk.events)
        work_seconds = poll_seconds + time.monotonic() - start_time
        if event_count:
            self._metrics.record_batch(stage.name, event_count, stage_seconds)
            self._scheduler.record_work(work_seconds)
        send_seconds = self._commit(advanced)
        if event_count:
            self._throughput.record_batch(event_count, work_seconds + send_seconds)
            if self._limits_frame_rate:
                self._update_frame_rate_limit()

    def _process_events(self, events: list[Event]) -> float:
        """Also encodes the output. Returns the seconds that the stage took."""
        stage = self._stage
        if self._image_cache:
            self._image_cache.attach_images(events, stage.metric_values)
        start_time = time.monotonic()
        with self._metrics.mark_busy(stage.name):
            outputs = stage.process(events)
        stage_seconds = time.monotonic() - start_time
        self._metrics.record_outputs(stage.name, outputs, stage_seconds)
        self._idle_detector.record_activity(events)
        if self._limits_frame_rate:
            self._advisor.record_frames(events)
        if self._image_cache:
            self._image_cache.store_images(outputs)
        self._encoder.add_outputs(outputs)
        return stage_seconds

    def _update_frame_rate_limit(self) -> None:
        lag = self._stage.metric_values[STAGE_SCOPE]["lag"]
        if self._advisor.max_fps is not None:
            # The consumer learns an end offset only from a fetch, and fetches nothing while it has records buffered.
            if time.monotonic() - self._end_offset_time > _END_OFFSET_INTERVAL_SECONDS:
                self._end_offsets = self._topics.fetch_offsets(self._states)
                self._end_offset_time = time.monotonic()
            lag = sum(
                max(0, self._end_offsets.get(partition, 0) - state.offset) for partition, state in self._states.items()
            )
        camera_count = len(self._stage.store.get_keys())
        self._advisor.update_limit(lag, self._throughput.events_per_second, camera_count)

    def _update_positions(self, next_offsets: dict[TopicPartition, int]) -> None:
        """Moves `next_offsets` past the aborted records and transaction markers that the consumer has skipped."""
        consumer = self._session.consumer
        buffered_partitions = self._interleaver.get_buffered_partitions()
        for partition, offset in next_offsets.items():
            if partition not in buffered_partitions and offset < (consumer.highwater(partition) or 0):
                next_offsets[partition] = consumer.position(partition, timeout_ms=1000) or offset

    def _compute_lag(self, next_offsets: dict[TopicPartition, int]) -> int:
        get_end_offset = self._session.consumer.highwater
        return sum(max(0, (get_end_offset(partition) or 0) - offset) for partition, offset in next_offsets.items())

    def _advance_offsets(self, next_offsets: dict[TopicPartition, int]) -> dict[TopicPartition, PartitionState]:
        """Returns the partitions whose offset has changed."""
        if time.monotonic() - self._position_time > _POSITION_INTERVAL_SECONDS:
            self._position_time = time.monotonic()
            self._update_positions(next_offsets)
        self._stage.metric_values[STAGE_SCOPE]["lag"] = self._compute_lag(next_offsets)
        if not self._session.is_assignment_current:
            raise KafkaError("the group rebalanced during a batch")
        advanced = {
            partition: state for partition, state in self._states.items() if state.offset != next_offsets[partition]
        }
        for partition, state in advanced.items():
            state.offset = next_offsets[partition]
        return advanced

    def _handle_rebalance(self) -> None:
        """Takes up a new assignment. A partition keeps its state only if no other worker has committed since."""
        self._session.wait_for_commit()
        self._metrics.unready_stages.add(self._stage.name)
        self._interleaver.clear()
        previous_generation = self._session.generation
        assignment = self._session.acquire_partitions()
        if assignment is None:
            return
        self._topics.refresh_metadata()
        self._topics.check_partition_counts()
        commits = {partition: self._session.fetch_commit(partition) for partition in assignment}
        earliest_offsets = self._topics.fetch_offsets(assignment, OffsetSpec.EARLIEST)
        for partition, state in list(self._states.items()):
            commit = commits.get(partition)
            if commit is None or commit.offset != state.offset or state.offset < earliest_offsets[partition]:
                for key in self._states.pop(partition).keys:
                    self._stage.remove_key(key)

        restored, outputs = self._restorer.restore_partitions(
            {partition: commit for partition, commit in commits.items() if partition not in self._states}
        )
        self._states |= restored
        for partition, state in self._states.items():
            self._session.consumer.seek(partition, state.offset)
            for key in state.keys:
                self._idle_detector.register_camera(key)
        if self._session.generation != previous_generation:
            log.info("%s: working on %d of %d partitions", self._stage.name, len(assignment), self._partition_count)
        self._encoder.add_outputs(outputs)
        self._commit(advanced=restored)
        self._metrics.unready_stages.discard(self._stage.name)

    def _commit(self, advanced: dict[TopicPartition, PartitionState]) -> float:
        """Sends a transaction, which commits while the next batch is processed. Returns the seconds of work."""
        self._session.wait_for_commit()
        start_time = time.monotonic()
        self._encoder.add_ticks(self._idle_detector.poll_ticks())
        records = self._encoder.drain_records()
        self._scheduler.schedule_checkpoints(self._states, advanced)
        if not (records or advanced or any(state.needs_checkpoint for state in self._states.values())):
            return 0.0

        transaction = Transaction(self._stage, self._session, self._topics, self._configs, self._states)
        transaction.send_records(records)
        self._commit_time = time.monotonic()
        committed_states = advanced | transaction.send_checkpoints()
        max_fps = self._advisor.max_fps
        # The broker checks the generation only if the transaction holds an offset. A limit is for every partition.
        if not committed_states or max_fps != self._committed_max_fps:
            committed_states = self._states
        self._committed_max_fps = max_fps
        transaction.commit_async(committed_states, max_fps)
        return self._commit_time - start_time
