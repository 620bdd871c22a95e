"""A simulated camera with a simulated detector: sim://SEED/VIEW?people=8&seconds=20.

Cameras with the same seed view the same people.
"""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

import msgspec
import numpy as np
from msgspec import Meta

from producers.simulation.rendering import draw_person, draw_pillar, render_floor
from producers.simulation.world import PILLAR_HEIGHT, PILLAR_WIDTH, View, World
from producers.sources.base import Source, SourceError, compute_stream_id
from schemas.events import Frame
from schemas.image import FrameImage

_PERSON_ASPECT_RATIO = 0.36  # width / height
_DROPOUT_PROBABILITY = 0.04  # that the detector misses a person for one dropout period
_DROPOUT_PERIOD_SECONDS = 0.25
_FALSE_POSITIVE_PROBABILITY = 0.05  # per frame
_MIN_SCORE = 0.15


class Scene(msgspec.Struct, forbid_unknown_fields=True):
    """The URL's parameters. The stream ID hashes this struct's repr, so renaming it or a field changes the ID."""

    seed: Annotated[int, Meta(ge=0)] = 0
    view: Annotated[int, Meta(ge=0)] = 0
    people: Annotated[int, Meta(ge=0, le=2000)] = 8
    pillars: Annotated[int, Meta(ge=0, le=100)] = 3
    seconds: Annotated[float, Meta(ge=0, le=1e9)] = 20  # 0 means unlimited
    fps: Annotated[float, Meta(gt=0, le=1000)] = 25
    width: Annotated[int, Meta(ge=160, le=7680)] = 960
    pixels: bool = True
    live: bool = False  # paced in real time, with UTC timestamps


def _parse_scene(url: str) -> Scene:
    parts = urlsplit(url)
    parameters = {"seed": parts.netloc or 0, "view": parts.path.strip("/") or 0} | dict(parse_qsl(parts.query))
    try:
        return msgspec.convert(parameters, Scene, strict=False)
    except msgspec.ValidationError as error:
        raise SourceError(f"{url}: {error}") from error


class Simulator(Source):
    has_detections = True

    def __init__(self, camera: str, url: str) -> None:
        super().__init__(camera)
        scene = _parse_scene(url)
        self._scene = scene
        self.fps = scene.fps
        self.live = scene.live
        self.has_images = scene.pixels
        self.length = round(scene.seconds * scene.fps) or None
        self.stream = compute_stream_id(repr(scene).encode())
        self.width = scene.width
        self.height = scene.width * 9 // 32 * 2  # 16:9, rounded down to an even number
        self._world = World(scene.seed, scene.people, scene.pillars)
        self._view = View(self._world, scene.view, self.width, self.height)
        self._pillar_boxes = self._view.project_boxes(self._world.pillar_positions, PILLAR_WIDTH, PILLAR_HEIGHT)
        self.homography = self._view.homography

    def read_frames(self) -> Iterator[Frame]:
        start_time = 0.0
        if self.live:
            start_time = time.time()
            self.stream = int(start_time * 1000)
        first_number = int(max(self.seek_time, 0) * self.fps) + 1
        for frame_number in range(first_number, self.length + 1) if self.length else itertools.count(first_number):
            capture_time = start_time + (frame_number - 1) / self.fps
            if self.live and self.stop_requested.wait(capture_time - time.time()):
                return
            ids, boxes = self.get_ground_truth(capture_time)
            frame = self.create_frame(frame_number, capture_time, self.width, self.height)
            frame.recorded = self._simulate_detections(ids, boxes, capture_time).astype("<f4").tobytes()
            frame.is_simulated = True
            if self.has_images:
                frame.image = FrameImage(self._render_image(ids, boxes, capture_time))
            yield frame

    def get_ground_truth(self, capture_time: float) -> tuple[np.ndarray, np.ndarray]:
        """The ground truth: (n,) IDs and (n, 4) boxes of the people inside the image, occluded or not."""
        ids, positions, heights = self._world.get_people(capture_time)
        boxes = self._view.project_boxes(positions, _PERSON_ASPECT_RATIO * heights, heights)
        is_inside = (boxes[:, 0] > 0) & (boxes[:, 2] < self.width) & (boxes[:, 3] < self.height)
        return ids[is_inside], boxes[is_inside]

    def _simulate_detections(self, ids: np.ndarray, boxes: np.ndarray, capture_time: float) -> np.ndarray:
        """(m, 6) rows. Occlusion lowers scores and adds box noise; there are also dropouts and false positives."""
        scene = self._scene
        rng = np.random.default_rng([scene.seed, 2, scene.view, round(capture_time * 1000)])
        occlusion = _compute_occlusion_ratios(boxes, self._pillar_boxes)
        scores = (0.93 - occlusion**2 + rng.normal(0, 0.03, len(ids))).clip(0, 1)
        heights = boxes[:, 3:] - boxes[:, 1:2]
        noisy_boxes = boxes + rng.normal(0, 1, boxes.shape) * heights * (0.01 + 0.02 * occlusion[:, None])
        dropout_rng = np.random.default_rng([scene.seed, 3, scene.view, int(capture_time / _DROPOUT_PERIOD_SECONDS)])
        person_count = max(scene.people, 1)
        is_missed = dropout_rng.random(person_count)[(ids - 1) % person_count] < _DROPOUT_PROBABILITY
        detections = np.column_stack([noisy_boxes, scores, np.zeros(len(ids))])[(scores > _MIN_SCORE) & ~is_missed]
        if rng.random() < _FALSE_POSITIVE_PROBABILITY:
            x, y = rng.uniform(0, 0.8, 2) * (self.width, self.height)
            false_positive = (x, y, x + self.width / 25, y + self.width / 9, rng.uniform(0.2, 0.8), 0)
            detections = np.vstack([detections, false_positive])
        return detections

    @functools.cached_property
    def _floor_image(self) -> np.ndarray:
        return render_floor(self._view.homography, self.width, self.height)

    def _render_image(self, ids: np.ndarray, boxes: np.ndarray, capture_time: float) -> np.ndarray:
        image = self._floor_image.copy()
        people = zip(boxes.tolist(), ids.tolist(), strict=True)
        pillars = ((box, None) for box in self._pillar_boxes.tolist())
        for box, person_id in sorted([*people, *pillars], key=lambda pair: pair[0][3]):  # from far to near
            if person_id is None:
                draw_pillar(image, box)
            else:
                draw_person(image, box, self._world.get_attributes(person_id), capture_time)
        return image


def _compute_occlusion_ratios(boxes: np.ndarray, pillar_boxes: np.ndarray) -> np.ndarray:
    """For each of the (n, 4) boxes, the fraction of its area that nearer people and pillars cover."""
    occluders = np.concatenate([boxes, pillar_boxes])
    left, _, right, bottom = boxes.T[:, :, None]
    far, near = np.nonzero((occluders[:, 3] > bottom) & (occluders[:, 0] < right) & (occluders[:, 2] > left))
    overlap_sizes = np.minimum(boxes[far, 2:], occluders[near, 2:]) - np.maximum(boxes[far, :2], occluders[near, :2])
    covered_areas = np.bincount(far, overlap_sizes[:, 0] * overlap_sizes[:, 1].clip(0), len(boxes))
    return (covered_areas / (boxes[:, 2:] - boxes[:, :2]).prod(1)).clip(0, 1)
