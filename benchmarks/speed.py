"""Time per frame inside update(), beside other libraries on the same inputs. docs/results.md lists the requirements."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.datasets import create_stages, parse_arguments, print_header, print_row, read_frames
from consumers.conversion import decode_affine, decode_rows
from schemas.events import Detections, Frame
from trackbus import evaluation
from trackcore import create_refiner, create_tracker
from trackcore.arrays import Array
from trackcore.l1.box_tracker import NO_EMBEDDINGS

type Scene = list[Array]  # each frame's detections
type Workload = tuple[Callable[..., Any], list[tuple[Any, ...]]]  # an update function, and its arguments per frame

PEER_BY_TRACKER = {
    "bytetrack": "trackforge",
    "ocsort": "trackforge",
    "botsort": "trackforge",
    "deepocsort": "trackforge",
    "strongsort": "BoxMOT",
    "hybridsort": "BoxMOT",
}
# BoxMOT is slow, so it gets only the start of each sequence.
BOXMOT_BOX_COUNT = 2000
BOXMOT_MIN_FRAME_COUNT = 5


def simulate_crowd(person_count: int) -> Scene:
    """Simulate pedestrians at the density of MOT20, with 5% of the detections missing."""
    random = np.random.default_rng(person_count)
    start_corners = random.uniform(0, 200 * person_count**0.5, (person_count, 2))
    velocities = random.normal(0, 1.5, (person_count, 2))
    sizes = random.uniform(0.7, 1.3, (person_count, 1)) * (50, 130)
    scene = []
    for frame_index in range(100):
        corners = start_corners + frame_index * velocities
        boxes = np.hstack([corners, corners + sizes]) + random.normal(0, 1, (person_count, 4))
        detections = np.column_stack([boxes, random.beta(8, 2, person_count), np.zeros(person_count)])
        scene.append(detections[random.random(person_count) > 0.05].astype(np.float32))
    return scene


def make_embeddings(detections: Array) -> Array:
    """StrongSORT requires embeddings. These depend on the box height, so they are stable along a track."""
    log_heights = np.log(detections[:, 3] - detections[:, 1] + 1)
    return np.cos(np.outer(log_heights, np.linspace(0, 9, 128))).astype(np.float32)


def prepare_trackcore(name: str, scene: Scene) -> Workload:
    update = create_tracker(name).update
    if name == "strongsort":
        arguments = [(detections, make_embeddings(detections)) for detections in scene]
        return lambda detections, embeddings: update(detections, vectors=embeddings), arguments
    return update, [(detections,) for detections in scene]


def prepare_trackforge(name: str, scene: Scene) -> Workload:
    import trackforge

    def convert_detections(detections: Array) -> list[Any]:
        return [([x1, y1, x2 - x1, y2 - y1], score, 0) for x1, y1, x2, y2, score, _ in detections.tolist()]

    return getattr(trackforge, name.upper())().update, [(convert_detections(detections),) for detections in scene]


def prepare_boxmot(name: str, scene: Scene) -> Workload:
    import boxmot
    import torch
    from boxmot import structures
    from boxmot.trackers import TrackerSpec

    options = (("use_embeddings", False),) if name == "hybridsort" else ()
    tracker = boxmot.create_tracker(TrackerSpec(name=name, options=options))
    tracker.cmc = None  # neither side estimates camera motion
    blank_image = np.zeros((1080, 1920, 3), np.uint8)
    if name == "hybridsort":
        return tracker.update, [(detections, blank_image) for detections in scene]

    def convert_detections(detections: Array) -> Any:
        boxes = structures.Boxes(torch.tensor(detections[:, :4]).contiguous())
        scores = torch.tensor(detections[:, 4])
        class_ids = torch.tensor(detections[:, 5].astype(int))
        embeddings = torch.tensor(make_embeddings(detections))
        return structures.Detections(boxes, scores, class_ids, "a", embeddings=embeddings)

    return tracker.update, [(convert_detections(detections), blank_image) for detections in scene]


def measure_microseconds(factories: list[Callable[[Any], Workload]], scenes: list[Any], run_count: int) -> list[float]:
    """Return each workload's mean time per frame in its fastest runs. They alternate, so that load affects all."""
    min_seconds = np.full((len(factories), len(scenes)), np.inf)
    for _ in range(run_count):
        for scene_index, scene in enumerate(scenes):
            for index, create_workload in enumerate(factories):
                update, arguments_per_frame = create_workload(scene)
                start_time = time.perf_counter()
                for arguments in arguments_per_frame:
                    update(*arguments)
                seconds = time.perf_counter() - start_time
                min_seconds[index, scene_index] = min(min_seconds[index, scene_index], seconds)
    return list(1e6 * min_seconds.sum(axis=1) / sum(map(len, scenes)))


