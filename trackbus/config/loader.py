"""Loading settings and cameras. A flag overrides a variable, which overrides the file, which overrides the preset."""

import difflib
import glob
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from producers.config import (
    COUNTING_KEYS,
    MAX_NAME_LENGTH,
    CameraConfig,
    CameraError,
    GroundZones,
    expand_variables,
    parse_source_arguments,
)
from producers.paths import expand_pattern
from producers.urls import get_url_scheme, redact_missing_path, redact_urls
from trackbus.config.settings import PRESETS, Settings
from trackcore.errors import TrackbusError

MAX_FILE_BYTES = 8 << 20
_MAX_SHOWN_LENGTH = 60  # characters of a bad key or value in an error message
_SECTIONS = ("cameras", "ground_zones")  # the top-level keys that are not settings
_CAMERA_SETTINGS = ("fps", "rotate", "start_time", "timezone", "since", "until")  # a camera's own key beats each
_SECRET_KEYS = ("source", "token", "sasl_password")

type Values = Mapping[str, object]


class ConfigurationError(TrackbusError):
    pass


class _GroundSection(BaseModel, allow_inf_nan=False):
    ground_zones: GroundZones


@dataclass
class Configuration:
    settings: Settings
    cameras: dict[str, CameraConfig]


def load_settings(flags: Values, path: Path | None, defaults: Values | None = None) -> Settings:
    """The file's cameras are not read, so their passwords need not be set. `defaults` have the lowest precedence."""
    return build_settings(flags, read_table(path), path, defaults or {})


def load_configuration(flags: Values, path: Path | None, sources: list[str]) -> Configuration:
    """The settings, with the file's cameras and those of the `[NAME=]SOURCE` arguments."""
    table = read_table(path)
    settings = build_settings(flags, table, path, {})
    camera_tables = get_camera_tables(table, path)
    cameras = {name: build_camera(name, values, path or Path()) for name, values in camera_tables.items()}
    cameras = apply_camera_settings(cameras | parse_source_arguments(sources, list(cameras)), settings)
    return Configuration(settings, add_ground_zones(cameras, table, settings.site, path))


def apply_camera_settings(cameras: dict[str, CameraConfig], settings: Settings) -> dict[str, CameraConfig]:
    """Give each camera the _CAMERA_SETTINGS for which it has no key of its own, and its file of detections."""
    values = {key: getattr(settings, key) for key in _CAMERA_SETTINGS}
    names = [name for name, camera in cameras.items() if settings.detections and not camera.detections]
    if len(names) > 1 and "{camera}" not in str(settings.detections):
        raise ConfigurationError(
            f"--detections {settings.detections} would apply to {len(names)} cameras: "
            "put {camera} in its path, or give each camera a detections key"
        )
    for name in names:
        path = Path(str(settings.detections).replace("{camera}", name))
        cameras = cameras | {name: cameras[name].model_copy(update={"detections": path})}
    return {
        name: camera.model_copy(update={key: values[key] for key in values.keys() - camera.model_fields_set})
        for name, camera in cameras.items()
    }


def add_ground_zones(
    cameras: dict[str, CameraConfig], table: Values, default_site: str, path: Path | None
) -> dict[str, CameraConfig]:
    """Give the file's [ground_zones] to each camera. Raises ConfigurationError unless all have the same site."""
    if "ground_zones" not in table:
        return cameras
    zones = _validate_model(_GroundSection, {"ground_zones": table["ground_zones"]}, f"{path}: ").ground_zones
    if len(sites := {camera.site or default_site for camera in cameras.values()}) > 1:
        raise ConfigurationError(
            f"{path}: [ground_zones] is for one site, but the cameras have {len(sites)}: "
            "give each site's zones to one of its cameras, as [cameras.NAME.ground_zones]"
        )
    return {
        name: camera.model_copy(update={"ground_zones": zones | camera.ground_zones})
        for name, camera in cameras.items()
    }


def read_table(path: Path | None) -> dict[str, object]:
    if path is None:
        return {}
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigurationError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB")
        return normalize_keys(tomllib.loads(data.decode("utf-8-sig")), f"{path}: ")
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except RecursionError as error:
        raise ConfigurationError(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}") from error


