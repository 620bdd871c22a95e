"""From settings to each stage's configuration. Every default that depends on another setting is derived here."""

from dataclasses import dataclass
from pathlib import Path

from consumers.config import DetectConfig, IdentityConfig, L1Config, L2Config
from trackbus.config.settings import TRACKER_PARAMETERS, Settings
from trackbus.topology import get_roles_through
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l2.config import DEFAULT_RELINK_SECONDS
from trackcore.models.registry import DEFAULT_SEGMENTER, get_rescue_mode
from trackcore.vision.embeddings import AUTO, COLOUR


@dataclass(frozen=True)
class PipelineConfig:
    roles: tuple[str, ...]  # the stages that a whole pipeline runs
    detect: DetectConfig
    l1: L1Config
    l2: L2Config
    identity: IdentityConfig


def resolve_config(
    settings: Settings, *, has_images: bool = True, has_crop_reader: bool = True, has_analytics: bool = True
) -> PipelineConfig:
    """Without `has_images`, no model that needs pixels is named. Without `has_crop_reader`, no crops are made.

    Without `has_analytics`, the pipeline ends with the global IDs, and no tracks are joined with them.
    """
    last_site_role = "analytics" if has_analytics else "identity"
    makes_crops = settings.crops and settings.identity and has_crop_reader
    return PipelineConfig(
        roles=get_roles_through(last_site_role if settings.identity else "l2"),
        detect=_resolve_detect(settings, has_images, makes_crops),
        l1=_resolve_l1(settings, has_images, makes_crops),
        l2=L2Config(
            mode=settings.l2,
            window_tracker=settings.l2_tracker,
            window_size=settings.k,
            lag=settings.lag,
            relink_time=_resolve_relink_time(settings),
            reports_tracklets=settings.identity,
        ),
        identity=IdentityConfig(settings.allowance, settings.gallery_retention, joins_tracks=has_analytics),
    )


def _resolve_rescue(settings: Settings) -> str:
    return settings.rescue or get_rescue_mode(settings.tracker)


def _resolve_relink_time(settings: Settings) -> float | None:
    """L2 must remember a person for as long as L1 does, or it would split the tracks that L1 has kept whole."""
    if settings.l2 == "off":  # only L1 can return an ID, so a shorter time would report live tracks as ended
        return settings.max_age if (settings.max_age or 0) > DEFAULT_RELINK_SECONDS else None
    if settings.relink_time is None and settings.max_age is not None and settings.max_age > DEFAULT_RELINK_SECONDS:
        return settings.max_age
    return settings.relink_time


def _resolve_detect_interval(settings: Settings) -> int:
    """In frames, or 0 for an interval that adapts to the scene."""
    if settings.detect_every is None:
        return 1 if settings.detector == "recorded" or settings.masks != "none" else 0
    return 0 if settings.detect_every == "auto" else settings.detect_every


def _resolve_detect(settings: Settings, has_images: bool, makes_crops: bool) -> DetectConfig:
    tracker_config = TRACKER_CONFIGS[settings.tracker]
    interval_frames = _resolve_detect_interval(settings)
    is_linking = settings.l2 == "link"
    needs_embeddings = has_images and (tracker_config.uses_embeddings or is_linking or settings.identity)
    is_automatic = settings.appearance == AUTO
    appearance = COLOUR if is_automatic else settings.appearance
    needs_masks = has_images and settings.masks != "none"
    return DetectConfig(
        detector=None if settings.detector == "recorded" else settings.detector,
        input_size=settings.detect_size if isinstance(settings.detect_size, int) else DetectConfig.input_size,
        adapts_input_size=settings.detect_size == "auto",
        score_threshold=settings.sure_score,
        recorded_score_threshold=settings.sure_score,
        runtime=settings.runtime,
        classes=tuple(settings.classes),
        interval_frames=interval_frames,
        appearance=appearance if needs_embeddings else None,
        uses_recorded_embeddings=is_automatic and settings.detector == "recorded",
        uses_default_reid=is_automatic and has_images and settings.identity,
        masks=settings.masks,
        segmenter=(settings.segmenter or DEFAULT_SEGMENTER) if needs_masks else None,
        can_segment_with_detector=settings.segmenter is None,
        estimates_camera_motion=tracker_config.use_camera_motion_compensation or is_linking,
        forwards_images=_resolve_rescue(settings) != "off" or interval_frames != 1 or makes_crops,
    )


def _resolve_l1(settings: Settings, has_images: bool, makes_crops: bool) -> L1Config:
    rescue = _resolve_rescue(settings)
    segmenter = settings.segmenter or (DEFAULT_SEGMENTER if settings.masks == "none" else "off")
    if settings.masks == "all" and rescue == "flow":
        segmenter = "off"  # detect sends a mask with every box
    parameters = settings.model_dump(include=set(TRACKER_PARAMETERS), exclude_none=True)
    fingerprint = f"{settings.tracker} {rescue} {'' if rescue == 'off' else Path(segmenter).name}"
    fingerprint += "".join(f" {name}={value}" for name, value in sorted(parameters.items()))
    return L1Config(
        tracker=settings.tracker,
        tracker_parameters=parameters,
        rescue="flow" if rescue == "sam2" and not has_images else rescue,
        segmenter=segmenter if has_images else None,
        uses_paper_mask_recovery=settings.preset == "bytetrackmask",
        prompt=settings.prompt,
        placement=settings.placement,
        makes_crops=makes_crops,
        fingerprint=fingerprint,
    )
