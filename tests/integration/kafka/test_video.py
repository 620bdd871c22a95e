"""Compressed video through real producers and workers."""

import pytest

from tests.support.deployment import to_wire_maps
from tests.support.kafka_events import get_frame_numbers
from tests.support.local_reference import run_locally
from tests.support.processes import SLOW_TRACKBUS_COMMAND, wait_until
from tests.support.scenes import read_frames, write_sequence
from tests.support.video_packets import (
    assert_same_frames,
    decode_records,
    encode_records,
    read_packet_frames,
    select_frames,
)
from trackbus.kafka import journal
from trackbus.topology import ROLES, STAGES

pytestmark = pytest.mark.kafka

FRAME_COUNT = 200  # one group of pictures, with B-frames


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    url = f"sim://3/0?fps=10&seconds={FRAME_COUNT // 10}&width=480"
    return str(write_sequence(tmp_path_factory.mktemp("video") / "a", url, video=True))


def start_workers(deployment):
    """detect is slowed, so that the file is still in flight at each fault."""
    workers = {"detect": deployment.start_slow_worker("detect", 0.03)}
    workers |= dict(zip(ROLES[1:], deployment.start_workers(*ROLES[1:]), strict=True))
    workers["detect"].wait_until_ready()
    return workers


def read_values(deployment, topic):
    return deployment.start_reader(topic, lambda record: record.value).events


def test_video_file_with_workers_killed_between_keyframes_matches_local_run(deploy, sequence):
    deployment = deploy(partitions=1)
    workers = start_workers(deployment)
    l1_tracks = deployment.start_reader("tracks.l1")
    producer = deployment.start("produce", f"a={sequence}")
    l1_tracks.wait_for_events(60, "tracks")
    deployment.start_reader("tracks").wait_for_events(40, "tracks")
    for worker in workers.values():
        worker.kill()
    assert len(l1_tracks.select_events()) < FRAME_COUNT
    state_keys = deployment.start_reader("state.l2.1", lambda record: record.key).events
    wait_until(lambda: any(key.startswith(journal.KEY_PREFIX) for key in state_keys))
    deployment.start_workers(*ROLES)
    producer.wait_for_success()

    expected = run_locally({"a": sequence}, encoded=False)
    tracks = deployment.start_reader("tracks")
    tracks.wait_for_events(1)
    assert tracks.select_events() == to_wire_maps(expected.tracks)
    assert any("carried" in event["origins"] for event in tracks.select_events())
    l1_tracks.wait_for_events(1)
    assert l1_tracks.select_events() == to_wire_maps(expected.l1_tracks)  # with crops and embeddings
    identities = deployment.start_reader("identities")
    assert identities.wait_for_events(len(expected.identities), "identities") == to_wire_maps(expected.identities)
    frames = deployment.start_reader("frames").wait_for_events(FRAME_COUNT, "frame")
    assert {(frame["picture"], frame["video"]["group"]) for frame in frames} == {(None, 1)}


