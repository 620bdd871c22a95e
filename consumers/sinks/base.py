"""The sink protocol."""

from typing import Protocol

from schemas.events import Event


class Sink(Protocol):
    def write_event(self, event: Event) -> None:
        """Called with every input and output of every stage, in order."""

    def close(self) -> None:
        """Write any buffered output and close the files."""
