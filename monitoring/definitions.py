"""The definition of every Prometheus metric. Names get the prefix `trackbus_`, and counters the suffix `_total`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class MetricDefinition:
    name: str
    kind: Literal["counter", "gauge"]
    description: str
    key_label: Literal["camera", "site"] = "camera"  # the label for the partition key that a value is stored under
    starts_at_zero: bool = False  # exported by every stage before its first event, so that increase() sees that event
    labels: tuple[str, ...] = ()  # their values follow the colon of the key, as a JSON array


@dataclass(frozen=True)
class HistogramDefinition:
    name: str
    description: str
    upper_bounds: tuple[float, ...]


def _define_count_metric(
    name: str, kind: Literal["counter", "gauge"], description: str, *labels: str
) -> MetricDefinition:
    """Of the analytics stage. A series without the camera label is of the ground, or of the whole site."""
    return MetricDefinition(name, kind, description, key_label="site", labels=("camera", *labels))


# By key in a component's `metric_values`. The key "a:b" is the metric "a" with the label reason="b".
METRIC_DEFINITIONS = {
    "frames_in": MetricDefinition("frames_received", "counter", "Frames that reached the stage."),
    "frames_out": MetricDefinition("frames_published", "counter", "Frames that the stage published."),
    "skipped": MetricDefinition("frames_skipped", "counter", "Frames that the stage dropped."),
    "damaged": MetricDefinition("frames_damaged", "counter", "Frames that could not be decoded."),
    "frozen": MetricDefinition("frames_frozen", "counter", "Live frames whose image equals the previous one."),
    "reconnects": MetricDefinition("reconnects", "counter", "Attempts to reconnect to a live camera."),
    "last_frame": MetricDefinition("last_frame_timestamp_seconds", "gauge", "When the last frame was read, or 0."),
    "live": MetricDefinition("camera_live", "gauge", "1 for a live camera, 0 for a file."),
    "config_errors": MetricDefinition("config_errors", "gauge", "1 while a section of the site file is invalid."),
    "clock_offset": MetricDefinition("clock_offset_seconds", "gauge", "Wall-clock time minus the last capture time."),
    "detector_runs": MetricDefinition("detector_runs", "counter", "Frames on which the detector ran."),
    "reused_images": MetricDefinition("images_reused", "counter", "Frames that l1 got already decoded from detect."),
    "tracks": MetricDefinition("active_tracks", "gauge", "Tracks in the last frame."),
    "ids": MetricDefinition("tracks_started", "counter", "Track IDs allocated."),
    "dropped_values": MetricDefinition("values_dropped", "counter", "Invalid boxes and camera motions."),
    "rescues": MetricDefinition("rescues", "counter", "Mask recovery attempts, by result."),
    "corrections": MetricDefinition("corrections", "counter", "Track IDs that L2 corrected."),
    "filled": MetricDefinition("boxes_filled", "counter", "Boxes that L2 interpolated."),
    "snapshot_bytes": MetricDefinition("snapshot_bytes", "gauge", "The size of the last snapshot."),
    "lag": MetricDefinition("consumer_lag_records", "gauge", "Input offsets not yet read.", starts_at_zero=True),
    "commits": MetricDefinition("commits", "counter", "Transactions committed.", starts_at_zero=True),
    "aborts": MetricDefinition("aborts", "counter", "Rollbacks to the last commit.", starts_at_zero=True),
    "restores": MetricDefinition("restores", "counter", "Keys restored from a snapshot.", starts_at_zero=True),
    "lost_offsets": MetricDefinition("offsets_lost", "counter", "Offsets that expired unread.", starts_at_zero=True),
    "dead_letters": MetricDefinition("dead_letters", "counter", "Events rejected.", starts_at_zero=True),
    "late_events": MetricDefinition("late_events", "counter", "Tracklet reports that arrived behind the watermark."),
    "assignments": MetricDefinition("identity_assignments", "counter", "Global IDs assigned to tracks."),
    "merges": MetricDefinition("identity_merges", "counter", "Global IDs merged into others."),
    "buffered_reports": MetricDefinition(
        "buffered_reports", "gauge", "Tracklet reports that wait for the watermark.", key_label="site"
    ),
    "watermark_lag_seconds": MetricDefinition(
        "watermark_lag_seconds", "gauge", "The newest event time minus the watermark.", key_label="site"
    ),
    "calibration_disagreement": MetricDefinition(
        "calibration_disagreement", "gauge", "From 0 to 1: how far a camera's ground positions contradict the others'."
    ),
    "crossings": _define_count_metric("crossings", "counter", "Crossings of a line.", "line", "direction"),
    "visits": _define_count_metric("visits", "counter", "Visits to a zone that have ended.", "zone"),
    "visit_seconds": _define_count_metric("visit_seconds", "counter", "The duration of those visits.", "zone"),
    "occupancy": _define_count_metric("occupancy", "gauge", "People in a zone.", "zone"),
    "people": _define_count_metric("people", "gauge", "People in view."),
}

_SECONDS_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.25, 1.5, 2.5, 5, 10, 30)
BATCH_SECONDS = HistogramDefinition("batch_seconds", "The processing time of one batch.", _SECONDS_BOUNDS)
DELAY_SECONDS = HistogramDefinition("delay_seconds", "From a live frame's capture to its output.", _SECONDS_BOUNDS)
_EVENT_COUNT_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
BATCH_EVENTS = HistogramDefinition("batch_events", "Events in one batch.", _EVENT_COUNT_BOUNDS)
HISTOGRAM_DEFINITIONS = (BATCH_SECONDS, DELAY_SECONDS, BATCH_EVENTS)
