"""Seeded fault injection on a real deployment, compared with a local run of the same input.

The long form: python -m tests.support.faults --faults 24 --brokers 3
"""

import argparse
import contextlib
import itertools
import logging
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from kafka.errors import KafkaError

from consumers.history.sink import HistorySink
from consumers.sinks.output_directory import OutputDirectory
from producers.config import CameraConfig
from tests.support.deployment import Deployment, to_wire_maps
from tests.support.history import CONFIG, dump_history
from tests.support.kafka_server import KafkaCluster
from tests.support.local_reference import COUNTING_REGIONS, run_locally
from tests.support.processes import wait_until
from tests.support.scenes import write_sequence
from tests.support.video_packets import encode_records, read_packet_frames
from trackbus.topology import STAGES
from trackcore.history.schema import FILE_NAME

# An action, and the roles that it affects at the same time.
SHORT_FAULTS = (
    "kill-in-rescue l1",
    "freeze l2",
    "kill detect",
    "restart broker",
    "kill l2 identity analytics history",
    "remove l1",
    "add l2",
)
FAULTS = (
    *SHORT_FAULTS,
    "freeze identity",
    "freeze analytics history",
    "freeze l1",
    "freeze detect",
    "remove detect",
    "add l1",
    "remove l2 history",
    "kill l1",
    "kill identity",
)
CLUSTER_FAULTS = ("fail leader", "fail coordinator")  # the broker stays down until a whole chunk has passed
_CAMERA_COUNT = 8
_VIDEO_CAMERA_COUNT = 2  # H.264 with B-frames, whose keyframes are further apart than the faults
_FPS = 10
_WORKER_COUNTS = dict.fromkeys(STAGES, 2) | {"history": 1}
_SITE_ROLES = ("identity", "analytics")
_COMPARED_TOPICS = ("identities", "tracks.global", "counts")
_VIDEO_SECONDS_PER_FAULT = 10
_FREEZE_SECONDS = 8  # longer than the consumer group's session timeout
# On a slow machine, the pause between two chunks would count as an idle file, whose pending frames l2 flushes early.
_DISABLE_FILE_TICKS = "from trackbus.runners import idle; idle._FILE_IDLE_SECONDS = float('inf')"
_IGNORE_SNAPSHOTS = (
    "from trackbus.kafka import recovery; recovery.PartitionRestorer._load_checkpoints = lambda *_: set()"
)
_RUN_TRACKBUS = "from trackbus.cli.app import main; main()"


def group_by_camera(events):
    events_by_camera = defaultdict(list)
    for event in events:
        events_by_camera[event["camera"]].append(event)
    return events_by_camera


def _has_site(worker):
    return any("site" in sample.labels for sample in worker.get_samples())


