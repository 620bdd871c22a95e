"""Checkpoints, restores and the removal of state."""

import numpy as np
import pytest

from schemas.events import EndOfStream
from tests.support.kafka_events import get_frame_numbers, get_track_ids, make_moving_detections
from tests.support.processes import wait_until
from tests.support.scenes import make_detections_event

pytestmark = pytest.mark.kafka


def test_workers_with_changed_configuration_reset_ids_and_lose_no_frame(deploy):
    deployment = deploy()
    l1_worker, l2_worker = deployment.start_workers("l1", "l2")
    tracks = deployment.start_reader("tracks")
    deployment.send_events("detections", make_moving_detections(range(1, 51)))
    tracks.wait_for_events(20, "tracks")
    wait_until(lambda: l2_worker.get_metric("frames_received_total") == 50)
    l1_worker.stop()
    l2_worker.stop()

    deployment.settings |= {"tracker": "ocsort", "l2": "window"}
    deployment.start_workers("l1", "l2")
    end = EndOfStream(camera="a", stream=1, frame_number=60)
    deployment.send_events("detections", [*make_moving_detections(range(51, 61)), end])
    tracks.wait_for_events(1)
    assert get_frame_numbers(tracks.select_events()) == list(range(1, 61))
    assert get_track_ids(tracks.select_events()[:50]) == {1}
    assert min(get_track_ids(tracks.select_events()[50:])) > 1


def test_worker_counts_expired_input_and_reuses_no_id(deploy):
    deployment = deploy(partitions=1)
    (worker,) = deployment.start_workers("l1")
    tracks = deployment.start_reader("tracks.l1")
    deployment.send_events("detections", make_moving_detections(range(1, 11)))
    tracks.wait_for_events(10, "tracks")
    deployment.send_events("detections", make_moving_detections(range(11, 21), lanes=(0, 1)))
    tracks.wait_for_events(20, "tracks")
    worker.kill()
    deployment.send_events("detections", make_moving_detections(range(21, 200)))
    deployment.admin.delete_records({deployment.topics.get_partitions("detections")[0]: 199})

    (worker,) = deployment.start_workers("l1")
    deployment.send_events("detections", make_moving_detections(range(200, 210), lanes=(3,)))
    assert min(tracks.wait_for_events(30, "tracks")[-1]["ids"]) > 2
    assert worker.get_metric("offsets_lost_total") == 179
    assert "expired before they were read" in worker.log


def test_snapshot_larger_than_record_limit_is_restored_with_its_ids(deploy):
    deployment = deploy(partitions=1)
    deployment.set_topic_config(deployment.topics.get_state_topic("l1"), "max.message.bytes", 1_000_000)
    boxes = [[30 * column, 50 * row, 30 * column + 20, 50 * row + 40, 0.9] for row in range(20) for column in range(60)]
    embeddings = np.random.default_rng(0).integers(-5, 6, (len(boxes), 1024), np.int8).tobytes()
    events = [
        make_detections_event(number, boxes, embeddings=embeddings, embedding_model="test") for number in range(1, 7)
    ]
    tracks = deployment.start_reader("tracks.l1")
    (worker,) = deployment.start_workers("l1")
    deployment.send_events("detections", events[:5])
    tracks.wait_for_events(5, "tracks")
    wait_until(lambda: worker.get_metric("snapshot_bytes") > 1_000_000)
    worker.stop()

    deployment.start_workers("l1")
    deployment.send_events("detections", events[5:])
    assert sorted(tracks.wait_for_events(6, "tracks")[-1]["ids"]) == list(range(1, len(boxes) + 1))


def test_removed_camera_loses_its_snapshots_and_metric_series(deploy, tmp_path):
    deployment = deploy()
    roles = ("detect", "l1", "l2")
    site_path = tmp_path / "site.toml"
    sections = [f'[cameras.{camera}]\nsource = "sim://1/0?live=1&seconds=0&pixels=0"\n' for camera in "ab"]
    site_path.write_text("".join(sections))
    processes = [*deployment.start_workers(*roles), deployment.start("produce", "--config", site_path)]
    tracks = deployment.start_reader("tracks")
    state_readers = [
        deployment.start_reader(deployment.topics.get_state_topic(role), lambda record: (record.key, record.value))
        for role in roles
    ]

    def has_only_snapshot_of_a(state_reader):
        snapshots = dict(state_reader.events)
        return snapshots.get(b"a") and snapshots.get(b"b", b"") is None

    tracks.wait_for_events(30, "tracks", camera="b")
    site_path.write_text(sections[0])
    tracks.wait_for_events(1, removed=True)
    wait_until(lambda: all(map(has_only_snapshot_of_a, state_readers)))
    assert not any(sample.labels.get("camera") == "b" for process in processes for sample in process.get_samples())

    tracks_before = tracks.select_events(camera="b")
    site_path.write_text("".join(sections))
    assert min(tracks.wait_for_events(len(tracks_before) + 20, "tracks", camera="b")[-1]["ids"]) > max(
        get_track_ids(tracks_before)
    )
    assert len({event["stream"] for event in tracks.select_events(camera="a")}) == 1
