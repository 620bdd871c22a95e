"""`trackbus history` on a real broker."""

import contextlib

import pytest

from consumers.history.sink import HistorySink
from consumers.sinks.output_directory import OutputDirectory
from producers.config import CameraConfig
from schemas.events import Tracklets
from tests.support.history import CONFIG, dump_history, make_report, make_tracks, read_stored_bytes
from tests.support.processes import wait_until
from tests.support.scenes import create_stages, read_frames, run_stages
from trackbus.runners.local import Pipeline
from trackcore import History

pytestmark = pytest.mark.kafka

SCENE = "seconds=40&fps=5&width=320"
REGIONS = {"lines": {"middle": [[0.5, 0], [0.5, 1]]}, "zones": {"queue": [0.2, 0.3, 0.8, 1]}}
CHUNK_COUNT = 2


def create_reports():
    """Two cameras' `tracklets` events, with crops and embeddings."""
    sources = {name: CameraConfig(source=f"sim://3/{view}?{SCENE}", **REGIONS) for view, name in enumerate("ab")}
    stages = create_stages("detect", "l1", "l2", appearance="colour", rescue="off")
    return [event for event in run_stages(read_frames(sources), *stages) if isinstance(event, Tracklets)]


def write_local_history(directory, reports):
    with contextlib.closing(HistorySink(OutputDirectory(directory, []), CONFIG, has_live_sources=False)) as sink:
        Pipeline(create_stages("identity", "analytics"), [sink]).process(reports)
    return directory / "history.db"


def count_rows(*histories):
    return [{table: len(rows) for table, rows in history.items()} for history in histories]


def test_history_with_killed_consumer_and_workers_matches_local_run(deploy, tmp_path):
    reports = create_reports()
    expected = dump_history(write_local_history(tmp_path / "local", reports))
    assert all(rows for table, rows in expected.items() if table != "merges")

    deployment = deploy(partitions=1, out=tmp_path / "kafka")
    path = tmp_path / "kafka/history.db"
    chunk_length = len(reports) // CHUNK_COUNT + 1
    for start in range(0, len(reports), chunk_length):
        processes = [
            deployment.start(*command.split()) for command in ("history", "worker identity", "worker analytics")
        ]
        for process in processes:
            process.wait_until_ready()
        chunk = reports[start : start + chunk_length]
        if start + chunk_length >= len(reports):
            deployment.send_events("tracklets", chunk)
            break
        point_count = len(History(path).query("tracks"))
        deployment.send_events("tracklets", chunk[:-10])
        wait_until(lambda count=point_count: len(History(path).query("tracks")) > count, 120, poll_interval=0.02)
        deployment.send_events("tracklets", chunk[-10:])
        for process in processes:
            process.kill()
    wait_until(lambda: dump_history(path) == expected, 120, lambda: count_rows(dump_history(path), expected))
    deployment.wait_until_drained("analytics")
    processes[0].stop()
    assert dump_history(path) == expected


def test_history_continues_after_invalid_record_and_purge_but_refuses_new_topics(deploy, tmp_path):
    deployment = deploy(partitions=1, out=tmp_path)
    path = tmp_path / "history.db"
    consumer = deployment.start("history").wait_until_ready()
    deployment.send_events("tracklets", [(b"site", b"\xc1"), make_report(0, 1, jpeg=b"a private picture")])
    wait_until(lambda: dump_history(path)["crops"])

    result = deployment.run_command("purge", "--yes")
    assert result.returncode == 0, result.stderr
    assert b"a private picture" not in read_stored_bytes(path)
    deployment.send_events("tracks.global", [make_tracks(5, 2, 2)])
    assert [row["global_id"] for row in wait_until(History(path).query)] == [2]
    assert not dump_history(path)["crops"]

    deployment.delete_topics()
    wait_until(lambda: deployment.topics.refresh_metadata() or not deployment.topics.partitions)
    consumer.kill()
    result = deployment.run_command("history", timeout=120)
    assert result.returncode == 1
    assert "would collide" in result.stderr
