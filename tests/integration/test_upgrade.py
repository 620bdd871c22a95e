"""Workers of this version take over from those of the released commit."""

import math
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from tests.conftest import skip_if_missing
from tests.support.kafka_events import get_frame_numbers
from tests.support.processes import ROOT, wait_until
from tests.support.scenes import read_jpeg_frames
from trackbus.topology import ROLES

pytestmark = pytest.mark.kafka

RELEASED_COMMIT = "fee5025"
CAMERAS = ("a", "b")
FPS = 10
FRAME_COUNT = 240
CHECKPOINT_FRAME_NUMBER = 100
UPGRADE_FRAME_NUMBER = 120


@pytest.fixture
def release_options():
    """Returns the options with which a Deployment starts the released commit. Its export and kernels are cached."""
    directory = user_cache_path("trackbus") / f"release-{RELEASED_COMMIT}"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            archive_path = Path(temporary_directory) / "release.tar"
            result = subprocess.run(["git", "archive", "--output", archive_path, RELEASED_COMMIT], cwd=ROOT)
            if result.returncode != 0:
                skip_if_missing(f"commit {RELEASED_COMMIT} is not in this clone")
            with tarfile.open(archive_path) as archive:
                archive.extractall(Path(temporary_directory) / "source")
            (Path(temporary_directory) / "source").rename(directory)
    return {
        "program": [sys.executable, "-P", "-m", "trackbus"],  # -P keeps the working directory out of sys.path
        "PYTHONPATH": str(directory),
        "NUMBA_CACHE_DIR": str(directory / "numba-cache"),
    }


def resolve_global_ids(identity_events, until_time=math.inf):
    """Returns the global ID of each (camera, track ID), after all merges and the assignments up to `until_time`."""
    global_ids = {}
    for event in identity_events:
        for merge in event["merges"]:
            global_ids |= {key: merge["kept"] for key, value in global_ids.items() if value == merge["retired"]}
        for assignment in event["assignments"]:
            if assignment["since"] <= until_time:
                global_ids[assignment["camera"], assignment["track"]] = assignment["global_id"]
    return global_ids


def find_continuing_boxes(previous_event, next_event):
    """Yields (previous ID, next ID) for each box that has exactly one box near it in the next frame."""
    for track_id, box in zip(previous_event["ids"], previous_event["boxes"], strict=True):
        tolerance = 0.15 * (box[3] - box[1])
        nearby_ids = [
            next_id
            for next_id, next_box in zip(next_event["ids"], next_event["boxes"], strict=True)
            if all(abs(value - next_value) < tolerance for value, next_value in zip(box, next_box, strict=True))
        ]
        if len(nearby_ids) == 1:
            yield track_id, nearby_ids[0]


def test_workers_taking_over_from_release_keep_frames_track_ids_and_global_ids(deploy, release_options):
    deployment = deploy(partitions=2)
    scene = f"people=20&fps={FPS}&seconds={FRAME_COUNT // FPS}&width=480"
    events = read_jpeg_frames({camera: f"sim://3/{view}?{scene}" for view, camera in enumerate(CAMERAS)})
    tracks = deployment.start_reader("tracks")
    identities = deployment.start_reader("identities")

    def process_frames(after, through):
        deployment.send_events("frames", [event for event in events if after < event.frame_number <= through])
        for role in ROLES:
            deployment.wait_until_drained(role)

    released_workers = dict(zip(ROLES, deployment.start_workers(*ROLES, **release_options), strict=True))
    process_frames(0, CHECKPOINT_FRAME_NUMBER)
    process_frames(CHECKPOINT_FRAME_NUMBER, UPGRADE_FRAME_NUMBER)
    for role in ("l1", "l2"):  # their successors replay the input after the last checkpoint, if there is any
        released_workers[role].kill()
    for role in ("detect", "identity"):
        released_workers[role].stop()
    assert 0 < len(tracks.select_events(camera="a")) < UPGRADE_FRAME_NUMBER, "l2 must hold pending frames"
    identities.wait_until_caught_up(deployment.sum_offsets("identities"))
    released_identity_events = list(identities.events)

    workers = deployment.start_workers(*ROLES)
    process_frames(UPGRADE_FRAME_NUMBER, FRAME_COUNT)
    tracks.wait_for_events(len(CAMERAS))
    wait_until(lambda: identities.events[-1]["time"] > (FRAME_COUNT - 1) / FPS - 1)
    assert not deployment.start_reader("dead-letters").events
    assert all(worker.get_metric("restores_total") > 0 for worker in workers)

    continuing_tracks = set()
    for camera in CAMERAS:
        camera_tracks = tracks.select_events(camera=camera)
        assert get_frame_numbers(camera_tracks) == list(range(1, FRAME_COUNT + 1))
        for index in range(UPGRADE_FRAME_NUMBER - 2 * FPS, UPGRADE_FRAME_NUMBER + 1):  # covers l2's pending frames
            for previous_id, next_id in find_continuing_boxes(camera_tracks[index - 1], camera_tracks[index]):
                assert next_id == previous_id
        continuing_tracks |= {(camera, track_id) for track_id in camera_tracks[UPGRADE_FRAME_NUMBER + 2]["ids"]}

    ids_after = resolve_global_ids(identities.events, until_time=(UPGRADE_FRAME_NUMBER + 2) / FPS)
    ids_before = resolve_global_ids(released_identity_events)
    later_merges = [event | {"assignments": []} for event in identities.events[len(released_identity_events) :]]
    expected_ids = resolve_global_ids(released_identity_events + later_merges)
    continuing_tracks &= ids_before.keys()
    assert len(continuing_tracks) >= 4
    assert {key: ids_after[key] for key in continuing_tracks} == {key: expected_ids[key] for key in continuing_tracks}
    assert len({ids_after[key] for key in continuing_tracks}) == len({ids_before[key] for key in continuing_tracks})
    cameras_by_global_id = defaultdict(set)
    for camera, track_id in continuing_tracks:
        cameras_by_global_id[ids_after[camera, track_id]].add(camera)
    assert set(CAMERAS) in cameras_by_global_id.values(), "some person must be visible to both cameras"
