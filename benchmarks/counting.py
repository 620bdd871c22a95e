"""Counts on a fixed grid of lines and zones, from recorded detections, against those from the true tracks.

The peer, supervision's LineZone on roboflow's ByteTrack, needs `pip install trackers`.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.datasets import create_stages, parse_arguments, print_header, print_row, read_frames, run_stages
from consumers.region_counters import create_counter, scale_regions
from producers.sources.mot_sequence import SequenceInfo
from producers.sources.text_tables import read_table
from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import CameraCalibration, CountingRegions, Event, Frame, Tracklets

SUITES = ("mot17", "mot15", "crowd")
DWELL_SEQUENCE = "PETS09-S2L1"
_LINE_POSITIONS = (0.25, 0.5, 0.75)
_ZONE_EDGES = (0, 1 / 3, 2 / 3, 1)
_PEDESTRIAN_CLASS = 1

GRID = CountingRegions(
    lines={f"x={x}": ((x, 0), (x, 1)) for x in _LINE_POSITIONS} | {f"y={y}": ((0, y), (1, y)) for y in _LINE_POSITIONS},
    zones={
        f"{left:.2f},{top:.2f}": [(left, top), (right, top), (right, bottom), (left, bottom)]
        for left, right in itertools.pairwise(_ZONE_EDGES)
        for top, bottom in itertools.pairwise(_ZONE_EDGES)
    },
)


@dataclass
class Counts:
    crossings: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by sequence, line and direction
    visits: Counter[tuple[str, str]] = field(default_factory=Counter)  # by sequence and zone
    visit_seconds: float = 0.0

    def __add__(self, other: Counts) -> Counts:
        seconds = self.visit_seconds + other.visit_seconds
        return Counts(self.crossings + other.crossings, self.visits + other.visits, seconds)

    @property
    def mean_dwell_seconds(self) -> float:
        return self.visit_seconds / self.visits.total()


def track_sequence(sequence: Path) -> list[Event]:
    has_video = (sequence / "video.mp4").exists()
    stages = create_stages("detect", "l1", "l2", pixels=has_video, identity=True, crops=False)
    return list(run_stages(read_frames(sequence), *stages))


def count_tracks(sequence: Path, events: Iterable[Event]) -> Counts:
    """Run the identity and analytics stages on the output of l2."""
    reports = [event for event in events if isinstance(event, Tracklets)]
    for report in reports:
        report.calibration = CameraCalibration(regions=GRID)
    identity_stage, analytics_stage = create_stages("identity", "analytics", identity=True)
    joined = identity_stage.process(reports)
    counts = Counts()
    for event in analytics_stage.process([event for event in joined if isinstance(event, GlobalTracks | SiteStep)]):
        if isinstance(event, Crossing):
            counts.crossings[sequence.name, event.line, event.direction] += 1
        elif isinstance(event, Visit):
            counts.visits[sequence.name, event.zone] += 1
            counts.visit_seconds += event.duration
    return counts


def read_true_boxes(sequence: Path) -> np.ndarray:
    """Rows of frame, ID, x1, y1, x2, y2, in frame order. They include people who are wholly hidden."""
    truth = read_table(sequence / "gt/gt.txt", 8)
    has_classes = bool((truth[:, 7] >= 1).all() and (truth[:, 7] % 1 == 0).all())
    truth = truth[(truth[:, 6] != 0) & ((truth[:, 7] == _PEDESTRIAN_CLASS) | (not has_classes))]
    truth[:, 4:6] += truth[:, 2:4]
    return truth[np.argsort(truth[:, 0], kind="stable"), :6]


def count_truth(sequence: Path) -> Counts:
    """With the library's counter, on every frame."""
    info = SequenceInfo(sequence)
    counter = create_counter(GRID, (info.width, info.height))
    for frame_number, rows in itertools.groupby(read_true_boxes(sequence).tolist(), key=lambda row: row[0]):
        time = (frame_number - 1) / info.fps
        counter.add_points([counter.create_point(time, int(row[1]), 0, row[2:]) for row in rows], time)
    counter.flush()
    return Counts(
        Counter({(sequence.name, *key): count for key, count in counter.crossing_counts.items()}),
        Counter({(sequence.name, zone): count for zone, count in counter.visit_counts.items()}),
        sum(counter.visit_seconds.values()),
    )


def count_side_changes(sequence: Path) -> Counts:
    """An independent truth, with no hysteresis: each time that a true foot point changes sides."""
    info = SequenceInfo(sequence)
    truth = read_true_boxes(sequence)
    counts = Counts()
    for person_id in np.unique(truth[:, 1]):
        _, _, left, _, right, bottom = truth[truth[:, 1] == person_id].T
        x = (left + right) / 2 / info.width
        y = bottom / info.height
        for position in _LINE_POSITIONS:
            for name, values, directions in (("x", x, ("right", "left")), ("y", y, ("down", "up"))):
                changes = np.diff((values >= position).astype(int))
                counts.crossings[sequence.name, f"{name}={position}", directions[0]] += int((changes > 0).sum())
                counts.crossings[sequence.name, f"{name}={position}", directions[1]] += int((changes < 0).sum())
    return counts


