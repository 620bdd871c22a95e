"""A directory of crops for each global ID."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from consumers.sinks.decision_buffer import DecisionBuffer
from consumers.sinks.output_directory import OutputDirectory, escape_file_name
from schemas.events import CameraCalibration, Crop, Event, Identities, Tracklets
from schemas.id_map import GlobalIdMap, resolve_merges
from schemas.track_summaries import select_best_crops

type _TrackKey = tuple[str, int]  # camera, track ID


@dataclass
class _TrackCrops:
    crops: list[Crop] = field(default_factory=list)
    capture_times: dict[int, float] = field(default_factory=dict)  # of the crops, by frame number


class CropSink:
    """Writes an ended track's best crops to people/<global ID>/. A merge joins two directories.

    Each crop goes to the ID that its track had at the crop's time. A crop without a global ID is not written.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._root = output_directory.reserve_path("people")
        self._id_map = GlobalIdMap()
        self._ended_tracks = DecisionBuffer[_TrackKey]()
        self._tracks: dict[_TrackKey, _TrackCrops] = {}
        self._previous_reports: dict[str, Tracklets] = {}  # by camera

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracklets):
            self._add_report(event)
        elif isinstance(event, Identities):
            self._id_map.apply_event(event)
            for retired_id, kept_id in resolve_merges(event.merges).items():
                self._merge_directories(event.site, retired_id, kept_id)
        self._write_tracks(self._ended_tracks.pop_decided(event))

    def close(self) -> None:
        self._write_tracks(list(self._tracks))

    def _add_report(self, report: Tracklets) -> None:
        previous_report = self._previous_reports.get(report.camera, report)
        self._previous_reports[report.camera] = report
        for tracklet in report.tracklets:
            key = (report.camera, tracklet.id)
            track = self._tracks.setdefault(key, _TrackCrops())
            track.crops = select_best_crops([*track.crops, *tracklet.crops])
            for crop in tracklet.crops:
                track.capture_times[crop.frame_number] = _interpolate_time(crop.frame_number, previous_report, report)
            if tracklet.state == "ended":
                self._ended_tracks.add_item(report.camera, report.time, key)

    def _write_tracks(self, keys: Iterable[_TrackKey]) -> None:
        for camera, track_id in keys:
            track = self._tracks.pop((camera, track_id), _TrackCrops())
            for crop in track.crops:
                if assigned := self._id_map.find_id(camera, track_id, track.capture_times[crop.frame_number]):
                    directory = self._get_directory(assigned.site, assigned.merged_id)
                    directory.mkdir(parents=True, exist_ok=True)
                    file_name = f"{escape_file_name(camera)}-{track_id}-{crop.frame_number}.jpg"
                    (directory / file_name).write_bytes(crop.jpeg)
            self._id_map.remove_track(camera, track_id)

    def _merge_directories(self, site: str, retired_id: int, kept_id: int) -> None:
        retired_directory = self._get_directory(site, retired_id)
        if not retired_directory.exists():
            return
        kept_directory = self._get_directory(site, kept_id)
        kept_directory.mkdir(exist_ok=True)
        for path in list(retired_directory.iterdir()):
            path.rename(kept_directory / path.name)
        retired_directory.rmdir()

    def _get_directory(self, site: str, global_id: int) -> Path:
        is_default_site = site == CameraCalibration().site
        return self._root / (str(global_id) if is_default_site else f"{escape_file_name(site)}-{global_id}")


def _interpolate_time(frame_number: int, previous_report: Tracklets, report: Tracklets) -> float:
    """The capture time of a frame between two consecutive reports of its camera."""
    if previous_report.stream != report.stream:
        return report.time
    frame_numbers = [previous_report.frame_number, report.frame_number]
    return float(np.interp(frame_number, frame_numbers, [previous_report.time, report.time]))
