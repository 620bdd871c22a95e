"""Measures workers on a broker that it starts on this machine: throughput, delay and growth, without images."""

import gc
import itertools
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from prometheus_client import generate_latest

from benchmarks.datasets import create_stages, parse_arguments, print_header, print_row, read_frames
from monitoring.metrics import Metrics
from schemas.codec import encode
from schemas.events import Detections, Frame, get_header_fields
from tests.support.deployment import Deployment
from tests.support.kafka_server import KafkaServer
from tests.support.processes import Process, wait_until
from trackbus import evaluation
from trackbus.kafka.clients import closing
from trackbus.topology import STAGES

PARTITION_COUNT = 12
RUN_COUNT = 3
FPS = 30
BOX_ROLES = ("l1", "l2")
_TIMESTAMP_DECODER = msgspec.msgpack.Decoder(msgspec.defstruct("Timestamped", [("time", float)]))


def load_detections_without_images(sequence: Path) -> list[Any]:
    frames = [msgspec.structs.replace(event, image=None) for event in read_frames(sequence) if isinstance(event, Frame)]
    return create_stages("detect")[0].process([*frames])


def measure_frame_rate(deployment: Deployment, group: str, topic: str, frame_count: int) -> float:
    """Returns the frames a second at which a group consumes a backlog, from 10% to 90% of its committed offsets."""
    end_offset_sum = deployment.sum_offsets(topic)

    def get_progress() -> float:
        return sum(deployment.topics.fetch_committed_offsets(group).values()) / end_offset_sum

    def wait_for_progress(ratio: float) -> tuple[float, float]:
        wait_until(lambda: get_progress() >= ratio, 240, poll_interval=0.2)
        return get_progress(), time.monotonic()

    start_progress, start_time = wait_for_progress(0.1)
    end_progress, end_time = wait_for_progress(0.9)
    if group in STAGES:  # the next stage needs the whole output
        wait_for_progress(1)
    return frame_count * (end_progress - start_progress) / (end_time - start_time)


def get_send_and_read_times(record: Any) -> tuple[float, float]:
    return _TIMESTAMP_DECODER.decode(record.value).time, time.time()


def time_call(function: Callable[[], object]) -> float:
    """Returns the seconds that one call takes."""
    return min(timeit.repeat(function, number=20, repeat=5)) / 20


