"""An image of a calibration: each ground plane from above, then the cameras and pairs as text."""

from collections.abc import Mapping

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.calibration.site import CalibratedCamera, SiteCalibration
from trackcore.calibration.tracks import CameraTracks

type Colour = tuple[int, int, int]  # blue, green, red

_WIDTH = 1200
_MAX_PLAN_HEIGHT = 900
_MARGIN = 60
_LINE_HEIGHT = 24
_FONT_SIZE = 16
_COLUMN_COUNT = 2
_MAX_NAME_LENGTH = 20
_MAX_PLOTTED_ROW_COUNT = 12_000  # for each plan; more would hide one another
_MAX_STEP = 1.5  # metres; a longer step between two rows of a track is not drawn
_TEXT_COLOUR = (40, 40, 40)
_GRID_COLOUR = (230, 230, 230)
_FONT = cv2.FontFace("sans")


def render_plot(calibration: SiteCalibration, tracks: Mapping[str, CameraTracks]) -> bytes:
    """Returns a PNG. `tracks` are those that `calibration` was made from."""
    hues = np.linspace(0, 180, len(tracks), endpoint=False)
    palette = cv2.cvtColor(np.array([[(hue, 230, 190) for hue in hues]], np.uint8), cv2.COLOR_HSV2BGR)[0].tolist()
    colours = {name: (blue, green, red) for name, (blue, green, red) in zip(tracks, palette, strict=True)}
    panels = []
    for group_index in sorted({camera.group_index for camera in calibration.cameras.values()}):
        cameras = {name: camera for name, camera in calibration.cameras.items() if camera.group_index == group_index}
        panels.append(_draw_plan(f"Ground plane {group_index + 1}", cameras, tracks, colours))
    panels += [_draw_list(title, lines) for title, lines in _format_sections(calibration, colours).items() if lines]
    return cv2.imencode(".png", np.concatenate(panels))[1].tobytes()


def _format_sections(calibration: SiteCalibration, colours: dict[str, Colour]) -> dict[str, list[tuple[str, Colour]]]:
    """The lines of text under each title."""
    camera_lines = [
        (f"{_shorten_name(name)}: {camera.position[2]:.1f} m, {camera.time_offset:+.2f} s", colours[name])
        for name, camera in calibration.cameras.items()
    ]
    camera_lines += [(f"{_shorten_name(name)}: not calibrated", _TEXT_COLOUR) for name in calibration.rejections]
    pair_lines = []
    for pair, agreement in calibration.overlaps.items():
        names = " and ".join(map(_shorten_name, pair))
        pair_lines.append((f"{names}: {agreement.median_error:.2f} m, {agreement.match_count:,} matches", _TEXT_COLOUR))
    travel_lines = []
    for route, travel in calibration.travel_times.items():
        names = " to ".join(map(_shorten_name, route))
        travel_lines.append((f"{names}: {travel.min_seconds:g} to {travel.max_seconds:g} s", _TEXT_COLOUR))
    return {
        "Cameras: elevation and time offset": camera_lines,
        "Overlapping pairs: median distance between two views of one person": pair_lines,
        "Travel times": travel_lines,
    }


