"""Times update() for `benchmarks.release_speed`, through the released interface of the checkout on the path.

The argument is an .npz file with an array "SUITE/SCENE/FRAME" for each frame's detections. For each input line
"TRACKER SUITE", it prints the mean microseconds of one pass over that suite.
"""

import sys
import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from trackcore import create_tracker

type Scene = list[NDArray[np.float32]]


def time_scenes(tracker_name: str, scenes: list[Scene]) -> float:
    trackers = [create_tracker(tracker_name) for _ in scenes]
    start_time = time.perf_counter()
    for tracker, scene in zip(trackers, scenes, strict=True):
        for detections in scene:
            tracker.update(detections)
    return 1e6 * (time.perf_counter() - start_time) / sum(map(len, scenes))


def main() -> None:
    scenes_by_suite: defaultdict[str, defaultdict[str, Scene]] = defaultdict(lambda: defaultdict(list))
    for key, detections in np.load(sys.argv[1]).items():
        suite, scene_name, _ = key.split("/")
        scenes_by_suite[suite][scene_name].append(detections.copy())
    for line in sys.stdin:
        tracker_name, suite = line.split()
        print(time_scenes(tracker_name, list(scenes_by_suite[suite].values())), flush=True)


if __name__ == "__main__":
    main()
