"""`trackbus calibrate` as a user runs it, on simulated cameras."""

import signal
import tomllib

import cv2
import numpy as np
import pytest
import tomlkit

from producers.simulation.source import Simulator
from tests.support.processes import TRACKBUS_COMMAND, Process, run_local, run_trackbus
from trackbus.evaluation import score_site

SCENE = "pixels=false&seconds=30&fps=10"


def write_sequence(directory, url, skipped_frame_count=0):
    """A MOTChallenge sequence of the simulated camera, without its homography. It starts some frames late."""
    simulator = Simulator(directory.name, url)
    detection_rows = []
    truth_rows = []
    for frame in list(simulator.read_frames())[skipped_frame_count:]:
        number = frame.frame_number - skipped_frame_count
        for *box, score, _ in np.frombuffer(frame.recorded, "<f4").reshape(-1, 6):
            detection_rows.append([number, -1, *box[:2], *np.subtract(box[2:], box[:2]), score])
        for person_id, box in zip(*simulator.get_ground_truth(frame.time), strict=True):
            truth_rows.append([number, person_id, *box[:2], *(box[2:] - box[:2]), 1, 1, 1])
    for name, rows in (("det", detection_rows), ("gt", truth_rows)):
        (directory / name).mkdir(parents=True)
        np.savetxt(directory / name / f"{name}.txt", rows, fmt="%g", delimiter=",")
    (directory / "seqinfo.ini").write_text(
        f"[Sequence]\nname={directory.name}\nframeRate={simulator.fps:g}\nseqLength={number}\n"
        f"imWidth={simulator.width}\nimHeight={simulator.height}\n"
    )


def measure_idf1(config_path, directory):
    """Runs in `directory`/suite, which is not where `config_path` was written."""
    output_directory = directory / f"tracks-{config_path.stem}"
    run_local("--config", config_path, "--format", "mot", "--out", output_directory, cwd=directory / "suite")
    return score_site(directory / "suite", output_directory)["as published"]["IDF1"]


def test_calibrate_recordings_with_a_late_start_gives_a_site_file_that_run_uses(tmp_path):
    urls = {f"view{index}": f"sim://3/{index}?{SCENE}" for index in range(3)}
    for name, url in urls.items():
        write_sequence(tmp_path / "suite" / name, url, skipped_frame_count=23 if name == "view1" else 0)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/site.toml").write_text("# by hand")
    sources = [f"suite/{name}" for name in urls]
    result = run_trackbus("calibrate", *sources, "--detector", "recorded", "--out", "site", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "view0 overlaps view2: median error 0." in result.stdout
    assert (tmp_path / "site/earlier/1/site.toml").read_text() == "# by hand"
    assert cv2.imread(str(tmp_path / "site/ground.png")).std() > 10

    cameras = tomllib.loads((tmp_path / "site/site.toml").read_text())["cameras"]
    assert [camera.get("time_offset", 0) for camera in cameras.values()] == pytest.approx([0, 2.3, 0], abs=0.06)
    corners = np.array([[(-3.0, -3), (3, -3), (3, 3), (-3, 3)]])
    for name, url in urls.items():
        pixels = cv2.perspectiveTransform(corners, np.linalg.inv(Simulator(name, url).homography))
        (estimated,) = cv2.perspectiveTransform(pixels, np.array(cameras[name]["homography"]))
        assert np.linalg.norm(estimated - np.roll(estimated, 1, axis=0), axis=1) == pytest.approx([6] * 4, rel=0.1)

    true_cameras = {
        name: {
            "source": f"suite/{name}",
            "homography": Simulator(name, url).homography.tolist(),
            "time_offset": 2.3 if name == "view1" else 0,
        }
        for name, url in urls.items()
    }
    (tmp_path / "true.toml").write_text(tomlkit.dumps({"detector": "recorded", "cameras": true_cameras}))
    assert measure_idf1(tmp_path / "site/site.toml", tmp_path) > measure_idf1(tmp_path / "true.toml", tmp_path) - 3


def test_calibrate_unrelated_cameras_fails_and_writes_nothing(tmp_path):
    sources = [f"sim://1/0?{SCENE}", f"sim://2/1?{SCENE}", f"empty=sim://1/1?{SCENE}&people=0"]
    result = run_trackbus("calibrate", *sources, "--detector", "recorded", "--out", tmp_path)
    assert result.returncode == 1
    assert "error: too little evidence" in result.stderr
    assert result.stdout.count("no homography or time offset") == 3
    assert not list(tmp_path.glob("*.toml")) + list(tmp_path.glob("*.png"))


def test_calibrate_endless_sources_stops_after_the_given_seconds(tmp_path):
    sources = [f"sim://4/{index}?pixels=false&seconds=0&fps=10" for index in range(2)]
    result = run_trackbus("calibrate", *sources, "--detector", "recorded", "--seconds", 30, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "sim-4-0 overlaps sim-4-1" in result.stdout


def test_calibrate_live_cameras_interrupted_uses_what_it_has(tmp_path):
    sources = [f"sim://{seed}/0?pixels=false&seconds=0&live=true" for seed in range(2)]
    command = [*TRACKBUS_COMMAND, "calibrate", *sources, "--detector", "recorded", "--out", tmp_path]
    with Process(command, tmp_path / "log") as process:
        process.wait_for_log("Ctrl-C ends this early")
        process.popen.send_signal(signal.SIGINT)
        process.wait_for_log("too little evidence")
        assert process.popen.wait(60) == 1
