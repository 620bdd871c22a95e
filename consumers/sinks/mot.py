"""MOTChallenge text outputs, with track IDs and with global IDs."""

from collections.abc import Iterable

import msgspec

from consumers.sinks.decision_buffer import DecisionBuffer
from consumers.sinks.frame_labels import find_assigned_ids
from consumers.sinks.output_directory import OutputDirectory, PerCameraFiles
from schemas.events import Event, Identities, Tracklets, Tracks
from schemas.id_map import GlobalIdMap


def format_mot_rows(frame: Tracks, ids: Iterable[int | None]) -> bytes:
    """One line for each of the frame's boxes, except those whose entry in `ids` is None."""
    return "".join(
        f"{frame.frame_number},{row_id},{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f},{score},-1,-1,-1\n"
        for row_id, (left, top, right, bottom), score in zip(ids, frame.boxes, frame.scores, strict=True)
        if row_id is not None
    ).encode()


class MotSink(PerCameraFiles):
    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__(output_directory, "{}.txt")

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracks) and event.level == 2:
            self.write_lines(event.camera, format_mot_rows(event, event.ids), is_live=event.live)


class _EndedTrack(msgspec.Struct):
    camera: str
    track_id: int


class GlobalMotSink(PerCameraFiles):
    """Rows have their global IDs as first published, without later merges. A row without one is omitted."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__(output_directory, "global/{}.txt")
        self._id_map = GlobalIdMap()
        self._buffer = DecisionBuffer[Tracks | _EndedTrack]()

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracks) and event.level == 2:
            self._buffer.add_item(event.camera, event.time, msgspec.structs.replace(event, masks=[]))
        elif isinstance(event, Tracklets):
            for tracklet in event.tracklets:
                if tracklet.state == "ended":
                    self._buffer.add_item(event.camera, event.time, _EndedTrack(event.camera, tracklet.id))
        elif isinstance(event, Identities):
            self._id_map.apply_event(event)
        self._write_items(self._buffer.pop_decided(event))

    def close(self) -> None:
        self._write_items(self._buffer.pop_all())
        super().close()

    def _write_items(self, items: Iterable[Tracks | _EndedTrack]) -> None:
        for item in items:
            if isinstance(item, Tracks):
                ids = [
                    assigned.published_id if assigned else None for assigned in find_assigned_ids(self._id_map, item)
                ]
                self.write_lines(item.camera, format_mot_rows(item, ids), is_live=item.live)
            else:
                self._id_map.remove_track(item.camera, item.track_id)