class FaultInjectionRun:
    """Sends a simulated site in chunks, and injects one fault while each chunk is in flight."""

    def __init__(self, servers, directory, faults, seed=0, use_snapshots=True):
        """`servers` are indexed by node ID."""
        self._servers = servers
        self._directory = directory
        self._faults = faults
        self._use_snapshots = use_snapshots
        self._random = random.Random(seed)
        self._workers_by_role = defaultdict(list)
        self._sent_count = 0
        self.recovery_seconds = []
        """For each SIGKILL of a worker, the time until every camera's tracks had caught up."""

        scene = f"people=10&fps={_FPS}&seconds={_VIDEO_SECONDS_PER_FAULT * (len(faults) + 1)}&width=480"
        sources = {f"cam{view}": f"sim://{seed}/{view}?{scene}" for view in range(_CAMERA_COUNT)}
        for view, (camera, url) in enumerate(sources.items()):
            has_video = view < _VIDEO_CAMERA_COUNT
            source = str(write_sequence(directory / camera, url, video=True)) if has_video else f"{url}&pixels=0"
            sources[camera] = CameraConfig(source=source, **COUNTING_REGIONS)
        self._frames = read_packet_frames(sources, recorded=True)
        self._records = [
            (frame.camera.encode(), value)
            for frame, value in zip(self._frames, encode_records(self._frames), strict=True)
        ]
        history_sink = HistorySink(OutputDirectory(directory / "local", []), CONFIG, has_live_sources=False)
        with contextlib.closing(history_sink):
            self._local_result = run_locally(sources, encoded=False, extra_sinks=[history_sink])
        self.expected_events = {
            "tracks": group_by_camera(to_wire_maps(self._local_result.tracks)),
            "identities": to_wire_maps(self._local_result.identities),
            "tracks.global": to_wire_maps(self._local_result.global_tracks),
            "counts": to_wire_maps(self._local_result.counts),
            "history": dump_history(directory / "local" / FILE_NAME),
        }

    def run(self):
        """Returns the events by topic, as in `expected_events`. Those of `tracks` are by camera.

        The entry `history` holds the rows of each table.
        """
        address = ",".join(server.address for server in self._servers)
        with Deployment(address, self._directory, out=self._directory / "kafka") as self._deployment:
            self._add_missing_workers()
            self._tracks = self._deployment.start_reader("tracks")
            readers = {topic: self._deployment.start_reader(topic) for topic in _COMPARED_TOPICS}
            self._deployment.send_events("tracklets", self._local_result.statuses[:1])  # as a producer does
            for fault in self._faults:
                self._inject_fault(*fault.split())
            self._send_frames(len(self._frames))
            self._wait_for_all_cameras("end")
            self._deployment.send_events("tracklets", self._local_result.statuses[-1:])
            self._deployment.wait_until_drained("identity")
            self._deployment.wait_until_drained("analytics")
            events = {"tracks": group_by_camera(self._tracks.select_events())}
            for topic, reader in readers.items():
                reader.wait_until_caught_up(self._deployment.sum_offsets(topic))
                events[topic] = reader.events
            events["history"] = self._read_final_history()
            return events

    def _read_final_history(self):
        """The writer is in no consumer group, so only its rows show that it has caught up."""
        path = self._directory / "kafka" / FILE_NAME
        (writer,) = self._workers_by_role["history"]
        writer.wait_until_ready()
        with contextlib.suppress(AssertionError):  # The caller reports the difference.
            wait_until(lambda: dump_history(path) == self.expected_events["history"], poll_interval=1)
        writer.stop()
        return dump_history(path)

    def _add_missing_workers(self):
        for role, worker_count in _WORKER_COUNTS.items():
            while len(self._workers_by_role[role]) < worker_count:
                self._add_worker(role)

    def _add_worker(self, role):
        statements = [_DISABLE_FILE_TICKS, *([] if self._use_snapshots else [_IGNORE_SNAPSHOTS]), _RUN_TRACKBUS]
        program = [sys.executable, "-c", "; ".join(statements)]
        arguments = ["worker", role] if role in STAGES else [role]
        self._workers_by_role[role].append(self._deployment.start(*arguments, program=program))

    def _send_frames(self, end_index):
        self._deployment.send_events("frames", self._records[self._sent_count : end_index])
        self._sent_count = end_index

    def _wait_for_all_cameras(self, event_type, **fields):
        """Waits for as long as any tracks keep arriving, so that a slow machine is no failure."""
        while True:
            event_count = len(self._tracks.events)
            if len(self._tracks.select_events(event_type, **fields)) >= _CAMERA_COUNT:
                return
            wait_until(lambda count=event_count: len(self._tracks.events) > count, 120, self._describe_offsets)

    def _describe_offsets(self):
        self._deployment.topics.reconnect()
        return "; ".join(
            f"{role} has committed {sum(self._deployment.topics.fetch_committed_offsets(role).values())} "
            f"of {self._deployment.sum_offsets(STAGES[role].input_topic)} offsets"
            for role in STAGES
        )

    def _find_rescue_end_index(self):
        """Returns an end index such that a mask is propagated in the last frame sent, and in the next one."""
        rescued_frames = {
            (event.camera, event.frame_number) for event in self._local_result.l1_tracks if "carried" in event.origins
        }
        return next(
            index + 1
            for index, frame in enumerate(self._frames)
            if index > self._sent_count + 3 * _CAMERA_COUNT * _FPS
            and {(frame.camera, frame.frame_number), (frame.camera, frame.frame_number + 1)} <= rescued_frames
        )

    def _describe_partitions(self, topics=None):
        self._deployment.topics.reconnect()
        return [
            partition for topic in self._deployment.admin.describe_topics(topics) for partition in topic["partitions"]
        ]

    def _find_broker(self, duty):
        """Returns the leader of a stage's input partition, or a coordinator of transactions."""
        input_topic = self._deployment.prefix + self._random.choice(list(STAGES.values())).input_topic
        partitions = self._describe_partitions(["__transaction_state" if duty == "coordinator" else input_topic])
        return self._servers[self._random.choice(partitions)["leader_id"]]

    def _are_replicas_in_sync(self):
        for server in self._servers:
            assert server.process.is_running, server.process.log
        with contextlib.suppress(KafkaError):
            partitions = self._describe_partitions()
            return all(len(partition["isr_nodes"]) == len(partition["replica_nodes"]) for partition in partitions)
        return False

    def _select_worker(self, role):
        """Of a site role's workers, only one has the site."""
        workers = self._workers_by_role[role]
        site_workers = list(filter(_has_site, workers)) if role in _SITE_ROLES else []
        return self._random.choice(site_workers or workers)

    def _send_until_rescue(self):
        """Returns the l1 worker that is then propagating a mask."""
        self._send_frames(self._find_rescue_end_index())
        self._deployment.wait_until_drained("detect")
        self._deployment.wait_until_drained("l1")
        camera = self._frames[self._sent_count - 1].camera
        workers = self._workers_by_role["l1"]
        return next(worker for worker in workers if worker.get_metric("frames_received_total", camera=camera))

    def _inject_fault(self, action, *targets):
        """`targets` are roles, or one broker duty for the actions `restart` and `fail`."""
        print("fault:", action, *targets, flush=True)
        for worker in itertools.chain(*self._workers_by_role.values()):
            worker.wait_until_ready()
        chunk_end_index = self._sent_count + _CAMERA_COUNT * _FPS * _VIDEO_SECONDS_PER_FAULT
        if action == "kill-in-rescue":
            worker_by_role = {"l1": self._send_until_rescue()}
        else:
            self._send_frames(self._sent_count + self._random.randrange(200, 600))
            worker_by_role = {role: self._select_worker(role) for role in targets if role in _WORKER_COUNTS}
            time.sleep(self._random.uniform(0, 0.3))

        fault_time = time.monotonic()
        if action == "restart":
            self._random.choice(self._servers).restart()
        elif action == "fail":
            failed_server = self._find_broker(*targets)
            failed_server.process.kill()
        for role, worker in worker_by_role.items():
            self._inject_worker_fault(action, role, worker)

        self._send_frames(max(chunk_end_index, self._sent_count))
        published_frame_number = self._frames[self._sent_count - 1].frame_number - 2 * _FPS
        self._wait_for_all_cameras("tracks", number=published_frame_number)
        for role in targets:
            if role in _SITE_ROLES:
                self._deployment.wait_until_drained(role)
        if action.startswith("kill"):
            self.recovery_seconds.append(round(time.monotonic() - fault_time, 1))
        if action == "fail":
            failed_server.restart()
        if action in ("fail", "restart"):
            wait_until(self._are_replicas_in_sync, 180, "some replica is not in sync", poll_interval=1)
        if action == "freeze":
            time.sleep(max(0, fault_time + _FREEZE_SECONDS - time.monotonic()))
            for worker in worker_by_role.values():
                worker.popen.send_signal(signal.SIGCONT)
        self._add_missing_workers()

    def _inject_worker_fault(self, action, role, worker):
        if action == "freeze":
            worker.popen.send_signal(signal.SIGSTOP)
        elif action == "add":
            self._add_worker(role)
        else:
            self._workers_by_role[role].remove(worker)
            if action == "remove":
                worker.stop()
            else:
                worker.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-snapshots", action="store_true", help="workers ignore their snapshots, so it must fail")
    parser.add_argument("--brokers", type=int, choices=[1, 3], default=1, help="with 3, leaders and coordinators fail")
    parser.add_argument("--directory", type=Path, help="keeps the logs and the brokers' data; must not exist")
    options = parser.parse_args()
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    fault_cycle = itertools.cycle(FAULTS)
    if options.brokers > 1:  # every third fault
        fault_cycle = itertools.chain.from_iterable(
            zip(itertools.cycle(CLUSTER_FAULTS), fault_cycle, fault_cycle, strict=False)
        )
    faults = list(itertools.islice(fault_cycle, options.faults))
    random.Random(options.seed).shuffle(faults)
    with contextlib.ExitStack() as stack:
        directory = options.directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(KafkaCluster(directory, options.brokers))
        run = FaultInjectionRun(
            cluster.servers, directory, faults, options.seed, use_snapshots=not options.no_snapshots
        )
        events = run.run()
    is_equal = {topic: events[topic] == expected for topic, expected in run.expected_events.items()}
    print(
        f"{len(faults)} faults, {sum(map(len, events['tracks'].values()))} frames; equal to the local run: {is_equal}"
    )
    print(f"seconds from each SIGKILL to catching up: {run.recovery_seconds}")
    sys.exit(0 if all(is_equal.values()) else 1)


if __name__ == "__main__":
    main()
