"""The identity stage's load and snapshot size at a site of 50 cameras and about 1,000 people."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import create_stages
from producers.simulation.world import View, World
from schemas.events import CameraCalibration, CameraProgress, CameraStatus, Identities, Tracklet, Tracklets
from schemas.snapshots import encode_snapshot

SQUARE_COUNT = 10
CAMERAS_PER_SQUARE = 5
_PEOPLE_PER_SQUARE = 108
_POINTS_PER_SECOND = 5
_IMAGE_SIZE = (1920, 1080)
_BOX_NOISE = 0.02  # in box heights


class SiteLoad(NamedTuple):
    cpu_fraction: float  # of one core
    person_count: int  # in the last step
    snapshot_bytes: int


def create_embedding(square: int, person_id: int) -> bytes:
    return (np.random.default_rng([square, person_id]).random(96) ** 4 * 75).astype(np.int8).tobytes()


def simulate_reports(world: World, square: int, second: int, generator: np.random.Generator) -> Iterator[Tracklets]:
    """One second of a square. Each person is in view of four of its five cameras."""
    times = [second + index / _POINTS_PER_SECOND for index in range(_POINTS_PER_SECOND)]
    crowds = [world.get_people(point_time) for point_time in times]
    remaining_ids = set(world.get_people(second + 1)[0].tolist())
    for camera in range(CAMERAS_PER_SQUARE):
        view = View(world, camera, *_IMAGE_SIZE)
        points = defaultdict(list)
        for point_time, (person_ids, positions, heights) in zip(times, crowds, strict=True):
            left, top, right, bottom = view.project_boxes(positions, heights / 3, heights).T
            feet = np.column_stack([(left + right) / 2, bottom])
            feet += generator.normal(size=feet.shape) * _BOX_NOISE * (bottom - top)[:, None]
            for person_id, foot, height in zip(
                person_ids.tolist(), feet.tolist(), (bottom - top).tolist(), strict=True
            ):
                if person_id % CAMERAS_PER_SQUARE != camera:
                    points[person_id].append((point_time, *foot, height))
        tracklets = [
            Tracklet(
                person_id,
                "alive" if person_id in remaining_ids else "ended",
                class_id=0,
                points=own_points,
                embedding=create_embedding(square, person_id),
            )
            for person_id, own_points in points.items()
        ]
        homography = np.array([[1, 0, 100 * square], [0, 1, 0], [0, 0, 1]]) @ view.homography
        yield Tracklets(
            site="site",
            time=times[-1],
            camera=f"{square}.{camera}",
            stream=1,
            frame_number=second,
            live=False,
            width=_IMAGE_SIZE[0],
            height=_IMAGE_SIZE[1],
            tracklets=tracklets,
            embedding_model="colour",
            calibration=CameraCalibration(homography=homography.ravel().tolist()),
        )


def measure_site_load(duration_seconds: int = 60, warmup_seconds: int = 12) -> SiteLoad:
    (stage,) = create_stages("identity", identity=True)
    generator = np.random.default_rng(0)
    worlds = [World(seed, _PEOPLE_PER_SQUARE) for seed in range(SQUARE_COUNT)]
    cpu_seconds = 0.0
    person_count = 0
    for second in range(warmup_seconds + duration_seconds):
        reports = [
            report
            for square, world in enumerate(worlds)
            for report in simulate_reports(world, square, second, generator)
        ]
        progress = [
            CameraProgress(report.camera, "active", report.live, report.stream, report.time) for report in reports
        ]
        start_time = time.process_time()
        outputs = stage.process([CameraStatus(site="site", time=second, cameras=progress), *reports])
        if second >= warmup_seconds:
            cpu_seconds += time.process_time() - start_time
        for event in outputs:
            assert isinstance(event, Identities), event
            person_count = len(event.positions)
    return SiteLoad(cpu_seconds / duration_seconds, person_count, len(encode_snapshot(stage.store.snapshot("site"))))


if __name__ == "__main__":
    load = measure_site_load()
    print(f"{load.person_count} people: {load.cpu_fraction:.2f} of one core, snapshot of {load.snapshot_bytes:,} bytes")
