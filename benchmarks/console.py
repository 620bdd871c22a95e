"""The console's cost to tracking, and its bandwidth and responsiveness with many cameras.

    python -m benchmarks.console [cost] [scale]

`cost` tracks the same simulated recordings without --serve, with it, and with a viewer. `scale` shows 100 live cameras.
It needs Linux, Chromium and the [dev] extra. No figure includes the browser's CPU time.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import Browser, Response

from benchmarks.datasets import print_header, print_row
from tests.support.browser import VIEWPORTS, ConsolePage, launch_browser
from tests.support.processes import Process, find_free_port

_RECORDING_COUNT = 16
_RECORDING_PARAMETERS = "people=8&width=640&fps=10"
_RECORDING_FRAME_COUNT = 150
_LIVE_PARAMETERS = "live=1&seconds=0&people=4&width=320&fps=1"
_CAMERAS_PER_SITE = 4
_SETTLING_SECONDS = 2

# The time from a keystroke in the filter to the second animation frame after it, in milliseconds.
_MEASURE_FILTER = """async (text) => {
  const start = performance.now();
  Object.assign(document.querySelector("#filter"), { value: text }).dispatchEvent(new Event("input"));
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  return performance.now() - start;
}"""


class Usage(NamedTuple):
    seconds: float  # of the wall clock
    cpu_seconds: float  # of the process
    console_cpu_seconds: float  # of its threads whose name starts with "console"

    def subtract(self, start: Usage) -> Usage:
        return Usage(*(end - begin for begin, end in zip(start, self, strict=True)))


class Traffic:
    """What a page receives from now on."""

    def __init__(self, console: ConsolePage) -> None:
        self.cameras: set[str] = set()  # whose pictures it has requested
        self.byte_count = 0
        self._page = console.page
        self._page.on("response", self._add_response)

    def close(self) -> None:
        self._page.remove_listener("response", self._add_response)

    def _add_response(self, response: Response) -> None:
        self.byte_count += int(response.headers.get("content-length", 0))
        if "/api/frames" in response.url:
            self.cameras.update(item["camera"] for item in response.request.post_data_json["cameras"])


def read_cpu_seconds(task_directory: Path) -> float:
    """User and system time of the process or thread with this directory in /proc."""
    fields = (task_directory / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_usage(process: Process) -> Usage:
    directory = Path(f"/proc/{process.popen.pid}")
    console_cpu_seconds = 0.0
    for task_directory in (directory / "task").iterdir():
        with contextlib.suppress(OSError):  # a thread may have exited
            if (task_directory / "comm").read_text().startswith("console"):
                console_cpu_seconds += read_cpu_seconds(task_directory)
    return Usage(time.monotonic(), read_cpu_seconds(directory), console_cpu_seconds)


@contextlib.contextmanager
def start_run(sources: list[str], cameras_per_site: int, *flags: str) -> Iterator[Process]:
    with tempfile.TemporaryDirectory() as directory:
        site_path = Path(directory, "site.toml")
        sections = (
            f'[cameras.gate-{index}]\nsource = "{source}"\nsite = "site-{index // cameras_per_site}"\n'
            for index, source in enumerate(sources)
        )
        site_path.write_text("".join(sections))
        arguments = ["--config", site_path, "--detector=recorded", "--rescue=off", "--out", directory, *flags]
        with Process.start_trackbus(directory, "run", *arguments) as process:
            yield process.wait_until_ready()


def track_recordings(browser: Browser, frame_count: int, *, serves: bool, has_viewer: bool) -> Usage:
    """From the first frame to the complete results. Each camera has `frame_count` frames."""
    parameters = f"{_RECORDING_PARAMETERS}&seconds={frame_count / 10}"
    sources = [f"sim://{index // _CAMERAS_PER_SITE}/{index}?{parameters}" for index in range(_RECORDING_COUNT)]
    port = find_free_port()
    flags = ["--serve", f"--port={port}"] if serves else []
    with start_run(sources, _CAMERAS_PER_SITE, *flags) as process, contextlib.ExitStack() as stack:
        start = read_usage(process)
        if has_viewer:
            console = stack.enter_context(ConsolePage(browser, "desktop", f"http://127.0.0.1:{port}"))
        usage = start
        while "results are in" not in process.log:
            assert process.is_running, process.log
            usage = read_usage(process)
            time.sleep(0.02)
        if has_viewer:
            assert console.locator('canvas[data-has-picture="true"]').count() == _RECORDING_COUNT
    return usage.subtract(start)


def measure_cost(browser: Browser, frame_count: int) -> None:
    print_header("State", "Frames/s", "CPU for a frame, ms", "In the console's threads", "Console, of one core")
    total_frame_count = _RECORDING_COUNT * frame_count
    for state, options in {
        "Without --serve": {"serves": False, "has_viewer": False},
        "No viewer": {"serves": True, "has_viewer": False},
        f"A viewer of {_RECORDING_COUNT} tiles": {"serves": True, "has_viewer": True},
    }.items():
        usage = track_recordings(browser, frame_count, **options)
        print_row(
            state,
            f"{total_frame_count / usage.seconds:.0f}",
            f"{1000 * usage.cpu_seconds / total_frame_count:.2f}",
            f"{usage.console_cpu_seconds / usage.cpu_seconds:.1%}",
            f"{usage.console_cpu_seconds / usage.seconds:.1%}",
        )


def print_traffic(name: str, console: ConsolePage, process: Process, seconds: float) -> None:
    console.page.wait_for_timeout(1000 * _SETTLING_SECONDS)
    start_frame_count = process.get_metric("frames_published_total", stage="l2")
    start = read_usage(process)
    with contextlib.closing(Traffic(console)) as traffic:
        console.page.wait_for_timeout(1000 * seconds)
    frame_count = process.get_metric("frames_published_total", stage="l2") - start_frame_count
    usage = read_usage(process).subtract(start)
    print_row(
        name,
        len(traffic.cameras),
        f"{traffic.byte_count / usage.seconds / 1000:.0f}",
        f"{frame_count / usage.seconds:.0f}",
        f"{usage.console_cpu_seconds / usage.seconds:.1%}",
    )


def measure_scale(browser: Browser, camera_count: int, seconds: float) -> None:
    print_header(f"{camera_count} cameras at 1 fps", "Requested", "kB/s", "Tracked frames/s", "Console, of one core")
    sources = [f"sim://7/{index}?{_LIVE_PARAMETERS}" for index in range(camera_count)]
    port = find_free_port()
    delays_by_size = {}
    with start_run(sources, camera_count, "--serve", f"--port={port}") as process:
        for size in VIEWPORTS:
            with ConsolePage(browser, size, f"http://127.0.0.1:{port}") as console:
                console.locator("canvas[data-has-picture]").first.wait_for()
                print_traffic(size, console, process, seconds)
                delays_by_size[size] = [console.page.evaluate(_MEASURE_FILTER, text) for text in ["gate-7", ""] * 5]
                if not console.is_phone:
                    console.page.evaluate(_MEASURE_FILTER, "no such camera")
                    print_traffic(f"{size}, only the map", console, process, seconds / 2)
    print()
    for size, delays in delays_by_size.items():
        print(f"{size}: a keystroke is painted in {statistics.median(delays):.0f} ms, at most {max(delays):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=["cost", "scale"])
    parser.add_argument("--frames", type=int, default=_RECORDING_FRAME_COUNT, help="of each recording, in `cost`")
    parser.add_argument("--cameras", type=int, default=100, help="in `scale`")
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement, in `scale`")
    arguments = parser.parse_args()
    parts = arguments.parts or ["cost", "scale"]
    with launch_browser(shutil.which("chromium")) as browser:
        if "cost" in parts:
            measure_cost(browser, arguments.frames)
        if "scale" in parts:
            measure_scale(browser, arguments.cameras, arguments.seconds)


if __name__ == "__main__":
    main()