def count_with_peer(sequence: Path) -> dict[str, Counts]:
    """By the LineZone's configuration."""
    import supervision
    import trackers

    info = SequenceInfo(sequence)
    feet = [supervision.Position.BOTTOM_CENTER]
    options = {
        "defaults": {},
        "foot point": {"triggering_anchors": feet},
        "foot point, 0.3 s": {"triggering_anchors": feet, "minimum_crossing_threshold": round(0.3 * info.fps)},
    }
    lines = scale_regions(GRID.lines, (info.width, info.height))
    line_zones = {}
    for (configuration, arguments), (name, ends) in itertools.product(options.items(), lines.items()):
        start, end = (supervision.Point(*point) for point in ends)
        line_zones[configuration, name] = supervision.LineZone(start, end, **arguments)
    tracker = trackers.ByteTrackTracker(frame_rate=info.fps)
    for rows in _read_detections(sequence):
        tracks = tracker.update(
            supervision.Detections(rows[:, :4], confidence=rows[:, 4], class_id=np.zeros(len(rows), int))
        )
        tracks = tracks[tracks.tracker_id >= 0] if len(tracks) else tracks
        for line_zone in line_zones.values():
            line_zone.trigger(tracks)
    counts = {configuration: Counts() for configuration in options}
    for (configuration, name), line_zone in line_zones.items():
        inward, outward = ("right", "left") if name.startswith("x") else ("up", "down")  # "in" is left of the line
        counts[configuration].crossings[sequence.name, name, inward] = line_zone.in_count
        counts[configuration].crossings[sequence.name, name, outward] = line_zone.out_count
    return counts


def _read_detections(sequence: Path) -> Iterator[np.ndarray]:
    for event in read_frames(sequence):
        if isinstance(event, Frame):
            yield np.frombuffer(event.recorded or b"", "<f4").reshape(-1, 6).copy()


def format_total[K](counts: Counter[K], expected: Counter[K]) -> str:
    return f"{counts.total():,} of {expected.total():,} ({counts.total() / expected.total() - 1:+.1%})"


def format_error[K](counts: Counter[K], expected: Counter[K]) -> str:
    """The sum of the absolute errors of all counts, relative to the true total."""
    return f"{((counts - expected) + (expected - counts)).total() / expected.total():.1%}"


def main() -> None:
    data_directory = parse_arguments(__doc__).data
    suites = {suite: sorted(path.parent for path in data_directory.glob(f"{suite}/*/seqinfo.ini")) for suite in SUITES}
    sequences = [sequence for paths in suites.values() for sequence in paths]
    suites["all"] = sequences
    ours = {sequence: count_tracks(sequence, track_sequence(sequence)) for sequence in sequences}
    truths = {sequence: count_truth(sequence) for sequence in sequences}

    def sum_counts(counts: dict[Path, Counts], suite: str) -> Counts:
        return sum((counts[sequence] for sequence in suites[suite]), Counts())

    print_header("Suite", "Crossings", "Visits", "Visit count error", "Mean dwell, s")
    for suite in suites:
        counts = sum_counts(ours, suite)
        truth = sum_counts(truths, suite)
        print_row(
            suite,
            format_total(counts.crossings, truth.crossings),
            format_total(counts.visits, truth.visits),
            format_error(counts.visits, truth.visits),
            f"{counts.mean_dwell_seconds:.2f} of {truth.mean_dwell_seconds:.2f}",
        )
    for sequence in sequences:
        if sequence.name == DWELL_SEQUENCE:
            dwell_seconds = f"{ours[sequence].mean_dwell_seconds:.2f} of {truths[sequence].mean_dwell_seconds:.2f}"
            print(f"\nMean dwell on {DWELL_SEQUENCE}: {dwell_seconds} s")

    methods = {"trackbus": ours}
    for sequence in sequences:
        for configuration, counts in count_with_peer(sequence).items():
            methods.setdefault(f"LineZone, {configuration}", {})[sequence] = counts
    side_changes = {sequence: count_side_changes(sequence) for sequence in sequences}
    for title, references in (("Crossing count error", truths), ("Against every true change of side", side_changes)):
        print_header(title, *suites)
        for name, method in methods.items():
            pairs = [(sum_counts(method, suite), sum_counts(references, suite)) for suite in suites]
            print_row(name, *(format_error(counts.crossings, truth.crossings) for counts, truth in pairs))


if __name__ == "__main__":
    main()
