"""The checkpoints that remove crops and embeddings from the state topic of a silent camera, on a simulated clock."""

from types import SimpleNamespace

from tests.support.scenes import create_stages, make_detections_event, make_moving_box
from trackbus.kafka import checkpoint_schedule
from trackbus.kafka.checkpoints import PartitionState, create_checkpoint
from trackcore.vision.embeddings import quantize_embeddings

RETENTION_SECONDS = 600
SEGMENT_SECONDS = 60


def record_checkpoints(monkeypatch, embedding):
    """Returns the camera's snapshot by checkpoint time, for 20 minutes after its last frame."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(checkpoint_schedule, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    (stage,) = create_stages("l1", rescue="off")
    scheduler = checkpoint_schedule.CheckpointScheduler(stage, RETENTION_SECONDS, SEGMENT_SECONDS)
    state = PartitionState(index=0, offset=10)
    embeddings = quantize_embeddings([embedding]).tobytes()
    for offset in range(10):
        event = make_detections_event(offset + 1, [make_moving_box(offset)], embeddings=embeddings)
        state.record_event(event, offset)
        stage.process([event])
    snapshot_by_time = {}
    for seconds in range(2, 2 * RETENTION_SECONDS):
        clock.seconds = seconds
        scheduler.schedule_checkpoints({0: state}, advanced={})
        if state.needs_checkpoint:
            snapshot_by_time[seconds] = create_checkpoint(stage, state, max_value_bytes=1 << 20).values[b"a"]
    return snapshot_by_time


def test_scheduler_with_a_silent_camera_expires_its_embeddings_after_the_retention(monkeypatch):
    first, second = (record_checkpoints(monkeypatch, embedding) for embedding in ([1, 0], [0, 1]))
    expired_times = [seconds for seconds in first if first[seconds] == second[seconds]]
    assert expired_times == [seconds for seconds in first if seconds > RETENTION_SECONDS] != []
    assert expired_times[0] < RETENTION_SECONDS + 5


def test_scheduler_with_a_silent_camera_repeats_each_checkpoint_once_to_close_its_segment(monkeypatch):
    idle_time, idle_repeat_time, expiry_time, expiry_repeat_time = record_checkpoints(monkeypatch, [1, 0])
    assert SEGMENT_SECONDS < idle_repeat_time - idle_time < SEGMENT_SECONDS + 5
    assert SEGMENT_SECONDS < expiry_repeat_time - expiry_time < SEGMENT_SECONDS + 5
