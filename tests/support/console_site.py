"""A site for the console's tests, on either runner.

Run as a program, it is trackbus with the faults of `ConsoleSite.inject_fault`. Simulated cameras keep their own
detections, while network cameras go through the detector.
"""

import contextlib
import json
import math
import os
import sys
import time
import urllib.request
from collections import defaultdict, deque
from pathlib import Path

from consumers.stage import CameraStage
from producers.simulation.source import Simulator
from tests.support.camera_server import PASSWORD, CameraServer
from tests.support.onnx_models import write_yolo_model
from tests.support.processes import Process, find_free_port, wait_until
from trackbus.cli import commands
from trackbus.cli.app import main

SCRIPT_DEMO_SECONDS = 1
PROGRAM = [sys.executable, "-m", "tests.support.console_site"]
TOKEN = "0123456789abcdef"
NORTH = "<b>north</b>"
LONG_NAME = "annex, second floor, the corridor outside the server room"
TAPE_SOURCE = "sim://3/{view}?seconds=20&fps=5&width=480&people=4&pillars=0"
_LIVE_SOURCE = "sim://{seed}/{view}?live=1&seconds=0&fps=4&width=400&people=4&pillars=0"
_HALL_SOURCE = "sim://5/0?seconds=4&fps=5&width=480&people=3&pillars=0"
_ANNEX_NAMES = [*(f"annex-{number}" for number in range(1, 8)), LONG_NAME]
_RECORDING_COUNT = 4 + len(_ANNEX_NAMES)
_SLOW_FRAME_SECONDS = 0.25
_LAG_SECONDS = 4
CAMERA_COUNT = 4 + _RECORDING_COUNT


def _format_site_file(camera_url):
    """The people of hall-a appear 1.5 s later in hall-b, which is not calibrated."""
    annex = "".join(
        f'[cameras."{name}"]\nsource = "sim://1/0?seconds=1&fps=2&width=160&people=0"\nsite = "store-annex"\n'
        for name in _ANNEX_NAMES
    )
    return f"""# The whole site
[cameras."{NORTH}"]
source = "{_LIVE_SOURCE.format(seed=7, view=0)}"
site = "store"
zones = {{ "<i>floor</i>" = [0, 0, 1, 1] }}

[cameras.south]
source = "{_LIVE_SOURCE.format(seed=7, view=1)}"
site = "store"

[cameras.yard]  # by the gate
source = "{_LIVE_SOURCE.format(seed=8, view=0)}"
site = "store-depot"

[cameras.tape-a]
source = "{TAPE_SOURCE.format(view=0)}"
site = "tapes"
lines = {{ "=middle" = [[0.5, 0], [0.5, 1]] }}

[cameras.tape-b]
source = "{TAPE_SOURCE.format(view=1)}"
site = "tapes"
privacy = [[0, 0, 0.1, 1]]

[cameras.hall-a]
source = "{_HALL_SOURCE}"
site = "wing"

[cameras.hall-b]
source = "{_HALL_SOURCE}"
site = "wing"
time_offset = 5.5
travel = {{ hall-a = [1, 3] }}

[cameras.door]
source = "{camera_url}"
site = "store-doors"
max_fps = 3

{annex}"""


