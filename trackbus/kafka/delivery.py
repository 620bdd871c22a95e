"""Following files through the stages: backpressure while they are sent, and verification at the end."""

import threading
from collections.abc import Callable, Mapping

from kafka import KafkaProducer
from kafka.errors import AuthorizationError, KafkaError

from schemas.events import CameraEvent, Tracklets
from schemas.snapshots import Position, StreamProgress
from trackbus.kafka.backpressure import Backpressure
from trackbus.kafka.clients import KafkaClientFactory, closing
from trackbus.kafka.pipeline_watcher import PipelineWatcher, ProgressByStream, is_site_role
from trackbus.kafka.sequencing import RecordHeaders, StreamKey, create_sequence_headers
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_configs import TopicConfigs
from trackbus.topology import PRODUCER_ROUTES

_POLL_INTERVAL_SECONDS = 0.05
_RETRY_INTERVAL_SECONDS = 1.0

type ProgressByRole = dict[str, ProgressByStream | None]


class _StoppedError(Exception):
    pass


def _find_gaps(key: StreamKey, sent: Position | None, progress_by_role: ProgressByRole) -> list[str]:
    """Returns the roles that have received less than was sent to them. `sent` is the producer's position, if known."""
    roles = []
    for role, progress_by_stream in progress_by_role.items():
        if progress_by_stream is None:
            sent = None
            continue
        progress = progress_by_stream.get(key) or StreamProgress(*key)
        if sent is not None and progress.received < sent:
            roles.append(role)
        sent = progress.sent
    return roles


class FileDelivery(threading.Thread):
    """It queries the broker from its own thread, so that live cameras never wait for a response.

    The thread ends when every running stage has committed all that was sent before `finish_sending`.
    """

    def __init__(self, clients: KafkaClientFactory, configs: TopicConfigs, producer: KafkaProducer) -> None:
        super().__init__(daemon=True)
        self._clients = clients
        self._configs = configs
        self._producer = producer
        self._streams: ProgressByStream = {}
        self._rewind_frame_numbers: dict[StreamKey, int] = {}
        self._earlier_site_gaps: set[StreamKey] = set()
        self._stop_event = threading.Event()
        self.sites: Mapping[str, str] = {}
        """The site of each camera that is a file. The publisher keeps this and `acknowledged_count` up to date."""
        self.acknowledged_count = 0
        self.max_sent_count = 0
        """The publisher may send frames of files until it has sent this many records."""
        self.is_sending = True
        self.error: Exception | None = None
        self.incomplete_cameras: set[str] = set()
        """A stage lacks frames of these, which reading the files again restores."""
        self.unidentified_cameras: set[str] = set()
        """Tracklets of these are lost for good."""

    def create_headers(self, event: CameraEvent | Tracklets) -> RecordHeaders:
        key = (event.camera, event.stream)
        progress = self._streams.setdefault(key, StreamProgress(*key))
        if key in self._rewind_frame_numbers and event.frame_number >= self._rewind_frame_numbers[key]:
            progress.pending_rewind = self._rewind_frame_numbers.pop(key)
        return create_sequence_headers(progress, event.frame_number)

    def finish_sending(self) -> None:
        """Call it once the broker has acknowledged the last record of the last file."""
        self.is_sending = False

    def stop(self) -> None:
        self._stop_event.set()

    def run(self) -> None:
        try:
            with (
                TopicAdmin(self._clients, self._clients.connect_admin()) as self._topics,
                closing(self._clients.create_consumer(auto_offset_reset="earliest")) as consumer,
            ):
                self._watcher = PipelineWatcher(self._topics, self._configs, consumer, self._producer)
                self._watcher.streams = self._streams
                self._deliver_files()
        except _StoppedError:
            return
        except Exception as error:
            self.error = error

    def _deliver_files(self) -> None:
        watcher = self._watcher
        self._request(self._topics.refresh_metadata)
        while not watcher.roles:
            self._request(watcher.refresh_roles)
        self._wait_until_drained()
        self._plan_rewinds(self._fetch_progress())

        backpressure = Backpressure(self._configs[PRODUCER_ROUTES.default_topic].get_seconds("retention.ms"))
        while self.is_sending:
            acknowledged_count = self.acknowledged_count
            lag = self._request(watcher.poll_lag)
            capacity = backpressure.get_available_capacity(acknowledged_count, lag, len(self.sites))
            self.max_sent_count = acknowledged_count + (0 if watcher.is_stalled or watcher.is_recovering else capacity)

        self._wait_until_drained()
        progress_by_role = self._fetch_progress()
        for key, progress in self._streams.items():
            for role in _find_gaps(key, progress.sent, progress_by_role):
                cameras = self.unidentified_cameras if is_site_role(role) else self.incomplete_cameras
                cameras.add(progress.camera)
            if key in self._earlier_site_gaps:
                self.unidentified_cameras.add(progress.camera)

    def _request[T](self, function: Callable[[], T], delay_seconds: float = _POLL_INTERVAL_SECONDS) -> T:
        """Calls `function` after a delay, and again for as long as the broker is unavailable."""
        while not self._stop_event.wait(delay_seconds):
            self._watcher.sites = self.sites
            try:
                return function()
            except AuthorizationError:
                raise
            except KafkaError:
                delay_seconds = _RETRY_INTERVAL_SECONDS
                self._topics.reconnect()
        raise _StoppedError

    def _wait_until_drained(self) -> None:
        """Until each stage in turn has committed the input that it had when the one before it was done."""
        index = 0
        while index < len(self._watcher.roles):
            index = index + 1 if self._wait_for_stage(self._watcher.roles[index]) else 0
            if index == len(self._watcher.roles):
                self._request(self._watcher.refresh_roles, delay_seconds=0)  # a stage may have just started

    def _wait_for_stage(self, role: str) -> bool:
        """Returns False if records were sent again in the meantime."""
        watcher = self._watcher
        end_offsets = self._request(lambda: self._topics.fetch_offsets(watcher.get_input_partitions(role)), 0)
        while True:
            self._request(watcher.poll_lag)
            if watcher.is_recovering:
                return False
            if all(watcher.committed_offsets[partition] >= offset for partition, offset in end_offsets.items()):
                return True

    def _fetch_progress(self) -> ProgressByRole:
        watcher = self._watcher
        return self._request(lambda: {role: watcher.fetch_progress(role) for role in watcher.roles}, delay_seconds=0)

    def _plan_rewinds(self, progress_by_role: ProgressByRole) -> None:
        """A stream with a gap between two stages is processed again from the last frame that passed them all."""
        camera_progress = [progress for role, progress in progress_by_role.items() if not is_site_role(role)]
        if (last_progress := camera_progress[-1]) is None:
            return
        for key in camera_progress[0] or ():
            if key[0] in self.sites and (gap_roles := _find_gaps(key, None, progress_by_role)):
                self._rewind_frame_numbers[key] = last_progress[key].received[0] if key in last_progress else 0
                if any(map(is_site_role, gap_roles)):
                    self._earlier_site_gaps.add(key)
