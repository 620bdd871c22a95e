"""Live cameras, against mediamtx and ffmpeg on loopback."""

import itertools
import json
import signal
import time

import av
import cv2
import msgpack
import numpy as np
import pytest

from producers.sources.network_camera import CaptureClock, NetworkCamera
from tests.conftest import find_program
from tests.support.camera_server import PASSWORD, STREAM_KEY, CameraServer
from tests.support.onnx_models import write_yolo_model
from tests.support.processes import SLOW_TRACKBUS_COMMAND, Process, fetch_url, find_free_port, run_trackbus, wait_until
from tests.support.video_packets import decode_records, encode_records


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_failing_camera_reconnects_and_disturbs_no_other(tmp_path):
    out = tmp_path / "out"
    flags = ["--detector", write_yolo_model(tmp_path / "d.onnx", "yolov8"), "--rescue", "off", "--out", out]
    with (
        CameraServer(tmp_path) as healthy,
        CameraServer(tmp_path) as failing,
        Process.start_trackbus(tmp_path, "run", f"healthy={healthy.url}", failing.url, *flags) as process,
    ):

        def count_frames(camera=failing.default_name):
            return process.get_metric("frames_published_total", stage="l1", camera=camera)

        def restart_server(**options):
            failing.kill()
            failing.start(**options)

        def assert_recovery(cause, inject_fault, **restart_options):
            log_offset = len(process.log)
            healthy_frame_count = count_frames("healthy")
            reconnect_count = process.get_metric("reconnects_total")
            inject_fault()
            wait_until(lambda: cause in process.log[log_offset:])
            wait_until(lambda: process.get_metric("reconnects_total") > reconnect_count + 1)
            assert count_frames("healthy") > healthy_frame_count
            assert process.log[log_offset:].count(cause) == 1
            restart_server(**restart_options)
            frame_count = count_frames()
            wait_until(lambda: count_frames() > frame_count + 3, 10)
            wait_until(lambda: count_frames() > frame_count + 20)

        wait_until(lambda: count_frames() > 20, 300, lambda: process.log)
        assert_recovery("Connection refused", failing.kill, size="640x360")
        assert_recovery("does not answer", lambda: failing.processes[0].popen.send_signal(signal.SIGSTOP))
        assert_recovery("refuses the user name or password", lambda: restart_server(password="changed"))
        metrics = fetch_url(f"http://127.0.0.1:{process.port}/metrics")
        process.stop()
    events = read_events(out / f"{failing.default_name}.jsonl")
    stream_by_track_id = {}
    for event in events:
        for track_id in event["ids"]:
            assert stream_by_track_id.setdefault(track_id, event["stream"]) == event["stream"]
    assert len(set(stream_by_track_id.values())) == 4
    assert {event["width"] for event in events} == {320, 640}
    assert len({event["stream"] for event in read_events(out / "healthy.jsonl")}) == 1
    files = [f"{path} {path.read_text(errors='replace')}" for path in out.rglob("*.*")]
    assert not any(PASSWORD in text or STREAM_KEY in text for text in (process.log, metrics, *files))


def test_doctor_names_a_refused_password_without_showing_it(tmp_path):
    with CameraServer(tmp_path) as camera:
        url = camera.url.replace(PASSWORD, "wr0ng#/1")
        result = run_trackbus("doctor", url, "--detector", "no.onnx", "--rescue", "off")
    assert "refuses the user name or password" in result.stdout
    assert "wr0ng" not in result.stdout + result.stderr


def test_rtsp_camera_passes_its_packets_through(tmp_path):
    with CameraServer(tmp_path) as camera:
        source = NetworkCamera("a", camera.url)
        source.passes_packets = True
        frames = decode_records(encode_records(itertools.islice(source.read_frames(), 40)))
    assert [frame.frame_number for frame in frames] == list(range(1, 41))
    assert all(frame.video and frame.image.shape == (240, 320, 3) for frame in frames)
    assert len({np.asarray(frame.image).tobytes() for frame in frames}) == 40
    assert len({frame.video.group for frame in frames}) >= 3


def test_http_camera_gives_live_frames_with_utc_times():
    url = f"http://127.0.0.1:{find_free_port()}/video"
    arguments = f"-nostdin -re -f lavfi -i testsrc2=s=160x120:r=20 -f mpjpeg -listen 1 {url}".split()
    with Process([find_program("ffmpeg"), *arguments], "/dev/null"):
        *_, frame = itertools.islice(NetworkCamera("a", url).read_frames(), 20)
    assert frame.width == 160 and frame.live
    assert abs(frame.time - time.time()) < 5


