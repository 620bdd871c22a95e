"""Converts configuration dataclasses to the structured records that kernels read, so one definition serves both."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from trackcore.arrays import Array

_FORMAT_BY_TYPE = {bool: "?", int: "i8", float: "f8"}
_DTYPE_BY_CLASS: dict[type, np.dtype[np.void]] = {}  # numba dispatches much faster on an identical dtype object


def _get_fields(config: object) -> dict[str, object]:
    return {name: value for name, value in vars(config).items() if not isinstance(value, list)}


def _build_dtype(config: object) -> np.dtype[np.void]:
    fields: list[tuple[str, np.dtype[np.generic]]] = []
    for name, value in _get_fields(config).items():
        if dataclasses.is_dataclass(value):
            fields.append((name, _build_dtype(value)))
        elif isinstance(value, tuple):
            fields.append((name, np.dtype(("f8", len(value)))))
        else:
            default = getattr(type(config), name)
            fields.append((name, np.dtype(_FORMAT_BY_TYPE[type(default)])))
    return np.dtype(fields, align=True)


def _get_values(config: object) -> tuple[object, ...]:
    values = _get_fields(config).values()
    return tuple(_get_values(value) if dataclasses.is_dataclass(value) else value for value in values)


def to_records(configs: Sequence[object]) -> Array:
    """Return one record per instance of one dataclass. A number takes its default's type; list fields are omitted."""
    config_class = type(configs[0])
    if config_class not in _DTYPE_BY_CLASS:
        _DTYPE_BY_CLASS[config_class] = _build_dtype(configs[0])
    return np.array([_get_values(config) for config in configs], _DTYPE_BY_CLASS[config_class])
