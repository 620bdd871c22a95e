"""The user's cache of hub models in ONNX form. A missing one is exported in a child process.

So torch is never imported into this process, its memory is returned, and the export runs in parallel with other work.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import msgspec
from filelock import FileLock
from platformdirs import user_cache_path

from trackcore.errors import ModelError
from trackcore.models.detector import Size
from trackcore.models.hub import summarize_error
from trackcore.models.progress import log_progress
from trackcore.models.runtimes import Normalization

DETECTOR_INPUT_NAME = "pixels"
_EXPORT_VERSION = 1  # Increment it to invalidate the cached exports.


class DetectorExport(msgspec.Struct, tag=True):
    fixed_size: Size | None  # None for a dynamic input size
    normalization: Normalization
    int8: bool


class Sam2Export(msgspec.Struct, tag=True):
    pass


def get_detector_export(directory: Path, model: str, export: DetectorExport) -> Path:
    """Return the ONNX file of the detector in `directory`. `model` names it in a ModelError."""
    return _export_unless_cached(directory, model, export, _get_cache_path(directory, export.int8))


def get_sam2_export(directory: Path, model: str) -> Path:
    """Return the ONNX file of the SAM 2 model in `directory`, as a `sam2_crops.Sam2Network`."""
    return _export_unless_cached(directory, model, Sam2Export(), _get_cache_path(directory, "sam2"))


def _get_cache_path(directory: Path, variant: object) -> Path:
    paths = sorted(directory.glob("*.*"))
    file_versions = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime) for path in paths]
    key = hashlib.sha256(repr((_EXPORT_VERSION, file_versions, variant)).encode()).hexdigest()[:16]
    return user_cache_path("trackbus") / f"{key}.onnx"


def _export_unless_cached(directory: Path, model: str, export: DetectorExport | Sam2Export, cache_path: Path) -> Path:
    if cache_path.exists():
        return cache_path
    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with log_progress(f"preparing {model} for this CPU, once"), FileLock(cache_path.with_suffix(".lock")):
            if not cache_path.exists():  # Another process may have held the lock.
                _run_exporter(directory, model, export, cache_path)
    except OSError as error:
        raise ModelError(
            f"cannot export {model} to {cache_path.parent}: {summarize_error(error)}. Try --runtime torch"
        ) from error
    return cache_path


def _run_exporter(directory: Path, model: str, export: DetectorExport | Sam2Export, cache_path: Path) -> None:
    arguments = [str(directory), model, str(cache_path), msgspec.json.encode(export).decode()]
    command = [sys.executable, "-P", "-m", "trackcore.models.onnx_export", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # the same modules as in this process
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        reason = f"the exporter's exit status is {result.returncode}"
        raise ModelError(result.stdout.strip() or f"cannot export {model}: {reason}. Try --runtime torch")
