"""Reloading the site file's cameras while a process runs."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from producers.config import MAX_NAME_LENGTH, CameraConfig, parse_source_arguments
from producers.urls import redact_urls
from trackbus.config.loader import (
    ConfigurationError,
    Values,
    add_ground_zones,
    apply_camera_settings,
    build_camera,
    build_settings,
    get_camera_tables,
    load_configuration,
    read_table,
)
from trackcore.errors import TrackbusError

if TYPE_CHECKING:
    from producers.multiplexer import SourceMultiplexer

log = logging.getLogger("trackbus")

_POLL_INTERVAL_SECONDS = 0.5  # a changed file must stay the same this long, so that a half-written one is not read
_TOP_LEVEL = ""  # the name of the section outside [cameras]


class ConfigWatcher:
    def __init__(self, flags: Values, path: Path | None, sources: list[str]) -> None:
        """Loads the configuration. Raises ConfigurationError if it is invalid or names no camera."""
        self._flags = flags
        self._path = path
        self._sources = sources
        self._loaded_signature = self._read_signature()
        self._polled_signature = self._loaded_signature
        self._poll_time = time.monotonic()
        self.configuration = load_configuration(flags, path, sources)
        if not self.configuration.cameras:
            raise ConfigurationError("give at least one source, or a --config file with cameras")

    def apply_changes(self, multiplexer: SourceMultiplexer) -> None:
        """If the file has changed, start, restart and stop cameras. One with an invalid section continues as it was."""
        if self._path is None or not self._has_new_content():
            return
        self._loaded_signature = self._polled_signature
        errors: dict[str, TrackbusError] = {}
        try:
            cameras = self._reload_cameras(self._path, multiplexer.cameras, errors)
        except TrackbusError as error:
            errors[_TOP_LEVEL] = error
        else:
            errors |= multiplexer.update_cameras(cameras)
        for section, section_error in errors.items():
            consequence = (
                f"camera {section!r} stays as it was"
                if section
                else "no camera is stopped, and the settings stay as they were"
            )
            log.error("%s; %s", section_error, consequence)
        if multiplexer.invalid_sections and not errors:
            log.info("%s is valid again", self._path)
        multiplexer.invalid_sections = list(errors)

    def _read_signature(self) -> tuple[int, int] | None:
        if self._path is None:
            return None
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _has_new_content(self) -> bool:
        if time.monotonic() - self._poll_time < _POLL_INTERVAL_SECONDS:
            return False
        self._poll_time = time.monotonic()
        previous_signature = self._polled_signature
        self._polled_signature = self._read_signature()
        return self._polled_signature == previous_signature != self._loaded_signature

    def _reload_cameras(
        self, path: Path, running_cameras: dict[str, CameraConfig], errors: dict[str, TrackbusError]
    ) -> dict[str, CameraConfig]:
        """The cameras to run. Adds each invalid section to `errors`, and raises if no section can be read."""
        table = read_table(path)
        camera_tables = get_camera_tables(table, path)
        cameras = parse_source_arguments(self._sources, list(camera_tables))
        try:
            if build_settings(self._flags, table, path, {}) != self.configuration.settings:
                log.warning("%s: settings outside [cameras] take effect after a restart", path)
        except ConfigurationError as error:
            errors[_TOP_LEVEL] = error
            cameras = running_cameras | cameras  # a mistyped header, such as [camera.door], must remove no camera
        for name, values in camera_tables.items():
            try:
                cameras[name] = build_camera(name, values, path)
            except ConfigurationError as error:
                errors[redact_urls(name)[:MAX_NAME_LENGTH]] = error
                if name in running_cameras:
                    cameras[name] = running_cameras[name]
        if not cameras:
            raise ConfigurationError(f"{path} names no valid camera")
        cameras = apply_camera_settings(cameras, self.configuration.settings)
        try:
            return add_ground_zones(cameras, table, self.configuration.settings.site, path)
        except ConfigurationError as error:
            errors[_TOP_LEVEL] = error
            return {
                name: camera.model_copy(update={"ground_zones": running_cameras.get(name, camera).ground_zones})
                for name, camera in cameras.items()
            }
