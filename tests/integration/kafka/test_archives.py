"""Archives of clips through a real producer and real workers."""

import json

import pytest

from tests.support.onnx_models import write_yolo_model
from tests.support.processes import run_trackbus
from tests.support.recordings import write_clip
from trackbus.topology import ROLES

pytestmark = pytest.mark.kafka


def test_produce_of_dated_clips_with_a_gap_and_a_range_matches_run(deploy, tmp_path):
    for name in ("143000", "143002", "193000"):
        write_clip(tmp_path / f"door/20260301_{name}.mp4", range(20))
    settings = {"detector": write_yolo_model(tmp_path / "d.onnx", "yolov8"), "rescue": "off", "appearance": "colour"}
    arguments = [tmp_path / "door", "--since", "0.5", "--rotate", "90"]
    deployment = deploy(partitions=1, **settings)
    deployment.start_workers(*ROLES)
    deployment.start("produce", *arguments).wait_for_success()
    tracks = deployment.start_reader("tracks")
    tracks.wait_for_events(1)

    flags = [f"--{key}={value}" for key, value in settings.items()]
    assert run_trackbus("run", *arguments, *flags, "--out", tmp_path).returncode == 0
    expected = [json.loads(line) for line in (tmp_path / "door.jsonl").read_text().splitlines()]
    assert [event["number"] for event in expected] == list(range(6, 61))
    assert expected[-1]["time"] - expected[0]["time"] == pytest.approx(5 * 3600 + 1.4)
    assert {tuple(event["ids"]) for event in expected[:35]} == {(1,)} and expected[-1]["ids"] == [2]
    assert tracks.select_events() == expected
    frames = deployment.start_reader("frames").wait_for_events(len(expected), "frame")
    assert {frame["picture"] for frame in frames} == {None}
