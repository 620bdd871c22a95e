"""The sinks that wait for the identity stage."""

import pytest

from consumers.sinks import decision_buffer
from consumers.sinks.crops import CropSink
from consumers.sinks.mot import GlobalMotSink
from consumers.sinks.output_directory import OutputDirectory
from schemas.events import Crop
from tests.unit.consumers.sinks.events import make_identities, make_report, make_tracks, write_events


@pytest.fixture
def mot_sink(tmp_path):
    return GlobalMotSink(OutputDirectory(tmp_path, []))


def read_rows(directory):
    """(frame number, track ID, global ID) for each row."""
    rows = [line.split(",") for line in (directory / "global/a.txt").read_text().splitlines()]
    return [(int(row[0]), int(float(row[2])), int(row[1])) for row in rows]


def test_global_mot_sink_waits_for_a_late_decision_then_writes_before_closing(mot_sink, tmp_path):
    for time in range(1, 201):
        write_events(mot_sink, make_tracks(time, [1], live=True), make_report(time), make_identities(0))
    write_events(mot_sink, make_identities(100, [(1, 7, 1)]))
    assert read_rows(tmp_path) == [(time, 1, 7) for time in range(1, 85)]
    mot_sink.close()
    assert len(read_rows(tmp_path)) == 200


def test_global_mot_sink_waits_for_a_camera_whose_clock_is_behind_the_site(mot_sink, tmp_path):
    write_events(mot_sink, make_tracks(1, [1]), make_report(1), make_identities(1e9))
    write_events(mot_sink, make_report(2), make_identities(1e9 + 1, [(1, 7, 1)]))
    mot_sink.close()
    assert read_rows(tmp_path) == [(1, 1, 7)]


def test_global_mot_sink_omits_unassigned_withdrawn_and_duplicate_rows(mot_sink, tmp_path):
    write_events(mot_sink, *(make_tracks(time, [1, 2, 3, 4]) for time in (1, 2, 3)))
    assignments = [(1, 7, 1), (1, 8, 3), (2, 7, 3), (3, 9, 1), (3, 0, 2)]
    write_events(mot_sink, make_identities(4, assignments), make_identities(5, merges=[(8, 5)]))
    mot_sink.close()
    assert read_rows(tmp_path) == [(1, 1, 7), (1, 3, 9), (2, 1, 7), (3, 1, 8), (3, 2, 7)]


def test_global_mot_sink_bounds_its_buffer_when_identity_stalls(mot_sink, tmp_path, monkeypatch):
    monkeypatch.setattr(decision_buffer, "MAX_BUFFERED_COUNT", 10)
    write_events(mot_sink, make_identities(0, [(1, 7, 0)]))
    for time in range(1, 31):
        write_events(mot_sink, make_tracks(time, [1], live=True), make_report(time))
    assert len(read_rows(tmp_path)) == 20


def test_crop_sink_follows_late_assignments_reassignments_and_merges(tmp_path):
    def list_crops():
        return sorted(str(path.relative_to(tmp_path / "people")) for path in tmp_path.rglob("*.jpg"))

    sink = CropSink(OutputDirectory(tmp_path, []))
    crops = [Crop(track_id, frame_number, 1, b"jpeg") for track_id, frame_number in [(1, 2), (1, 8), (2, 3)]]
    write_events(sink, make_report(1), make_identities(1, [(1, 7, 1)]), make_report(10, crops, ended_ids=[1, 2]))
    write_events(sink, make_identities(2), make_report(60), make_identities(9, [(1, 8, 5)]))
    assert list_crops() == []
    write_events(sink, make_identities(20, merges=[(8, 6), (6, 5)]), make_identities(30))
    assert list_crops() == ["5/a-1-8.jpg", "7/a-1-2.jpg"]
    write_events(sink, make_identities(31, merges=[(7, 5)]))
    sink.close()
    assert list_crops() == ["5/a-1-2.jpg", "5/a-1-8.jpg"]
