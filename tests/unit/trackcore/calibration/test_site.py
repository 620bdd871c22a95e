"""calibrate_site on synthetic scenes whose geometry and clocks are known."""

import numpy as np
import pytest

from tests.support.walkers import Camera, Walker, create_commuters, create_wanderers, measure_ground_errors
from trackcore.calibration.site import GROUP_SPACING, calibrate_site

GROUND_POINTS = np.random.default_rng(0).uniform(-3.5, 3.5, (200, 2))
ROOM = {
    "a": Camera((-7, -5, 3)),
    "b": Camera((8, -3, 4), focal_length=1400),
    "c": Camera((1, 7, 2.6), focal_length=700),
}
CORRIDOR = {"a": Camera((-7, 0.5, 3), max_distance=14), "b": Camera((9, -0.5, 3), (2, 0), max_distance=14)}


def record_scene(cameras, walkers, seconds=40, **options):
    return {name: camera.record_tracks(walkers, seconds, **options) for name, camera in cameras.items()}


def assert_nothing_found(calibration):
    assert (calibration.cameras, calibration.overlaps, calibration.travel_times) == ({}, {}, {})


@pytest.mark.parametrize(
    ("cameras", "walker_count", "options"),
    [
        pytest.param(ROOM, 5, {}, id="room"),
        pytest.param(ROOM, 1, {}, id="one person"),
        pytest.param(ROOM, 25, {"fps": 2, "swap_rate": 0.3}, id="crowd at 2 fps with ID switches"),
        pytest.param(
            {"a": Camera((-4, -4, 2.5), (3, 3), 1300), "b": Camera((4, -4, 2.3), (-3, 3), 1300)},
            5,
            {},
            id="feet cut off",
        ),
        pytest.param(
            {"a": Camera((-5, -5, 1.7), (3, 3)), "b": Camera((6, -3, 1.2), (-5, 2))}, 5, {}, id="at eye level"
        ),
        pytest.param(
            {
                "a": Camera((-30, -5, 10), focal_length=4500, max_distance=50),
                "b": Camera((8, -35, 6), focal_length=6000, max_distance=50),
            },
            5,
            {},
            id="telephoto",
        ),
    ],
)
def test_calibrate_site_overlapping_cameras_gives_a_metric_ground(cameras, walker_count, options):
    calibration = calibrate_site(record_scene(cameras, create_wanderers(1, walker_count, 40), **options), 10)
    errors, scale = measure_ground_errors(calibration, cameras, GROUND_POINTS)
    assert np.quantile(errors, 0.9) < 0.25
    assert scale == pytest.approx(1, abs=0.08)
    assert len(calibration.overlaps) == len(cameras) * (len(cameras) - 1) // 2
    assert [camera.time_offset for camera in calibration.cameras.values()] == [0] * len(cameras)
    assert not calibration.rejections and not calibration.travel_times


@pytest.mark.parametrize("clock_error", [1.0, -3.3, 8.7])
def test_calibrate_site_one_clock_wrong_offsets_that_camera(clock_error):
    walkers = create_wanderers(2, 4, 40)
    tracks = record_scene(ROOM, walkers) | {"a": ROOM["a"].record_tracks(walkers, 40, clock_error=clock_error)}
    time_offsets = [camera.time_offset for camera in calibrate_site(tracks, 10).cameras.values()]
    assert time_offsets == pytest.approx([-clock_error, 0, 0], abs=0.05)


def test_calibrate_site_chain_of_cameras_shares_one_ground():
    cameras = {
        str(index): Camera((6 * index, (-1) ** index * 8, 4), (6 * index, 0), max_distance=13) for index in range(5)
    }
    walkers = create_wanderers(3, 12, 40, low=(-4, -4), high=(28, 4))
    calibration = calibrate_site(record_scene(cameras, walkers), 10)
    errors, _ = measure_ground_errors(
        calibration, cameras, np.random.default_rng(0).uniform((0, -3), (24, 3), (200, 2))
    )
    assert np.quantile(errors, 0.9) < 0.3
    assert ("0", "1") in calibration.overlaps
    assert ("0", "4") not in calibration.overlaps


def test_calibrate_site_two_identical_rooms_get_separate_planes():
    tracks = {
        f"{room}{name}": ROOM[name].record_tracks(create_wanderers(room, 4, 40), 40) for room in (1, 2) for name in "ab"
    }
    calibration = calibrate_site(tracks, 10)
    assert set(calibration.overlaps) == {("1a", "1b"), ("2a", "2b")}
    centres = [np.nanmedian(camera.ground_points[:, 0]) for camera in calibration.cameras.values()]
    assert centres == pytest.approx([0, 0, GROUP_SPACING, GROUP_SPACING], abs=3)


def test_calibrate_site_rejected_camera_with_its_own_ground_keeps_the_origin_free():
    tracks = record_scene(ROOM, create_wanderers(1, 4, 40)) | {"c": ROOM["c"].record_tracks([], 40)}
    calibration = calibrate_site(tracks, 10, cameras_with_ground=["c"])
    assert calibration.rejections == {"c": "it saw nobody"}
    assert np.nanmin(calibration.cameras["a"].ground_points[:, 0]) > GROUP_SPACING / 2


@pytest.mark.parametrize("commuter_count", [10, 40, 150])
def test_calibrate_site_similar_corridors_with_other_people_finds_nothing(commuter_count):
    tracks = {
        name: camera.record_tracks(create_commuters(seed, commuter_count, 120, -10, 10), 120, has_embeddings=True)
        for seed, (name, camera) in enumerate(CORRIDOR.items())
    }
    assert_nothing_found(calibrate_site(tracks, 10))


def test_calibrate_site_everybody_on_one_line_finds_nothing():
    walkers = create_commuters(1, 30, 120, -10, 10, half_width=0.02)
    calibration = calibrate_site(record_scene(CORRIDOR, walkers, seconds=120), 10)
    assert_nothing_found(calibration)
    assert "one line" in calibration.rejections["a"]


def test_calibrate_site_one_person_standing_finds_nothing():
    walker = Walker(np.array([0, 600]), np.ones((2, 2)), 1.7, np.ones(32))
    assert_nothing_found(calibrate_site(record_scene(ROOM, [walker], seconds=600), 10))


def test_calibrate_site_no_cameras_finds_nothing():
    assert_nothing_found(calibrate_site({}, 10))
