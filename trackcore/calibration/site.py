"""Calibration of a whole site: the entry point of this package."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.evidence import Agreement, get_points
from trackcore.calibration.matching import compute_states
from trackcore.calibration.registration import register_cameras
from trackcore.calibration.tracks import CameraTracks
from trackcore.calibration.travel import TravelTime, estimate_travel_time, find_passages
from trackcore.calibration.view import View, compute_normalization, create_view, get_key_points

GROUP_SPACING = 1000.0  # metres between the origins of two groups, whose true relation is unknown
_MIN_TIME_OFFSET = 0.05  # seconds; a smaller one is within the estimate's noise
_TRAVEL_FALSE_ALARM_RATE = 0.01  # for the whole site


@dataclass(frozen=True)
class CalibratedCamera:
    group_index: int  # cameras with the same index share one ground plane
    homography: Array  # 3x3, from a foot point in pixels to the ground in metres
    time_offset: float  # seconds to add to the camera's times
    position: tuple[float, float, float]  # x, y and elevation in metres
    ground_points: Array  # (n, 2): where each row of its CameraTracks stands; NaN if that is uncertain


@dataclass(frozen=True)
class SiteCalibration:
    cameras: dict[str, CalibratedCamera]
    rejections: dict[str, str]  # for each other camera, why it has no homography
    overlaps: dict[tuple[str, str], Agreement]
    travel_times: dict[tuple[str, str], TravelTime]  # by origin and destination


def calibrate_site(
    tracks: Mapping[str, CameraTracks], max_time_offset: float, cameras_with_ground: Collection[str] = ()
) -> SiteCalibration:
    """Finds what the `tracks` of each camera say about the site. What they do not establish is left out.

    `max_time_offset` is the largest clock difference between two overlapping cameras that is searched, in seconds.
    `cameras_with_ground` have a homography already. It is not used, but if one of them gets no new homography, the new
    ground planes keep away from the origin, where its old one probably lies.
    """
    views = {name: view for name, camera_tracks in tracks.items() if (view := create_view(camera_tracks))}
    names = list(views)
    registration = register_cameras(list(views.values()), max_time_offset)
    grouped_names = {names[index] for group in registration.groups for index in group}
    first_origin = 0.0 if grouped_names.issuperset(cameras_with_ground) else GROUP_SPACING
    cameras = {}
    for group_index, group in enumerate(registration.groups):
        group_views = [views[names[index]] for index in group]
        origin_x = first_origin + group_index * GROUP_SPACING
        parameters = _normalize_group(group_views, registration.parameters[group], origin_x)
        for index, view, row in zip(group, group_views, parameters, strict=True):
            cameras[names[index]] = _describe_camera(view, row, group_index)
    overlaps = {
        (names[first], names[second]): agreement for (first, second), agreement in registration.overlaps.items()
    }
    collinear_pairs = [(names[first], names[second]) for first, second in registration.collinear_pairs]
    rejections = {
        name: _explain_rejection(tracks[name], name in views, any(name in pair for pair in collinear_pairs))
        for name in tracks
        if name not in cameras
    }
    travel_times = _estimate_travel_times(tracks, cameras, {*overlaps, *collinear_pairs})
    return SiteCalibration(cameras, rejections, overlaps, travel_times)


def _normalize_group(views: list[View], parameters: Array, origin_x: float) -> Array:
    """Centres the group's ground on (`origin_x`, 0), with its long axis along x. The median camera's clock stays."""
    points = np.concatenate([get_key_points(view, row) for view, row in zip(views, parameters, strict=True)])
    points = points @ [1, 1j]
    centre = complex(np.median(points.real), np.median(points.imag))
    rotation = -np.angle(np.sum(np.sign(points - centre) * (points - centre))) / 2
    translation = origin_x - centre * np.exp(1j * rotation)
    time_offsets = parameters[:, camera.TIME_OFFSET]
    reference = np.abs(time_offsets[:, None] - time_offsets).sum(axis=1).round(6).argmin()
    return np.array([camera.move_camera(row, rotation, translation, -time_offsets[reference]) for row in parameters])


def _describe_camera(view: View, parameters: Array, group_index: int) -> CalibratedCamera:
    homography = camera.compute_homography(parameters) @ compute_normalization(view.tracks)
    time_offset = float(parameters[camera.TIME_OFFSET])
    x, y, log_elevation = parameters[[camera.POSITION_X, camera.POSITION_Y, camera.LOG_ELEVATION]].tolist()
    states = compute_states(view, parameters)
    return CalibratedCamera(
        group_index,
        homography,
        time_offset if abs(time_offset) >= _MIN_TIME_OFFSET else 0.0,
        (x, y, float(np.exp(log_elevation))),
        np.where((states["xx"] + states["yy"] < 1)[:, None], get_points(states), np.nan),
    )


def _explain_rejection(tracks: CameraTracks, has_view: bool, is_collinear: bool) -> str:
    if len(tracks.rows) == 0:
        return "it saw nobody"
    if not has_view:
        return "it saw too little walking by people who were fully in the frame"
    if is_collinear:
        return "the people it shares with another camera all walked along one line"
    return "too few of its tracks match those of any other camera"


def _estimate_travel_times(
    tracks: Mapping[str, CameraTracks], cameras: dict[str, CalibratedCamera], overlapping_pairs: set[tuple[str, str]]
) -> dict[tuple[str, str], TravelTime]:
    passages = {
        name: find_passages(camera_tracks, cameras[name].time_offset if name in cameras else 0.0)
        for name, camera_tracks in tracks.items()
    }
    routes = [route for route in itertools.permutations(tracks, 2) if not {route, route[::-1]} & overlapping_pairs]
    return {
        (origin, destination): travel_time
        for origin, destination in routes
        if (
            travel_time := estimate_travel_time(
                passages[origin], passages[destination], _TRAVEL_FALSE_ALARM_RATE / len(routes)
            )
        )
    }
