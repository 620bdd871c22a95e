import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from producers.config import CameraConfig
from producers.simulation.world import View, World
from tests.support.scenes import create_stages, read_frames, run_stages

SQUARE_POINTS = [(0, 0, 5, 5), (100, 0, 7, 5), (100, 100, 7, 7), (0, 100, 5, 7)]


def test_camera_applies_its_rate_cap_size_and_ignored_region():
    camera = CameraConfig(source="sim://1/0?seconds=4&people=20", max_fps=10, max_size=320, ignore=[[0, 0, 0.5, 1]])
    events = run_stages(read_frames({"a": camera}), *create_stages("detect"))[:-1]
    boxes = np.concatenate([np.frombuffer(event.boxes, "<f4").reshape(-1, 6) for event in events])
    assert len(events) in (40, 41) and np.asarray(events[0].image).shape == (180, 320, 3)
    assert (boxes[:, 0] + boxes[:, 2]).min() / 2 >= 480 and boxes[:, 2].max() > 800


def test_ca_file_does_not_change_the_stream_id():
    cameras = {
        "a": "sim://1/0?seconds=1&pixels=0",
        "b": CameraConfig(source="sim://1/0?seconds=1&pixels=0", ca_file="x"),
    }
    assert len({event.stream for event in read_frames(cameras)}) == 1


def test_points_give_the_homography():
    frame = read_frames({"a": CameraConfig(source="sim://1/0?seconds=1&pixels=0", points=SQUARE_POINTS)})[0]
    x, y, w = np.reshape(frame.calibration.homography, (3, 3)) @ (50, 25, 1)
    assert (x / w, y / w) == pytest.approx((6, 5.5))


@given(st.integers(0, 10**6), st.integers(0, 60))
def test_points_of_a_real_view_are_accepted_despite_noise(seed, extra_count):
    rng = np.random.default_rng(seed)
    ground_points = np.vstack([[(-4, -4), (4, -4), (4, 4), (-4, 4)], rng.uniform(-4, 4, (extra_count, 2))])
    foot_points = View(World(0, 8), seed, 1920, 1080).project_boxes(ground_points, 0, 1)[:, 2:]
    noisy_foot_points = foot_points + rng.normal(0, 3, foot_points.shape)
    camera = CameraConfig(source="a", points=np.hstack([noisy_foot_points, ground_points + 4e6]).tolist())
    projected = cv2.perspectiveTransform(foot_points[None], camera.compute_homography())[0]
    assert projected == pytest.approx(ground_points + 4e6, abs=0.6)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        ([(index, index, index, 2 * index) for index in range(5)], "image points are collinear"),
        ([(0, 0, 0, 0), (333, 100, 1, 0), (1000, 301, 3, 0), (0, 900, 0, 5)], "image points are collinear"),
        ([*SQUARE_POINTS[:3], (0, 100, 6, 5)], "ground points are collinear"),
        ([*SQUARE_POINTS[:3], SQUARE_POINTS[0]], "collinear"),
        ([*SQUARE_POINTS[:2], (100, 100, 5, 7), (0, 100, 7, 7)], "fold the ground"),
        ([(100 * x, 100 * y, abs(x - 1), y) for x in range(6) for y in range(3)], "fold the ground"),
    ],
)
def test_degenerate_points_are_refused(points, cause):
    with pytest.raises(ValidationError, match=cause):
        CameraConfig(source="a", points=points)


def test_singular_homography_is_refused():
    with pytest.raises(ValidationError, match="singular"):
        CameraConfig(source="a", homography=[[1, 2, 3], [2, 4, 6], [0, 0, 1]])


@pytest.mark.parametrize("key", ["privacy", "ignore"])
@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ([0.3, 0, 0.3, 1], "no area"),
        ([0.3, 0.3, 0.3, 0.3], "no area"),
        ([[0, 0], [0.1, 0.1], [0.7, 0.7]], "no area"),
        ([[0, 0], [1, 0], [0, 1], [1, 1]], "crosses itself"),
        ([[0, 0], [0.5, 0.5], [1, 1], [1, 0], [0.5, 0.5], [0, 0.8]], "crosses itself"),
        ([[0, 0], [1, 0], [1, 1]] * 2, "crosses itself"),
    ],
)
def test_degenerate_region_is_refused(key, region, cause):
    with pytest.raises(ValidationError, match=cause):
        CameraConfig(source="a", **{key: [region]})


@given(st.lists(st.floats(0.05, 0.5), min_size=3, max_size=40), st.booleans())
def test_star_shaped_region_is_accepted_open_or_closed(radii, is_closed):
    vertices = 0.5 + 0.5j + np.array(radii) * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))
    region = [(vertex.real, vertex.imag) for vertex in vertices]
    if is_closed:
        region.append(region[0])
    assert CameraConfig(source="a", privacy=[region]).privacy == [region]
