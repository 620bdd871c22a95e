"""Threads and batches change no output of detect, l1 or the local runner."""

import itertools
import random
import threading
import time

import cv2
import numpy as np
import pytest

from consumers.config import DetectConfig
from consumers.detect import DetectModels, DetectProcessor
from consumers.parallel_stage import ParallelCameraStage
from consumers.stage import CameraStage
from producers.config import CameraConfig
from producers.multiplexer import SourceConfig, SourceMultiplexer
from schemas.codec import encode
from schemas.events import DeadLetter, Detections, Frame, Tracks
from schemas.image import FrameImage
from tests.support.scenes import create_stages, read_frames, run_stages, write_video
from trackbus.runners.local import Pipeline
from trackcore.errors import ModelError
from trackcore.models.detector import Detector
from trackcore.vision.colour_histogram import ColourHistogramExtractor


class BlobDetector(Detector):
    """Finds white rectangles. It takes a random time, so that concurrent calls return out of order."""

    max_concurrency = 3

    def __init__(self, max_batch_size):
        super().__init__({0: "person"}, 0.7, max_batch_size)
        self.batch_sizes = []

    def predict_candidates(self, images, input_size):
        self.batch_sizes.append(len(images))
        time.sleep(random.uniform(0, 0.003))
        candidates = []
        for image in images:
            stats = cv2.connectedComponentsWithStats(cv2.inRange(image, (230,) * 3, (255,) * 3))[2][1:, :4]
            boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]]).astype(float)
            candidates.append((boxes, np.full((len(boxes), 1), 0.9)))
        return candidates


class FailingExtractor(ColourHistogramExtractor):
    def __init__(self, failing_image, error):
        self._failing_image = failing_image
        self._error = error

    def extract_embeddings(self, image, detections, instance_map):
        if image is self._failing_image:
            raise self._error
        return super().extract_embeddings(image, detections, instance_map)


