"""People who walk given routes, and the tracks that pinhole cameras make of them. Units are metres and seconds.

The projection is OpenCV's, so it shares nothing with the camera model under test.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from trackcore.calibration.tracks import TrackRecorder

WIDTH = 1280
HEIGHT = 720
_BODY_OUTLINE = 0.17 * np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(8) * np.pi / 4])


@dataclass
class Walker:
    times: np.ndarray
    waypoints: np.ndarray  # (n, 2), one for each time
    height: float
    embedding: np.ndarray

    def get_positions(self, times):
        """NaN before the first waypoint and after the last."""
        return np.column_stack([np.interp(times, self.times, axis, np.nan, np.nan) for axis in self.waypoints.T])


def create_walker(random, start_time, waypoints):
    waypoints = np.array(waypoints, float)
    distances = np.cumulative_sum(np.linalg.norm(np.diff(waypoints, axis=0), axis=1), include_initial=True)
    times = start_time + distances / random.uniform(1.0, 1.5)
    return Walker(times, waypoints, random.normal(1.7, 0.08), random.normal(size=32))


def create_wanderers(seed, count, seconds, low=(-4, -4), high=(4, 4)):
    """People who walk between random points of the rectangle from `low` to `high` for at least `seconds`."""
    random = np.random.default_rng(seed)
    return [create_walker(random, -5, random.uniform(low, high, (seconds + 10, 2))) for _ in range(count)]


def create_commuters(seed, count, seconds, start_x, end_x, half_width=1.5):
    """People who walk once along the x axis, each at a random time."""
    random = np.random.default_rng(seed)
    return [
        create_walker(random, time, np.column_stack([(start_x, end_x), random.uniform(-half_width, half_width, 2)]))
        for time in random.uniform(-10, seconds, count)
    ]


@dataclass
class Camera:
    position: tuple  # x, y, elevation
    target: tuple = (0, 0)  # the ground point at the centre of the frame
    focal_length: float = 1000.0  # pixels
    radial_distortion: float = 0.0
    max_distance: float = 25.0

    def project_points(self, points):
        """The pixels of (n, 3) `points`; NaN for those that are behind the camera or far outside its frame."""
        forward = np.subtract((*self.target, 0), self.position, dtype=float)
        right = np.cross(forward, (0, 0, 1))
        rotation = np.array([right, np.cross(forward, right), forward])
        local = (points - self.position) @ (rotation / np.linalg.norm(rotation, axis=1, keepdims=True)).T
        intrinsics = np.array([[self.focal_length, 0, WIDTH / 2], [0, self.focal_length, HEIGHT / 2], [0, 0, 1]])
        distortion = np.array([0, 0, 0, 0, 0, self.radial_distortion, 0, 0], float)
        pixels = cv2.projectPoints(local, np.zeros(3), np.zeros(3), intrinsics, distortion)[0].reshape(-1, 2)
        return np.where(local[:, 2:] > 0.4 * np.linalg.norm(local, axis=1, keepdims=True), pixels, np.nan)

    def compute_boxes(self, positions, height):
        """The boxes, cut off by the frame, of a cylinder at `positions`; NaN where less than half of it is in view."""
        outlines = np.tile(positions[:, None] + _BODY_OUTLINE, (1, 2, 1))
        heights = np.broadcast_to(np.repeat([0, height], len(_BODY_OUTLINE)), outlines.shape[:2])
        pixels = self.project_points(np.dstack([outlines, heights]).reshape(-1, 3)).reshape(outlines.shape)
        whole = np.hstack([pixels.min(axis=1), pixels.max(axis=1)])
        boxes = whole.clip(0, (WIDTH, HEIGHT) * 2)
        is_visible = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) > (whole[:, 2:] - whole[:, :2]).prod(axis=1) / 2
        is_visible &= np.linalg.norm(positions - self.position[:2], axis=1) < self.max_distance
        return np.where(is_visible[:, None], boxes, np.nan)

    def record_tracks(self, walkers, seconds, fps=5, clock_error=0.0, swap_rate=0.0, has_embeddings=False):
        """CameraTracks with noise and missed boxes. `swap_rate` is the number of ID swaps per person and second."""
        random = np.random.default_rng(np.abs(np.multiply(self.position, 100)).astype(int))
        times = np.arange(0, seconds, 1 / fps) + random.uniform(0, 1 / fps)
        boxes = np.full((len(times), len(walkers), 4), np.nan)
        for index, walker in enumerate(walkers):
            is_present = (times >= walker.times[0]) & (times <= walker.times[-1])
            if is_present.any():
                boxes[is_present, index] = self.compute_boxes(walker.get_positions(times[is_present]), walker.height)
        boxes += random.normal(0, 0.015, boxes.shape) * (boxes[..., 3:] - boxes[..., 1:2])
        recorder = TrackRecorder(WIDTH, HEIGHT, fps)
        track_ids = np.arange(len(walkers))
        for time, frame_boxes in zip(times, boxes, strict=True):
            for _ in range(random.poisson(swap_rate * len(walkers) / fps)):
                swapped = random.choice(len(walkers), 2)
                track_ids[swapped] = track_ids[swapped[::-1]]
            is_detected = np.isfinite(frame_boxes[:, 0]) & (random.random(len(walkers)) > 0.1)
            recorder.add_frame(time + clock_error, track_ids[is_detected], frame_boxes[is_detected])
        if has_embeddings:
            lighting = random.normal(size=32)
            for track_id, walker in zip(track_ids.tolist(), walkers, strict=True):
                recorder.add_embedding(track_id, walker.embedding + lighting + random.normal(0, 0.7, 32))
        return recorder.get_tracks()


def measure_ground_errors(calibration, cameras, points):
    """For each camera and each of the true ground `points` in its frame, how far its homography is off.

    The best rigid motion and scale of the whole ground are removed first. Returns the errors and that scale.
    """
    expected = []
    actual = []
    for name, camera in cameras.items():
        pixels = camera.project_points(np.column_stack([points, np.zeros(len(points))]))
        is_in_frame = ((pixels > 0) & (pixels < (WIDTH, HEIGHT))).all(axis=1)
        expected.append(points[is_in_frame])
        actual.append(cv2.perspectiveTransform(pixels[None, is_in_frame], calibration.cameras[name].homography)[0])
    expected = np.concatenate(expected) @ (1, 1j)
    actual = np.concatenate(actual) @ (1, 1j)
    factor, translation = np.polyfit(expected, actual, 1)
    return np.abs((actual - translation) / factor - expected), abs(factor)
