"""From resolved configuration to stages, sources and sinks. Each role imports only what it needs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from consumers.stage import CameraStage, SiteStage, Stage
from producers.config import CameraConfig
from trackbus.config.settings import Settings

if TYPE_CHECKING:
    from consumers.sinks.base import Sink
    from consumers.sinks.output_directory import OutputDirectory
    from producers.multiplexer import SourceMultiplexer
    from trackbus.config.resolution import PipelineConfig

log = logging.getLogger("trackbus")


def _resolve_max_size(settings: Settings) -> int:
    """Only adaptive detection, with its tiles and windows, can use more than 1080p."""
    is_adaptive = settings.detect_size == "auto" and settings.detect_every in (None, "auto")
    return settings.max_size or (3840 if is_adaptive and settings.detector != "recorded" else 1920)


def create_multiplexer(settings: Settings, cameras: dict[str, CameraConfig], encoded: bool) -> SourceMultiplexer:
    """With `encoded`, images come as packets or JPEGs, ready for Kafka."""
    from producers.multiplexer import SourceConfig, SourceMultiplexer
    from trackcore.scores import compute_min_raw_score

    if not settings.identity and any(
        camera.lines or camera.zones or camera.ground_zones for camera in cameras.values()
    ):
        log.warning("lines and zones are counted by global ID, so nothing is counted with --no-identity")
    is_recorded = settings.detector == "recorded"
    jpeg_quality = settings.jpeg_quality if encoded else None
    sends_video = encoded and settings.frame_format == "video"
    max_size = _resolve_max_size(settings)
    config = SourceConfig(is_recorded, max_size, settings.site, settings.image_fps, jpeg_quality, sends_video)
    min_score = compute_min_raw_score(settings.sure_score)
    config = replace(config, min_score=min_score, detections_first_frame=settings.detections_first_frame)
    return SourceMultiplexer(cameras, config)


def create_stage(role: str, config: PipelineConfig, *, is_lazy: bool = False) -> Stage:
    """Load the role's models. Raises ModelError if one cannot be loaded.

    With `is_lazy`, the segmenter is only checked, and its load later blocks the stage for up to several seconds.
    """
    match role:
        case "detect":
            return _create_detect_stage(config, is_lazy=is_lazy)
        case "l1":
            return _create_l1_stage(config, is_lazy=is_lazy)
    return _MODEL_FREE_STAGE_FACTORIES[role](config)


def get_segmenter_runtime(config: PipelineConfig) -> str:
    """With recorded detections "auto" is torch, so that the tracks equal those of `trackcore.Tracker` bit for bit."""
    return "torch" if config.detect.detector is None and config.detect.runtime == "auto" else config.detect.runtime


def get_segmenter_name(config: PipelineConfig, segmenter: str | None) -> str:
    """A detector that outputs masks replaces the default `segmenter`."""
    from trackcore.models import registry

    if segmenter == registry.DEFAULT_SEGMENTER and config.detect.can_segment_with_detector:
        return registry.choose_default_segmenter(config.detect.detector)
    return segmenter or "off"


def _create_detect_stage(pipeline_config: PipelineConfig, *, is_lazy: bool) -> Stage:
    from consumers.detect import DetectModels, DetectProcessor
    from trackcore.models import registry

    config = pipeline_config.detect
    detector = None
    if config.detector is not None:
        detector = registry.load_detector(
            config.detector, config.requested_size, config.score_threshold, config.runtime
        )
    load_reid_extractor = partial(registry.load_default_reid_extractor, config.runtime)
    models = DetectModels(
        detector=detector,
        embedding_extractor=registry.load_embedding_extractor(config.appearance or "off", config.runtime),
        segmenter=registry.load_segmenter(
            get_segmenter_name(pipeline_config, config.segmenter),
            get_segmenter_runtime(pipeline_config),
            is_lazy=is_lazy,
        ),
        load_reid_extractor=load_reid_extractor if config.uses_default_reid else None,
    )
    return CameraStage(DetectProcessor(config, models), is_fencing=True)


def _create_l1_stage(pipeline_config: PipelineConfig, *, is_lazy: bool) -> Stage:
    from consumers.l1 import L1Processor
    from consumers.parallel_stage import ParallelCameraStage
    from trackcore.l1.mask_recovery import PAPER_MASK_RECOVERY, MaskRecoveryConfig, create_mask_recovery_factory
    from trackcore.l1.parameters import resolve_tracker_config

    config = pipeline_config.l1
    recovery_config = PAPER_MASK_RECOVERY if config.uses_paper_mask_recovery else MaskRecoveryConfig()
    recovery_config = replace(recovery_config, prompt=config.prompt, placement=config.placement)
    create_mask_recovery = create_mask_recovery_factory(
        config.rescue,
        get_segmenter_name(pipeline_config, None if config.rescue == "off" else config.segmenter),
        recovery_config,
        runtime=get_segmenter_runtime(pipeline_config),
        is_lazy=is_lazy,
    )
    tracker_config = resolve_tracker_config(config.tracker, **config.tracker_parameters)
    return ParallelCameraStage(L1Processor(config, tracker_config, create_mask_recovery))


def _create_l2_stage(pipeline_config: PipelineConfig) -> Stage:
    from consumers.l2 import L2Processor

    return CameraStage(L2Processor(pipeline_config.l2))


def _create_identity_stage(pipeline_config: PipelineConfig) -> Stage:
    from consumers.identity import IdentityProcessor

    return SiteStage(IdentityProcessor(pipeline_config.identity))


def _create_analytics_stage(pipeline_config: PipelineConfig) -> Stage:
    from consumers.analytics import AnalyticsProcessor

    return SiteStage(AnalyticsProcessor())


_MODEL_FREE_STAGE_FACTORIES: dict[str, Callable[[PipelineConfig], Stage]] = {
    "l2": _create_l2_stage,
    "identity": _create_identity_stage,
    "analytics": _create_analytics_stage,
}


def create_output_directory(settings: Settings, cameras: dict[str, CameraConfig]) -> OutputDirectory:
    """Raises OutputError if a video output would displace a source."""
    from consumers.sinks.output_directory import OutputDirectory, escape_file_name

    source_paths = [Path(camera.source) for camera in cameras.values() if "://" not in camera.source]
    directory = OutputDirectory(settings.out, source_paths)
    if "mp4" in settings.format:
        for name in cameras:
            directory.check_not_source(f"{escape_file_name(name)}.mp4")
    return directory


def create_sinks(settings: Settings, directory: OutputDirectory) -> list[Sink]:
    from consumers.sinks.analytics_jsonl import AnalyticsJsonSink
    from consumers.sinks.crops import CropSink
    from consumers.sinks.heatmap import HeatmapSink
    from consumers.sinks.jsonl import IdentitiesSink, JsonLinesSink
    from consumers.sinks.mot import GlobalMotSink, MotSink
    from consumers.sinks.tables import CsvSink
    from consumers.sinks.video import VideoSink

    sinks: list[Sink] = []
    if "mp4" in settings.format:
        sinks.append(VideoSink(directory, has_global_ids=settings.identity))
    if "jsonl" in settings.format:
        sinks.append(JsonLinesSink(directory))
    if "mot" in settings.format:
        sinks.append(MotSink(directory))
    if "crops" in settings.format:
        sinks.append(CropSink(directory))
    if "csv" in settings.format:
        sinks.append(CsvSink(directory, settings.gallery_retention))
    if "heatmap" in settings.format:
        sinks.append(HeatmapSink(directory))
    if settings.identity and "jsonl" in settings.format:
        sinks.append(AnalyticsJsonSink(directory))
    if settings.identity and "mot" in settings.format:
        sinks.append(GlobalMotSink(directory))
    if settings.identity:
        sinks.append(IdentitiesSink(directory))
    return sinks


def create_history_sink(settings: Settings, directory: OutputDirectory, *, has_live_sources: bool) -> Sink:
    from consumers.history.sink import HistorySink
    from trackbus.config.history import resolve_history_config

    return HistorySink(directory, resolve_history_config(settings), has_live_sources=has_live_sources)
