"""What a worker stores in the metadata of its committed offsets."""

import re
from typing import NamedTuple, Self

from kafka import OffsetAndMetadata

_PATTERN = re.compile(r"([0-9]+)(?: max_fps=([0-9]+\.[0-9]+))?")


class CommitMetadata(NamedTuple):
    state_offset: int = 0  # reading the state topic from here finds the whole last checkpoint
    max_fps: float | None = None  # for each live camera, while the worker is overloaded

    @classmethod
    def parse(cls, commit: OffsetAndMetadata | None) -> Self:
        """An offset that another tool has committed gives the defaults."""
        match = _PATTERN.fullmatch(commit.metadata or "") if commit else None
        return cls(int(match[1]), float(match[2]) if match[2] else None) if match else cls()

    def format(self) -> str:
        return str(self.state_offset) + ("" if self.max_fps is None else f" max_fps={self.max_fps:.3f}")