def get_camera_tables(table: Values, path: Path | None) -> Values:
    """The unvalidated content of [cameras], by name."""
    camera_tables = table.get("cameras", {})
    if not isinstance(camera_tables, dict):
        raise ConfigurationError(f"{path}: each camera is a table of its own, [cameras.NAME]")
    return camera_tables


def normalize_keys(table: Values, location: str) -> dict[str, object]:
    normalized = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise ConfigurationError(f"{location}a key is given twice, in different spellings")
    return normalized


def build_settings(flags: Values, table: Values, path: Path | None, defaults: Values) -> Settings:
    _check_keys(table, [*Settings.model_fields, *_SECTIONS], f"{path}: ")
    values = {**defaults, **table, **EnvSettingsSource(Settings)(), **flags}
    values = {key: value for key, value in values.items() if key not in _SECTIONS}
    preset = PRESETS.get(str(values.get("preset")).strip().lower(), {})
    return _validate_model(Settings, preset | values, "")


def build_camera(name: str, values: object, path: Path) -> CameraConfig:
    location = f"{path}: camera {redact_urls(name)!r}: "
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ConfigurationError(f"{path}: a camera's name has 1 to {MAX_NAME_LENGTH} characters")
    table = normalize_keys(values, location) if isinstance(values, dict) else {"source": values}
    camera = _validate_model(CameraConfig, table, location)
    try:
        source = expand_variables(camera.source.strip())
    except CameraError as error:
        raise ConfigurationError(f"{location}{error}") from error
    if not get_url_scheme(source) and expand_pattern(source, path.parent):
        source = os.path.join(glob.escape(str(path.parent)), source)
    elif not get_url_scheme(source):
        # Redact first: once it is joined to a directory, a URL without a scheme cannot be told from a path.
        source = str(path.parent / redact_missing_path(source, path.parent))
    ca_file = camera.ca_file and path.absolute().parent / camera.ca_file
    detections = camera.detections and path.parent / camera.detections
    return camera.model_copy(update={"source": source, "ca_file": ca_file, "detections": detections})


def _format_suggestion(text: str, choices: Collection[str]) -> str:
    return f"did you mean {difflib.get_close_matches(text, choices, n=1, cutoff=0)[0]!r}?"


def _check_keys(values: Values, valid_keys: Collection[str], location: str) -> None:
    for key in values:
        if key not in valid_keys:
            shown_key = redact_urls(key)[:_MAX_SHOWN_LENGTH]
            raise ConfigurationError(
                f"{location}unknown key {shown_key!r}; {_format_suggestion(shown_key, valid_keys)}"
            )


def _validate_model[M: BaseModel](model: type[M], values: Values, location: str) -> M:
    _check_keys(values, model.model_fields, location)
    try:
        return model(**values)
    except ValidationError as error:
        raise ConfigurationError(location + _format_validation_error(error.errors()[0])) from None


def _format_validation_error(details: ErrorDetails) -> str:
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not details["loc"]:
        return message
    key = str(details["loc"][0])
    shown_value = redact_urls(str(details["input"]))[:_MAX_SHOWN_LENGTH]
    if details["type"] == "missing" and len(details["loc"]) == 1:
        return f"{key} is missing"
    if details["type"] == "literal_error":
        choices = re.findall("'(.*?)'", details["ctx"]["expected"])
        message += f"; {_format_suggestion(shown_value, choices)}"
    elif key == "lines":
        message += "; a line is NAME = [[x1, y1], [x2, y2]], in fractions of the frame from 0 to 1"
    elif key in ("privacy", "ignore", "zones"):
        message += "; a region is [left, top, right, bottom] or [[x, y], ...], in fractions of the frame from 0 to 1"
    if key in COUNTING_KEYS and len(details["loc"]) > 1:
        key += f" {redact_urls(str(details['loc'][1]))[:_MAX_SHOWN_LENGTH]!r}"
    if key in _SECRET_KEYS:
        return f"bad value for {key}: {message}"
    return f"bad value {shown_value!r} for {key}: {message}"