class ConsoleSite(contextlib.ExitStack):
    """`deployment` is None for the local runner. `server` is the process that serves the page."""

    def __init__(self, directory, deployment):
        super().__init__()
        self.directory = directory
        self.deployment = deployment
        self.path = directory / "site.toml"
        self.url = f"http://127.0.0.1:{find_free_port()}"
        self.camera = CameraServer(directory)
        self.workers = {}
        self.producer = None
        self.server = None
        self.door_picture_second = None  # UTC, of a picture that the console has sent

    def start(self):
        self.callback(self.camera.kill)
        self.camera.start(size="160x120")
        self.path.write_text(_format_site_file(self.camera.url))
        if self.deployment:
            self.workers = {
                role: self._start("worker", role) for role in ("detect", "l1", "l2", "identity", "analytics")
            }
            self._start("history")
        self.start_server("--config", self.path, "--allow-edits")
        if self.deployment:
            for worker in self.workers.values():
                worker.wait_until_ready()
            self.producer = self._start("produce", "--config", self.path)
        wait_until(
            lambda: self._count_cameras("finished") == _RECORDING_COUNT, 300, lambda: str(self.fetch_json("status"))
        )
        wait_until(self._are_tapes_complete, 120, lambda: str(self.fetch_json("counts?site=tapes")))
        self.door_picture_second = round(wait_until(self._fetch_door_picture_time, 120))
        return self

    def start_server(self, *flags):
        command = ["serve"] if self.deployment else ["run", "--serve"]
        port = self.url.rpartition(":")[2]
        self.server = self._start(*command, *flags, "--port", port).wait_until_ready()

    @contextlib.contextmanager
    def inject_fault(self, name):
        """`name` is "slow-ROLE", "blocked-ROLE", or "lagging-CAMERA", which delays that camera's final tracks."""
        (self.directory / name).touch()
        try:
            yield
        finally:
            (self.directory / name).unlink()

    @contextlib.contextmanager
    def stop_stage(self, role):
        """Kills its worker permanently. The local runner has none, so the stage's thread blocks instead."""
        if self.deployment:
            self.workers[role].kill()
        with self.inject_fault(f"blocked-{role}"):
            yield

    def add_camera_with_wrong_password(self, name):
        source = self.camera.url.replace(PASSWORD, "wrong-s3cret")
        self.path.write_text(f'{self.path.read_text()}\n[cameras.{name}]\nsource = "{source}"\nsite = "store-doors"\n')

    def fetch_json(self, path, body=None):
        """Returns the answer of the API, also if it is an error."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/{path}", data, {"Authorization": f"Bearer {TOKEN}"})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return json.load(response)

    def _fetch_door_picture_time(self):
        """Requests the door's newest picture, and returns its time if that is after the start of the history."""
        first_time = self.fetch_json("timeline?site=store-doors")["first_time"] or math.inf
        frames = self.fetch_json("frames", {"cameras": [{"camera": "door"}]})
        return next((frame["time"] for frame in frames if frame["jpeg"] and frame["time"] > first_time + 1), None)

    def _are_tapes_complete(self):
        """Whether their last second has been counted, and the history has their last tracks and every crossing."""
        counts = self.fetch_json("counts?site=tapes")
        people, line = counts["series"]
        if counts["start_time"] + len(people["bins"]["people"]) < 21 or not self.fetch_json("status")["has_history"]:
            return False
        last_points = self.fetch_json("history?kind=tracks&site=tapes&start_time=19.5")
        crossings = self.fetch_json("history?kind=crossings&site=tapes")
        return len({row["camera"] for row in last_points}) == 2 and len(crossings) == sum(line["totals"].values())

    def _count_cameras(self, status):
        return [camera["status"] for camera in self.fetch_json("status")["cameras"]].count(status)

    def _start(self, *arguments):
        detector_path = self.directory / "detector.onnx"
        if not detector_path.exists():
            write_yolo_model(detector_path, "yolov8")
        settings = {"detector": detector_path, "detect_every": 1, "rescue": "off", "appearance": "colour"}
        settings |= {"token": TOKEN, "out": self.directory / "out"}
        variables = {f"TRACKBUS_{name.upper()}": str(value) for name, value in settings.items()}
        variables |= {"FAULT_DIRECTORY": str(self.directory)}
        variables = (self.deployment.variables if self.deployment else {}) | variables
        return self.enter_context(Process.start_trackbus(self.directory, *arguments, program=PROGRAM, **variables))


def _create_recorded_frame(simulator, *arguments):
    frame = super(Simulator, simulator).create_frame(*arguments)
    frame.prefers_recorded = True
    return frame


def _initialize_simulator(simulator, camera, url):
    _original_initialize(simulator, camera, url)
    if camera == "hall-b":
        simulator.homography = None


def _has_fault(name):
    return Path(os.environ["FAULT_DIRECTORY"], name).exists()


def _process_frame_with_faults(stage, frame, outputs):
    if _has_fault(f"slow-{stage.name}"):
        time.sleep(_SLOW_FRAME_SECONDS)
    wait_until(lambda: not _has_fault(f"blocked-{stage.name}"), math.inf)
    is_lagging = stage.name == "l2" and _has_fault(f"lagging-{frame.camera}")
    frames = _delayed_frames[stage.name, frame.camera]
    frames.append(frame)
    while frames and not (is_lagging and frame.time - frames[0].time < _LAG_SECONDS):
        _original_process_frame(stage, frames.popleft(), outputs)


if __name__ == "__main__":
    _delayed_frames = defaultdict(deque)  # by role and camera
    _original_process_frame = CameraStage._process_frame
    _original_initialize = Simulator.__init__
    CameraStage._process_frame = _process_frame_with_faults
    Simulator.__init__ = _initialize_simulator
    Simulator.create_frame = _create_recorded_frame
    commands._SCRIPT_DEMO_SECONDS = SCRIPT_DEMO_SECONDS
    main()
