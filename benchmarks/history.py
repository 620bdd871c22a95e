"""History: search across Shelf's cameras, queries and disk use on a simulated day, and its cost in a run on video."""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import av
import numpy as np
from PIL import Image

from benchmarks import history_day
from benchmarks.datasets import parse_arguments, print_header, print_row
from consumers import l1
from consumers.history.sink import HistorySink
from consumers.sinks.output_directory import OutputDirectory
from producers.config import CameraConfig
from producers.sources.text_tables import read_table
from schemas.events import Event, Tracklets
from schemas.image import FrameImage
from trackbus import factory
from trackbus.config.history import resolve_history_config
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.runners.local import Pipeline
from trackcore import History, embed_image
from trackcore.arrays import Array
from trackcore.history.database import read_snapshot
from trackcore.kernels.geometry import compute_ioa_matrix, compute_iou
from trackcore.vision.images import crop_image, pad_and_clip_box

QUERY_FRAME_INTERVAL = 15
MAX_CLEAR_OVERLAP = 0.5
REPEAT_COUNT = 3
_MIN_IOU = 0.5  # of a point and a true box
_SITE = "multicam/Shelf"


class Recording(NamedTuple):
    reports: list[Tracklets]
    cpu_seconds: dict[str, float]  # of the "run", and of its parts by name


class QueryCrop(NamedTuple):
    true_id: int
    pixels: Array
    is_clear: bool  # other people's true boxes cover at most MAX_CLEAR_OVERLAP of it
    covering_ids: list[int]  # the other people whose true box alone covers more than that


class SearchResult(NamedTuple):
    is_right: bool
    is_clear: bool
    is_covering_person: bool  # the first match is one of the crop's `covering_ids`


class _ReportCollector(list[Tracklets]):
    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracklets):
            self.append(event)


@contextlib.contextmanager
def time_calls(owner: object, name: str, cpu_seconds: Counter[str], part: str) -> Iterator[None]:
    """Add the calling thread's CPU time in `owner.name` to `cpu_seconds[part]`."""
    function = getattr(owner, name)

    @wraps(function)
    def call_function(*arguments: object) -> object:
        start_seconds = time.thread_time()
        result = function(*arguments)
        cpu_seconds[part] += time.thread_time() - start_seconds
        return result

    with mock.patch.object(owner, name, call_function):
        yield


def create_history_sink(directory: Path) -> HistorySink:
    return HistorySink(OutputDirectory(directory, []), resolve_history_config(Settings()), has_live_sources=False)


@cache
def record_site(site: Path) -> Recording:
    """Run the default pipeline once on all cameras."""
    settings = Settings()
    config = resolve_config(settings)
    stages = {role: factory.create_stage(role, config) for role in config.roles}
    cameras = {path.name: CameraConfig(source=str(path)) for path in sorted(site.iterdir())}
    reports = _ReportCollector()
    cpu_seconds = Counter[str]()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(create_history_sink(Path(directory))) as sink,
        time_calls(sink, "write_event", cpu_seconds, "Writing history"),
        time_calls(l1, "_create_crops", cpu_seconds, "Selecting and encoding crops"),
        time_calls(stages["identity"], "process", cpu_seconds, "The identity stage, with the join of global IDs"),
        time_calls(stages["analytics"], "process", cpu_seconds, "The analytics stage"),
    ):
        start_seconds = time.process_time()
        multiplexer = factory.create_multiplexer(settings, cameras, encoded=False)
        Pipeline(list(stages.values()), [reports, sink]).run(multiplexer, threading.Event())
        cpu_seconds["run"] = time.process_time() - start_seconds
    return Recording(reports, cpu_seconds)


def print_cost(data_directory: Path) -> None:
    cpu_seconds = record_site(data_directory / _SITE).cpu_seconds
    print_header("A default run on Shelf", "CPU seconds", "Share")
    for part, seconds in cpu_seconds.items():
        print_row(part, f"{seconds:.2f}", f"{seconds / cpu_seconds['run']:.1%}")


def read_true_boxes(sequence: Path) -> Array:
    """Return rows of frame number, true ID, x1, y1, x2, y2."""
    rows = read_table(sequence / "gt/gt.txt", 6)[:, :6].astype(float)
    rows[:, 4:] += rows[:, 2:4]
    return rows


def read_query_crops(sequence: Path) -> Iterator[QueryCrop]:
    """Yield every true box on some frames, even one that shows nothing of its person."""
    truth = read_true_boxes(sequence)
    with av.open(sequence / "video.mp4") as video:
        for number, frame in itertools.islice(enumerate(video.decode(video=0), 1), 0, None, QUERY_FRAME_INTERVAL):
            image = frame.to_ndarray(format="rgb24")
            rows = truth[truth[:, 0] == number]
            for row in rows:
                pixels = crop_image(image, pad_and_clip_box(row[2:], 0, 0, image))
                others = rows[rows[:, 1] != row[1]]
                (overlaps,) = compute_ioa_matrix(row[None, 2:].copy(), others[:, 2:].copy())
                covering_ids = others[overlaps > MAX_CLEAR_OVERLAP, 1].astype(int).tolist()
                if min(pixels.shape[:2]) >= 8:
                    yield QueryCrop(int(row[1]), pixels, overlaps.sum() <= MAX_CLEAR_OVERLAP, covering_ids)


