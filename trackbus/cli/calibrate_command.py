"""`calibrate`: collecting tracks with the local runner, and writing what they say about the site."""

import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from consumers.sinks.output_directory import OutputDirectory
from producers.multiplexer import SourceMultiplexer
from trackbus import factory
from trackbus.calibration.collector import TrackCollector
from trackbus.calibration.plot import render_plot
from trackbus.calibration.site_file import SiteFileBuilder
from trackbus.cli import console
from trackbus.cli.log_lines import sanitize_text
from trackbus.config.loader import Configuration, ConfigurationError, Values, load_configuration
from trackbus.config.resolution import resolve_config
from trackbus.runners.local import Pipeline
from trackbus.runners.warmup import warm_up
from trackbus.topology import get_roles_through
from trackcore.calibration.site import SiteCalibration, calibrate_site
from trackcore.calibration.tracks import CameraTracks
from trackcore.errors import TrackbusError

log = logging.getLogger("trackbus")

SITE_FILE_NAME = "site.toml"
PLOT_FILE_NAME = "ground.png"
_DEFAULT_LIVE_SECONDS = 300.0
_DEFAULT_RECORDED_SECONDS = 3600.0


class CalibrationError(TrackbusError):
    """The tracks establish nothing about the site."""


@dataclass(frozen=True)
class CalibrateOptions:
    output_directory: Path
    seconds: float | None  # of video to use; None takes a default that depends on whether a source is live
    max_time_offset: float


def calibrate_cameras(flags: Values, config_path: Path | None, sources: list[str], options: CalibrateOptions) -> int:
    """Returns the exit code. Raises CalibrationError, and writes no file, if nothing is found."""
    configuration = load_configuration(flags, config_path, sources)
    cameras = configuration.cameras
    if len(cameras) < 2:
        raise ConfigurationError(f"calibration needs at least 2 cameras, but {len(cameras)} were given")
    builder = SiteFileBuilder(configuration, flags, config_path)
    configuration = _restrict_to_people(configuration)
    multiplexer = factory.create_multiplexer(configuration.settings, configuration.cameras, encoded=False)
    directory = OutputDirectory(options.output_directory, sources=[])
    tracks = _collect_tracks(configuration, multiplexer, options.seconds)

    log.info("calibrating from %s boxes", f"{sum(len(camera_tracks.rows) for camera_tracks in tracks.values()):,}")
    cameras_with_ground = {
        name
        for name, camera in cameras.items()
        if camera.homography or camera.points or multiplexer.readers[name].source.homography is not None
    }
    calibration = calibrate_site(tracks, options.max_time_offset, cameras_with_ground)
    silent_cameras = {name: "it delivered no frame" for name in cameras if name not in tracks}
    calibration = replace(calibration, rejections=calibration.rejections | silent_cameras)
    _print_lines(_format_report(calibration))
    if not (calibration.cameras or calibration.travel_times):
        raise CalibrationError(
            "too little evidence: found no overlap and no travel time, and wrote nothing. Record for longer, while "
            "people walk varied routes through the views; if the clocks differ by more than "
            f"{options.max_time_offset:g} s, raise --max-time-offset"
        )

    site_file = builder.build(calibration)
    plot = render_plot(calibration, tracks)
    site_path = directory.reserve_path(SITE_FILE_NAME)
    site_path.write_text(site_file.text, encoding="utf-8")
    plot_path = directory.reserve_path(PLOT_FILE_NAME)
    plot_path.write_bytes(plot)
    _print_lines([f"wrote {site_path} and {plot_path}"])
    _print_lines([f"set {name} to {description}" for name, description in site_file.variables.items()])
    _print_lines([f"next: trackbus run --config {shlex.quote(str(site_path))}"])
    return 1 if any(reader.has_failed for reader in multiplexer.readers.values()) else 0


def _restrict_to_people(configuration: Configuration) -> Configuration:
    """Calibration relies on people's heights, and on the tracklets' embeddings."""

    def select_classes(classes: list[str]) -> list[str]:
        return ["person"] if {"person", "all"} & {name.lower() for name in classes} else classes

    settings = configuration.settings
    return Configuration(
        settings.model_copy(update={"identity": True, "classes": select_classes(settings.classes)}),
        {
            name: camera.model_copy(update={"classes": select_classes(camera.classes)})
            for name, camera in configuration.cameras.items()
        },
    )


def _collect_tracks(
    configuration: Configuration, multiplexer: SourceMultiplexer, max_seconds: float | None
) -> dict[str, CameraTracks]:
    """Tracks until the sources end, `max_seconds` of video have passed, the collector is full, or Ctrl-C."""
    sources = [reader.source for reader in multiplexer.readers.values()]
    has_images = any(source.has_images for source in sources)
    is_live = any(source.live for source in sources)
    config = resolve_config(configuration.settings, has_images=has_images, has_crop_reader=False)
    stages = [factory.create_stage(role, config) for role in get_roles_through("l2")]
    warm_up(config, ["l2"], has_images)
    max_seconds = max_seconds or (_DEFAULT_LIVE_SECONDS if is_live else _DEFAULT_RECORDED_SECONDS)
    stop = console.stop_on_signal()
    log.info("tracking people in up to %g s of video; Ctrl-C ends this early", max_seconds)
    collector = TrackCollector({name: camera.time_offset for name, camera in configuration.cameras.items()})
    with console.Progress(multiplexer) as progress:

        def check_limits() -> None:
            progress.refresh()
            # Live cameras are timed by the wall clock, so that cameras that never connect end the wait too.
            elapsed_seconds = progress.elapsed_seconds if is_live else collector.recorded_seconds
            if elapsed_seconds >= max_seconds or collector.is_full:
                stop.set()

        Pipeline(stages, [collector]).run(multiplexer, stop, check_limits)
    stop.set()  # from here on, Ctrl-C ends the process
    return collector.get_tracks()


def _format_report(calibration: SiteCalibration) -> list[str]:
    return [
        *(
            f"{name}: ground plane {camera.group_index + 1}, time offset {camera.time_offset:+.2f} s"
            for name, camera in calibration.cameras.items()
        ),
        *(f"{name}: no homography or time offset: {reason}" for name, reason in calibration.rejections.items()),
        *(
            f"{first} overlaps {second}: median error {agreement.median_error:.2f} m "
            f"over {agreement.match_count:,} matches"
            for (first, second), agreement in calibration.overlaps.items()
        ),
        *(
            f"travel from {origin} to {destination}: {travel.min_seconds:g} to {travel.max_seconds:g} s, "
            f"from about {travel.transit_count:,} transits"
            for (origin, destination), travel in calibration.travel_times.items()
        ),
    ]


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print(sanitize_text(line), flush=True)
