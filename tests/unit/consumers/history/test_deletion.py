"""Deleted crops and embeddings are searched for in the bytes of the file and its WAL."""

import contextlib
import re
import time
from dataclasses import replace

import numpy as np
import pytest

from consumers.history.deletion import purge_history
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
    read_stored_bytes,
    write_history,
)
from trackcore.history.database import HistoryStorageError, read_snapshot

START_TIME = 1_800_000_000


def make_marked_report(capture_time, track_id, size=3000, **fields):
    """Its JPEG and its embedding repeat a marker with the track's ID."""
    marker = f"<{track_id:06}>".encode()
    return make_report(capture_time, track_id, marker * 108, marker * (size // 8), **{"live": True} | fields)


def find_marked_ids(path):
    return set(map(int, re.findall(rb"<(\d{6})>", read_stored_bytes(path))))


def test_writer_erases_expired_live_appearance_between_rows_of_files(tmp_path):
    """Interleaved rows of varying size make SQLite rebalance its pages."""
    path = tmp_path / "history.db"
    random = np.random.default_rng(0)
    now = START_TIME
    is_live = (random.random(2000) < 0.5).tolist()
    file_ids = {track_id for track_id in range(2000) if not is_live[track_id]}
    with contextlib.closing(HistoryWriter(path, CONFIG, clock=lambda: now)) as writer:
        for step in range(10):
            now = START_TIME + 200 * step
            reports = [
                make_marked_report(
                    now, track_id, size, quality=size, live=is_live[track_id], camera=str(is_live[track_id])
                )
                for track_id in random.permutation(np.arange(200 * step, 200 * step + 200).repeat(5)).tolist()
                for size in [int(random.integers(300, 2000))]
            ]
            writer.write_events(reports)
        assert file_ids | set(range(1200, 2000)) <= find_marked_ids(path) <= file_ids | set(range(800, 2000))
    assert find_marked_ids(path) == file_ids


def test_writer_after_a_reader_leaves_erases_what_it_held(tmp_path):
    path = tmp_path / "history.db"
    now = START_TIME
    with contextlib.closing(HistoryWriter(path, CONFIG, clock=lambda: now)) as writer:
        writer.write_events([make_marked_report(now, 1)])
        with read_snapshot(path):
            now += 601
            writer.write_events([])
            assert find_marked_ids(path) == {1}
        now += 2
        writer.write_events([])
        assert find_marked_ids(path) == set()


def test_writer_with_old_or_future_live_appearance_keeps_none(tmp_path):
    now = START_TIME
    with contextlib.closing(HistoryWriter(tmp_path / "history.db", CONFIG, clock=lambda: now)) as writer:
        writer.write_events([make_marked_report(now - 601, 1), make_marked_report(now + 86_400, 2)])
        now += 2
        writer.write_events([])
        assert find_marked_ids(tmp_path / "history.db") == set()


def test_writer_expires_live_tracks_and_keeps_recordings(tmp_path):
    def make_events(start_time, **fields):
        return [
            make_tracks(start_time, 1, 1, **fields),
            make_crossing(start_time, 1, 1, **fields),
            make_visit(start_time, start_time + 1, 1, 1, **fields),
            make_merge(start_time, 2, 1, live=fields["live"], site=fields["site"]),
        ]

    retained = [*make_events(START_TIME, live=False, site="a"), *make_events(START_TIME + 10, live=True, site="b")]
    events = [*retained, *make_events(START_TIME, live=True, site="c")]
    path = write_history(tmp_path / "actual.db", events, clock=lambda: START_TIME)
    write_history(path, [], clock=lambda: START_TIME + 3605)
    assert dump_history(path) == dump_history(write_history(tmp_path / "b.db", retained, clock=lambda: START_TIME))


def test_sink_that_archives_a_history_erases_its_live_appearance(tmp_path):
    reports = [make_marked_report(time.time(), 1), make_marked_report(0, 2, live=False, camera="file")]
    path = write_history(tmp_path / "history.db", reports, replace(CONFIG, keeps_appearance_on_close=True))
    assert find_marked_ids(path) == {1, 2}
    HistorySink(OutputDirectory(tmp_path, []), CONFIG, has_live_sources=False).close()
    assert find_marked_ids(tmp_path / "earlier/1/history.db") == {2}


def test_purge_history_while_writing_erases_rows_and_keeps_offsets(tmp_path):
    path = tmp_path / "history.db"
    with contextlib.closing(HistoryWriter(path, CONFIG)) as writer:
        writer.write_events([make_marked_report(0, 1, live=False, camera="secret-name")], {("topic", 0): 7})
        with read_snapshot(path), pytest.raises(HistoryStorageError, match="still on disk"):
            purge_history(path, deletes_offsets=False, timeout_seconds=0)
        purge_history(path, deletes_offsets=False)
        assert not any(dump_history(path).values())
        assert find_marked_ids(path) == set()
        assert b"secret-name" not in read_stored_bytes(path)
        assert writer.read_offsets() == {("topic", 0): 7}
        writer.write_events([make_tracks(5, 1, 1)])
        assert len(dump_history(path)["points"]) == 5
    purge_history(path, deletes_offsets=True)
    with contextlib.closing(HistoryWriter(path, CONFIG, origin="another")) as writer:
        assert writer.read_offsets() == {}
