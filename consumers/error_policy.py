"""What a stage does with an event that it cannot process."""

from consumers.diagnostics import STAGE_SCOPE, Diagnostics
from schemas.codec import encode
from schemas.events import DeadLetter, Event, get_camera, get_partition_key
from trackcore.errors import ModelError, TrackbusError

MAX_ORIGINAL_BYTES = 1 << 20
_MAX_REASON_LENGTH = 1000

# These say nothing about the event. They stop the process before it commits, so that no frame is lost.
FATAL_ERRORS = (ModelError, MemoryError)


class ErrorPolicy:
    """A TrackbusError explains itself. Any other exception is a bug, and is reported as one with its traceback."""

    def __init__(self, role: str, diagnostics: Diagnostics) -> None:
        self._role = role
        self._diagnostics = diagnostics

    def reject_event(self, event: Event, error: Exception) -> DeadLetter:
        camera = get_camera(event) or get_partition_key(event)
        reason = str(error).strip()
        if not isinstance(error, TrackbusError):
            error_type = type(error).__name__
            reason = f"internal error: {error_type}: {reason}"
            message = f"{self._role} failed on an event of {camera!r}; this is a bug in trackbus"
            self._diagnostics.warn_once(camera, error_type, message, error)
        return self.create_dead_letter(camera, reason, encode(event))

    def create_dead_letter(self, camera: str, reason: str, original: bytes) -> DeadLetter:
        reason = reason[:_MAX_REASON_LENGTH]
        self._diagnostics.metric_values[STAGE_SCOPE]["dead_letters"] += 1
        self._diagnostics.warn_once(camera, "dead_letter", f"{self._role} refused an event of {camera!r}: {reason}")
        return DeadLetter(camera=camera, stage=self._role, reason=reason, original=original[:MAX_ORIGINAL_BYTES])
