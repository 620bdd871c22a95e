"""The l2 stage, behind the l1 stage."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.aggregation import TrackletAggregator
from schemas.events import DeadLetter, EndOfStream, IdleTick, Tracklets
from schemas.image import FrameImage
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.processes import run_local
from tests.support.scenes import (
    create_stages,
    make_detections_event,
    make_moving_box,
    read_frames,
    run_stages,
    select_tracks,
    write_sequence,
)
from trackbus import evaluation
from trackcore.l2.linker import TrackletLinker
from trackcore.vision.embeddings import quantize_embeddings


def run_l1_and_l2(frames, embeddings=(), **options):
    events = [make_detections_event(number, detections) for number, detections in enumerate(frames, 1)]
    for event, frame_embeddings in zip(events, embeddings, strict=False):
        event.embeddings = quantize_embeddings(frame_embeddings).tobytes() if frame_embeddings else b""
    end = EndOfStream(camera="a", stream=1, frame_number=len(frames))
    return run_stages([*events, end], *create_stages("l1", "l2", **options))


def get_final_tracks(frames, embeddings=(), **options):
    return select_tracks(run_l1_and_l2(frames, embeddings, **options))


def make_frames_with_gap(frame_count, gap, speed=3):
    return [[] if index in gap else [make_moving_box(index, speed=speed)] for index in range(frame_count)]


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([7, 30]), st.sampled_from([0, 0.4, 1]), st.integers(1, 10), st.data())
def test_output_older_than_lag_is_independent_of_later_input(seed, fps, lag, k, data):
    frames = read_frames({"a": f"sim://{seed}/0?seconds=8&fps={fps}&pixels=0"})
    *events, end = run_stages(frames, *create_stages("detect", "l1"))
    (stage,) = create_stages("l2", lag=lag, k=k)
    outputs = []
    for event in events:
        outputs += select_tracks(stage.process([event]))
        assert all(event.time - pending.time < lag + 1e-5 for pending in events[len(outputs) : event.frame_number])
    outputs += select_tracks(stage.process([end]))
    assert [event.frame_number for event in outputs] == [event.frame_number for event in events]
    assert all(len(set(event.ids)) == len(event.ids) for event in outputs)

    cut_index = data.draw(st.integers(1, len(events)))
    truncated_outputs = select_tracks(run_stages([*events[:cut_index], end], *create_stages("l2", lag=lag, k=k)))
    final_count = sum(events[cut_index - 1].time - event.time >= lag for event in truncated_outputs)
    assert truncated_outputs[:final_count] == outputs[:final_count]


def test_link_fills_and_marks_a_short_gap():
    tracks = get_final_tracks(make_frames_with_gap(90, range(40, 50)))
    assert {tuple(event.ids) for event in tracks} == {(1,)}
    assert [event.frame_number for event in tracks if event.origins == ["filled"]] == list(range(41, 51))
    assert tracks[45].boxes[0] == pytest.approx(make_moving_box(45)[:4], abs=1)


@pytest.mark.parametrize(
    ("options", "expected_id"),
    [({}, 1), ({"relink_time": 2}, 2), ({"l2": "off"}, 2), ({"l2": "off", "max_age": 4}, 1)],
    ids=str,
)
def test_id_after_a_long_occlusion_follows_the_settings(options, expected_id):
    frames = make_frames_with_gap(220, range(60, 150), speed=1)
    embeddings = [[[1, 0]] * len(detections) for detections in frames]
    assert get_final_tracks(frames, embeddings, **options)[-1].ids == [expected_id]


@pytest.mark.parametrize(("turning_left", "absent_frame_count", "expected_id"), [(0, 60, 2), (0, 15, 1), (500, 60, 1)])
def test_link_does_not_continue_a_track_that_left_the_image(turning_left, absent_frame_count, expected_id):
    """Somebody walks left, disappears at `turning_left`, and a box with the same embedding walks back from there."""
    lefts = [turning_left + 2 * index for index in range(60)]
    returning = [[[left, 20, left + 40, 120, 0.9]] for left in lefts]
    frames = returning[::-1] + [[]] * absent_frame_count + returning
    embeddings = [[[1, 0]] * len(detections) for detections in frames]
    assert get_final_tracks(frames, embeddings)[-1].ids == [expected_id]


def test_link_corrects_a_swap_after_the_tracks_separate():
    """Two people meet and turn back. Their embeddings are known only while they are apart."""
    offsets = [abs(index - 40) for index in range(90)]
    frames = [[[x, 20, x + 40, 120, 0.9] for x in (300 - offset, 300 + offset)] for offset in offsets]
    embeddings = [[[1, 0], [0, 1]] if offset > 10 else [[0, 0]] * 2 for offset in offsets]

    def get_leftmost_ids(tracks):
        return [event.ids[np.argmin(event.boxes, axis=0)[0]] for event in (tracks[0], tracks[-1])]

    assert get_leftmost_ids(get_final_tracks(frames, embeddings, l2="off")) == [1, 2]
    assert get_leftmost_ids(get_final_tracks(frames, embeddings)) == [1, 1]


def test_link_adds_tentative_frames_and_drops_short_tracks():
    frames = make_frames_with_gap(70, range(10))
    for index in range(20, 24):
        frames[index].append(make_moving_box(index, 2))
    assert [event.ids for event in get_final_tracks(frames)] == [[]] * 10 + [[1]] * 60
    l1_tracks = get_final_tracks(frames, l2="off")
    assert l1_tracks[10].ids == []
    assert l1_tracks[23].ids == [1, 2]


@pytest.mark.parametrize("l2_tracker", ["bytetrack", "ocsort"])
@pytest.mark.parametrize(("k", "expected_id"), [(1, 2), (3, 1), (10, 1)])  # the maximum age is 30 windows
def test_window_changes_only_ids(l2_tracker, k, expected_id):
    frames = make_frames_with_gap(101, range(20, 60), speed=0)
    l1_tracks = get_final_tracks(frames, tracker="bytetrack", l2="off")
    tracks = get_final_tracks(frames, tracker="bytetrack", l2="window", l2_tracker=l2_tracker, k=k)
    assert [event.boxes for event in tracks] == [event.boxes for event in l1_tracks]
    assert l1_tracks[-1].ids == [2]
    assert tracks[-1].ids == [expected_id]


@pytest.mark.parametrize(
    "options", [{"l2": "window", "k": 10}, {"relink_time": 12}, {"l2": "off", "max_age": 12}], ids=str
)
def test_ended_track_never_starts_again(options):
    frames = make_frames_with_gap(400, range(60, 300), speed=0)
    embeddings = [[[1, 0]] * len(detections) for detections in frames]
    reports = [event for event in run_l1_and_l2(frames, embeddings, **options) if isinstance(event, Tracklets)]
    started_ids = [tracklet.id for report in reports for tracklet in report.tracklets if tracklet.state == "started"]
    assert started_ids == ([1, 2] if options.get("l2") == "window" else [1])


@pytest.mark.parametrize(("owner", "method_name"), [(TrackletLinker, "update"), (TrackletAggregator, "add_frame")])
def test_bug_on_one_frame_loses_no_pending_frame(monkeypatch, owner, method_name):
    method = getattr(owner, method_name)
    calls = []

    def fail_on_frame_50(*arguments):
        calls.append(arguments)
        if len(calls) == 50:
            raise ZeroDivisionError
        return method(*arguments)

    monkeypatch.setattr(owner, method_name, fail_on_frame_50)
    events = run_l1_and_l2(make_frames_with_gap(70, []))
    assert sum(isinstance(event, DeadLetter) for event in events) == 1
    frame_numbers = [event.frame_number for event in select_tracks(events) if event.frame_number != 50]
    assert frame_numbers == [*range(1, 50), *range(51, 71)]


def test_expire_appearance_leaves_snapshots_independent_of_appearance():
    def run_until_expiry(pixel_value, embedding):
        stages = create_stages("l1", "l2", rescue="off")
        image = FrameImage(np.full((270, 480, 3), pixel_value, np.uint8))
        fields = {"image": image, "embeddings": quantize_embeddings([embedding]).tobytes()}
        events = [make_detections_event(number, [[400, 200, 600, 700, 0.9]], **fields) for number in range(1, 51)]
        run_stages(events, *stages)
        before = [encode_snapshot(stage.store.snapshot("a")) for stage in stages]
        for stage in stages:
            stage.expire_appearance("a")
        return stages, before, [encode_snapshot(stage.store.snapshot("a")) for stage in stages]

    stages, first_before, first_after = run_until_expiry(50, [1, 0])
    _, second_before, second_after = run_until_expiry(200, [0, 1])
    assert all(first != second for first, second in zip(first_before, second_before, strict=True))
    assert first_after == second_after
    tracks = select_tracks(run_stages([EndOfStream(camera="a", stream=1, frame_number=50)], *stages))
    assert [event.ids for event in tracks] == [[1]] * 30


def test_idle_tick_flushes_but_ends_no_track():
    stages = create_stages("l1", "l2")
    events = [make_detections_event(number, [make_moving_box(number)]) for number in range(1, 41)]
    tick = IdleTick(camera="a", stream=1, frame_number=20, time=9)
    assert len(select_tracks(run_stages([*events[:20], tick], *stages))) == 20
    end = EndOfStream(camera="a", stream=1, frame_number=40)
    assert {tuple(event.ids) for event in select_tracks(run_stages([*events[20:], end], *stages))} == {(1,)}


def test_snapshot_size_does_not_grow_with_ended_tracks():
    stages = create_stages("l1", "l2")
    sizes = []
    for numbers in np.arange(1, 6001).reshape(10, -1).tolist():
        events = [
            make_detections_event(number, [make_moving_box(number % 20, number // 20 % 30)]) for number in numbers
        ]
        run_stages(events, *stages)
        sizes.append(sum(len(encode_snapshot(stage.store.snapshot("a"))) for stage in stages))
    assert stages[1].store.get_next_id("a") > 250
    assert sizes[-1] < 1.1 * sizes[1]


def test_accuracy_on_simulated_scenes(tmp_path):
    scenes = [write_sequence(tmp_path / f"suite/{seed}", f"sim://{seed}/0?seconds=30&people=14") for seed in range(3)]
    flags_by_name = {"final": [], "l1": ["--l2", "off"], "bytetrack": ["--l2", "off", "--tracker", "bytetrack"]}
    scores = {}
    for name, flags in flags_by_name.items():
        run_local(*scenes, "--detector", "recorded", "--format", "mot", "--out", tmp_path / name, *flags)
        scores[name] = evaluation.score_sequences(scenes, tmp_path / name)["all"]
    assert scores["final"]["HOTA"] > 89
    assert scores["final"]["IDF1"] > 91
    assert scores["final"]["HOTA"] > scores["l1"]["HOTA"] + 5 > scores["bytetrack"]["HOTA"] + 5


def test_off_mode_with_huge_l1_id_rejects_the_frame_and_keeps_a_restorable_snapshot():
    events = [make_detections_event(number, [make_moving_box(number)]) for number in range(1, 11)]
    l1_stage, l2_stage = create_stages("l1", "l2", l2="off")
    l1_events = l1_stage.process(events)
    l1_events[-2].ids = [2**62]
    outputs = [event for event in l2_stage.process(l1_events) if not isinstance(event, Tracklets)]
    *_, dead_letter, last_tracks = outputs
    assert "the limit is" in dead_letter.reason
    assert last_tracks.ids == [1]
    assert decode_snapshot(encode_snapshot(l2_stage.store.snapshot("a")), Snapshot).next_id == 2
