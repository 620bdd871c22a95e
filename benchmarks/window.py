"""The WindowTracker paper's table: six first-level trackers, two second-level trackers and four window sizes."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.datasets import (
    create_stages,
    evaluate_tracks,
    load_detections,
    parse_arguments,
    print_header,
    print_row,
    run_stages,
)
from trackbus import evaluation
from trackcore.l1.configs import TRACKER_CONFIGS

L2_SETTINGS = {"alone": {"l2": "off"}, "link": {"l2": "link"}} | {
    f"{tracker} k={k}": {"l2": "window", "l2_tracker": tracker, "k": k}
    for tracker in ("bytetrack", "ocsort")
    for k in (2, 3, 5, 10)
}
SUITE_NAMES = ("room", "mot15", "mot17")
METRIC_NAMES = ("IDF1", "HOTA", "MOTA", "MOTP")

# The simulated room. Positions are foot points, in pixels.
FPS = 24
FRAME_COUNT = 90 * FPS
FLOOR_CORNERS = ((100, 500), (1180, 700))
DOOR_POSITION = (60.0, 560.0)
PARTITION_XS = (430, 900)
HEAD_Y = 260
STEP_PIXELS = 5


def write_room_sequence(directory: Path, seed: int) -> Path:
    """Simulate four people who stand, cross a room, pass behind two partitions, and leave briefly by a door."""
    random = np.random.default_rng(seed)
    truth = []
    detections = []
    for person_id in range(1, 5):
        position = goal = random.uniform(*FLOOR_CORNERS)
        wait_frames = 0
        is_outside = False
        for frame_number in range(1, FRAME_COUNT + 1):
            wait_frames -= 1
            goal_distance = np.linalg.norm(goal - position)
            if wait_frames < 0 and goal_distance < STEP_PIXELS:
                is_outside = goal[0] == DOOR_POSITION[0]
                wait_frames = int(random.uniform(1, 6) * FPS)
                goal = np.array(DOOR_POSITION) if random.random() < 0.25 else random.uniform(*FLOOR_CORNERS)
            elif wait_frames < 0:
                position = position + STEP_PIXELS * (goal - position) / goal_distance
                is_outside = False
            partition_distance = min(abs(position[0] - x) for x in PARTITION_XS)
            if is_outside or partition_distance <= 70:
                continue
            height = position[1] - HEAD_Y
            box = np.array([position[0] - height / 6, HEAD_Y, height / 3, height])
            truth.append([frame_number, person_id, *box, 1, 1, 1])
            score = min(0.92, partition_distance / 130) + random.normal(0, 0.04)
            detected_box = box + random.normal(0, 2.5, 4)
            if random.random() > 0.05:
                detections.append([frame_number, -1, *detected_box, min(score, 1)])
    for name, rows in {"gt": truth, "det": detections}.items():
        (directory / name).mkdir(parents=True)
        np.savetxt(directory / name / f"{name}.txt", rows, "%.6g", ",")
    (directory / "seqinfo.ini").write_text(
        f"[Sequence]\nframeRate={FPS}\nseqLength={FRAME_COUNT}\nimWidth=1280\nimHeight=720\n"
    )
    return directory


def print_table(suite_name: str, sequences: list[Path]) -> None:
    trackers = [name for name in TRACKER_CONFIGS if name != "bytetrackmask"]
    l1_events = {
        (tracker, sequence): list(run_stages(load_detections(sequence), *create_stages("l1", tracker=tracker)))
        for tracker in trackers
        for sequence in sequences
    }
    print_header(f"{suite_name}: {', '.join(METRIC_NAMES)}", *trackers)
    for label, settings in L2_SETTINGS.items():
        cells = []
        for tracker in trackers:
            results = [
                evaluate_tracks(sequence, run_stages(l1_events[tracker, sequence], *create_stages("l2", **settings)))
                for sequence in sequences
            ]
            total = evaluation.combine_results(results)
            cells.append(" ".join(f"{total[name]:.1f}" for name in METRIC_NAMES))
        print_row(label, *cells)


if __name__ == "__main__":
    options = parse_arguments(__doc__, SUITE_NAMES)
    with tempfile.TemporaryDirectory() as temporary_directory:
        rooms = [write_room_sequence(Path(temporary_directory) / str(seed), seed) for seed in range(2)]
        for suite in options.only or SUITE_NAMES:
            print_table(suite, rooms if suite == "room" else evaluation.find_sequences(options.data / suite))
