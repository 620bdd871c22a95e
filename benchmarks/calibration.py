"""`trackbus calibrate` on real sites, against their true calibration: the tables of docs/calibration.md.

A site without recorded detections runs the default detector three times, so --only names the sites.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import cv2
import numpy as np

from benchmarks.datasets import parse_arguments, print_header, print_row
from producers.sources.mot_sequence import SequenceInfo
from trackbus.evaluation import find_sequences, score_site

SITES = ("EPFL-lab6", "WILDTRACK", "CMC2", "Shelf")
UNRELATED_SUITES = ("mot17", "mot15")
LATE_START_SECONDS = 4


def run_trackbus(*arguments: object, check: bool = True) -> str:
    command = [sys.executable, "-m", "trackbus", *map(str, arguments)]
    return subprocess.run(command, check=check, capture_output=True, text=True).stdout


def link_without_homography(sequence: Path, directory: Path) -> Path:
    directory.mkdir(parents=True)
    for path in sequence.iterdir():
        if path.name != "homography.txt":
            (directory / path.name).symlink_to(path.resolve())
    return directory


def copy_with_late_start(sequence: Path, directory: Path) -> Path:
    """The detections of `sequence` without their first LATE_START_SECONDS."""
    detections = np.loadtxt(sequence / "det/det.txt", delimiter=",")
    detections[:, 0] -= round(LATE_START_SECONDS * SequenceInfo(sequence).fps)
    (directory / "det").mkdir(parents=True)
    (directory / "seqinfo.ini").write_bytes((sequence / "seqinfo.ini").read_bytes())
    np.savetxt(directory / "det/det.txt", detections[detections[:, 0] >= 1], fmt="%g", delimiter=",")
    return directory


def read_cameras(directory: Path) -> list[dict]:
    return list(tomllib.loads((directory / "site.toml").read_text())["cameras"].values())


def measure_idf1(site: Path, output_directory: Path, *arguments: object) -> float:
    run_trackbus("run", *arguments, "--format", "mot", "--out", output_directory)
    return score_site(site, output_directory)["as published"]["IDF1"]


def measure_ground_error(sequences: list[Path], cameras: list[dict]) -> float:
    """The median distance in metres between estimated and true ground positions, after the best similarity."""
    true_points = []
    estimated_points = []
    for sequence, camera in zip(sequences, cameras, strict=True):
        if "homography" in camera:
            left, top, width, height = np.loadtxt(sequence / "gt/gt.txt", delimiter=",")[:, 2:6].T
            feet = np.column_stack([left + width / 2, top + height])[None]
            true_points.append(cv2.perspectiveTransform(feet, np.loadtxt(sequence / "homography.txt"))[0])
            estimated_points.append(cv2.perspectiveTransform(feet, np.array(camera["homography"]))[0])
    estimated = np.concatenate(estimated_points) @ (1, 1j)
    # The true ground's axes may have either handedness.
    candidates = [np.concatenate(true_points) @ (1, y_axis) for y_axis in (1j, -1j)]
    return min(np.median(np.abs(np.polyval(np.polyfit(true, estimated, 1), true) - estimated)) for true in candidates)


def print_site_row(site: Path, directory: Path) -> None:
    sequences = find_sequences(site)
    flags = ["--detector", "recorded"] if (sequences[0] / "det").exists() else []
    sources = [link_without_homography(sequence, directory / "sources" / sequence.name) for sequence in sequences]
    run_trackbus("calibrate", *sources, *flags, "--out", directory / "site")
    cameras = read_cameras(directory / "site")
    recovered_offset = "-"
    if flags:
        late_source = copy_with_late_start(sequences[1], directory / "late-source")
        run_trackbus("calibrate", sources[0], late_source, *sources[2:], *flags, "--out", directory / "late")
        late_offset, offset = (
            tables[1].get("time_offset", 0) - tables[0].get("time_offset", 0)
            for tables in (read_cameras(directory / "late"), cameras)
        )
        recovered_offset = f"{late_offset - offset:.2f}"
    print_row(
        site.name,
        f"{sum('homography' in camera for camera in cameras)} of {len(cameras)}",
        f"{measure_ground_error(sequences, cameras):.2f}",
        recovered_offset,
        measure_idf1(site, directory / "calibrated", "--config", directory / "site/site.toml"),
        measure_idf1(site, directory / "true", *sequences, *flags),
    )


def print_unrelated_row(data_directory: Path, directory: Path) -> None:
    sequences = [sequence for suite in UNRELATED_SUITES for sequence in find_sequences(data_directory / suite)]
    flags = ["--detector", "recorded", "--rescue", "off", "--appearance", "colour"]
    report = run_trackbus("calibrate", *sequences, *flags, "--out", directory, check=False)
    print_header("Unrelated videos", "Reported as not calibrated", "Overlaps", "Travel times")
    print_row(len(sequences), report.count("no homography"), report.count(" overlaps "), report.count("travel from"))


def main() -> None:
    arguments = parse_arguments(__doc__, [*SITES, "unrelated"])
    selected = arguments.only or [*SITES, "unrelated"]
    print_header(
        "Site", "Cameras", "Ground error, m", f"A {LATE_START_SECONDS} s offset", "IDF1", "IDF1, true calibration"
    )
    with tempfile.TemporaryDirectory() as directory:
        for name in SITES:
            if name in selected:
                print_site_row(arguments.data / "multicam" / name, Path(directory) / name)
        if "unrelated" in selected:
            print_unrelated_row(arguments.data, Path(directory) / "unrelated")


if __name__ == "__main__":
    main()
