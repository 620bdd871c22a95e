"""Writing a calibration as a site file, together with the configuration that it was made from."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import tomlkit
from pydantic import SecretStr

from producers.config import expand_variables
from producers.urls import get_url_scheme
from trackbus.calibration.url_secrets import SecretReplacer
from trackbus.config.loader import Configuration, Values, normalize_keys, read_table
from trackbus.config.settings import Settings
from trackcore.calibration.site import SiteCalibration

log = logging.getLogger("trackbus")

_MODEL_SETTINGS = ("detector", "appearance", "segmenter")  # each is a name or a path
_HEADER = "Written by trackbus calibrate. Ground positions are in metres, estimated from people's heights."


@dataclass(frozen=True)
class SiteFile:
    text: str
    variables: dict[str, str]  # the environment variables that it needs, each with a description of its value


class SiteFileBuilder:
    """Holds the given settings and cameras as the user wrote them, valid from any directory and without secrets."""

    def __init__(self, configuration: Configuration, flags: Values, config_path: Path | None) -> None:
        table = read_table(config_path)
        given_cameras = table.pop("cameras", {})
        self._ground_zones = table.pop("ground_zones", None)
        assert isinstance(given_cameras, dict)  # `configuration` was loaded from the same file
        self._configuration = configuration
        self._replacer = SecretReplacer(reserved_text=str(given_cameras))
        # A site file serves global IDs, so --no-identity is not carried over.
        self._settings = self._export_settings({*table, *(key for key in flags if key != "identity")})
        self._cameras: dict[str, dict[str, object]] = {}
        for name, camera in configuration.cameras.items():
            if config_path and name in given_cameras:
                values = given_cameras[name]
                values = normalize_keys(values, "") if isinstance(values, dict) else {"source": values}
                source = self._export_file_source(name, str(values["source"]).strip(), config_path)
                self._cameras[name] = values | {"source": source}
                for key, path in (("ca_file", camera.ca_file), ("detections", camera.detections)):
                    if path:
                        self._cameras[name][key] = str(path.absolute())
            else:
                self._cameras[name] = {"source": self._export_argument_source(name, camera.source)}

    def build(self, calibration: SiteCalibration) -> SiteFile:
        """What `calibration` found replaces what was given. A camera's other keys stay."""
        cameras = {name: dict(values) for name, values in self._cameras.items()}
        for name, calibrated in calibration.cameras.items():
            cameras[name].pop("points", None)
            rows = [[float(f"{value:.9g}") for value in row] for row in calibrated.homography]
            homography = tomlkit.array()
            homography.extend(rows)
            cameras[name]["homography"] = homography.multiline(multiline=True)
            cameras[name].pop("time_offset", None)
            if time_offset := round(self._configuration.cameras[name].time_offset + calibrated.time_offset, 2):
                cameras[name]["time_offset"] = time_offset
        for name, camera in self._configuration.cameras.items():
            travel = camera.travel | {
                origin: (travel_time.min_seconds, travel_time.max_seconds)
                for (origin, destination), travel_time in calibration.travel_times.items()
                if destination == name
            }
            if travel:
                cameras[name]["travel"] = travel
        sections = {"cameras": cameras} | ({"ground_zones": self._ground_zones} if self._ground_zones else {})
        if any(self._configuration.cameras[name].ground_zones for name in calibration.cameras):
            log.warning("ground_zones are copied unchanged, but the ground's coordinates are new: draw them again")
        text = f"# {_HEADER}\n\n{tomlkit.dumps(self._settings | sections)}"
        return SiteFile(text, self._replacer.variables)

    def _export_settings(self, keys: set[str]) -> dict[str, object]:
        exported: dict[str, object] = {}
        for key in Settings.model_fields:
            value = getattr(self._configuration.settings, key)
            if key not in keys or value is None:
                continue
            if isinstance(value, SecretStr):
                self._replacer.variables[f"TRACKBUS_{key.upper()}"] = f"the value of the setting {key}"
            elif isinstance(value, Path) or (key in _MODEL_SETTINGS and _is_model_path(value)):
                exported[key] = str(Path(value).absolute())
            else:
                exported[key] = value
        return exported

    def _export_file_source(self, camera: str, source: str, config_path: Path) -> str:
        """A source in a file may hold references, and a path there is relative to the file."""
        if get_url_scheme(source):
            return self._replacer.replace_secrets(camera, source)
        expanded = expand_variables(source)
        if get_url_scheme(expanded):  # a variable holds the scheme, so the structure of the rest is unknown
            return self._replacer.replace_literal_secrets(camera, source)
        if os.path.isabs(expanded):
            return source
        return str(config_path.absolute().parent / source)

    def _export_argument_source(self, camera: str, source: str) -> str:
        # The loader would expand or strip such text, or TOML cannot hold it.
        if "${" in source or source != source.rstrip() or not source.isprintable():
            return self._replacer.create_reference(camera, "SOURCE", "the URL or the absolute path")
        if get_url_scheme(source):
            return self._replacer.replace_secrets(camera, source)
        return str(Path(source).absolute())


def _is_model_path(value: str) -> bool:
    """A plain word such as 'recorded' is a name even if a file is called that."""
    return os.path.exists(value) and not value.isalpha()
