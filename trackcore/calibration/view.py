"""One camera's tracks prepared for matching."""

from dataclasses import dataclass

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.self_calibration import CameraSamples, fit_camera
from trackcore.calibration.tracks import CameraTracks
from trackcore.kernels.jit import allocating_kernel

_BOX_NOISE = 0.04  # the standard deviation of a box's edge, in box heights
_BORDER_MARGIN = 0.03  # an edge within this many box heights of the frame's border counts as cut off
_VELOCITY_WINDOW_SECONDS = 0.55  # before and after a row
_KEY_ROW_SPACING = 0.5  # metres
_MAX_KEY_ROW_COUNT = 1500
_SEGMENT_TOLERANCE = 0.3  # metres
_MAX_POSITION_STD = 1.5  # metres; a row that is located worse is no key row
MIN_KEY_ROW_COUNT = 12
_MAX_SAMPLE_COUNT = 200  # of heights, and of steps


@dataclass(frozen=True)
class View:
    """A camera's rows, ordered by time. `times`, `anchors` and `neighbours` have one entry for each."""

    tracks: CameraTracks
    times: Array
    anchors: Array  # camera.ANCHOR_DTYPE
    neighbours: Array  # (n, 2): the earlier and the later row of the same track that give a row its velocity
    key_rows: Array  # indices of rows that are far enough apart along their tracks to count as separate evidence
    segment_ids: Array  # for each key row; the rows of a segment lie on a straight line, walked at constant speed
    samples: CameraSamples
    initial_estimates: list[Array]  # camera parameters from `samples` alone


def compute_normalization(tracks: CameraTracks) -> Array:
    """The 3x3 matrix from pixels to normalised image coordinates."""
    side = max(tracks.width, tracks.height)
    return np.array([[1, 0, -tracks.width / 2], [0, 1, -tracks.height / 2], [0, 0, side]]) / side


def subsample_evenly(values: Array, max_count: int) -> Array:
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(np.int64)]


def create_view(tracks: CameraTracks) -> View | None:
    """None if `tracks` has fewer than MIN_KEY_ROW_COUNT distinct positions."""
    times = np.ascontiguousarray(tracks.rows["time"])
    track_ids = np.ascontiguousarray(tracks.rows["track_id"])
    anchors, height_samples = _measure_boxes(tracks)
    if len(height_samples) < 3:
        return None
    track_order = np.argsort(track_ids, kind="stable")
    window_seconds = max(_VELOCITY_WINDOW_SECONDS, 1.1 * tracks.frame_period)
    neighbours = _find_neighbours(times, track_ids, track_order, window_seconds)
    steps = neighbours[
        (np.diff(times[neighbours])[:, 0] > window_seconds) & ~anchors["is_head"][neighbours].any(axis=1)
    ]
    steps = subsample_evenly(steps, _MAX_SAMPLE_COUNT)
    estimates, samples = fit_camera(CameraSamples(height_samples, anchors[steps], np.diff(times[steps])[:, 0]))
    positions = camera.project_anchors(estimates[0], anchors)
    key_rows = _select_key_rows(positions, times, track_ids, track_order)
    if len(key_rows) < MIN_KEY_ROW_COUNT:
        return None
    segment_ids = _segment_tracks(positions[key_rows], times[key_rows], track_ids[key_rows])
    kept = subsample_evenly(np.arange(len(key_rows)), _MAX_KEY_ROW_COUNT)
    return View(tracks, times, anchors, neighbours, key_rows[kept], segment_ids[kept], samples, estimates)


def get_key_points(view: View, parameters: Array) -> Array:
    """The (n, 2) ground positions of those key rows of `view` that the camera `parameters` can locate."""
    positions = camera.project_anchors(parameters, view.anchors[view.key_rows])
    return np.column_stack([positions["x"], positions["y"]])[np.isfinite(positions["x"])]


