"""The CSV files, the summary, the heatmaps and the annotated video."""

import csv

import av
import cv2
import pytest

from consumers.sinks.count_summary import CountSummary
from consumers.sinks.heatmap import HeatmapSink
from consumers.sinks.output_directory import OutputDirectory
from consumers.sinks.tables import CsvSink
from consumers.sinks.video import VideoSink
from consumers.sinks.video_writer import VideoWriter
from schemas.analytics import Crossing, GlobalTracks, Occupancy, SiteStep, Visit
from schemas.events import CameraCalibration, CountingRegions, Frame, Merge, Position
from tests.unit.consumers.sinks.events import make_identities, make_tracks, write_events

UTC_TIME = 1_700_000_000
REGIONS = CountingRegions(lines={"door": ((0, 0.5), (1, 0.5))}, zones={"queue": [(0, 0), (1, 0), (1, 1), (0, 1)]})


def make_global_tracks(time, global_ids, **fields):
    count = len(global_ids)
    header = {"site": "site", "camera": "a", "stream": 1, "width": 640, "height": 480}
    columns = {"times": [time] * count, "ids": list(range(1, count + 1)), "boxes": [(140, 20, 180, 120)] * count}
    return GlobalTracks(
        **header | fields, **columns, time=time, global_ids=global_ids, scores=[0.9] * count, classes=[0] * count
    )


def make_crossing(time, global_id, **fields):
    defaults = {"site": "site", "camera": "a", "line": "door", "direction": "down", "track_id": 1}
    return Crossing(**defaults | fields, time=time, global_id=global_id)


def make_ground_visit(time, global_id):
    times = {"time": time + 2, "start_time": time, "end_time": time + 2, "duration": 2.0}
    return Visit(site="site", camera=None, zone="hall", track_id=None, global_id=global_id, **times)


def make_step(time, merges=(), site="site", **fields):
    return SiteStep(site=site, time=time, merges=[Merge(*merge) for merge in merges], **fields)


def write_tables(path, *events):
    sink = CsvSink(OutputDirectory(path, []), gallery_retention_seconds=600)
    write_events(sink, *events)
    sink.close()
    return {table.stem: list(csv.reader(table.read_text().splitlines())) for table in path.glob("*.csv")}


def test_tables_have_the_ids_after_merges_and_agree_with_the_summary(tmp_path):
    events = [
        make_global_tracks(1, [7, 8, 0], regions=REGIONS),
        make_crossing(1, 8),
        make_crossing(1, 0),
        make_ground_visit(1, 8),
        make_global_tracks(50, [6], camera="b"),
        make_step(51, [(8, 6)]),
        make_step(52),
        make_step(1000),  # both people expire
        make_global_tracks(1000, [9]),
    ]
    tables = write_tables(tmp_path, *events)
    assert tables["crossings"] == [
        ["time", "camera", "line", "direction", "track_id", "global_id"],
        ["1", "a", "door", "down", "1", "6"],
        ["1", "a", "door", "down", "1", ""],
    ]
    assert tables["visits"] == [
        ["camera", "zone", "track_id", "global_id", "start_time", "end_time", "duration"],
        ["", "hall", "", "6", "1", "3", "2.0"],
    ]
    assert tables["people"][1:] == [
        ["6", "person", "1", "50", "a; b", "8"],
        ["7", "person", "1", "1", "a", ""],
        ["9", "person", "1000", "1000", "a", ""],
    ]
    assert [row[3] for row in tables["tracks"]] == ["global_id", "7", "6", "", "6", "9"]

    summary = CountSummary(gallery_retention_seconds=600)
    write_events(summary, *events)
    summary.close()
    assert summary.format_lines() == [
        "people: 3",
        "line door (a): 2 down, 0 up",
        "zone hall (ground of site): 1 visit, mean dwell 2.0 s",
    ]