def test_video_backlog_is_read_across_partitions_and_survives_a_kill(deploy, sequence):
    deployment = deploy(partitions=4)
    sources = dict.fromkeys(("a", "b", "c"), sequence)
    assert len({deployment.topics.get_key_partition("frames", camera) for camera in sources}) > 1
    deployment.start("produce", *(f"{camera}={sequence}" for camera in sources), "--no-wait").wait_for_success()
    detections = deployment.start_reader("detections")
    with deployment.start_slow_worker("detect", 0.02):
        first_events = detections.wait_for_events(FRAME_COUNT // 2, "detections")
    assert {event["camera"] for event in first_events} == set(sources)
    assert len(detections.events) < len(sources) * FRAME_COUNT

    l1_tracks = deployment.start_reader("tracks.l1")
    deployment.start_workers("detect", "l1")
    l1_tracks.wait_for_events(len(sources))
    expected = to_wire_maps(run_locally({"a": sequence}, encoded=False).l1_tracks)
    for camera in sources:
        assert l1_tracks.select_events(camera=camera) == [event | {"camera": camera} for event in expected]


def test_workers_with_detect_and_l1_share_decoded_frames_and_survive_a_kill(deploy, sequence):
    deployment = deploy(partitions=4)
    cameras = ("a", "b", "c", "d", "e")
    options = {"program": SLOW_TRACKBUS_COMMAND, "SLOW_SECONDS": "0.01"}
    workers = [deployment.start("worker", "detect", "l1", **options) for _ in range(2)]
    for role in ("detect", "l1"):
        wait_until(lambda role=role: all(f"{role}: working on 2 of 4" in worker.log for worker in workers), 120)
    l1_tracks = deployment.start_reader("tracks.l1")
    producer = deployment.start("produce", *(f"{camera}={sequence}" for camera in cameras))
    l1_tracks.wait_for_events(FRAME_COUNT, "tracks")
    for worker in workers:
        frame_count = wait_until(lambda worker=worker: worker.get_metric("frames_received_total", stage="l1"))
        assert worker.get_metric("images_reused_total") >= frame_count
    workers[0].kill()
    assert len(l1_tracks.select_events()) < len(cameras) * FRAME_COUNT
    producer.wait_for_success()
    workers[1].stop()

    l1_tracks.wait_for_events(len(cameras))
    expected = to_wire_maps(run_locally({"a": sequence}, encoded=False).l1_tracks)
    for camera in cameras:
        assert l1_tracks.select_events(camera=camera) == [event | {"camera": camera} for event in expected]


@pytest.mark.parametrize("role", ["detect", "l1"])
def test_file_producer_resends_an_expired_keyframe(deploy, sequence, role):
    """The records that the stage has read are deleted first, as retention would, and for l1 the unread ones too."""
    deployment = deploy(partitions=1, pixel_retention=40)
    workers = {"detect": deployment.start_slow_worker("detect", 0.03).wait_until_ready()}
    (workers["l1"],) = deployment.start_workers("l1")
    values = read_values(deployment, "detections")
    l1_tracks = deployment.start_reader("tracks.l1")
    producer = deployment.start("produce", f"a={sequence}")
    l1_tracks.wait_for_events(30, "tracks")
    workers[role].kill()
    producer.wait_for_log(f"waiting for `trackbus worker {role}`")
    producer.wait_for_log(f"{STAGES[role].input_topic}, partition 0: keeping copies")
    partitions = deployment.topics.get_partitions(STAGES[role].input_topic)
    offsets = (
        deployment.topics.fetch_committed_offsets(role)
        if role == "detect"
        else deployment.topics.fetch_offsets(partitions)
    )
    deployment.admin.delete_records(offsets)
    deployment.start_workers(role)
    producer.wait_for_success()

    assert f"{STAGES[role].input_topic}, partition 0: sent" in producer.log
    assert "reading again" not in producer.log
    l1_tracks.wait_for_events(1)
    assert get_frame_numbers(l1_tracks.select_events()) == list(range(1, FRAME_COUNT + 1))
    expected_frames = select_frames(read_frames({"a": sequence}))
    assert_same_frames(list({frame.frame_number: frame for frame in decode_records(values)}.values()), expected_frames)
    assert (
        max(crop["number"] for event in l1_tracks.select_events() for crop in event["evidence"]["crops"])
        > FRAME_COUNT / 2
    )
    assert deployment.sum_offsets("dead-letters") == 0


def test_live_video_with_slow_detector_forwards_the_packets_of_dropped_frames(deploy, sequence):
    deployment = deploy(partitions=1)
    frames = select_frames(read_packet_frames({"a": sequence}, recorded=True))
    for frame in frames:
        frame.live = True
    records = [(b"a", value) for value in encode_records(frames[:50])[45:] + encode_records(frames[50:])]
    deployment.send_events("frames", records[:5])  # their keyframe is not on the topic
    worker = deployment.start_slow_worker("detect", 0.05).wait_until_ready()
    deployment.wait_until_drained("detect")
    assert worker.get_metric("frames_skipped_total") == 5
    assert worker.get_metric("frames_skipped_total", reason="no_keyframe") > 0

    deployment.send_events("frames", records[5:])
    deployment.start_reader("detections").wait_for_events(1, "detections", number=FRAME_COUNT)
    values = read_values(deployment, "detections")
    wait_until(lambda: values and decode_records(values)[-1].frame_number == FRAME_COUNT)
    received = decode_records(values)
    assert (
        worker.get_metric(
            "frames_skipped_total",
        )
        == FRAME_COUNT - 45 - len(received)
        > 5
    )
    expected_frames = select_frames(read_frames({"a": sequence}))
    assert_same_frames(received, [expected_frames[frame.frame_number - 1] for frame in received])
