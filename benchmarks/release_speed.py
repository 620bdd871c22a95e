"""The speed of update() and of the Kafka workers on boxes, as a share of an earlier release's."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.datasets import parse_arguments, print_header, print_row
from benchmarks.kafka_throughput import BOX_ROLES, RUN_COUNT, KafkaBenchmark
from benchmarks.speed import read_frames_without_images
from consumers.conversion import decode_rows
from tests.support.kafka_server import KafkaServer

CHECKOUT = Path(__file__).parents[1]
SUITES = ("mot15", "mot17", "mot20")
TRACKER_NAMES = ("bytetrackmask", "bytetrack", "ocsort")
PASS_COUNT = 61


def write_detections(data_directory: Path, path: Path) -> None:
    arrays = {
        f"{suite}/{scene_index}/{frame_index}": decode_rows(frame.recorded or b"")
        for suite in SUITES
        for scene_index, frames in enumerate(read_frames_without_images(data_directory / suite))
        for frame_index, frame in enumerate(frames)
    }
    np.savez(path, allow_pickle=False, **arrays)


def start_update_loop(checkout: Path, detections_path: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(CHECKOUT / "benchmarks" / "update_loop.py"), str(detections_path)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def time_pass(loop: subprocess.Popen[str], tracker_name: str, suite: str) -> float:
    assert loop.stdin is not None and loop.stdout is not None
    print(tracker_name, suite, file=loop.stdin, flush=True)
    return float(loop.stdout.readline())


def print_update(data_directory: Path, release_directory: Path, work_directory: Path) -> None:
    """The two processes alternate on one core, a pass at a time. The share is the median over the pairs of passes."""
    detections_path = work_directory / "detections.npz"
    write_detections(data_directory, detections_path)
    print_header("µs a frame, now / release's (speed)", *SUITES)
    with contextlib.ExitStack() as exit_stack:
        loops = [
            exit_stack.enter_context(start_update_loop(path, detections_path)) for path in (CHECKOUT, release_directory)
        ]
        for loop in loops:
            os.sched_setaffinity(loop.pid, [max(os.sched_getaffinity(0))])
        for name in TRACKER_NAMES:
            cells = []
            for suite in SUITES:
                times = np.array([[time_pass(loop, name, suite) for loop in loops] for _ in range(PASS_COUNT)])
                own_time, release_time = np.median(times, axis=0)
                cells.append(f"{own_time:.1f} / {release_time:.1f} ({np.median(times[:, 1] / times[:, 0]):.0%})")
            print_row(name, *cells)


def print_workers(data_directory: Path, release_directory: Path, work_directory: Path) -> None:
    """On a backlog from 100 cameras. The two checkouts alternate, and the rates are medians."""
    print_header("Worker", "Frames/s", "Release's", "Speed")
    with KafkaServer(work_directory) as server:
        benchmark = KafkaBenchmark(data_directory, server, work_directory)
        runs = [
            [benchmark.measure_rates(100, 60_000, checkout=path) for path in (CHECKOUT, release_directory)]
            for _ in range(RUN_COUNT)
        ]
    for role in BOX_ROLES:
        own_rate, release_rate = np.median([[rates[role][0] for rates in run] for run in runs], axis=0)
        print_row(role, round(own_rate), round(release_rate), f"{own_rate / release_rate:.0%}")


def main() -> None:
    tables = {"update": print_update, "workers": print_workers}
    options = parse_arguments(__doc__, tables, has_release=True)
    if options.release is None:
        sys.exit("give a checkout of the earlier release with --release")
    for name in options.only or tables:
        with tempfile.TemporaryDirectory() as directory:
            tables[name](options.data, options.release.resolve(), Path(directory))


if __name__ == "__main__":
    main()
