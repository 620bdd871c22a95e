"""The `tracks.global` and `counts` topics as JSON Lines."""

from consumers.sinks.jsonl import encode_json_line
from consumers.sinks.output_directory import OutputDirectory, PerCameraFiles
from schemas.analytics import Crossing, GlobalTracks, Occupancy, SiteStep, Visit
from schemas.events import Event


class AnalyticsJsonSink(PerCameraFiles):
    """It leaves out the events that say nothing: tracks without points, and occupancy without zones."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__(output_directory, "global/{}.jsonl")

    def write_event(self, event: Event) -> None:
        if (isinstance(event, GlobalTracks) and event.times) or (isinstance(event, SiteStep) and event.merges):
            self.write_lines("tracks", encode_json_line(event), is_live=event.live)
        elif isinstance(event, Crossing | Visit) or (isinstance(event, Occupancy) and event.zones):
            self.write_lines("counts", encode_json_line(event), is_live=event.live)
