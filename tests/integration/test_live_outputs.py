"""The output directory of `run` on live cameras, across a crash and a restart."""

import json
import subprocess

from tests.conftest import find_program
from tests.support.processes import Process, run_local, wait_until
from trackcore import History

FLAGS = ["--detector", "recorded", "--rescue", "off", "--format", "jsonl,mot,mp4"]
SOURCE = "sim://1/0?live=1&people=12&fps=10&width=320"


def read_events(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_ids(directory):
    """The track IDs and the global IDs."""
    track_ids = {track_id for event in read_events(directory / "door.jsonl") for track_id in event["ids"]}
    events = read_events(directory / "global/identities.jsonl")
    global_ids = {assignment["global_id"] for event in events for assignment in event["assignments"]}
    return track_ids, global_ids - {0}  # 0 withdraws an ID


def test_killed_run_leaves_readable_files_and_its_restart_reuses_no_id(tmp_path):
    out = tmp_path / "out"
    sources = [f"{name}={SOURCE}&seconds=0" for name in ("door", "yard")]
    with Process.start_trackbus(tmp_path, "run", *sources, *FLAGS, "--out", out) as process:
        wait_until(lambda: process.get_metric("frames_published_total", stage="l2", camera="door") > 30, 300)
        wait_until((out / "global/identities.jsonl").exists)
        wait_until((out / "global/identities.jsonl").read_text)
    decode_command = [find_program("ffmpeg"), "-v", "error", "-i", out / "door.mp4", "-f", "framecrc", "-"]
    checksums = subprocess.check_output(decode_command, text=True).splitlines()
    video_frame_count = sum(not line.startswith("#") for line in checksums)
    assert len(read_events(out / "door.jsonl")) - video_frame_count <= 10  # 1 s
    assert (out / "door.txt").read_text().endswith(",-1\n")

    (out / "notes.txt").write_text("mine")
    run_local(f"door={SOURCE}&seconds=4", *FLAGS, "--out", out)
    for ids_before, ids_after in zip(read_ids(out / "earlier/1"), read_ids(out), strict=True):
        assert max(ids_before) < min(ids_after)
    names = {path.name for path in out.glob("[!.]*.*")}
    assert names == {"door.jsonl", "door.txt", "door.mp4", "history.db", "notes.txt"}
    assert {row["global_id"] for row in History(out).query("people")} & read_ids(out)[1]
    assert (out / "earlier/1/yard.mp4").exists()
