"""Reading and changing a camera's drawn keys in the site file. No source or comment leaves this module."""

import os
import shutil
import tempfile
import tomllib
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from msgspec import Struct
from tomlkit.exceptions import TOMLKitError

from producers.config import CameraConfig
from producers.urls import redact_urls
from schemas.events import Point
from trackbus.config.loader import ConfigurationError, build_camera, get_camera_tables, normalize_keys, read_table
from trackcore.errors import InvalidInputError

_PLACEHOLDER_SOURCE = "sim://0"  # the real one may need variables that this process does not have

type Table = MutableMapping[str, Any]


class DrawnKeys(Struct, forbid_unknown_fields=True):
    """The keys of a camera that the page edits. None leaves a key as it is."""

    lines: dict[str, list[Point]] | None = None
    zones: dict[str, list[Point]] | None = None
    ignore: list[list[Point]] | None = None
    privacy: list[list[Point]] | None = None
    points: list[tuple[float, float, float, float]] | None = None


def validate_keys(camera: str, values: Mapping[str, object]) -> CameraConfig:
    """Raises InvalidInputError with the message that loading such a site file would give."""
    try:
        return build_camera(camera, {**values, "source": _PLACEHOLDER_SOURCE}, Path())
    except ConfigurationError as error:
        raise InvalidInputError(str(error).removeprefix(f"{Path()}: ")) from error


def format_section(camera: str, values: Mapping[str, object]) -> str:
    """The camera's section with these keys, leaving out empty ones."""
    section = tomlkit.table()
    for key, value in values.items():
        if value:
            section[key] = _create_item(value)
    cameras = tomlkit.table(is_super_table=True)
    cameras[camera] = section
    return tomlkit.dumps({"cameras": cameras})


class SiteEditor:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read_camera(self, camera: str) -> CameraConfig | None:
        """Without its source. None if the file has no such camera. Raises TrackbusError if the file is invalid."""
        try:
            values = get_camera_tables(read_table(self._path), self._path).get(camera)
            if values is None:
                return None
            return validate_keys(camera, normalize_keys(values, "") if isinstance(values, dict) else {})
        except ConfigurationError as error:
            raise ConfigurationError(redact_urls(str(error))) from None

    def save_keys(self, camera: str, values: Mapping[str, object]) -> None:
        """Rewrite those of `values` that differ from the file. Everything else stays, with its comments.

        Raises:
            InvalidInputError: A value is invalid.
            ConfigurationError: The file lacks the camera, is invalid, or cannot be written. It is then unchanged.
        """
        old_config = self.read_camera(camera)
        if old_config is None:
            raise ConfigurationError(f"{self._path} has no camera {camera!r}")
        new_config = validate_keys(camera, values)
        try:
            document = tomlkit.parse(self._path.read_bytes().decode("utf-8-sig"))
            cameras: Table = document[_find_key(document, "cameras")]
            if isinstance(cameras[camera], str):
                cameras[camera] = _create_item({"source": str(cameras[camera])})
            for key, value in values.items():
                _update_key(cameras[camera], key, value, getattr(old_config, key), getattr(new_config, key))
            if values.get("points") and old_config.homography:
                del cameras[camera][_find_key(cameras[camera], "homography")]
            text = tomlkit.dumps(document)
            if tomllib.loads(text) != document.unwrap():
                raise TOMLKitError
            self._replace_file(text)
        except TOMLKitError, tomllib.TOMLDecodeError:  # the message may quote the file
            raise ConfigurationError(f"cannot edit {self._path} in its present layout: paste the text in") from None
        except OSError as error:
            raise ConfigurationError(f"cannot write {self._path}: {error.strerror}") from error

    def _replace_file(self, text: str) -> None:
        """Atomically, and with the file's permissions, since it may hold passwords."""
        path = self._path.resolve()
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete_on_close=False) as file:
            file.write(text.encode())
            file.close()
            shutil.copymode(path, file.name)
            os.replace(file.name, path)


def _find_key(table: Table, key: str) -> str:
    """A site file's keys may be in any letter case."""
    return next((spelling for spelling in table if spelling.lower() == key), key)


def _create_item(value: object) -> object:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _update_key(section: Table, key: str, value: Any, old_value: Any, new_value: Any) -> None:
    """`value` is as it will be written. `old_value` and `new_value` are validated, and so comparable."""
    key = _find_key(section, key)
    if old_value == new_value:
        return
    if isinstance(value, dict) and key in section:
        for name in old_value.keys() - new_value.keys():
            del section[key][name]
        for name in new_value:
            if old_value.get(name) != new_value[name]:
                section[key][name] = value[name]
    else:
        section[key] = _create_item(value)
