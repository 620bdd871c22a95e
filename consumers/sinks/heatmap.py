"""A picture of where people spent their time, for each camera and for each site's ground."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from consumers.sinks.drawing import draw_caption, draw_regions
from consumers.sinks.output_directory import OutputDirectory, escape_file_name
from schemas.analytics import GlobalTracks, SiteStep
from schemas.events import CountingRegions, Event, Frame, Point, Polygon
from schemas.image import FrameImage
from trackcore.arrays import Array

_MAX_SIDE = 1280  # pixels
_MAX_POINT_COUNT = 100_000  # for each picture
_MAX_BACKGROUND_COUNT = 12  # frames, whose median shows the scene without those who move
_BLANK_GREY_LEVEL = 40
_BLUR_RATIO = 0.012  # the Gaussian's standard deviation, relative to the picture's long side
_MAX_OPACITY = 0.75
_RATIOS = (0.2, 0.4, 0.6, 0.8, 1.0)  # of the way between two ground positions
_MAX_JOINED_SECONDS = 2.0
_GROUND_MARGIN_RATIO = 0.1
_OUTLIER_PERCENT = 0.5  # of the ground positions at each end of an axis, which do not widen the picture


class _EvenSample[T]:
    """Every nth item of a sequence of unknown length, where n doubles whenever `max_count` are held."""

    def __init__(self, max_count: int) -> None:
        self.items: list[T] = []
        self._max_count = max_count
        self._stride = 1
        self._offered_count = 0

    def offer_item(self) -> bool:
        """Count one more item. If this returns True, pass that item to `add_item`."""
        self._offered_count += 1
        return (self._offered_count - 1) % self._stride == 0

    def add_item(self, item: T) -> None:
        self.items.append(item)
        if len(self.items) >= self._max_count:
            self.items = self.items[::2]
            self._stride *= 2


class _PointSample:
    """A uniform random sample, since a stride could keep meeting the same one of several people."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._probability = 1.0
        self._random = np.random.default_rng(0)

    def add_points(self, points: Iterable[Point]) -> None:
        self.points += self._select_points(list(points), self._probability)
        if len(self.points) > _MAX_POINT_COUNT:
            self.points = self._select_points(self.points, 0.5)
            self._probability /= 2

    def _select_points(self, points: list[Point], probability: float) -> list[Point]:
        return [points[index] for index in np.flatnonzero(self._random.random(len(points)) < probability).tolist()]


@dataclass
class _CameraHeat:
    size: tuple[int, int] = (1, 1)  # of the picture: width, height
    regions: CountingRegions = field(default_factory=CountingRegions)
    sample: _PointSample = field(default_factory=_PointSample)  # in fractions of the frame
    backgrounds: _EvenSample[bytes] = field(default_factory=lambda: _EvenSample(_MAX_BACKGROUND_COUNT))  # JPEGs