def match_true_ids(history: History, site: Path) -> dict[int, int]:
    """Map each global ID to the true ID that most of its points overlap, or to 0 if most overlap none."""
    votes: dict[int, Counter[int]] = {}
    for sequence in site.iterdir():
        truth = read_true_boxes(sequence)
        with av.open(sequence / "video.mp4") as video:
            fps = float(video.streams.video[0].average_rate)
        for point in history.query("tracks", camera=sequence.name):
            rows = truth[truth[:, 0] == round(point["time"] * fps) + 1]
            box = np.array([point[name] for name in ("x1", "y1", "x2", "y2")], float)
            ious = np.array([compute_iou(box, true_box) for true_box in rows[:, 2:]])
            true_id = int(rows[ious.argmax(), 1]) if ious.max(initial=0) >= _MIN_IOU else 0
            votes.setdefault(point["global_id"], Counter())[true_id] += 1
    return {global_id: counts.most_common(1)[0][0] for global_id, counts in votes.items()}


def write_held_out_history(directory: Path, reports: list[Tracklets], held_out_camera: str) -> History:
    config = resolve_config(Settings())
    with contextlib.closing(create_history_sink(directory)) as sink:
        pipeline = Pipeline([factory.create_stage(role, config) for role in ("identity", "analytics")], [sink])
        pipeline.process(sorted((r for r in reports if r.camera != held_out_camera), key=lambda report: report.time))
    return History(directory)


def print_search(data_directory: Path) -> None:
    site = data_directory / _SITE
    accuracy_names = ("Clear true boxes", "All true boxes", "Errors that name whoever covers most of the box")
    print_header("Right person first", "People in the history", *accuracy_names)
    site_results = []
    for sequence in sorted(site.iterdir()):
        results = []
        with tempfile.TemporaryDirectory() as directory:
            history = write_held_out_history(Path(directory), record_site(site).reports, sequence.name)
            true_ids = match_true_ids(history, site)
            for crop in read_query_crops(sequence):
                height, width = crop.pixels.shape[:2]
                (match,) = history.search(crop.pixels, box=(0, 0, width, height), limit=1)
                found_id = true_ids[match.global_id]
                results.append(SearchResult(found_id == crop.true_id, crop.is_clear, found_id in crop.covering_ids))
            print_row(f"{sequence.name} held out", len(history.query("people")), *format_accuracies(results))
        site_results += results
    print_row("All", "", *format_accuracies(site_results))


def format_accuracies(results: list[SearchResult]) -> list[str]:
    is_right, is_clear, is_covering_person = np.array(results).T
    accuracies = [f"{subset.mean():.1%} of {len(subset)}" for subset in (is_right[is_clear], is_right)]
    return [*accuracies, f"{is_covering_person.sum()} of {(~is_right).sum()}"]


def time_median(function: Callable[[], object]) -> str:
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return f"{statistics.median(durations):.3f}"


def time_command(*arguments: object) -> str:
    command = [sys.executable, "-m", "trackbus", *map(str, arguments)]
    return time_median(lambda: subprocess.run(command, check=True, capture_output=True))


def print_day(data_directory: Path) -> None:
    small_crop = Image.fromarray(next(read_query_crops(data_directory / _SITE / "cam0")).pixels)
    small_crop.thumbnail((192, 192))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "history.db"
        photo_path = Path(directory) / "photo.png"
        small_crop.save(photo_path)
        pixels = np.asarray(small_crop)
        history_day.write_day(path, embed_image(pixels), FrameImage(pixels).jpeg())
        history = History(path)
        start_time = history_day.START_TIME + 14 * 3600 + 3 * 60
        print_header("A day of 20 cameras", "Rows", "Library, s", "Command, s")
        for kind in ("segments", "tracks", "counts"):
            for flags, filters in (
                (["--at", "14:03"], {"start_time": start_time, "end_time": start_time + 60}),
                (["--person", history_day.TARGET_ID], {"person": history_day.TARGET_ID}),
            ):
                query = partial(history.query, kind, **filters)
                name = f"{kind} of one {'person' if 'person' in filters else 'minute'}"
                print_row(name, len(query()), time_median(query), time_command("query", kind, *flags, "--out", path))
        search = partial(history.search, photo_path)
        assert search()[0].global_id == history_day.TARGET_ID
        print_row("search", len(search()), time_median(search), time_command("search", photo_path, "--out", path))
        print_disk_use(path)


def print_disk_use(path: Path) -> None:
    with read_snapshot(path) as connection:
        sizes = dict(
            connection.execute("SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_schema USING (name) GROUP BY 1")
        )
    sizes["crops"] *= 24 / history_day.HOURS_WITH_CROPS
    print_header(f"{history_day.TRACKS_PER_CAMERA:,} tracks of {history_day.TRACK_SECONDS} s", "MB a camera and day")
    for table in ("points", "segments", "crossings", "visits", "embeddings", "crops"):
        print_row(table, sizes[table] / history_day.CAMERA_COUNT / 1e6)


TABLES = {"cost": print_cost, "search": print_search, "day": print_day}


def main() -> None:
    options = parse_arguments(__doc__, TABLES)
    for name in options.only or TABLES:
        TABLES[name](options.data)


if __name__ == "__main__":
    main()
