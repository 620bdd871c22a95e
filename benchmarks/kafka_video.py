"""Measures video on a broker that it starts on this machine: the workers' time, the bytes, and a producer's time."""

import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.datasets import parse_arguments, print_header, print_row
from benchmarks.decoding import time_decoding
from benchmarks.kafka_throughput import PARTITION_COUNT, get_send_and_read_times, measure_frame_rate
from benchmarks.pipeline import link_videos
from benchmarks.video import time_trackbus
from tests.support.camera_server import CameraServer
from tests.support.deployment import Deployment
from tests.support.kafka_server import KafkaServer
from tests.support.onnx_models import write_yolo_model
from tests.support.processes import Process, run_local
from trackbus.topology import ROLES, STAGES, TOPICS

_FURTHER_CAMERA_COUNT = 16
_WORKER_LAYOUTS = {
    "`detect` and `l1` apart": [("detect",), ("l1",), ("l2",), ("identity",)],
    "`detect l1` together": [("detect", "l1"), ("l2",), ("identity",)],
}
_CAMERA_ENCODING = "-c:v libx264 -preset veryfast -bf 0 -g 60 -b:v 4M"
_LIVE_CAMERA_COUNTS = (2, 4, 6)
_LIVE_SECONDS = 15


class VideoBenchmark:
    """Each `print_<name>` method prints one table."""

    def __init__(
        self, data_directory: Path, server: KafkaServer, log_directory: Path, release_directory: Path | None
    ) -> None:
        self._release_directory = release_directory
        self._data_directory = data_directory
        self._server = server
        self._log_directory = log_directory

    def _deploy_defaults(self, checkout: Path | None = None, **settings: Any) -> Deployment:
        """With the default segmenter and embeddings. Its processes run from `checkout`, if one is given."""
        deployment = Deployment(self._server.address, self._log_directory, partitions=PARTITION_COUNT, **settings)
        del deployment.settings["segmenter"], deployment.settings["appearance"]
        if checkout:
            deployment.use_checkout(checkout)
        return deployment

    def _get_variants(self) -> dict[str, Callable[..., Deployment]]:
        variants: dict[str, Callable[..., Deployment]] = {
            frame_format: partial(self._deploy_defaults, frame_format=frame_format)
            for frame_format in ("video", "jpeg")
        }
        if self._release_directory:
            variants["release"] = partial(self._deploy_defaults, self._release_directory)
        return variants

    def print_pixels(self) -> None:
        """Sends two 1080p videos as four cameras, with flow rescue and SAM in l1."""
        print_header("Frames as", "Stage", "ms a frame", "kB a frame in", "kB a frame out")
        sequences = [self._data_directory / "mot17" / name for name in ["MOT17-09", "MOT17-11"] * 2]
        for variant, deploy in self._get_variants().items():
            with deploy(wait=False) as deployment:
                deployment.start(
                    "produce", *(f"c{index}={path}" for index, path in enumerate(sequences))
                ).wait_for_success(600)
                frame_count = deployment.sum_offsets("frames")
                for role in ("detect", "l1", "l2"):
                    with deployment.start("worker", role):
                        frame_rate = measure_frame_rate(deployment, role, STAGES[role].input_topic, frame_count)
                    kilobytes_per_frame = [
                        self._server.get_topic_bytes(deployment.prefix + topic) / frame_count / 1000
                        for topic in (STAGES[role].input_topic, STAGES[role].routes.default_topic)
                    ]
                    print_row(variant, role, 1000 / frame_rate, *kilobytes_per_frame)

    def _start_workers(self, deployment: Deployment, layout: str) -> list[Process]:
        workers = [deployment.start("worker", *roles) for roles in _WORKER_LAYOUTS[layout]]
        return [worker.wait_until_ready() for worker in workers]

    def print_files(self) -> None:
        """Eight 1080p files through every stage, with a detector that costs nothing."""
        paths = link_videos(self._data_directory, self._log_directory)
        detector = write_yolo_model(self._log_directory / "detector.onnx", "yolov8")
        print_header("Eight 1080p files", "Frames/s", "CPU ms a frame in detect and l1")
        frame_count, decoding_seconds = time_decoding(paths, "NONE")
        print_row("Decoding alone", frame_count / decoding_seconds, "")
        local_seconds = time_trackbus(*paths, "--detector", detector, "--out", self._log_directory / "files")
        print_row("`trackbus run`", frame_count / local_seconds, "")
        for layout in _WORKER_LAYOUTS:
            with self._deploy_defaults(detector=detector) as deployment:
                image_workers = self._start_workers(deployment, layout)[:-2]
                start_cpu_seconds = _get_cpu_seconds(image_workers)
                start_time = time.monotonic()
                deployment.start("produce", *paths).wait_for_success(600)
                frame_rate = frame_count / (time.monotonic() - start_time)
                cpu_seconds = _get_cpu_seconds(image_workers) - start_cpu_seconds
                print_row(layout, frame_rate, 1000 * cpu_seconds / frame_count)

    def print_live(self) -> None:
        """1080p RTSP cameras at 30 frames/s through every stage, with a detector that costs nothing."""
        video_path = self._log_directory / "camera.mp4"
        source_path = self._data_directory / "mot17/MOT17-09/video.mp4"
        subprocess.run(["ffmpeg", "-v", "error", "-i", source_path, *_CAMERA_ENCODING.split(), video_path], check=True)
        detector = write_yolo_model(self._log_directory / "detector.onnx", "yolov8")
        print_header("Workers", "Cameras", "Tracked frames/s of each", "Median delay to L1, s")
        with CameraServer(self._log_directory, video_path=video_path) as camera_server:
            for camera_count, layout in itertools.product(_LIVE_CAMERA_COUNTS, _WORKER_LAYOUTS):
                with self._deploy_defaults(detector=detector) as deployment:
                    self._start_workers(deployment, layout)
                    reader = deployment.start_reader("tracks.l1", get_send_and_read_times)
                    deployment.start("produce", *(f"c{index}={camera_server.url}" for index in range(camera_count)))
                    time.sleep(_LIVE_SECONDS)  # until the frame rate limits have settled
                    start_index = len(reader.events)
                    time.sleep(_LIVE_SECONDS)
                    delays = [read_time - capture_time for capture_time, read_time in reader.events[start_index:]]
                frame_rate = len(delays) / _LIVE_SECONDS / camera_count
                print_row(layout, camera_count, frame_rate, f"{statistics.median(delays):.2f}")

    def print_bytes(self) -> None:
        """Sends MOT17-09 through all four workers, stops them, and sums the logs of every topic in kB."""
        sequence = self._data_directory / "mot17/MOT17-09"
        print_header(
            "Frames as", *TOPICS, *(f"state.{role}" for role in ROLES), "Times the video", "Tracks as in `run`"
        )
        for variant, deploy in self._get_variants().items():
            with deploy() as deployment:
                workers = [deployment.start("worker", role).wait_until_ready(600) for role in ROLES]
                deployment.start("produce", f"a={sequence}").wait_for_success(1200)
                tracks = deployment.start_reader("tracks")
                tracks.wait_for_events(1)
                deployment.wait_until_drained("identity")
                for worker in workers:
                    worker.stop()
                names = [*TOPICS, *map(deployment.topics.get_state_topic, ROLES)]
                byte_counts = [self._server.get_topic_bytes(deployment.prefix + name) for name in names]
                ratio = sum(byte_counts) / (sequence / "video.mp4").stat().st_size
                is_same = list(map(_select_track_columns, tracks.select_events())) == self._run_locally(
                    deployment, sequence
                )
                print_row(
                    variant, *(round(count / 1000) for count in byte_counts), f"{ratio:.2f}", "yes" if is_same else "no"
                )

    def _run_locally(self, deployment: Deployment, sequence: Path) -> list[list[object]]:
        """Returns the tracks of `trackbus run` from the deployment's checkout."""
        directory = self._log_directory / deployment.prefix
        variables = deployment.environment_overrides
        run_local(f"a={sequence}", "--detector", "recorded", "--out", directory, timeout=1200, **variables)
        return [_select_track_columns(json.loads(line)) for line in (directory / "a.jsonl").read_text().splitlines()]

    def print_producer(self) -> None:
        """Measures a producer's CPU time on MOT17-09: alone, and for each of 16 further cameras."""
        print_header("Frames as", "CPU s, one camera", "CPU s, each further camera", "ms a frame")
        sequence = self._data_directory / "mot17/MOT17-09"
        for variant, deploy in self._get_variants().items():
            cpu_seconds = []
            for camera_count in (1, 1 + _FURTHER_CAMERA_COUNT):
                with deploy(wait=False) as deployment:
                    start_seconds = _get_child_cpu_seconds()
                    deployment.start(
                        "produce", *(f"c{index}={sequence}" for index in range(camera_count))
                    ).wait_for_success(1200)
                    cpu_seconds.append(_get_child_cpu_seconds() - start_seconds)
                    frames_per_camera = deployment.sum_offsets("frames") / camera_count - 1
            camera_seconds = (cpu_seconds[1] - cpu_seconds[0]) / _FURTHER_CAMERA_COUNT
            cells = (cpu_seconds[0], camera_seconds, 1000 * camera_seconds / frames_per_camera)
            print_row(variant, *(f"{cell:.2f}" for cell in cells))


def _get_cpu_seconds(processes: list[Process]) -> float:
    samples = [sample for process in processes for sample in process.get_samples("process_cpu_seconds_total")]
    return sum(sample.value for sample in samples)


def _get_child_cpu_seconds() -> float:
    """Of the subprocesses that have exited."""
    times = os.times()
    return times.children_user + times.children_system


def _select_track_columns(event: dict[str, Any]) -> list[object]:
    return [event[name] for name in ("number", "ids", "boxes", "scores", "origins")]


def main() -> None:
    table_names = ("pixels", "files", "live", "bytes", "producer")
    options = parse_arguments(__doc__, table_names, has_release=True)
    with tempfile.TemporaryDirectory() as directory, KafkaServer(directory) as server:
        benchmark = VideoBenchmark(options.data, server, Path(directory), options.release)
        for table_name in options.only or table_names:
            getattr(benchmark, f"print_{table_name}")()


if __name__ == "__main__":
    main()
