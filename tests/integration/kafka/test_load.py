"""Backpressure, load shedding and memory bounds."""

import itertools
import signal
import time

import msgpack
import msgspec
import pytest
from kafka import OffsetAndMetadata
from kafka.admin import OffsetSpec

from tests.support.deployment import Deployment
from tests.support.kafka_events import get_frame_numbers
from tests.support.processes import fetch_url, wait_until
from tests.support.scenes import read_frames, read_jpeg_frames

pytestmark = pytest.mark.kafka


def decode_with_read_time(record):
    return msgpack.unpackb(record.value) | {"read_time": time.time()}


def test_file_producer_waits_when_processing_exceeds_retention(deploy):
    deployment = deploy(pixel_retention=6, partitions=1, l2="off")
    workers = [deployment.start_slow_worker("detect", 0.05), *deployment.start_workers("l1", "l2")]
    tracks = deployment.start_reader("tracks")
    deployment.start("produce", "a=sim://1/0?seconds=10&width=320").wait_for_success()
    tracks.wait_for_events(1)
    assert get_frame_numbers(tracks.select_events()) == list(range(1, 251))
    assert deployment.sum_offsets("frames", OffsetSpec.EARLIEST) > 0
    assert sum(worker.get_metric("offsets_lost_total") for worker in workers) == 0


def test_live_cameras_with_slow_detector_stay_current_and_get_equal_shares(deploy):
    deployment = deploy()
    worker = deployment.start_slow_worker("detect", 0.08).wait_until_ready()
    detections = deployment.start_reader("detections", decode_with_read_time)
    sources = [f"c{view}=sim://1/{view}?live=1&seconds=10&width=320&fps={10 + 10 * view}" for view in range(3)]
    deployment.start("produce", *sources).wait_for_success()
    detections.wait_for_events(3)
    assert max(event["read_time"] - event["time"] for event in detections.select_events("detections")[30:]) < 3
    frame_counts = [len(detections.select_events("detections", camera=f"c{view}")) for view in range(3)]
    assert max(frame_counts) < 1.3 * min(frame_counts)
    assert worker.get_metric("frames_skipped_total", reason="stale") == 600 - sum(frame_counts)


def test_detect_worker_that_sheds_to_a_low_frame_rate_warns_with_the_cause(deploy):
    deployment = deploy(partitions=1)
    worker = deployment.start_slow_worker("detect", 0.4).wait_until_ready()
    *frames, _ = read_frames({"a": "sim://1/0?seconds=20&fps=25&pixels=0"})
    for frame in frames:
        frame.live = True
    for chunk in itertools.batched(frames, 125, strict=True):  # The worker keeps about one frame of each.
        deployment.send_events("frames", chunk)
        deployment.wait_until_drained("detect")
    (warning,) = [line for line in worker.log.splitlines() if "frames/s are tracked" in line]
    assert "The camera gives 25, but the pipeline cannot keep up: add workers" in warning


@pytest.mark.parametrize("role", ["l1", "l2"])
def test_live_cameras_with_slow_later_stage_stay_current_and_recover(deploy, tmp_path, role):
    deployment = deploy(partitions=2, l2="off", identity=False)
    recovery_path = tmp_path / "recovered"
    slow_worker = deployment.start_slow_worker(role, 0.08, SLOW_UNTIL_PATH=str(recovery_path))
    detect_worker, _ = deployment.start_workers("detect", "l2" if role == "l1" else "l1")
    slow_worker.wait_until_ready()
    tracks = deployment.start_reader("tracks", decode_with_read_time)
    deployment.start("produce", *(f"c{view}=sim://1/{view}?live=1&seconds=0&pixels=0&fps=15" for view in range(2)))

    def is_current():  # unlimited, the delay would grow by 1.4 s in each second
        events = tracks.select_events()
        return len(events) > 150 and all(event["read_time"] - event["time"] < 4 for event in events[-30:])

    def has_every_frame():
        frame_numbers = get_frame_numbers(tracks.select_events(camera="c0"))
        return frame_numbers[-1] - frame_numbers[-30] == 29

    wait_until(is_current, 120)
    assert detect_worker.get_metric("frames_skipped_total", reason="stale") > 0
    assert slow_worker.get_metric("frames_skipped_total") == 0
    assert not has_every_frame()
    recovery_path.touch()
    wait_until(has_every_frame)


