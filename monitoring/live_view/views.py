"""The live views of a LiveViewState. Each takes the state's lock, and encodes pictures outside it."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable

from monitoring.live_view.camera_state import CameraState
from monitoring.live_view.counts import SiteCounts, list_camera_regions, list_ground_regions
from monitoring.live_view.ground import GroundView, get_ground_view
from monitoring.live_view.messages import (
    CameraHealth,
    CameraRequest,
    CameraView,
    CountsView,
    CoverageView,
    FramesRequest,
    FrameView,
    MapView,
    PositionView,
    StatusView,
    TrackView,
)
from monitoring.live_view.pictures import Picture, encode_for_display, find_contours
from monitoring.live_view.state import LiveViewState
from monitoring.live_view.track_index import PersonKey, TrackKey, find_appearance_matches
from schemas.events import Point, Tracks
from schemas.track_summaries import collect_trails

TRAIL_SECONDS = 2.0
_TRAIL_FRAME_STRIDE = 3
_TRACKING_STAGES = ("detect", "l1", "l2")
_MAX_FOOT_RATIO = 0.98  # of the frame's height; a lower box may be cut off above the feet

type _MatchFinder = Callable[[PersonKey], set[TrackKey]]


def create_status_view(state: LiveViewState, *, has_history: bool) -> StatusView:
    pipeline = state.stage_monitor.view
    faulty_stages = [stage for stage in pipeline.stages if stage.fault and stage.name in _TRACKING_STAGES]
    slowest = min(faulty_stages, key=lambda stage: stage.rate or 0, default=None)
    stage_fault = f"{slowest.name}: {slowest.fault}" if slowest else ""
    views = []
    with state.lock:
        for name, camera in state.cameras.items():
            status, cause = _assess_health(state, camera, stage_fault)
            tracks = camera.get_final_tracks()
            views.append(CameraView(name, camera.calibration.site, status, cause, len(tracks.ids) if tracks else 0))
    return StatusView(pipeline, views, state.is_finished, has_history)


def _assess_health(state: LiveViewState, camera: CameraState, stage_fault: str = "") -> tuple[CameraHealth, str]:
    status, cause = camera.assess_health(stage_fault, has_remote_producer=state.config.has_remote_producers)
    if state.is_finished and not camera.has_error:
        return "finished", "finished"
    if state.stage_monitor.view.is_broker_unreachable and status != "finished":
        return "stale", "Kafka does not answer"
    return status, cause


def create_frame_views(state: LiveViewState, request: FramesRequest) -> list[FrameView]:
    """The newest frame of each requested camera, unless the client has it."""
    with state.lock:
        state.watch_cameras([item.camera for item in request.cameras])
    find_matches = functools.cache(functools.partial(_find_appearance_matches, state))
    views = (_create_frame_view(state, item, request.level, find_matches) for item in request.cameras)
    return [view for view in views if view]


def _create_frame_view(
    state: LiveViewState, request: CameraRequest, level: int, find_matches: _MatchFinder
) -> FrameView | None:
    with state.lock:
        if (camera := state.cameras.get(request.camera)) is None:
            return None
        history, frame = camera.get_displayable_tracks(level)
        if (header := history[-1] if history else frame) is None:
            return None
        key = f"{level}/{header.stream}/{header.frame_number}/{request.max_side}/{'tracks' if history else 'image'}"
        if key == request.known_key:
            return None
        image = camera.copy_image(frame.image, level) if frame and frame.image is not None else None
        tracks = _create_track_views(state, history, find_matches) if history else []
        counts = state.counts_by_site[camera.calibration.site]
        polygons = list_camera_regions(request.camera, camera.calibration.regions)
        regions = [counts.create_region_view(*item) for item in polygons.items()]
    if history:
        for track, mask in zip(tracks, history[-1].masks, strict=False):
            track.mask_contours = find_contours(mask, header.width)
    jpeg = encode_for_display(image, request.max_side)
    if jpeg and header.live and not state.config.has_remote_producers:  # otherwise the broker has them
        with state.lock:
            state.shown_pictures.add_picture(request.camera, Picture(header.time, jpeg))
    return FrameView(request.camera, key, header.time, header.width, header.height, jpeg, tracks, regions)


def _create_track_views(state: LiveViewState, history: list[Tracks], find_matches: _MatchFinder) -> list[TrackView]:
    frame = history[-1]
    trails = collect_trails(
        earlier
        for earlier in history[::-_TRAIL_FRAME_STRIDE]
        if earlier.stream == frame.stream and frame.time - earlier.time <= TRAIL_SECONDS
    )
    tracks = []
    for track_id, box, origin in zip(frame.ids, frame.boxes, frame.origins, strict=True):
        track = TrackView(track_id, None, box, [(round(x), round(y)) for x, y in trails[track_id]], origin)
        summary = state.track_index.find_summary(frame.camera, track_id, frame.level)
        if summary and summary.person:
            track.global_id = summary.person[1]
        if summary and frame.level == 2:
            track.is_corrected = 0 <= frame.time - summary.correction_time < TRAIL_SECONDS
            if summary.person:
                track.is_appearance_match = (frame.camera, track_id) in find_matches(summary.person)
        tracks.append(track)
    return tracks


def _find_appearance_matches(state: LiveViewState, person: PersonKey) -> set[TrackKey]:
    segments = state.track_index.create_segments(state.track_index.get_track_keys(person))
    return find_appearance_matches(segments, state.is_calibrated)


def get_camera_ground(camera: CameraState) -> GroundView | None:
    """None unless the camera is calibrated."""
    if camera.calibration.homography is None or camera.size is None:
        return None
    view = get_ground_view(tuple(camera.calibration.homography), *camera.size)
    return view if view.polygon else None


def create_map_view(state: LiveViewState, site: str) -> MapView:
    with state.lock:
        cameras = state.get_site_cameras(site)
        grounds = {name: ground for name, camera in cameras.items() if (ground := get_camera_ground(camera))}
        counts = state.counts_by_site.get(site) or SiteCounts()
        polygons = list_ground_regions(camera.calibration.regions for camera in cameras.values())
        return MapView(
            site=site,
            is_y_up=2 * sum(1 for ground in grounds.values() if ground.is_y_up) > len(grounds),
            coverages=[CoverageView(name, ground.polygon, ground.camera_position) for name, ground in grounds.items()],
            zones=[counts.create_region_view(*item) for item in polygons.items()],
            people=_locate_people(state, site, grounds),
        )


def _locate_people(state: LiveViewState, site: str, grounds: dict[str, GroundView]) -> list[PositionView]:
    """The median of each person's foot points in the newest final tracks, so that the map keeps pace with the pictures.

    The identity stage's fused position is seconds older. It stands in for someone whose feet no camera sees.
    """
    cameras_by_id = defaultdict(list)
    points_by_id: defaultdict[int, list[Point]] = defaultdict(list)
    for name, ground in grounds.items():
        tracks = state.cameras[name].get_final_tracks()
        if tracks is None or _assess_health(state, state.cameras[name])[0] != "live":
            continue
        for track_id, (left, _, right, bottom) in zip(tracks.ids, tracks.boxes, strict=True):
            summary = state.track_index.find_summary(name, track_id)
            if summary and summary.person:
                cameras_by_id[summary.person[1]].append(name)
                point = ground.project_point((left + right) / 2, bottom)
                if point and bottom < _MAX_FOOT_RATIO * tracks.height:
                    points_by_id[summary.person[1]].append(point)
    for position in state.positions_by_site.get(site, []):
        points_by_id.setdefault(position.global_id, [(position.x, position.y)])
    return [
        PositionView(global_id, statistics.median(x for x, _ in points), statistics.median(y for _, y in points), names)
        for global_id, names in sorted(cameras_by_id.items())
        if (points := points_by_id.get(global_id))
    ]


def create_counts_view(state: LiveViewState, site: str) -> CountsView:
    with state.lock:
        regions = {name: camera.calibration.regions for name, camera in state.get_site_cameras(site).items()}
        keys = [key for item in regions.items() for key in list_camera_regions(*item)]
        keys += list_ground_regions(regions.values())
        return (state.counts_by_site.get(site) or SiteCounts()).create_view(keys)