def test_summary_lists_other_classes_apart():
    summary = CountSummary(gallery_retention_seconds=600)
    write_events(summary, make_global_tracks(1, [1, 2, 3], class_names=["pedestrian", "suitcase", "person"]))
    summary.close()
    assert summary.format_lines() == ["people: 2; suitcase: 1"]


def test_tables_add_dates_and_sites_where_needed_and_keep_names_as_text(tmp_path):
    tables = write_tables(
        tmp_path,
        make_crossing(1, 8, camera="=1+1", line='@a,"b"'),
        make_crossing(UTC_TIME, 8, site="other"),
        make_step(2, [(8, 6)], site="other"),
    )
    assert tables["crossings"] == [
        ["time", "camera", "line", "direction", "track_id", "global_id", "time_iso", "site"],
        ["1", "'=1+1", '\'@a,"b"', "down", "1", "8", "", "site"],
        [str(UTC_TIME), "a", "door", "down", "1", "6", "2023-11-14T22:13:20.000Z", "other"],
    ]


def test_live_table_is_readable_before_it_is_closed(tmp_path):
    sink = CsvSink(OutputDirectory(tmp_path, []), gallery_retention_seconds=600)
    write_events(sink, make_crossing(UTC_TIME, 8, live=True))
    (row,) = csv.DictReader((tmp_path / "crossings.csv").read_text().splitlines())
    assert (row["global_id"], row["time_iso"]) == ("8", "2023-11-14T22:13:20.000Z")
    sink.close()


def test_heatmaps_are_hottest_where_people_stood(tmp_path):
    sink = HeatmapSink(OutputDirectory(tmp_path, []))
    frame = Frame(camera="a", stream=1, frame_number=1, time=0, width=640, height=480)
    write_events(sink, frame, make_global_tracks(1, [7]), make_step(1, positions=[Position(7, 5e6, 5e6, 0.8)]))
    sink.close()
    for name, (x, y) in {"a": (160, 120), "ground/site": (640, 640)}.items():
        image = cv2.imread(str(tmp_path / f"heatmaps/{name}.png")).astype(int)
        blue, _, red = image[y, x]
        assert red > blue + 50
        assert image[y + 100, x + 100].tolist() == [40, 40, 40]


@pytest.mark.parametrize(
    ("is_live", "numbers", "down_counts"),
    [(False, [[5, None]] * 3, [0, 1, 1]), (True, [[None, None], [None, None], [5, None]], [0, 0, 1])],
)
def test_video_shows_merged_global_ids_and_counts(tmp_path, monkeypatch, is_live, numbers, down_counts):
    shown = []
    write_frame = VideoWriter.write_frame

    def record_labels(writer, image, frame, labels):
        shown.append(labels)
        write_frame(writer, image, frame, labels)

    def write_camera_frame(time):
        frame = Frame(camera="a", stream=1, frame_number=time, time=time, width=64, height=48)
        frame.calibration = CameraCalibration(regions=REGIONS)
        write_events(sink, frame, make_tracks(time, [1, 2], live=is_live))

    monkeypatch.setattr(VideoWriter, "write_frame", record_labels)
    sink = VideoSink(OutputDirectory(tmp_path, []), has_global_ids=True)
    write_camera_frame(1)
    write_camera_frame(2)
    assert len(shown) == (2 if is_live else 0)
    write_events(sink, make_identities(2, [(1, 7, 1)]), make_identities(6, merges=[(7, 5)]))
    occupancy = Occupancy(site="site", time=2, camera="a", people=1, zones={"queue": 1})
    write_events(sink, make_global_tracks(2, [5, 0]), make_crossing(1.5, 5), occupancy)
    assert len(shown) == 2
    write_camera_frame(3)
    sink.close()
    assert [labels.numbers for labels in shown] == numbers
    assert [labels.line_texts for labels in shown] == [{"door": f"{count} down, 0 up"} for count in down_counts]
    assert shown[0].zone_texts == {"queue": "2"}
    assert len(list(av.open(tmp_path / "a.mp4").decode(video=0))) == 3
