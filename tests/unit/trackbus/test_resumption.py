"""Running the same command again after an interruption."""

import json

import av
import numpy as np
import pytest

from consumers.sinks.jsonl import JsonLinesSink
from schemas.events import Tracks
from tests.support.onnx_models import write_yolo_model
from tests.support.recordings import write_clip
from trackbus.cli import console, run_command
from trackbus.config.loader import load_configuration

SIMULATED_SOURCES = ["long=sim://3/0?seconds=12&people=4&pixels=false", "short=sim://3/1?seconds=1&pixels=false"]


class CrashError(Exception):
    pass


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """It runs in this process, and stops or crashes once a camera's frame `stop_at` has passed l1."""

    def run(sources, stop_at=None, is_crash=False, **flags):
        stop_events = []
        write_event = JsonLinesSink.write_event

        def write_or_interrupt(sink, event):
            if isinstance(event, Tracks) and (event.level, event.frame_number) == (1, stop_at):
                if is_crash:
                    raise CrashError
                stop_events[0].set()
            write_event(sink, event)

        flags = {"detector": "recorded", "rescue": "off", "appearance": "colour", "out": tmp_path / "out"} | flags
        with monkeypatch.context() as patch:
            patch.setattr(console, "stop_on_signal", lambda stop: stop_events.append(stop))
            patch.setattr(JsonLinesSink, "write_event", write_or_interrupt)
            patch.setattr("trackbus.runners.local._MAX_BATCH_SIZE", 2)
            patch.setattr("trackbus.runners.local._MAX_IMAGE_BATCH_SIZE", 2)
            return run_command.run_pipeline(load_configuration(flags, None, sources), watcher=None, page=None)

    return run


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def collect_ids(events):
    return {track_id for event in events for track_id in event["ids"]}


def test_run_after_a_stop_and_a_crash_completes_every_output(run_job, tmp_path, capsys):
    assert run_job(SIMULATED_SOURCES, out=tmp_path / "whole") == 0
    assert run_job(SIMULATED_SOURCES, stop_at=100) == 130
    with pytest.raises(CrashError):
        run_job(SIMULATED_SOURCES, stop_at=200, is_crash=True)
    log_path = tmp_path / "out/.trackbus-progress"
    log_path.write_bytes(log_path.read_bytes()[:-7])
    capsys.readouterr()
    assert run_job(SIMULATED_SOURCES) == 0
    assert "frames kept from the interrupted run: 222" in capsys.readouterr().out
    assert not log_path.exists()

    assert read_events(tmp_path / "out/short.jsonl") == read_events(tmp_path / "whole/short.jsonl")
    events, expected = (read_events(tmp_path / name / "long.jsonl") for name in ("out", "whole"))
    assert [(event["number"], event["time"]) for event in events] == [(e["number"], e["time"]) for e in expected]
    assert events[:50] == expected[:50]
    assert collect_ids(events) == collect_ids(expected)


@pytest.mark.parametrize("flags", [{"resume": False}, {"max_age": 3}])
def test_run_with_other_settings_starts_again(run_job, capsys, flags):
    run_job(SIMULATED_SOURCES, stop_at=30)
    assert run_job(SIMULATED_SOURCES, **flags) == 0
    assert "325 frames from" in capsys.readouterr().out


def test_resumed_archive_has_one_track_and_a_whole_video(run_job, tmp_path, capsys):
    for second in (0, 2, 4):
        write_clip(tmp_path / f"door/20260301_14300{second}.mp4", range(10 * second, 10 * second + 20))
    flags = {"detector": str(write_yolo_model(tmp_path / "d.onnx", "yolov8")), "format": "jsonl,mp4", "detect_every": 1}
    assert run_job([str(tmp_path / "door")], stop_at=35, **flags) == 130
    assert run_job([str(tmp_path / "door")], **flags) == 0
    assert "frames kept" in capsys.readouterr().out
    events = read_events(tmp_path / "out/door.jsonl")
    assert [event["number"] for event in events] == list(range(1, 61))
    assert np.diff([event["time"] for event in events]) == pytest.approx(0.1, abs=1e-5)
    assert collect_ids(events) == {1}
    with av.open(str(tmp_path / "out/door.mp4")) as video:
        levels = [np.median(frame.to_ndarray(format="rgb24")[:, -6:]) for frame in video.decode(video=0)]
    assert levels == pytest.approx(4 * np.arange(60), abs=8)