def _measure_boxes(tracks: CameraTracks) -> tuple[Array, Array]:
    """Returns View.anchors and CameraSamples.heights."""
    side = max(tracks.width, tracks.height)
    half_width, half_height = tracks.width / side / 2, tracks.height / side / 2
    left, top, right, bottom = (tracks.rows["box"] / side - [half_width, half_height] * 2).T
    heights = bottom - top
    margins = _BORDER_MARGIN * heights
    is_foot_cut = bottom > half_height - margins
    is_head_cut = top < margins - half_height
    is_side_cut = (left < margins - half_width) | (right > half_width - margins)

    anchors = np.empty(len(heights), camera.ANCHOR_DTYPE)
    anchors["x"] = (left + right) / 2
    anchors["y"] = np.where(is_foot_cut, np.where(is_head_cut, np.nan, top), bottom)
    anchors["is_head"] = is_foot_cut
    anchors["y_std"] = _BOX_NOISE * np.maximum(heights, right - left) * np.where(is_side_cut, 2, 1)
    anchors["x_std"] = anchors["y_std"]

    # One sample for each track and image cell, so that someone who stands still does not outweigh the rest.
    samples = np.column_stack([anchors["x"], bottom, np.ones(len(heights)), heights])
    is_whole = ~(is_foot_cut | is_head_cut | is_side_cut)
    cells = np.column_stack([tracks.rows["track_id"], np.floor(40 * samples[:, :2]).astype(np.int64)])
    first_indices = np.unique(cells[is_whole], axis=0, return_index=True)[1]
    return anchors, subsample_evenly(samples[is_whole][np.sort(first_indices)], _MAX_SAMPLE_COUNT)


@allocating_kernel
def _select_key_rows(positions: Array, times: Array, track_ids: Array, track_order: Array) -> Array:
    """A row for each _KEY_ROW_SPACING walked. While a person stands, the interval between two rows doubles."""
    is_key = np.zeros(len(times), np.bool_)
    last_key = -1
    interval_seconds = 1.0
    for row in track_order:
        if not positions[row].xx + positions[row].yy < _MAX_POSITION_STD**2:
            continue
        distance = np.hypot(positions[row].x - positions[last_key].x, positions[row].y - positions[last_key].y)
        if last_key < 0 or track_ids[row] != track_ids[last_key] or distance >= _KEY_ROW_SPACING:
            interval_seconds = 1.0
        elif times[row] - times[last_key] >= interval_seconds:
            interval_seconds *= 2
        else:
            continue
        is_key[row] = True
        last_key = row
    return track_order[is_key[track_order]]


@allocating_kernel
def _segment_tracks(positions: Array, times: Array, track_ids: Array) -> Array:
    """Splits rows, which are ordered by track and then time, wherever a person turns, starts or stops."""
    segment_ids = np.zeros(len(times), np.int64)
    start = 0
    for end in range(1, len(times)):
        is_straight = track_ids[end] == track_ids[start]
        for row in range(start + 1, end):
            fraction = (times[row] - times[start]) / (times[end] - times[start])
            dx = positions[start].x + fraction * (positions[end].x - positions[start].x) - positions[row].x
            dy = positions[start].y + fraction * (positions[end].y - positions[start].y) - positions[row].y
            if dx * dx + dy * dy > _SEGMENT_TOLERANCE**2 + 2 * (positions[row].xx + positions[row].yy):
                is_straight = False
        if not is_straight:
            start = end
        segment_ids[end] = start
    return segment_ids


@allocating_kernel
def _find_neighbours(times: Array, track_ids: Array, track_order: Array, window_seconds: float) -> Array:
    neighbours = np.empty((len(times), 2), np.int64)
    for order_index, row in enumerate(track_order):
        for column, step in enumerate((-1, 1)):
            end_index = order_index
            while 0 <= end_index + step < len(times):
                other = track_order[end_index + step]
                if track_ids[other] != track_ids[row] or abs(times[other] - times[row]) > window_seconds:
                    break
                end_index += step
            neighbours[row, column] = track_order[end_index]
    return neighbours
