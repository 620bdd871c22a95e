"""The expected errors. Any other exception is a bug, and is never reported as bad input."""


class TrackbusError(Exception):
    """The base of every expected error. The message names the cause in one line."""


class InvalidInputError(TrackbusError, ValueError):
    """An argument, an event or an image is malformed or exceeds a limit."""


class SnapshotError(TrackbusError, ValueError):
    """A snapshot is malformed, has an unsupported version, or belongs to another tracker."""


class ModelError(TrackbusError):
    """A model cannot be downloaded, loaded or run."""
