"""Global IDs over Kafka with default settings: against `trackbus run` on the recorded sites, and across an outage."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.datasets import parse_arguments, print_header, print_row
from benchmarks.identity import score_global_ids
from producers.simulation.source import Simulator
from schemas.codec import decode
from schemas.events import Identities, Tracks
from tests.support.deployment import Deployment, TopicReader
from tests.support.kafka_server import KafkaServer
from tests.support.processes import SLOW_TRACKBUS_COMMAND, Process, run_local, wait_until
from tests.support.scenes import format_mot_box
from trackbus import evaluation
from trackbus.config.settings import Settings
from trackbus.topology import ROLES

_SCENARIOS = ("undisturbed", "backlog", "killed", "killed, with all roles in one worker")
_KILL_PROGRESS_RATIOS = (1 / 3, 2 / 3)
_MIN_KILLED_RUN_SECONDS = 15  # `detect` is slowed down to this, so that the kills come in mid-stream
_TIMEOUT_SECONDS = 900
_OUTAGE_SECONDS = 60
_OUTAGE_MARGIN_SECONDS = 20  # of undisturbed tracking, before and after
_LIVE_URLS = {f"cam{view}": f"sim://1/{view}?people=10&fps=10&seconds=0&pixels=0&live=1" for view in range(4)}


class ObservedDeployment(Deployment):
    """With default settings, and readers of the final topics."""

    def __init__(self, server: KafkaServer, directory: Path, detector: str) -> None:
        super().__init__(server.address, directory, detector=detector)
        del self.settings["segmenter"], self.settings["appearance"]
        self._readers = {topic: self._start_event_reader(topic) for topic in ("tracks", "identities")}

    def _start_event_reader(self, topic: str) -> TopicReader:
        return self.start_reader(topic, lambda record: decode(record.value))

    def wait_for_frames(self, frame_count: float) -> None:
        wait_until(lambda: len(self._readers["tracks"].events) >= frame_count, _TIMEOUT_SECONDS)

    def read_results(self) -> tuple[list[Tracks], list[Identities]]:
        """Return what has been committed so far."""
        for topic, reader in self._readers.items():
            reader.wait_until_caught_up(self.sum_offsets(topic))
        tracks = [event for event in self._readers["tracks"].events if isinstance(event, Tracks)]
        return tracks, list(self._readers["identities"].events)


def run_scenario(deployment: ObservedDeployment, scenario: str, sources: list[Path], frame_count: int) -> None:
    """Return once the identity stage has processed all `sources`."""

    has_kills = scenario.startswith("killed")
    seconds_per_frame = _MIN_KILLED_RUN_SECONDS / frame_count if has_kills else 0
    options = {"program": SLOW_TRACKBUS_COMMAND, "SLOW_SECONDS": str(seconds_per_frame)}

    def start_workers() -> list[Process]:
        if scenario.endswith("one worker"):
            return [deployment.start("worker", *ROLES, **options).wait_until_ready()]
        return deployment.start_workers(*ROLES, **options)

    if scenario == "backlog":
        deployment.start("produce", *sources, "--no-wait").wait_for_success(_TIMEOUT_SECONDS)
        start_workers()
    else:
        workers = start_workers()
        producer = deployment.start("produce", *sources)
        for ratio in _KILL_PROGRESS_RATIOS if has_kills else ():
            deployment.wait_for_frames(ratio * frame_count)
            for worker in workers:
                worker.kill()
            workers = start_workers()
        producer.wait_for_success(_TIMEOUT_SECONDS)
    deployment.wait_for_frames(frame_count + len(sources))  # and the end of each stream
    deployment.wait_until_drained("identity")


def score_results(suite: Path, tracks: list[Tracks], identities: list[Identities]) -> float:
    return score_global_ids(suite, sorted([*tracks, *identities], key=lambda event: event.time))


def read_json_lines(path: Path, event_type: type) -> list[Any]:
    return msgspec.json.Decoder(event_type).decode_lines(path.read_bytes())


def print_site_rows(server: KafkaServer, directory: Path, suite: Path) -> None:
    """Without recorded detections, the default detector runs."""
    sources = evaluation.find_sequences(suite)
    detector = "recorded" if (sources[0] / "det/det.txt").exists() else Settings().detector
    local_directory = directory / suite.name
    run_local(*sources, "--detector", detector, "--format", "jsonl", "--out", local_directory, timeout=_TIMEOUT_SECONDS)
    local_tracks = [
        event for source in sources for event in read_json_lines(local_directory / f"{source.name}.jsonl", Tracks)
    ]
    local_identities = read_json_lines(local_directory / "global/identities.jsonl", Identities)
    for scenario in _SCENARIOS:
        with ObservedDeployment(server, directory, detector) as deployment:
            run_scenario(deployment, scenario, sources, len(local_tracks))
            tracks, identities = deployment.read_results()
        has_same_tracks = sorted(tracks, key=lambda event: event.camera) == local_tracks
        # The local file omits the events that only advance the time.
        decisions = [event for event in identities if event.assignments or event.merges or event.positions]
        answers = ("yes" if is_equal else "no" for is_equal in (has_same_tracks, decisions == local_identities))
        print_row(suite.name, scenario, *answers, score_results(suite, tracks, identities))


def write_simulated_truth(suite: Path, tracks: list[Tracks]) -> None:
    """Write the ground truth of the frames in `tracks`, as one MOTChallenge directory for each live camera."""
    for camera, url in _LIVE_URLS.items():
        frames = [frame for frame in tracks if frame.camera == camera]
        path = suite / camera / "gt/gt.txt"
        path.parent.mkdir(parents=True)
        path.write_text("".join(_format_truth_rows(Simulator(camera, url), frames)))
        last = frames[-1]
        fields = f"frameRate={last.fps}\nseqLength={last.frame_number}\nimWidth={last.width}\nimHeight={last.height}"
        (suite / camera / "seqinfo.ini").write_text(f"[Sequence]\n{fields}\n")


def _format_truth_rows(simulator: Simulator, frames: list[Tracks]) -> Iterator[str]:
    for frame in frames:
        for person_id, box in zip(*simulator.get_ground_truth(frame.time), strict=True):
            yield f"{frame.frame_number},{person_id},{format_mot_box(*box)},1,1,1\n"


def print_outage_table(server: KafkaServer, directory: Path) -> None:
    """Two deployments watch one simulated live site at the same time, and one of them loses its `l2` worker."""
    with contextlib.ExitStack() as stack:
        deployments = {
            name: stack.enter_context(ObservedDeployment(server, directory, "recorded"))
            for name in ("undisturbed", "outage")
        }
        workers = {name: deployment.start_workers(*ROLES) for name, deployment in deployments.items()}
        for deployment in deployments.values():
            deployment.start("produce", *(f"{camera}={url}" for camera, url in _LIVE_URLS.items())).wait_until_ready()
        time.sleep(_OUTAGE_MARGIN_SECONDS)
        workers["outage"][ROLES.index("l2")].kill()
        start_time = time.time()
        time.sleep(_OUTAGE_SECONDS)
        deployments["outage"].start_workers("l2")
        time.sleep(_OUTAGE_MARGIN_SECONDS)
        print_header(f"The {_OUTAGE_SECONDS} s without l2", "Frames", "Cross-camera IDF1")
        for name, deployment in deployments.items():
            all_tracks, identities = deployment.read_results()
            tracks = [frame for frame in all_tracks if 0 <= frame.time - start_time < _OUTAGE_SECONDS]
            write_simulated_truth(directory / name, tracks)
            print_row(name, len(tracks), score_results(directory / name, tracks, identities))


def main() -> None:
    site_names = ("EPFL-lab6", "WILDTRACK", "CMC2", "Shelf")
    arguments = parse_arguments(__doc__, (*site_names, "outage"))
    selected_names = arguments.only or (*site_names, "outage")
    with tempfile.TemporaryDirectory() as directory, KafkaServer(directory) as server:
        if selected_sites := [name for name in site_names if name in selected_names]:
            print_header("Site", "Scenario", "Same tracks", "Same identities", "Cross-camera IDF1")
        for name in selected_sites:
            print_site_rows(server, Path(directory), arguments.data / "multicam" / name)
        if "outage" in selected_names:
            print_outage_table(server, Path(directory))


if __name__ == "__main__":
    main()
