"""Time and accuracy of `trackbus run` with default settings, against another checkout in the same run."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import av

from benchmarks.datasets import find_video_sequences, print_header, print_row
from trackbus import evaluation

UNCHANGING_SECONDS = 30
UNCHANGING_FPS = 25
CASE_NAMES = ("overhead", "unchanging", "shelf", "five")


class Case(NamedTuple):
    runs: list[list[Path]]  # the sources of each `trackbus run`
    sequences: list[Path]  # with ground truth
    site: Path | None = None  # the suite, if its cameras share IDs


class Measurement(NamedTuple):
    seconds: float  # from the start of each process to its exit
    processing_seconds: float  # according to the summaries, which exclude start-up
    accuracy: str


def write_unchanging_video(source: Path, path: Path) -> Path:
    """Repeat the first frame of `source`, with a keyframe every two seconds as a camera would send."""
    with av.open(source) as video:
        image = next(video.decode(video=0)).to_ndarray(format="rgb24")
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", UNCHANGING_FPS, {"g": str(2 * UNCHANGING_FPS), "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = image.shape[:2]
        for _ in range(UNCHANGING_SECONDS * UNCHANGING_FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    return path


def create_case(name: str, data_directory: Path, work_directory: Path) -> Case:
    if name == "overhead":
        return Case([[data_directory / "counting/overhead.mp4"]], [])
    if name == "unchanging":
        source = data_directory / "mot15/PETS09-S2L1/video.mp4"
        return Case([[write_unchanging_video(source, work_directory / "unchanging.mp4")]], [])
    if name == "shelf":
        site = data_directory / "multicam/Shelf"
        cameras = evaluation.find_sequences(site)
        return Case([cameras], cameras, site)
    sequences = find_video_sequences(data_directory)
    return Case([[sequence] for sequence in sequences], sequences)


def run_trackbus(checkout: Path, sources: list[Path], output_directory: Path) -> float:
    """Run the code in `checkout`. Return the seconds according to its summary."""
    command = [sys.executable, "-m", "trackbus", "run", *map(str, sources), "--format", "mot"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    summary = subprocess.check_output([*command, "--out", output_directory], cwd=checkout, env=environment, text=True)
    return float(re.findall(r" in ([\d.]+) s", summary.replace(",", ""))[0])


def count_ids(result_paths: list[Path]) -> int:
    return len({line.split(",")[1] for path in result_paths for line in path.read_text().splitlines()})


def measure_case(case: Case, checkout: Path, work_directory: Path) -> Measurement:
    start_time = time.perf_counter()
    output_directories = [work_directory / f"run-{index}" for index in range(len(case.runs))]
    processing_seconds = 0.0
    for sources, output_directory in zip(case.runs, output_directories, strict=True):
        processing_seconds += run_trackbus(checkout, sources, output_directory)
    seconds = time.perf_counter() - start_time

    results = [path.copy_into(work_directory) for directory in output_directories for path in directory.glob("*.txt")]
    if not case.sequences:
        return Measurement(seconds, processing_seconds, f"{count_ids(results)} tracks")
    scores = evaluation.score_sequences(case.sequences, work_directory)["all"]
    accuracy = f"HOTA {scores['HOTA']:.1f}"
    if case.site is not None:
        idf1 = evaluation.score_site(case.site, output_directories[0])["as published"]["IDF1"]
        person_count = count_ids(list(output_directories[0].glob("global/*.txt")))
        accuracy += f"; cross-camera IDF1 {idf1:.1f} with {person_count} IDs"
    return Measurement(seconds, processing_seconds, accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds the suites")
    parser.add_argument("baseline", type=Path, help="the checkout to compare with")
    parser.add_argument("--only", action="append", choices=CASE_NAMES, help="run only this case; repeatable")
    options = parser.parse_args()
    data_directory = options.data.resolve()
    checkouts = (options.baseline.resolve(), Path(__file__).resolve().parent.parent)

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        for index, checkout in enumerate(checkouts):  # so that no measurement includes a compilation or an export
            run_trackbus(checkout, [data_directory / "mot15/TUD-Stadtmitte"], work_directory / f"warm-up-{index}")
        print_header("Case", "Baseline, s", "Now, s", "Speed-up", "Without start-up", "Baseline's result", "Result now")
        for name in options.only or CASE_NAMES:
            case = create_case(name, data_directory, work_directory)
            baseline, current = (
                measure_case(case, checkout, work_directory / f"{name}-{index}")
                for index, checkout in enumerate(checkouts)
            )
            speedups = (baseline.seconds / current.seconds, baseline.processing_seconds / current.processing_seconds)
            print_row(name, baseline.seconds, current.seconds, *speedups, baseline.accuracy, current.accuracy)


if __name__ == "__main__":
    main()
