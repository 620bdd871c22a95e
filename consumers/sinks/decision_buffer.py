"""Holds output until the identity stage has decided its global IDs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from schemas.events import Event, Identities, Tracklets

HOLD_SECONDS = 15.0  # past the decided time: a new track's first assignment may come this much later than its start
MAX_BUFFERED_COUNT = 10_000  # per camera, for an identity stage that has stalled


@dataclass
class _CameraQueue[T]:
    site: str | None = None
    report_time: float | None = None  # of the camera's last tracklet report
    time_offset: float = 0.0  # from the camera's clock to the site's
    items: deque[tuple[float, T]] = field(default_factory=deque)


class DecisionBuffer[T]:
    """A FIFO queue for each camera. An item leaves once its site's `Identities.time` is HOLD_SECONDS past it."""

    def __init__(self) -> None:
        self._queues: dict[str, _CameraQueue[T]] = {}

    def add_item(self, camera: str, time: float, item: T) -> None:
        """`time` is on the camera's clock."""
        self._get_queue(camera).items.append((time, item))

    def pop_decided(self, event: Event) -> Iterator[T]:
        """Call it with every event. Yields the items that this event releases, or that exceed the limit."""
        if isinstance(event, Tracklets):
            queue = self._get_queue(event.camera)
            queue.site = event.site
            queue.report_time = event.time
            queue.time_offset = event.calibration.time_offset if event.calibration else 0.0
            while len(queue.items) > MAX_BUFFERED_COUNT:
                yield queue.items.popleft()[1]
        elif isinstance(event, Identities):
            for queue in self._queues.values():
                while queue.items and _is_decided(queue, queue.items[0][0], event):
                    yield queue.items.popleft()[1]

    def pop_all(self) -> Iterator[T]:
        for queue in self._queues.values():
            while queue.items:
                yield queue.items.popleft()[1]

    def _get_queue(self, camera: str) -> _CameraQueue[T]:
        if camera not in self._queues:
            self._queues[camera] = _CameraQueue()
        return self._queues[camera]


def _is_decided[T](queue: _CameraQueue[T], time: float, event: Identities) -> bool:
    """The camera's own clock must have advanced too: beside a live camera, a file's is far behind the site's."""
    if queue.site != event.site or queue.report_time is None:
        return False
    return event.time - queue.time_offset - time > HOLD_SECONDS and abs(queue.report_time - time) > HOLD_SECONDS