def read_frames_without_images(suite_directory: Path) -> list[list[Frame]]:
    return [
        [msgspec.structs.replace(event, image=None) for event in read_frames(sequence) if isinstance(event, Frame)]
        for sequence in evaluation.find_sequences(suite_directory)
    ]


def print_trackers(data_directory: Path) -> None:
    scenes_by_suite = {}
    for suite in ("mot15", "mot17", "mot20"):
        sequences = read_frames_without_images(data_directory / suite)
        scenes_by_suite[suite] = [[decode_rows(frame.recorded or b"") for frame in frames] for frames in sequences]
    for person_count in (200, 2000):
        scenes_by_suite[f"crowd of {person_count:,}"] = [simulate_crowd(person_count)]
    print_header("µs a frame, ours / peer's", *scenes_by_suite)
    for name, peer in PEER_BY_TRACKER.items():
        own_factory = partial(prepare_trackcore, name)
        peer_factory = partial(prepare_boxmot if peer == "BoxMOT" else prepare_trackforge, name)
        cells = []
        for scenes in scenes_by_suite.values():
            if peer == "BoxMOT":
                scenes = [scene[: max(BOXMOT_MIN_FRAME_COUNT, BOXMOT_BOX_COUNT // len(scene[0]))] for scene in scenes]
            measure_microseconds([own_factory], scenes, run_count=1)  # warm-up
            run_count = 1 if peer == "BoxMOT" or len(scenes[0][0]) > 1000 else 5
            own_time, peer_time = measure_microseconds([own_factory, peer_factory], scenes, run_count)
            cells.append(f"{own_time:,.1f} / {peer_time:,.0f} (**{peer_time / own_time:,.1f}x**)")
        print_row(f"{name} ({peer})", *cells)


def prepare_tracker_and_refiner(events: list[Detections]) -> Workload:
    tracker = create_tracker(fps=events[0].fps)
    refiner = create_refiner()

    def update(detections: Array, motion: Array, timestamp: float) -> None:
        refiner.update(tracker.track_frame(detections, NO_EMBEDDINGS, motion, timestamp, image=None))

    return update, [(decode_rows(event.boxes or b""), decode_affine(event.motion), event.time) for event in events]


def prepare_stages(events: list[Detections]) -> Workload:
    l1_stage, l2_stage = create_stages("l1", "l2", pixels=False)
    return lambda event: l2_stage.process(l1_stage.process([event])), [(event,) for event in events]


def prepare_roboflow(events: list[Detections]) -> Workload:
    import supervision
    from trackers import BoTSORTTracker

    tracker = BoTSORTTracker(frame_rate=events[0].fps)
    tracker.cmc = None
    scene = [decode_rows(event.boxes or b"") for event in events]
    arguments = [(supervision.Detections(rows[:, :4], None, rows[:, 4], rows[:, 5].astype(int)),) for rows in scene]
    return tracker.update, arguments


def prepare_trackforge_bytetrack(events: list[Detections]) -> Workload:
    return prepare_trackforge("bytetrack", [decode_rows(event.boxes or b"") for event in events])


type Factories = dict[str, Callable[[list[Detections]], Workload]]

STAGE_FACTORIES: Factories = {
    "L1 and L2, arrays in and out": prepare_tracker_and_refiner,
    "L1 and L2, events in and out": prepare_stages,
}
PEER_FACTORIES: Factories = {
    "roboflow's BoT-SORT, without camera motion": prepare_roboflow,
    "trackforge's ByteTrack": prepare_trackforge_bytetrack,
}


def print_mot17_times(data_directory: Path, *, factories: Factories, run_count: int) -> None:
    sequences = read_frames_without_images(data_directory / "mot17")
    scenes = [create_stages("detect")[0].process(frames) for frames in sequences]
    print_header("mot17 without pixels", "µs a frame")
    for cells in zip(factories, measure_microseconds([*factories.values()], scenes, run_count), strict=True):
        print_row(*cells)


def print_startup_time(_: Path) -> None:
    program = "import os, trackcore; trackcore.create_tracker('bytetrack').update([[0, 0, 9, 9, 1]]); os._exit(0)"
    workload = (subprocess.check_call, [([sys.executable, "-c", program],)])
    (microseconds,) = measure_microseconds([lambda _: workload], [[None]], run_count=5)
    print(f"\nfrom starting Python to the first update's result: {microseconds / 1e6:.2f} s")


TABLES: dict[str, Callable[[Path], None]] = {
    "trackers": print_trackers,
    "pipeline": partial(print_mot17_times, factories=PEER_FACTORIES | STAGE_FACTORIES, run_count=3),
    "stages": partial(print_mot17_times, factories=STAGE_FACTORIES, run_count=10),  # needs no peer library
    "start": print_startup_time,
}

if __name__ == "__main__":
    options = parse_arguments(__doc__, TABLES)
    for table_name in options.only or TABLES:
        TABLES[table_name](options.data)
