"""The whole pipeline over Kafka, its commands and its examples."""

import json
import sys
import time

import msgpack
import numpy as np
import pytest

from schemas.codec import decode
from schemas.events import Frame
from schemas.image import FrameImage
from tests.support.deployment import to_wire_maps
from tests.support.kafka_events import get_frame_numbers, make_moving_detections
from tests.support.local_reference import run_locally
from tests.support.processes import ROOT, Process, wait_until
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks

pytestmark = pytest.mark.kafka


def start_example(deployment, script_name, *arguments):
    command = [sys.executable, ROOT / "examples" / script_name, *arguments]
    return deployment.enter_context(Process(command, deployment.directory / f"{script_name}.log"))


def test_pipeline_with_two_cameras_matches_local_run(deploy):
    deployment = deploy()
    address = deployment.settings["bootstrap"]
    sources = {camera: f"sim://3/{view}?seconds=6&width=640" for view, camera in enumerate("ab")}
    producer = deployment.start("produce", *(f"{camera}={url}" for camera, url in sources.items()))
    producer.wait_for_log("waiting for `trackbus worker detect`")
    workers = deployment.start_workers("detect", "l1", "l2", "identity")
    tracks = deployment.start_reader("tracks")
    read_tracks = start_example(deployment, "read_tracks.py", address, f"{deployment.prefix}tracks")
    producer.wait_for_success()
    tracks.wait_for_events(2)

    expected = run_locally(sources)
    for camera in sources:
        assert tracks.select_events(camera=camera) == to_wire_maps(
            event for event in expected.tracks if event.camera == camera
        )
    assert any("carried" in event["origins"] for event in tracks.select_events())
    identities = deployment.start_reader("identities")
    assert identities.wait_for_events(len(expected.identities), "identities") == to_wire_maps(expected.identities)
    assert any(event["assignments"] for event in identities.events)
    for worker in workers[:3]:
        assert worker.get_metric("frames_received_total") == worker.get_metric("frames_published_total") == 300
    read_tracks.wait_for_log("b 150 ")

    tail = deployment.run_command("tail", "--from-start", "--camera", "b", "--count", 3)
    assert get_frame_numbers(map(json.loads, tail.stdout.splitlines())) == [1, 2, 3]
    track_id = tracks.select_events(camera="a")[50]["ids"][0]
    find_person = start_example(deployment, "find_person.py", "a", track_id, address, deployment.prefix)
    find_person.wait_for_success()
    assert "b: track" in find_person.log

    deployment.start("produce", f"a={sources['a']}").wait_for_success()  # a rerun must add no output
    wait_until(lambda: workers[0].get_metric("frames_skipped_total", reason="duplicate") == 150)
    for worker in workers:
        worker.stop()
    assert len(tracks.select_events()) == 300


def test_worker_sends_invalid_records_to_dead_letters_and_continues(deploy):
    deployment = deploy(partitions=2)
    frames = read_frames({"a": "sim://1/0?seconds=1&width=320"})
    frames[3].image = FrameImage(np.random.default_rng(0).integers(0, 256, (2160, 3840, 3), np.uint8))
    corrupt_image = FrameImage(jpeg=b"no")
    invalid_records = [
        (b"a", b"\xc1junk"),
        (b"a", msgpack.packb({"type": "frame", "version": 2})),
        (b"a", bytes(17 << 20)),
        (b"a", None),
        Frame(camera="a", stream=frames[0].stream, frame_number=99, time=0, width=9, height=9, image=corrupt_image),
        *make_moving_detections([1]),
    ]
    deployment.send_events("frames", [*frames[:10], *invalid_records, *frames[10:]])
    deployment.start_workers("detect")
    detections = deployment.start_reader("detections")
    detections.wait_for_events(1)

    assert get_frame_numbers(detections.select_events("detections")) == list(range(1, 26))
    reasons = " ".join(
        event["reason"] for event in deployment.start_reader("dead-letters").wait_for_events(6, "dead_letter")
    )
    for cause in ("malformed", "version 2", "the limit is", "not an image", "reads frame"):
        assert cause in reasons


def test_l2_worker_flushes_idle_camera_by_a_tick_in_its_input(deploy):
    deployment = deploy()
    deployment.start_workers("l1", "l2")
    events = make_moving_detections(range(1, 21), live=True)
    start_time = time.time()
    for event in events:
        event.time += start_time
    deployment.send_events("detections", events)
    tracks = deployment.start_reader("tracks").wait_for_events(20, "tracks", timeout_seconds=20)
    l2_input = deployment.start_reader("tracks.l1")

    def replay_l2_input():
        input_events = [decode(msgpack.packb(event)) for event in list(l2_input.events)]
        return to_wire_maps(select_tracks(run_stages(input_events, *create_stages("l2"))))

    l2_input.wait_for_events(1, "tick")
    wait_until(lambda: len(replay_l2_input()) >= len(tracks))
    assert replay_l2_input() == tracks
