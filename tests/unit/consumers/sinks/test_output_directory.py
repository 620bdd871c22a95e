import json
import time
from types import SimpleNamespace

import av
import pytest

from consumers.sinks import output_directory
from consumers.sinks.jsonl import IdentitiesSink, JsonLinesSink
from consumers.sinks.mot import MotSink
from consumers.sinks.output_directory import OutputDirectory, OutputError
from consumers.sinks.video import VideoSink
from tests.unit.consumers.sinks.events import make_identities, make_report, make_tracks, write_events
from trackcore.errors import InvalidInputError


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("[!.]*") if path.is_file())


def simulate_run(path, names, sources=()):
    directory = OutputDirectory(path, list(sources))
    with directory.start_run():
        for name in names:
            directory.reserve_path(name).write_text(name)


def test_start_run_archives_only_the_previous_outputs(tmp_path):
    simulate_run(tmp_path, ["a.jsonl", "a.mp4", "global/a.txt", "rotated/global/a.1.txt"])
    (tmp_path / "notes.jsonl").touch()
    (tmp_path / "global/notes.txt").touch()
    simulate_run(tmp_path, ["b.jsonl"], sources=[tmp_path / "a.mp4"])
    archived = ["earlier/1/a.jsonl", "earlier/1/global/a.txt", "earlier/1/rotated/global/a.1.txt"]
    assert list_files(tmp_path) == ["a.mp4", "b.jsonl", *archived, "global/notes.txt", "notes.jsonl"]
    assert not (tmp_path / "rotated").exists()
    simulate_run(tmp_path, [])
    assert list_files(tmp_path / "earlier/2") == ["b.jsonl"]


def test_start_run_refuses_a_directory_in_use(tmp_path):
    with OutputDirectory(tmp_path, []).start_run(), pytest.raises(OutputError, match="another run is writing"):
        simulate_run(tmp_path, [])


@pytest.mark.parametrize(("line", "cause"), [("{", "malformed"), ('{"output": "../x"}', "outside its directory")])
def test_start_run_refuses_a_damaged_journal(tmp_path, line, cause):
    (tmp_path / ".trackbus-journal").write_text(f"{line}\n")
    with pytest.raises(InvalidInputError, match=cause):
        simulate_run(tmp_path, [])


@pytest.mark.parametrize(("is_live", "file_count"), [(True, 3), (False, 1)])
def test_sinks_rotate_live_files_hourly_and_lose_no_frame(tmp_path, monkeypatch, is_live, file_count):
    clock = SimpleNamespace(seconds=0, strftime=time.strftime)
    clock.monotonic = lambda: clock.seconds
    clock.gmtime = lambda: time.gmtime(clock.seconds)
    monkeypatch.setattr(output_directory, "time", clock)
    directory = OutputDirectory(tmp_path, [])
    for sink_type in (JsonLinesSink, MotSink, IdentitiesSink, VideoSink):
        sink = sink_type(directory)
        for frame_number in range(1, 10):
            clock.seconds = 1200 * (frame_number - 1)
            write_events(sink, make_tracks(frame_number, [1], live=is_live), make_report(frame_number, live=is_live))
            write_events(sink, make_identities(frame_number, [(1, 7, frame_number)]))
        sink.close()

    def list_segments(stem, suffix):
        paths = [*sorted(tmp_path.glob(f"rotated/{stem}.*.{suffix}")), tmp_path / f"{stem}.{suffix}"]
        assert len(paths) == file_count
        return paths

    def read_lines(stem, suffix):
        return [line for path in list_segments(stem, suffix) for line in path.read_text().splitlines()]

    assert [json.loads(line)["number"] for line in read_lines("a", "jsonl")] == list(range(1, 10))
    assert len(read_lines("a", "txt")) == len(read_lines("global/identities", "jsonl")) == 9
    assert sum(len(list(av.open(path).decode(video=0))) for path in list_segments("a", "mp4")) == 9
    assert (tmp_path / "rotated/a.19700101T010000Z.mp4").exists() == is_live
