"""Start-up time and memory of `trackbus run` on a CPU, as ratios to another checkout.

A first run has empty numba and ONNX caches, but the weights are already downloaded. Memory is the peak sum of the
proportional set sizes of the process and its children, so this needs Linux.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants as hub_constants

from benchmarks.datasets import print_header, print_row
from trackcore.models.hub import download_model
from trackcore.models.registry import DEFAULT_DETECTOR, DEFAULT_SEGMENTER
from trackcore.models.stripe_features import WEIGHTS_MODEL

CHECKOUT = Path(__file__).resolve().parents[1]
WARM_RUN_COUNT = 3
MEMORY_SAMPLE_INTERVAL_SECONDS = 0.5
POLL_INTERVAL_SECONDS = 0.02


class Measurement(NamedTuple):
    startup_seconds: float  # until the sources are first read
    total_seconds: float
    peak_megabytes: float


# Every version starts its progress bar just before it reads the first frame.
_RUN_CODE = """
import os, pathlib, runpy, time
from rich.progress import Progress
Progress.start = lambda _: pathlib.Path(os.environ["STARTUP_TIME_PATH"]).write_text(str(time.monotonic()))
runpy.run_module("trackbus")
"""


def measure_tree_kilobytes(process_id: int) -> int:
    """Return the proportional set size of a process and its descendants; 0 for one that has exited."""
    kilobytes = 0
    directory = Path(f"/proc/{process_id}")
    with contextlib.suppress(OSError):
        lines = (directory / "smaps_rollup").read_text().splitlines()
        kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        for path in directory.glob("task/*/children"):
            kilobytes += sum(measure_tree_kilobytes(int(child_id)) for child_id in path.read_text().split())
    return kilobytes


def measure_run(checkout: Path, video: Path, work_directory: Path) -> Measurement:
    """Run `checkout` on `video` with default settings. Its caches are in `work_directory`."""
    time_path = work_directory / "startup-time"
    environment = os.environ | {
        "PYTHONPATH": str(checkout),
        "CUDA_VISIBLE_DEVICES": "",
        "NUMBA_CACHE_DIR": str(work_directory / "numba"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "XDG_CACHE_HOME": str(work_directory),
        "HF_HUB_CACHE": hub_constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
        "STARTUP_TIME_PATH": str(time_path),
    }
    command = [sys.executable, "-c", _RUN_CODE, "run", str(video), "--out", tempfile.mkdtemp(dir=work_directory)]
    peak_kilobytes = 0
    start_time = time.monotonic()
    next_sample_time = start_time
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if time.monotonic() >= next_sample_time:
                peak_kilobytes = max(peak_kilobytes, measure_tree_kilobytes(process.pid))
                next_sample_time = time.monotonic() + MEMORY_SAMPLE_INTERVAL_SECONDS
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, f"trackbus run in {checkout}")
    return Measurement(float(time_path.read_text()) - start_time, time.monotonic() - start_time, peak_kilobytes / 1024)


def print_rows(label: str, baseline_runs: list[Measurement], current_runs: list[Measurement]) -> None:
    for index, quantity in enumerate(("seconds to the first frame", "seconds in total", "peak MB")):
        baseline = statistics.median(run[index] for run in baseline_runs)
        current = statistics.median(run[index] for run in current_runs)
        print_row(f"{label}: {quantity}", baseline, current, f"{current / baseline:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="a short video with people")
    parser.add_argument("baseline", type=Path, help="a checkout of the version to compare with")
    options = parser.parse_args()
    for model in (DEFAULT_DETECTOR, DEFAULT_SEGMENTER, WEIGHTS_MODEL):
        download_model(model)
    baseline_runs = []
    current_runs = []
    with tempfile.TemporaryDirectory() as baseline_directory, tempfile.TemporaryDirectory() as current_directory:
        for _ in range(1 + WARM_RUN_COUNT):
            baseline_runs.append(
                measure_run(options.baseline.resolve(), options.video.resolve(), Path(baseline_directory))
            )
            current_runs.append(measure_run(CHECKOUT, options.video.resolve(), Path(current_directory)))
    print_header(options.video.name, "Baseline", "This checkout", "Ratio")
    print_rows("First run", baseline_runs[:1], current_runs[:1])
    print_rows("Warm run", baseline_runs[1:], current_runs[1:])


if __name__ == "__main__":
    main()