def test_replay_keeps_no_decoded_images(deploy):
    deployment = deploy(partitions=1)
    (template, _) = read_jpeg_frames({"a": "sim://1/0?seconds=0.04&width=1920"})
    frames = [msgspec.structs.replace(template, frame_number=number, time=number / 25) for number in range(1, 102)]
    (worker,) = deployment.start_workers("detect")
    deployment.send_events("frames", frames[:2])
    deployment.wait_until_drained("detect")
    baseline_megabytes = worker.peak_resident_megabytes
    worker.stop()

    deployment.send_events("frames", frames[2:-1])
    commits = {deployment.topics.get_partitions("frames")[0]: OffsetAndMetadata(100, "0", -1)}
    deployment.admin.alter_group_offsets(deployment.topics.get_group_id("detect"), commits)  # as after a crash
    (worker,) = deployment.start_workers("detect")
    assert worker.peak_resident_megabytes - baseline_megabytes < 150  # the 98 replayed images have 600 MB
    deployment.send_events("frames", frames[-2:])
    deployment.wait_until_drained("detect")
    assert worker.get_metric("frames_skipped_total", reason="duplicate") == 1


def test_worker_memory_does_not_grow_with_frames_read(deploy):
    deployment = deploy(jpeg_quality=100, appearance="off")
    (worker,) = deployment.start_workers("detect")
    deployment.start("produce", "a=sim://1/0?live=1&seconds=0&width=1920&people=60")

    def measure_memory_after(frame_count):
        wait_until(lambda: worker.get_metric("frames_received_total") > frame_count, 120, poll_interval=0.5)
        return worker.resident_megabytes

    initial_megabytes = measure_memory_after(100)
    assert measure_memory_after(400) - initial_megabytes < 200  # a decoded frame has 6 MB


def test_worker_with_model_slower_than_session_timeout_stays_in_group_and_fails_healthz(deploy):
    deployment = deploy(partitions=1)
    worker = deployment.start_slow_worker("detect", 8, HANG_SECONDS="1").wait_until_ready()
    health_url = f"http://127.0.0.1:{worker.port}/healthz"
    deployment.send_events("frames", read_frames({"a": "sim://1/0?seconds=0.04&width=320"}))
    wait_until(lambda: fetch_url(health_url) is None, 30, "/healthz did not fail during the batch")
    assert len(deployment.start_reader("detections").wait_for_events(1, "detections")) == 1
    assert fetch_url(health_url) is not None
    assert worker.get_metric("aborts_total") == 0
    assert worker.log.count("working on") == 1


def test_producer_memory_is_bounded_while_broker_is_unavailable(server, tmp_path):
    with Deployment(server.address, tmp_path, jpeg_quality=100) as deployment:
        producer = deployment.start(
            "produce", "a=sim://1/0?live=1&seconds=0&width=1920&fps=120&people=60"
        ).wait_until_ready()
        wait_until(lambda: producer.get_metric("frames_published_total") > 20)
        server.process.popen.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: producer.get_metric("frames_skipped_total", reason="broker_away"))
            full_buffer_megabytes = producer.resident_megabytes
            wait_until(lambda: producer.get_metric("frames_skipped_total", reason="broker_away") > 150)
            assert producer.resident_megabytes < full_buffer_megabytes + 30
        finally:
            server.process.popen.send_signal(signal.SIGCONT)
        published_count = producer.get_metric("frames_published_total")
        wait_until(lambda: producer.get_metric("frames_published_total") > published_count + 20)
        producer.stop()
