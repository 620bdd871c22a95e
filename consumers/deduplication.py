"""Which of a camera's frames are new, and which of its producers is the current one."""

from typing import Literal

import msgspec

from schemas.events import FrameHeader
from schemas.snapshots import Cursor, TakeoverState

TAKEOVER_SECONDS = 2.0  # of a fenced stream's frames, with none of the current stream between them
_MAX_STREAM_COUNT = 16  # whose last frame is remembered
_MAX_FRAME_GAP = 60  # a larger step in frame numbers is provisional until it is confirmed
_CONFIRMATION_FRAME_COUNT = 3


class FrameDeduplicator:
    """Of two producers with one camera name, the later one wins for as long as it sends.

    So neither a producer whose clock was once fast, nor a stray event with a huge stream or number, blocks a camera.
    """

    def __init__(self, cursor: Cursor = (-1, -1, []), takeover: TakeoverState | None = None) -> None:
        self._stream, self._highest_live_stream, last_frame_numbers = cursor
        self._last_number_by_stream = dict(last_frame_numbers)
        self._takeover = msgspec.structs.replace(takeover or TakeoverState())

    @property
    def frame_number(self) -> int:
        """The last frame of the current stream."""
        return self._last_number_by_stream.get(self._stream, 0)

    def get_drop_reason(self, frame: FrameHeader, is_fencing: bool) -> Literal["fenced", "duplicate"] | None:
        if is_fencing and frame.stream != self._stream:
            if self._is_fenced(frame):
                if not self._may_take_over(frame):
                    return "fenced"
                if frame.live:
                    self._highest_live_stream = frame.stream
            if frame.stream in self._last_number_by_stream:
                self._switch_stream(frame.stream)
        last_number = self._last_number_by_stream.get(frame.stream, -1)
        if frame.frame_number > last_number:
            return None
        is_in_provisional_gap = (
            frame.stream == self._stream
            and self._takeover.frames_to_confirm > 0
            and self._takeover.number_before_gap < frame.frame_number < self._takeover.number_after_gap
        )
        return None if is_in_provisional_gap else "duplicate"

    def _is_fenced(self, frame: FrameHeader) -> bool:
        """A live stream fences the older ones. A file takes over if it is new, or starts again from its first frame."""
        if frame.live and frame.stream < self._highest_live_stream:
            return True
        return frame.stream in self._last_number_by_stream and frame.frame_number > 1

    def _may_take_over(self, frame: FrameHeader) -> bool:
        """A file's frames come in bursts, so a file only takes over from a stream that was never confirmed."""
        takeover = self._takeover
        if takeover.fenced_stream != frame.stream or frame.time < takeover.fenced_since:
            takeover.fenced_stream = frame.stream
            takeover.fenced_since = frame.time
        return frame.time - takeover.fenced_since >= TAKEOVER_SECONDS and (frame.live or takeover.frames_to_confirm > 0)

    def _switch_stream(self, stream: int) -> None:
        self._stream = stream
        self._takeover = TakeoverState(frames_to_confirm=_CONFIRMATION_FRAME_COUNT)

    def record_frame(self, frame: FrameHeader) -> None:
        """The frame has been processed."""
        stream = frame.stream
        frame_number = frame.frame_number
        if stream != self._stream:
            self._switch_stream(stream)
        if stream not in self._last_number_by_stream:
            self._last_number_by_stream = dict(list(self._last_number_by_stream.items())[1 - _MAX_STREAM_COUNT :])
            self._last_number_by_stream[stream] = 0
            if frame.live:
                self._highest_live_stream = max(self._highest_live_stream, stream)
        last_number = self._last_number_by_stream[stream]
        if frame_number > last_number + _MAX_FRAME_GAP:
            self._takeover = TakeoverState(_CONFIRMATION_FRAME_COUNT, last_number, frame_number)
        elif frame_number < last_number:
            self._takeover = TakeoverState()  # the gap came from a stray event
        takeover = self._takeover
        takeover.fenced_stream = None
        if takeover.frames_to_confirm:
            takeover.frames_to_confirm -= 1
        self._last_number_by_stream[stream] = frame_number

    def rewind_stream(self, stream: int, frame_number: int) -> None:
        """Accept the stream's frames after `frame_number` again."""
        self._stream = stream
        self._last_number_by_stream[stream] = frame_number
        self._takeover = TakeoverState()

    def snapshot(self) -> tuple[Cursor, TakeoverState]:
        cursor = (self._stream, self._highest_live_stream, list(self._last_number_by_stream.items()))
        return cursor, msgspec.structs.replace(self._takeover)
