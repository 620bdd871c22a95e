"""When a worker checkpoints a partition."""

import time
from collections.abc import Iterable, Mapping

from kafka import TopicPartition

from consumers.stage import Stage
from trackbus.kafka.checkpoints import PartitionState

_MAX_REPLAY_SECONDS = 2.0  # of work between checkpoints, which a crash repeats
_MAX_INTERVAL_SECONDS = 30.0  # and at most a quarter of the input's retention
_MAX_JOURNAL_AGE_RATIO = 0.25  # of the input's retention, so that compaction removes a journal before that is over
_IDLE_SECONDS = 1.0  # without input
_EXPIRY_CHECK_INTERVAL_SECONDS = 0.5
_SEGMENT_ROLL_MARGIN_SECONDS = 1.0  # a checkpoint reaches the broker after it is scheduled


class CheckpointScheduler:
    """Bounds the replay after a crash, and the time for which the state topic holds crops and embeddings."""

    def __init__(self, stage: Stage, retention_seconds: float, segment_seconds: float) -> None:
        """`retention_seconds` is that of the stage's input topic, and `segment_seconds` that of its state topic."""
        self._stage = stage
        self._retention_seconds = retention_seconds
        self._segment_seconds = segment_seconds
        self._interval_seconds = min(_MAX_INTERVAL_SECONDS, retention_seconds / 4)
        self._replay_seconds = 0.0
        self._checkpoint_time = self._input_time = self._expiry_check_time = time.monotonic()

    def record_work(self, work_seconds: float) -> None:
        self._replay_seconds += work_seconds
        self._input_time = time.monotonic()

    def request_checkpoints(self, states: Iterable[PartitionState]) -> None:
        """For every partition that has advanced since its last one."""
        self._replay_seconds = 0.0
        self._checkpoint_time = time.monotonic()
        for state in states:
            if state.checkpoint_offset != state.offset:
                state.needs_checkpoint = True

    def schedule_checkpoints(
        self, states: Mapping[TopicPartition, PartitionState], advanced: Mapping[TopicPartition, PartitionState]
    ) -> None:
        """Sets `needs_checkpoint` of the partitions that the next transaction must checkpoint."""
        now = time.monotonic()
        if (
            self._replay_seconds > _MAX_REPLAY_SECONDS
            or now - self._checkpoint_time > self._interval_seconds
            or now - self._input_time > _IDLE_SECONDS
        ):
            self.request_checkpoints(states.values())
        for state in advanced.values():
            if not state.needs_checkpoint and state.exceeds_id_leases(self._stage.store):
                state.needs_checkpoint = True
        if now - self._expiry_check_time > _EXPIRY_CHECK_INTERVAL_SECONDS:
            self._expiry_check_time = now
            for state in states.values():
                self._expire_idle_keys(state, now)
                if now - (state.journal.start_time or now) > _MAX_JOURNAL_AGE_RATIO * self._retention_seconds:
                    state.request_snapshots()
                self._schedule_segment_roll(state, now)

    def _expire_idle_keys(self, state: PartitionState, now: float) -> None:
        state.input_times |= dict.fromkeys(state.active_keys, now)
        state.active_keys.clear()
        for key in [key for key, input_time in state.input_times.items() if now - input_time > self._retention_seconds]:
            del state.input_times[key]
            self._stage.expire_appearance(key)
            state.packets.remove_camera(key)
            state.request_snapshots()

    def _schedule_segment_roll(self, state: PartitionState, now: float) -> None:
        """Compaction skips the active segment, and a broker closes a segment only when it appends a record.

        So once a partition's checkpoints stop, the last one is written again after `segment.ms`.
        """
        if state.has_new_checkpoint:
            state.has_new_checkpoint = False
            state.segment_roll_time = now + self._segment_seconds + _SEGMENT_ROLL_MARGIN_SECONDS
        elif state.segment_roll_time is not None and now > state.segment_roll_time and not state.needs_checkpoint:
            state.segment_roll_time = None
            state.needs_checkpoint = state.is_checkpoint_repeated = True
