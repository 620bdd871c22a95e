"""`run` and `demo`: assembling the local runner."""

import contextlib
import logging
import math
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING

from consumers.sinks.base import Sink
from consumers.sinks.count_summary import CountSummary
from consumers.sinks.progress_log import ProgressLog
from monitoring.metrics import Metrics
from trackbus import factory
from trackbus.cli import console
from trackbus.cli.log_lines import sanitize_text
from trackbus.cli.page_options import SCRIPT_LINGER_SECONDS, PageOptions
from trackbus.config.loader import Configuration
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.config.watcher import ConfigWatcher
from trackbus.runners.image_tuning import use_batch_scheduling
from trackbus.runners.local import Pipeline
from trackbus.runners.resumption import compute_job_fingerprint, resume_run
from trackbus.runners.starvation import StarvationMonitor
from trackbus.runners.warmup import create_warm_stages
from trackcore.history.schema import FILE_NAME

if TYPE_CHECKING:
    from producers.multiplexer import SourceMultiplexer
    from trackbus.live_view.assembly import LiveView

log = logging.getLogger("trackbus")

_INTERRUPTED_EXIT_CODE = 130
_OVERLOAD_ADVICE = (
    "use a GPU, a faster --detector, a lower --detect-size or --rescue off, drop --format mp4, "
    "or run fewer cameras on this machine"
)


def run_pipeline(configuration: Configuration, watcher: ConfigWatcher | None, page: PageOptions | None) -> int:
    """Returns the exit code. With `page`, it serves the console."""
    settings = configuration.settings
    if all(camera.detections for camera in configuration.cameras.values()):
        settings = settings.model_copy(update={"detector": "recorded"})
    multiplexer = factory.create_multiplexer(settings, configuration.cameras, encoded=False)
    sources = [reader.source for reader in multiplexer.readers.values()]
    metrics = Metrics(settings.metrics_host, settings.metrics_port)
    output_directory = factory.create_output_directory(settings, configuration.cameras)
    has_images = any(source.has_images for source in sources)
    has_history = settings.history and settings.identity
    has_crop_reader = page is not None or has_history or "crops" in settings.format
    config = resolve_config(settings, has_images=has_images, has_crop_reader=has_crop_reader)
    has_live_sources = any(source.live for source in sources)  # They would lose frames while a model loads.
    stages = create_warm_stages(config, has_images=has_images, is_lazy=not has_live_sources)
    metrics.add_sources(multiplexer, *stages.values())
    live_view = _start_live_view(settings, page, multiplexer, metrics, config.roles) if page else None
    sinks: list[Sink] = [live_view.state] if live_view else []
    count_summary = CountSummary(settings.gallery_retention)
    with contextlib.ExitStack() as exit_stack:
        journal = exit_stack.enter_context(output_directory.start_run())
        sinks += [journal, count_summary, *factory.create_sinks(settings, output_directory)]
        if has_history:
            sinks.append(factory.create_history_sink(settings, output_directory, has_live_sources=has_live_sources))
            if live_view:
                live_view.attach_history(output_directory.path / FILE_NAME)
        stop = threading.Event()
        progress_log = None
        if has_live_sources:
            sinks.append(StarvationMonitor(_OVERLOAD_ADVICE))
        else:
            progress_log = ProgressLog(settings.out, compute_job_fingerprint(settings, multiplexer), stop)
            sinks.append(progress_log)
        for sink in sinks:
            exit_stack.callback(sink.close)
        # A live run continues the directory's IDs. A run on files repeats its output exactly.
        first_id = journal.next_id if has_live_sources else 1
        for stage in stages.values():
            stage.store.first_id_by_partition[0] = first_id
        resumed_frame_count = 0
        if progress_log and settings.resume:
            open_sources = partial(factory.create_multiplexer, settings, configuration.cameras, encoded=False)
            open_image_sources = open_sources if has_images and "mp4" in settings.format else None
            resumed_frame_count = resume_run(progress_log, multiplexer, stages, sinks, open_image_sources)
        if progress_log:
            progress_log.replace_previous_log()
        progress = exit_stack.enter_context(console.Progress(multiplexer))

        def on_iteration() -> None:
            progress.refresh()
            if watcher:
                watcher.apply_changes(multiplexer)
            if progress_log and multiplexer.cameras != configuration.cameras:
                progress_log.delete()  # It no longer describes one job.

        console.stop_on_signal(stop=stop)
        if has_images and not has_live_sources:
            use_batch_scheduling()
        metrics.is_ready = True
        Pipeline(list(stages.values()), sinks, metrics).run(multiplexer, stop, on_iteration)
        if progress_log and not stop.is_set():
            progress_log.delete()
    summary = console.format_summary(multiplexer, stages, progress.elapsed_seconds, first_id, resumed_frame_count)
    print(*summary, sep="\n")
    if settings.identity:
        print(*map(sanitize_text, count_summary.format_lines()), sep="\n")
    location = f"results are in {sanitize_text(str(settings.out))}"
    is_interrupted = stop.is_set()
    print(f"stopped early; {location}" if is_interrupted else location, flush=True)
    if live_view and page:
        with contextlib.closing(live_view):
            if not is_interrupted:
                _keep_serving(live_view, page.linger_seconds, stop)
    readers = multiplexer.readers.values()
    if (
        any(reader.has_failed for reader in readers)
        or console.count_dead_letters(stages)
        or multiplexer.invalid_sections
    ):
        return 1
    has_files = any(not reader.source.live for reader in readers)
    return _INTERRUPTED_EXIT_CODE if is_interrupted and has_files else 0


def _start_live_view(
    settings: Settings, page: PageOptions, multiplexer: SourceMultiplexer, metrics: Metrics, roles: tuple[str, ...]
) -> LiveView:
    from monitoring.live_view.stage_monitor import StageMonitor
    from trackbus.live_view.assembly import CameraAccess, LiveView
    from trackbus.live_view.local_probe import LocalProbe

    stage_monitor = StageMonitor(roles, LocalProbe(multiplexer, metrics, roles).probe_pipeline)
    access = CameraAccess(multiplexer.cameras.copy, page.site_path, page.allows_edits)
    return LiveView(settings, stage_monitor, access)


def _keep_serving(live_view: LiveView, linger_seconds: float | None, stop: threading.Event) -> None:
    """After the sources have ended. Without a terminal nobody may ever stop the process, so it times out."""
    live_view.state.is_finished = True
    if linger_seconds is None:
        linger_seconds = math.inf if sys.stdout.isatty() else SCRIPT_LINGER_SECONDS
    if linger_seconds:
        timeout = f", or until it is unused for {linger_seconds:g} s" if math.isfinite(linger_seconds) else ""
        log.info("finished; the page stays at %s until Ctrl-C%s", live_view.url, timeout)
        live_view.wait_until_idle(linger_seconds, stop)
