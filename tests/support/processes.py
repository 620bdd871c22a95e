"""Runs trackbus and other programs as subprocesses."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
TRACKBUS_COMMAND = [sys.executable, "-m", "trackbus"]
SLOW_TRACKBUS_COMMAND = [sys.executable, "-m", "tests.support.slow_stage"]
_URL_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Creating one parses the CA store.


def find_free_port():
    """Returns one below the ephemeral range, so that no outgoing connection takes it before its server binds it."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def make_environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | variables


def run_trackbus(*arguments, timeout=300, cwd=None, **variables):
    """Runs a trackbus command to completion, and returns its CompletedProcess."""
    command = [*TRACKBUS_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=cwd, env=make_environment(**variables)
    )


def run_local(*arguments, **options):
    """Runs `trackbus run`, and asserts that it exits with 0."""
    result = run_trackbus("run", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout_seconds=60, message="", poll_interval=0.1):
    """Calls `condition` every `poll_interval` seconds; returns its first true value. `message` may be a function."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out after {timeout_seconds} s: {message() if callable(message) else message}")
        time.sleep(poll_interval)
    return value


def fetch_url(url):
    """Returns the response body, or None after a connection error or an HTTP error status."""
    try:
        with _URL_OPENER.open(url, timeout=10) as response:
            return response.read().decode()
    except OSError:
        return None


class Process:
    """A subprocess whose output goes to `log_path`. `port` is that of its metrics server, if it has one."""

    def __init__(self, command, log_path, port=None, **variables):
        self.port = port
        self._log_path = Path(log_path)
        with self._log_path.open("ab") as file:
            self.popen = subprocess.Popen(
                [*map(str, command)], stdout=file, stderr=file, env=make_environment(**variables)
            )

    @classmethod
    def start_trackbus(cls, log_directory, *arguments, program=TRACKBUS_COMMAND, **variables):
        port = find_free_port()
        log_path = Path(log_directory) / f"{arguments[0]}-{port}.log"
        return cls([*program, *arguments, "--metrics-port", port], log_path, port, **variables)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def resident_megabytes(self):
        page_count = int(Path(f"/proc/{self.popen.pid}/statm").read_text().split()[1])
        return page_count * os.sysconf("SC_PAGE_SIZE") / 2**20

    @property
    def peak_resident_megabytes(self):
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    @property
    def is_running(self):
        return self.popen.poll() is None

    def is_ready(self):
        assert self.is_running, self.log
        return fetch_url(f"http://127.0.0.1:{self.port}/readyz") is not None

    def wait_until_ready(self, timeout_seconds=300):
        wait_until(self.is_ready, timeout_seconds, lambda: self.log)
        return self

    def wait_for_log(self, text, timeout_seconds=120):
        wait_until(lambda: text in self.log, timeout_seconds, lambda: self.log)

    def get_samples(self, name_prefix=""):
        """Parsing is slow, so only the lines that start with `name_prefix` are parsed."""
        lines = (fetch_url(f"http://127.0.0.1:{self.port}/metrics") or "").split("\n")
        text = "".join(f"{line}\n" for line in lines if line.startswith(name_prefix))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def get_metric(self, name, **labels):
        """Returns the sum of the samples of `trackbus_<name>` that have these labels."""
        return sum(
            sample.value
            for sample in self.get_samples(f"trackbus_{name}")
            if sample.name == f"trackbus_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_success(self, timeout_seconds=120):
        assert self.wait_for_exit_code(timeout_seconds) == 0, self.log

    def wait_for_exit_code(self, timeout_seconds=120):
        wait_until(lambda: not self.is_running, timeout_seconds, lambda: self.log)
        return self.popen.returncode

    def stop(self):
        self.popen.terminate()
        self.wait_for_success(40)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
