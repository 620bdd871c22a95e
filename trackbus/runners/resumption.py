"""Continuing an interrupted run on files.

The logged output of l1 goes through the later stages and the sinks again, so every output is complete and consistent.
Detection and l1 start anew after it, and l2 links their tracks to the earlier ones.
"""

import contextlib
import hashlib
import importlib.metadata
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from consumers.sinks.base import Sink
from consumers.sinks.progress_log import ProgressLog
from consumers.stage import Stage
from producers.multiplexer import SourceMultiplexer
from schemas.events import Event, Frame, Tracks
from trackbus.config.settings import METRICS, PAGE, Settings
from trackbus.runners.local import Pipeline

log = logging.getLogger("trackbus")

_SKIPPED_ROLES = ("detect", "l1")
_BATCH_SIZE = 16  # events; each may come with a decoded image


def compute_job_fingerprint(settings: Settings, multiplexer: SourceMultiplexer) -> bytes:
    """A hash of the release, the settings that can change an output, and each camera's keys and content."""
    ignored_names = {name for name, field in Settings.model_fields.items() if field.title in (PAGE, METRICS)}
    parts = [
        importlib.metadata.version("trackbus"),
        settings.model_dump_json(exclude={"out", "resume", *ignored_names}),
    ]
    for name, camera in multiplexer.cameras.items():
        source = multiplexer.readers[name].source
        parts.append(repr((name, source.stream, source.start, camera.model_dump_json(exclude={"source"}))))
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).digest()


def resume_run(
    progress_log: ProgressLog,
    multiplexer: SourceMultiplexer,
    stages: Mapping[str, Stage],
    sinks: Sequence[Sink],
    open_image_sources: Callable[[], SourceMultiplexer] | None,
) -> int:
    """Replay what an interrupted run has logged, and move the sources past it. Returns the number of those frames.

    Args:
        progress_log: It must be among `sinks`.
        multiplexer: Not yet polled.
        stages: By role, and not yet used.
        sinks: They get the replayed events, and the output of the later stages.
        open_image_sources: Opens the cameras again, if a sink needs the images of the replayed frames.
    """
    resume_points = progress_log.read_resume_points()
    if not resume_points:
        return 0
    log.info("continuing the interrupted run; --no-resume starts it again")
    for camera, point in resume_points.items():
        if point.is_finished:
            multiplexer.skip_camera(camera)
        elif point.last_done_frame:
            multiplexer.readers[camera].resume_after(point.last_done_frame)
    stages["l1"].store.first_id_by_partition[0] = max(point.next_l1_id for point in resume_points.values())
    events = progress_log.read_done_events(resume_points)
    if open_image_sources:
        events = _insert_frames(events, open_image_sources())
    pipeline = Pipeline([stage for role, stage in stages.items() if role not in _SKIPPED_ROLES], sinks)
    frame_count = 0
    for batch in itertools.batched(events, _BATCH_SIZE, strict=False):
        pipeline.process(batch)
        frame_count += sum(1 for event in batch if isinstance(event, Tracks))
    return frame_count


def _insert_frames(events: Iterator[Event], multiplexer: SourceMultiplexer) -> Iterator[Event]:
    """Put each frame before its tracks. None of the later stages reads a frame, so it reaches only the sinks."""
    readers = multiplexer.readers
    with contextlib.ExitStack() as exit_stack:
        source_events = {
            camera: exit_stack.enter_context(contextlib.closing(reader.prefetch_events(lambda: len(readers))))
            for camera, reader in readers.items()
        }
        for event in events:
            if isinstance(event, Tracks):
                for frame in source_events[event.camera]:
                    if isinstance(frame, Frame) and frame.frame_number >= event.frame_number:
                        yield frame
                        break
            yield event