def _shorten_name(name: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    return printable if len(printable) <= _MAX_NAME_LENGTH else f"...{printable[3 - _MAX_NAME_LENGTH :]}"


def _draw_text(image: Array, text: str, x: int, y: int, colour: Colour = _TEXT_COLOUR, weight: int = 400) -> None:
    cv2.putText(image, text, (x, y), colour, _FONT, _FONT_SIZE, weight)


def _draw_list(title: str, lines: list[tuple[str, Colour]]) -> Array:
    row_count = -(-len(lines) // _COLUMN_COUNT)
    image = np.full(((row_count + 2) * _LINE_HEIGHT, _WIDTH, 3), 255, np.uint8)
    _draw_text(image, title, _MARGIN // 2, _LINE_HEIGHT, weight=700)
    for index, (text, colour) in enumerate(lines):
        column, row = divmod(index, row_count)
        _draw_text(image, text, _MARGIN // 2 + column * _WIDTH // _COLUMN_COUNT, (row + 2) * _LINE_HEIGHT, colour)
    return image


def _draw_plan(
    title: str, cameras: dict[str, CalibratedCamera], tracks: Mapping[str, CameraTracks], colours: dict[str, Colour]
) -> Array:
    outlines = {name: _compute_coverage(camera.ground_points) for name, camera in cameras.items()}
    extremes = np.concatenate([*outlines.values(), [camera.position[:2] for camera in cameras.values()]])
    low, high = extremes.min(axis=0), extremes.max(axis=0)
    pixels_per_metre = (np.subtract((_WIDTH, _MAX_PLAN_HEIGHT), 2 * _MARGIN) / np.maximum(high - low, 1)).min()
    height = int((high - low)[1] * pixels_per_metre) + 2 * _MARGIN
    image = np.full((height, _WIDTH, 3), 255, np.uint8)

    def convert_to_pixels(points: Array) -> Array:
        offsets = (points - (low + high) / 2) * (pixels_per_metre, -pixels_per_metre)
        return np.round(offsets + np.array([_WIDTH, height]) / 2).astype(np.int32)

    grid_step = 10 ** max(np.ceil(np.log10(20 / pixels_per_metre)), 0)  # metres
    grid_points = np.round(low / grid_step) * grid_step + grid_step * np.arange(-60, 61)[:, None]
    for x, y in convert_to_pixels(grid_points).tolist():
        cv2.line(image, (x, 0), (x, height), _GRID_COLOUR)
        cv2.line(image, (0, y), (_WIDTH, y), _GRID_COLOUR)

    # All cameras draw the same period, so that the tracks of one person lie on one another.
    times = np.sort(
        np.concatenate([tracks[name].rows["time"] + camera.time_offset for name, camera in cameras.items()])
    )
    end_time = times[:_MAX_PLOTTED_ROW_COUNT][-1]
    for name, camera in cameras.items():
        rows = tracks[name].rows
        is_plotted = rows["time"] + camera.time_offset <= end_time
        steps = _compute_steps(rows["track_id"][is_plotted], camera.ground_points[is_plotted])
        cv2.polylines(image, list(convert_to_pixels(steps)), isClosed=False, color=colours[name], lineType=cv2.LINE_AA)
    cv2.convertScaleAbs(image, image, alpha=0.6, beta=0.4 * 255)  # fades the tracks
    label_origins: list[tuple[int, int]] = []
    for name, camera in cameras.items():
        outline = [convert_to_pixels(outlines[name])]
        cv2.polylines(image, outline, isClosed=True, color=colours[name], thickness=2, lineType=cv2.LINE_AA)
        x, y = convert_to_pixels(np.array(camera.position[:2])).tolist()
        cv2.circle(image, (x, y), 7, colours[name], cv2.FILLED, cv2.LINE_AA)
        label = _shorten_name(name)
        label_x = min(x + 12, _WIDTH - _FONT_SIZE * len(label) * 2 // 3)
        label_y = y - 10
        for other_x, other_y in sorted(label_origins, key=lambda origin: origin[1]):
            if abs(label_x - other_x) < _FONT_SIZE * len(label) and abs(label_y - other_y) < _FONT_SIZE:
                label_y = other_y + _FONT_SIZE
        label_origins.append((label_x, label_y))
        _draw_text(image, label, label_x, label_y, colours[name], weight=700)
    legend = f"{title}: cameras (dots), where each saw people (outlines), and their tracks. Grid: {grid_step:g} m"
    _draw_text(image, legend, _MARGIN // 2, _LINE_HEIGHT, weight=700)
    return image


def _compute_coverage(ground_points: Array) -> Array:
    """The convex hull of the known `ground_points`, without the farthest hundredth."""
    points = ground_points[np.isfinite(ground_points[:, 0])]
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return cv2.convexHull(points[distances <= np.quantile(distances, 0.99)].astype(np.float32)).reshape(-1, 2)


def _compute_steps(track_ids: Array, points: Array) -> Array:
    """The (n, 2, 2) line segments between consecutive `points` of each track."""
    order = np.argsort(track_ids, kind="stable")
    steps = np.stack([points[order[:-1]], points[order[1:]]], axis=1)
    is_short = np.linalg.norm(steps[:, 1] - steps[:, 0], axis=1) < _MAX_STEP
    return steps[is_short & (np.diff(track_ids[order]) == 0)]
