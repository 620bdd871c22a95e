"""The topic settings that trackbus asks for, and which existing values are safe."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from schemas.codec import MAX_EVENT_BYTES
from trackbus.config.settings import Settings
from trackbus.kafka.clients import MAX_RECORD_BYTES
from trackbus.topology import TOPICS

MIN_RECORD_BYTES = 1_000_000  # Kafka's default is just above this

# Managed clusters limit these settings. The first value that the cluster accepts is used.
_RECORD_BYTES_CANDIDATES = (MAX_RECORD_BYTES, 8 << 20, 8_000_000, 4_000_000, 2_000_000, MIN_RECORD_BYTES)
_DURATION_CANDIDATES_MS = tuple(1000 * seconds for seconds in (600, 3600, 14_400, 21_600, 86_400, 604_800))
_SEGMENTS_PER_RETENTION = 10
_RECORD_OVERHEAD_BYTES = 4096  # the batch header, the key and the record headers


@dataclass
class TopicConfig:
    values: dict[str, str] = field(default_factory=dict)  # every setting in effect
    topic_level_keys: set[str] = field(default_factory=set)  # the settings not inherited from the broker

    @property
    def max_value_bytes(self) -> int:
        return min(int(self.values["max.message.bytes"]) - _RECORD_OVERHEAD_BYTES, MAX_EVENT_BYTES)

    def get_seconds(self, key: str) -> float:
        """The value of a setting in milliseconds, where a negative value means no limit."""
        milliseconds = int(self.values[key])
        return float("inf") if milliseconds < 0 else milliseconds / 1000


type TopicConfigs = Mapping[str, TopicConfig]


@dataclass(frozen=True)
class ConfigChange:
    key: str
    candidates: list[str]  # in order of preference
    is_required: bool  # the current value is unsafe
    is_negotiable: bool = False  # a cluster whose policy refuses every candidate is still usable


def get_retention_setting(name: str) -> str:
    """State topics hold crops and embeddings, so they follow `pixel_retention`."""
    return TOPICS[name].retention_setting if name in TOPICS else "pixel_retention"


def plan_config_changes(name: str, current: TopicConfig, settings: Settings) -> list[ConfigChange]:
    """Returns the changes to make to a topic. For a topic that does not exist yet, `current` is empty."""
    retention_setting = get_retention_setting(name)
    retention_ms = int(1000 * getattr(settings, retention_setting))
    is_explicit = retention_setting in settings.model_fields_set
    is_state_topic = name not in TOPICS

    # With CreateTime, retention would follow the clock of whoever wrote the record.
    exact_values = {
        "cleanup.policy": "compact" if is_state_topic else "delete",
        "message.timestamp.type": "LogAppendTime",
    }
    changes = [
        ConfigChange(key, [value], is_required=True)
        for key, value in exact_values.items()
        if current.values.get(key) != value
    ]
    record_bytes = int(current.values.get("max.message.bytes", 0))
    if "max.message.bytes" not in current.topic_level_keys or record_bytes < MIN_RECORD_BYTES:
        candidates = [str(size) for size in _RECORD_BYTES_CANDIDATES if size > record_bytes]
        changes.append(ConfigChange("max.message.bytes", candidates, is_required=record_bytes < MIN_RECORD_BYTES))

    # A segment is deleted or compacted only as a whole, and only once it is closed.
    durations_ms = {"segment.ms": retention_ms // _SEGMENTS_PER_RETENTION}
    if is_state_topic:
        durations_ms["max.compaction.lag.ms"] = retention_ms // 2
    is_retention_changed = not is_state_topic and (is_explicit or not _is_retention_chosen(name, current))
    if is_retention_changed:
        changes += _plan_retention_change(retention_ms, current)
    for key, duration_ms in durations_ms.items():
        if is_explicit or is_retention_changed or key not in current.topic_level_keys:
            changes += _plan_duration_change(key, duration_ms, current)
    return [change for change in changes if change.candidates]


def _is_retention_chosen(name: str, current: TopicConfig) -> bool:
    """Whether the topic's own retention takes precedence over the default of this process.

    For a topic with images it does only if trackbus set it, since other tools store their default at topic level.
    """
    if "retention.ms" not in current.topic_level_keys:
        return False
    if get_retention_setting(name) != "pixel_retention":
        return True
    return int(current.values["segment.ms"]) == int(current.values["retention.ms"]) // _SEGMENTS_PER_RETENTION


def _plan_retention_change(retention_ms: int, current: TopicConfig) -> list[ConfigChange]:
    current_ms = int(current.values.get("retention.ms", -1))
    if current_ms == retention_ms and "retention.ms" in current.topic_level_keys:
        return []
    return [ConfigChange("retention.ms", [str(retention_ms)], is_required=not 0 <= current_ms <= retention_ms)]


def _plan_duration_change(key: str, duration_ms: int, current: TopicConfig) -> list[ConfigChange]:
    current_ms = float(current.values.get(key, "inf"))
    if current_ms == duration_ms:
        return []
    candidates = [duration_ms, *(value for value in _DURATION_CANDIDATES_MS if duration_ms < value < current_ms)]
    # A longer value at topic level may be the shortest that the cluster allows.
    is_required = current_ms > duration_ms and key not in current.topic_level_keys
    return [ConfigChange(key, list(map(str, candidates)), is_required, is_negotiable=True)]
