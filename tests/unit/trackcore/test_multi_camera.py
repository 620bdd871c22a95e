from collections import Counter, defaultdict

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import trackcore
from producers.simulation.world import View, World
from trackcore.identity import intake
from trackcore.identity.messages import CameraReport, TrackReport, create_points
from trackcore.tracks import TRACKS_DTYPE

IMAGE_SIZE = (1280, 720)
TOP_VIEW = [0.01, 0, 0, 0, 0.01, 0, 0, 0, 1]


def create_tracks(ids, boxes):
    table = np.zeros(len(ids), TRACKS_DTYPE)
    table["id"] = ids
    table["box"] = np.reshape(boxes, (-1, 4))
    table["score"] = 0.9
    return trackcore.Tracks(table)


def simulate_site(fps=5, swap_probability=0.0, clock_error=0.0, camera_count=3, duration_seconds=30):
    """Return a tracker with its cameras set, and frames of (camera, time, tracks, true IDs) with unaligned times."""
    world = World(seed=4, person_count=12)
    generator = np.random.default_rng(0)
    site = trackcore.MultiCameraTracker()
    frames = []
    for index in range(camera_count):
        view = View(world, index, *IMAGE_SIZE)
        site.set_camera(str(index), IMAGE_SIZE, view.homography)
        track_ids = {}
        for time in (np.arange(duration_seconds * fps) + index / camera_count) / fps:
            true_ids, positions, heights = world.get_people(time + (clock_error if index == 0 else 0))
            boxes = view.project_boxes(positions, heights / 3, heights)
            boxes += generator.normal(size=boxes.shape) * 0.015 * (boxes[:, 3:] - boxes[:, 1:2])
            ids = [track_ids.setdefault(true_id, true_id) for true_id in true_ids.tolist()]
            frames.append((str(index), float(time), create_tracks(ids, boxes), true_ids))
            if generator.random() < swap_probability:
                first, second = generator.choice(true_ids, 2, replace=False).tolist()
                track_ids[first], track_ids[second] = track_ids[second], track_ids[first]
    return site, sorted(frames, key=lambda frame: frame[1])


def track_frames(site, frames):
    return [update for camera, time, tracks, _ in frames for update in site.update(camera, tracks, time)]


def index_assignments(updates):
    histories = defaultdict(list)
    for update in updates:
        for assignment in update.assignments:
            histories[assignment.camera, assignment.track_id].append(assignment)
    return histories


def find_global_id(history, time):
    return next((assignment.global_id for assignment in reversed(history) if assignment.since <= time), 0)


def compute_id_recall(frames, updates):
    """The fraction of boxes that have their person's ID, under the best one-to-one pairing of IDs and people."""
    histories = index_assignments(updates)
    counts = np.zeros((500, 500))
    for camera, time, tracks, true_ids in frames:
        for track_id, true_id in zip(tracks.ids.tolist(), true_ids, strict=True):
            counts[find_global_id(histories[camera, track_id], time), true_id] += 1
    return counts[1:][linear_sum_assignment(counts[1:], maximize=True)].sum() / counts.sum()


@pytest.mark.parametrize(
    "conditions",
    [
        {},
        {"camera_count": 1},
        {"fps": 2, "swap_probability": 0.5},
        {"fps": 4, "swap_probability": 0.5},
        {"clock_error": 0.15},
    ],
    ids=str,
)
def test_tracker_with_unsynchronised_cameras_gives_each_person_one_id(conditions):
    site, frames = simulate_site(**conditions)
    assert compute_id_recall(frames, track_frames(site, frames) + site.flush()) > 0.93


def test_tracker_restored_from_a_snapshot_continues_identically():
    site, frames = simulate_site(swap_probability=0.2, duration_seconds=10)
    restored_site, _ = simulate_site(duration_seconds=0)
    track_frames(site, frames[:100])
    restored_site.restore(msgpack.unpackb(msgpack.packb(site.snapshot())))
    expected = track_frames(site, frames[100:]) + site.flush()
    assert any(update.assignments for update in expected)
    assert track_frames(restored_site, frames[100:]) + restored_site.flush() == expected


def test_tracker_with_feet_cut_off_by_the_frame_estimates_them_from_the_head():
    def create_box(distance):
        """A level camera 4 m up with a focal length of 1,000 pixels, and its horizon at row 0."""
        height = 1750 / distance
        foot_y = 4000 / distance
        return [640 - height / 6, foot_y - height, 640 + height / 6, min(foot_y, IMAGE_SIZE[1])]

    site = trackcore.MultiCameraTracker()
    site.set_camera("a", IMAGE_SIZE, [[4, 0, -4 * 640], [0, 0, 4000], [0, 1, 0]])
    updates = []
    for time in np.arange(0, 15, 0.2):
        updates += site.update("a", create_tracks([1], create_box(max(12 - time, 4))), time)
    (position,) = (updates + site.flush())[-1].positions
    assert position.y == pytest.approx(4, abs=0.35)  # the bottom of the image is at 5.56 m


def test_tracker_with_vectors_matches_separate_views():
    site = trackcore.MultiCameraTracker()
    vectors = np.repeat(np.eye(2), 4, axis=1)
    for camera, start_time, rows in (("a", 0, [0, 1]), ("b", 10, [1])):
        site.set_camera(camera, IMAGE_SIZE)
        for time in np.arange(start_time, start_time + 8, 0.2):
            left = 100 * (time - start_time)
            tracks = create_tracks(rows, [[left, 200 * row, left + 60, 200 * row + 170] for row in rows])
            site.update(camera, tracks, time, vectors=vectors[rows])
    site.flush()
    assert site.get_global_ids("b", tracks).tolist() == [2]


