"""Choosing the live frames that the first stage drops, for its own sake and for that of the later stages."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError

from schemas.events import Event
from trackbus.kafka.clients import KafkaClientFactory
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.runners.load_shedding import (
    MAX_QUEUE_SECONDS,
    FrameRateLimiter,
    ThroughputEstimator,
    select_frames_to_drop,
)
from trackbus.runners.starvation import StarvationMonitor
from trackbus.topology import ROLES, STAGES

_POLL_INTERVAL_SECONDS = 0.5
_OVERLOAD_ADVICE = "add workers to the slowest role, or use a GPU, a faster --detector or a lower --detect-size"
_LIMIT_LIFETIME_SECONDS = 60.0  # without a new commit: the worker that set the limit may be gone for good


class _Limit(NamedTuple):
    commit: OffsetAndMetadata
    max_fps: float
    expiry_time: float


class LiveFrameShedder:
    """From the first live frame on, a thread polls the limits that later stages store with their offsets."""

    def __init__(self, clients: KafkaClientFactory) -> None:
        self._clients = clients
        self._limiter = FrameRateLimiter()
        self._starvation_monitor = StarvationMonitor(_OVERLOAD_ADVICE)
        self._limits: dict[TopicPartition, _Limit] = {}
        self._topics: TopicAdmin | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll_limits, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def select_frames_to_drop(
        self, events: Sequence[Event], throughput: ThroughputEstimator, metric_values: Mapping[str, Counter[str]]
    ) -> set[int]:
        """Returns their indices in `events`."""
        if self._thread.ident is None:
            self._thread.start()
        dropped_indices = self._limiter.select_frames_to_drop(events, self._get_max_fps, metric_values)
        kept_indices = [index for index in range(len(events)) if index not in dropped_indices]
        capacity = throughput.estimate_capacity(MAX_QUEUE_SECONDS)
        stale_ranks = select_frames_to_drop([events[index] for index in kept_indices], capacity, metric_values)
        for rank, index in enumerate(kept_indices):
            if rank not in stale_ranks:
                self._starvation_monitor.write_event(events[index])
        return dropped_indices | {kept_indices[rank] for rank in stale_ranks}

    def _get_max_fps(self, camera: str) -> float | None:
        if not (self._limits and self._topics):
            return None
        now = time.monotonic()
        partitions = [self._topics.get_key_partition(STAGES[role].input_topic, camera) for role in ROLES[1:]]
        limits = filter(None, map(self._limits.get, partitions))
        return min((limit.max_fps for limit in limits if now < limit.expiry_time), default=None)

    def _poll_limits(self) -> None:
        while not self._stop.is_set():
            try:
                with TopicAdmin(self._clients, self._clients.create_admin()) as topics:
                    topics.refresh_metadata()
                    self._topics = topics
                    while not self._stop.wait(_POLL_INTERVAL_SECONDS):
                        self._limits = self._fetch_limits(topics)
            except KafkaError:
                self._stop.wait(1)  # the worker's own clients report the error

    def _fetch_limits(self, topics: TopicAdmin) -> dict[TopicPartition, _Limit]:
        limits = {}
        for partition, commit in topics.fetch_commits(*ROLES[1:]).items():
            previous = self._limits.get(partition)
            if previous and previous.commit == commit:
                limits[partition] = previous
            elif max_fps := CommitMetadata.parse(commit).max_fps:
                limits[partition] = _Limit(commit, max_fps, time.monotonic() + _LIMIT_LIFETIME_SECONDS)
        return limits
