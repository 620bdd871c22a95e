"""Re-identification between views that do not overlap: videos cut in two, and unrelated videos as one site.

Each video becomes two cameras, with a blind strip between them that is a tenth of its width.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import (
    create_stages,
    find_video_sequences,
    parse_arguments,
    print_header,
    print_row,
    read_frames,
    run_stages,
)
from consumers.conversion import decode_rows
from producers.sources.text_tables import read_table
from schemas.events import Event, Frame, Identities, Tracklets, Tracks
from schemas.id_map import GlobalIdMap
from schemas.image import FrameImage
from trackbus import evaluation
from trackcore.l2.window_tracker import match_by_overlap

STRIP_CENTRES = (0.35, 0.5, 0.65)  # As ratios of the video's width.
_HALF_STRIP_WIDTH = 0.05

type TrackKey = tuple[str, int]  # camera, track ID


class TrueTrack(NamedTuple):
    person: int  # The true ID that the track follows most, or 0.
    first_time: float
    last_time: float


def track_camera(frames: Iterable[Event]) -> list[Event]:
    return list(run_stages(frames, *create_stages("detect", "l1", "l2", identity=True)))


def assign_global_ids(cameras: Iterable[list[Event]]) -> list[Identities]:
    reports = [event for events in cameras for event in events if isinstance(event, Tracklets)]
    outputs = run_stages(sorted(reports, key=lambda report: report.time), *create_stages("identity"))
    return [event for event in outputs if isinstance(event, Identities)]


def get_final_ids(events: list[Identities]) -> dict[TrackKey, int]:
    """Return each track's last global ID, after all merges. A track without one is left out."""
    id_map = GlobalIdMap()
    for event in events:
        id_map.apply_event(event)
    keys = [(assignment.camera, assignment.track) for event in events for assignment in event.assignments]
    return {key: assigned.merged_id for key in keys if (assigned := id_map.find_id(*key))}


def get_views(width: int, strip_centre: float) -> dict[str, tuple[int, int]]:
    """Return each camera's left and right edge, in pixels."""
    return {
        "left": (0, round(width * (strip_centre - _HALF_STRIP_WIDTH))),
        "right": (round(width * (strip_centre + _HALF_STRIP_WIDTH)), width),
    }


def read_view(sequence: Path, camera: str, left: int, right: int) -> Iterator[Event]:
    """Read part of a video as a camera. A box is detected if at least half of it is in view."""
    for event in read_frames(sequence):
        if isinstance(event, Frame):
            boxes = decode_rows(event.recorded or b"")
            widths = boxes[:, 2] - boxes[:, 0]
            boxes[:, 0:3:2] = boxes[:, 0:3:2].clip(left, right) - left
            event.recorded = boxes[boxes[:, 2] - boxes[:, 0] >= widths / 2].tobytes()
            event.image = FrameImage(np.ascontiguousarray(np.asarray(event.image)[:, left:right]))
            event.width = right - left
            event.motion = None
        event.camera = camera
        yield event


def find_true_tracks(sequence: Path, events: list[Event], left: int) -> dict[TrackKey, TrueTrack]:
    """Label the tracks of a view that starts `left` pixels into the video."""
    truth = read_table(sequence / "gt/gt.txt", 7)
    votes = defaultdict(Counter)
    times = defaultdict(list)
    for frame in (event for event in events if isinstance(event, Tracks) and event.ids):
        rows = truth[truth[:, 0] == frame.frame_number]
        boxes = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]) - (left, 0, left, 0)
        boxes[:, ::2] = boxes[:, ::2].clip(0, frame.width)
        matches = match_by_overlap(np.array(frame.boxes, np.float32), boxes.astype(np.float32))
        for track_id, match in zip(frame.ids, matches, strict=True):
            votes[frame.camera, track_id][int(rows[match, 1]) if match >= 0 else 0] += 1
            times[frame.camera, track_id].append(frame.time)
    return {key: TrueTrack(votes[key].most_common(1)[0][0], min(times[key]), max(times[key])) for key in votes}


def track_cut_video(sequence: Path, strip_centre: float) -> tuple[list[list[Event]], dict[TrackKey, TrueTrack]]:
    cameras = []
    true_tracks = {}
    for camera, (left, right) in get_views(evaluation.SequenceInfo(sequence).width, strip_centre).items():
        cameras.append(track_camera(read_view(sequence, camera, left, right)))
        true_tracks |= find_true_tracks(sequence, cameras[-1], left)
    return cameras, true_tracks


def count_hand_overs(tracks: dict[TrackKey, TrueTrack], global_ids: dict[TrackKey, int]) -> Counter[str]:
    """A hand-over is a track whose person's previous track, by true or by global ID, was in the other view."""
    counts: Counter[str] = Counter()
    keys = sorted(tracks, key=lambda key: tracks[key].first_time)
    for index, key in enumerate(keys):
        same_person = [other for other in keys[:index] if tracks[other].person == tracks[key].person > 0]
        same_id = [other for other in keys[:index] if key in global_ids and global_ids.get(other) == global_ids[key]]
        for earlier_keys, total_name, confirming_keys, confirmed_name in (
            (same_person, "true", same_id, "found"),
            (same_id, "made", same_person, "correct"),
        ):
            previous = max(earlier_keys, key=lambda other: tracks[other].last_time, default=key)
            if previous[0] != key[0]:
                counts[total_name] += 1
                if previous in confirming_keys:
                    counts[confirmed_name] += 1
    return counts


def count_cross_camera_tracks(global_ids: dict[TrackKey, int]) -> int:
    """Return how many tracks share their global ID with another camera."""
    cameras = defaultdict(set)
    for (camera, _), global_id in global_ids.items():
        cameras[global_id].add(camera)
    return sum(len(cameras[global_id]) > 1 for global_id in global_ids.values())


def main() -> None:
    sequences = find_video_sequences(parse_arguments(__doc__).data)
    print_header("Blind strip", "True hand-overs", "Found", "Made", "Correct")
    totals: Counter[str] = Counter()
    for sequence in sequences:
        counts: Counter[str] = Counter()
        for strip_centre in STRIP_CENTRES:
            cameras, true_tracks = track_cut_video(sequence, strip_centre)
            counts += count_hand_overs(true_tracks, get_final_ids(assign_global_ids(cameras)))
        totals += counts
        print_row(sequence.name, *(counts[name] for name in ("true", "found", "made", "correct")))
    precision = totals["correct"] / max(totals["made"], 1)
    print(f"\nprecision {precision:.1%}, recall {totals['found'] / max(totals['true'], 1):.1%}")
    global_ids = get_final_ids(assign_global_ids(track_camera(read_frames(sequence)) for sequence in sequences))
    print(
        f"unrelated videos: {count_cross_camera_tracks(global_ids)} of {len(global_ids)} tracks merged across cameras"
    )


if __name__ == "__main__":
    main()
