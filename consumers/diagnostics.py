"""A stage's metric values and warnings. They are not part of its state, and change no output."""

import functools
import json
import logging
from collections import Counter, defaultdict

log = logging.getLogger("trackbus")

STAGE_SCOPE = ""  # the key of the values that belong to no single camera
_MAX_WARNING_COUNT = 10_000


@functools.lru_cache(maxsize=1 << 16)
def create_metric_key(name: str, *label_values: str) -> str:
    """The key of one series of a metric whose definition has `labels`."""
    return f"{name}:{json.dumps(label_values)}"


class Diagnostics:
    def __init__(self) -> None:
        self.metric_values: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By camera or site, then by a key of the metric definitions."""
        self._reported: set[tuple[str, str]] = set()

    def set_gauge(self, key: str, name: str, value: float) -> None:
        self.metric_values[key][name] = value  # type: ignore[assignment]  # typeshed's Counter holds only integers

    def warn_once(self, key: str, cause: str, message: str, error: BaseException | None = None) -> None:
        """Log `message` the first time that `cause` occurs for `key`, with the traceback of `error` if given."""
        if (key, cause) not in self._reported and len(self._reported) < _MAX_WARNING_COUNT:
            self._reported.add((key, cause))
            log.warning("%s", message, exc_info=error)