class HeatmapSink:
    """Writes heatmaps/<camera>.png and heatmaps/ground/<site>.png when it is closed."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._output_directory = output_directory
        self._cameras: defaultdict[str, _CameraHeat] = defaultdict(_CameraHeat)
        self._ground_samples: defaultdict[str, _PointSample] = defaultdict(_PointSample)  # by site
        self._ground_zones: defaultdict[str, dict[str, Polygon]] = defaultdict(dict)  # by site
        self._previous_steps: dict[str, SiteStep] = {}  # by site

    def write_event(self, event: Event) -> None:
        if isinstance(event, Frame):
            self._add_frame(event)
        elif isinstance(event, GlobalTracks):
            self._add_tracks(event)
        elif isinstance(event, SiteStep) and event.positions:
            self._add_positions(event)

    def close(self) -> None:
        for name, camera in self._cameras.items():
            self._write_image(f"heatmaps/{escape_file_name(name)}.png", _draw_camera(camera))
        for site, sample in self._ground_samples.items():
            image = _draw_ground(np.array(sample.points), self._ground_zones[site])
            self._write_image(f"heatmaps/ground/{escape_file_name(site)}.png", image)

    def _get_camera(self, event: Frame | GlobalTracks) -> _CameraHeat:
        camera = self._cameras[event.camera]
        scale = min(1.0, _MAX_SIDE / max(event.width, event.height))
        camera.size = (max(1, round(event.width * scale)), max(1, round(event.height * scale)))
        return camera

    def _add_frame(self, frame: Frame) -> None:
        camera = self._get_camera(frame)
        if frame.image is not None and camera.backgrounds.offer_item():
            image = cv2.resize(np.asarray(frame.image), camera.size, interpolation=cv2.INTER_AREA)
            camera.backgrounds.add_item(FrameImage(image).jpeg())

    def _add_tracks(self, tracks: GlobalTracks) -> None:
        camera = self._get_camera(tracks)
        camera.regions = tracks.regions or CountingRegions()
        self._ground_zones[tracks.site] |= camera.regions.ground_zones
        top_weight = 0.5 if camera.regions.anchor == "centre" else 0.0
        camera.sample.add_points(
            ((left + right) / 2 / tracks.width, (bottom - top_weight * (bottom - top)) / tracks.height)
            for left, top, right, bottom in tracks.boxes
        )

    def _add_positions(self, step: SiteStep) -> None:
        """A position a second would give dotted paths, so each is joined to the person's previous one."""
        previous_positions = self._previous_steps.get(step.site, step).positions
        self._previous_steps[step.site] = step
        previous_by_id = {position.global_id: position for position in previous_positions}
        points: list[Point] = []
        for end in step.positions:
            start = previous_by_id.get(end.global_id, end)
            if end.time - start.time > _MAX_JOINED_SECONDS:
                start = end
            points += [(start.x + ratio * (end.x - start.x), start.y + ratio * (end.y - start.y)) for ratio in _RATIOS]
        self._ground_samples[step.site].add_points(points)

    def _write_image(self, name: str, image: Array) -> None:
        _, data = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        self._output_directory.reserve_path(name).write_bytes(data.tobytes())


def _draw_camera(camera: _CameraHeat) -> Array:
    width, height = camera.size
    image = np.full((height, width, 3), _BLANK_GREY_LEVEL, np.uint8)
    if camera.backgrounds.items:
        frames = [cv2.resize(np.asarray(FrameImage(jpeg=jpeg)), camera.size) for jpeg in camera.backgrounds.items]
        image = np.median(frames, axis=0).astype(np.uint8)
    _blend_heat(image, np.reshape(camera.sample.points, (-1, 2)).clip(0, 1))  # feet may be outside the frame
    draw_regions(image, camera.regions.lines, camera.regions.zones)
    return image


def _draw_ground(points: Array, zones: Mapping[str, Polygon]) -> Array:
    """x runs to the right and y upwards, at one scale."""
    bounds = np.percentile(points, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT], axis=0)
    extremes = np.vstack([bounds, *map(np.array, zones.values())])
    margin = _GROUND_MARGIN_RATIO * np.ptp(extremes, axis=0).max() or 1.0
    low = extremes.min(axis=0) - margin
    high = extremes.max(axis=0) + margin
    width, height = np.ceil((high - low) * _MAX_SIDE / (high - low).max()).astype(int)

    def convert_to_fractions(ground_points: Array) -> Array:
        return (ground_points - (low[0], high[1])) / (high - low) * (1, -1)

    image = np.full((height, width, 3), _BLANK_GREY_LEVEL, np.uint8)
    _blend_heat(image, convert_to_fractions(points))
    draw_regions(image, {}, {name: convert_to_fractions(np.array(zone)).tolist() for name, zone in zones.items()})
    extent = f"x from {low[0]:.7g} to {high[0]:.7g}; y from {low[1]:.7g} to {high[1]:.7g}, upwards"
    draw_caption(image, extent)
    return image


def _blend_heat(image: Array, points: Array) -> None:
    """`points` are (n, 2) fractions of the image. The colour follows the square root of their density."""
    height, width = image.shape[:2]
    counts, _, _ = np.histogram2d(points[:, 1], points[:, 0], bins=(height, width), range=((0, 1), (0, 1)))
    density = cv2.GaussianBlur(counts.astype(np.float32), (0, 0), _BLUR_RATIO * max(width, height))
    if density.max() > 0:
        level = np.sqrt(density.clip(0) / density.max())
        colours = cv2.applyColorMap((255 * level).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
        opacity = _MAX_OPACITY * np.minimum(4 * level, 1)[..., None]
        image[:] = (1 - opacity) * image + opacity * colours
