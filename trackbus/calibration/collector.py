"""A sink that collects the tracks that calibration needs."""

from collections.abc import Mapping

import numpy as np

from schemas.events import Event, Tracklets, Tracks
from trackcore.calibration.tracks import CameraTracks, TrackRecorder


class TrackCollector:
    """Records each camera's final tracks and their embeddings, in bounded memory."""

    def __init__(self, time_offsets: Mapping[str, float]) -> None:
        """`time_offsets` has the seconds that are added to each camera's times."""
        self._time_offsets = time_offsets
        self._recorders: dict[str, TrackRecorder] = {}

    @property
    def recorded_seconds(self) -> float:
        """The longest time that any camera's recording covers."""
        return max((recorder.recorded_seconds for recorder in self._recorders.values()), default=0.0)

    @property
    def is_full(self) -> bool:
        return sum(recorder.is_full for recorder in self._recorders.values()) == len(self._time_offsets)

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracks) and event.level == 2:
            if event.camera not in self._recorders:
                self._recorders[event.camera] = TrackRecorder(event.width, event.height, event.fps)
            recorder = self._recorders[event.camera]
            # A homography holds for one resolution, so frames of another are left out.
            if (event.width, event.height) == (recorder.width, recorder.height):
                recorder.add_frame(event.time + self._time_offsets[event.camera], event.ids, event.boxes)
        elif isinstance(event, Tracklets) and event.camera in self._recorders:
            for tracklet in event.tracklets:
                if tracklet.embedding:
                    self._recorders[event.camera].add_embedding(tracklet.id, np.frombuffer(tracklet.embedding, np.int8))

    def close(self) -> None:
        """There is nothing to release."""

    def get_tracks(self) -> dict[str, CameraTracks]:
        """The tracks of the cameras that delivered a frame, in the order of `time_offsets`."""
        return {name: self._recorders[name].get_tracks() for name in self._time_offsets if name in self._recorders}
