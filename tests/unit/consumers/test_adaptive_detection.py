"""Adaptive detection through the detect and l1 stages, on drawn scenes whose true boxes are known."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from consumers.config import DetectConfig
from consumers.detect import DetectModels, DetectProcessor
from consumers.stage import CameraStage
from schemas.events import Frame
from schemas.image import FrameImage
from tests.support.scenes import create_stages, run_stages, select_tracks
from trackcore.models.detector import Detector
from trackcore.vision.detection_passes import SHORT_SIDES
from trackcore.vision.detection_planner import SCAN_INTERVAL_SECONDS

FPS = 20
CONFIG = DetectConfig(interval_frames=0, adapts_input_size=True, estimates_camera_motion=False)
MIN_INPUT_HEIGHT = 26


class RedBoxDetector(Detector):
    """Finds the red rectangles that are at least MIN_INPUT_HEIGHT tall in the network's input."""

    has_variable_input_size = True

    def __init__(self):
        super().__init__({0: "person", 1: "dog"}, 0.7, max_batch_size=4)
        self.input_sizes = []

    def get_input_size(self, width, height, short_side=None):
        scale = (short_side or 544) / min(width, height)
        return round(width * scale / 32) * 32, round(height * scale / 32) * 32

    def predict_candidates(self, images, input_size):
        results = []
        for image in images:
            self.input_sizes.append(input_size)
            is_red = cv2.resize(image, input_size, interpolation=cv2.INTER_NEAREST)[:, :, 0] > 200
            contours, _ = cv2.findContours(is_red.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            rectangles = [cv2.boundingRect(contour) for contour in contours]
            boxes = [(x, y, x + width, y + height) for x, y, width, height in rectangles if height >= MIN_INPUT_HEIGHT]
            scales = np.tile(np.divide(image.shape[1::-1], input_size), 2)
            results.append((np.reshape(boxes, (-1, 4)) * scales, np.tile([0.95, 0], (len(boxes), 1))))
        return results


def make_person(left, top, height):
    return [round(left), top, round(left + 0.4 * height), top + height]


def render_frames(get_boxes, seconds, size=(1280, 720), noise_std=0):
    """`get_boxes` gives the people at a time in seconds."""
    rng = np.random.default_rng(0)
    for index in range(round(seconds * FPS)):
        image = np.full((size[1], size[0], 3), 60, np.uint8)
        for left, top, right, bottom in get_boxes(index / FPS):
            cv2.rectangle(image, (left, top), (right - 1, bottom - 1), (255, 90, 90), cv2.FILLED)
        if noise_std:
            image = (image + rng.normal(0, noise_std, (*image.shape[:2], 1))).clip(0, 255).astype(np.uint8)
        header = {"camera": "a", "stream": 1, "fps": FPS, "width": size[0], "height": size[1]}
        yield Frame(**header, frame_number=index + 1, time=index / FPS, image=FrameImage(image))


def create_detect_stage(config=CONFIG):
    detector = RedBoxDetector()
    return CameraStage(DetectProcessor(config, DetectModels(detector))), detector


def track_frames(frames, config=CONFIG):
    """Return each frame's tracks, and the detector's input sizes."""
    detect, detector = create_detect_stage(config)
    (l1,) = create_stages("l1", rescue="off")
    tracks = [event for frame in frames for event in select_tracks(run_stages([frame], detect, l1))]
    return tracks, detector.input_sizes


def get_busy_scene(time):
    """A large person who walks, a small one who stands, and a small one who appears after 1.3 s and walks."""
    boxes = [make_person(100 + 60 * time, 200, 450), make_person(1200, 40, 64)]
    return boxes + [make_person(900 - 30 * time, 60, 64)] * (time >= 1.3)


@pytest.mark.parametrize("noise_std", [0, 8])
def test_unchanged_scene_is_detected_once_and_keeps_its_track(noise_std):
    person = make_person(100, 50, 120)
    tracks, input_sizes = track_frames(render_frames(lambda _: [person], 6, (320, 240), noise_std))
    assert len(input_sizes) == 1
    assert all(event.ids == [1] for event in tracks)
    assert tracks[-1].boxes[0] == pytest.approx(person, abs=2)


@pytest.mark.parametrize("size", [(1280, 720), (402, 300)])
def test_large_person_gets_the_smallest_input_after_the_first_scan(size):
    frames = render_frames(lambda time: [make_person(20 + 60 * time, 5, size[1] - 10)], 1.5, size)
    tracks, input_sizes = track_frames(frames)
    assert input_sizes[0][1] <= 384
    assert {height for _, height in input_sizes[1:]} == {SHORT_SIDES[0]}
    assert all(event.ids == [1] for event in tracks)


def test_small_change_is_detected_in_a_window_at_full_resolution():
    tracks, input_sizes = track_frames(render_frames(lambda time: [make_person(900 + 30 * time, 500, 64)], 1.5))
    assert set(input_sizes[1:]) == {(448, 320)}
    assert tracks[-1].ids == [1]
    assert tracks[-1].boxes[0] == pytest.approx(make_person(900 + 30 * tracks[-1].time, 500, 64), abs=3)


def test_busy_scene_keeps_a_small_standing_person_and_finds_a_small_new_one():
    tracks, _ = track_frames(render_frames(get_busy_scene, 5))
    assert all({1, 2} <= set(event.ids) for event in tracks)
    first_index = next(index for index, event in enumerate(tracks) if len(event.ids) == 3)
    assert tracks[first_index].time - 1.3 <= SCAN_INTERVAL_SECONDS + 0.4
    assert all(sorted(event.ids) == [1, 2, 3] for event in tracks[first_index:])


@pytest.mark.parametrize("arrival_time", [1.0, 1.05, 1.1, 1.15, 1.2, 1.25])
def test_new_person_has_a_track_within_the_documented_time(arrival_time):
    def get_boxes(time):
        return [make_person(20 + 30 * time, 50, 150)] + [make_person(300, 50, 150)] * (time >= arrival_time)

    tracks, _ = track_frames(render_frames(get_boxes, 2, (400, 240)))
    assert next(event.time for event in tracks if 2 in event.ids) - arrival_time <= 0.4


def test_person_who_leaves_an_otherwise_unchanged_scene_loses_the_track():
    frames = render_frames(lambda time: [make_person(100, 50, 120)] * (time < 1.5), 3, (320, 240))
    tracks, _ = track_frames(frames)
    assert all(event.ids == [1] for event in tracks if event.time < 1.5)
    assert not any(event.ids for event in tracks if event.time > 1.75)


def test_person_whom_one_run_misses_keeps_a_box_on_every_frame():
    frames = render_frames(lambda time: [make_person(50 + 20 * time, 50, 120)], 2, (320, 240))
    detect, detector = create_detect_stage()
    (l1,) = create_stages("l1", rescue="off")
    predict_candidates = detector.predict_candidates

    def miss_fourth_run(images, input_size):
        results = predict_candidates(images, input_size)
        return [(np.zeros((0, 4)), np.zeros((0, 2)))] if len(detector.input_sizes) == 4 else results

    detector.predict_candidates = miss_fourth_run
    tracks = [event for frame in frames for event in select_tracks(run_stages([frame], detect, l1))]
    assert all(event.ids == [1] for event in tracks)
    assert [height for _, height in detector.input_sizes[3:5]] == [SHORT_SIDES[0], SHORT_SIDES[-1]]


def test_tiles_find_each_small_person_in_a_4k_frame_once():
    people = [make_person(left, top, 64) for left in (0, 1790, 1905, 2020, 3800) for top in (10, 1000, 1110, 2096)]
    people.append(make_person(2400, 600, 1000))  # across a tile's edge
    (event,), _ = track_frames(render_frames(lambda _: people, 1 / FPS, (3840, 2160)))
    assert len(event.boxes) == len(people)
    assert np.abs(np.array(event.boxes)[:, None] - people).max(axis=2).min(axis=0).max() <= 10


@pytest.mark.parametrize("config", [replace(CONFIG, adapts_input_size=False), replace(CONFIG, interval_frames=5)])
def test_fixed_size_or_interval_detects_whole_images_at_the_detectors_size(config):
    _, input_sizes = track_frames(render_frames(get_busy_scene, 1), config)
    assert set(input_sizes) == {(960, 544)}


def test_changed_classes_are_detected_in_an_unchanged_scene():
    frames = list(render_frames(lambda _: [make_person(100, 50, 120)], 1, (320, 240)))
    for frame in frames[10:]:
        frame.classes = ["dog"]
    tracks, _ = track_frames(frames)
    assert (tracks[9].ids, tracks[-1].ids) == ([1], [])


def test_restore_before_every_frame_changes_no_detection():
    expected_stage, _ = create_detect_stage()
    stage, _ = create_detect_stage()
    for frame in render_frames(get_busy_scene, 3):
        (expected,) = expected_stage.process([frame])
        (event,) = stage.process([frame])
        assert event.boxes == expected.boxes
        snapshot = stage.store.snapshot("a")
        stage, _ = create_detect_stage()
        stage.store.restore("a", snapshot)
        stage.restore_previous_frame(frame)


def test_vertical_motion_shortens_the_interval_as_horizontal_motion_does():
    def count_runs(speed):
        frames = render_frames(lambda time: [make_person(100, round(10 + speed * time), 100)], 1.5, (320, 400))
        return len(track_frames(frames)[1])

    assert count_runs(180) >= 2 * count_runs(20)


def test_flickering_lines_are_detected_only_by_scans():
    frames = list(render_frames(lambda _: [], 2 * SCAN_INTERVAL_SECONDS, (1280, 720)))
    for frame in frames[1::2]:
        np.asarray(frame.image)[np.arange(720) % 80 < 3] += 100
    _, input_sizes = track_frames(frames)
    assert len(input_sizes) == 2


def test_large_moving_object_that_small_inputs_miss_is_found_in_the_largest(monkeypatch):
    monkeypatch.setitem(globals(), "MIN_INPUT_HEIGHT", 220)
    frames = render_frames(lambda time: [make_person(200 * time - 100, 50, 130)] * (time >= 0.5), 1.9, (400, 300))
    tracks, input_sizes = track_frames(frames)
    assert input_sizes[0][1] < SHORT_SIDES[-1]
    assert next(event.time for event in tracks if event.ids) < 1.4