class ListSink(list):
    write_event = list.append


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Three cameras see a moving rectangle. Camera "0" is static, and the others pan."""
    blocks = np.random.default_rng(0).integers(0, 180, (20, 45, 3), np.uint8)
    background = cv2.GaussianBlur(blocks.repeat(8, 0).repeat(8, 1), (5, 5), 0)
    paths = {}
    for camera in range(3):
        images = [background[:, camera * index : camera * index + 240].copy() for index in range(24)]
        for index, image in enumerate(images):
            image[40:120, 20 + index : 50 + index] = 255
        paths[str(camera)] = write_video(tmp_path_factory.mktemp("videos") / "video.mp4", images)
    return paths


def create_detect_stage(detector, interval_frames=1, thread_count=4, extractor=None):
    config = DetectConfig(interval_frames=interval_frames, estimates_camera_motion=True, forwards_images=False)
    models = DetectModels(detector, extractor or ColourHistogramExtractor())
    return CameraStage(DetectProcessor(config, models, thread_count))


def process_in_batches(stage, events, batch_size):
    batches = itertools.batched(events, batch_size, strict=False)
    return [output for batch in batches for output in stage.process(batch)]


@pytest.mark.parametrize("interval_frames", [0, 1, 3])
def test_detect_with_any_thread_count_and_batch_size_gives_the_same_events(videos, interval_frames):
    serial_stage = create_detect_stage(BlobDetector(1), interval_frames, thread_count=1)
    expected = process_in_batches(serial_stage, read_frames(videos, recorded=False), batch_size=1)
    detections = [event for event in expected if isinstance(event, Detections)]
    assert len(detections) == 72 and any(event.embeddings for event in detections)
    assert {event.camera for event in detections if event.motion} == {"1", "2"}
    for thread_count, batch_size in [(2, 7), (8, 100)]:
        stage = create_detect_stage(BlobDetector(4), interval_frames, thread_count)
        outputs = process_in_batches(stage, read_frames(videos, recorded=False), batch_size)
        assert list(map(encode, outputs)) == list(map(encode, expected))


@pytest.mark.parametrize("interval_frames", [0, 1])
def test_detect_with_overlapping_batches_gives_the_same_events_one_call_later(videos, interval_frames):
    frames = read_frames(videos, recorded=False)[:60]
    expected = create_detect_stage(BlobDetector(1), interval_frames, thread_count=1).process(frames)
    stage = create_detect_stage(BlobDetector(4), interval_frames)
    outputs = [stage.process(batch, may_defer_output=True) for batch in itertools.batched(frames, 10, strict=True)]
    outputs.append(stage.process([]))
    assert list(map(len, outputs)) == [0, 10, 10, 10, 10, 10, 10]
    assert list(map(encode, itertools.chain(*outputs))) == list(map(encode, expected))


def test_detect_with_a_fixed_interval_fills_batches_from_one_camera(videos):
    detector = BlobDetector(4)
    create_detect_stage(detector, interval_frames=2).process(read_frames({"0": videos["0"]}, recorded=False))
    assert detector.batch_sizes == [4, 4, 4]


def test_detect_with_an_adaptive_interval_batches_across_cameras(videos):
    detector = BlobDetector(4)
    events = read_frames(dict.fromkeys("abc", videos["0"]), recorded=False)
    create_detect_stage(detector, interval_frames=0).process(
        sorted(events, key=lambda event: not isinstance(event, Frame))
    )
    assert len(detector.batch_sizes) > 1 and set(detector.batch_sizes) == {3}


def test_detect_with_a_corrupt_image_and_a_failed_embedding_rejects_only_those_frames(videos):
    frames = read_frames(videos, recorded=False)[:30]
    frames[10].image = FrameImage(jpeg=b"corrupt")
    extractor = FailingExtractor(np.asarray(frames[20].image), RuntimeError("bad crop"))
    outputs = create_detect_stage(BlobDetector(4), extractor=extractor).process(frames)
    first, second = (event.reason for event in outputs if isinstance(event, DeadLetter))
    assert "JPEG" in first and "bad crop" in second
    expected = [(frame.camera, frame.frame_number) for index, frame in enumerate(frames) if index not in (10, 20)]
    assert [(event.camera, event.frame_number) for event in outputs if isinstance(event, Detections)] == expected


def test_detect_with_a_model_error_on_another_thread_stops(videos):
    frames = read_frames(videos, recorded=False)[:9]
    extractor = FailingExtractor(np.asarray(frames[4].image), ModelError("device lost"))
    with pytest.raises(ModelError, match="device lost"):
        create_detect_stage(BlobDetector(4), extractor=extractor).process(frames)


SIMULATED_CAMERAS = {str(view): f"sim://1/{view}?people=8&seconds=3&fps=10&width=320" for view in range(3)}


def test_parallel_camera_stage_gives_the_events_of_the_serial_stage():
    detections = run_stages(read_frames(SIMULATED_CAMERAS), *create_stages("detect"))
    parallel_l1, other_l1 = create_stages("l1", "l1")
    expected = CameraStage(other_l1.processor).process(detections)
    outputs = ParallelCameraStage(parallel_l1.processor, thread_count=3).process(detections)
    assert any(event.masks for event in expected if isinstance(event, Tracks))
    assert list(map(encode, outputs)) == list(map(encode, expected))


def test_pipeline_run_on_threads_gives_the_tracks_of_one_serial_batch():
    roles = ("detect", "l1", "l2")
    expected = run_stages(read_frames(SIMULATED_CAMERAS), *create_stages(*roles))
    cameras = {name: CameraConfig(source=url) for name, url in SIMULATED_CAMERAS.items()}
    sink = ListSink()
    Pipeline(create_stages(*roles), [sink]).run(
        SourceMultiplexer(cameras, SourceConfig(recorded=True)), threading.Event()
    )
    tracks = [encode(event) for event in sink if isinstance(event, Tracks) and event.level == 2]
    assert len(tracks) == 90 and tracks == [encode(event) for event in expected if isinstance(event, Tracks)]


def test_pipeline_run_that_is_stopped_tracks_every_frame_that_it_has_read():
    cameras = {name: CameraConfig(source=url) for name, url in SIMULATED_CAMERAS.items()}
    sink = ListSink()
    stop = threading.Event()
    multiplexer = SourceMultiplexer(cameras, SourceConfig(recorded=True))
    Pipeline(create_stages("detect", "l1"), [sink]).run(multiplexer, stop, on_iteration=stop.set)
    frame_keys = [(event.camera, event.frame_number) for event in sink if isinstance(event, Frame)]
    assert 0 < len(frame_keys) < 90
    assert [(event.camera, event.frame_number) for event in sink if isinstance(event, Tracks)] == frame_keys
