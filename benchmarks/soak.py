"""Ten minutes of three RTSP cameras on a detector limited to 10 frames a second, in both runners at once."""

import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.datasets import print_header, print_row
from tests.support.camera_server import CameraServer
from tests.support.deployment import Deployment
from tests.support.kafka_server import KafkaServer
from tests.support.onnx_models import write_yolo_model
from tests.support.processes import SLOW_TRACKBUS_COMMAND, Process

DETECTOR_SECONDS_PER_FRAME = 0.1
DURATION_MINUTES = 10


class RunnerMonitor:
    """Samples one runner: the delay reported by `l1_process`, and the memory of all its `processes`."""

    def __init__(self, l1_process: Process, processes: list[Process]) -> None:
        self._l1_process = l1_process
        self._processes = processes
        self._delay_sum = 0.0
        self._delay_count = 0.0

    def sample_cells(self) -> tuple[str, float]:
        """Returns the mean delay in seconds since the last call, and the resident memory in MB."""
        delay_sum = self._l1_process.get_metric("delay_seconds_sum", stage="l1")
        delay_count = self._l1_process.get_metric("delay_seconds_count", stage="l1")
        mean_delay = (delay_sum - self._delay_sum) / (delay_count - self._delay_count)
        self._delay_sum = delay_sum
        self._delay_count = delay_count
        return f"{mean_delay:.2f}", sum(process.resident_megabytes for process in self._processes)


def run_soak_test(stack: contextlib.ExitStack) -> None:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    camera_url = stack.enter_context(CameraServer(directory)).url
    sources = [f"{camera}={camera_url}" for camera in "abc"]
    detector_path = write_yolo_model(directory / "detector.onnx", "yolov8")
    kafka_server = stack.enter_context(KafkaServer(directory))
    deployment = stack.enter_context(Deployment(kafka_server.address, directory, detector=detector_path))

    local_process = deployment.start(
        "run", *sources, "--out", directory, program=SLOW_TRACKBUS_COMMAND, SLOW_SECONDS=str(DETECTOR_SECONDS_PER_FRAME)
    )
    kafka_processes = deployment.start_workers("l1", "l2", "identity")
    kafka_processes.append(deployment.start_slow_worker("detect", DETECTOR_SECONDS_PER_FRAME).wait_until_ready())
    kafka_processes.append(deployment.start("produce", *sources))
    local_monitor = RunnerMonitor(local_process.wait_until_ready(), [local_process])
    kafka_monitor = RunnerMonitor(kafka_processes[0], kafka_processes)

    print_header("Minute", "Local: mean delay to L1, s", "MB", "Kafka: mean delay to L1, s", "MB, five processes")
    for minute in range(1, DURATION_MINUTES + 1):
        time.sleep(60)
        print_row(minute, *local_monitor.sample_cells(), *kafka_monitor.sample_cells())


if __name__ == "__main__":
    with contextlib.ExitStack() as exit_stack:
        run_soak_test(exit_stack)
