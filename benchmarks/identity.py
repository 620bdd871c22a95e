"""Global IDs at calibrated sites: accuracy, tolerance of clock errors, and the reliability of `confidence`."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.datasets import create_stages, parse_arguments, print_header, print_row, read_frames, run_stages
from consumers.sinks.mot import GlobalMotSink
from consumers.sinks.output_directory import OutputDirectory
from producers.sources.text_tables import read_table
from schemas.events import Event, Identities, Tracklets, Tracks
from schemas.id_map import NO_GLOBAL_ID, GlobalIdMap
from trackbus import evaluation
from trackbus.config.settings import Settings
from trackcore.kernels.geometry import compute_iou
from trackcore.l2.window_tracker import match_by_overlap

_CLOCK_ERROR_SECONDS = 0.1
_CONFIDENCE_EDGES = (0.0, 0.7, 0.85, 0.95, 1.0)
_CONTEXT_SECONDS = 2.0
_MIN_IOU = 0.5  # as in IDF1


def track_camera(sequence: Path) -> list[Event]:
    """Return a camera's final tracks and reports. Without recorded detections, the default detector runs."""
    has_detections = (sequence / "det/det.txt").exists()
    detector = "recorded" if has_detections else Settings().detector
    stages = create_stages("detect", "l1", "l2", pixels=not has_detections, detector=detector, identity=True)
    events = run_stages(read_frames(sequence, recorded=has_detections), *stages)
    return [event for event in events if isinstance(event, Tracks | Tracklets)]


def assign_global_ids(events: list[Event], late_camera: str | None = None) -> list[Event]:
    """Return `events` in time order, with the identities events among them. `late_camera` gets a clock error."""
    (stage,) = create_stages("identity", identity=True)
    outputs: list[Event] = []
    for event in sorted(events, key=lambda event: event.time):
        outputs.append(event)
        if isinstance(event, Tracklets):
            if event.camera == late_camera:
                calibration = msgspec.structs.replace(event.calibration, time_offset=_CLOCK_ERROR_SECONDS)
                event = msgspec.structs.replace(event, calibration=calibration)
            outputs += stage.process([event])
    return outputs


def score_global_ids(suite: Path, events: list[Event]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        sink = GlobalMotSink(OutputDirectory(Path(directory), []))
        for event in events:
            sink.write_event(event)
        sink.close()
        return evaluation.score_site(suite, Path(directory))["as published"]["IDF1"]


def judge_assignments(suite: Path, events: list[Event]) -> list[tuple[float, bool]]:
    """Return each assignment's confidence and whether it is right.

    It is right if the track's true person is the one whom that global ID's other tracks showed in the
    _CONTEXT_SECONDS up to then. Assignments with no such tracks, or with no true person, are left out.
    """
    id_map = GlobalIdMap()
    assignments = []
    for event in events:
        if isinstance(event, Identities):
            id_map.apply_event(event)
            assignments += event.assignments
    truth = {sequence.name: read_table(sequence / "gt/gt.txt", 7) for sequence in evaluation.find_sequences(suite)}
    labelled_boxes = defaultdict(list)  # by global ID: time, camera and track ID, true ID
    for frame in (event for event in events if isinstance(event, Tracks) and event.ids):
        rows = truth[frame.camera][truth[frame.camera][:, 0] == frame.frame_number]
        true_boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]).astype(np.float32)
        matches = match_by_overlap(np.array(frame.boxes, np.float32), true_boxes)
        for track_id, box, match in zip(frame.ids, frame.boxes, matches, strict=True):
            is_labelled = match >= 0 and compute_iou(tuple(box), tuple(true_boxes[match].tolist())) >= _MIN_IOU
            if is_labelled and (assigned := id_map.find_id(frame.camera, track_id, frame.time)):
                labelled_boxes[assigned.published_id].append((frame.time, (frame.camera, track_id), rows[match, 1]))
    results = []
    for assignment in assignments:
        own_ids: Counter[float] = Counter()
        other_ids: Counter[float] = Counter()
        for time, track, true_id in labelled_boxes[assignment.global_id]:
            if track == (assignment.camera, assignment.track):
                if 0 <= time - assignment.since <= _CONTEXT_SECONDS:
                    own_ids[true_id] += 1
            elif 0 <= assignment.since - time <= _CONTEXT_SECONDS:
                other_ids[true_id] += 1
        if own_ids and other_ids:
            results.append((assignment.confidence, own_ids.most_common(1)[0][0] == other_ids.most_common(1)[0][0]))
    return results


def count_people(events: list[Event]) -> int:
    identities = [event for event in events if isinstance(event, Identities)]
    return len({assignment.global_id for event in identities for assignment in event.assignments} - {NO_GLOBAL_ID})


def print_reliability_table(results: dict[str, list[tuple[float, bool]]]) -> None:
    print_header("Site", "Confidence", "Assignments", "Mean confidence, %", "Right, %")
    for name, site_results in results.items():
        confidences, is_right = np.reshape(site_results, (-1, 2)).T
        bins = np.digitize(confidences, _CONFIDENCE_EDGES[1:-1])
        for index in np.unique(bins):
            is_in_bin = bins == index
            label = f"{_CONFIDENCE_EDGES[index]:g} to {_CONFIDENCE_EDGES[index + 1]:g}"
            print_row(
                name, label, is_in_bin.sum(), 100 * confidences[is_in_bin].mean(), 100 * is_right[is_in_bin].mean()
            )


def main() -> None:
    arguments = parse_arguments(__doc__, ("WILDTRACK", "CMC2", "EPFL-lab6", "Shelf"))
    print_header("Site", "Cross-camera IDF1", "With one clock 100 ms off", "Global IDs", "People")
    results = {}
    for suite in sorted((arguments.data / "multicam").iterdir()):
        if arguments.only and suite.name not in arguments.only:
            continue
        sequences = evaluation.find_sequences(suite)
        tracked = [event for sequence in sequences for event in track_camera(sequence)]
        events = assign_global_ids(tracked)
        late_events = assign_global_ids(tracked, late_camera=sequences[0].name)
        true_ids = {true_id for sequence in sequences for true_id in read_table(sequence / "gt/gt.txt", 7)[:, 1]}
        scores = score_global_ids(suite, events), score_global_ids(suite, late_events)
        print_row(suite.name, *scores, count_people(events), len(true_ids))
        results[suite.name] = judge_assignments(suite, events)
    print_reliability_table(results)


if __name__ == "__main__":
    main()
