import cv2
import numpy as np
import pytest

from trackcore.kernels.geometry import is_cut_affine
from trackcore.vision.camera_motion import DENSE_FEATURES, SPARSE_FEATURES, estimate_camera_motion

WIDTH = 960
HEIGHT = 540
NO_BOXES = np.zeros((0, 4))
CORNERS = np.array([[0, 0, 1], [WIDTH, 0, 1], [0, HEIGHT, 1], [WIDTH, HEIGHT, 1]]).T

pytestmark = pytest.mark.parametrize("features", [SPARSE_FEATURES, DENSE_FEATURES])


def make_view(seed):
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(HEIGHT, WIDTH)), (0, 0), 6)
    return cv2.cvtColor(np.clip(120 + 40 * texture / texture.std(), 0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)


@pytest.mark.parametrize(("degrees", "zoom", "shift"), [(0, 1, (7, -3)), (1, 1, (0, 0)), (-0.5, 1.02, (-4, 5))])
def test_estimate_camera_motion_recovers_a_similarity_despite_an_unmarked_object(features, degrees, zoom, shift):
    expected = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, zoom)
    expected[:, 2] += shift
    view = make_view(0)
    moved_view = cv2.warpAffine(view, expected, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
    moved_view[100:400, 100:300] = view[100:400, 120:320]
    affine = estimate_camera_motion(view, moved_view, NO_BOXES, WIDTH, features)
    np.testing.assert_allclose(affine @ CORNERS, expected @ CORNERS, atol=1)


def test_estimate_camera_motion_with_an_unchanged_view_returns_none(features):
    assert estimate_camera_motion(make_view(0), make_view(0), NO_BOXES, WIDTH, features) is None


@pytest.mark.parametrize("seed", range(1, 6))
def test_estimate_camera_motion_with_a_caption_over_unrelated_views_reports_a_cut(features, seed):
    views = [make_view(0), make_view(seed)]
    for view in views:
        cv2.putText(view, "GATE 4  12:00", (20, 60), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 255), 2)
    assert is_cut_affine(estimate_camera_motion(*views, NO_BOXES, WIDTH, features))
