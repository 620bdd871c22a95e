"""`doctor`: checks a deployment, and prints a remedy for each failure."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from producers.config import CameraConfig
from producers.sources.base import SourceError
from producers.sources.network_camera import NetworkCamera
from trackbus import factory
from trackbus.cli.log_lines import sanitize_text
from trackbus.config.loader import Configuration
from trackbus.config.resolution import PipelineConfig, resolve_config
from trackbus.config.settings import Settings
from trackbus.runners.starvation import MIN_TRACKING_FPS
from trackbus.topology import ROLES, STAGES
from trackcore.errors import TrackbusError
from trackcore.models import registry
from trackcore.models.runtimes import has_cuda
from trackcore.vision.embeddings import STRIPE_FEATURES

_THREAD_COUNT = 16


class CheckFailedError(TrackbusError):
    pass


class _CheckResult(NamedTuple):
    is_passed: bool
    message: str


def run_checks(configuration: Configuration) -> int:
    """Prints a line for each check. Returns the exit code."""
    settings = configuration.settings
    network_checks: dict[str, Callable[[], str]] = {"configuration": partial(_check_configuration, configuration)}
    for name, camera in configuration.cameras.items():
        network_checks[f"camera {name}"] = partial(_check_camera, settings, name, camera)
    network_checks["broker"] = partial(_check_broker, settings)
    model_checks: dict[str, Callable[[], str]] = {
        f"{role} models": partial(_check_models, role, settings) for role in ROLES if STAGES[role].reads_images
    }
    model_checks["GPU"] = _check_gpu

    exit_code = 0
    for checks, thread_count in ((network_checks, _THREAD_COUNT), (model_checks, 1)):
        with ThreadPoolExecutor(thread_count) as pool:
            for name, result in zip(checks, pool.map(_run_check, checks.values()), strict=True):
                print(sanitize_text(f"{'ok ' if result.is_passed else 'FIX'} {name}: {result.message}"), flush=True)
                if not result.is_passed:
                    exit_code = 1
    return exit_code


def _run_check(check: Callable[[], str]) -> _CheckResult:
    try:
        return _CheckResult(is_passed=True, message=check())
    except Exception as error:
        return _CheckResult(is_passed=False, message=str(error) or repr(error))


def _check_configuration(configuration: Configuration) -> str:
    cameras = configuration.cameras
    for name, camera in cameras.items():
        if unknown_cameras := camera.travel.keys() - cameras.keys():
            origin = min(unknown_cameras)
            return f"{len(cameras)} cameras; {name} has a travel time from {origin!r}, which is not among them"
    return f"{len(cameras)} cameras"


def _check_camera(settings: Settings, name: str, camera: CameraConfig) -> str:
    source = factory.create_multiplexer(settings, {name: camera}, encoded=False).readers[name].source
    with contextlib.closing(
        source.read_connection() if isinstance(source, NetworkCamera) else source.read_frames()
    ) as frames:  # type: ignore[type-var]
        try:
            frame = next(frames)
        except SourceError as error:
            raise CheckFailedError(f"{error}. Check its address, password and network") from None
    fps = min(source.fps, camera.max_fps or source.fps)
    if fps < MIN_TRACKING_FPS:
        raise CheckFailedError(f"{fps:g} frames/s is too few to track; raise the camera's rate or max_fps")
    if frame.image is not None and source.live and np.asarray(frame.image).std() < 1:
        raise CheckFailedError("the image is blank; check the lens and the light")
    return f"{frame.width}x{frame.height} at {fps:.3g} frames/s"


def _check_broker(settings: Settings) -> str:
    """Changes nothing on the broker."""
    if not settings.bootstrap:
        return "none given, and `run` needs none"
    from trackbus.kafka.clients import KafkaClientFactory
    from trackbus.kafka.topic_admin import TopicAdmin
    from trackbus.kafka.topic_setup import check_cluster

    clients = KafkaClientFactory(settings)
    with TopicAdmin(clients, clients.connect_admin()) as topics:
        broker_count = len(topics.admin.describe_cluster()["brokers"])
        if (settings.replication or 1) > broker_count:
            raise CheckFailedError(
                f"replication is {settings.replication}, but there are {broker_count} brokers; lower it"
            )
        problems, warning = check_cluster(topics)
        if problems:
            raise CheckFailedError("; ".join(problems))
        worker_counts = ", ".join(f"{topics.count_workers(role)} {role}" for role in STAGES)
    summary = f"{broker_count} up, {len(topics.partitions)} topics; workers: {worker_counts}"
    return f"{summary}; {warning}" if warning else summary


def _check_models(role: str, settings: Settings) -> str:
    config = resolve_config(settings)
    factory.create_stage(role, config)
    # The stage does not expose its models, so they are loaded again. Those without a network have no description.
    descriptions = [
        f"{name} runs on {model.device_description}"
        for name, model in _load_models(role, config)
        if hasattr(model, "device_description")
    ]
    return "; ".join(["loaded", *descriptions])


def _load_models(role: str, config: PipelineConfig) -> Iterator[tuple[str, object]]:
    """Yield the name and the instance of each model that `role` uses."""
    detect = config.detect
    segmenter = None
    if role == "detect":
        segmenter = detect.segmenter
        if name := detect.detector:
            yield name, registry.load_detector(name, detect.requested_size, detect.score_threshold, detect.runtime)
        if name := detect.appearance:
            yield name, registry.load_embedding_extractor(name, detect.runtime)
        if detect.uses_default_reid:
            yield STRIPE_FEATURES, registry.load_default_reid_extractor(detect.runtime)
    elif role == "l1" and (rescue := config.l1.rescue) != "off":
        segmenter = config.l1.segmenter
        yield f"the rescue {rescue}", registry.load_mask_propagator(rescue, segmenter or "off")
    if segmenter:
        segmenter = factory.get_segmenter_name(config, segmenter)
        yield segmenter, registry.load_segmenter(segmenter, factory.get_segmenter_runtime(config))


def _check_gpu() -> str:
    if has_cuda():
        import torch

        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return f"{torch.cuda.get_device_name()}, {free_bytes >> 20} of {total_bytes >> 20} MB free"
    if shutil.which("nvidia-smi"):
        raise CheckFailedError(
            "there is an NVIDIA driver, but torch cannot use it; install a CUDA build of torch that suits it"
        )
    return "none, so models run on the CPU"
