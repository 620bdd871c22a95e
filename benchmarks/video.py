"""Throughput from a video file to tracks, against a typical hand-written loop and against decoding alone."""

import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from scipy.special import expit, logit

from benchmarks.datasets import find_video_sequences, parse_arguments, print_header, print_row
from consumers.config import DetectConfig
from producers.sources.mot_sequence import SequenceInfo
from producers.sources.text_tables import read_table
from trackbus import evaluation
from trackbus.config.settings import Settings
from trackcore.arrays import Array
from trackcore.models.transformers_detector import TransformersDetector
from trackcore.scores import CONFIDENT_SCORE, MIN_SCORE

FRAME_COUNT = 80  # from the start of each video
REPEAT_COUNT = 3


def write_truncated_sequence(sequence: Path, directory: Path) -> Path:
    """Copy only the video and the ground truth, so that camera motion is estimated too."""
    (directory / "gt").mkdir(parents=True)
    (directory / "video.mp4").symlink_to((sequence / "video.mp4").resolve())
    sequence_info = (sequence / "seqinfo.ini").read_text()
    (directory / "seqinfo.ini").write_text(re.sub(r"seqLength=\d+", f"seqLength={FRAME_COUNT}", sequence_info))
    ground_truth = read_table(sequence / "gt/gt.txt", 8)
    np.savetxt(directory / "gt/gt.txt", ground_truth[ground_truth[:, 0] <= FRAME_COUNT], "%.10g", ",")
    return directory


def parse_summary(summary: str) -> tuple[int, float]:
    """Return the frame count and the seconds in the summary of `trackbus run`, which excludes start-up."""
    frame_count, frames_per_second = re.findall(r"([\d.]+) frames[ /]", summary.replace(",", ""))[:2]
    return int(frame_count), int(frame_count) / float(frames_per_second)


def time_trackbus(*arguments: object) -> float:
    """Return the seconds of `trackbus run` according to its summary."""
    summary = subprocess.check_output([sys.executable, "-m", "trackbus", "run", *map(str, arguments)], text=True)
    return parse_summary(summary)[1]


def time_baseline_loop(sequences: list[Path], output_directory: Path) -> float:
    """Return the seconds of transformers plus roboflow/trackers, without loading the model."""
    import supervision
    import torch
    from trackers import ByteTrackTracker
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    settings = Settings()
    processor = AutoImageProcessor.from_pretrained(settings.detector)
    model = AutoModelForObjectDetection.from_pretrained(settings.detector).eval()
    # The baseline gets the fixed input size and the score calibration of trackbus.
    detector = TransformersDetector(settings.detector, DetectConfig.input_size)
    logit_shift = logit(CONFIDENT_SCORE) - logit(detector.score_threshold)
    (person_class_id,) = detector.get_class_ids(["person"])

    def detect_people(frame: av.VideoFrame) -> supervision.Detections:
        width, height = detector.get_input_size(frame.width, frame.height)
        image = frame.to_ndarray(format="rgb24")
        inputs = processor(image, size={"height": height, "width": width}, return_tensors="pt")
        (result,) = processor.post_process_object_detection(model(**inputs), 0, [(frame.height, frame.width)])
        scores = expit(logit(result["scores"].numpy()) + logit_shift)
        is_person = (result["labels"].numpy() == person_class_id) & (scores >= MIN_SCORE)
        return supervision.Detections(result["boxes"].numpy()[is_person], confidence=scores[is_person])

    output_directory.mkdir()
    start_time = time.perf_counter()
    for sequence in sequences:
        tracker = ByteTrackTracker(frame_rate=SequenceInfo(sequence).fps)
        lines = []
        with av.open(sequence / "video.mp4") as video, torch.inference_mode():
            for frame_number, frame in enumerate(itertools.islice(video.decode(video=0), FRAME_COUNT), start=1):
                tracks = tracker.update(detect_people(frame))
                for track_id, (left, top, right, bottom) in zip(tracks.tracker_id, tracks.xyxy, strict=True):
                    if track_id >= 0:
                        lines.append(f"{frame_number},{track_id + 1},{left},{top},{right - left},{bottom - top}\n")
        (output_directory / f"{sequence.name}.txt").write_text("".join(lines))
    return time.perf_counter() - start_time


def print_loop_table(sequences: list[Path], work_directory: Path) -> None:
    truncated = [write_truncated_sequence(sequence, work_directory / sequence.name) for sequence in sequences]
    (work_directory / "trackbus").mkdir()
    trackbus_seconds = 0.0
    for sequence in truncated:
        trackbus_seconds += time_trackbus(sequence, "--format", "mot", "--out", work_directory / "run")
        (work_directory / "run" / f"{sequence.name}.txt").move_into(work_directory / "trackbus")
    seconds_by_name = {
        "loop": time_baseline_loop(truncated, work_directory / "loop"),
        "trackbus": trackbus_seconds,
    }
    print_header(f"First {FRAME_COUNT} frames of each video", "Frames/s", "Ratio", "HOTA", "IDF1", "MOTA")
    for name, seconds in seconds_by_name.items():
        metrics = evaluation.score_sequences(truncated, work_directory / name)["all"]
        frames_per_second = f"{FRAME_COUNT * len(truncated) / seconds:.2f}"
        speedup = seconds_by_name["loop"] / seconds
        print_row(name, frames_per_second, speedup, metrics["HOTA"], metrics["IDF1"], metrics["MOTA"])


def time_decoding(path: Path, thread_type: str) -> float:
    start_time = time.perf_counter()
    with av.open(path) as video:
        video.streams.video[0].codec_context.thread_type = thread_type
        for frame in video.decode(video=0):
            frame.to_ndarray(format="rgb24")
    return time.perf_counter() - start_time


def _time_decoders_and_trackbus(sequence: Path, output_directory: Path) -> list[float]:
    return [
        time_decoding(sequence / "video.mp4", "SLICE"),
        time_decoding(sequence / "video.mp4", "AUTO"),
        time_trackbus(sequence, "--detector", "recorded", "--rescue", "off", "--out", output_directory),
    ]


def _print_decoding_row(name: str, frame_count: int, seconds: Array) -> None:
    pyav_seconds, threaded_seconds, trackbus_seconds = seconds
    frame_rates = (frame_count / seconds).round().astype(int)
    fastest_seconds = min(pyav_seconds, threaded_seconds)
    print_row(name, *frame_rates, f"{pyav_seconds / trackbus_seconds:.0%}", f"{fastest_seconds / trackbus_seconds:.0%}")


def print_decoding_table(sequences: list[Path], work_directory: Path) -> None:
    print_header("Frames/s", "PyAV", "PyAV with frame threads", "trackbus", "Share of PyAV", "Share of the faster")
    total_seconds = np.zeros(3)
    total_frame_count = 0
    for sequence in sequences:
        output_directories = [work_directory / f"{sequence.name}-{index}" for index in range(REPEAT_COUNT)]
        seconds = np.min([_time_decoders_and_trackbus(sequence, path) for path in output_directories], axis=0)
        frame_count = SequenceInfo(sequence).length
        _print_decoding_row(sequence.name, frame_count, seconds)
        total_seconds += seconds
        total_frame_count += frame_count
    _print_decoding_row("all", total_frame_count, total_seconds)


TABLES = {"loop": print_loop_table, "decoding": print_decoding_table}

if __name__ == "__main__":
    options = parse_arguments(__doc__, TABLES)
    for table_name in options.only or TABLES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            TABLES[table_name](find_video_sequences(options.data), Path(temporary_directory))
