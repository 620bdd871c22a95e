"""A producer's view of the stages that its files pass through."""

import logging
import time
from collections.abc import Mapping
from functools import partial

from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition

from schemas.events import SiteEvent
from schemas.snapshots import Checkpoint, Position, StreamProgress, decode_snapshot
from trackbus.kafka.checkpoints import HEADER_KEY, join_chunks, read_checkpoints
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.resending import PartitionResender
from trackbus.kafka.sequencing import INPUT_TOPICS, StreamKey
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.topology import ROLES, STAGES

log = logging.getLogger("trackbus")

_REQUIRED_ROLES = ROLES[:2]  # nothing is sent before these run; a later one counts once it has ever run
_ROLE_REFRESH_INTERVAL_SECONDS = 1.0

type ProgressByStream = dict[StreamKey, StreamProgress]


def is_site_role(role: str) -> bool:
    return issubclass(STAGES[role].input_types[0], SiteEvent)


class PipelineWatcher:
    """Its methods raise KafkaError while the broker is unavailable, and can then be called again."""

    def __init__(
        self, topics: TopicAdmin, configs: TopicConfigs, consumer: KafkaConsumer, producer: KafkaProducer
    ) -> None:
        self._topics = topics
        self._retention_seconds = min(
            config.get_seconds("retention.ms") for name, config in configs.items() if name in INPUT_TOPICS
        )
        self._consumer = consumer
        self._producer = producer
        self._resenders: dict[TopicPartition, PartitionResender] = {}
        self._absent_roles: set[str] = set()
        self._role_refresh_time = 0.0
        self.sites: Mapping[str, str] = {}
        """The site of each camera that is a file."""
        self.streams: ProgressByStream = {}
        """What the producer has sent."""
        self.roles: list[str] = []
        """The running stages, in order."""
        self.committed_offsets: dict[TopicPartition, int] = {}

    @property
    def is_recovering(self) -> bool:
        return any(resender.is_recovering for resender in self._resenders.values())

    @property
    def is_stalled(self) -> bool:
        return any(resender.is_stalled for resender in self._resenders.values())

    def refresh_roles(self) -> None:
        """Leaves `roles` empty until the required workers run."""
        self._role_refresh_time = time.monotonic()
        roles = []
        for role in ROLES:
            if is_site_role(role) and not self._topics.clients.settings.identity:
                break
            if self._topics.count_workers(role):
                self._absent_roles.discard(role)
            elif role not in (*_REQUIRED_ROLES, *self.roles) and not self._topics.fetch_commits(role):
                break
            else:
                self._report_absent_role(role)
                if role in _REQUIRED_ROLES and not self.roles:
                    return
            roles.append(role)
        self.roles = roles

    def _report_absent_role(self, role: str) -> None:
        if role not in self._absent_roles:
            self._absent_roles.add(role)
            log.info("waiting for `trackbus worker %s`, so that no frame expires unread (--no-wait sends now)", role)

    def get_input_partitions(self, role: str) -> set[TopicPartition]:
        keys = self.sites.values() if is_site_role(role) else self.sites.keys()
        return {self._topics.get_key_partition(STAGES[role].input_topic, key) for key in keys}

    def poll_lag(self) -> int:
        """Returns the uncommitted offsets of the stages that read frames, and resends what any stage has missed."""
        if time.monotonic() - self._role_refresh_time > _ROLE_REFRESH_INTERVAL_SECONDS:
            self.refresh_roles()
        roles = {partition: role for role in self.roles for partition in self.get_input_partitions(role)}
        commits = self._topics.fetch_commits(*self.roles)
        lag = 0
        for partition, end_offset in self._topics.fetch_offsets(roles).items():
            commit = commits.get(partition)
            committed_offset = self.committed_offsets[partition] = commit.offset if commit else 0
            if not is_site_role(roles[partition]):
                lag += end_offset - committed_offset
            fetch_received = partial(self._fetch_received, roles[partition], partition, commit)
            fetch_keyframes = partial(self._fetch_keyframe_offsets, roles[partition], partition, commit)
            resender = self._get_resender(partition)
            resender.update(committed_offset, end_offset, self.streams, fetch_received, fetch_keyframes)
        return lag

    def _get_resender(self, partition: TopicPartition) -> PartitionResender:
        if partition not in self._resenders:
            self._resenders[partition] = PartitionResender(
                partition, self._retention_seconds, self._topics, self._consumer, self._producer
            )
        return self._resenders[partition]

    def _fetch_received(
        self, role: str, partition: TopicPartition, commit: OffsetAndMetadata | None
    ) -> dict[StreamKey, Position] | None:
        progress = self._read_progress(role, {partition: commit})
        return None if progress is None else {key: stream.received for key, stream in progress.items()}

    def _fetch_keyframe_offsets(
        self, role: str, partition: TopicPartition, commit: OffsetAndMetadata | None
    ) -> list[int]:
        headers = self._read_headers(role, {partition: commit}) if STAGES[role].reads_images else []
        return [offsets[0] for header in headers for key, offsets in header.packet_offsets.items() if key in self.sites]

    def fetch_progress(self, role: str) -> ProgressByStream | None:
        """Returns None if a worker of version 1, which stores no progress, wrote one of the last checkpoints."""
        commits = self._topics.fetch_commits(role)
        return self._read_progress(
            role, {partition: commits.get(partition) for partition in self.get_input_partitions(role)}
        )

    def _read_progress(
        self, role: str, commits: Mapping[TopicPartition, OffsetAndMetadata | None]
    ) -> ProgressByStream | None:
        progress: ProgressByStream = {}
        for header in self._read_headers(role, commits):
            if header.streams is None:
                return None
            progress |= {(stream.camera, stream.stream): stream for stream in header.streams}
        return progress

    def _read_headers(self, role: str, commits: Mapping[TopicPartition, OffsetAndMetadata | None]) -> list[Checkpoint]:
        state_topic = self._topics.prefix + self._topics.get_state_topic(role)
        start_offsets = {
            TopicPartition(state_topic, partition.partition): CommitMetadata.parse(commit).state_offset
            for partition, commit in commits.items()
        }
        end_offsets = self._topics.fetch_offsets(start_offsets)
        ranges = {partition: range(offset, end_offsets[partition]) for partition, offset in start_offsets.items()}
        checkpoints = read_checkpoints(self._consumer, ranges).values()
        values = [dict(join_chunks(records)).get(HEADER_KEY) for records in checkpoints]
        return [decode_snapshot(value, Checkpoint) for value in values if value]