def test_capture_clock_keeps_the_cameras_spacing_when_frames_arrive_in_bursts():
    clock = CaptureClock()
    capture_times = [clock.compute_capture_time(index / 25, 1000 + (index // 5 + 1) * 0.2) for index in range(50)]
    assert np.diff(capture_times[5:]) == pytest.approx(0.04, abs=0.012)


@pytest.fixture
def privacy_site(tmp_path):
    """The paths of a site file and of a detector.

    The privacy region covers 45% of the frame and 30% of the detector's one box. The box's centre is well outside it,
    or the track would be removed whenever it moved by a fraction of a pixel.
    """
    with CameraServer(tmp_path) as camera:
        camera_section = f'[cameras.door]\nsource = "{camera.url}"\nprivacy = [[0, 0, 0.45, 1]]\n'
        (tmp_path / "site.toml").write_text(f"detect_every = 1\n{camera_section}")
        yield tmp_path / "site.toml", write_yolo_model(tmp_path / "d.onnx", "yolov8")


def is_left_part_masked(jpeg, width_ratio):
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    edge = round(image.shape[1] * width_ratio)
    return image[:, : edge - 8].max() < 24 and image[:, edge + 8 :].mean() > 60


def test_privacy_region_is_masked_in_every_output(privacy_site, tmp_path):
    site, detector = privacy_site
    flags = ["--config", site, "--detector", detector, "--rescue=off", "--format=mp4,crops", "--out", tmp_path]
    with Process.start_trackbus(tmp_path, "run", *flags) as process:
        wait_until(lambda: process.get_metric("frames_published_total", stage="l2") > 30, 300, lambda: process.log)
        process.stop()
    with av.open(str(tmp_path / "door.mp4")) as video:
        images = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert all(image[:-32, :100].max() < 24 for image in images)  # The time is drawn in the last rows.
    crops = [path.read_bytes() for path in tmp_path.glob("people/*/*.jpg")]
    assert crops and all(is_left_part_masked(crop, 0.3) for crop in crops)


def decode_crops(values):
    tracklets = [tracklet for value in values for tracklet in msgpack.unpackb(value).get("tracklets", [])]
    return [crop["jpeg"] for tracklet in tracklets for crop in tracklet["crops"]]


@pytest.mark.kafka
def test_topics_hold_no_privacy_region_and_no_password(privacy_site, deploy):
    site, detector = privacy_site
    deployment = deploy(detector=detector, detect_every=1)
    deployment.start_workers("detect", "l1", "l2")
    producer = deployment.start("produce", "--config", site)
    topics = deployment.topics.partitions
    readers = {topic: deployment.start_reader(topic, lambda record: record.value or b"") for topic in topics}
    deployment.start_reader("tracks").wait_for_events(40, "tracks")
    wait_until(lambda: readers["frames"].events and readers["detections"].events)
    wait_until(lambda: decode_crops(readers["tracklets"].events))
    values = {topic: list(reader.events) for topic, reader in readers.items()}
    frames = decode_records(values["frames"]) + decode_records(values["detections"])
    assert all(frame.video for frame in frames)
    images = [frame.image.jpeg() for frame in frames]
    crops = decode_crops(values["tracklets"])
    assert all(is_left_part_masked(image, 0.45) for image in images)
    assert crops and all(is_left_part_masked(crop, 0.3) for crop in crops)
    assert PASSWORD not in producer.log
    assert not any(PASSWORD.encode() in b"".join(records) for records in values.values())


def test_local_runner_with_a_slow_detector_stays_current(tmp_path):
    sources = [f"c{view}=sim://1/{view}?live=1&seconds=8&width=320" for view in range(3)]
    flags = ["--detector", "recorded", "--rescue", "off", "--out", tmp_path]
    with Process.start_trackbus(
        tmp_path, "run", *sources, *flags, program=SLOW_TRACKBUS_COMMAND, SLOW_SECONDS="0.08"
    ) as process:
        wait_until(lambda: process.get_metric("frames_skipped_total", reason="stale") > 300, 300)
        buckets = [sample for sample in process.get_samples() if sample.name == "trackbus_delay_seconds_bucket"]
        process.wait_for_success()
    frame_counts = {bucket.labels["le"]: bucket.value for bucket in buckets if bucket.labels["stage"] == "l1"}
    assert frame_counts["2.5"] == frame_counts["+Inf"] > 30