class KafkaBenchmark:
    """Each `print_<name>` method prints one table."""

    def __init__(self, data_directory: Path, server: KafkaServer, log_directory: Path) -> None:
        self._data_directory = data_directory
        self._server = server
        self._log_directory = log_directory

    @cached_property
    def _sequences(self) -> list[list[Any]]:
        return list(map(load_detections_without_images, evaluation.find_sequences(self._data_directory / "mot17")))

    def _deploy(self, **settings: Any) -> Deployment:
        return Deployment(
            self._server.address, self._log_directory, partitions=PARTITION_COUNT, segmenter="off", **settings
        )

    def _generate_events(self, camera_count: int, event_count: int) -> Iterator[Detections]:
        """Each camera plays a MOT17 sequence forwards and backwards, from its own start index."""
        for event_index in range(event_count):
            frame_number = event_index // camera_count + 1
            camera_index = event_index % camera_count
            sequence = self._sequences[camera_index % len(self._sequences)]
            last_index = len(sequence) - 1
            event = sequence[abs((frame_number + 37 * camera_index) % (2 * last_index) - last_index)]
            yield msgspec.structs.replace(
                event, camera=f"c{camera_index}", frame_number=frame_number, time=frame_number / FPS, fps=float(FPS)
            )

    def measure_rates(
        self, camera_count: int, frame_count: int, *copy_variants: str, checkout: Path | None = None
    ) -> dict[str, list[float]]:
        """Returns for each role the frames a second on a backlog: of its worker, then of each variant of copy loop."""
        rates = {}
        with self._deploy(pixel_retention=3600) as deployment:
            if checkout:
                deployment.use_checkout(checkout)
            deployment.send_events("detections", self._generate_events(camera_count, frame_count))
            for role in BOX_ROLES:
                copy_rates = [self._measure_copy(deployment, role, variant, frame_count) for variant in copy_variants]
                with deployment.start("worker", role):
                    rates[role] = [
                        measure_frame_rate(deployment, role, STAGES[role].input_topic, frame_count),
                        *copy_rates,
                    ]
        return rates

    def _measure_copy(self, deployment: Deployment, role: str, variant: str, frame_count: int) -> float:
        group = f"{variant}.{role}"
        target_topic = deployment.topics.get_group_id(group)  # the copy loop uses it as its group ID too
        deployment.admin.create_topics({target_topic: {"num_partitions": PARTITION_COUNT, "replication_factor": 1}})
        commit_interval = deployment.client_factory.settings.commit_interval
        arguments = [
            self._server.address,
            deployment.prefix + STAGES[role].input_topic,
            target_topic,
            commit_interval,
            variant,
        ]
        with Process([sys.executable, "-m", "benchmarks.copy_loop", *arguments], self._log_directory / "copy.log"):
            return measure_frame_rate(deployment, group, STAGES[role].input_topic, frame_count)

    def print_throughput(self) -> None:
        self.measure_rates(100, 50_000, "bare")  # warms up the broker's JIT compiler
        print_header("Worker", "Frames/s", "Bare copy", "Share", "Tuned copy", "Share")
        runs = [self.measure_rates(100, 100_000, "bare", "tuned") for _ in range(RUN_COUNT)]
        for role in BOX_ROLES:
            worker_rate, *copy_rates = np.median([rates[role] for rates in runs], axis=0)
            cells = [(round(copy_rate), f"{worker_rate / copy_rate:.0%}") for copy_rate in copy_rates]
            print_row(role, round(worker_rate), *itertools.chain(*cells))

    def print_growth(self) -> None:
        """The two camera counts alternate on equal backlogs, so that background load affects both."""
        print_header("µs a frame", "100 cameras", "1,000 cameras", "Growth of the median")
        runs = [[self.measure_rates(camera_count, 200_000) for camera_count in (100, 1000)] for _ in range(RUN_COUNT)]
        for role in BOX_ROLES:
            microseconds = np.transpose([[1e6 / rates[role][0] for rates in run] for run in runs])
            cells = [", ".join(f"{value:.0f}" for value in values) for values in microseconds]
            print_row(role, *cells, f"{np.median(microseconds[1]) / np.median(microseconds[0]) - 1:.0%}")

    def print_million(self) -> None:
        """Runs both workers at once, on a million frames of 100 cameras."""
        print_header("Frames", "Frames/s through both", "l1 MB", "l2 MB", "l1 snapshot kB", "l2 snapshot kB")
        camera_count = 100
        with self._deploy(pixel_retention=3600) as deployment:
            deployment.send_events("detections", self._generate_events(camera_count, 1_000_000))
            workers = deployment.start_workers(*BOX_ROLES)

            def get_frame_count() -> float:
                return workers[1].get_metric("frames_received_total")

            for target_count in range(200_000, 1_000_001, 200_000):
                start_time = time.monotonic()
                start_count = get_frame_count()
                wait_until(lambda target_count=target_count: get_frame_count() >= target_count, 600, poll_interval=1)
                frame_rate = (get_frame_count() - start_count) / (time.monotonic() - start_time)
                megabytes = [worker.resident_megabytes for worker in workers]
                snapshot_kilobytes = [worker.get_metric("snapshot_bytes") / camera_count / 1000 for worker in workers]
                print_row(target_count, round(frame_rate), *megabytes, *snapshot_kilobytes)

    def print_delay(self, camera_count: int = 16, duration_seconds: int = 30) -> None:
        """Measures from a frame's publication on `frames`, through three workers, to a read_committed consumer."""
        with self._deploy() as deployment, closing(deployment.client_factory.create_producer(linger_ms=2)) as producer:
            deployment.start_workers("detect", "l1", "l2")
            readers = {
                topic: deployment.start_reader(topic, get_send_and_read_times) for topic in ("tracks.l1", "tracks")
            }
            # Preparing them takes seconds, after which the late frames would be sent in one burst.
            events = list(self._generate_events(camera_count, FPS * duration_seconds * camera_count))
            gc.freeze()  # keeps this process's collection pauses out of the result
            start_time = time.time() + 2
            for index, event in enumerate(events):
                time.sleep(max(0, start_time + index / FPS / camera_count - time.time()))
                fields = get_header_fields(event) | {"time": time.time(), "live": True}
                frame = Frame(**fields, motion=event.motion, recorded=event.boxes)
                producer.send(f"{deployment.prefix}frames", encode(frame), frame.camera.encode())
            time.sleep(3)
            print_header("Topic", "Frames", "p50 ms", "p99 ms")
            for topic, reader in readers.items():
                delays_ms = [
                    1000 * (read_time - send_time)
                    for send_time, read_time in reader.events
                    if 3 < send_time - start_time < duration_seconds - 2
                ]
                print_row(topic, len(delays_ms), *np.percentile(delays_ms, [50, 99]).round())

    def print_metrics(self) -> None:
        """Measures, in one process, what an l1 worker spends on counters, histograms and a scrape."""
        (stage,) = create_stages("l1", pixels=False)
        metrics = Metrics()
        metrics.add_sources(stage)
        events = [msgspec.structs.replace(event, live=True) for event in self._generate_events(100, 500)]
        outputs = stage.process([*events])
        counters = stage.metric_values["c0"]
        counter_names = list(counters)

        def increment_counters() -> None:
            for name in counter_names:
                counters[name] += 1

        frame_rate = self.measure_rates(100, 100_000)["l1"][0]
        histogram_seconds = time_call(lambda: metrics.record_batch("l1", len(events), 0.05))
        histogram_seconds += time_call(lambda: metrics.record_outputs("l1", outputs, 0.05))
        time_ratios = {
            "counts": time_call(increment_counters) * frame_rate,
            "histograms": histogram_seconds / len(events) * frame_rate,
            "a scrape every 5 s": time_call(lambda: generate_latest(metrics.registry)) / 5,
        }
        print_header("Share of a busy l1 worker's time", *time_ratios)
        print_row(f"{round(frame_rate)} frames/s", *(f"{ratio:.1%}" for ratio in time_ratios.values()))


def main() -> None:
    table_names = ("throughput", "growth", "delay", "million", "metrics")
    options = parse_arguments(__doc__, table_names)
    with tempfile.TemporaryDirectory() as directory, KafkaServer(directory) as server:
        benchmark = KafkaBenchmark(options.data, server, Path(directory))
        for table_name in options.only or table_names:
            getattr(benchmark, f"print_{table_name}")()


if __name__ == "__main__":
    main()
