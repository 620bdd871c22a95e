"""The names of the topics and consumer groups, and queries about them."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable
from typing import Self

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import CoordinatorLoadInProgressError, CoordinatorNotAvailableError, KafkaError, NotCoordinatorError

from trackbus.kafka.clients import FatalKafkaError, KafkaClientFactory, compute_partition
from trackbus.topology import STAGES, TOPICS

_STATE_TOPIC_PATTERN = re.compile(rf"state\.(?P<role>{'|'.join(STAGES)})\.(?P<partition_count>\d+)")
_OPEN_TRANSACTION_STATES = ["Ongoing", "PrepareCommit", "PrepareAbort"]
_COORDINATOR_ERRORS = (CoordinatorNotAvailableError, CoordinatorLoadInProgressError, NotCoordinatorError)
_COORDINATOR_TIMEOUT_SECONDS = 20


def get_group_id(prefix: str, role: str) -> str:
    return f"{prefix}trackbus.{role}"


class TopicAdmin:
    """Topic names in arguments and attributes have no prefix. A TopicPartition has the full name."""

    def __init__(self, clients: KafkaClientFactory, admin: KafkaAdminClient) -> None:
        """Takes ownership of `admin`."""
        self.clients = clients
        self.admin = admin
        self.prefix = clients.settings.prefix
        self.partitions: dict[str, int] = {}
        """The partition count of each topic that exists and that this user may describe."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(KafkaError):
            self.admin.close()

    def reconnect(self) -> None:
        """Call it after an error: kafka-python's admin client never looks up a group's coordinator a second time."""
        with contextlib.suppress(KafkaError):
            previous_admin = self.admin
            self.admin = self.clients.create_admin()
            previous_admin.close()

    def get_group_id(self, role: str) -> str:
        return get_group_id(self.prefix, role)

    def get_state_topic(self, role: str) -> str:
        """The name ends in the input's partition count, for which its snapshots were made."""
        partition_count = self.partitions.get(STAGES[role].input_topic, self.clients.settings.partitions)
        return f"state.{role}.{partition_count}"

    def get_partitions(self, name: str) -> list[TopicPartition]:
        return [TopicPartition(self.prefix + name, index) for index in range(self.partitions.get(name, 0))]

    def get_key_partition(self, name: str, key: str) -> TopicPartition:
        return TopicPartition(self.prefix + name, compute_partition(key, self.partitions[name]))

    def refresh_metadata(self) -> None:
        partition_counts = {
            topic["name"].removeprefix(self.prefix): len(topic["partitions"])
            for topic in self.admin.describe_topics()
            if topic["name"].startswith(self.prefix) and topic["partitions"]
        }
        self.partitions = {
            name: count
            for name, count in partition_counts.items()
            if name in TOPICS or _STATE_TOPIC_PATTERN.fullmatch(name)
        }

    def check_partition_counts(self) -> None:
        """Raises FatalKafkaError if an input topic's partition count differs from that of its stored state."""
        for match in filter(None, map(_STATE_TOPIC_PATTERN.fullmatch, self.partitions)):
            input_topic = STAGES[match["role"]].input_topic
            stored_count = int(match["partition_count"])
            if (current_count := self.partitions.get(input_topic, stored_count)) != stored_count:
                raise FatalKafkaError(
                    f"{self.prefix}{input_topic} has {current_count} partitions, "
                    f"but the stored state is for {stored_count}, so cameras would lose their IDs. "
                    "Move to a new --prefix, or stop everything and run `trackbus purge --state`"
                )

    def fetch_offsets(
        self,
        partitions: Iterable[TopicPartition],
        spec: OffsetSpec = OffsetSpec.LATEST,
        isolation_level: str = "read_uncommitted",
    ) -> dict[TopicPartition, int]:
        specs = dict.fromkeys(partitions, spec)
        results = self.admin.list_partition_offsets(specs, isolation_level) if specs else {}
        return {partition: result.offset for partition, result in results.items()}

    def fetch_commits(self, *roles: str) -> dict[TopicPartition, OffsetAndMetadata]:
        """The commits of these roles' groups, which share no partition."""
        group_ids = [self.get_group_id(role) for role in roles]
        commits_by_group = self._request_coordinator(lambda: self.admin.list_group_offsets(group_ids))
        return {
            partition: commit
            for commits in commits_by_group.values()
            for partition, commit in commits.items()
            if commit.offset >= 0
        }

    def fetch_committed_offsets(self, role: str) -> dict[TopicPartition, int]:
        return {partition: commit.offset for partition, commit in self.fetch_commits(role).items()}

    def count_workers(self, role: str) -> int:
        group_id = self.get_group_id(role)

        def count_members() -> int:
            description = self.admin.describe_groups([group_id])[group_id]
            for error_type in _COORDINATOR_ERRORS:  # kafka-python returns the error as text, with no members
                if error_type.__name__ in (description["error"] or ""):
                    raise error_type(group_id)
            return len(description["members"])

        return self._request_coordinator(count_members)

    def _request_coordinator[T](self, request: Callable[[], T]) -> T:
        """Retries while a group's coordinator is being created, moved or loaded."""
        deadline = time.monotonic() + _COORDINATOR_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                return request()
            except _COORDINATOR_ERRORS as error:
                time.sleep(0.2)
                if isinstance(error, NotCoordinatorError):
                    self.reconnect()
        return request()

    def list_open_transactions(self) -> set[str]:
        """Returns their transactional IDs."""
        listings_by_broker = self.admin.list_transactions(state_filters=_OPEN_TRANSACTION_STATES)
        return {listing.transactional_id for listings in listings_by_broker.values() for listing in listings}
