"""Finding the stage at fault in a Kafka deployment, from its consumer groups."""

import time
from typing import NamedTuple

from kafka.errors import KafkaError

from monitoring.live_view.stage_monitor import PipelineProbe
from trackbus.kafka.commit_metadata import CommitMetadata
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.topology import ROLES, STAGES

_STALL_SECONDS = 5.0  # with input and without a commit; a dead worker stays in its group for longer
_MIN_STALLED_LAG = 12  # offsets; transaction markers can leave a few behind an idle worker


class _Progress(NamedTuple):
    offset_sum: int
    time: float  # monotonic: when that sum was first seen, or when the stage last had nothing to do


class KafkaProbe:
    def __init__(self, topics: TopicAdmin) -> None:
        self._topics = topics
        self._progress: dict[str, _Progress] = {}
        self.unobserved_stages: list[str] = []  # whose output topic this user may not read

    def probe_pipeline(self) -> PipelineProbe | None:
        """Returns None while the broker is unavailable."""
        probe = PipelineProbe(bottleneck=ROLES[0], unobserved_stages=self.unobserved_stages)
        try:
            for role in STAGES:
                if role in ROLES or role not in self.unobserved_stages:
                    self._probe_stage(role, probe)
        except KafkaError:
            self._topics.reconnect()
            self._progress.clear()
            return None
        return probe

    def _probe_stage(self, role: str, probe: PipelineProbe) -> None:
        topics = self._topics
        probe.workers[role] = topics.count_workers(role)
        if role not in ROLES and not probe.workers[role] and role not in self._progress:
            return  # an optional stage that is not in use
        commits = topics.fetch_commits(role)
        end_offsets = topics.fetch_offsets(topics.get_partitions(STAGES[role].input_topic))
        offset_sum = sum(commit.offset for commit in commits.values())
        probe.queued[role] = max(0, sum(end_offsets.values()) - offset_sum)
        now = time.monotonic()
        progress = self._progress.get(role)
        if progress is None or progress.offset_sum != offset_sum or probe.queued[role] < _MIN_STALLED_LAG:
            progress = self._progress[role] = _Progress(offset_sum, now)
        if not probe.workers[role]:
            probe.faults[role] = "no worker"
        elif now - progress.time > _STALL_SECONDS:
            probe.faults[role] = f"stalled for {now - progress.time:.0f} s"
        if any(CommitMetadata.parse(commit).max_fps for commit in commits.values()):
            probe.bottleneck = role  # it makes the first stage drop frames
