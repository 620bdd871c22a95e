import contextlib
import math
import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consumers.history.appearance import MAX_SAMPLES_PER_CAMERA
from consumers.history.sink import HistorySink
from consumers.history.writer import HistoryWriter
from consumers.sinks.output_directory import OutputDirectory
from tests.support.history import (
    CONFIG,
    dump_history,
    make_crossing,
    make_merge,
    make_report,
    make_tracks,
    make_visit,
    select_rows,
    write_history,
)
from trackcore import History, InvalidInputError
from trackcore.history.database import read_snapshot

TOPICS = [
    [make_tracks(0, 1, 1), make_tracks(1, 2, 2), make_merge(2, 2, 1), make_tracks(2, 3, 3), make_merge(3, 1, 3)],
    [make_crossing(0.5, 1, 1), make_crossing(1.5, 2, 2), make_visit(1, 2, 2, 2), make_crossing(2, 9, 0)],
    [make_report(time, 1, bytes([time + 1, 90, 7]), b"jpeg", quality=time) for time in range(5)],
]


def test_writer_after_chained_merges_stores_the_last_kept_id(tmp_path):
    other_site = [make_tracks(0, 1, 2, site="other", camera="gate"), make_crossing(0, 1, 2, site="other")]
    path = write_history(tmp_path / "history.db", [*other_site, *TOPICS[1], *TOPICS[0]])
    assert select_rows(path, "SELECT * FROM people") == [("other", 2, 0, 0.8), ("site", 3, 0, 2.8)]
    assert select_rows(path, "SELECT global_id FROM crossings ORDER BY rowid") == [(2,), (3,), (3,), (None,)]
    assert select_rows(path, "SELECT global_id FROM visits") == [(3,)]
    assert select_rows(path, "SELECT * FROM tracks WHERE time = 1.2") == [
        ("site", "door", 1, 1.2, 2, 3, 11, 21, 50, 120, 1.5, 1)
    ]


@settings(max_examples=8)
@given(st.permutations([index for index, events in enumerate(TOPICS) for _ in events]), st.integers(3, 8))
def test_writer_with_any_interleaving_and_restarts_stores_the_same_rows(tmp_path_factory, topic_indices, batch_size):
    directory = tmp_path_factory.mktemp("history")
    iterators = [iter(events) for events in TOPICS]
    events = [next(iterators[index]) for index in topic_indices]
    for start in range(0, len(events), batch_size):
        write_history(directory / "actual.db", events[start : start + batch_size])
    write_history(directory / "expected.db", [event for events in TOPICS for event in events])
    assert dump_history(directory / "actual.db") == dump_history(directory / "expected.db")


def test_writer_with_long_track_keeps_weighted_means_best_crops_and_latest_samples(tmp_path):
    vectors = np.random.default_rng(0).integers(0, 60, (3000, 16), np.int8)
    reports = [make_report(time, 1, row.tobytes(), b"jpeg", quality=time % 1001) for time, row in enumerate(vectors)]
    path = write_history(tmp_path / "history.db", reports)
    means = select_rows(path, "SELECT weight, scale, vector FROM embeddings ORDER BY time")
    weight, scale, vector = means[0]
    assert len(means) == 100
    assert np.frombuffer(vector, np.int8) * scale * weight == pytest.approx(vectors[:30].sum(axis=0) / 254, rel=0.03)
    assert select_rows(path, "SELECT quality FROM crops ORDER BY 1") == [(999,), (1000,), (1000,)]
    assert select_rows(path, "SELECT count(*), max(time) FROM embedding_samples") == [(MAX_SAMPLES_PER_CAMERA, 2977)]


def test_writer_with_extreme_values_stores_the_rest(tmp_path):
    tracks = make_tracks(0, 1, 1)
    tracks.boxes[0] = (math.nan, math.inf, 0, 0)
    reports = [make_report(0, 1, bytes(8)), make_report(0, 1, b"\1" * 5000, b"jpeg", quality=math.nan)]
    row_counts = {
        name: len(rows) for name, rows in dump_history(write_history(tmp_path / "h", [tracks, *reports])).items()
    }
    assert (row_counts["points"], row_counts["embeddings"], row_counts["crops"]) == (5, 0, 1)


def test_write_events_that_fails_commits_neither_rows_nor_offsets(tmp_path):
    def generate_events():
        yield make_tracks(1, 1, 1)
        raise KeyboardInterrupt

    with contextlib.closing(HistoryWriter(tmp_path / "history.db", CONFIG)) as writer:
        writer.write_events([make_tracks(0, 1, 1)], {("topic", 0): 1})
        with pytest.raises(KeyboardInterrupt):
            writer.write_events(generate_events(), {("topic", 0): 2})
        assert writer.read_offsets() == {("topic", 0): 1}
        assert len(History(tmp_path).query("tracks")) == 5


def test_reader_during_writes_sees_one_committed_state(tmp_path):
    path = tmp_path / "history.db"
    with contextlib.closing(HistoryWriter(path, CONFIG)) as writer, read_snapshot(path) as connection:
        writer.write_events([make_tracks(0, 1, 1)])
        assert connection.execute("SELECT count(*) FROM points").fetchone() == (0,)
        assert len(History(path).query("tracks")) == 5
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            connection.execute("DELETE FROM points")


def test_writer_with_another_origin_is_refused(tmp_path):
    path = write_history(tmp_path / "history.db", [], origin="topic")
    with pytest.raises(InvalidInputError, match="holds the IDs of 'topic'"):
        HistoryWriter(path, CONFIG)


def run_sink(directory, events, has_live_sources):
    output_directory = OutputDirectory(directory, [])
    with output_directory.start_run():
        sink = HistorySink(output_directory, CONFIG, has_live_sources=has_live_sources)
        for event in events:
            sink.write_event(event)
        sink.close()
    return dump_history(directory / "history.db")


@pytest.mark.parametrize("has_live_sources", [False, True])
def test_sink_with_the_same_file_again_does_not_double_rows(tmp_path, has_live_sources):
    events = [*TOPICS[2], *TOPICS[0], *TOPICS[1][:3]]
    assert run_sink(tmp_path, events, has_live_sources) == run_sink(tmp_path, events, has_live_sources)
    assert (tmp_path / "earlier/1/history.db").exists() != has_live_sources


def test_sink_with_live_cameras_continues_the_history(tmp_path):
    run_sink(tmp_path, [make_tracks(4e9, 1, 1, live=True)], has_live_sources=True)
    run_sink(tmp_path, [make_tracks(4e9 + 9, 1001, 1001, live=True, stream=2)], has_live_sources=True)
    assert [person["global_id"] for person in History(tmp_path).query("people")] == [1, 1001]
