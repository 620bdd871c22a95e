"""A hard cut ends every track. A flash, a change of lighting and a fast pan do not."""

import cv2
import numpy as np
import pytest

from trackcore import create_refiner, create_tracker
from trackcore.kernels.geometry import is_cut_affine
from trackcore.vision.camera_motion import SPARSE_FEATURES, estimate_camera_motion

WIDTH = 320
HEIGHT = 180
BOX = [115, 60, 139, 124, 0.9]


def make_view(seed, width=WIDTH, contrast=30):
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(HEIGHT, width)), (0, 0), 2)
    return to_image(120 + contrast * texture / texture.std())


def to_image(grey):
    return cv2.cvtColor(np.clip(grey, 0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGB)


def add_black_bars(image):
    return np.pad(image[25:-25], ((25, 25), (0, 0), (0, 0)))


def detect_cut(previous_image, image):
    affine = estimate_camera_motion(previous_image, image, np.array([BOX]), WIDTH, SPARSE_FEATURES)
    return affine is not None and is_cut_affine(affine)


def track_images(name, images, skipped_indices=()):
    """Return the IDs of L1 and of L2 in each frame, for one box that never moves."""
    tracker = create_tracker(name, fps=10, rescue="off")
    refiner = create_refiner()
    l1_frames = [
        tracker.skip(image) if index in skipped_indices else tracker.update([BOX], image)
        for index, image in enumerate(images)
    ]
    l2_frames = [refined for tracks in l1_frames for refined in refiner.update(tracks)] + refiner.flush()
    for tracks in l2_frames:
        np.testing.assert_allclose(tracks.boxes, [BOX[:4]] * len(tracks) or np.zeros((0, 4)), atol=0.5)
    return [tracks.ids.tolist() for tracks in l1_frames], [tracks.ids.tolist() for tracks in l2_frames]


VIEW = make_view(0)
PANORAMA = make_view(0, width=2 * WIDTH)
NOISE = np.random.default_rng(0).normal(size=(2, HEIGHT, WIDTH))
CUTS = {
    "another view": (VIEW, make_view(1)),
    "low contrast": (make_view(0, contrast=4), make_view(1, contrast=4)),
    "black bars": (add_black_bars(VIEW), add_black_bars(make_view(1))),
}
CONTINUATIONS = {
    "flash": (VIEW, cv2.add(VIEW, (130, 130, 130, 0))),
    "white frame": (VIEW, np.full_like(VIEW, 255)),
    "black frame": (np.zeros_like(VIEW), VIEW),
    "light switch": (VIEW, VIEW // 5),
    "fast pan": (PANORAMA[:, :WIDTH], PANORAMA[:, WIDTH // 2 : WIDTH // 2 + WIDTH]),
    "blurred pan": (PANORAMA[:, :WIDTH], cv2.blur(PANORAMA, (9, 1))[:, 80 : 80 + WIDTH]),
    "zoom": (VIEW, cv2.resize(VIEW[12:-12, 21:-21], (WIDTH, HEIGHT))),
    "half occluded": (VIEW, np.hstack([VIEW[:, :160], make_view(1)[:, 160:]])),
    "sensor noise": (to_image(60 + 15 * NOISE[0]), to_image(60 + 15 * NOISE[1])),
}


@pytest.mark.parametrize("name", CUTS)
def test_estimate_camera_motion_with_unrelated_views_reports_a_cut(name):
    assert detect_cut(*CUTS[name])


@pytest.mark.parametrize("name", CONTINUATIONS)
def test_estimate_camera_motion_with_same_view_reports_no_cut(name):
    assert not detect_cut(*CONTINUATIONS[name])


@pytest.mark.parametrize("name", ["bytetrackmask", "botsort"])
def test_tracker_and_refiner_after_each_cut_give_a_new_id(name):
    l1_ids, l2_ids = track_images(name, [VIEW] * 8 + [make_view(1)] * 8 + [VIEW] * 8)
    assert l1_ids == l2_ids == [[1]] * 8 + [[2]] * 8 + [[3]] * 8


def test_tracker_with_cut_on_a_skipped_frame_propagates_no_track():
    l1_ids, l2_ids = track_images("bytetrackmask", [VIEW] * 8 + [make_view(1)] * 8, skipped_indices=[8])
    assert l1_ids[7:] == [[1], [], []] + [[2]] * 6
    assert l2_ids == [[1]] * 8 + [[]] + [[2]] * 7


def test_tracker_and_refiner_after_a_flash_keep_the_id():
    l1_ids, l2_ids = track_images("bytetrackmask", [VIEW] * 8 + [np.full_like(VIEW, 255)] + [VIEW] * 8)
    assert l1_ids[-1] == l2_ids[-1] == [1]
