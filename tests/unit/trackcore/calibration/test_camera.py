"""The camera model against OpenCV's projection."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.walkers import HEIGHT, WIDTH, Camera
from trackcore.calibration import camera as model


@st.composite
def draw_cameras(draw):
    """A test camera that looks at the origin, and the same as a parameter vector."""
    bearing = draw(st.floats(0, 2 * np.pi))
    distance = draw(st.floats(5, 30))
    elevation = draw(st.floats(2.2, 12))
    focal_length = draw(st.floats(500, 3000))
    position = distance * np.array([np.sin(bearing), -np.cos(bearing)])
    parameters = np.zeros(model.PARAMETER_COUNT)
    parameters[model.LOG_FOCAL] = np.log(focal_length / WIDTH)
    parameters[model.TILT] = np.arctan2(elevation, distance)
    parameters[model.LOG_ELEVATION] = np.log(elevation)
    parameters[model.YAW] = bearing
    parameters[[model.POSITION_X, model.POSITION_Y]] = position
    return Camera((*position, elevation), focal_length=focal_length), parameters


def project_point(camera, x, y, z):
    return (camera.project_points(np.array([[x, y, z]], float))[0] - (WIDTH / 2, HEIGHT / 2)) / WIDTH


@given(draw_cameras(), st.floats(-2, 2), st.floats(-2, 2))
def test_compute_homography_any_camera_inverts_its_projection(cameras, x, y):
    camera, parameters = cameras
    image_point = project_point(camera, x, y, 0)
    ground_point = cv2.perspectiveTransform(image_point[None, None], model.compute_homography(parameters))
    assert ground_point.ravel() == pytest.approx([x, y], abs=1e-6)


@given(draw_cameras(), st.floats(-2, 2), st.floats(-2, 2), st.floats(-3, 3))
def test_project_anchors_head_seen_by_a_moved_camera_moves_with_the_ground(cameras, x, y, rotation):
    camera, parameters = cameras
    anchors = np.array([(*project_point(camera, x, y, model.PERSON_HEIGHT), 0.01, 0.01, True)], model.ANCHOR_DTYPE)
    (position,) = model.project_anchors(model.move_camera(parameters, rotation, 3 - 4j, 0), anchors)
    expected = complex(x, y) * np.exp(1j * rotation) + 3 - 4j
    assert complex(position["x"], position["y"]) == pytest.approx(expected, abs=1e-6)
