"""The frame rate of `trackbus run` on eight 1080p files with a detector that costs nothing, against PyAV's decoding."""

import contextlib
import itertools
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import av

from benchmarks.datasets import find_video_sequences, parse_arguments, print_header, print_row
from benchmarks.video import parse_summary
from tests.support.onnx_models import write_yolo_model

FILE_COUNT = 8
REPEAT_COUNT = 5
_VIDEO_HEIGHT = 1080
_SLICE_SECONDS = (0.2, 0.2, 0.3)  # for the three columns, so that they finish at about the same time


def link_videos(data_directory: Path, work_directory: Path) -> list[Path]:
    """Return FILE_COUNT links that cycle through the 1080p videos. Without their directories, they have no gmc.txt."""
    paths = []
    for sequence in find_video_sequences(data_directory):
        with av.open(sequence / "video.mp4") as video:
            if video.streams.video[0].codec_context.height == _VIDEO_HEIGHT:
                paths.append((sequence / "video.mp4").resolve())
    links = [work_directory / f"camera{index}.mp4" for index in range(FILE_COUNT)]
    for link, path in zip(links, itertools.cycle(paths), strict=False):
        link.symlink_to(path)
    return links


@dataclass
class _Contender:
    process: subprocess.Popen[str]
    slice_seconds: float
    slices: list[tuple[float, float]] = field(default_factory=list)  # the start and end times of its turns
    frames_per_second: float | None = None  # of its own running time, once it has finished

    def run_slice(self) -> None:
        assert self.process.stdout is not None
        start_time = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        is_finished, _, _ = select.select([self.process.stdout], [], [], self.slice_seconds)
        end_time = time.perf_counter()
        self.slices.append((start_time, end_time))
        if is_finished:
            frame_count, seconds = parse_summary(self.process.communicate()[0])
            first_frame_time = end_time - seconds
            running_seconds = sum(max(end - max(start, first_frame_time), 0) for start, end in self.slices)
            self.frames_per_second = frame_count / running_seconds
        else:
            self.process.send_signal(signal.SIGSTOP)


def measure_frame_rates(commands: list[list[object]]) -> list[float]:
    """Run Python modules in turns of _SLICE_SECONDS, so that changes in a shared machine's speed affect all alike."""
    with contextlib.ExitStack() as exit_stack:
        contenders = []
        for command, slice_seconds in zip(commands, _SLICE_SECONDS, strict=True):
            process = subprocess.Popen([sys.executable, "-m", *map(str, command)], stdout=subprocess.PIPE, text=True)
            exit_stack.callback(process.kill)
            process.send_signal(signal.SIGSTOP)
            contenders.append(_Contender(process, slice_seconds))
        while unfinished := [contender for contender in contenders if contender.frames_per_second is None]:
            for contender in unfinished:
                contender.run_slice()
    return [contender.frames_per_second or 0 for contender in contenders]


def print_frame_rates(label: str, pyav_rate: float, threaded_rate: float, trackbus_rate: float) -> None:
    """The ratio is to the faster PyAV."""
    print_row(label, pyav_rate, threaded_rate, trackbus_rate, f"{trackbus_rate / max(pyav_rate, threaded_rate):.0%}")


def main() -> None:
    options = parse_arguments(__doc__)
    print_header(f"Frames/s on {os.process_cpu_count()} cores", "PyAV", "PyAV with frame threads", "trackbus", "Ratio")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        paths = link_videos(options.data, work_directory)
        detector = write_yolo_model(work_directory / "detector.onnx", "yolov8")
        for run_index in range(REPEAT_COUNT):
            commands: list[list[object]] = [
                ["benchmarks.decoding", "NONE", *paths],
                ["benchmarks.decoding", "AUTO", *paths],
                ["trackbus", "run", *paths, "--detector", detector, "--out", work_directory / f"{run_index}"],
            ]
            rows.append(measure_frame_rates(commands))
            print_frame_rates(f"run {run_index + 1}", *rows[-1])
    print_frame_rates("median", *map(statistics.median, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
