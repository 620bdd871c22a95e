"""JSON Lines outputs."""

import msgspec

from consumers.sinks.output_directory import OutputDirectory, PerCameraFiles
from schemas.events import Event, Identities, Tracklets, Tracks


def encode_json_line(event: Event) -> bytes:
    return msgspec.json.encode(event, enc_hook=lambda image: image.jpeg()) + b"\n"


class JsonLinesSink(PerCameraFiles):
    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__(output_directory, "{}.jsonl")

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracks) and event.level == 2:
            self.write_lines(event.camera, encode_json_line(event), is_live=event.live)


class IdentitiesSink(PerCameraFiles):
    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__(output_directory, "global/{}.jsonl")
        self._has_live_camera = False

    def write_event(self, event: Event) -> None:
        if isinstance(event, Tracklets) and event.live:
            self._has_live_camera = True
        elif isinstance(event, Identities) and (event.assignments or event.merges or event.positions):
            self.write_lines("identities", encode_json_line(event), is_live=self._has_live_camera)