def test_tracker_past_the_track_limit_ignores_new_tracks_and_recovers(monkeypatch):
    monkeypatch.setattr(intake, "MAX_TRACK_COUNT", 2)
    site = trackcore.MultiCameraTracker()
    for camera in "abc":
        site.set_camera(camera, IMAGE_SIZE)
    tracks = create_tracks([1], [0, 0, 60, 170])
    for time in np.arange(0, 80, 0.5):
        for camera in "abc" if time < 5 else "c":
            site.update(camera, tracks, time)
        assert site.track_count <= 2
    assert site.ignored_track_count > 0
    assert site.get_global_ids("c", tracks).tolist() == [3]


def test_tracker_over_a_long_run_keeps_a_bounded_snapshot():
    site = trackcore.MultiCameraTracker(retention_seconds=10)
    site.set_camera("a", IMAGE_SIZE, TOP_VIEW)
    sizes = {}
    for time in np.arange(0, 500, 0.5):
        left = 100 * (time % 2) + 900 * (time // 2 % 2)
        site.update("a", create_tracks([time // 2], [left, 300, left + 60, 470]), time)
        sizes[time] = len(site.snapshot()["state"])
    assert site.next_id > 240
    assert sizes[499] < 1.1 * sizes[249]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda site: site.set_camera("a", (0, 720)), "image_size"),
        (lambda site: site.set_camera("a", IMAGE_SIZE, [1, 2, 3]), "3x3"),
        (lambda site: site.set_camera("a", IMAGE_SIZE, np.ones((3, 3))), "invertible"),
        (lambda site: site.update("b", create_tracks([], []), 0), "camera 'b' is unknown"),
        (lambda site: site.update("a", create_tracks([], []), np.nan), "time must be finite"),
        (lambda site: site.update("a", create_tracks([1], [0, 0, 9, 9]), 0, vectors=np.ones((2, 4))), "vectors"),
        (lambda site: site.restore({"version": 2, "state": b"\x01"}), "invalid multi-camera snapshot"),
        (lambda site: trackcore.MultiCameraTracker(lookahead_seconds=-1), "lookahead_seconds"),
    ],
)
def test_tracker_with_invalid_input_names_the_cause_and_changes_nothing(call, message):
    site = trackcore.MultiCameraTracker()
    site.set_camera("a", IMAGE_SIZE)
    snapshot = site.snapshot()
    with pytest.raises(trackcore.TrackbusError, match=message):
        call(site)
    assert site.snapshot() == snapshot


def create_random_reports(generator, camera, fps, homography):
    """Tracks that flicker and jump within one small area, sampled as `tracklets` reports sample them.

    Returns the reports, and the IDs in each frame by time.
    """
    times = np.arange(8 * fps) / fps + generator.random()
    is_visible = np.cumsum(generator.random((len(times), 6)) < 2 / (fps + 4), axis=0) % 2 == 1
    padded = np.pad(is_visible, ((1, 1), (0, 0)))
    is_regular = np.arange(len(times)) % int(np.ceil(0.19 * fps)) == 0
    is_point = is_visible & (is_regular[:, None] | ~padded[:-2] | ~padded[2:])
    reports = []
    for second in range(10):
        track_ids, rows = np.nonzero((is_point & (times // 1 == second)[:, None]).T)
        feet = 300 + generator.normal(size=(2, len(rows))) * generator.choice([5, 40, 400])
        heights = generator.choice([170, 170, 170, 0, -5, 1e6], len(rows), p=[0.33, 0.32, 0.32, 0.01, 0.01, 0.01])
        points = create_points(times[rows], *feet, heights, 60, generator.random(len(rows)) ** 0.3)
        tracks = [
            TrackReport(track_id, track_id // 5, count) for track_id, count in Counter(track_ids.tolist()).items()
        ]
        reports.append(CameraReport(camera, second + 1, IMAGE_SIZE, tracks, points.tobytes(), homography=homography))
    return reports, {time: np.flatnonzero(row).tolist() for time, row in zip(times.tolist(), is_visible, strict=True)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    fps=st.sampled_from([2, 4, 6, 7, 11, 25]),
    other_homography=st.none() | st.just(TOP_VIEW) | st.lists(st.floats(), min_size=9, max_size=9),
)
def test_tracker_with_any_tracks_keeps_its_invariants(seed, fps, other_homography):
    generator = np.random.default_rng(seed)
    reports = []
    frames = {}
    for camera, homography in (("a", TOP_VIEW), ("b", TOP_VIEW), ("c", other_homography)):
        camera_reports, frames[camera] = create_random_reports(generator, camera, fps, homography)
        reports += camera_reports
    site = trackcore.MultiCameraTracker()
    updates = [
        update for report in sorted(reports, key=lambda report: report.time) for update in site.add_report(report)
    ]
    updates += site.flush()

    histories = index_assignments(updates)
    for camera, ids_by_time in frames.items():
        for time, track_ids in ids_by_time.items():
            global_ids = [find_global_id(histories[camera, track_id], time) for track_id in track_ids]
            assert all(count == 1 for global_id, count in Counter(global_ids).items() if global_id)
    retired_ids = set()
    for update in updates:
        retired_ids.update(retired_id for retired_id, _ in update.merges)
        assert np.isfinite([position[1:] for position in update.positions]).all()
        for assignment in update.assignments:
            box_times = [time for time, ids in frames[assignment.camera].items() if assignment.track_id in ids]
            assert update.time - 1.01 <= assignment.since <= max(box_times)
            assert 0 <= assignment.confidence <= 1
            assert assignment.global_id not in retired_ids
